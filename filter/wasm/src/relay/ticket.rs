//! The value of `x-tokenclock-relay`, by which a stream on the inner listener finds its line.

/// Written as `<silence>/<vm>-<line>`, and with `-<attempt>` after that on a callout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ticket {
    pub vm: u64,
    pub line: u32,
    pub attempt: Option<u32>,
}

impl Ticket {
    pub fn read(value: &[u8]) -> Option<Self> {
        let (_, numbers) = str::from_utf8(value).ok()?.split_once('/')?;
        let mut numbers = numbers.split('-').map(str::parse::<u64>);
        let (vm, line) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
        let attempt = numbers.next().transpose().ok()?;
        Some(Self { vm, line: line as u32, attempt: attempt.map(|number| number as u32) })
    }

    /// The front listener has a route for the `longest_silence` in seconds, with that idle timeout.
    /// If the VM dies, nothing else would end the client's paused stream.
    pub fn write(self, longest_silence: Option<u64>) -> String {
        let silence = longest_silence.map_or("-".into(), |seconds| format!("{seconds}s"));
        let attempt = self.attempt.map(|number| format!("-{number}")).unwrap_or_default();
        format!("{silence}/{}-{}{attempt}", self.vm, self.line)
    }
}
