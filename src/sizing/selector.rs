//! Which machines a pod may run on, by its node selector, its required affinity and its tolerations.

use anyhow::{bail, ensure};
use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, Taint, Toleration};
use serde::Serialize;

use super::machine::Machine;
use crate::api::{
    names::{CLOSED_TAINT, label::ACCELERATOR_PREFIX},
    object::Labels,
};

pub mod label {
    pub const ARCH: &str = "kubernetes.io/arch";
    pub const OS: &str = "kubernetes.io/os";
    pub const HOSTNAME: &str = "kubernetes.io/hostname";
    pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
    pub const WINDOWS_BUILD: &str = "node.kubernetes.io/windows-build";
    pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
    pub const HAS_NVIDIA_GPU: &str = "nvidia.com/gpu.present";
    pub const INSTANCE_PREFIX: &str = "karpenter.k8s.aws/instance-";
    /// A field, which is matched as a label is.
    pub const NODE_NAME: &str = "metadata.name";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
    /// The label of an instance type that decides it. Otherwise the node pool does.
    #[serde(skip)]
    pub decided_by: Option<String>,
}

impl std::fmt::Display for Requirement {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {:?}", self.key, self.operator)?;
        if self.values.is_empty() { Ok(()) } else { write!(f, " [{}]", self.values.join(", ")) }
    }
}

impl Requirement {
    pub fn new(key: &str, operator: Operator, values: Vec<String>) -> Self {
        let usual = match key {
            "beta.kubernetes.io/arch" => label::ARCH.into(),
            "beta.kubernetes.io/os" => label::OS.into(),
            "beta.kubernetes.io/instance-type" => label::INSTANCE_TYPE.into(),
            _ => key.replacen("eks.amazonaws.com/instance-", label::INSTANCE_PREFIX, 1),
        };
        let general = [label::ARCH, label::OS, label::INSTANCE_TYPE, label::WINDOWS_BUILD, label::HAS_NVIDIA_GPU];
        let is_of_the_type = general.contains(&usual.as_str())
            || usual.starts_with(ACCELERATOR_PREFIX)
            || usual.strip_prefix(label::INSTANCE_PREFIX).is_some_and(|name| name != "tenancy")
            || usual == label::CAPACITY_TYPE && !values.iter().any(|value| value == "reserved");
        Self { key: key.into(), operator, values, decided_by: is_of_the_type.then_some(usual) }
    }

    fn read(given: &NodeSelectorRequirement) -> anyhow::Result<Self> {
        use Operator::{DoesNotExist, Exists, Gt, In, Lt, NotIn};
        let (key, values) = (&given.key, given.values.clone().unwrap_or_default());
        let all = [In, NotIn, Exists, DoesNotExist, Gt, Lt];
        let Some(operator) = all.into_iter().find(|it| format!("{it:?}") == given.operator) else {
            bail!("the node affinity for {key}: the operator {:?} is none of {all:?}", given.operator);
        };
        let (is_valid, rule) = match operator {
            In | NotIn => (!values.is_empty(), "at least one value"),
            Exists | DoesNotExist => (values.is_empty(), "no values"),
            Gt | Lt => (matches!(&values[..], [one] if one.parse::<i64>().is_ok()), "one whole number"),
        };
        ensure!(is_valid, "the node affinity for {key}: {operator:?} takes {rule}");
        Ok(Self::new(key, operator, values))
    }

    /// `present` are the values that the label can have.
    fn allows(&self, present: &[String]) -> bool {
        let compare = |value: &String| Some(value.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator {
            Operator::In => present.iter().any(|value| self.values.contains(value)),
            Operator::NotIn => present.is_empty() || present.iter().any(|value| !self.values.contains(value)),
            Operator::Exists => !present.is_empty(),
            Operator::DoesNotExist => present.is_empty(),
            Operator::Gt => present.iter().filter_map(compare).any(std::cmp::Ordering::is_gt),
            Operator::Lt => present.iter().filter_map(compare).any(std::cmp::Ordering::is_lt),
        }
    }

    /// `None` if that is up to the node pool.
    pub fn is_met_by(&self, machine: &Machine) -> Option<bool> {
        let key = if machine.is_real { &self.key } else { self.decided_by.as_ref()? };
        Some(self.allows(machine.labels.get(key).map_or(&[], Vec::as_slice)))
    }

    /// In a node pool that has no labels but those that `pool` asks for.
    pub fn is_met_in(&self, machine: &Machine, pool: &[Self]) -> bool {
        let asked = pool.iter().find(|it| it.key == self.key && it.operator == Operator::In);
        self.is_met_by(machine).unwrap_or_else(|| self.allows(asked.map_or(&[], |it| &it.values)))
    }

    /// It asks for machines by this label of theirs, in place of ruling some out.
    pub fn picks_by(&self, instance_label: &str) -> bool {
        let key = self.decided_by.as_deref().unwrap_or_default();
        self.operator == Operator::In
            && (key == label::INSTANCE_TYPE || key.strip_prefix(label::INSTANCE_PREFIX) == Some(instance_label))
    }
}

/// Each term with the node selector in it. A machine must meet every requirement of one of them.
pub fn terms(selector: &Labels, affinity: Option<&NodeSelector>) -> anyhow::Result<Vec<Vec<Requirement>>> {
    let always = selector.iter().map(|(key, value)| Requirement::new(key, Operator::In, vec![value.clone()]));
    let Some(affinity) = affinity else { return Ok(vec![always.collect()]) };
    let mut terms = Vec::new();
    for term in &affinity.node_selector_terms {
        let given = term.match_expressions.iter().chain(&term.match_fields).flatten();
        let given: Vec<_> = given.map(Requirement::read).collect::<Result<_, _>>()?;
        if !given.is_empty() {
            terms.push(always.clone().chain(given).collect());
        }
    }
    ensure!(!terms.is_empty(), "the required node affinity has no requirement, so it matches no node");
    Ok(terms)
}

/// A taint that tells of a node's passing state says nothing about its kind.
pub fn repels(taint: &Taint, tolerations: &[Toleration]) -> bool {
    let passing = ["node.kubernetes.io/", "ToBeDeletedByClusterAutoscaler", "karpenter.sh/", CLOSED_TAINT];
    let covers =
        |wanted: &Option<String>, actual: &str| wanted.as_deref().is_none_or(|it| it.is_empty() || it == actual);
    let tolerates = |it: &Toleration| {
        let has_the_value = it.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
        covers(&it.key, &taint.key)
            && covers(&it.effect, &taint.effect)
            && (it.operator.as_deref() == Some("Exists") || has_the_value)
    };
    taint.effect != "PreferNoSchedule"
        && !passing.iter().any(|prefix| taint.key.starts_with(prefix))
        && !tolerations.iter().any(tolerates)
}
