//! Reads the spans that a collector was sent. The field numbers are those of OTLP's `trace.proto`.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Debug)]
pub struct Span {
    pub trace: String,
    pub id: String,
    pub parent: String,
    pub attributes: BTreeMap<String, String>,
}

impl Span {
    /// Empty if there is none.
    pub fn get(&self, attribute: &str) -> &str {
        self.attributes.get(attribute).map_or("", String::as_str)
    }
}

/// `body` is an `ExportTraceServiceRequest`.
pub fn spans(body: &[u8]) -> Vec<Span> {
    let resources = Export::decode(body).expect("the body is OTLP").resource_spans;
    let spans = resources.into_iter().flat_map(|it| it.scope_spans).flat_map(|it| it.spans);
    let text = |it: KeyValue| (it.key, it.value.unwrap_or_default().string_value);
    let read = |span: WireSpan| Span {
        trace: hex::encode(span.trace_id),
        id: hex::encode(span.span_id),
        parent: hex::encode(span.parent_span_id),
        attributes: span.attributes.into_iter().map(text).collect(),
    };
    spans.map(read).collect()
}

#[derive(Message)]
struct Export {
    #[prost(message, repeated, tag = 1)]
    resource_spans: Vec<ResourceSpans>,
}

#[derive(Message)]
struct ResourceSpans {
    #[prost(message, repeated, tag = 2)]
    scope_spans: Vec<ScopeSpans>,
}

#[derive(Message)]
struct ScopeSpans {
    #[prost(message, repeated, tag = 2)]
    spans: Vec<WireSpan>,
}

#[derive(Message)]
struct WireSpan {
    #[prost(bytes, tag = 1)]
    trace_id: Vec<u8>,
    #[prost(bytes, tag = 2)]
    span_id: Vec<u8>,
    #[prost(bytes, tag = 4)]
    parent_span_id: Vec<u8>,
    #[prost(message, repeated, tag = 9)]
    attributes: Vec<KeyValue>,
}

#[derive(Message)]
struct KeyValue {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(message, tag = 2)]
    value: Option<AnyValue>,
}

#[derive(Message)]
struct AnyValue {
    #[prost(string, tag = 1)]
    string_value: String,
}
