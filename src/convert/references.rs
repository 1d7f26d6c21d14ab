//! An object of another API stays as it is, but may refer to something of Agones that Flattop does not have.

use serde_json::Value;

use super::{
    rename,
    server::{AGONES_ACCOUNT, EVICTION_LABEL},
};
use crate::{
    api::names::{GROUP, SDK_ACCOUNT, label},
    manifest::{AGONES, Remark, group_and_kind, is_agones, path_to},
};

/// Rewrites the references that have a counterpart, and gives a note on each.
pub fn follow(object: &mut Value) -> Vec<Remark> {
    let mut notes = Vec::new();
    if let Some(target) = object.pointer_mut("/spec/scaleTargetRef")
        && matches!(group_and_kind(target), (AGONES, "Fleet" | "GameServerSet"))
    {
        rename(target);
        let kind = group_and_kind(target).1;
        notes.push(Remark::new("spec.scaleTargetRef", format!("now names the {kind} in {GROUP}")));
    }
    let items = |list: &str| object[list].as_array().into_iter().flatten().enumerate();
    for (index, rule) in items("rules") {
        if rule["apiGroups"].as_array().into_iter().flatten().filter_map(Value::as_str).any(is_agones) {
            let message =
                format!("is unchanged, and grants nothing in {GROUP}; the role flattop-allocator allows allocation");
            notes.push(Remark::new(format!("rules[{index}].apiGroups"), message));
        }
    }
    if object["roleRef"]["name"] == AGONES_ACCOUNT {
        let message = format!("is unchanged, and not needed: Flattop binds {SDK_ACCOUNT} to a server's account");
        notes.push(Remark::new("roleRef.name", message));
    }
    for (index, _) in items("subjects").filter(|(_, subject)| subject["name"] == AGONES_ACCOUNT) {
        let message = "is unchanged, and no server runs as it now; give the game a service account of its own";
        notes.push(Remark::new(format!("subjects[{index}].name"), message));
    }
    selectors(&object["spec"], "spec", &mut notes);
    notes
}

/// Finds the label that no pod has now, as a key or in an expression, wherever a kind keeps its selectors.
fn selectors(value: &Value, path: &str, notes: &mut Vec<Remark>) {
    let is_in_a_selector = || path.contains("selector") || path.contains("Selector");
    if (value["key"] == EVICTION_LABEL || !value[EVICTION_LABEL].is_null()) && is_in_a_selector() {
        let message = format!(
            "is unchanged, and no server has {EVICTION_LABEL} now; Flattop has its own budget, on {}",
            label::PROTECTED
        );
        notes.push(Remark::new(path, message));
    }
    for (key, field) in value.as_object().into_iter().flatten() {
        selectors(field, &path_to(path, key), notes);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        selectors(item, &format!("{path}[{index}]"), notes);
    }
}
