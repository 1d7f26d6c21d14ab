//! The parts of a disruption budget that Flattop reads, and the one that it keeps in each namespace.

use k8s_openapi::{api::policy::v1::PodDisruptionBudget, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::{
    Resource,
    api::ObjectMeta,
    core::{Selector, SelectorExt},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Object, Pod, names::label};

#[derive(Resource, Clone, Debug, Default, Deserialize)]
#[resource(inherit = PodDisruptionBudget)]
#[serde(default)]
pub struct Budget {
    pub metadata: ObjectMeta,
    spec: BudgetSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct BudgetSpec {
    selector: Option<LabelSelector>,
}

impl Budget {
    pub const NAME: &str = "flattop-game-servers";

    /// An integer above any number of pods refuses every eviction, of an unready pod too, and needs no scale subresource.
    pub fn ours() -> Value {
        let selector = json!({"matchLabels": {label::PROTECTED: "true"}});
        json!({"spec": {"minAvailable": i32::MAX, "unhealthyPodEvictionPolicy": "IfHealthyBudget", "selector": selector}})
    }

    /// The API server answers 500 to the eviction of a pod under two budgets, which stops a drain for good.
    pub fn overlaps_ours_on(&self, pod: &Pod) -> bool {
        let selector = || Selector::try_from(self.spec.selector.clone()?).ok();
        let labels = kube::ResourceExt::labels(pod);
        self.name() != Self::NAME
            && labels.contains_key(label::PROTECTED)
            && selector().is_some_and(|it| it.matches(labels))
    }
}
