//! Responses recorded from real servers: those of `testdata/captures`, and a folder of provider
//! streams that is not part of the project.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenclock_core::wire::Dialect;

pub struct Recording {
    pub name: String,
    pub dialect: Dialect,
    pub status: u16,
    pub content_type: String,
    /// The body, as it was read from the socket.
    pub reads: Vec<Vec<u8>>,
}

fn repository() -> &'static Path {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders.find(|folder| folder.join("testdata").is_dir()).expect("the repository")
}

fn dialect_of(name: &str) -> Dialect {
    let named = [
        ("-completions", Dialect::Completions),
        ("-responses", Dialect::Responses),
        ("-messages", Dialect::Anthropic),
        ("anthropic/", Dialect::Anthropic),
        ("gemini/", Dialect::Gemini),
        ("ollama/", Dialect::Ollama),
        ("bedrock/", Dialect::Opaque),
    ];
    named
        .iter()
        .find(|(part, _)| name.contains(part))
        .map_or(Dialect::Chat, |(_, dialect)| *dialect)
}

pub fn captures() -> Vec<Recording> {
    let files = fs::read_dir(repository().join("testdata/captures")).expect("the captures");
    let read = |path: PathBuf| {
        let name = path.file_name()?.to_str()?.strip_suffix(".jsonl")?.to_owned();
        let text = fs::read_to_string(&path).expect("a capture");
        let lines: Vec<Value> =
            text.lines().map(|line| serde_json::from_str(line).expect("JSON")).collect();
        Some(Recording {
            dialect: dialect_of(&name),
            status: lines[0]["status"].as_u64().expect("a status") as u16,
            content_type: lines[0]["headers"]["content-type"].as_str().expect("a type").into(),
            reads: lines.iter().filter_map(|line| Some(line["data"].as_str()?.into())).collect(),
            name,
        })
    };
    let captures: Vec<_> = files.filter_map(|file| read(file.expect("a file").path())).collect();
    assert!(captures.len() > 50, "only {} captures were found", captures.len());
    captures
}

/// The streams in the folder `TOKENCLOCK_STREAMS`, whose `SOURCES.tsv` has each file's path in its
/// first column and its content type in the fifth. Without the folder, says so and gives none.
pub fn provider_streams() -> Vec<Recording> {
    let folder = std::env::var_os("TOKENCLOCK_STREAMS")
        .map_or_else(|| repository().join("../shared/streams"), PathBuf::from);
    let Ok(sources) = fs::read_to_string(folder.join("SOURCES.tsv")) else {
        // Unlike `eprintln!`, this is shown for a test that passes.
        let notice = "skipped the provider streams: set TOKENCLOCK_STREAMS to their folder\n";
        std::io::stderr().write_all(notice.as_bytes()).expect("standard error");
        return Vec::new();
    };
    let read = |line: &str| {
        let columns: Vec<_> = line.split('\t').collect();
        Recording {
            name: columns[0].into(),
            dialect: dialect_of(columns[0]),
            status: 200,
            content_type: columns[4].into(),
            reads: vec![fs::read(folder.join(columns[0])).expect("a listed stream")],
        }
    };
    sources.lines().skip(1).map(read).collect()
}
