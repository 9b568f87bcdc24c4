//! Each cause is planted in the mock GPU. The report names it, or says that the data cannot tell.

use std::time::Duration;

use tokenclock::mock::gpu::{Competitors, Profile};
use tokenclock::report::diagnosis::Cause::{self, *};
use tokenclock::report::diagnosis::Certainty::{self, *};
use tokenclock::report::diagnosis::{Diagnosis, Examiner};
use tokenclock::report::log::Log;
use tokenclock_core::telemetry::timeline::Timeline;

use crate::simulation::{calm, calm_then_burst, every_third, simulate, simulate_with};

fn diagnose(timelines: Vec<Timeline>) -> Diagnosis {
    Examiner::new(&timelines.into_iter().collect(), None).diagnose()
}

fn diagnose_against(before: Vec<Timeline>, after: Vec<Timeline>) -> Diagnosis {
    let [before, after]: [Log; 2] = [before, after].map(Log::from_iter);
    Examiner::new(&after, Some(&before)).diagnose()
}

fn named(diagnosis: &Diagnosis) -> Vec<(Cause, Certainty)> {
    diagnosis.findings.iter().map(|finding| (finding.cause, finding.certainty)).collect()
}

fn admits(diagnosis: &Diagnosis, words: &str) -> bool {
    diagnosis.cannot_tell.iter().any(|question| question.contains(words))
}

#[test]
fn a_calm_server_has_no_finding() {
    for profile in [Profile::vllm(), Profile::llama_cpp()] {
        assert_eq!(named(&diagnose(simulate(&profile, &calm(60)))), []);
    }
}

#[test]
fn queueing_is_measured_if_the_server_reports_prefill_and_otherwise_inferred() {
    for (reports_prefill, certainty) in [(true, Measured), (false, Inferred)] {
        let profile = Profile { slots: 2, reports_prefill, ..Profile::vllm() };
        let diagnosis = diagnose(simulate(&profile, &calm_then_burst(20)));
        assert_eq!(named(&diagnosis), [(BackendQueue, certainty)]);
        assert_eq!(diagnosis.findings[0].attempts, 18);
        assert_eq!(diagnosis.findings[0].period.as_ref().unwrap()[0], "2027-01-15T08:10:00Z");
        assert_eq!(admits(&diagnosis, "both are unobserved"), !reports_prefill);
    }
}

#[test]
fn queueing_is_found_in_a_log_that_has_no_calm_period() {
    let profile = Profile { slots: 2, ..Profile::vllm() };
    let diagnosis = diagnose(simulate(&profile, &calm_then_burst(30)[30..]));
    assert_eq!(named(&diagnosis), [(BackendQueue, Inferred)]);
}

#[test]
fn a_queue_of_other_peoples_requests_is_undecidable() {
    let profile = Profile { slots: 1, ..Profile::vllm() };
    let diagnosis = diagnose(simulate_with(&profile, &calm(40), 20, Competitors::decode(1)));
    assert_eq!(named(&diagnosis), [(LateFirstToken, Undecidable)]);
}

#[test]
fn long_prompts_are_not_taken_for_a_queue() {
    for (profile, certainty, slope) in
        [(Profile::vllm(), Inferred, "100 ms"), (Profile::llama_cpp(), Measured, "160 ms")]
    {
        let diagnosis =
            diagnose(simulate(&profile, &every_third(60, |request| request.input = 8000)));
        assert_eq!(named(&diagnosis), [(LongPrompts, certainty)]);
        assert!(
            diagnosis.findings[0].evidence.contains(&format!("tokens add {slope}")),
            "{diagnosis:?}"
        );
    }
}

#[test]
fn prompts_that_are_all_long_take_a_baseline() {
    let profile = Profile::llama_cpp();
    let mut requests = calm(40);
    requests.iter_mut().for_each(|request| request.input = 8000);
    let alone = diagnose(simulate(&profile, &requests));
    assert_eq!(named(&alone), []);
    assert!(admits(&alone, "slow alike") && admits(&alone, "longer prompt"));
    let compared = diagnose_against(simulate(&profile, &calm(40)), simulate(&profile, &requests));
    assert_eq!(named(&compared), [(LongPrompts, Measured)]);
}

#[test]
fn a_cold_start_is_found_at_the_start_and_after_idling() {
    let (load_time, unload_after) = (Duration::from_secs(8), Some(Duration::from_secs(300)));
    let mut requests = calm(40);
    requests[20..].iter_mut().for_each(|request| request.at += Duration::from_secs(3600));
    for profile in [Profile::vllm(), Profile::llama_cpp()] {
        let diagnosis =
            diagnose(simulate(&Profile { load_time, unload_after, ..profile }, &requests));
        assert_eq!(named(&diagnosis), [(ColdStart, Inferred)]);
        assert_eq!(diagnosis.findings[0].attempts, 2);
    }
}

#[test]
fn decode_contention_is_named_although_the_cv_is_low() {
    let mut requests = calm(48);
    for batch in requests[24..].chunks_mut(4) {
        let first = batch[0];
        batch
            .iter_mut()
            .for_each(|request| (request.at, request.output) = (first.at, first.output));
    }
    let profile = Profile {
        batch_exponent: 0.8,
        prefill_per_1k: Duration::from_millis(20),
        ..Profile::llama_cpp()
    };
    let timelines = simulate(&profile, &requests);
    assert!(timelines.iter().all(|timeline| timeline.gap_cv.unwrap() < 0.3));
    assert_eq!(named(&diagnose(timelines)), [(DecodeContention, Inferred)]);
}

#[test]
fn decode_contention_by_other_peoples_requests_is_undecidable() {
    let profile = Profile { slots: 64, ..Profile::vllm() };
    let crowd = |from| simulate_with(&profile, &calm(40), from, Competitors::decode(30));
    assert_eq!(named(&diagnose(crowd(20))), [(SlowTokens, Undecidable)]);
    assert_eq!(
        named(&diagnose_against(simulate(&profile, &calm(40)), crowd(0))),
        [(SlowTokens, Undecidable)]
    );
}

#[test]
fn prefill_contention_is_named_with_no_calm_period_to_compare() {
    let diagnosis =
        diagnose(simulate_with(&Profile::vllm(), &calm(40), 0, Competitors::prefill(3)));
    let finding = diagnosis.findings.iter().find(|finding| finding.cause == PrefillContention);
    assert!(finding.is_some_and(|finding| finding.attempts >= 36), "{diagnosis:?}");
    assert!(!named(&diagnosis).contains(&(Buffering, Inferred)));
}

#[test]
fn long_outputs_are_not_taken_for_a_slow_server() {
    let diagnosis =
        diagnose(simulate(&Profile::vllm(), &every_third(60, |request| request.output = 1000)));
    assert_eq!(named(&diagnosis), [(LongOutputs, Measured)]);
}

#[test]
fn a_buffering_proxy_is_not_taken_for_a_late_first_token() {
    for batch in [20, 1000] {
        let diagnosis =
            diagnose(simulate(&Profile::vllm(), &every_third(60, |request| request.batch = batch)));
        assert_eq!(named(&diagnosis), [(Buffering, Inferred)]);
        assert_eq!(diagnosis.findings[0].attempts, 20);
    }
}

#[test]
fn one_slow_tenant_is_named_with_the_reason() {
    let tenants = |requests: &[_]| {
        let diagnosis = diagnose(simulate(&Profile::vllm(), requests));
        assert_eq!(diagnosis.findings[0].cause, LongPrompts);
        let segments = diagnosis.findings[0]
            .concentrated_in
            .iter()
            .filter(|segment| segment.dimension == "tenant");
        segments.map(|segment| segment.value.clone()).collect::<Vec<_>>()
    };
    assert_eq!(tenants(&every_third(60, |request| request.input = 8000)), ["acme"]);

    let mut everyone = calm(60);
    everyone.iter_mut().step_by(4).for_each(|request| request.input = 8000);
    assert!(tenants(&everyone).is_empty());
}

#[test]
fn the_earliest_wait_comes_first_even_if_a_later_one_costs_more() {
    let mut timelines =
        simulate(&Profile::vllm(), &every_third(60, |request| request.output = 1000));
    timelines[..10].iter_mut().for_each(|timeline| timeline.queue_ms = Some(500.0));
    let diagnosis = diagnose(timelines);
    assert_eq!(named(&diagnosis), [(FilterQueue, Measured), (LongOutputs, Measured)]);
    assert!(diagnosis.findings[0].share_of_time < diagnosis.findings[1].share_of_time);
}

#[test]
fn without_streams_a_queue_is_undecidable() {
    let whole = |t: Timeline| Timeline {
        streaming: Some(false),
        unanswered_ms: t.total_ms,
        first_token_ms: None,
        stream_ms: None,
        gap_mean_ms: None,
        gap_cv: None,
        gap_max_ms: None,
        ..t
    };
    let timelines = simulate(&Profile { slots: 2, ..Profile::vllm() }, &calm_then_burst(20));
    let diagnosis = diagnose(timelines.into_iter().map(whole).collect());
    assert_eq!(named(&diagnosis), [(SlowWholeCall, Undecidable)]);
    assert!(admits(&diagnosis, "not streamed"));
}
