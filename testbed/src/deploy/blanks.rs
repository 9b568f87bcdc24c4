//! Keys that are written with no value.
//!
//! The filter takes `null` for a key that is left out. But whoever wrote `total:` meant to give a
//! value, or indented the next line wrongly, so the command refuses it.

use anyhow::{Result, bail};
use serde_json::Value;

pub const NO_VALUE: &str = "it has no value; give it one, or leave it out";

/// `config` is the filter's configuration, or a file of backends.
pub fn refuse(config: &Value) -> Result<()> {
    walk(config, &mut Vec::new())
}

/// The same for the text that a filter is given. Text that is not JSON is the parser's to explain.
pub fn refuse_in_json(config: &str) -> Result<()> {
    crate::document::json::check_size(config.as_bytes(), &crate::limits::CONFIGURATION)?;
    serde_json::from_str(config).map_or(Ok(()), |config| refuse(&config))
}

enum Step<'a> {
    Key(&'a str),
    Index(usize),
}

fn walk<'a>(value: &'a Value, path: &mut Vec<Step<'a>>) -> Result<()> {
    if value.is_null() {
        return match path[..] {
            // An empty file, and a backend that is only named.
            [] | [Step::Key("backends"), Step::Key(_)] => Ok(()),
            _ => bail!("{}: {NO_VALUE}", show(path)),
        };
    }
    let members = value.as_object().into_iter().flatten().map(|(key, it)| (Step::Key(key), it));
    let items = value.as_array().into_iter().flatten().enumerate();
    for (step, child) in members.chain(items.map(|(index, it)| (Step::Index(index), it))) {
        path.push(step);
        walk(child, path)?;
        path.pop();
    }
    Ok(())
}

fn show(path: &[Step]) -> String {
    let steps = path.iter().map(|step| match step {
        Step::Key(key) => format!(".{}", key.escape_debug()),
        Step::Index(index) => format!("[{index}]"),
    });
    steps.collect::<String>().trim_start_matches('.').to_owned()
}
