//! The formats of LLM APIs: requests, streams and errors.
