//! The words for each cause.

use super::cause::Cause;

impl Cause {
    pub fn title(self) -> &'static str {
        match self {
            Self::StoppedAnswering => "A backend or replica that stopped answering",
            Self::Retries => "Attempts that had to be retried",
            Self::ColdStart => "Cold start",
            Self::FilterQueue => "Queueing in the filter",
            Self::BackendQueue => "Queueing inside the backend",
            Self::LateFirstToken => "Late first token: queue or prefill",
            Self::LongPrompts => "Long prompts",
            Self::SlowPrefill => "Slow prefill",
            Self::Buffering => "Buffered streams",
            Self::PrefillContention => "Prefill contention",
            Self::DecodeContention => "Decode contention",
            Self::SlowTokens => "Slow tokens: other traffic or slower hardware",
            Self::Stalls => "Stalled streams",
            Self::BrokenAnswers => "Answers that broke and were continued",
            Self::LongOutputs => "Long outputs",
            Self::SlowWholeCall => "Slow calls that were not streamed",
            Self::Failures => "Failed calls",
        }
    }

    pub fn next_check(self) -> &'static str {
        match self {
            Self::StoppedAnswering => {
                "Find out why that server stood still. More slots or longer deadlines would not \
                 have helped."
            }
            Self::Retries => {
                "See why the first attempts failed: the outcomes, then `--request ID` on a slow \
                 call."
            }
            Self::BrokenAnswers => {
                "Clients saw only a pause, but each repeats a prefill. Look for a crash or a \
                 restart in the server's log at that time; `--request ID` names the replica."
            }
            Self::ColdStart => {
                "Look for a restart or a scale from zero in the server's log at that time. Keep \
                 a replica warm, or set the backend's `cold_after`, so that `model_load` covers \
                 the wait."
            }
            Self::FilterQueue => {
                "Compare `max_concurrent` and `max_per_tenant` with what the server can run at \
                 once. If they are right, there is more work than capacity."
            }
            Self::BackendQueue => {
                "Check the server's waiting requests (vLLM: num_requests_waiting; llama.cpp: \
                 requests_deferred). Set `max_concurrent` to its slots, so that the queue is in \
                 the filter, where it has a deadline."
            }
            Self::LateFirstToken => {
                "Have the server report its prefill time (vLLM: --enable-per-request-metrics), \
                 or set `max_concurrent` to its slots, so that the queue is in the filter, where \
                 it is measured."
            }
            Self::LongPrompts => {
                "Find who sends them, and whether they share a prefix that the server could \
                 cache. Allow for them with `first_token_per_1k_input`; `probe --sweep` measures \
                 it."
            }
            Self::SlowPrefill => {
                "See whether several prompts were prefilled at once, and compare with `probe \
                 --sweep` on the idle server."
            }
            Self::Buffering => {
                "Probe the server and each proxy side by side: `tokenclock probe DIRECT_URL \
                 PROXY_URL`. Turn off response buffering and compression on the hop that \
                 differs."
            }
            Self::PrefillContention => {
                "Look for long prompts on the same backend at those times. Lower the server's \
                 prefill chunk (vLLM: --max-num-batched-tokens), or send long prompts elsewhere. \
                 A lossy network looks the same."
            }
            Self::DecodeContention => {
                "Lower `max_concurrent` or the server's batch size, or add a replica. CV does \
                 not show this; `max_slowdown` is the signal that routes around it."
            }
            Self::SlowTokens => {
                "Check the server's running requests at those times, for traffic that this log \
                 lacks, and probe it when idle."
            }
            Self::Stalls => {
                "Look in the server's log for preemption, a full KV cache or a crash at those \
                 times. A long prefill beside them pauses streams too, and `stall` must allow \
                 for that."
            }
            Self::LongOutputs => {
                "The length is the cost, so a faster queue will not help. Check the prompts and \
                 the reasoning effort, or cap the length with `max_output_tokens`."
            }
            Self::SlowWholeCall => {
                "Stream some of these calls, or probe the server, to see their stages."
            }
            Self::Failures => {
                "Read their `status` and `cause` with `--request ID`, then the server's log."
            }
        }
    }
}
