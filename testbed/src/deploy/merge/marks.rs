//! How a later run tells our parts from the user's, with nothing but the bootstrap to go by.
//!
//! A listener, route or cluster of ours says so in its `metadata`. Entries of other lists have a
//! name that starts with `tokenclock`. Where a value of the user's is replaced, the nearest
//! `metadata` keeps the old one. Comments would not do: they get lost in any tool that reads YAML.

use anyhow::Result;
use serde_json::{Value, json};

use super::tree;
use crate::deploy::check::envoy::node::Node;
use crate::deploy::envoy::bootstrap::FILTER;
use crate::deploy::envoy::document::without_comments;

const MARK: &str = "metadata.filter_metadata.tokenclock";

/// Marks a listener, a route or a cluster as ours altogether.
pub fn set_added(message: &mut Value) -> Result<()> {
    *tree::entry(message, MARK)? = json!({ "added": true });
    Ok(())
}

pub fn is_added(message: Node) -> bool {
    message.at(MARK).at("added").is_true()
}

/// Gives an extension a name of ours. Envoy goes by its type.
pub fn named(role: &str, mut extension: Value) -> Value {
    extension["name"] = json!(format!("{FILTER}_{role}"));
    extension
}

pub fn has_our_name(extension: Node) -> bool {
    extension.at("name").text().starts_with(FILTER)
}

/// The fields of one of the user's messages that have been replaced.
#[derive(Debug, Default)]
pub struct Replaced(serde_json::Map<String, Value>);

impl Replaced {
    /// Sets a field, and remembers what it was.
    pub fn set(&mut self, message: &mut Value, name: &str, value: Value) {
        if Node(message).at(name).0.is_null() {
            tree::take(message, name);
        }
        let key = tree::key(message, name);
        let now = without_comments(&value).to_string();
        let was = std::mem::replace(&mut message[key], value).to_string();
        self.0.insert(name.into(), json!({ "was": was, "now": now }));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `keeper` is the message itself, or one around it if it can have no `metadata`.
    pub fn keep_in(self, keeper: &mut Value) -> Result<()> {
        *tree::entry(keeper, MARK)? = json!({
            "#": "Lets the next `tokenclock generate envoy --into` undo what this one changed here.",
            "replaced": self.0,
        });
        Ok(())
    }

    pub fn take_from(keeper: &mut Value) -> Option<Self> {
        let replaced = Node(keeper).at(MARK).at("replaced").0.as_object()?.clone();
        tree::find(keeper, MARK)?.take();
        tree::prune(keeper, MARK);
        Some(Self(replaced))
    }

    /// A field that the user has changed since is theirs again, and stays as it is.
    pub fn restore(self, message: &mut Value) {
        for (name, record) in self.0 {
            let read = |key| serde_json::from_str::<Value>(record.get(key)?.as_str()?).ok();
            let field = tree::find(message, &name);
            let Some(field) = field.filter(|field| read("now").as_ref() == Some(field)) else {
                continue;
            };
            match read("was") {
                Some(Value::Null) => _ = tree::take(message, &name),
                Some(was) => *field = was,
                None => {}
            }
        }
    }
}
