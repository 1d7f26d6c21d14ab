//! Turns Agones' manifests into ours.
//!
//! A field keeps its path, so what `validate` finds in the result can be placed in the source. A field that this
//! module does not know is copied, and then refused there: nothing is dropped without a note.

mod autoscaler;
mod references;
mod server;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde_json::Value;

use crate::{
    api::names::{GROUP, VERSION, annotation},
    manifest::{self, AGONES, Document, Finding, Remark, group_and_kind, is_agones, path_to, set},
    validate::{AGONES_KINDS, UNKNOWN, Validator},
};

const DEV_ADDRESS: &str = "agones.dev/dev-address";

#[derive(Default)]
pub struct Conversion {
    pub objects: Vec<Value>,
    /// What was left out, or works otherwise now.
    pub notes: Vec<Finding>,
    /// With any of these, the objects are not fit to apply.
    pub errors: Vec<Finding>,
}

pub fn convert(documents: &[Document]) -> Conversion {
    let mut converter = Converter {
        validator: Validator::new(),
        result: Conversion::default(),
        autoscalers: BTreeMap::new(),
        fleets: HashSet::new(),
        pools: HashSet::new(),
    };
    let is_autoscaler = |it: &Value| it["kind"] == "FleetAutoscaler" && misnamed(it).is_none() && !is_ending(it);
    let (autoscalers, others): (Vec<_>, Vec<_>) = documents.iter().partition(|it| is_autoscaler(&it.object));
    for document in autoscalers {
        let fleet = key(&document.object, &document.object["spec"]["fleetName"]);
        if converter.autoscalers.insert(fleet, document).is_some() {
            converter.fail(
                document,
                "spec.fleetName",
                "another FleetAutoscaler is for the same Fleet, and a Squad has one",
            );
        }
    }
    for document in others {
        converter.add(document);
    }
    for (fleet, document) in std::mem::take(&mut converter.autoscalers) {
        if !converter.fleets.contains(&fleet) {
            let message =
                "names no Fleet of its namespace in the input; it becomes part of the Squad, so give both files";
            converter.fail(document, "spec.fleetName", message);
        }
    }
    converter.result
}

/// A namespace and a name.
type Key<'a> = (&'a str, &'a str);

fn key<'a>(object: &'a Value, name: &'a Value) -> Key<'a> {
    (object["metadata"]["namespace"].as_str().unwrap_or("default"), name.as_str().unwrap_or_default())
}

struct Converter<'a> {
    validator: Validator,
    result: Conversion,
    /// By their Fleets.
    autoscalers: BTreeMap<Key<'a>, &'a Document>,
    fleets: HashSet<Key<'a>>,
    /// The port pools that a note has been made of.
    pools: HashSet<String>,
}

impl<'a> Converter<'a> {
    fn fail(&mut self, document: &Document, field: &str, message: &str) {
        self.result.errors.extend(document.findings([Remark::new(field, message)]));
    }

    fn add(&mut self, document: &'a Document) {
        let (mut object, mut notes) = (document.object.clone(), Vec::new());
        let (group, kind) = group_and_kind(&document.object);
        if kind.is_empty() || !is_agones(group) {
            self.result.errors.extend(document.findings(self.validator.check(&object)));
            notes = references::follow(&mut object);
            self.result.objects.push(object);
        } else if let Some(remark) = misnamed(&object) {
            self.result.errors.extend(document.findings([remark]));
        } else if let Some(remark) = why_left_out(&object) {
            notes.push(remark);
            if let Some(autoscaler) = self.autoscaler_of(document) {
                let remark = Remark::new("spec.fleetName", "the object is left out, as its Fleet is");
                self.result.notes.extend(autoscaler.findings([remark]));
            }
        } else {
            self.translate(document, &mut object, &mut notes);
            self.result.objects.push(object);
        }
        self.result.notes.extend(document.findings(notes));
    }

    /// If the document is a Fleet. Its autoscaler then counts as dealt with.
    fn autoscaler_of(&mut self, document: &'a Document) -> Option<&'a Document> {
        let fleet = (document.object["kind"] == "Fleet")
            .then(|| key(&document.object, &document.object["metadata"]["name"]))?;
        self.fleets.insert(fleet);
        self.autoscalers.get(&fleet).copied()
    }

    /// Unknown fields that have no value, which the translation drops with the other nulls.
    fn empty_typos(&self, object: &Value) -> Vec<Remark> {
        let mut filled = object.clone();
        manifest::drop_nulls(&mut filled);
        if filled == *object {
            return Vec::new();
        }
        let (with, without) = (self.validator.check(object), self.validator.check(&filled));
        let is_of_agones =
            |it: &Remark| it.field.rsplit('.').next().is_some_and(|last| server::NOT_OURS.contains(&last));
        let is_typo =
            |it: &Remark| it.message.starts_with(UNKNOWN) && without.binary_search(it).is_err() && !is_of_agones(it);
        with.into_iter().filter(is_typo).collect()
    }

    fn translate(&mut self, document: &'a Document, object: &mut Value, notes: &mut Vec<Remark>) {
        let kind = group_and_kind(&document.object).1;
        let was_stored = take(object, "status").is_some() || object["metadata"]["uid"].is_string();
        rename(object);
        let typos = self.empty_typos(object);
        if let Some(metadata) = object.get_mut("metadata") {
            forget_the_cluster(metadata);
        }
        if let Some(spec) = object.get_mut("spec").filter(|spec| spec.is_object()) {
            manifest::drop_nulls(spec);
            let mut context = server::Context { notes, pools: &mut self.pools, was_stored };
            if kind == "GameServer" { context.server(spec, "spec") } else { context.fleet(spec) }
        }
        let autoscaler = self.autoscaler_of(document);
        if let (Some(autoscaler), Some(Value::Object(spec))) = (autoscaler, object.get_mut("spec")) {
            match autoscaler::fold(&autoscaler.object, spec) {
                Ok(notes) => self.result.notes.extend(autoscaler.findings(notes)),
                Err(error) => self.result.errors.extend(autoscaler.findings([error])),
            }
        }
        let remarks: BTreeSet<_> = self.validator.check(object).into_iter().chain(typos).collect();
        let (of_policy, own): (Vec<_>, Vec<_>) =
            remarks.into_iter().partition(|remark| autoscaler.is_some() && remark.field.starts_with("spec.autoscale"));
        self.result.errors.extend(document.findings(own));
        let in_policy =
            |Remark { field, message }| Remark::new("spec.policy", format!("in the Squad, {field}: {message}"));
        self.result
            .errors
            .extend(autoscaler.into_iter().flat_map(|it| it.findings(of_policy.iter().cloned().map(in_policy))));
    }
}

/// Gives an object, or a reference to one, our API and kind.
fn rename(object: &mut Value) {
    set(object, &["apiVersion"], format!("{GROUP}/{VERSION}"));
    if object["kind"] == "Fleet" {
        set(object, &["kind"], "Squad");
    }
}

/// Why Agones would not know this object.
fn misnamed(object: &Value) -> Option<Remark> {
    let Some((_, version)) = AGONES_KINDS.iter().find(|(kind, _)| object["kind"] == *kind) else {
        return Some(Remark::new("kind", format!("must be one of {}", AGONES_KINDS.map(|(kind, _)| kind).join(", "))));
    };
    (object["apiVersion"] != *version).then(|| Remark::new("apiVersion", format!("must be {version}")))
}

fn is_ending(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

fn why_left_out(object: &Value) -> Option<Remark> {
    let metadata = &object["metadata"];
    let is_agones_owner = |owner: &Value| group_and_kind(owner).0 == AGONES;
    let (field, why) = match group_and_kind(object).1 {
        "GameServerAllocation" => ("kind".into(), "send the request to the allocator, or run `flattop allocate`"),
        "GameServerAllocationPolicy" => ("kind".into(), "Flattop does not allocate across clusters"),
        _ if metadata["ownerReferences"].as_array().is_some_and(|owners| owners.iter().any(is_agones_owner)) => {
            ("metadata.ownerReferences".into(), "its owner makes such objects")
        }
        _ if is_ending(object) => ("metadata.deletionTimestamp".into(), "it is being deleted"),
        _ if object["status"]["state"] == "Shutdown" => ("status.state".into(), "it has shut down"),
        _ if !metadata["annotations"][DEV_ADDRESS].is_null() => (
            path_to("metadata.annotations", DEV_ADDRESS),
            "Flattop does not register outside servers; on a desk, run `flattop sidecar --local`",
        ),
        _ => return None,
    };
    Some(Remark::new(field, format!("the object is left out: {why}")))
}

/// Removes what the API server, kubectl and Agones write on a stored object.
fn forget_the_cluster(metadata: &mut Value) {
    let Value::Object(fields) = metadata else { return };
    let stored = "uid resourceVersion generation creationTimestamp deletionTimestamp deletionGracePeriodSeconds managedFields selfLink";
    fields.retain(|key, _| stored.split(' ').all(|field| field != key));
    if let Some(Value::Array(finalizers)) = fields.get_mut("finalizers") {
        finalizers.retain(|name| name.as_str().and_then(|name| name.split('/').next()) != Some(AGONES));
    }
    if let Some(Value::Object(annotations)) = fields.get_mut("annotations") {
        let written = [
            annotation::LAST_APPLIED,
            annotation::SDK_VERSION,
            annotation::LAST_ALLOCATED,
            "agones.dev/ready-container-id",
        ];
        annotations.retain(|key, _| !written.contains(&key.as_str()));
    }
    fields.retain(|_, field| !is_empty(field));
}

fn take(object: &mut Value, field: &str) -> Option<Value> {
    object.as_object_mut()?.remove(field)
}

fn is_empty(value: &Value) -> bool {
    value.is_null()
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(serde_json::Map::is_empty)
}
