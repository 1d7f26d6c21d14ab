//! The `WebhookConfiguration` resource, and how any webhook is addressed.

use k8s_openapi::ByteString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_default;

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "carrier.ocgi.dev",
    version = "v1alpha1",
    kind = "WebhookConfiguration",
    shortname = "wc",
    namespaced,
    no_spec,
    doc = "Services that a sidecar asks whether its server is ready or may go. A server names one in its annotation \
           carrier.ocgi.dev/webhook-config-name."
)]
pub struct Webhooks {
    /// The hooks.
    #[schemars(length(min = 1, max = 64))]
    pub webhooks: Vec<Hook>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    /// The type of the condition that the hook's verdict becomes.
    #[schemars(length(min = 1, max = 128))]
    pub name: String,
    /// A ReadinessWebhook is polled from the game's start. A ConstraintWebhook is told of constraints. A
    /// DeletableWebhook is polled once they have all been told.
    pub r#type: HookType,
    /// Where to send requests.
    pub client_config: ClientConfig,
    /// How long to wait for a reply. 0 or absent means 15.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_seconds: u32,
    /// The time between requests. 0 or absent means 5.
    #[serde(default, skip_serializing_if = "is_default")]
    pub period_seconds: u32,
    /// Once stops at the first reply that allows. Always goes on, so the condition can turn False again.
    #[serde(default)]
    pub request_policy: RequestPolicy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum HookType {
    #[serde(rename = "ReadinessWebhook")]
    Readiness,
    #[serde(rename = "DeletableWebhook")]
    Deletable,
    #[serde(rename = "ConstraintWebhook")]
    Constraint,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RequestPolicy {
    Once,
    #[default]
    Always,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.url) != has(self.service)", "message": "needs exactly one of url and service"},
]))]
pub struct ClientConfig {
    /// An http or https URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 2048), regex(pattern = r"^https?://\S+$"))]
    pub url: Option<String>,
    /// A Service in the cluster, reached over https if there is a caBundle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceTarget>,
    /// The certificates to trust, as base64 PEM. Defaults to the public authorities.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "byte"))]
    pub ca_bundle: Option<ByteString>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceTarget {
    /// The Service's name.
    #[schemars(length(max = 128), regex(pattern = DNS_LABEL))]
    pub name: String,
    /// Its namespace. Defaults to `default`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128), regex(pattern = DNS_LABEL))]
    pub namespace: Option<String>,
    /// The path of the URL.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
    /// The port. 0 or absent means 8000.
    #[serde(default, skip_serializing_if = "is_default")]
    pub port: u16,
}

const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";

impl ClientConfig {
    pub fn url(&self) -> String {
        let Some(ServiceTarget { name, namespace, path, port }) = &self.service else {
            return self.url.clone().unwrap_or_default();
        };
        let scheme = if self.ca_bundle.is_some() { "https" } else { "http" };
        let namespace = namespace.as_deref().unwrap_or("default");
        let port = if *port == 0 { 8000 } else { *port };
        format!("{scheme}://{name}.{namespace}.svc:{port}/{}", path.trim_start_matches('/'))
    }
}
