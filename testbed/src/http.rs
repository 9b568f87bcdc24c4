//! The one place where HTTP clients are set up.

/// A client builder that can speak HTTPS, trusting the system's certificates.
pub fn builder() -> reqwest::ClientBuilder {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
    let provider = rustls::crypto::ring::default_provider();
    // This fails only when a provider is installed already.
    let _ = provider.install_default();
    reqwest::Client::builder().user_agent(concat!("tokenclock/", env!("CARGO_PKG_VERSION")))
}

/// A client builder for plain HTTP on this machine. It ignores proxy settings and does not spend
/// time loading certificates.
pub fn loopback_builder() -> reqwest::ClientBuilder {
    builder().no_proxy().tls_certs_only([])
}
