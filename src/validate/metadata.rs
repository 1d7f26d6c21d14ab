//! What the API server asks of the metadata of any object.

use std::collections::HashSet;

use serde_json::Value;

use super::pod;
use crate::{
    api::names,
    manifest::{Remark, abridged, path_to},
};

const MAX_ANNOTATIONS: usize = 256 << 10;

pub fn check(metadata: &Value) -> Vec<Remark> {
    let mut remarks = Vec::new();
    let text = |field: &str| metadata[field].as_str().filter(|text| !text.is_empty());
    // A prefix may end in a dash, and is judged even beside a name.
    let prefix = text("generateName").map(|it| it.strip_suffix('-').map_or(it.into(), |rest| format!("{rest}-x")));
    for (field, name) in [("metadata.name", text("name")), ("metadata.generateName", prefix.as_deref())] {
        if name.is_some_and(|name| !names::is_domain(name)) {
            let message = "use lower-case letters, digits, '-' and '.', with a letter or digit at each end";
            remarks.push(Remark::new(field, message));
        }
    }
    if prefix.is_none() && (metadata["name"].is_null() || metadata["name"] == "") {
        remarks.push(Remark::new("metadata.name", "is required"));
    }
    remarks.extend(finalizers(metadata));
    remarks.extend(owners(metadata));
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

fn finalizers(metadata: &Value) -> Vec<Remark> {
    let all = || pod::entries(metadata, "metadata", "finalizers");
    let misnamed =
        |(path, name): (_, &Value)| Some(Remark::new(path, names::check_key(&abridged(name.as_str()?)).err()?));
    let mut remarks: Vec<_> = all().filter_map(misnamed).collect();
    if ["orphan", "foregroundDeletion"].iter().all(|name| all().any(|(_, given)| given == name)) {
        remarks.push(Remark::new("metadata.finalizers", "must not have both orphan and foregroundDeletion"));
    }
    remarks
}

fn owners(metadata: &Value) -> Vec<Remark> {
    // The API server drops an entry that repeats another.
    let (mut remarks, mut controllers) = (Vec::new(), HashSet::new());
    for (path, owner) in pod::entries(metadata, "metadata", "ownerReferences") {
        let mut say = |field, message| remarks.push(Remark::new(path_to(&path, field), message));
        for field in ["apiVersion", "kind", "name", "uid"].into_iter().filter(|field| owner[field] == "") {
            say(field, "is required");
        }
        if owner["apiVersion"].as_str().is_some_and(|it| it.ends_with('/') || it.matches('/').count() > 1) {
            say("apiVersion", "must be a version, after an optional group and one '/'");
        }
        if owner["apiVersion"] == "v1" && owner["kind"] == "Event" {
            say("kind", "an Event cannot be an owner");
        }
        if owner["controller"] == true && controllers.insert(owner) && controllers.len() > 1 {
            say("controller", "only one owner can be the controller");
        }
    }
    remarks
}

pub fn not_a_dns_label(name: &str) -> Option<&'static str> {
    let is_label = name.len() <= names::MAX_NAME && !name.contains('.') && names::is_domain(name);
    (!is_label).then_some("use at most 63 lower-case letters, digits and '-', with a letter or digit at each end")
}
