//! Any lines as the events of two attempts, and any text as an answer that breaks anywhere.

#![no_main]

use tokenclock_core::names::Continuation;
use tokenclock_core::wire::Api;
use tokenclock_fuzz::splicing::{Case, DIALECTS, check_any_streams, check_case};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (_, piece) = tokenclock_fuzz::settings(input);
    let dialect = DIALECTS[input.len() % DIALECTS.len()];
    let method = |number: usize| Continuation::ALL[number % Continuation::ALL.len()];

    let lines = input.split(|byte| *byte == b'\n').filter(|line| !line.starts_with(b"event:"));
    let events: Vec<_> = lines
        .filter(|line| !line.is_empty())
        .map(|line| match (dialect, line.strip_prefix(b"data:").unwrap_or(line)) {
            (Api::Ollama, data) => [data, b"\n"].concat(),
            (_, data) => [b"data: ", data, b"\n\n"].concat(),
        })
        .collect();
    let (first, rest) = events.split_at(piece % (events.len() + 1));
    // The second attempt goes on, or begins again.
    for second in [rest, &events] {
        check_any_streams(dialect, method(input.len()), [&first.concat(), &second.concat()], piece);
    }

    let Some((cuts, text)) = input.split_first_chunk::<4>() else { return };
    let text = String::from_utf8_lossy(text.get(..120).unwrap_or(text));
    let tokens = text.split(['"', '|']).filter(|token| !token.is_empty()).map(Into::into).collect();
    let breaks = cuts[1..].iter().map(|cut| (usize::from(*cut) * 7, method(usize::from(*cut))));
    check_case(&Case {
        dialect,
        tokens,
        breaks: breaks.collect(),
        echoes: cuts[0] % 2 == 0,
        piece,
    });
});
