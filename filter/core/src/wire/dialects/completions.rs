//! OpenAI's older text completions. Its events are those of chat, with `text` in place of `delta`.

use super::{CapRules, Spec, chat};
use crate::wire::operation::Route;
use crate::wire::request::{CONTINUABLE, RequestFields};
use crate::wire::shape::{leaf, object};

pub static SPEC: Spec = Spec {
    routes: &[
        Route::with_model("/deployments/", "/completions", None),
        Route::new("/completions", None).ambiguous(),
    ],
    // That of OpenAI, vLLM and SGLang.
    cap: CapRules { default: Some(16), ..CapRules::named("max_tokens") },
    request: &object(&[
        ("max_tokens", &leaf(RequestFields::cap::<0>)),
        ("n_predict", &leaf(RequestFields::cap::<2>)),
    ])
    .and(&CONTINUABLE)
    .on(RequestFields::body),
    ..chat::SPEC
};
