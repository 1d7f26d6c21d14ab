//! The parts of a node that Flattop reads or writes.

use k8s_openapi::api::core::v1 as core;
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};

use super::{Object, is_default, names::annotation};

#[derive(Resource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[resource(inherit = core::Node)]
#[serde(default)]
pub struct Node {
    pub metadata: ObjectMeta,
    pub spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub unschedulable: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<core::Taint>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    addresses: Vec<core::NodeAddress>,
    conditions: Vec<NodeCondition>,
    node_info: NodeInfo,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct NodeCondition {
    r#type: String,
    status: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeInfo {
    container_runtime_version: String,
}

impl Node {
    /// The address that players dial.
    pub fn address(&self) -> Option<&str> {
        let of_type = |wanted| self.addresses().iter().find(|address| address.type_ == wanted);
        let reported = || ["ExternalIP", "ExternalDNS", "InternalIP", "InternalDNS"].into_iter().find_map(of_type);
        let chosen = self.annotation(annotation::NODE_ADDRESS).map(str::trim).filter(|address| !address.is_empty());
        chosen.or_else(|| reported().map(|found| found.address.as_str()))
    }

    pub fn addresses(&self) -> &[core::NodeAddress] {
        &self.status.addresses
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.spec.taints.iter().any(|taint| taint.key == key)
    }

    /// The status of a condition: True, False or Unknown.
    pub fn condition(&self, r#type: &str) -> Option<&str> {
        self.status.conditions.iter().find(|condition| condition.r#type == r#type).map(|it| it.status.as_str())
    }

    /// The container runtime's name and version.
    pub fn runtime(&self) -> Option<(&str, &str)> {
        self.status.node_info.container_runtime_version.split_once("://")
    }

    /// Whether the servers on it would see no difference.
    pub fn looks_like(&self, other: &Self) -> bool {
        self.address() == other.address() && self.addresses() == other.addresses() && self.judge() == other.judge()
    }

    /// Whether nothing that Flattop reads has changed.
    pub fn is_heartbeat_of(&self, other: &Self) -> bool {
        *self == other.edited(|other| other.metadata.resource_version.clone_from(&self.metadata.resource_version))
    }
}
