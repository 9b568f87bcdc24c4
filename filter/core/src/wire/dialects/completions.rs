//! OpenAI's older text completions. Its events are those of chat, with `text` in place of `delta`.

use super::{Spec, chat};
use crate::wire::endpoint::Route;
use crate::wire::request::{Found, REQUEST};
use crate::wire::shape::{leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[
        Route::with_model("/deployments/", "/completions", None),
        Route::new("/completions", None),
    ],
    cap: Some("max_tokens"),
    request: &object(&[
        ("max_tokens", &leaf(Found::cap::<0>)),
        ("n_predict", &leaf(Found::cap::<2>)),
    ])
    .and(&REQUEST)
    .on(Found::body),
    ..chat::SPEC
};
