//! The one place where HTTP clients are set up, and their replies are read whole.

use crate::limits::Limit;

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

/// The whole body. An error does not show the URL, which may hold a key.
pub(crate) async fn body(
    mut response: reqwest::Response,
    limit: &Limit,
) -> anyhow::Result<Vec<u8>> {
    let declared = response.content_length().unwrap_or(0);
    limit.check_bytes(declared.try_into().unwrap_or(usize::MAX))?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        limit.check_bytes(body.len() + chunk.len())?;
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
