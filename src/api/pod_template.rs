//! A pod template, kept as the JSON that the user wrote.
//!
//! A typed copy would drop fields newer than this build and fail to load on a typo. Kept opaque, the
//! API server judges it when the pod is created.

use std::{
    borrow::Cow,
    collections::HashMap,
    sync::{Arc, LazyLock, OnceLock},
};

use parking_lot::Mutex;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, value::RawValue};

use super::{
    digest::{canonicalize, digest},
    object::Labels,
};

/// Equal templates share one allocation, so a Squad holds and digests its template once.
#[derive(Clone, Debug)]
pub struct PodTemplate(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    json: Box<RawValue>,
    outline: OnceLock<Outline>,
}

/// What decisions need to know about a template.
#[derive(Debug)]
pub struct Outline {
    pub digest: String,
    /// Covers all but what can change in place: images, resources and the values of labels and annotations.
    pub shape: String,
    pub host_network: bool,
    pub containers: Vec<String>,
    /// `(container port, host port)` for each port that the template binds by itself.
    pub host_ports: Vec<(u16, u16)>,
    pub annotations: Labels,
}

impl PodTemplate {
    fn shared(json: Box<RawValue>) -> Self {
        static KNOWN: LazyLock<Mutex<HashMap<String, PodTemplate>>> = LazyLock::new(Mutex::default);
        let mut known = KNOWN.lock();
        if let Some(template) = known.get(json.get()) {
            return template.clone();
        }
        // Sweeping only when the table would grow keeps the cost per template constant.
        if known.len() == known.capacity() {
            known.retain(|_, template| Arc::strong_count(&template.0) > 1);
            let in_use = known.len();
            known.reserve(in_use);
        }
        let template = Self(Arc::new(Shared { json, outline: OnceLock::new() }));
        known.insert(template.0.json.get().into(), template.clone());
        template
    }

    fn value(&self) -> Value {
        serde_json::from_str(self.0.json.get()).unwrap_or_default()
    }

    /// The template in a form that can be edited. An error names the field of the wrong type.
    pub fn draft(&self) -> Result<Draft, String> {
        serde_path_to_error::deserialize(self.value()).map_err(|error| format!("spec.template.{error}"))
    }

    pub fn outline(&self) -> &Outline {
        self.0.outline.get_or_init(|| {
            let mut value = self.value();
            canonicalize(&mut value);
            let whole = digest(&value);
            blank_updatable_parts(&mut value);
            let Draft { metadata, spec } = self.draft().unwrap_or_default();
            let ports = spec.lasting_containers().flat_map(|container| &container.ports);
            Outline {
                digest: whole,
                shape: digest(&value),
                host_network: spec.host_network,
                host_ports: ports.filter_map(|p| Some((p.container_port, p.bound(spec.host_network)?))).collect(),
                containers: spec.containers.into_iter().map(|container| container.name).collect(),
                annotations: metadata.annotations,
            }
        })
    }

    /// The same template with `restartPolicy` set, unless it has one.
    #[must_use]
    pub fn with_default_restart_policy(&self, policy: &str) -> Self {
        let mut value = self.value();
        if let Some(spec) = value.get_mut("spec").and_then(Value::as_object_mut) {
            spec.entry("restartPolicy").or_insert_with(|| policy.into());
        }
        serde_json::value::to_raw_value(&value).map_or_else(|_| self.clone(), Self::shared)
    }
}

fn blank_updatable_parts(template: &mut Value) {
    for path in ["/metadata/labels", "/metadata/annotations"] {
        if let Some(Value::Object(entries)) = template.pointer_mut(path) {
            entries.values_mut().for_each(|value| *value = Value::Null);
        }
    }
    if let Some(Value::Array(containers)) = template.pointer_mut("/spec/containers") {
        for container in containers.iter_mut().filter_map(Value::as_object_mut) {
            // The kubelet may put off a resize, and would then restart the container in the middle of a later match.
            let restarts_to_resize =
                container.get("resizePolicy").is_some_and(|policy| policy.to_string().contains("RestartContainer"));
            container.retain(|key, _| key != "image" && (key != "resources" || restarts_to_resize));
        }
    }
}

impl PartialEq for PodTemplate {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Serialize for PodTemplate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.json.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for PodTemplate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::deserialize(deserializer).map(Self::shared)
    }
}

impl JsonSchema for PodTemplate {
    fn schema_name() -> Cow<'static, str> {
        "PodTemplate".into()
    }

    /// Only what the rules read is typed: the full schema is larger than client-side apply can record.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let mut metadata = super::crd::template_metadata();
        metadata.insert("x-kubernetes-preserve-unknown-fields".into(), true.into());
        json_schema!({
            "type": "object",
            "required": ["spec"],
            "properties": {
                "metadata": metadata,
                "spec": {
                    "description": "The pod. Every field of `kubectl explain pod.spec` is allowed.",
                    "type": "object",
                    "x-kubernetes-preserve-unknown-fields": true,
                    "required": ["containers"],
                    "properties": {"containers": {
                        "description": "The containers, one of which runs the game.",
                        "type": "array",
                        "minItems": 1,
                        "maxItems": 32,
                        "items": {
                            "type": "object",
                            "x-kubernetes-preserve-unknown-fields": true,
                            "required": ["name", "image"],
                            "properties": {
                                "name": {"description": "The container's name.", "type": "string", "maxLength": 63},
                                "image": {"description": "Its image.", "type": "string", "minLength": 1, "maxLength": 1024},
                            },
                        },
                    }},
                },
            },
        })
    }
}

/// The fields of a template that Flattop reads or extends. The others pass through in `rest`.
#[derive(Debug, Default, Deserialize)]
pub struct Draft {
    #[serde(default)]
    pub metadata: DraftMetadata,
    pub spec: DraftSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct DraftMetadata {
    pub labels: Labels,
    pub annotations: Labels,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DraftSpec {
    pub containers: Vec<Container>,
    #[serde(deserialize_with = "null_as_default")]
    pub init_containers: Vec<Container>,
    #[serde(deserialize_with = "null_as_default")]
    pub volumes: Vec<Value>,
    #[serde(deserialize_with = "null_as_default")]
    pub tolerations: Vec<Value>,
    #[serde(deserialize_with = "null_as_default")]
    pub affinity: Affinity,
    #[serde(deserialize_with = "null_as_default")]
    pub host_network: bool,
    pub restart_policy: Option<String>,
    #[serde(alias = "serviceAccount")]
    pub service_account_name: Option<String>,
    pub automount_service_account_token: Option<bool>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

impl DraftSpec {
    /// The containers that run as long as the pod does, and so can hold its ports.
    pub fn lasting_containers(&self) -> impl Iterator<Item = &Container> {
        let is_sidecar = |container: &&Container| container.rest.get("restartPolicy").is_some_and(|it| it == "Always");
        self.containers.iter().chain(self.init_containers.iter().filter(is_sidecar))
    }

    pub fn all_containers_mut(&mut self) -> impl Iterator<Item = &mut Container> {
        self.containers.iter_mut().chain(&mut self.init_containers)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    pub pod_affinity: Option<AffinityTerms>,
    pub pod_anti_affinity: Option<AffinityTerms>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AffinityTerms {
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution", deserialize_with = "null_as_default")]
    pub preferred: Vec<Value>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Container {
    pub name: String,
    pub image: String,
    #[serde(deserialize_with = "null_as_default")]
    pub env: Vec<Value>,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<ContainerPort>,
    pub resources: Option<Value>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub container_port: u16,
    pub host_port: Option<u16>,
    pub protocol: Option<String>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

impl ContainerPort {
    /// The port that this takes on the node.
    pub fn bound(&self, host_network: bool) -> Option<u16> {
        self.host_port.filter(|port| *port != 0).or(host_network.then_some(self.container_port))
    }
}

fn null_as_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
