//! Several models, tenants and providers behind one proxy, as `generate` sets it up.

mod fallback;
mod large;
mod models;
mod tasks;
mod tenants;
mod waiters;
mod whole;

use tokenclock::envoy::Spec;
use tokenclock::generate::Deployment;
use tokenclock::mock::Received;
use tokenclock_core::wire::Dialect;

use crate::support::*;

const KEY_VARIABLE: &str = "HOSTED_KEY";
const KEY: &str = "sk-the-proxys-own";

/// A scenario that runs a file of backends with the generator's defaults. The file's backends are
/// `a` and `b`, whose URLs are filled in. Unless it has `routing`, `b` is `a`'s fallback.
fn generated(a: Script, mut file: Value) -> Scenario {
    Scenario::new(a).spec(move |spec| {
        for backend in &spec.backends {
            file["backends"][&backend.name]["url"] = json!(backend.url);
        }
        file["backends"].as_object_mut().unwrap().sort_keys();
        file["status_path"] = spec.config["status_path"].clone();
        file["proxy"] = json!({"listen": "127.0.0.1:0", "admin": "127.0.0.1:0"});
        let generated = Deployment::from_value(file).unwrap().spec(spec.setup).unwrap();
        *spec = Spec { module: None, ..generated };
        spec.launch.env.push((KEY_VARIABLE.into(), KEY.into()));
    })
}

/// `file`, with the model `coder` on `b` alone and all others on `a` alone.
fn coder_on_b(mut file: Value) -> Value {
    file["routing"] = json!({"prefer": ["a"]});
    file["rules"] =
        json!([{"name": "code", "match": {"model": "coder"}, "routing": {"prefer": ["b"]}}]);
    file
}

fn of_tenant(tenant: &str) -> Call {
    chat_on_any_worker().header("x-tenant", tenant)
}

/// A call that gets one JSON body, whatever its API.
fn post(path: &str, body: &Value) -> Call {
    Call::new(Dialect::Chat, path, json!({"stream": false})).raw_body(body.to_string())
}

#[track_caller]
fn last_request(backend: &Backend) -> Received {
    backend.requests().pop().unwrap_or_else(|| panic!("{} got no request", backend.name()))
}

async fn wait_for_queued(rig: &Rig, count: u32) {
    rig.wait_for_status(|status| status.queued == count).await;
}
