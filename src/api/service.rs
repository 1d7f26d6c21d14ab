//! The Service that a server can ask for, and the parts of a stored one that Flattop reads.

use k8s_openapi::api::core::v1 as core;
use kube::{Resource, api::ObjectMeta};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use super::{GameServer, Key, Object, crd, digest::digest, names, object::Labels};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.loadBalancerClass) || self.type == 'LoadBalancer'",
     "fieldPath": ".loadBalancerClass", "message": "needs the type LoadBalancer"},
]))]
pub struct ServiceRequest {
    /// NodePort opens a port on the server's node. LoadBalancer asks the cloud for an address, which is usually billed.
    pub r#type: ServiceType,
    /// The Service's annotations.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    #[schemars(schema_with = "annotations")]
    pub annotations: Labels,
    /// Names the controller that makes the load balancer, in place of the cloud's default one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 317))]
    pub load_balancer_class: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    NodePort,
    LoadBalancer,
}

fn annotations(_: &mut SchemaGenerator) -> Schema {
    Schema::try_from(crd::template_metadata().as_value()["properties"]["annotations"].clone()).unwrap_or_default()
}

/// Holds for a port `p` that a Service carries.
const CARRIED: &str =
    "(has(p.portPolicy) ? p.portPolicy == 'LoadBalancer' : !has(p.hostPort) && !has(p.hostPortRange))";

pub(super) fn has_ports_rule() -> String {
    format!(
        "!has(self.service) || has(self.ports) && \
         self.ports.exists(p, {CARRIED} && (has(p.containerPort) || has(p.containerPortRange)))"
    )
}

pub(super) fn no_range_of_node_ports_rule() -> String {
    format!(
        "!has(self.service) || self.service.type != 'NodePort' || !has(self.ports) || \
         !self.ports.exists(p, {CARRIED} && has(p.containerPortRange))"
    )
}

#[derive(Resource, Clone, Debug, Default, PartialEq, Deserialize)]
#[resource(inherit = core::Service)]
#[serde(default)]
pub struct Service {
    pub metadata: ObjectMeta,
    spec: ServiceSpec,
    status: core::ServiceStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct ServiceSpec {
    ports: Vec<ServicePort>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ServicePort {
    port: u16,
    node_port: Option<u16>,
}

impl Service {
    /// The API server gives both protocols of one port the same number.
    pub fn node_port(&self, port: u16) -> Option<u16> {
        self.spec.ports.iter().find(|it| it.port == port)?.node_port
    }

    pub fn load_balancer(&self) -> Option<&core::LoadBalancerIngress> {
        self.status.load_balancer.as_ref()?.ingress.as_ref()?.first()
    }
}

impl GameServer {
    /// Where its Service is, if it asks for one. A Service's name begins with a letter and has no dot.
    pub fn service_key(&self) -> Option<Key> {
        self.spec.service.as_ref()?;
        let name = self.name();
        Some(if name.starts_with(char::is_alphabetic) && !name.contains('.') {
            self.key()
        } else {
            Key::new(self.ns(), &names::with_suffix(&format!("gs-{}", name.replace('.', "-")), &digest(&name.into())))
        })
    }
}
