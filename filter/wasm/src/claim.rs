//! Keeps two copies of the filter on one listener from both guarding a call.
//!
//! Each would take a slot for it, and the second would remove the first one's choice of backend.
//! Copies may run in different VMs, so the stream's filter state is all that they are sure to share.
//! It ends with the stream: a retry or another hop starts with none.

use crate::host::{CLAIM, Host, Property};

pub const WARNING: &str = "the filter is on this listener twice. The first copy guards each call, and this one stands aside: its configuration has no effect on those calls. Remove one of the two";

/// While a root context is being configured. It lets one call to Envoy both test and set a claim.
pub fn prepare(host: &impl Host) {
    host.make_write_once(CLAIM);
}

/// Tells the other copies that this one guards the current stream. False if another does already.
pub fn claim(host: &impl Host) -> bool {
    host.set_filter_state(CLAIM, "1") || !is_claimed(host)
}

pub fn is_claimed(host: &impl Host) -> bool {
    !host.property(Property::Claim).is_empty()
}
