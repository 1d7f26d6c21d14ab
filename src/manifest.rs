//! Reads manifests as people save them: YAML or JSON, several documents, Lists, or standard input.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

const MAX_FILE: u64 = 16 << 20;

/// The objects in a file, or with `-` in standard input.
pub fn read(path: &Path) -> anyhow::Result<Vec<Value>> {
    let read = || {
        let source: Box<dyn Read> = if path == "-" { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        source.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE, "it is larger than {} MiB", MAX_FILE >> 20);
        parse(&String::from_utf8(bytes).context("it is not UTF-8 text")?)
    };
    read().with_context(|| path.display().to_string())
}

pub fn parse(text: &str) -> anyhow::Result<Vec<Value>> {
    let documents: Vec<Value> =
        serde_saphyr::from_multiple(text).map_err(|error| anyhow!("{}", error.without_snippet()))?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).flat_map(items).collect())
}

fn items(mut document: Value) -> Vec<Value> {
    let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
    match document.get_mut("items").filter(|_| is_list) {
        Some(Value::Array(items)) => std::mem::take(items),
        _ => vec![document],
    }
}

/// An error names the field of the wrong type.
pub fn typed<K: DeserializeOwned>(object: &Value) -> anyhow::Result<K> {
    serde_path_to_error::deserialize(object).map_err(|error| anyhow!("{error}"))
}
