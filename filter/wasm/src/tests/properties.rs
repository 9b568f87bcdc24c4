//! Seeded calls, with the bytes split anywhere and ticks and queue messages at any moment.
//!
//! The model itself fails a run in which a buffer is grown past its limit or bytes are left behind.

use fastrand::Rng;
use serde_json::json;

use super::rig::{Chat, Envoy, FINISH, HELD, OPENING, PROMPT, error_event, ms, prompt_of, token};
use crate::host::Side;
use crate::host::model::{End, Settings};

const SEEDS: u64 = 1000;

/// Names the seed of a run that fails, also when it is the model that panics.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

fn for_each_seed(mut run: impl FnMut(&mut Rng)) {
    for seed in (0..SEEDS).map(Seed) {
        run(&mut Rng::with_seed(seed.0));
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A proxy that may or may not have served a call yet, and so know about its option.
fn any_proxy(rng: &mut Rng, buffer_limit: usize, mut config: serde_json::Value) -> Envoy {
    let mut envoy =
        Envoy::new(Settings { allow_on_headers_stop_iteration: rng.bool(), buffer_limit });
    config["buffer_limit"] = json!(format!("{}KiB", buffer_limit >> 10));
    envoy.configure(&config.to_string());
    if rng.bool() {
        let id = envoy.streaming_call();
        envoy.finish(id);
    }
    envoy
}

/// Mostly small sizes, and now and then one up to `most`.
fn any_size(rng: &mut Rng, most: usize) -> usize {
    if rng.u8(..12) == 0 { rng.usize(..=most) } else { rng.usize(..=most.min(150)) }
}

fn split<'a>(rng: &mut Rng, mut bytes: &'a [u8], longest: usize) -> Vec<&'a [u8]> {
    let mut reads = Vec::new();
    while !bytes.is_empty() {
        let len = if bytes.len() > 5000 { rng.usize(..=longest) } else { any_size(rng, longest) };
        let (read, rest) = bytes.split_at(len.min(bytes.len()));
        reads.push(read);
        bytes = rest;
    }
    reads
}

/// What the event loop may do between two reads, in less than `most_ms`.
fn meanwhile(rng: &mut Rng, envoy: &mut Envoy, most_ms: u64) {
    for _ in 0..rng.u8(..3) {
        let span = ms(rng.u64(..=most_ms / 2));
        match rng.u8(..4) {
            0 => _ = envoy.deliver_message(),
            1 => _ = envoy.tick_within(span),
            2 => envoy.stand_still(span),
            _ => envoy.wait(span),
        }
    }
}

/// Ends a side in one of the ways that HTTP/1.1 and HTTP/2 do.
fn send_all(
    rng: &mut Rng,
    envoy: &mut Envoy,
    id: u32,
    side: Side,
    reads: &[&[u8]],
    gap: u64,
) -> End {
    let ending = rng.u8(..3);
    for (index, read) in reads.iter().enumerate() {
        meanwhile(rng, envoy, gap);
        envoy.send(id, side, read, ending == 0 && index + 1 == reads.len());
    }
    meanwhile(rng, envoy, gap);
    match ending {
        0 if !reads.is_empty() => {}
        1 => {
            envoy.send_trailers(id, side);
            return End::Trailers;
        }
        _ => envoy.send(id, side, b"", true),
    }
    End::Clean
}

fn any_events(rng: &mut Rng, largest: usize) -> Vec<String> {
    let mut events = vec![OPENING.to_owned()];
    for _ in 0..rng.usize(1..12) {
        events.push(match rng.u8(..6) {
            0 => ": ping\n\n".into(),
            _ => token(&"x".repeat(1 + any_size(rng, largest))),
        });
    }
    events.push(token("last"));
    events
}

/// A comment is whole at the end of its line.
fn whole_events(sent: &str) -> &str {
    let len = sent.rfind("\n\n").map_or(0, |at| at + 2);
    if sent.ends_with(": ping\n") { sent } else { sent.split_at(len).0 }
}

/// A call whose backend has sent its headers, on a proxy that may release them at any moment.
fn any_call(rng: &mut Rng, buffer_limit: usize) -> (Envoy, u32) {
    let hold = pick(rng, &["5ms", "40ms", "30s"]);
    let deadlines = json!({"first_token": "60s", "stall": "30s", "hold": hold});
    let mut envoy = any_proxy(rng, buffer_limit, json!({ "deadlines": deadlines }));
    let id = envoy.ask(PROMPT);
    envoy.open_stream(id);
    (envoy, id)
}

#[test]
fn a_healthy_answer_arrives_byte_for_byte() {
    for_each_seed(|rng| {
        let limit = pick(rng, &[32 << 10, 256 << 10, 1 << 20]);
        let (mut envoy, id) = any_call(rng, limit);
        let answer = any_events(rng, 150_000).concat() + FINISH;
        let reads = split(rng, answer.as_bytes(), limit.min(128 << 10));
        let end = send_all(rng, &mut envoy, id, Side::Response, &reads, 20);
        assert!(envoy.client(id).body == answer.as_bytes());
        assert_eq!(envoy.client(id).end, end);
        assert_eq!(envoy.timeline(id)["outcome"], "ok");
    });
}

#[test]
fn no_whole_event_after_the_first_token_is_kept_waiting() {
    for_each_seed(|rng| {
        let (mut envoy, id) = any_call(rng, HELD.buffer_limit);
        envoy.emit(id, &token("a"));
        let answer = any_events(rng, 3000).concat();
        let mut sent = token("a");
        for read in split(rng, answer.as_bytes(), 4000) {
            envoy.send(id, Side::Response, read, false);
            sent += str::from_utf8(read).unwrap();
            if rng.bool() {
                while envoy.deliver_message() {}
                assert_eq!(envoy.client(id).text(), whole_events(&sent));
            }
            meanwhile(rng, &mut envoy, 20);
        }
    });
}

#[test]
fn a_broken_answer_is_whole_events_and_then_an_error() {
    let mut error_events = 0;
    for_each_seed(|rng| {
        let limit = pick(rng, &[32 << 10, 256 << 10, 1 << 20]);
        let (mut envoy, id) = any_call(rng, limit);
        let largest = pick(rng, &[3000, 150_000]);
        let answer = any_events(rng, largest).concat();
        let sent = &answer[..rng.usize(1..answer.len() - 2)];
        let reads = split(rng, sent.as_bytes(), limit.min(128 << 10));
        let stalls = rng.bool();
        if stalls {
            for read in &reads {
                meanwhile(rng, &mut envoy, 20);
                envoy.send(id, Side::Response, read, false);
            }
        } else {
            send_all(rng, &mut envoy, id, Side::Response, &reads, 20);
        }
        envoy.wait(ms(61_000));

        assert!(envoy.is_closed(id), "the stream hangs");
        let client = envoy.client(id).clone();
        let timeline = envoy.timeline(id);
        let outcome = timeline["outcome"].as_str().unwrap();
        assert_ne!(outcome, "ok");
        let whole = whole_events(sent);
        let text = client.text();
        if client.status() != Some(200) {
            assert_eq!(client.header("x-tokenclock-reason"), Some(outcome));
        } else if timeline["limited"].to_string().contains("no_error_event") {
            let ordinary = limit == HELD.buffer_limit && largest == 3000;
            assert!(!ordinary, "an ordinary stream got no error event");
            assert!(sent.starts_with(&text) && client.end == End::Reset);
        } else {
            // At the very end, an event that lacks only its blank line counts as whole.
            let rest = text.strip_prefix(whole).expect("whole events are missing");
            let rest = rest.strip_prefix(&sent[whole.len()..]).map_or(rest, |after| {
                if !stalls && sent.trim_end().ends_with("}]}") { after.trim_start() } else { rest }
            });
            assert_eq!(error_event(rest).as_deref(), Some(outcome), "{rest:?}");
            error_events += 1;
        }
    });
    assert!(error_events > SEEDS / 3, "only {error_events} runs had an error event");
}

#[test]
fn a_request_arrives_whole_and_is_edited_fully_or_not_at_all() {
    let mut edited = 0;
    for_each_seed(|rng| {
        let limit = pick(rng, &[32 << 10, 256 << 10]);
        let mut backend = json!({"max_concurrent": 1});
        if rng.bool() {
            backend["model"] = json!("larger");
        }
        let config = json!({"backends": {"a": backend}, "deadlines": {"queue": "10m"}});
        let mut envoy = any_proxy(rng, limit, config);
        // It has the only slot, and sends no body, so that the proxy learns nothing from it.
        let line = [(":method", "POST"), (":path", "/v1/chat/completions")];
        let ahead = rng.bool().then(|| envoy.request(&line, true));

        let prompt = prompt_of(any_size(rng, 2 * limit));
        let length = prompt.len().to_string();
        let headers = [("content-length", length.as_str()), ("expect", "100-continue")];
        let headers: Vec<_> = headers.into_iter().filter(|_| rng.bool()).collect();
        let id = envoy.begin(&headers);
        let reads = split(rng, prompt.as_bytes(), limit / 2);
        let (early, late) = reads.split_at(rng.usize(..reads.len()));
        for read in early {
            meanwhile(rng, &mut envoy, 600);
            envoy.send(id, Side::Request, read, false);
        }
        if rng.bool() {
            ahead.inspect(|ahead| envoy.client_leaves(*ahead));
        }
        let end = send_all(rng, &mut envoy, id, Side::Request, late, 600);
        ahead.inspect(|ahead| envoy.client_leaves(*ahead));
        envoy.wait(ms(1000));

        if envoy.is_closed(id) {
            // A body that Envoy cannot keep cannot wait.
            assert!(ahead.is_some() && prompt.len() > limit / 4);
            assert_eq!(envoy.client(id).header("x-tokenclock-reason"), Some("queue_full"));
            return;
        }
        let got = envoy.backend(id).clone();
        assert_eq!(got.end, end);
        if got.text() == prompt.replace(r#""model":"m""#, r#""model":"larger""#) {
            edited += 1;
        } else {
            assert!(got.text() == prompt, "the body is damaged");
            assert!(backend.get("model").is_none() || prompt.len() > limit / 4);
        }
    });
    assert!(edited > SEEDS / 3, "only {edited} requests were edited");
}
