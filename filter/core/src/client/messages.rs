//! The status and the words with which a client is told of a fault.

use core::time::Duration;

use crate::attempt::fault::Fault;
use crate::config::{show_duration, show_size};
use crate::names::Cause;

pub fn explain(fault: &Fault, backend: Option<&str>) -> (u16, String) {
    let backend = backend.map_or("the backend".into(), |name| format!("backend {name}"));
    let show = |span: &Duration| show_duration(Duration::from_millis(span.as_millis() as u64));
    match fault {
        Fault::InvalidHeader(complaint) => (400, complaint.clone()),
        Fault::UploadTimeout(limit) => {
            (408, format!("no more of the request's body came for {}", show(limit)))
        }
        Fault::RequestTooLarge(limit) => (
            413,
            format!(
                "the request is over max_request_size ({}), and cannot be routed unread",
                show_size(*limit)
            ),
        ),
        Fault::NoBackend(api, class) => {
            (503, format!("no backend for this model takes {class} calls of the API `{api}`"))
        }
        Fault::QueueFull => (
            429,
            format!(
                "no slot is free for {backend}, and the request cannot wait for one: the queue has no room for another call or for its bytes"
            ),
        ),
        Fault::PushedOut => (
            429,
            format!(
                "the queue for {backend} is full, and this tenant has more than its share of it"
            ),
        ),
        Fault::ResponseTimeout(limit) => {
            (504, format!("{backend} did not answer within {}", show(limit)))
        }
        Fault::Upstream(Cause::KeyRejected) => {
            (502, format!("{backend} has refused the proxy's key for it"))
        }
        Fault::QueueTimeout(limit) => {
            (429, format!("no slot came free for {backend} within {}", show(limit)))
        }
        Fault::ModelLoadTimeout(limit) => {
            (503, format!("{backend} is still loading its model after {}", show(limit)))
        }
        Fault::FirstTokenTimeout(limit) => {
            (504, format!("{backend} sent no first token within {}", show(limit)))
        }
        Fault::StallTimeout { limit, .. } => {
            (504, format!("{backend} sent no output for {}", show(limit)))
        }
        Fault::SlowStream { tokens_per_second: floor, window, .. } => (
            504,
            format!("{backend} sent fewer than {floor} tokens a second over {}", show(window)),
        ),
        Fault::TotalTimeout { limit, .. } => {
            (504, format!("the call did not finish within {}", show(limit)))
        }
        Fault::Truncated => {
            (502, format!("{backend} ended the stream before the answer was complete"))
        }
        Fault::AnswerTooLarge(limit) => {
            (502, format!("the answer is over max_answer_size ({})", show_size(*limit)))
        }
        Fault::Upstream(cause) => (503, format!("{backend} did not answer ({cause})")),
    }
}
