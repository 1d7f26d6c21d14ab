//! Reads manifests as people save them: YAML or JSON, several documents, Lists, or standard input.

mod scalars;
#[cfg(test)]
mod tests;
mod yaml;

use std::{
    fmt,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

pub use self::yaml::write as to_yaml;
use self::yaml::{Node, Place};

pub const AGONES: &str = "agones.dev";

const MAX_FILE: usize = 16 << 20;

/// One object, and where it was written.
pub struct Document {
    pub file: String,
    pub object: Value,
    place: Place,
}

/// Something to say about one field. The field is a path such as `spec.ports[0].name`, or empty for the whole object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Remark {
    pub field: String,
    pub message: String,
}

impl Remark {
    pub fn new(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self { field: field.into(), message: message.into() }
    }
}

/// A remark, placed in its file.
#[derive(Debug, Default, PartialEq, Serialize, thiserror::Error)]
pub struct Finding {
    pub file: String,
    pub line: Option<u64>,
    /// `Kind/name`.
    pub object: String,
    pub field: String,
    pub message: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let place = self.line.map_or_else(|| self.file.clone(), |line| format!("{}:{line}", self.file));
        let parts = [&place, &self.object, &self.field, &self.message];
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).map(String::as_str).collect();
        // One line, whatever the names hold, so that a file cannot forge a finding.
        f.write_str(&parts.join(": ").replace('\n', "\\n"))
    }
}

impl Document {
    /// Places each remark at its field, or at the nearest thing around it that was written. They come in line order.
    pub fn findings(&self, remarks: impl IntoIterator<Item = Remark>) -> Vec<Finding> {
        let names = [&self.object["kind"], &self.object["metadata"]["name"]];
        let names: Vec<_> = names.into_iter().filter_map(Value::as_str).map(abridged).collect();
        let place = |Remark { field, message }| Finding {
            file: self.file.clone(),
            line: Some(self.place.line_of(&field)),
            object: names.join("/"),
            field,
            message,
        };
        let mut findings: Vec<_> = remarks.into_iter().map(place).collect();
        findings.sort_by_key(|finding| finding.line);
        findings
    }
}

/// The API group of an object, which is empty for the core kinds, and its kind.
pub fn group_and_kind(object: &Value) -> (&str, &str) {
    let group = object["apiVersion"].as_str().and_then(|text| text.split_once('/')).map(|(group, _)| group);
    (group.unwrap_or_default(), object["kind"].as_str().unwrap_or_default())
}

pub fn is_agones(group: &str) -> bool {
    group.strip_suffix(AGONES).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Sets a field, and makes the objects on the way to it. Where assigning by index would panic, on a value of another
/// type, this leaves the value for `validate` to name.
pub fn set(parent: &mut Value, path: &[&str], value: impl Into<Value>) {
    let Some((key, rest)) = path.split_first() else { return *parent = value.into() };
    if parent.is_null() {
        *parent = Map::new().into();
    }
    if let Value::Object(fields) = parent {
        set(fields.entry(*key).or_insert(Value::Null), rest, value);
    }
}

/// The path of `key` in the object at `parent`.
pub fn path_to(parent: &str, key: &str) -> String {
    if parent.is_empty() { abridged(key) } else { format!("{parent}.{}", abridged(key)) }
}

/// No longer than a valid key, so that what is said about a file stays in proportion to it.
pub fn abridged(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(320)];
    if kept.len() < text.len() { format!("{kept}...") } else { kept.into() }
}

/// The API server takes a null field that it knows for an absent one.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// The paths, with each folder replaced by the manifests directly in it, as `kubectl -f` does.
pub fn files(paths: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if path == "-" || !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut inside: Vec<PathBuf> = entries.with_context(|| path.display().to_string())?;
        inside.retain(|file| file.extension().is_some_and(|it| ["yaml", "yml", "json"].iter().any(|end| it == *end)));
        inside.sort();
        files.append(&mut inside);
    }
    Ok(files)
}

/// The documents in a file, or with `-` in standard input.
pub fn load(path: &Path) -> Result<Vec<Document>, Finding> {
    let file = if path == "-" { "<stdin>".into() } else { path.display().to_string() };
    match text_of(path) {
        Ok(text) => documents(&file, &text),
        Err(error) => Err(Finding { file, message: error.to_string(), ..Finding::default() }),
    }
}

/// The text of a file, or with `-` of standard input.
pub fn text_of(path: &Path) -> anyhow::Result<String> {
    let source: Box<dyn Read> = if path == "-" { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes)?;
    anyhow::ensure!(bytes.len() <= MAX_FILE, "it is larger than {} MiB", MAX_FILE >> 20);
    String::from_utf8(bytes).map_err(|error| anyhow!("it is not UTF-8 text: {error}"))
}

pub fn documents(file: &str, text: &str) -> Result<Vec<Document>, Finding> {
    let unreadable = |(line, message)| Finding { file: file.into(), line, message, ..Finding::default() };
    let mut documents = Vec::new();
    for node in yaml::parse(text).map_err(unreadable)? {
        unpack(node, file, &mut documents);
    }
    Ok(documents)
}

fn unpack(Node { mut value, place }: Node, file: &str, documents: &mut Vec<Document>) {
    let item_kind = value["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(String::from);
    let items = value.get_mut("items").filter(|items| item_kind.is_some() && (items.is_array() || items.is_null()));
    let Some(items) = items.map(Value::take) else {
        return documents.push(Document { file: file.into(), object: value, place });
    };
    let Value::Array(items) = items else { return };
    for (mut item, place) in items.into_iter().zip(place.into_items_of("items")) {
        // The API server leaves these out of the items of a list of one kind.
        if let (Some(fields), Some(kind)) = (item.as_object_mut(), item_kind.as_deref().filter(|it| !it.is_empty())) {
            fields.entry("kind").or_insert_with(|| abridged(kind).into());
            fields.entry("apiVersion").or_insert_with(|| value["apiVersion"].as_str().map(abridged).into());
        }
        unpack(Node { value: item, place }, file, documents);
    }
}

/// The objects in a file, or with `-` in standard input.
pub fn read(path: &Path) -> anyhow::Result<Vec<Value>> {
    Ok(load(path)?.into_iter().map(|document| document.object).collect())
}

pub fn parse(text: &str) -> anyhow::Result<Vec<Value>> {
    Ok(documents("", text)?.into_iter().map(|document| document.object).collect())
}

/// An error names the field of the wrong type.
pub fn typed<K: DeserializeOwned>(object: &Value) -> anyhow::Result<K> {
    serde_path_to_error::deserialize(object).map_err(|error| anyhow!("{error}"))
}
