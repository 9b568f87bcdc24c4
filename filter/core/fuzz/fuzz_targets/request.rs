//! Any bytes, as a request's body and as its path.

#![no_main]

use tokenclock_core::wire::{Api, Operation};
use tokenclock_fuzz::invariants::check_request;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (dialect, piece) = tokenclock_fuzz::settings(input);
    check_request(dialect, input, piece);
    check_request(Api::Chat, input, piece);

    let path = String::from_utf8_lossy(input);
    Operation::recognise("GET", &path);
    if let Some(endpoint) = Operation::recognise("POST", &path)
        && let Some(changed) = endpoint.path_with_model(&path, "a/b:c")
    {
        let mut expected = endpoint;
        expected.model = Some("a/b:c".into());
        assert_eq!(Operation::recognise("POST", &changed), Some(expected));
    }
});
