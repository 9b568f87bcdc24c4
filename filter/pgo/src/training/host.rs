//! The module's calls to Envoy, answered just well enough for a healthy call.

use std::collections::HashMap;
use std::time::Duration;

use wasmi::{Caller, Error, Extern, Memory};

/// The ABI's statuses.
const OK: u32 = 0;
const NOT_FOUND: u32 = 1;
const EMPTY: u32 = 7;

/// The ABI's numbers for a request's and a response's headers, and for their bodies.
pub const REQUEST_HEADERS: u32 = 0;
pub const RESPONSE_HEADERS: u32 = 2;
pub const REQUEST_BODY: u32 = 0;
pub const RESPONSE_BODY: u32 = 1;
pub const CONFIGURATION: u32 = 7;

/// When the wall clock starts. Only its number of digits matters.
const UNIX_START: Duration = Duration::from_secs(1_800_000_000);

pub type Headers = Vec<(String, String)>;

/// What Envoy keeps for a root context or a stream.
#[derive(Default)]
pub struct Context {
    pub root: u32,
    pub headers: HashMap<u32, Headers>,
    pub buffers: HashMap<u32, Vec<u8>>,
    /// Its filter state too.
    pub properties: HashMap<String, Vec<u8>>,
}

#[derive(Default)]
pub struct Host {
    pub now: Duration,
    pub contexts: HashMap<u32, Context>,
    pub current: u32,
    /// When the next tick is due, and for which root context.
    pub tick: Option<(Duration, u32)>,
    /// The root context that the shared queue wakes, and how many messages wait in it.
    pub queue: (u32, usize),
    /// The contexts that the current callback has resumed, each with the buffer that is sent on.
    pub resumed: Vec<(u32, u32)>,
    /// The headers of each callout so far. Its place is its token.
    pub callouts: Vec<Headers>,
    pub last_log: String,
    /// Each value with its version.
    shared: HashMap<String, (Vec<u8>, u32)>,
}

impl Host {
    pub fn context(&mut self, id: u32) -> &mut Context {
        self.contexts.entry(id).or_default()
    }
}

/// Carries out the import `name`, and gives its status. One that is not known does nothing.
pub fn answer(caller: Caller<'_, Host>, name: &str, args: &[u32]) -> Result<u32, Error> {
    let memory = caller.get_export("memory").and_then(Extern::into_memory);
    let mut call = HostCall { memory: memory.ok_or(Error::new("it exports no memory"))?, caller };
    let now = call.host().now;
    match (name, args) {
        ("clock_time_get", &[_, _, out]) => call.put(out, &(now.as_nanos() as u64).to_le_bytes()),
        ("proxy_get_current_time_nanoseconds", &[out]) => {
            call.put(out, &((UNIX_START + now).as_nanos() as u64).to_le_bytes())
        }
        ("proxy_set_tick_period_milliseconds", &[ms]) => {
            let (due, root) = (now + Duration::from_millis(ms.into()), call.context().root);
            call.host().tick = (ms > 0).then_some((due, root));
            Ok(OK)
        }
        ("proxy_set_effective_context", &[id]) => {
            call.host().current = id;
            Ok(OK)
        }
        ("proxy_get_property", &[path, len, out, out_len]) => {
            let path = call.text(path, len)?;
            let value = call.context().properties.get(&path).cloned();
            value.map_or(Ok(NOT_FOUND), |value| call.give(&value, out, out_len))
        }
        ("proxy_set_property", &[path, len, value, value_len]) => {
            let (path, value) = (call.text(path, len)?, call.bytes(value, value_len)?);
            call.context().properties.insert(path, value);
            Ok(OK)
        }
        ("proxy_get_header_map_pairs", &[map, out, out_len]) => {
            let block = encode(call.headers(map));
            call.give(&block, out, out_len)
        }
        ("proxy_get_header_map_value", &[map, name, len, out, out_len]) => {
            let name = call.text(name, len)?;
            let header = call.headers(map).iter().find(|(own, _)| *own == name).cloned();
            header.map_or(Ok(NOT_FOUND), |(_, value)| call.give(value.as_bytes(), out, out_len))
        }
        ("proxy_replace_header_map_value", &[map, name, len, value, value_len]) => {
            let (name, value) = (call.text(name, len)?, call.text(value, value_len)?);
            call.headers(map).retain(|(own, _)| *own != name);
            call.headers(map).push((name, value));
            Ok(OK)
        }
        ("proxy_get_buffer_bytes", &[buffer, start, len, out, out_len]) => {
            let rest = call.buffer(buffer).get(start as usize..).unwrap_or_default();
            let bytes = rest.get(..len as usize).unwrap_or(rest).to_vec();
            call.give(&bytes, out, out_len)
        }
        ("proxy_set_buffer_bytes", &[buffer, start, len, data, data_len]) => {
            let (data, buffer) = (call.bytes(data, data_len)?, call.buffer(buffer));
            let [start, end] = [start, start + len].map(|at| buffer.len().min(at as usize));
            buffer.splice(start..end, data);
            Ok(OK)
        }
        ("proxy_continue_stream", &[buffer]) => {
            let host = call.host();
            host.resumed.push((host.current, buffer));
            Ok(OK)
        }
        ("proxy_http_call", &[_, _, headers, len, _, _, _, _, _, out]) => {
            let headers = decode(&call.bytes(headers, len)?);
            let token = call.host().callouts.len() as u32;
            call.host().callouts.push(headers);
            call.put(out, &token.to_le_bytes())
        }
        ("proxy_get_shared_data", &[key, len, out, out_len, out_version]) => {
            let key = call.text(key, len)?;
            let found = call.host().shared.get(&key).cloned();
            let Some((value, version)) = found else { return Ok(NOT_FOUND) };
            call.put(out_version, &version.to_le_bytes())?;
            call.give(&value, out, out_len)
        }
        ("proxy_set_shared_data", &[key, len, value, value_len, _]) => {
            let (key, value) = (call.text(key, len)?, call.bytes(value, value_len)?);
            let entry = call.host().shared.entry(key).or_default();
            *entry = (value, entry.1 + 1);
            Ok(OK)
        }
        ("proxy_register_shared_queue", _) => {
            call.host().queue.0 = call.context().root;
            Ok(OK)
        }
        ("proxy_enqueue_shared_queue", _) => {
            call.host().queue.1 += 1;
            Ok(OK)
        }
        ("proxy_dequeue_shared_queue", &[_, out, out_len]) => {
            let Some(left) = call.host().queue.1.checked_sub(1) else { return Ok(EMPTY) };
            call.host().queue.1 = left;
            call.give(b"!", out, out_len)
        }
        ("proxy_log", &[_, message, len]) => {
            call.host().last_log = call.text(message, len)?;
            Ok(OK)
        }
        _ => Ok(OK),
    }
}

struct HostCall<'a> {
    caller: Caller<'a, Host>,
    memory: Memory,
}

impl HostCall<'_> {
    fn host(&mut self) -> &mut Host {
        self.caller.data_mut()
    }

    fn context(&mut self) -> &mut Context {
        let host = self.host();
        host.context(host.current)
    }

    fn headers(&mut self, map: u32) -> &mut Headers {
        self.context().headers.entry(map).or_default()
    }

    fn buffer(&mut self, buffer: u32) -> &mut Vec<u8> {
        self.context().buffers.entry(buffer).or_default()
    }

    fn bytes(&self, at: u32, len: u32) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; len as usize];
        self.memory.read(&self.caller, at as usize, &mut bytes)?;
        Ok(bytes)
    }

    fn text(&self, at: u32, len: u32) -> Result<String, Error> {
        Ok(String::from_utf8_lossy(&self.bytes(at, len)?).into_owned())
    }

    fn put(&mut self, at: u32, bytes: &[u8]) -> Result<u32, Error> {
        self.memory.write(&mut self.caller, at as usize, bytes)?;
        Ok(OK)
    }

    /// Hands bytes over in memory that the module has allocated for them.
    fn give(&mut self, bytes: &[u8], out: u32, out_len: u32) -> Result<u32, Error> {
        let malloc = self.caller.get_export("malloc").and_then(Extern::into_func);
        let malloc = malloc.ok_or(Error::new("it exports no malloc"))?.typed(&self.caller)?;
        let len = bytes.len() as u32;
        let at: u32 = malloc.call(&mut self.caller, len)?;
        self.put(at, bytes)?;
        self.put(out, &at.to_le_bytes())?;
        self.put(out_len, &len.to_le_bytes())
    }
}

/// A count, each pair's two lengths, then the names and values with a NUL each.
fn encode(headers: &Headers) -> Vec<u8> {
    let fields = || headers.iter().flat_map(|(name, value)| [name, value]);
    let numbers = [headers.len()].into_iter().chain(fields().map(String::len));
    let texts = fields().flat_map(|field| field.bytes().chain([0]));
    numbers.flat_map(|number| (number as u32).to_le_bytes()).chain(texts).collect()
}

fn decode(block: &[u8]) -> Headers {
    let count = block.first_chunk().copied().map_or(0, u32::from_le_bytes) as usize;
    let text = String::from_utf8_lossy(block.get(4 + 8 * count..).unwrap_or_default());
    let mut fields = text.split('\0').map(String::from);
    std::iter::from_fn(|| fields.next().zip(fields.next())).collect()
}
