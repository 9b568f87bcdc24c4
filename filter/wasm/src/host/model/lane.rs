//! One direction of one stream: what Envoy keeps of it, and what has come out at the far end.

pub type HeaderList = Vec<(String, Vec<u8>)>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum End {
    #[default]
    Open,
    Clean,
    Trailers,
    Reset,
}

/// What the backend or the client has received.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub headers: Option<HeaderList>,
    pub body: Vec<u8>,
    pub end: End,
}

impl Message {
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.as_ref()?.iter().find(|(other, _)| other == name)?;
        str::from_utf8(value).ok()
    }

    pub fn status(&self) -> Option<u16> {
        self.header(":status")?.parse().ok()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}

/// The filter manager's state for the filter.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Iteration {
    #[default]
    Continue,
    /// The filter still gets what comes, but the next filter does not.
    Stopped,
    /// The filter gets nothing more until it resumes. Envoy buffers for it, without a limit.
    StoppedAll,
}

/// What the wasm filter's pointer to the current data points at.
#[derive(Debug, Default)]
pub enum Data {
    #[default]
    Nothing,
    Chunk(Vec<u8>),
    /// The filter manager's buffer, when that is played to a filter that had stopped everything.
    Buffer,
}

#[derive(Default)]
pub struct Lane {
    pub iteration: Iteration,
    /// Set from the moment that they have come.
    pub headers: Option<HeaderList>,
    /// The wasm filter has a pointer to the headers.
    pub shows_headers: bool,
    pub data: Data,
    /// The filter manager's buffer, made when it is first needed.
    pub buffer: Option<Vec<u8>>,
    /// The wasm filter's own flag: its last body callback paused.
    pub buffering: bool,
    /// How the sender has ended, if it has.
    pub sender_end: End,
    pub received: Message,
}

impl Lane {
    /// What the body calls read and write.
    pub fn shown_body(&mut self) -> Option<&mut Vec<u8>> {
        match &mut self.data {
            _ if self.buffering => self.buffer.as_mut(),
            Data::Buffer => self.buffer.as_mut(),
            Data::Chunk(chunk) => Some(chunk),
            Data::Nothing => None,
        }
    }

    pub fn buffered(&self) -> usize {
        self.buffer.as_ref().map_or(0, Vec::len)
    }

    /// Moves the current chunk to the end of the buffer.
    pub fn buffer_chunk(&mut self) {
        let buffer = self.buffer.get_or_insert_default();
        if let Data::Chunk(chunk) = &mut self.data {
            buffer.append(chunk);
        }
    }

    pub fn deliver_headers(&mut self, end: bool) {
        assert!(self.received.headers.is_none(), "the headers were sent twice");
        self.received.headers = self.headers.clone();
        self.deliver(Vec::new(), if end { End::Clean } else { End::Open });
    }

    pub fn deliver(&mut self, bytes: Vec<u8>, end: End) {
        assert!(self.received.headers.is_some(), "a body was sent before its headers");
        assert!(self.received.end == End::Open, "the stream was written to after its end");
        assert!(self.buffered() == 0, "{} buffered bytes were left behind", self.buffered());
        self.received.body.extend(bytes);
        self.received.end = end;
        let declared = self.received.header("content-length").and_then(|it| it.parse().ok());
        if let Some(declared) = declared {
            let sent = self.received.body.len();
            let fits = if end == End::Open { sent <= declared } else { sent == declared };
            assert!(fits, "{sent} bytes were sent under a content-length of {declared}");
        }
    }
}
