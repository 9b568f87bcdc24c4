//! Any bytes, as a request's body and as its path.

#![no_main]

use tokenclock_core::wire::{Dialect, Endpoint};
use tokenclock_fuzz::invariants::check_request;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (dialect, piece) = tokenclock_fuzz::settings(input);
    check_request(dialect, input, piece);
    check_request(Dialect::Chat, input, piece);

    let path = String::from_utf8_lossy(input);
    Endpoint::recognise("GET", &path);
    if let Some(endpoint) = Endpoint::recognise("POST", &path)
        && let Some(changed) = endpoint.path_with_model(&path, "a/b:c")
    {
        let expected = Endpoint { model: Some("a/b:c".into()), ..endpoint };
        assert_eq!(Endpoint::recognise("POST", &changed), Some(expected));
    }
});
