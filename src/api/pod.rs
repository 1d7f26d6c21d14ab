//! The parts of a pod that Flattop reads. The rest is skipped while decoding, and never held.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::Time};
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};

use super::{
    Object,
    names::annotation,
    server::Exit,
    sizing::{Resources, Size},
};

#[derive(Resource, Clone, Debug, Default, PartialEq, Deserialize)]
#[resource(inherit = core::Pod)]
#[serde(default)]
pub struct Pod {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub restart_policy: RestartPolicy,
    pub active_deadline_seconds: Option<i64>,
    pub containers: Vec<Container>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum RestartPolicy {
    #[default]
    Always,
    OnFailure,
    Never,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Container {
    pub name: String,
    pub image: String,
    /// In bytes.
    #[serde(rename = "resources", deserialize_with = "memory_request")]
    pub memory_request: u64,
}

fn memory_request<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    #[derive(Deserialize)]
    struct Requirements {
        requests: Option<Resources>,
    }
    let requests = Option::<Requirements>::deserialize(deserializer)?.and_then(|it| it.requests);
    Ok(requests.unwrap_or_default().or(Size::default()).memory)
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: Phase,
    pub reason: String,
    pub message: String,
    #[serde(rename = "podIP")]
    pub pod_ip: String,
    pub conditions: Vec<PodCondition>,
    pub init_container_statuses: Vec<ContainerStatus>,
    pub container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodCondition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: String,
    #[serde(rename = "containerID")]
    pub container_id: String,
    pub restart_count: u32,
    pub state: ContainerState,
    pub last_state: ContainerState,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct ContainerState {
    pub waiting: Option<Box<Waiting>>,
    pub running: Option<Running>,
    pub terminated: Option<Box<Exit>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Waiting {
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Running {
    pub started_at: Option<Time>,
}

/// A container as it ran before an in-place update.
#[derive(Debug, Serialize, Deserialize)]
pub struct Outgoing {
    pub id: String,
    pub image: String,
}

impl Waiting {
    pub fn is_routine(&self) -> bool {
        ["", "ContainerCreating", "PodInitializing"].contains(&self.reason.as_str())
    }
}

impl Pod {
    pub fn condition(&self, r#type: &str) -> Option<&PodCondition> {
        self.status.conditions.iter().find(|condition| condition.r#type == r#type)
    }

    pub fn container_status(&self, name: &str) -> Option<&ContainerStatus> {
        self.status.container_statuses.iter().find(|container| container.name == name)
    }

    /// One that the kubelet has failed to make, such as for want of its image.
    pub fn has_a_stuck_container(&self) -> bool {
        let all = self.status.init_container_statuses.iter().chain(&self.status.container_statuses);
        all.filter_map(|container| container.state.waiting.as_ref()).any(|waiting| !waiting.is_routine())
    }

    pub fn is_creating_containers(&self) -> bool {
        !self.spec.node_name.is_empty() && self.status.phase == Phase::Pending && !self.has_a_stuck_container()
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }

    /// By name, the containers that have been given another image and have not been replaced yet.
    pub fn outgoing(&self) -> BTreeMap<String, Outgoing> {
        let recorded = self.annotation(annotation::OUTGOING).and_then(|json| serde_json::from_str(json).ok());
        let mut outgoing: BTreeMap<String, Outgoing> = recorded.unwrap_or_default();
        outgoing.retain(|name, old| {
            self.container_status(name).is_some_and(|now| now.container_id == old.id)
                && self.spec.containers.iter().any(|wanted| wanted.name == *name && wanted.image != old.image)
        });
        outgoing
    }
}
