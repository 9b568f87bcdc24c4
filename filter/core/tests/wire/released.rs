//! The first release's types still answer as they did.

use tokenclock_core::wire::{Api, Dialect, Endpoint, RequestScanner};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

#[test]
fn each_dialect_keeps_its_name() {
    for dialect in Dialect::ALL {
        assert_eq!(serde_json::to_value(dialect).unwrap(), Api::from(*dialect).as_str());
    }
}

#[test]
fn bedrock_is_an_opaque_endpoint() {
    let path = "/model/a%3A0/converse-stream";
    let endpoint =
        Endpoint { dialect: Dialect::Opaque, model: Some("a:0".into()), streams: Some(true) };
    assert_eq!(Endpoint::recognise("POST", path).as_ref(), Some(&endpoint));
    assert_eq!(endpoint.path_with_model(path, "b").unwrap(), "/model/b/converse-stream");
    assert_eq!(RequestScanner::new(&endpoint).finish().model, endpoint.model);
}
