//! What a request's headers say: whether it is an LLM call, and what its caller asks of the filter.

use core::time::Duration;

use crate::config::{Config, parse_duration};
use crate::headers::{Headers, label};
use crate::names::{Class, header};
use crate::store::keys::{TenantKey, key_of};
use crate::time::from_ms;
use crate::wire::Operation;

/// Without a tenant, these tell one client from another.
const CREDENTIALS: [&str; 4] = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];

pub struct Head {
    pub endpoint: Operation,
    pub class: Class,
    pub tenant: Option<TenantKey>,
    /// Who sent it, as far as headers tell.
    pub client: u32,
    pub budget: Option<Duration>,
    /// How long the client's library waits for a byte, where it says so.
    pub read_timeout: Option<Duration>,
    /// Why one of the filter's own headers is malformed.
    pub complaint: Option<String>,
    pub directive: Option<Vec<u8>>,
    /// Kept only when it names the model, which a backend may replace.
    pub path: Option<String>,
    pub accepts_compression: bool,
}

/// `None` for anything but an LLM call.
pub fn read(config: &Config, headers: &Headers) -> Option<Head> {
    let (method, full_path) = (headers.text(":method")?, headers.get(":path")?);
    let full_path = String::from_utf8_lossy(full_path);
    let mapped = config.paths.iter().find(|(path, _)| path.matches(headers.path()));
    let endpoint = match (mapped, Operation::recognise(method, &full_path)) {
        (Some((_, dialect)), Some(known)) if known.dialect == (*dialect).into() => known,
        (Some((_, dialect)), _) if method == "POST" => Operation::of((*dialect).into()),
        (_, known) => known?,
    };

    let mut complaint = None;
    let class = own(headers, header::CLASS, "`interactive` or `batch`", &mut complaint, |text| {
        Class::parse(&text.to_ascii_lowercase())
    });
    let expected = "a duration with a unit, such as `8s`";
    let budget = own(headers, header::BUDGET, expected, &mut complaint, parse_duration);

    let tenant = config.tenant_header.as_ref().and_then(|name| headers.get(name));
    let credential = || CREDENTIALS.iter().find_map(|name| headers.get(name));
    let read_timeout = headers.decimal("x-stainless-read-timeout");
    Some(Head {
        path: endpoint.model.is_some().then(|| full_path.into_owned()),
        endpoint,
        class: class.unwrap_or(Class::Interactive),
        tenant: tenant.map(TenantKey::of),
        client: tenant.or_else(credential).map_or(0, key_of) as u32,
        budget,
        read_timeout: read_timeout.filter(|&it| it > 0.0).map(|it| from_ms(it * 1e3)),
        complaint,
        directive: headers.get(header::ROUTING).map(Vec::from),
        accepts_compression: headers.text("accept-encoding").is_some_and(|it| it != "identity"),
    })
}

/// Reads one of the filter's own headers.
fn own<T>(
    headers: &Headers,
    name: &str,
    expected: &str,
    complaint: &mut Option<String>,
    parse: impl Fn(&str) -> Option<T>,
) -> Option<T> {
    let value = headers.get(name)?;
    let repeats = headers.all(name).all(|other| other == value);
    let parsed = if repeats { headers.text(name).and_then(parse) } else { None };
    if parsed.is_none() {
        let found = if repeats { format!("`{}`", label(value)) } else { "several values".into() };
        *complaint = Some(format!("{name}: found {found}, expected {expected}"));
    }
    parsed
}
