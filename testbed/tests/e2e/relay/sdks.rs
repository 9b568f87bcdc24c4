//! The official clients put a continued or a hedged stream together as one message.

use tokenclock::mock::Received;

use super::*;
use crate::streams::sdks::run;

const CASES: [&str; 4] = ["unbroken", "continued", "hedged", "kept-alive"];

fn preferred(request: &Received) -> Script {
    match request.header("x-case").unwrap() {
        "unbroken" => story(),
        "continued" => story().breaks_after(5, Break::Reset),
        "hedged" => Script::silent(),
        _ => story().breaks_after(5, Break::Stall),
    }
}

#[tokio::test]
#[ignore = "needs the official clients: make test-sdks"]
async fn official_clients_read_a_continued_or_hedged_answer_as_one_message() {
    let python = std::env::var("SDK_PYTHON").expect("run `make test-sdks`");
    let hedged = json!({ "match": { "headers": { "x-case": "hedged" } }, "hedge": { "after": "200ms", "budget_ratio": 1 } });
    let rig =
        relay(story()).config(json!({ "keep_alive": "200ms", "rules": [hedged] })).start().await;
    rig.a.play_with(preferred);
    let arguments = |script| [&[script, rig.envoy.url()][..], &CASES].concat();

    let mut messages: Vec<Value> = run(&python, &arguments("messages.py")).await;
    messages.extend(run::<Value>("node", &arguments("messages.mjs")).await);

    assert_eq!(messages.len(), 5 * CASES.len());
    for message in &messages {
        let expected = json!({
            "texts": [Script::continuable_text(LENGTH)],
            "finished": true,
            "usage": [Script::CONTINUABLE_INPUT_TOKENS, LENGTH],
        });
        assert_eq!(message["read"], expected, "{message}");
    }
    assert_eq!(rig.b.counts().requests, 5 * (CASES.len() - 1));
}
