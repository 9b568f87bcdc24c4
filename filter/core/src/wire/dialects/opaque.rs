//! LLM calls whose streams are not read: Amazon Bedrock's, and those that users map here.

use super::{Spec, chat};
use crate::wire::endpoint::Route;
use crate::wire::request::{Found, REQUEST};
use crate::wire::shape::object;

pub static SPEC: Spec = Spec {
    routes: &[
        Route::with_model("/model/", "/converse-stream", Some(true)),
        Route::with_model("/model/", "/invoke-with-response-stream", Some(true)),
        Route::with_model("/model/", "/converse", Some(false)),
        Route::with_model("/model/", "/invoke", Some(false)),
    ],
    request: &object(&[]).and(&REQUEST).on(Found::body),
    model_in_body: false,
    streams_by_default: true,
    cap: None,
    ..chat::SPEC
};
