//! Assertions that say what was expected and show what came.

use super::*;

/// How late a deadline may be noticed on a busy machine. None may come early.
pub const SLACK: Duration = ms(900);

#[track_caller]
pub fn assert_served_by(reply: &Reply, backend: &str) {
    let served = reply.is_complete() && reply.backend() == Some(backend);
    assert!(served, "expected a whole answer from {backend}: {reply:?}");
}

#[track_caller]
pub fn assert_all_served(replies: &[Reply]) {
    let failed: Vec<_> = replies.iter().filter(|reply| !reply.is_complete()).collect();
    assert!(failed.is_empty(), "{} calls failed, such as {:?}", failed.len(), failed[0]);
}

/// The filter's own HTTP error, in the chat dialect.
#[track_caller]
pub fn assert_refused(reply: &Reply, status: u16, reason: Outcome) {
    let got = (reply.status, &reply.ending);
    assert_eq!(got, (Some(status), &Ending::HttpError(Some(reason))), "{reply:?}");
    assert_eq!(reply.json()["error"]["code"], reason.as_str(), "{reply:?}");
    assert_eq!(reply.header(header::RETRY), None, "{reply:?}");
}

/// A stream of whole chat events, of which the last is the filter's error.
#[track_caller]
pub fn assert_error_event(reply: &Reply, reason: Outcome) {
    assert_eq!(reply.ending, Ending::ErrorEvent(Some(reason)), "{reply:?}");
    assert!(reply.body.ends_with(b"\n\n"), "{reply:?}");
    assert_eq!(events(reply).last().unwrap()["error"]["code"], reason.as_str(), "{reply:?}");
}

/// Checks that something took `expected`, give or take the machine's [`SLACK`].
#[track_caller]
pub fn assert_took(took: Duration, expected: Duration) {
    let on_time = took >= expected.mul_f64(0.95) && took < expected + SLACK;
    assert!(on_time, "took {took:?}, expected {expected:?}");
}

/// Checks a field of a timeline that holds one word.
#[track_caller]
pub fn assert_word(field: &Option<String>, word: impl ToString) {
    assert_eq!(field.as_deref(), Some(word.to_string().as_str()));
}

/// The JSON of each `data:` line. It must all parse.
#[track_caller]
pub fn events(reply: &Reply) -> Vec<Value> {
    let text = reply.text();
    let data = text.lines().filter_map(|line| line.strip_prefix("data: "));
    let parse = |data| serde_json::from_str(data).unwrap_or_else(|_| panic!("not JSON: {data}"));
    data.filter(|&data| data != "[DONE]").map(parse).collect()
}

/// The text of a chat stream.
#[track_caller]
pub fn content(reply: &Reply) -> String {
    events(reply)
        .iter()
        .filter_map(|event| event["choices"][0]["delta"]["content"].as_str())
        .collect()
}

pub fn count_served_by(replies: &[Reply], backend: &str) -> usize {
    replies.iter().filter(|reply| reply.is_complete() && reply.backend() == Some(backend)).count()
}

/// Waits until the backend has seen its peer leave `count` requests.
pub async fn wait_for_cancelled(backend: &Backend, count: usize) {
    backend.wait_until(|counts| counts.cancelled >= count).await.unwrap();
}

/// Waits until the backend is serving `count` requests.
pub async fn wait_for_in_flight(backend: &Backend, count: usize) {
    backend.wait_until(|counts| counts.in_flight == count).await.unwrap();
}

/// A time from a timeline, which must have it.
#[track_caller]
pub fn span(field_ms: Option<f64>) -> Duration {
    tokenclock_core::time::from_ms(field_ms.expect("the timeline has this time"))
}

pub fn sorted(spans: impl Iterator<Item = Duration>) -> Vec<Duration> {
    let mut spans: Vec<_> = spans.collect();
    spans.sort();
    spans
}

/// Checks that the last third of these readings is within 5% of the middle third.
#[track_caller]
pub fn assert_level(memory_mib: &[f64]) {
    let median = |values: &[f64]| {
        let mut values = values.to_vec();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    let third = memory_mib.len() / 3;
    let (middle, last) = (median(&memory_mib[third..2 * third]), median(&memory_mib[2 * third..]));
    println!("Memory: {middle:.1} MiB in the middle third and {last:.1} MiB in the last");
    assert!(last < middle * 1.05, "memory keeps growing: {memory_mib:.0?}");
}
