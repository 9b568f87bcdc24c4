//! Failures that are easy to miss are seen, acted on and never recorded as `ok`.

mod compressed;
mod disguised;
mod hold;
mod model_rules;
