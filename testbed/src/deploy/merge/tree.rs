//! Edits protobuf JSON, in which a field's name may be in camelCase and a lone value stands for a
//! list of one. [`Node`] reads it.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::deploy::check::envoy::node::{Node, camel_case};

/// A field's name as this message spells it.
pub fn key(message: &Value, name: &str) -> String {
    let camel = camel_case(name);
    if message.get(name).is_none() && message.get(&camel).is_some() { camel } else { name.into() }
}

pub fn take(message: &mut Value, name: &str) -> Option<Value> {
    let key = key(message, name);
    message.as_object_mut()?.shift_remove(&key)
}

/// The field at a dotted path, if it is there.
pub fn find<'a>(message: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    path.split('.').try_fold(message, |message, name| {
        let key = key(message, name);
        message.get_mut(key)
    })
}

/// The field at a dotted path, which is made if need be.
pub fn entry<'a>(message: &'a mut Value, path: &str) -> Result<&'a mut Value> {
    // What was there but empty is made anew, as it will be once a later run has emptied it again.
    // So both runs give the same order of keys.
    prune(message, path);
    path.split('.').try_fold(message, |message, name| {
        ensure!(message.is_object() || message.is_null(), "expected an object around `{name}`");
        let key = key(message, name);
        Ok(&mut message[key])
    })
}

/// The repeated field at a dotted path, which is made if need be.
pub fn list<'a>(message: &'a mut Value, path: &str) -> Result<&'a mut Vec<Value>> {
    let field = entry(message, path)?;
    match field {
        Value::Array(_) => {}
        Value::Null => *field = json!([]),
        _ => *field = json!([field.take()]),
    }
    Ok(field.as_array_mut().expect("it has just been made a list"))
}

/// Removes the items of a repeated field that `is_removed`, and the field with its last item.
pub fn remove_items(message: &mut Value, path: &str, is_removed: impl Fn(Node) -> bool) {
    if Node(message).list(path).any(&is_removed)
        && let Ok(items) = list(message, path)
    {
        items.retain(|item| !is_removed(Node(item)));
        prune(message, path);
    }
}

/// Removes the fields along a dotted path that hold nothing.
pub fn prune(message: &mut Value, path: &str) {
    let (name, rest) = path.split_once('.').unwrap_or((path, ""));
    let Some(field) = find(message, name) else { return };
    if !rest.is_empty() {
        prune(field, rest);
    }
    if field.is_null() || *field == json!([]) || *field == json!({}) {
        take(message, name);
    }
}

/// A copy of a message whose own fields are in snake_case.
pub fn respelled(message: Node) -> Value {
    let snake_case = |name: &str| {
        name.chars().fold(String::new(), |mut name, letter| {
            name.extend(letter.is_ascii_uppercase().then_some('_'));
            name.push(letter.to_ascii_lowercase());
            name
        })
    };
    let fields = message.0.as_object().into_iter().flatten();
    fields.map(|(name, value)| (snake_case(name), value.clone())).collect()
}

/// A message in the bootstrap as it was read, and the way to the same message in a copy of that.
#[derive(Clone, Debug)]
pub struct Part<'a> {
    pub node: Node<'a>,
    pointer: String,
}

impl<'a> Part<'a> {
    pub fn root(bootstrap: &'a Value) -> Self {
        Self { node: Node(bootstrap), pointer: String::new() }
    }

    pub fn at(&self, path: &str) -> Self {
        path.split('.').fold(self.clone(), |part, name| Self {
            node: part.node.at(name),
            pointer: format!("{}/{}", part.pointer, key(part.node.0, name)),
        })
    }

    pub fn list(&self, path: &str) -> Vec<Self> {
        let field = self.at(path);
        let item = |(index, item)| Self {
            node: Node(item),
            pointer: format!("{}/{index}", field.pointer),
        };
        match field.node.0 {
            Value::Array(items) => items.iter().enumerate().map(item).collect(),
            Value::Null => Vec::new(),
            _ => vec![field],
        }
    }

    /// The lists on the way there must not have changed in the copy.
    pub fn within<'b>(&self, copy: &'b mut Value) -> &'b mut Value {
        copy.pointer_mut(&self.pointer).expect("the part is in the copy too")
    }
}
