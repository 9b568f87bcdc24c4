//! One exchange: what the client sends and how, and what the backend answers.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, StatusCode, Version};

use super::encoding::Encoding;
use super::pace::Pace;

pub struct Case {
    pub seed: u64,
    pub kind: Kind,
    pub client_version: Version,
    pub backend_version: Version,
    pub method: Method,
    /// The path and query.
    pub target: String,
    pub request: Message,
    /// The request carries a signature that covers these headers, and its body.
    pub signed_headers: Vec<&'static str>,
    pub status: StatusCode,
    /// Its body is not yet compressed.
    pub reply: Message,
    pub compression: Compression,
    /// The reply is an LLM's stream, whether or not one was asked for.
    pub reply_is_stream: bool,
    /// The backend keeps back the last byte until the client has had the first.
    pub must_stream: bool,
    /// How long the client rests before it reads, and again after each 256 KiB.
    pub reader_rests: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    StreamingCall,
    WholeCall,
    /// No LLM call, but a POST to a path that LLM servers use too.
    Lookalike,
    Other,
    /// After a 101, the two bodies go through the tunnel.
    WebSocket,
}

#[derive(Clone, Copy, Debug)]
pub enum Compression {
    Never,
    IfAccepted(Encoding),
    Always(Encoding),
}

#[derive(Clone, Default)]
pub struct Message {
    pub headers: HeaderMap,
    /// With none, the message ends with its headers.
    pub body: Option<Bytes>,
    pub length: Length,
    pub pace: Pace,
    pub trailers: HeaderMap,
}

/// How the receiver learns where the body ends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Length {
    #[default]
    Declared,
    /// Chunks, or HTTP/2's frames.
    Undeclared,
    /// An HTTP/1.0 reply.
    UntilClose,
}

impl Case {
    /// A GET that is answered with an empty 200.
    pub fn new(seed: u64, kind: Kind) -> Self {
        Self {
            seed,
            kind,
            client_version: Version::HTTP_11,
            backend_version: Version::HTTP_11,
            method: Method::GET,
            target: "/".into(),
            request: Message::default(),
            signed_headers: Vec::new(),
            status: StatusCode::OK,
            reply: Message::default(),
            compression: Compression::Never,
            reply_is_stream: false,
            must_stream: false,
            reader_rests: Duration::ZERO,
        }
    }

    pub fn answer(&mut self, status: u16, reply: Message) {
        (self.status, self.reply) = (StatusCode::from_u16(status).unwrap(), reply);
    }

    pub fn is_llm_call(&self) -> bool {
        matches!(self.kind, Kind::StreamingCall | Kind::WholeCall)
    }

    /// What the backend answers to a request with these headers.
    pub fn reply_to(&self, request: &HeaderMap) -> Message {
        let accepts = |encoding: Encoding| {
            let mut offers = request.get_all("accept-encoding").iter();
            offers.any(|offer| offer.to_str().unwrap().contains(encoding.name()))
        };
        match self.compression {
            Compression::IfAccepted(encoding) if accepts(encoding) => self.reply.encoded(encoding),
            Compression::Always(encoding) => self.reply.encoded(encoding),
            _ => self.reply.clone(),
        }
    }
}

impl Message {
    pub fn of(content_type: &str, body: impl Into<Bytes>) -> Self {
        Self::untyped(body).with("content-type", content_type)
    }

    pub fn untyped(body: impl Into<Bytes>) -> Self {
        Self { body: Some(body.into()), ..Self::default() }
    }

    pub fn with(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.add(name, value);
        self
    }

    pub fn add(&mut self, name: &str, value: impl AsRef<[u8]>) {
        let value = HeaderValue::from_bytes(value.as_ref()).unwrap();
        self.headers.append(HeaderName::try_from(name).unwrap(), value);
    }

    pub fn bytes(&self) -> Bytes {
        self.body.clone().unwrap_or_default()
    }

    pub fn encoded(&self, encoding: Encoding) -> Self {
        let body = Some(encoding.encode(&self.bytes()).into());
        Self { body, ..self.clone() }.with("content-encoding", encoding.name())
    }

    /// The headers as they are sent.
    pub fn head(&self) -> HeaderMap {
        let mut headers = self.headers.clone();
        if let (Some(body), Length::Declared) = (&self.body, self.length) {
            headers.insert("content-length", body.len().into());
        }
        headers
    }
}

/// Bytes as a line of a failure's report.
pub fn excerpt(bytes: &[u8]) -> String {
    match bytes.split_at_checked(120) {
        Some((start, [_, ..])) => format!("`{}`... ({} bytes)", start.escape_ascii(), bytes.len()),
        _ => format!("`{}`", bytes.escape_ascii()),
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, kind, client_version, backend_version, method, status, .. } = self;
        writeln!(f, "seed {seed}: {kind:?}, {client_version:?} to {backend_version:?}")?;
        write!(f, "  {method} {}\n{}", excerpt(self.target.as_bytes()), self.request)?;
        let Self { compression, reader_rests, .. } = self;
        writeln!(f, "  {status}, compressed: {compression:?}, the reader rests {reader_rests:?}")?;
        write!(f, "{}", self.reply)
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_SHOWN: usize = 20;
        for (name, value) in self.headers.iter().take(MOST_SHOWN) {
            writeln!(f, "    {name}: {}", excerpt(value.as_bytes()))?;
        }
        if self.headers.len() > MOST_SHOWN {
            writeln!(f, "    ({} headers in all)", self.headers.len())?;
        }
        if let Some(body) = &self.body {
            writeln!(
                f,
                "    body {}\n    length {:?}, {:?}",
                excerpt(body),
                self.length,
                self.pace
            )?;
        }
        self.trailers
            .iter()
            .try_for_each(|(name, value)| writeln!(f, "    trailer {name}: {value:?}"))
    }
}
