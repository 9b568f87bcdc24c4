//! LLM calls whose streams are not read: those on paths that the user maps here.

use super::{CapRules, Spec, chat};
use crate::wire::request::{REQUEST, RequestFields};
use crate::wire::shape::object;

pub static SPEC: Spec = Spec {
    routes: &[],
    request: &object(&[]).and(&REQUEST).on(RequestFields::body),
    model_in_body: false,
    streams_by_default: true,
    cap: CapRules::NEVER_ADDED,
    ..chat::SPEC
};
