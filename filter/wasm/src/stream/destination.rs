//! Asks Envoy where a request has gone: to which cluster, and to which of its hosts.

use tokenclock_core::call::{Call, Upstream};

use super::Env;
use crate::host::{Host, Property};

/// Longer than any socket's or internal listener's address. Shared data is bounded.
const LONGEST_ADDRESS: usize = 256;

pub fn learn_cluster(call: &mut Call, env: &mut Env<impl Host>) {
    if call.may_follow_route() {
        let cluster = env.host.text_property(Property::Cluster);
        if !cluster.is_empty() {
            call.set_cluster(&mut env.guard, &cluster);
        }
    }
}

/// There is no host until the router has the request, which is later than a resume.
pub fn learn_host(call: &mut Call, env: &mut Env<impl Host>) {
    let address = env.host.text_property(Property::UpstreamAddress);
    if !(1..=LONGEST_ADDRESS).contains(&address.len()) {
        return;
    }
    let count =
        || env.host.property(Property::UpstreamHosts).try_into().map_or(1, u64::from_le_bytes);
    let hosts = if call.is_only_host(&env.guard, &address) { 1 } else { count() };
    let mut upstream = Upstream::new(&address, hosts.try_into().unwrap_or(u32::MAX));
    upstream.is_picked = hosts > 1
        && env.guard.config.steers_replicas()
        && !env.host.property(Property::PickedEndpoints).is_empty();
    call.set_upstream(&mut env.guard, env.now, upstream);
}
