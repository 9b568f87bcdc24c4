//! Adding `max_output_tokens` to a request that has no cap of its own.
//!
//! Most servers refuse a cap that does not fit their context beside the prompt, though they would
//! have served the call without one. The filter does not know the context. So where it can retry, it
//! tries the cap and drops it if it is refused; and where it cannot, it guesses.

use super::history::History;
use crate::attempt::answer::Answer;
use crate::attempt::fault::Fault;
use crate::names::Cause;
use crate::request::Request;
use crate::store::calls::Mark;

/// What becomes of the rule's cap in one attempt.
pub enum Cap {
    None,
    /// The request has a cap of its own, which this can only lower.
    Lowers(u64),
    Added(u64),
    LeftOut,
}

pub fn choose(request: &Request, history: &History, input_tokens: u64) -> Cap {
    let Some(cap) = request.rule_cap() else { return Cap::None };
    if !request.facts().is_some_and(|facts| facts.adds_cap(cap)) {
        return Cap::Lowers(cap);
    }
    let is_safe = match history.may_retry(request.rule()) {
        true => !history.record().has(Mark::CapRefused),
        false => !may_overflow_context(input_tokens, cap),
    };
    if is_safe { Cap::Added(cap) } else { Cap::LeftOut }
}

/// Whether the cap may take the call past a usual context size, which is a power of two. The
/// operator's own cap is taken to be less than the context.
fn may_overflow_context(estimated_input: u64, cap: u64) -> bool {
    let error = (estimated_input / 4).min(cap);
    let smallest = (estimated_input - error).max(cap + 1).max(2048).checked_next_power_of_two();
    smallest.is_some_and(|context| estimated_input.saturating_add(error + cap) > context)
}

/// Whether the backend may have refused a request for its cap.
pub fn may_have_caused(fault: &Fault, answer: Option<&Answer>) -> bool {
    match fault.cause() {
        Some(Cause::ContextLength) => true,
        Some(Cause::Rejected) => answer.is_some_and(|it| matches!(it.head().status, 400 | 422)),
        _ => false,
    }
}
