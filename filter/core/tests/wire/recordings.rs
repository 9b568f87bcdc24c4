//! Responses recorded from real servers: those of `testdata/captures`, and two folders of provider
//! streams that are not part of the project.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenclock_core::wire::{Api, Operation};

pub struct Recording {
    pub name: String,
    pub dialect: Api,
    /// The request's method and path, where they were recorded.
    #[allow(dead_code, reason = "the end-to-end tests read it")]
    pub request: Option<(String, String)>,
    pub status: u16,
    pub content_type: String,
    /// The body, as it was read from the socket.
    pub reads: Vec<Vec<u8>>,
}

fn repository() -> &'static Path {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders.find(|folder| folder.join("testdata").is_dir()).expect("the repository")
}

fn dialect_of(name: &str) -> Api {
    let named = [
        ("-completions", Api::Completions),
        ("-responses", Api::Responses),
        ("-messages", Api::Anthropic),
        ("anthropic/", Api::Anthropic),
        ("gemini/", Api::Gemini),
        ("ollama/", Api::Ollama),
        ("bedrock/", Api::Bedrock),
    ];
    named.iter().find(|(part, _)| name.contains(part)).map_or(Api::Chat, |(_, dialect)| *dialect)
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
            request: None,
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

/// The streams in the folders `TOKENCLOCK_STREAMS` and `TOKENCLOCK_RECORDINGS`.
pub fn provider_streams() -> Vec<Recording> {
    let mut streams = read_folder("TOKENCLOCK_STREAMS", "streams");
    streams.extend(read_folder("TOKENCLOCK_RECORDINGS", "recordings"));
    streams
}

/// A folder's `SOURCES.tsv` has the columns `file` and `content type`. The dialect is told from
/// the columns `method` and `request path`, or else from the file's name. A request that is no LLM
/// call gives `Opaque`. Without the folder, says so and gives none.
fn read_folder(variable: &str, usual_name: &str) -> Vec<Recording> {
    let folder = std::env::var_os(variable)
        .map_or_else(|| repository().join("../shared").join(usual_name), PathBuf::from);
    let Ok(sources) = fs::read_to_string(folder.join("SOURCES.tsv")) else {
        // Unlike `eprintln!`, this is shown for a test that passes.
        let notice = format!("skipped the provider {usual_name}: set {variable} to their folder\n");
        std::io::stderr().write_all(notice.as_bytes()).expect("standard error");
        return Vec::new();
    };
    let mut rows = sources.lines().map(|line| line.split('\t').collect::<Vec<_>>());
    let titles = rows.next().expect("the titles of the columns");
    let read = |row: Vec<&str>| {
        let column = |title| Some(row[titles.iter().position(|it| *it == title)?].to_owned());
        let (name, request) = (row[0].to_owned(), column("method").zip(column("request path")));
        let dialect = match &request {
            Some((method, path)) => {
                Operation::recognise(method, path).map_or(Api::Opaque, |it| it.dialect)
            }
            None => dialect_of(&name),
        };
        Recording {
            dialect,
            request,
            status: 200,
            content_type: column("content type").expect("a content type"),
            reads: vec![fs::read(folder.join(&name)).expect("a listed stream")],
            name,
        }
    };
    rows.map(read).collect()
}
