//! Judges manifests as the API server would, without one, and then as the controller would.
//!
//! The schemas and rules are those of the generated definitions, and for a pod template those of Kubernetes' own types.

mod metadata;
mod pod;
mod rules;
mod schema;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;

use k8s_openapi::{api::core::v1::PodTemplateSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde_json::{Value, json};

pub use self::schema::UNKNOWN;
use self::{rules::Rules, schema::Schema};
use crate::{
    api::{
        autoscale::Schedule,
        crd,
        names::{GROUP, VERSION},
    },
    controller::autoscale::schedule,
    manifest::{self, Remark, group_and_kind, is_agones},
};

/// The largest request that the API server reads.
const MAX_OBJECT: usize = 3 << 20;

/// Each kind that Agones has, and its `apiVersion`.
pub const AGONES_KINDS: [(&str, &str); 6] = [
    ("Fleet", "agones.dev/v1"),
    ("GameServer", "agones.dev/v1"),
    ("GameServerSet", "agones.dev/v1"),
    ("FleetAutoscaler", "autoscaling.agones.dev/v1"),
    ("GameServerAllocation", "allocation.agones.dev/v1"),
    ("GameServerAllocationPolicy", "multicluster.agones.dev/v1"),
];

pub struct Validator {
    kinds: Vec<Kind>,
    metadata: Schema,
    pod_template: Schema,
}

struct Kind {
    name: String,
    schema: Schema,
    /// Compiling them takes longer than judging a small file.
    rules: OnceCell<Rules>,
}

/// Whether [`Validator::check`] looks inside this object.
pub fn is_ours(object: &Value) -> bool {
    group_and_kind(object).0 == GROUP
}

impl Validator {
    pub fn new() -> Self {
        let kind = |(_, mut definition): (String, Value)| {
            let mut root = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
            // Every resource has these, and no definition lists them.
            for field in ["apiVersion", "kind", "metadata"] {
                root["properties"][field] = json!({});
            }
            let name = definition["spec"]["names"]["kind"].as_str().unwrap_or_default().into();
            Kind { name, schema: Schema::new(root), rules: OnceCell::new() }
        };
        Self {
            kinds: crd::definitions().into_iter().map(kind).collect(),
            metadata: Schema::of::<ObjectMeta>(),
            pod_template: Schema::of::<PodTemplateSpec>(),
        }
    }

    /// All that is wrong with an object. One of another API has nothing wrong with it, if it says what it is.
    pub fn check(&self, object: &Value) -> Vec<Remark> {
        let kind = match self.kind_of(object) {
            Ok(Some(kind)) => kind,
            Ok(None) => return Vec::new(),
            Err(remark) => return vec![remark],
        };
        if object.to_string().len() > MAX_OBJECT {
            return vec![Remark::new(
                "",
                format!("it is larger than the {} MiB that the API server takes", MAX_OBJECT >> 20),
            )];
        }
        let mut verdict = kind.schema.check(object, "");
        if !object["metadata"].is_null() {
            verdict.extend(self.metadata.check(&object["metadata"], "metadata"));
        }
        // As in the API server, rules wait until the types and bounds that they rely on hold.
        let is_sound = verdict.is_sound();
        let mut remarks = verdict.remarks;
        remarks.extend(metadata::check(&object["metadata"]));
        if is_sound {
            let mut object = object.clone();
            manifest::drop_nulls(&mut object);
            remarks.extend(kind.rules.get_or_init(|| Rules::new(kind.schema.root())).check(&object));
            remarks.extend(unreadable_schedules(&object));
        }
        let mut places =
            ["spec.template.spec.template", "spec.template"].into_iter().skip((kind.name == "GameServer").into());
        if let Some(path) = places.next()
            && let Some(template) = object.pointer(&format!("/{}", path.replace('.', "/")))
            && !template.is_null()
        {
            remarks.extend(self.pod_template.check(template, path).remarks);
            remarks.extend(pod::check(&template["spec"], &format!("{path}.spec")));
        }
        // Both schemas of a pod template type some of its fields.
        remarks.sort();
        remarks.dedup();
        remarks
    }

    fn kind_of(&self, object: &Value) -> Result<Option<&Kind>, Remark> {
        if !object.is_object() {
            return Err(Remark::new("", "this is not an object with an apiVersion and a kind"));
        }
        if let Some(field) = ["apiVersion", "kind"].into_iter().find(|it| object[it].as_str().is_none_or(str::is_empty))
        {
            return Err(Remark::new(field, "is required"));
        }
        let (group, name) = group_and_kind(object);
        if is_agones(group) {
            return Err(Remark::new("apiVersion", "this is for Agones: run `flattop convert` on it"));
        }
        let kind = self.kinds.iter().find(|kind| kind.name == name);
        let is_like_agones = group.split('.').any(|part| schema::nearest(part, ["agones"]).is_some());
        if let Some((_, version)) = AGONES_KINDS.iter().find(|(known, _)| *known == name)
            && (is_like_agones || kind.is_none() && !group.contains('.'))
        {
            return Err(Remark::new("apiVersion", format!("unknown API; did you mean {version}?")));
        }
        // Other APIs have kinds of the same names, but no group like ours, and always a group.
        let is_meant_for_us = schema::nearest(group, [GROUP]).is_some() || kind.is_some() && !group.contains('.');
        match kind {
            _ if !is_meant_for_us => Ok(None),
            Some(_) if object["apiVersion"] == format!("{GROUP}/{VERSION}") => Ok(kind),
            Some(_) => Err(Remark::new("apiVersion", format!("must be {GROUP}/{VERSION}"))),
            // Such as the autoscaler in autoscaling.ocgi.dev.
            None if group != GROUP => Ok(None),
            None => {
                let names: Vec<_> = self.kinds.iter().map(|kind| kind.name.as_str()).collect();
                Err(Remark::new("kind", format!("must be one of {}", names.join(", "))))
            }
        }
    }
}

/// The API server cannot read a cron field or a time zone, and the rule would fail in the cluster.
fn unreadable_schedules(object: &Value) -> impl Iterator<Item = Remark> {
    let rules = object["spec"]["autoscale"]["rules"].as_array().into_iter().flatten();
    rules.enumerate().filter_map(|(index, rule)| {
        let schedule: Schedule = manifest::typed(&rule["schedule"]).ok()?;
        let cause = schedule::window(&schedule, jiff::Timestamp::UNIX_EPOCH).err()?;
        Some(Remark::new(format!("spec.autoscale.rules[{index}].schedule"), cause))
    })
}
