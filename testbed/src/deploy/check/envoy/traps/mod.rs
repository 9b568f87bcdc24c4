//! The traps, one function each. docs/check.md lists them.

mod clusters;
mod filters;
mod headers;
mod inner_hop;
mod limits;
mod observing;
mod pool_size;
mod relay;
mod retries;
mod routing;
mod steering;
mod timeouts;

pub use self::clusters::is_pool;
pub use self::filters::only_once;
use super::Report;
use super::hops::Site;

pub const ALL: [fn(&Site, &mut Report); 26] = [
    filters::settings,
    filters::hold_option,
    filters::order,
    relay::is_installed,
    relay::holder,
    relay::writer,
    relay::compressors,
    relay::silence_limit,
    timeouts::of_routes,
    timeouts::of_listeners,
    retries::front_hop,
    retries::behind_the_filter,
    inner_hop::shared_connection,
    limits::listener_buffer,
    limits::held_request,
    limits::backend_reads,
    limits::retried_body,
    limits::circuit_breakers,
    headers::stamps,
    headers::backend_choice,
    routing::backends,
    steering::session_filter,
    steering::leaks,
    pool_size::gauge_is_kept,
    observing::metric_labels,
    observing::access_log,
];
