//! What `on_failure` does once a filter's VM has crashed, and a bad configuration at the start.
//!
//! The filter has no way to crash on demand, so a module that does nothing else stands in for it.

use anyhow::Result;
use serde_json::json;
use tokenclock::client::{Call, Client, Reply};
use tokenclock::envoy::{Backend, Envoy, Launch, OnFailure, Setup, Spec, bootstrap};
use tokenclock::mock::{self, Script, ms};

use crate::support::seats;

/// A proxy-wasm module that traps on a request with no body, and lets all others through.
fn fragile_module() -> Vec<u8> {
    const I32: u8 = 0x7f;
    let sized = |bytes: &[u8]| [&[u8::try_from(bytes.len()).unwrap()], bytes].concat();
    let section = |id: u8, items: &[Vec<u8>]| {
        [vec![id], sized(&[vec![items.len() as u8], items.concat()].concat())].concat()
    };
    let export =
        |name: &str, kind: u8, index: u8| [sized(name.as_bytes()), vec![kind, index]].concat();
    let types = [
        vec![0x60, 0, 0],
        vec![0x60, 1, I32, 1, I32],
        vec![0x60, 3, I32, I32, I32, 1, I32],
        vec![0x60, 2, I32, I32, 0],
    ];
    let exports = [
        export("memory", 2, 0),
        export("proxy_abi_version_0_2_1", 0, 0),
        export("malloc", 0, 1),
        export("proxy_on_request_headers", 0, 2),
        export("proxy_on_context_create", 0, 3),
    ];
    let nothing = sized(&[0, 0x0b]);
    // i32.const 8
    let malloc = sized(&[0, 0x41, 8, 0x0b]);
    // if (local.get $end_of_stream) { unreachable }; i32.const CONTINUE
    let on_request_headers = sized(&[0, 0x20, 2, 0x04, 0x40, 0x00, 0x0b, 0x41, 0, 0x0b]);
    [
        b"\0asm\x01\0\0\0".to_vec(),
        section(1, &types),
        section(3, &[vec![0], vec![1], vec![2], vec![3]]),
        section(5, &[vec![0, 1]]),
        section(7, &exports),
        section(10, &[nothing.clone(), malloc, on_request_headers, nothing]),
    ]
    .concat()
}

struct Crashed {
    envoy: Envoy,
    a: mock::Backend,
    b: mock::Backend,
}

impl Crashed {
    async fn start(on_failure: OnFailure) -> Result<Self> {
        let a = mock::Backend::start("a", Script::healthy(3, ms(1))).await?;
        let b = mock::Backend::start("b", Script::healthy(3, ms(1))).await?;
        let module = tempfile::NamedTempFile::new()?;
        std::fs::write(&module, fragile_module())?;
        let backends = [Backend::new("a", a.url()), Backend::new("b", b.url())];
        let spec = Spec::new(Setup::TwoHops, backends, json!({ "retry": { "max_attempts": 3 } }));
        let envoy =
            Envoy::start(Spec { on_failure, module: Some(module.path().into()), ..spec }).await?;
        let crashed = Self { envoy, a, b };

        assert!(crashed.call(Call::chat()).await?.is_complete());
        tokenclock::http::loopback_builder().build()?.get(crashed.envoy.url()).send().await?;
        crashed.envoy.wait_for_log("unreachable").await?;
        Ok(crashed)
    }

    async fn call(&self, call: Call) -> Result<Reply> {
        Ok(Client::loopback()?.send(self.envoy.url(), &call).await)
    }
}

#[tokio::test]
async fn failing_closed_refuses_every_request() -> Result<()> {
    let _seat = seats::one().await;
    let proxy = Crashed::start(OnFailure::Closed).await?;
    // Longer than the back-off after which `reload` would start a new VM.
    tokio::time::sleep(ms(1_500)).await;
    assert_eq!(proxy.call(Call::chat()).await?.status, Some(503));
    assert_eq!(proxy.a.counts().requests, 1);
    Ok(())
}

#[tokio::test]
async fn failing_open_serves_from_the_first_backend_whatever_the_client_asks() -> Result<()> {
    let _seat = seats::one().await;
    let proxy = Crashed::start(OnFailure::Open).await?;
    let reply = proxy.call(Call::chat().header("x-tokenclock-backend", "b")).await?;
    assert!(reply.is_complete(), "{reply:?}");
    assert_eq!(proxy.b.counts().requests, 0);
    Ok(())
}

#[tokio::test]
async fn failing_open_never_retries() -> Result<()> {
    let _seat = seats::one().await;
    let proxy = Crashed::start(OnFailure::Open).await?;
    let marked = Script::error(500).header("x-tokenclock-retry", "1");
    for (fault, script) in [("a reset", Script::new().reset()), ("a forged mark", marked)] {
        let before = proxy.a.counts().requests;
        proxy.a.play(script);
        let reply = proxy
            .call(Call::chat().header("x-envoy-retry-on", "5xx").leave_after(ms(10_000)))
            .await?;
        assert_eq!(proxy.a.counts().requests - before, 1, "{fault}");
        assert!(reply.status >= Some(500), "{fault}: {reply:?}");
    }
    Ok(())
}

#[tokio::test]
async fn reloading_on_failure_serves_again_by_itself() -> Result<()> {
    let _seat = seats::one().await;
    let proxy = Crashed::start(OnFailure::Reload).await?;
    for _ in 0..300 {
        let reply = proxy.call(Call::chat()).await?;
        if reply.is_complete() {
            assert_eq!(proxy.envoy.stats().await?["wasm.tokenclock.vm_reload_success"], 1);
            return Ok(());
        }
        assert_eq!(reply.status, Some(503));
        tokio::time::sleep(ms(100)).await;
    }
    panic!("no new VM after 30 s");
}

#[tokio::test]
async fn envoy_does_not_start_with_a_bad_configuration_even_when_failing_open() -> Result<()> {
    let _seat = seats::one().await;
    let a = mock::Backend::start("a", Script::silent()).await?;
    let spec = Spec::new(Setup::Held, [Backend::new("a", a.url())], json!({ "deadline": {} }));
    let bootstrap = bootstrap::bootstrap(&Spec { on_failure: OnFailure::Open, ..spec })?;
    let error =
        Envoy::start_raw(&bootstrap, &Launch::default()).await.expect_err("it started").to_string();
    assert!(
        error.contains("Envoy stopped") && error.contains("configuration rejected: deadline"),
        "{error}"
    );
    Ok(())
}
