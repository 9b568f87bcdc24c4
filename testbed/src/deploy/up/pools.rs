//! The pools of `up`: which names make one, and which hosts Envoy has found.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use crate::deploy::envoy::{Backend, RunningEnvoy};

const LOOKUP_PATIENCE: Duration = Duration::from_secs(5);

/// Whether a URL is plain HTTP, with a name that now has several addresses. Those of an https name
/// are more often the doors of one hosted service. A name that does not resolve is left to Envoy.
pub async fn names_replicas(url: &str) -> bool {
    let address = Backend::new("", url).address().ok();
    let Some(address) = address.filter(|address| !address.tls && !address.is_ip) else {
        return false;
    };
    let lookup = tokio::net::lookup_host((address.host, address.port));
    let Ok(Ok(found)) = tokio::time::timeout(LOOKUP_PATIENCE, lookup).await else { return false };
    count_hosts(found.map(|socket| socket.ip())) > 1
}

/// As Envoy counts them: it takes IPv6 addresses only from a name that has no IPv4 address.
fn count_hosts(addresses: impl Iterator<Item = IpAddr>) -> usize {
    let (v4, v6): (BTreeSet<_>, BTreeSet<_>) = addresses.partition(IpAddr::is_ipv4);
    if v4.is_empty() { v6.len() } else { v4.len() }
}

/// The hosts that each cluster has now.
pub async fn hosts(envoy: &RunningEnvoy) -> Result<BTreeMap<String, Vec<SocketAddr>>> {
    let answer: Value = serde_json::from_str(&envoy.admin("/clusters?format=json").await?)?;
    let address = |host: &Value| {
        let socket = &host["address"]["socket_address"];
        let port = socket["port_value"].as_u64()?.try_into().ok()?;
        Some(SocketAddr::new(socket["address"].as_str()?.parse().ok()?, port))
    };
    let cluster = |cluster: &Value| {
        let hosts = cluster["host_statuses"].as_array()?.iter().filter_map(address);
        Some((cluster["name"].as_str()?.to_owned(), hosts.collect()))
    };
    Ok(answer["cluster_statuses"].as_array().into_iter().flatten().filter_map(cluster).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_with_an_address_of_each_family_counts_once() {
        for (addresses, hosts) in [
            ("127.0.0.1 ::1 127.0.0.1", 1),
            ("10.0.0.1 10.0.0.2 fd00::1 fd00::2", 2),
            ("fd00::1 fd00::2", 2),
        ] {
            assert_eq!(count_hosts(addresses.split(' ').map(|ip| ip.parse().unwrap())), hosts);
        }
    }
}
