//! Waiters are woken when something changes, and hold nobody up. `make bench` has the figures.

use super::*;

#[tokio::test]
async fn a_slot_freed_on_one_worker_starts_anothers_waiter_at_once() {
    let file = json!({"backends": {"a": {"max_concurrent": 1}}, "routing": {"prefer": ["a"]}});
    let rig = generated(healthy(), file).workers(4).alone().start().await;

    assert_all_served(&rig.calls(&chat_on_any_worker(), 40, 40).await);

    // Three handovers in four are to another worker.
    let requests = rig.a.wait_for_ended(40).await.unwrap();
    let idle = |pair: &[Received]| pair[1].arrived - pair[0].ended.unwrap().1;
    let idle = sorted(requests.windows(2).map(idle));
    assert!(idle[idle.len() * 3 / 4] < ms(30), "the slot stood idle for {idle:?}");
    assert!(rig.workers_used().await > 2);
}

#[tokio::test]
async fn a_change_of_health_under_thousands_of_waiters_freezes_no_stream() {
    const WAITERS: u32 = 4000;
    const CONNECTIONS: usize = 16;
    let file = json!({
        "backends": {"a": {"max_concurrent": 3}, "b": {"max_concurrent": CONNECTIONS}},
        "admission": {"max_queued": WAITERS},
        "deadlines": {"queue": "2m"},
    });
    let scenario = generated(Script::silent(), file).b(Script::healthy(10_000, ms(50)));
    let rig = scenario.workers(4).alone().start().await;
    let clients: Vec<_> = (0..CONNECTIONS).map(|_| Client::loopback_http2().unwrap()).collect();
    let spawn = |index: usize, call: Call| {
        let (client, url) = (clients[index % CONNECTIONS].clone(), rig.envoy.url().to_owned());
        tokio::spawn(async move { client.send(url, &call).await })
    };
    let _on_a: Vec<_> = (0..3).map(|index| spawn(index, Call::chat())).collect();
    wait_for_in_flight(&rig.a, 3).await;
    let request = |client: reqwest::Client| {
        let url = format!("{}/v1/chat/completions", rig.envoy.url());
        client.post(url).body(Call::chat().payload()).send()
    };
    let client = || tokenclock::http::loopback_builder().read_timeout(secs(30)).build().unwrap();
    let streams = join_all((0..CONNECTIONS).map(|_| request(client()))).await;
    let _waiters: Vec<_> = (0..WAITERS).map(|index| spawn(index as usize, Call::chat())).collect();
    wait_for_queued(&rig, WAITERS).await;

    let until = Instant::now() + secs(2);
    let longest_gap = async |stream: reqwest::Result<reqwest::Response>| {
        let (mut stream, mut longest) = (stream.unwrap(), Duration::ZERO);
        while Instant::now() < until {
            let asked = Instant::now();
            assert!(stream.chunk().await.unwrap().is_some(), "a stream has ended");
            longest = longest.max(asked.elapsed());
        }
        // Its slot stays taken.
        (longest, stream)
    };
    let (gaps, ()) = tokio::join!(join_all(streams.into_iter().map(longest_gap)), rig.a.stop());

    assert_word(&rig.health("a").await.signal, Signal::Failures);
    let longest = gaps.iter().map(|(gap, _)| *gap).max().unwrap();
    assert!(longest < SLACK, "a stream stood still for {longest:?}");
    assert!(rig.status().await.queued > WAITERS * 9 / 10);
    rig.stop();
}
