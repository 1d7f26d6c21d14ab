//! `spec.autoscale` of a Squad.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{squad::Amount, webhook::ClientConfig};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(
    "{policies} == 1 || {policies} == 0 && has(self.rules)",
    "needs one of buffer, counter, list and webhook, or rules",
)))]
pub struct Autoscale {
    /// Decides when no entry of `rules` does.
    #[serde(flatten)]
    pub policy: Policy,
    /// Tried in order, before the policy beside them. The first that is in its schedule and does not fail decides.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub rules: Vec<Rule>,
    /// The fewest servers.
    #[serde(default)]
    pub min_replicas: u32,
    /// The most servers, those with a session included.
    pub max_replicas: u32,
    /// How long a server must have been surplus before it goes.
    #[serde(default = "default_scale_down_delay")]
    pub scale_down_delay_seconds: u32,
}

fn default_scale_down_delay() -> u32 {
    60
}

/// What holds for a policy and its bounds, both at the top and in a rule.
fn rules(count: &str, message: &str) -> Value {
    let policies = "[has(self.buffer), has(self.counter), has(self.list), has(self.webhook)].filter(p, p).size()";
    json!([
        {"rule": count.replace("{policies}", policies), "message": message},
        {"rule": "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas",
         "fieldPath": ".minReplicas", "message": "must not be above maxReplicas"},
    ])
}

/// A percentage of a total that includes the buffer itself cannot reach 100.
const BUFFER_PATTERN: &str = "^([0-9]{1,9}|[0-9]{1,2}%)$";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Policy {
    /// How many servers to keep beyond the Allocated ones: a number, or a percentage of the total, below 100%.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("pattern" = BUFFER_PATTERN))]
    pub buffer: Option<Amount>,
    /// Keeps room in a counter, summed over the servers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counter: Option<Capacity>,
    /// Keeps room in a list, summed over the servers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub list: Option<Capacity>,
    /// Asks a service, which speaks the JSON of Agones' fleet autoscaler webhook.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webhook: Option<ScalingWebhook>,
}

impl Policy {
    pub fn kind(&self) -> Option<&'static str> {
        let given = [self.buffer.is_some(), self.counter.is_some(), self.list.is_some(), self.webhook.is_some()];
        ["buffer", "counter", "list", "webhook"].into_iter().zip(given).find_map(|(kind, given)| given.then_some(kind))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules("{policies} == 1", "needs one of buffer, counter, list and webhook")))]
pub struct Rule {
    /// Names the rule in the Squad's status.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// When the rule applies. Without one it always does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<Schedule>,
    #[serde(flatten)]
    pub policy: Policy,
    /// Raises the Squad's minReplicas while this rule decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_replicas: Option<u32>,
    /// Lowers the Squad's maxReplicas while this rule decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_replicas: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.maxCapacity) || self.minCapacity <= self.maxCapacity",
    "fieldPath": ".minCapacity", "message": "must not be above maxCapacity",
}]))]
pub struct Capacity {
    /// The counter or list in the template.
    #[schemars(length(max = 253))]
    pub key: String,
    /// How much room to keep: a number, or a percentage of the room plus what Allocated servers use, below 100%.
    #[schemars(extend("pattern" = BUFFER_PATTERN))]
    pub buffer: Amount,
    /// The least total capacity.
    #[serde(default)]
    pub min_capacity: u32,
    /// The most total capacity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_capacity: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScalingWebhook {
    #[serde(flatten)]
    pub target: ClientConfig,
    /// How often to ask when nothing happens. A change in the number of Allocated servers asks at once.
    #[serde(default = "default_webhook_period")]
    #[schemars(range(min = 1))]
    pub period_seconds: u32,
}

fn default_webhook_period() -> u32 {
    30
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.cron) == has(self.duration)", "fieldPath": ".duration", "message": "goes together with cron"},
    {"rule": "!has(self.start) || !has(self.end) || self.start < self.end",
     "fieldPath": ".start", "message": "must be before end"},
]))]
pub struct Schedule {
    /// The rule does not apply before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Time>,
    /// The rule does not apply from this time on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<Time>,
    /// When each period begins, as five cron fields: minute, hour, day, month and weekday.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), regex(pattern = r"^\s*(\S+\s+){4}\S+\s*$"))]
    pub cron: Option<String>,
    /// How long each period lasts, such as 2h45m. It is elapsed time, also when the clocks change.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 2), regex(pattern = "^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?$"))]
    pub duration: Option<String>,
    /// The time zone of `cron`, such as Europe/Paris. Defaults to UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AutoscaleStatus {
    /// The name of the rule that decided, or the kind of the policy beside the rules. Absent if none did.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub rule: String,
    /// How it came to its number.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}
