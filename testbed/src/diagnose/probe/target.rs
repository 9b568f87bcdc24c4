//! A server under test: where its chat endpoint is, and how to reach it.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;
use url::Url;

use crate::document::json;
use crate::{http, limits};

const CHAT: &str = "/chat/completions";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The API key, if the environment has one, and the variable that it comes from.
#[derive(Clone)]
pub struct Key {
    pub variable: String,
    pub value: Option<String>,
}

impl Key {
    pub const USUAL_VARIABLE: &str = "OPENAI_API_KEY";

    pub fn from_env(named: Option<&str>) -> Result<Self> {
        let variable = named.unwrap_or(Self::USUAL_VARIABLE).to_owned();
        let value = std::env::var(&variable)
            .ok()
            .map(|key| key.trim().to_owned())
            .filter(|key| !key.is_empty());
        // The name is not repeated, since it may be the key itself.
        ensure!(
            value.is_some() || named.is_none(),
            "--api-key-env takes the name of a variable, and that one is not set"
        );
        Ok(Self { variable, value })
    }
}

#[derive(Clone)]
pub struct Target {
    /// What reports call it. It holds no credentials.
    pub name: String,
    pub key: Key,
    base: Url,
    client: reqwest::Client,
}

/// Takes a base URL as people write it: with or without the scheme, `/v1` or the endpoint.
pub fn base_url(text: &str) -> Result<Url> {
    let text = text.trim();
    let whole = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let mut url =
        Url::parse(&whole).context("that is not a URL such as http://localhost:8000/v1")?;
    ensure!(
        matches!(url.scheme(), "http" | "https"),
        "the URL must start with http:// or https://"
    );
    let path = url.path().trim_end_matches('/').to_owned();
    url.set_path(path.strip_suffix(CHAT).unwrap_or(if path.is_empty() { "/v1" } else { &path }));
    Ok(url)
}

pub fn header(text: &str) -> Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':').context("write it as in 'x-tenant: acme'")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

impl Target {
    pub fn new(base: Url, key: Key, extra: &[(HeaderName, HeaderValue)]) -> Result<Self> {
        let mut headers = HeaderMap::new();
        if let Some(secret) = &key.value {
            let value = HeaderValue::from_str(&format!("Bearer {secret}"));
            headers.insert(
                AUTHORIZATION,
                value.with_context(|| format!("{} cannot be sent as a header", key.variable))?,
            );
        }
        headers.extend(extra.iter().cloned().collect::<HeaderMap>());
        let host = base.host_str().unwrap_or_default();
        let local = host == "localhost"
            || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let builder = match (local, base.scheme()) {
            (true, "http") => http::loopback_builder(),
            (true, _) => http::builder().no_proxy(),
            (false, _) => http::builder(),
        };
        // A redirect would be timed as the server's delay, and may turn the POST into a GET.
        let builder =
            builder.redirect(reqwest::redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT);
        let name = base.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"));
        Ok(Self { name, key, client: builder.default_headers(headers).build()?, base })
    }

    fn endpoint(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches('/')));
        url
    }

    /// The chat endpoint, without the parts of a URL that may hold a secret.
    pub fn shown_url(&self) -> String {
        format!("{}{}", self.base.origin().ascii_serialization(), self.endpoint(CHAT).path())
    }

    pub fn post(&self) -> reqwest::RequestBuilder {
        self.client.post(self.endpoint(CHAT)).header("content-type", "application/json")
    }

    /// The models that the server lists. There are none if it cannot be asked.
    pub async fn models(&self) -> Result<Vec<String>> {
        let request = self.client.get(self.endpoint("/models")).timeout(CONNECT_TIMEOUT);
        let Ok(response) = request.send().await else { return Ok(Vec::new()) };
        let body = http::body(response, &limits::MODEL_LIST).await?;
        json::check_size(&body, &limits::MODEL_LIST)?;
        let list: Value = serde_json::from_slice(&body).unwrap_or_default();
        let models = list["data"].as_array().into_iter().flatten();
        Ok(models.filter_map(|model| Some(model["id"].as_str()?.to_owned())).collect())
    }

    /// The model to use when none was named.
    pub async fn only_model(&self) -> Result<String> {
        let unread =
            || format!("name the model with --model: cannot read the models of {}", self.name);
        match &self.models().await.with_context(unread)?[..] {
            [only] => Ok(only.clone()),
            [] => bail!(
                "name the model with --model: {} could not be asked for its models",
                self.name
            ),
            many => bail!("name the model with --model. {}", super::explain::offer(many)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_base_url_may_be_written_in_many_ways() {
        for (written, endpoint) in [
            ("localhost:8000", "http://localhost:8000/v1/chat/completions"),
            ("http://localhost:8000/v1/", "http://localhost:8000/v1/chat/completions"),
            ("http://localhost/v1/chat/completions", "http://localhost/v1/chat/completions"),
            ("http://localhost/chat/completions", "http://localhost/chat/completions"),
            (
                "http://me:secret@[::1]:80/openai/v1?key=secret",
                "http://[::1]/openai/v1/chat/completions",
            ),
        ] {
            let key = Key { variable: String::new(), value: None };
            assert_eq!(
                Target::new(base_url(written).unwrap(), key, &[]).unwrap().shown_url(),
                endpoint
            );
        }
    }
}
