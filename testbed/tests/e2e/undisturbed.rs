//! Tests in which the jitter that other tests cause would be real load. Like those of `volume`,
//! they sort near the end, where waiting for all the others costs least.

use tokenclock_core::telemetry::status::Status;

use crate::support::*;

#[tokio::test]
async fn captures_of_idle_servers_show_no_load() {
    let servers = ["llama", "vllm"];
    let rules =
        servers.map(|server| json!({"name": server, "match": {"model": format!("{server}-*")}}));
    let rig = Scenario::new(healthy()).config(json!({"rules": rules})).alone().start().await;
    rig.a.play_with(|request| capture(request.json()["model"].as_str().unwrap()));

    for wave in [0..3, 3..6, 6..10] {
        let names = wave.flat_map(|n| servers.map(|server| format!("{server}-cv-idle-{n}")));
        let replay = async |name| assert_served_by(&rig.call(&Call::chat().model(name)).await, "a");
        join_all(names.map(replay)).await;
    }

    let both_measured = |status: &Status| {
        status.backends[0].health.iter().filter(|health| health.gap_cv.is_some()).count() == 2
    };
    rig.wait_for_status(both_measured).await;
    assert_eq!(rig.load_reports(), [""; 0]);
}
