//! Real Envoy: getting it, configuring it and running it.
