//! What Envoy is told about a pool: its hosts, and the header that no client may set or see.

use std::net::{Ipv6Addr, SocketAddr};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use tokenclock::envoy::{self, Envoy, Host, HostHealth, HostsFile, Launch, Spec, bootstrap};
use tokio::net::{TcpListener, TcpStream};

use super::generate::{boot, generate};
use super::{assert_refused, finished, printed};
use crate::support::*;

pub async fn replicas<const N: usize>() -> [Backend; N] {
    let start = async |index| Backend::start(&format!("r{index}"), Script::healthy(3, ms(1))).await;
    let started = join_all((0..N).map(start)).await.into_iter().map(Result::unwrap);
    Vec::from_iter(started).try_into().ok().unwrap()
}

/// Asks for the list of models, which the filter leaves to Envoy's round robin.
pub async fn list_models(url: &str, times: usize) -> Result<Vec<reqwest::Response>> {
    let client = tokenclock::http::loopback_builder().timeout(secs(30)).build()?;
    let mut responses = Vec::new();
    for _ in 0..times {
        responses.push(client.get(format!("{url}/v1/models")).send().await?);
    }
    Ok(responses)
}

fn requests<const N: usize>(replicas: &[Backend; N]) -> [usize; N] {
    replicas.each_ref().map(|replica| replica.requests().len())
}

fn naming(replica: &Backend) -> String {
    BASE64_STANDARD.encode(replica.address().to_string())
}

/// The generated proxy with `stand_in` in the filter's place, or with nothing there, as when the
/// filter has failed open.
async fn without_the_filter(spec: &Spec, stand_in: Option<Value>) -> Result<Envoy> {
    let mut bootstrap = bootstrap::bootstrap(spec)?;
    let listeners = bootstrap["static_resources"]["listeners"].as_array_mut().unwrap();
    let manager = &mut listeners.last_mut().unwrap()["filter_chains"][0]["filters"][0];
    let filters = manager["typed_config"]["http_filters"].as_array_mut().unwrap();
    let ours = filters.iter().position(|filter| filter["name"] == bootstrap::FILTER).unwrap();
    filters.splice(ours..=ours, stand_in);
    Envoy::start_raw(&bootstrap, &Launch::default()).await
}

/// The mock at a second address, on IPv6.
async fn on_ipv6(replica: &Backend) -> Option<SocketAddr> {
    let listener = TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).await.ok()?;
    let (address, mock) = (listener.local_addr().ok()?, replica.address());
    tokio::spawn(async move {
        while let Ok((mut outer, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut inner = TcpStream::connect(mock).await?;
                tokio::io::copy_bidirectional(&mut outer, &mut inner).await
            });
        }
    });
    Some(address)
}

#[tokio::test]
async fn addresses_and_names_mix_and_each_replica_gets_its_own_host_header() -> Result<()> {
    let _seat = seats::one().await;
    let replicas = replicas::<3>().await;
    let hosts = [
        replicas[0].address().to_string(),
        format!("localhost:{}", replicas[1].address().port()),
        // Some machines have no IPv6.
        on_ipv6(&replicas[2]).await.unwrap_or(replicas[2].address()).to_string(),
    ];
    let urls = hosts.each_ref().map(|host| format!("http://{host}/team/v1"));
    let file =
        json!({ "backends": { "a": { "urls": urls } }, "proxy": { "listen": "127.0.0.1:0" } });
    let folder = tempfile::tempdir()?;
    let envoy = boot(&mut generate(folder.path(), &file, &["--write-module", "m.wasm"])?).await?;

    list_models(envoy.url(), 30).await?;

    for (replica, host) in replicas.iter().zip(&hosts) {
        let received = replica.requests().pop().unwrap_or_else(|| panic!("none reached {host}"));
        assert_eq!((received.header("host"), &*received.path), (Some(&**host), "/team/v1/models"));
    }
    Ok(())
}

#[tokio::test]
async fn envoy_obeys_a_header_that_is_set_in_the_filters_place() -> Result<()> {
    let _seat = seats::one().await;
    let replicas = replicas::<3>().await;
    let pool = envoy::Backend::pool("a", replicas.iter().map(Backend::url));
    let named = json!({ "header": { "key": header::REPLICA, "value": naming(&replicas[1]) } });
    let mutations = json!({ "mutations": { "request_mutations": [{ "append": named }] } });
    let stand_in =
        bootstrap::extension("names", "filters.http.header_mutation.v3.HeaderMutation", mutations);
    let spec = Spec::new(Setup::TwoHops, [pool], json!({}));
    let envoy = without_the_filter(&spec, Some(stand_in)).await?;

    list_models(envoy.url(), 6).await?;

    assert_eq!(requests(&replicas), [0, 6, 0]);
    assert_eq!(replicas[1].requests()[0].header(header::REPLICA), None);
    Ok(())
}

#[tokio::test]
async fn without_the_filter_no_client_picks_a_replica_or_learns_an_address() -> Result<()> {
    let _seat = seats::one().await;
    for setup in Setup::GUARDED {
        let replicas = replicas::<2>().await;
        let pool = envoy::Backend::pool("a", replicas.iter().map(Backend::url));
        let envoy = without_the_filter(&Spec::new(setup, [pool], json!({})), None).await?;
        let call = Call::chat().header(header::REPLICA, naming(&replicas[0]));
        let client = Client::loopback()?;
        for _ in 0..6 {
            let reply = client.send(envoy.url(), &call).await;
            assert!(reply.is_complete() && reply.header(header::REPLICA).is_none(), "{reply:?}");
        }
        assert_eq!(requests(&replicas), [3, 3], "{setup:?}");

        join_all(replicas.iter().map(Backend::stop)).await;
        let mut reply = client.send(envoy.url(), &call).await;
        // A kept connection may be found closed before a new one is refused.
        for _ in 0..4 {
            assert_eq!((reply.status, reply.header(header::REPLICA)), (Some(503), None));
            reply = client.send(envoy.url(), &call).await;
        }
        assert_eq!(String::from_utf8_lossy(&reply.body), "upstream connect error");
    }
    Ok(())
}

#[tokio::test]
async fn no_reply_of_the_filters_or_envoys_has_the_replica_header() -> Result<()> {
    let _seat = seats::one().await;
    let config = json!({ "deadlines": { "first_token": "1s" } });
    let check = async |setup| -> Result<()> {
        let replicas = replicas::<2>().await;
        let pool = envoy::Backend::pool("a", replicas.iter().map(Backend::url));
        let envoy = Envoy::start(Spec::new(setup, [pool], config.clone())).await?;
        let call = Call::chat().header(header::REPLICA, naming(&replicas[0]));
        let reset_while_held = Script::new().role().wait(ms(50)).reset();
        for script in [healthy(), Script::error(500), Script::silent(), reset_while_held] {
            replicas.iter().for_each(|replica| replica.play(script.clone()));
            let reply = Client::loopback()?.send(envoy.url(), &call).await;
            assert!(reply.status.is_some() && reply.header(header::REPLICA).is_none(), "{reply:?}");
        }
        let mut received = replicas.iter().flat_map(Backend::requests);
        assert!(received.all(|request| request.header(header::REPLICA).is_none()));
        Ok(())
    };
    for setup in Setup::GUARDED {
        check(setup).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_pool_follows_its_file_of_hosts() -> Result<()> {
    let _seat = seats::one().await;
    for setup in [Setup::TwoHops, Setup::Bare] {
        let replicas = replicas::<3>().await;
        let [first, second, third] = replicas.each_ref().map(Backend::address);
        let file = HostsFile::new("a", [first, second])?;
        let backends = [envoy::Backend::new("a", replicas[0].url())];
        let spec = Spec::new(setup, backends, json!({})).with_hosts(&file);
        assert_eq!(spec.filter_config()["routing"]["steer_replicas"], true);
        let envoy = Envoy::start(spec).await?;
        list_models(envoy.url(), 4).await?;
        assert_eq!(requests(&replicas), [2, 2, 0]);

        envoy.replace_hosts(&file, [Host(second, HostHealth::Draining), third.into()]).await?;
        list_models(envoy.url(), 4).await?;
        assert_eq!(requests(&replicas), [2, 2, 4]);
    }
    Ok(())
}

#[tokio::test]
async fn steering_is_set_up_exactly_where_it_is_declared() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (one, all) =
        (json!({ "url": "https://a" }), json!({ "url": "https://a", "resolve": "all" }));
    let in_a_rule = json!([{ "name": "r", "match": { "class": "batch" }, "routing": { "steer_replicas": true } }]);
    for (file, steers, discovery) in [
        (json!({ "backends": { "a": one } }), false, "LOGICAL_DNS"),
        (json!({ "backends": { "a": all } }), true, "STRICT_DNS"),
        (json!({ "backends": { "a": { "urls": ["https://a"] } } }), true, "STRICT_DNS"),
        (
            json!({ "backends": { "a": all }, "routing": { "steer_replicas": false } }),
            false,
            "STRICT_DNS",
        ),
        (
            json!({ "backends": { "a": one }, "routing": { "steer_replicas": true } }),
            true,
            "LOGICAL_DNS",
        ),
        (json!({ "backends": { "a": one }, "rules": in_a_rule }), true, "LOGICAL_DNS"),
    ] {
        let yaml = printed(&mut generate(folder.path(), &file, &[])?).await?;
        for text in [r#""steer_replicas": true"#, "StatefulSession", header::REPLICA] {
            assert_eq!(yaml.contains(text), steers, "{text} for {file}");
        }
        assert!(yaml.contains(discovery), "{file}");
    }
    Ok(())
}

#[tokio::test]
async fn a_filter_file_that_starts_to_steer_asks_for_a_restart() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (steers, warns) in [(false, false), (true, true), (true, false)] {
        let backends = json!({ "a": { "url": "http://a" } });
        let file = json!({ "backends": backends, "routing": { "steer_replicas": steers } });
        let mut command = generate(folder.path(), &file, &["--filter-file", "filter.yaml"])?;
        let warnings = String::from_utf8(finished(&mut command).await?.stderr)?;
        assert_eq!(warnings.contains("Restart Envoy"), warns, "{warnings}");
    }
    Ok(())
}

#[tokio::test]
async fn a_bad_pool_is_refused_with_its_cause() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (backend, expected) in [
        (json!({ "url": "http://a", "urls": ["http://b"] }), "both `url` and `urls`"),
        (json!({ "urls": [] }), "`urls` is empty"),
        (json!({ "urls": "http://a" }), "backends.a.urls: invalid type"),
        (json!({ "urls": ["http://a", "b:80"] }), "urls[1]: `b:80` is not an http"),
        (json!({ "urls": ["http://a", "http://A:80/v1"] }), "urls[1]: a is listed twice"),
        (json!({ "urls": ["http://[::1]", "http://[0::1]"] }), "[::1] is listed twice"),
        (json!({ "urls": ["http://a", "https://b"] }), "differ in their scheme"),
        (json!({ "urls": ["http://a/x", "http://b/y"] }), "differ in their path"),
        (json!({ "url": "http://a", "resolve": "each" }), "backends.a.resolve"),
        (json!({ "url": "http://127.0.0.1", "resolve": "all" }), "needs a URL with a name"),
    ] {
        let file = json!({ "backends": { "a": backend } });
        assert_refused(&mut generate(folder.path(), &file, &[])?, &[expected]).await?;
    }
    Ok(())
}
