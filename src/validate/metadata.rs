//! What the API server asks of the metadata of any object.

use serde_json::Value;

use crate::{
    api::names,
    manifest::{Remark, abridged, path_to},
};

const MAX_ANNOTATIONS: usize = 256 << 10;

pub fn check(metadata: &Value) -> Vec<Remark> {
    let mut remarks = Vec::new();
    let text = |field: &str| metadata[field].as_str().filter(|text| !text.is_empty());
    let generated = text("generateName").map(|prefix| ("metadata.generateName", format!("{prefix}x")));
    match text("name").map(|name| ("metadata.name", name.into())).or(generated) {
        Some((_, name)) if names::is_domain(&name) => {}
        Some((field, _)) => {
            remarks.push(Remark::new(
                field,
                "use lower-case letters, digits, '-' and '.', with a letter or digit at each end",
            ));
        }
        None if metadata["name"].is_null() || metadata["name"] == "" => {
            remarks.push(Remark::new("metadata.name", "is required"));
        }
        None => {}
    }
    remarks.extend(text("namespace").and_then(not_a_dns_label).map(|cause| Remark::new("metadata.namespace", cause)));

    let entries = |field: &str| metadata[field].as_object().into_iter().flatten();
    for (key, value) in entries("labels") {
        let value = abridged(value.as_str().unwrap_or_default());
        let cause = names::check_key(&abridged(key)).and_then(|()| names::check_label_value(&value)).err();
        remarks.extend(cause.map(|cause| Remark::new(path_to("metadata.labels", key), cause)));
    }
    for (key, _) in entries("annotations") {
        let cause = names::check_key(&abridged(key).to_lowercase()).err();
        remarks.extend(cause.map(|cause| Remark::new(path_to("metadata.annotations", key), cause)));
    }
    let size: usize = entries("annotations").map(|(key, value)| key.len() + value.as_str().map_or(0, str::len)).sum();
    if size > MAX_ANNOTATIONS {
        remarks.push(Remark::new(
            "metadata.annotations",
            format!("must have at most {MAX_ANNOTATIONS} bytes, not {size}"),
        ));
    }
    remarks
}

pub fn not_a_dns_label(name: &str) -> Option<&'static str> {
    let is_label = name.len() <= names::MAX_NAME && !name.contains('.') && names::is_domain(name);
    (!is_label).then_some("use at most 63 lower-case letters, digits and '-', with a letter or digit at each end")
}
