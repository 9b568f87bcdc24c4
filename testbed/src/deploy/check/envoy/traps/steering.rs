//! Steering to a replica: whether Envoy obeys the filter's header, and who else can set or see it.

use tokenclock_core::names::header::REPLICA;

use super::clusters;
use crate::deploy::check::envoy::Report;
use crate::deploy::check::envoy::hops::{Route, Site};
use crate::deploy::check::envoy::node::Node;

const TRAP: &str = "steering";
const LEAK: &str = "replica-header";
const COPY_THE_FILTER: &str = "Copy the `stateful_session` filter that `tokenclock generate envoy` \
                               writes for a pool, or set `steer_replicas: false`.";

/// A session filter, as it runs on one route.
#[derive(Clone, Copy)]
struct Session<'a> {
    position: usize,
    settings: Node<'a>,
}

impl<'a> Session<'a> {
    /// Istio and Envoy Gateway list an empty filter, and give its settings for each route.
    fn all_on(route: Route<'a>) -> impl Iterator<Item = Self> {
        route.hop.filters().enumerate().filter_map(move |(position, filter)| {
            let listed = filter.extension(".StatefulSession").filter(|_| route.runs(filter))?;
            let own = route.settings_for(filter).at("stateful_session");
            Some(Self { position, settings: own.or(listed) })
        })
    }

    fn ours_on(route: Route<'a>) -> Option<Self> {
        Self::all_on(route).find(|session| session.header().is_some_and(|name| name.is(REPLICA)))
    }

    fn header(self) -> Option<Node<'a>> {
        Some(self.settings.at("session_state").extension(".HeaderBasedSessionState")?.at("name"))
    }
}

pub fn session_filter(site: &Site, report: &mut Report) {
    if !site.config.steers_replicas() {
        return;
    }
    let steered_somewhere = site.routes.iter().any(|&route| {
        Session::ours_on(route).is_some() || route.clusters().any(balances_by_header)
    });
    for &route in &site.routes {
        match Session::ours_on(route) {
            Some(session) => obeys(site, route, session, report),
            None if route.clusters().any(balances_by_header) => {
                report.at(TRAP, route.place()).warning(
                    "The cluster's `override_host` does the steering. It also sends calls to hosts \
                     that are draining or unhealthy, and does nothing if a route removes the header.",
                    COPY_THE_FILTER,
                );
            }
            None if !steered_somewhere => absent(route, site.hop.place(), report),
            None if route.clusters().any(clusters::is_pool) => absent(route, route.place(), report),
            None => {}
        }
    }
}

fn balances_by_header(cluster: Node) -> bool {
    cluster.at("load_balancing_policy").mentions(REPLICA)
}

fn obeys(site: &Site, route: Route, session: Session, report: &mut Report) {
    if session.position < site.position {
        report.at(TRAP, site.hop.place()).error(
            "The session filter is listed before the filter, so it never sees the replica that \
             the filter names.",
            "List it after the filter and before the router. In Envoy Gateway that takes the \
             EnvoyProxy's `filterOrder`.",
        );
    }
    if removers(route, "request_mutations").any(|at| site.position < at && at < session.position) {
        report.at(TRAP, site.hop.place()).error(
            "A header mutation removes x-tokenclock-replica before the session filter reads it.",
            "List that mutation before the filter.",
        );
    }
    if session.settings.at("strict").is_true() {
        report.at(TRAP, site.hop.place()).error(
            "The session filter is `strict`, so a call gets a 503 when its replica has left or \
             is draining.",
            "Remove `strict`. Envoy then picks another host, and the filter learns of it.",
        );
    }
}

fn absent(route: Route, place: String, report: &mut Report) {
    let problem = match Session::all_on(route).find_map(Session::header) {
        Some(other) => format!("the session filter reads `{}`, not {REPLICA}", other.text()),
        None => format!("no session filter reads {REPLICA}"),
    };
    report.at(TRAP, place).error(
        format!(
            "`steer_replicas` is on, but {problem}, so no call goes where the filter sends it."
        ),
        COPY_THE_FILTER,
    );
}

/// A session filter with our header obeys and answers clients whether or not the filter steers.
pub fn leaks(site: &Site, report: &mut Report) {
    let in_front = |removes: fn(Route) -> bool| {
        !site.fronts.is_empty() && site.fronts.iter().copied().all(removes)
    };
    let stripped = site.hop.strips(REPLICA)
        || in_front(|front| {
            front.hop.strips(REPLICA)
                || front.removes("request_headers_to_remove", REPLICA)
                || removers(front, "request_mutations").next().is_some()
        });
    let hidden = in_front(|front| {
        front.removes("response_headers_to_remove", REPLICA)
            || removers(front, "response_mutations").next().is_some()
    });
    for &route in &site.routes {
        let Some(session) = Session::ours_on(route) else { continue };
        let removed_before = |list| removers(route, list).any(|at| at < session.position);
        if !stripped && !removed_before("request_mutations") {
            report.at(LEAK, site.hop.place()).error(
                "Envoy lets x-tokenclock-replica in, so a client can pick its replica whenever the \
                 filter does not remove it first, as when it is down.",
                "Remove it in the connection manager's `early_header_mutation_extensions`, as \
                 `tokenclock generate envoy` does.",
            );
        }
        if !hidden && !removed_before("response_mutations") {
            report.at(LEAK, site.hop.place()).error(
                "Envoy lets x-tokenclock-replica out, so clients get the replica's address whenever \
                 the filter does not remove it, as when it is down.",
                "Remove it in the `response_mutations` of a header mutation filter that is listed \
                 first. This listener's `response_headers_to_remove` runs too early.",
            );
        }
        let kept_from_backend = route.removes("request_headers_to_remove", REPLICA)
            || removers(route, "request_mutations").any(|at| at > site.position);
        if site.config.steers_replicas() && !kept_from_backend {
            report.at(LEAK, route.place()).warning(
                format!("Backends get {REPLICA}, and one that echoes headers shows it to clients."),
                "Add it to `request_headers_to_remove`.",
            );
        }
    }
}

/// The positions of the header mutation filters that remove our header in this list of theirs.
fn removers(route: Route, list: &'static str) -> impl Iterator<Item = usize> {
    let removes = move |filter: Node| {
        let Some(listed) = filter.extension(".header_mutation.v3.HeaderMutation") else {
            return false;
        };
        let settings = [listed, route.settings_for(filter)];
        let mut mutations = settings.into_iter().flat_map(|it| it.at("mutations").list(list));
        route.runs(filter) && mutations.any(|mutation| mutation.at("remove").is(REPLICA))
    };
    route.hop.filters().enumerate().filter(move |(_, it)| removes(*it)).map(|(at, _)| at)
}
