//! What `tokenclock probe` says when something is wrong.

use serde_json::json;
use tokenclock::mock::gpu::{Gpu, Profile};
use tokenclock::mock::{Backend, Script, ms};

use crate::support::{Folder, Output};

#[tokio::test]
async fn a_wrong_url_or_model_is_explained_and_an_earlier_run_is_kept() {
    let gpu = Gpu::start(Profile::vllm()).await.unwrap();
    let stopped = Backend::start("a", Script::silent()).await.unwrap();
    stopped.stop().await;
    let folder = Folder::new().with("out", "an earlier run\n");
    for (arguments, words) in [
        (format!("{} -m mock", stopped.url()), "nothing is listening at"),
        (
            format!("{} -m mock --cold --timeout 300ms", stopped.url()),
            "did not start within --timeout",
        ),
        (stopped.url(), "name the model with --model"),
        (format!("{}/api -m mock", gpu.url()), "/api/chat/completions was not found (404)"),
        (format!("https://{} -m mock", gpu.address()), "does not answer in TLS"),
        (format!("{} -m mokc", gpu.url()), "has no model named \"mokc\". It serves mock."),
        (
            format!("{} {} -m mock --max-tokens 1", stopped.url(), gpu.url()),
            "nothing is listening at",
        ),
    ] {
        folder.run(&format!("probe {arguments} -o out")).await.refuses(words);
    }
    assert_eq!(folder.read("out"), "an earlier run\n");
}

#[tokio::test]
async fn a_wrong_key_is_explained_and_never_shown() {
    let echo = json!({"error": {"message": "Incorrect API key: sk-secret"}});
    let backend = Backend::start("a", Script::new().status(401).json(&echo)).await.unwrap();
    let (folder, arguments) =
        (Folder::new(), format!("probe {}/v1?key=sk-secret -m m", backend.url()));
    let output = Output::of(folder.command(&arguments).env("OPENAI_API_KEY", "sk-secret")).await;
    output.refuses("rejected the API key in OPENAI_API_KEY (401). It said: Incorrect API key");
    assert!(!output.stderr.contains("sk-secret"));
    assert_eq!(backend.counts().requests, 1);
    folder.run(&arguments).await.refuses("wants an API key");
}

#[tokio::test]
async fn each_kind_of_bad_answer_is_explained() {
    let backend = Backend::start("a", Script::silent()).await.unwrap();
    let whole = json!({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]});
    for (script, words) in [
        (Script::loading(), "still loading its model"),
        (Script::error(429), "no request completed: 127.0.0.1"),
        (Script::context_length(), "the prompt is too long"),
        (
            Script::new().status(308).header("location", "/elsewhere").body(""),
            "redirects to /elsewhere",
        ),
        (
            Script::new().header("content-type", "text/html").body("<html>Sign in"),
            "text/html, not a stream",
        ),
        (Script::new().json(&whole), "not a stream"),
        (Script::new().role().finish().done(), "sent no token"),
    ] {
        backend.play(script);
        Folder::new().run(&format!("probe {} -m m -n 2", backend.url())).await.refuses(words);
    }
    backend.play(Script::silent());
    Folder::new()
        .run(&format!("probe {} -m m --timeout 200ms", backend.url()))
        .await
        .refuses("within --timeout");
}

#[tokio::test]
async fn failures_among_successes_are_counted_and_recorded() {
    let (backend, folder) =
        (Backend::start("a", Script::healthy(4, ms(5))).await.unwrap(), Folder::new());
    [Script::error(429), Script::new().tokens(2, ms(5))]
        .into_iter()
        .for_each(|script| backend.play_once(script));
    let output = folder.run(&format!("probe {} -m m -n 5 -o out", backend.url())).await.succeeded();
    output
        .says("completed 3 of 5")
        .says("is limiting requests (429)")
        .says("before the answer was finished");
    let outcomes = &folder.json("report out").await["outcomes"];
    assert_eq!(*outcomes, json!({"ok": 3, "truncated": 1, "upstream_error (throttled)": 1}));
}

#[tokio::test]
async fn a_connection_that_the_server_had_closed_is_tried_once_more() {
    let backend = Backend::start("a", Script::healthy(4, ms(5))).await.unwrap();
    backend.play_once(Script::new().reset());
    let arguments = format!("probe {} -m m -n 2", backend.url());
    assert_eq!(Folder::new().json(&arguments).await["completed"], 2);
    backend.play(Script::new().reset());
    Folder::new().run(&arguments).await.refuses("gave no response");
    assert_eq!(backend.counts().requests, 5);
}

#[tokio::test]
async fn bad_options_are_refused_before_any_request() {
    let backend = Backend::start("a", Script::silent()).await.unwrap();
    let folder = Folder::new()
        .with("empty", "\n")
        .with("latin", b"one\ncaf\xe9")
        .with("p.csv", "prompt\na")
        .with("p", "a");
    for (options, words) in [
        ("-n 0", "--requests"),
        ("--rate 0", "expected a number"),
        ("--rate 1 -c 2", "cannot be used with"),
        ("--every 5", "unit"),
        ("--sweep 500", "far apart"),
        ("--api-key-env NO_SUCH_VARIABLE", "not set"),
        ("--extra-body [1]", "expected a map"),
        ("--prompts missing", "cannot use the prompts in missing"),
        ("--prompts empty", "holds no prompt"),
        ("--prompts latin", "line 2 is not UTF-8"),
        ("--prompts p.csv", "it is a table"),
        ("--prompts p -o ./p", "would overwrite the prompts"),
        ("-o no/folder", "cannot write no/folder"),
    ] {
        folder.run(&format!("probe {} -m m {options}", backend.url())).await.refuses(words);
    }
    assert_eq!(backend.counts().requests, 0);
}
