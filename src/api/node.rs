//! The parts of a node that Flattop reads.

use k8s_openapi::api::core::v1 as core;
use kube::{Resource, api::ObjectMeta};
use serde::Deserialize;

use super::{Object, names::annotation};

#[derive(Resource, Clone, Debug, Default, Deserialize)]
#[resource(inherit = core::Node)]
#[serde(default)]
pub struct Node {
    pub metadata: ObjectMeta,
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    taints: Vec<core::Taint>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    addresses: Vec<core::NodeAddress>,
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

    pub fn is_draining(&self) -> bool {
        self.spec.taints.iter().any(|taint| taint.key == "ToBeDeletedByClusterAutoscaler")
    }

    /// Whether the servers on it would see no difference. Most updates are heartbeats.
    pub fn looks_like(&self, other: &Self) -> bool {
        self.address() == other.address()
            && self.addresses() == other.addresses()
            && self.is_draining() == other.is_draining()
    }
}
