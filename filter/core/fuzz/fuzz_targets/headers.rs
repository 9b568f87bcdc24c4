//! Any lines, as the headers of a request and of its response.

#![no_main]

use std::rc::Rc;
use std::sync::LazyLock;

use tokenclock_core::call::{Call, Ending, Hold, Origin};
use tokenclock_core::config::Config;
use tokenclock_core::guard::Guard;
use tokenclock_core::headers::Headers;
use tokenclock_core::sim::{Memory, Metrics};
use tokenclock_core::telemetry::timeline::Timeline;
use tokenclock_core::time::Instant;

const CONFIG: &str = r#"{
    "backends": {"a": {"max_concurrent": 2}, "b": {}},
    "routing": {"prefer": ["a"], "fallback": ["b"], "allow_client_directive": true},
    "retry": {"max_attempts": 3},
    "admission": {"tenant_header": "x-tenant", "max_per_tenant": 1},
    "rules": [{"name": "r", "match": {"host": "*.test", "headers": {"x-team": "a*b"}}}]
}"#;
static PARSED: LazyLock<Config> = LazyLock::new(|| Config::parse(CONFIG.as_bytes()).unwrap());

fn header(line: &[u8]) -> Option<(&str, &[u8])> {
    let (name, value) = line.split_at(line.iter().position(|byte| *byte == b' ')?);
    Some((str::from_utf8(name).ok()?.strip_suffix(':')?, &value[1..]))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut headers = Headers(input.split(|byte| *byte == b'\n').filter_map(header).collect());
    headers.0.extend([(":method", &b"POST"[..]), (":path", b"/v1/chat/completions")]);
    let store = Rc::new(Memory::default());
    let metrics = Box::new(Metrics(store.clone()));
    let guard = &mut Guard::new(PARSED.clone(), "fuzz", store, metrics, 1);

    // The second attempt meets whatever the first has left in the shared state.
    for id in 1..3 {
        let now = Instant::from_millis(1000 * u64::from(id));
        let Some(mut call) = Call::open(guard, id, now, || 1_700_000_000_000, &headers) else {
            return;
        };
        call.request_body(guard, now, br#"{"stream":true}"#, true);
        call.admit(guard, now, true);
        call.response_headers(guard, now, &headers, Origin::Backend, Hold::Bytes(1024));
        call.response_body(guard, now, input, true);
        serde_json::from_str::<Timeline>(&call.close(guard, now, Ending::ClientGone)).unwrap();
    }
});
