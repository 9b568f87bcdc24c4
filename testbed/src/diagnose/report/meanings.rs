//! The words of a timeline that no timing explains, and what to do about them.

use tokenclock_core::names::{Cause, Kind, Limit, NotContinued, Outcome, Verdict};

/// A sentence or two for each outcome, cause or limit among `words` that needs them.
pub fn of(words: &str) -> impl Iterator<Item = String> {
    let meanings = [
        (
            Outcome::ResponseTimeout.as_str(),
            "a call that does not stream got no answer within `deadlines.response`. If the server \
             was only slow, raise that or `response_per_1k_output`.",
        ),
        (
            Outcome::RequestTooLarge.as_str(),
            "the request was over `max_request_size` before it named the model that routes it. \
             Raise that limit, or have the client write `model` first.",
        ),
        (
            Outcome::NoBackend.as_str(),
            "no backend of the call's rule takes its API or class. See the backends' `apis` and \
             `classes` in `tokenclock check`.",
        ),
        (
            Cause::KeyRejected.as_str(),
            "the backend refused the key that the proxy supplies, and is out until a probe \
             succeeds. Renew the key in its `api_key_env`, or check that account's credit.",
        ),
        (
            Outcome::Superseded.as_str(),
            "the attempt ran beside another of its call, whose first token came first. That is no \
             failure.",
        ),
        (
            Outcome::AnswerTooLarge.as_str(),
            "the answer was over `max_answer_size`. Raise that limit, or cap the output.",
        ),
        (
            Cause::Diverged.as_str(),
            "a continuation did not fit the text that the client had, and was dropped. Check the \
             backend's method with `tokenclock probe --continuation`.",
        ),
        (
            Limit::NotRelayed.as_str(),
            "a hedge or a continuation is configured, but the call did not go through the relay. \
             Run `tokenclock check --envoy`; after an upgrade of the module, restart Envoy.",
        ),
    ];
    let present = meanings.into_iter().filter(|(word, _)| words.contains(word));
    present.map(|(word, meaning)| format!("{word}: {meaning}"))
}

pub fn of_kind(word: &str) -> Option<String> {
    let meaning = match Kind::parse(word)? {
        Kind::Retry => "the attempt before it failed, and the client had nothing of its answer.",
        Kind::Poll => "it asked again whether a model had loaded, which repeats no prefill.",
        Kind::Hedge => {
            "it ran beside an attempt whose first token was late. If few of them end `ok`, raise \
             `hedge.after`."
        }
        Kind::Continuation => {
            "it took up an answer that had broken, and the client saw one answer."
        }
        _ => return None,
    };
    Some(format!("{word}: {meaning}"))
}

pub fn of_verdict(word: &str) -> Option<String> {
    let meaning = match Verdict::parse(word)? {
        Verdict::Continued => "another attempt took up the answer where it broke.",
        Verdict::Hedged => "the call was left to the attempt that ran beside this one.",
        _ => return None,
    };
    Some(format!("{word}: {meaning}"))
}

pub fn of_not_continued(word: &str) -> Option<String> {
    let meaning = match NotContinued::parse(word)? {
        NotContinued::Off => "`retry.continuation` is `false` under the call's rule.",
        NotContinued::NoMethod => {
            "no backend of the call has a `continuation`. `tokenclock probe --continuation` finds \
             the method that a server takes."
        }
        NotContinued::NoRetry => {
            "a continuation is a retry, and none was allowed. The timeline's `retry` says why."
        }
        NotContinued::Dialect => "answers in the call's API cannot be continued.",
        NotContinued::Request => {
            "the request is signed, or has a form to which the text so far cannot be added."
        }
        NotContinued::StructuredOutput => {
            "the request asks for JSON or a grammar, which a second attempt would start afresh."
        }
        NotContinued::SeveralChoices => "the request asks for more than one answer.",
        NotContinued::Logprobs => "the request asks for log probabilities or token ids.",
        NotContinued::OwnPrefill => "the request ends with an assistant message of the client's.",
        NotContinued::ToolCall => "the answer had begun a tool call, or the request forces one.",
        NotContinued::Reasoning => "the answer had reasoning, which cannot be handed back as text.",
        NotContinued::OtherOutput => {
            "the answer had something other than text, or something that could not be read."
        }
        NotContinued::StopSequence => {
            "the text ended with the start of a stop string, which a second attempt would miss."
        }
        NotContinued::TooLong => "the text so far was more than the filter keeps.",
        NotContinued::Sampled => {
            "only a replay was possible, and the request samples without a seed, so it would have \
             given another text."
        }
        NotContinued::Refused => {
            "the backend would not take the text so far. Check its `continuation` with `tokenclock \
             probe --continuation`."
        }
        NotContinued::Diverged => "what came back did not fit the text so far, and was dropped.",
        NotContinued::NothingLeft => {
            "the output cap was used up, so the client got a whole answer that ends with `length`."
        }
        _ => return None,
    };
    Some(format!("{word}: {meaning}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_not_to_continue_and_each_extra_attempt_has_a_meaning() {
        for reason in NotContinued::ALL {
            assert!(of_not_continued(reason.as_str()).is_some(), "{reason}");
        }
        for kind in Kind::ALL {
            assert_eq!(of_kind(kind.as_str()).is_some(), *kind != Kind::First, "{kind}");
        }
    }
}
