//! Where a pool's hosts come from, and how it follows them.

use std::cell::Cell;
use std::net::{Ipv4Addr, Ipv6Addr};

use tokenclock::envoy::{Host, HostHealth, Resolve, bootstrap};
use tokenclock::mock::gpu::Fault;
use tokio::net::UdpSocket;

use super::*;

/// Calls can leave the last replica only if Envoy takes its siblings' addresses from the filter.
async fn assert_steered(rig: Rig, gpus: &[Gpu]) {
    let (earlier, bad) = (find_replicas(&rig, gpus.len()).await, gpus.last().unwrap());
    bad.set_fault(Fault::Status(500));

    let replies = ask(&rig, 100).await;

    assert_served_in_the_pool(&replies);
    let attempts = attempts(&rig, &earlier, &replies).await;
    assert!(count_at(&attempts, bad.address()) <= 10);
    assert!(gpus.iter().all(|gpu| count_at(&attempts, gpu.address()) > 0));
    assert_eq!(blamed(&rig).await, [bad.address()]);
    rig.stop();
}

#[tokio::test]
async fn replicas_on_ipv6_are_steered_to() {
    let start = || fast_gpu((Ipv6Addr::LOCALHOST, 0).into());
    let Ok(gpus) = tokio::try_join!(start(), start(), start()).map(<[_; 3]>::from) else {
        return eprintln!("skipped: this machine has no IPv6");
    };

    assert_steered(pool_at(gpus.iter().map(Gpu::url)).start().await, &gpus).await;
}

/// A DNS server on loopback for which every name has these addresses. Returns its port.
async fn name_server(addresses: [Ipv4Addr; 3]) -> u16 {
    const TYPE_A: [u8; 4] = [0, 1, 0, 1];
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let port = socket.local_addr().unwrap().port();
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((_, peer)) = socket.recv_from(&mut query).await {
            // A header of 12 bytes, a name that ends in a zero, and the type and class.
            let end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap() + 5;
            let answers = if query[..end].ends_with(&TYPE_A) { &addresses[..] } else { &[] };
            let header = [0x81, 0x80, 0, 1, 0, answers.len() as u8, 0, 0, 0, 0];
            let mut reply = [&query[..2], &header, &query[12..end]].concat();
            for address in answers {
                let (same_name, a_minute, length) = ([0xc0, 12], [0, 0, 0, 60], [0, 4]);
                reply.extend([&same_name[..], &TYPE_A, &a_minute, &length].concat());
                reply.extend(address.octets());
            }
            socket.send_to(&reply, peer).await.unwrap();
        }
    });
    port
}

#[tokio::test]
async fn each_address_of_a_name_is_a_replica() {
    let addresses = [1, 2, 3].map(|host| Ipv4Addr::new(127, 14, 0, host));
    let (mut gpus, mut port) = (Vec::new(), 0);
    for address in addresses {
        gpus.push(fast_gpu((address, port).into()).await.unwrap());
        port = gpus[0].address().port();
    }
    let server = json!({"address": "127.0.0.1", "port_value": name_server(addresses).await});
    let resolver = bootstrap::extension(
        "envoy.network.dns_resolver.cares",
        "network.dns_resolver.cares.v3.CaresDnsResolverConfig",
        json!({"resolvers": [{"socket_address": server}]}),
    );

    let scenario = with_default_verdicts(brief()).spec(move |spec| {
        spec.backends[0].url = format!("http://gpus.test:{port}");
        spec.backends[0].resolve = Some(Resolve::All);
        spec.tuning.cluster = json!({"typed_dns_resolver_config": resolver});
    });

    assert_steered(scenario.start().await, &gpus).await;
}

#[tokio::test]
async fn in_a_rolling_restart_no_call_fails_and_each_new_replica_takes_its_share() {
    let answer = Script::new().role().wait(ms(60)).tokens(1, ms(0)).finish();
    let (old, new) = (mocks("old", answer.clone()).await, mocks("new", answer).await);
    join_all(new.iter().map(Backend::stop)).await;
    let mut hosts: Vec<Host> = old.iter().map(|replica| replica.address().into()).collect();
    let file = HostsFile::new("a", hosts.clone()).unwrap();
    let rig = pool_by_eds(&file).workers(2).start().await;
    find_replicas(&rig, 4).await;

    let is_over = Cell::new(false);
    let user = async |_| {
        while !is_over.get() {
            assert_served_by(&rig.call(&question()).await, "a");
        }
    };
    let restart = async {
        let publish = async |hosts: &[Host]| {
            rig.envoy.replace_hosts(&file, hosts.to_vec()).await.unwrap();
            sleep(ms(300)).await;
        };
        for (old, new) in old.iter().zip(&new) {
            hosts.push(Host(new.address(), HostHealth::Unhealthy));
            publish(&hosts).await;
            new.restart().await;
            (hosts[0].1, hosts[4].1) = (HostHealth::Draining, HostHealth::Healthy);
            publish(&hosts).await;
            wait_for_in_flight(old, 0).await;
            old.stop().await;
            hosts.remove(0);
            publish(&hosts).await;
        }
        is_over.set(true);
    };
    tokio::join!(join_all((0..8).map(user)), restart);

    new.iter().for_each(|replica| replica.play(brief()));
    let authors: Vec<_> = ask(&rig, 400).await.iter().map(author).collect();
    let share = |replica: &Backend| authors.iter().filter(|name| *name == replica.name()).count();
    let shares: Vec<_> = new.iter().map(share).collect();
    assert!(shares.iter().all(|share| (55..=145).contains(share)), "{shares:?}");
    assert_eq!(rig.b.counts().requests, 0);
    assert_eq!((replicas(&rig).await.len(), blamed(&rig).await), (4, vec![]));
    rig.stop();
}

#[tokio::test]
async fn a_pool_grows_from_one_host_and_comes_back_from_none() {
    let mocks = mocks("r", brief()).await;
    let file = HostsFile::new("a", [mocks[0].address()]).unwrap();
    let config = json!({"routing": {"probe_interval": "200ms"}});
    let rig = pool_by_eds(&file).config(config).start().await;
    let publish = async |hosts: &[Backend]| {
        rig.envoy.replace_hosts(&file, hosts.iter().map(Backend::address)).await.unwrap();
    };
    assert_served_in_the_pool(&ask(&rig, 20).await);

    publish(&mocks[..3]).await;
    find_replicas(&rig, 3).await;

    publish(&[]).await;
    rig.call_until("the fallback serves", |reply| reply.backend() == Some("b")).await;
    assert_eq!(count_served_by(&ask(&rig, 20).await, "b"), 20);

    publish(&mocks[3..]).await;
    rig.call_until("the new host serves", |reply| author(reply) == "r3").await;
    rig.stop();
}
