//! How Envoy reaches one backend.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use hyper::header::{HeaderName, HeaderValue};
use serde::Deserialize;
use url::{Host, Url};

/// One model server, one service in front of several, or a pool of replicas.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Backend {
    /// The name in the filter's configuration, and of the Envoy cluster.
    #[serde(skip)]
    pub name: String,
    /// `http` or `https`, with an optional path that is put before each request's.
    pub url: String,
    /// A fixed list of replicas, in place of `url`.
    pub urls: Option<Vec<String>>,
    /// A cluster of an existing Envoy, in place of `url`. The filter reads the same key, so it is
    /// not among the [`KEYS`](Self::KEYS).
    #[serde(skip)]
    pub cluster: Option<String>,
    pub resolve: Option<Resolve>,
    pub http2: bool,
    /// The variable in Envoy's environment that holds the API key. It replaces the client's.
    pub api_key_env: Option<String>,
    /// The header that carries the bare key. Without it the key goes out as a bearer token.
    pub api_key_header: Option<String>,
    /// Headers to set on every request.
    pub headers: BTreeMap<String, String>,
    /// Headers that it does not get, in place of the default ones. A name may end in `*`.
    pub remove_headers: Option<Vec<String>>,
    /// The certificates to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
}

/// What the addresses of a backend's name stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Resolve {
    /// Each is a replica.
    All,
}

/// The parts of a backend's URL.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub tls: bool,
    /// A name or an IP address, without brackets.
    pub host: String,
    pub is_ip: bool,
    pub port: u16,
    /// The value of the Host header.
    pub authority: String,
    /// Empty, or a path with no slash at its end.
    pub path_prefix: String,
}

impl Backend {
    /// The keys of a backend that concern Envoy, not the filter.
    pub const KEYS: &[&str] = &[
        "url",
        "urls",
        "resolve",
        "http2",
        "api_key_env",
        "api_key_header",
        "headers",
        "remove_headers",
        "ca_file",
    ];

    pub fn new(name: impl Into<String>, url: impl Into<String>) -> Self {
        Self { name: name.into(), url: url.into(), ..Self::default() }
    }

    pub fn pool(name: impl Into<String>, urls: impl IntoIterator<Item: Into<String>>) -> Self {
        let urls = urls.into_iter().map(Into::into).collect();
        Self { name: name.into(), urls: Some(urls), ..Self::default() }
    }

    pub fn is_pool(&self) -> bool {
        self.urls.is_some() || self.resolve.is_some()
    }

    pub fn with_http2(self) -> Self {
        Self { http2: true, ..self }
    }

    /// Takes the `cluster` among the filter's keys for this backend, unless it has a URL.
    pub(crate) fn or_cluster(self, cluster: Option<&str>) -> Self {
        let has_url = !self.url.is_empty() || self.urls.is_some();
        Self { cluster: cluster.filter(|_| !has_url).map(String::from), ..self }
    }

    /// The name of the Envoy cluster that leads to it.
    pub fn cluster_name(&self) -> &str {
        self.cluster.as_deref().unwrap_or(&self.name)
    }

    /// Checks every setting, also of a backend that has a `cluster` and so no address.
    pub fn check(&self) -> Result<()> {
        if self.cluster.is_none() {
            return self.addresses().map(drop);
        }
        let check = || {
            for (key, is_set) in [
                ("resolve", self.resolve.is_some()),
                ("http2", self.http2),
                ("ca_file", self.ca_file.is_some()),
            ] {
                ensure!(!is_set, "`{key}` needs a `url`; a `cluster` has its own settings");
            }
            self.check_headers()
        };
        check().with_context(|| format!("backend {}", self.name))
    }

    /// The first of the [addresses](Self::addresses). All have its scheme and its path.
    pub fn address(&self) -> Result<Address> {
        Ok(self.addresses()?.swap_remove(0))
    }

    /// Checks every setting, and takes each URL apart. There is at least one.
    pub fn addresses(&self) -> Result<Vec<Address>> {
        let check = || {
            if let Some(cluster) = &self.cluster {
                bail!(
                    "`cluster: {cluster}` names a cluster of an existing Envoy, which only \
                     `generate envoy --into EXISTING.yaml` has. Here it needs a `url`"
                );
            }
            let addresses = match &self.urls {
                None => vec![parse_url(&self.url)?],
                Some(urls) if self.url.is_empty() => parse_replicas(urls)?,
                Some(_) => bail!("it has both `url` and `urls`; keep one"),
            };
            self.check_headers()?;
            ensure!(addresses[0].tls || self.ca_file.is_none(), "`ca_file` needs an https URL");
            ensure!(
                self.resolve.is_none() || addresses.iter().any(|address| !address.is_ip),
                "`resolve` needs a URL with a name; list IP addresses under `urls`"
            );
            Ok(addresses)
        };
        check().with_context(|| format!("backend {}", self.name))
    }

    /// The headers that Envoy sets, as format strings.
    pub fn header_formats(&self) -> Vec<(String, String)> {
        let literal = self
            .headers
            .iter()
            .map(|(name, value)| (name.to_lowercase(), value.replace('%', "%%")));
        let key = self.api_key_env.as_ref().map(|variable| match self.key_header().as_str() {
            "authorization" => (self.key_header(), format!("Bearer %ENVIRONMENT({variable})%")),
            _ => (self.key_header(), format!("%ENVIRONMENT({variable})%")),
        });
        literal.chain(key).collect()
    }

    /// The client's credentials are for another service when a backend has its own.
    pub fn headers_to_remove(&self) -> &'static [&'static str] {
        match self.api_key_env {
            Some(_) => &["authorization", "api-key", "x-api-key", "x-goog-api-key", "cookie"],
            None => &[],
        }
    }

    fn key_header(&self) -> String {
        self.api_key_header.as_deref().unwrap_or("authorization").to_lowercase()
    }

    fn check_headers(&self) -> Result<()> {
        match &self.api_key_env {
            // The value is not shown: a common mistake is to give the key itself.
            Some(name) => ensure!(
                !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'),
                "`api_key_env` must be the name of an environment variable, such as OPENAI_API_KEY"
            ),
            None => ensure!(self.api_key_header.is_none(), "`api_key_header` needs `api_key_env`"),
        }
        for name in self.headers.keys().chain(&self.api_key_header) {
            HeaderName::try_from(name).with_context(|| format!("`{name}` is not a header name"))?;
            ensure!(!name.eq_ignore_ascii_case("host"), "the Host header comes from `url`");
        }
        for (name, value) in &self.headers {
            HeaderValue::try_from(value).with_context(|| format!("header `{name}`"))?;
        }
        self.remove_headers.iter().flatten().try_for_each(|name| super::removal::check_name(name))
    }
}

/// One route and one cluster serve all replicas, so these differ only in host and port.
fn parse_replicas(urls: &[String]) -> Result<Vec<Address>> {
    let parse =
        |(index, url): (usize, &String)| parse_url(url).with_context(|| format!("urls[{index}]"));
    let replicas = urls.iter().enumerate().map(parse).collect::<Result<Vec<_>>>()?;
    let first = replicas.first().context("`urls` is empty; list at least one replica")?;
    let mut seen = HashSet::new();
    for (index, replica) in replicas.iter().enumerate() {
        ensure!(
            replica.tls == first.tls,
            "urls[{index}] and urls[0] differ in their scheme; replicas are all http or all https"
        );
        ensure!(
            replica.path_prefix == first.path_prefix,
            "urls[{index}] and urls[0] differ in their path; replicas share one"
        );
        ensure!(
            seen.insert((&replica.host, replica.port)),
            "urls[{index}]: {} is listed twice",
            replica.authority
        );
    }
    Ok(replicas)
}

fn parse_url(text: &str) -> Result<Address> {
    const EXAMPLE: &str = "such as http://127.0.0.1:8000";
    ensure!(!text.is_empty(), "it needs a `url`, {EXAMPLE}, or with --into a `cluster`");
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let Some((url, host, port)) =
        url.as_ref().and_then(|url| Some((url, url.host()?, url.port_or_known_default()?)))
    else {
        bail!("`{text}` is not an http or https URL, {EXAMPLE}");
    };
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        "its URL may not hold credentials; use `api_key_env`"
    );
    ensure!(
        url.query().is_none() && url.fragment().is_none(),
        "its URL may not have a query or a fragment"
    );
    // Providers publish base URLs that end in /v1, which clients send again in each path.
    let path = url.path().trim_end_matches('/');
    Ok(Address {
        tls: url.scheme() == "https",
        host: host.to_string().trim_matches(['[', ']']).to_owned(),
        is_ip: !matches!(host, Host::Domain(_)),
        port,
        authority: url.authority().to_owned(),
        path_prefix: path.strip_suffix("/v1").unwrap_or(path).to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_taken_apart() {
        for (url, host, port, authority, prefix) in [
            ("http://127.0.0.1:8000", "127.0.0.1", 8000, "127.0.0.1:8000", ""),
            ("http://localhost:8000/v1/", "localhost", 8000, "localhost:8000", ""),
            ("https://llm.example/openai/v1", "llm.example", 443, "llm.example", "/openai"),
            ("http://[::1]/team/", "::1", 80, "[::1]", "/team"),
        ] {
            let got = parse_url(url).unwrap();
            assert_eq!(
                (&*got.host, got.port, &*got.authority, &*got.path_prefix),
                (host, port, authority, prefix)
            );
        }
    }

    #[test]
    fn errors_name_the_backend_and_never_a_secret() {
        let pasted_key = Backend {
            api_key_env: Some("sk-secret".into()),
            ..Backend::new("b", "https://llm.example")
        };
        for (backend, expected) in [
            (Backend::new("b", "localhost:8000"), "not an http or https URL"),
            (Backend::new("b", ""), "needs a `url`"),
            (Backend::new("b", "https://me:secret@llm.example"), "api_key_env"),
            (Backend::new("b", "https://llm.example/?key=secret"), "query"),
            (pasted_key, "name of an environment variable"),
        ] {
            let error = format!("{:#}", backend.address().unwrap_err());
            assert!(error.starts_with("backend b: ") && error.contains(expected), "{error}");
            assert!(!error.contains("secret"), "{error}");
        }
    }
}
