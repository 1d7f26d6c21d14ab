//! The `Squad` resource.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString};
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::{
    Conditions, Object,
    autoscale::{Autoscale, AutoscaleStatus},
    crd, is_default,
    names::label,
    object::Labels,
    server::Scheduling,
    set::{Counts, Template, selector_labels},
    sizing::{ContainerSizing, Sizing},
};

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "carrier.ocgi.dev",
    version = "v1alpha1",
    kind = "Squad",
    shortname = "sqd",
    namespaced,
    status = "SquadStatus",
    derive = "PartialEq",
    doc = "A fleet of game servers that scales and rolls out without ending a match.",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Scheduling", type_ = "string", json_path = ".spec.scheduling"),
    printcolumn(name = "Desired", type_ = "integer", json_path = ".status.desiredReplicas"),
    printcolumn(name = "Current", type_ = "integer", json_path = ".status.replicas"),
    printcolumn(name = "Up-to-date", type_ = "integer", json_path = ".status.updatedReplicas"),
    printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas"),
    printcolumn(name = "Allocated", type_ = "integer", json_path = ".status.allocatedReplicas"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "How many servers to run, what they run, and how a change reaches them.")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.autoscale) || !has(self.autoscale.counter) || \
              has(self.template.spec.counters) && self.autoscale.counter.key in self.template.spec.counters",
     "fieldPath": ".autoscale.counter.key", "message": "must name one of spec.template.spec.counters"},
    {"rule": "!has(self.autoscale) || !has(self.autoscale.list) || \
              has(self.template.spec.lists) && self.autoscale.list.key in self.template.spec.lists",
     "fieldPath": ".autoscale.list.key", "message": "must name one of spec.template.spec.lists"},
    {"rule": "!has(self.sizing) || !has(self.sizing.bounds) || \
              self.template.spec.template.spec.containers.filter(c, c.name in self.sizing.bounds).size() == \
              size(self.sizing.bounds)",
     "fieldPath": ".sizing.bounds", "message": "each key must name a container of the template"},
]))]
pub struct SquadSpec {
    /// How many servers to keep, those with a session included. With `autoscale`, only the size of a new Squad until a
    /// rule decides.
    #[serde(default)]
    pub replicas: u32,
    /// Sizes the Squad by demand, in place of `replicas`, which it never writes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub autoscale: Option<Autoscale>,
    /// How the servers' use of CPU and memory is measured, and whether new ones take the recommended requests.
    /// A change here starts no rollout.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sizing: Sizing,
    /// The servers to make. Any change starts a rollout.
    pub template: Template,
    /// How a changed template replaces the servers. No strategy ends a live one.
    #[serde(default)]
    pub strategy: Strategy,
    /// Replaces the template's. Under MostAllocated, scaling down empties the least used nodes first; otherwise the
    /// oldest servers go.
    #[serde(default)]
    pub scheduling: Scheduling,
    /// Only matchLabels is read. Servers get these labels, and they are the selector of the scale subresource.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = crd::checked_labels)]
    pub selector: Option<LabelSelector>,
    /// Do not count servers that are out of service, so that their replacements start while they drain.
    #[serde(default)]
    pub exclude_constraints: bool,
    /// Holds rollouts and rollbacks. Scaling goes on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// How many old revisions to keep for rollback.
    #[serde(default = "default_history_limit")]
    pub revision_history_limit: u32,
    /// A rollout that makes no progress for this long sets Progressing to False. It still goes on if it can.
    #[serde(default = "default_progress_deadline")]
    #[schemars(range(min = 1))]
    pub progress_deadline_seconds: u32,
    /// Copies an earlier revision's template into this Squad. Flattop clears the field when it has done so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollback_to: Option<Rollback>,
}

impl Squad {
    pub fn selector_labels(&self) -> Labels {
        selector_labels(self.spec.selector.as_ref(), label::SQUAD, self.name())
    }
}

fn default_history_limit() -> u32 {
    10
}

fn default_progress_deadline() -> u32 {
    600
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rollback {
    /// The revision. 0 means the one before the latest.
    #[serde(default)]
    pub revision: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Strategy {
    /// RollingUpdate replaces servers a few at a time. Recreate removes the idle ones first. CanaryUpdate replaces, and
    /// InplaceUpdate restarts, as many as its threshold says.
    #[serde(default)]
    pub r#type: StrategyType,
    /// The pace of RollingUpdate. Its maxUnavailable also paces InplaceUpdate, and defines the Available condition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rolling_update: Option<RollingUpdate>,
    /// Settings for CanaryUpdate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary_update: Option<CanaryUpdate>,
    /// Settings for InplaceUpdate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inplace_update: Option<InplaceUpdate>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum StrategyType {
    Recreate,
    #[default]
    RollingUpdate,
    CanaryUpdate,
    InplaceUpdate,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RollingUpdate {
    /// How many servers there may be above replicas: a number, or a percentage rounded up. Defaults to 25%.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_surge: Option<Amount>,
    /// How many of the servers without a session may be missing: a number, or a percentage of them rounded down.
    /// Defaults to 25%.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_unavailable: Option<Amount>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CanaryUpdate {
    /// Whether new servers are Ready before old ones go, or start after. Defaults to createFirst.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#type: Option<CanaryOrder>,
    /// How many servers run the new revision: a number, or a percentage rounded up. 0 holds the rollout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threshold: Option<Amount>,
    /// Accepted and ignored: a misspelling of `type` in published manifests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tpye: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum CanaryOrder {
    #[default]
    CreateFirst,
    DeleteFirst,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct InplaceUpdate {
    /// How many servers run the new revision: a number, or a percentage rounded up. 0 holds the rollout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threshold: Option<Amount>,
}

impl Strategy {
    const QUARTER: Share = Share::Percent(25);

    pub fn surge(&self, replicas: u32) -> u32 {
        let given = self.rolling_update.as_ref().and_then(|pace| pace.max_surge.as_ref());
        given.map_or(Self::QUARTER, Amount::share).of_rounding_up(replicas)
    }

    /// How many of `idle` servers may be missing. Never 0 when the surge is 0 too, or nothing could move.
    pub fn unavailable(&self, idle: u32, replicas: u32) -> u32 {
        let given = self.rolling_update.as_ref().and_then(|pace| pace.max_unavailable.as_ref());
        let allowed = given.map_or(Self::QUARTER, Amount::share).of_rounding_down(idle);
        allowed.max(u32::from(self.surge(replicas) == 0)).min(idle)
    }

    /// How many servers an unpromoted revision may have.
    pub fn threshold(&self, replicas: u32) -> u32 {
        let given = match self.r#type {
            StrategyType::CanaryUpdate => self.canary_update.as_ref().and_then(|canary| canary.threshold.as_ref()),
            StrategyType::InplaceUpdate => self.inplace_update.as_ref().and_then(|update| update.threshold.as_ref()),
            StrategyType::Recreate | StrategyType::RollingUpdate => return replicas,
        };
        given.map_or(0, |threshold| threshold.share().of_rounding_up(replicas).min(replicas))
    }

    pub fn canary_order(&self) -> CanaryOrder {
        self.canary_update.as_ref().and_then(|canary| canary.r#type).unwrap_or_default()
    }
}

/// A number or a percentage, as the user spelled it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Amount(pub IntOrString);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    Count(u32),
    Percent(u32),
}

impl Amount {
    pub fn share(&self) -> Share {
        match &self.0 {
            IntOrString::Int(count) => Share::Count(u32::try_from(*count).unwrap_or_default()),
            IntOrString::String(text) => match text.strip_suffix('%') {
                Some(percent) => Share::Percent(percent.parse().unwrap_or_default()),
                None => Share::Count(text.parse().unwrap_or_default()),
            },
        }
    }
}

impl Share {
    pub fn of_rounding_up(self, whole: u32) -> u32 {
        self.of(whole, 99)
    }

    fn of_rounding_down(self, whole: u32) -> u32 {
        self.of(whole, 0)
    }

    fn of(self, whole: u32, hundredths: u64) -> u32 {
        let exact = match self {
            Self::Count(count) => u64::from(count),
            Self::Percent(percent) => (u64::from(whole) * u64::from(percent) + hundredths) / 100,
        };
        // Small enough that adding it to any replica count cannot overflow.
        u32::try_from(exact).unwrap_or(u32::MAX).min(u32::MAX / 2)
    }
}

impl JsonSchema for Amount {
    fn schema_name() -> Cow<'static, str> {
        "Amount".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "minimum": 0,
            "maximum": i32::MAX,
            "maxLength": 10,
            "pattern": "^[0-9]{1,9}%?$",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "The Squad's servers, counted, and the state of its rollout.")]
pub struct SquadStatus {
    #[serde(flatten)]
    pub counts: Counts,
    /// The size that the Squad is heading for: `spec.replicas`, or what `autoscale` decided.
    #[serde(default)]
    pub desired_replicas: u32,
    /// Servers that run the present template.
    #[serde(default)]
    pub updated_replicas: u32,
    /// Those of them that are Ready or have a session.
    #[serde(default)]
    pub updated_ready_replicas: u32,
    /// One of its servers has had a session, so one without a session is taken to have no players.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_had_sessions: bool,
    /// The revision of the present template. Absent while its rollout is held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<u64>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Selects the Squad's pods.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub selector: String,
    /// Which autoscaling rule decided, and why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub autoscale: Option<AutoscaleStatus>,
    /// For each container, what it uses in matches and what it should request. `flattop recommend` shows it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sizing: Vec<ContainerSizing>,
    /// Available: enough servers are Ready. RolledOut: the present template is serving. Drained: no server of an older
    /// one is left. Progressing: the rollout moves, or why not. ReplicaFailure: why servers do not start.
    /// Sizing: usage is sampled, or why not.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}
