//! What a pod asks of its node, counted as the scheduler counts it.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow};
use k8s_openapi::api::core::v1 as core;
use kube::core::{Selector, SelectorExt};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    Amounts, PODS, add, amount,
    selector::{self, Requirement, label},
};
use crate::{
    api::{
        object::Labels,
        sizing::{CPU, MEMORY, MIB, Quantity},
    },
    manifest,
};

#[derive(Clone, Debug, Default)]
pub struct Workload {
    /// With one of `pods`.
    pub requests: Amounts,
    pub terms: Vec<Vec<Requirement>>,
    pub tolerations: Vec<core::Toleration>,
    /// What else limits how many fit on a node, and to how many.
    pub ceilings: Vec<(&'static str, u64)>,
    /// Why a real node may take another number.
    pub caveats: Vec<String>,
}

#[derive(Deserialize)]
struct Pod {
    metadata: Option<Metadata>,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    labels: Option<Labels>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    containers: Vec<Container>,
    init_containers: Option<Vec<Container>>,
    resources: Option<Resources>,
    overhead: Option<Quantities>,
    runtime_class_name: Option<String>,
    resource_claims: Option<Vec<IgnoredAny>>,
    os: Option<core::PodOS>,
    node_selector: Option<Labels>,
    affinity: Option<core::Affinity>,
    tolerations: Option<Vec<core::Toleration>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Container {
    name: String,
    restart_policy: Option<String>,
    resources: Option<Resources>,
}

type Quantities = BTreeMap<String, Quantity>;

/// A misspelt `requests` would count as none.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Resources {
    requests: Option<Quantities>,
    limits: Option<Quantities>,
    #[serde(rename = "claims")]
    _claims: Option<IgnoredAny>,
}

fn read(quantities: Option<&Quantities>, place: &str) -> anyhow::Result<Amounts> {
    let one = |(resource, quantity): (&String, &Quantity)| {
        Ok((resource.clone(), quantity.amount(resource).map_err(|error| anyhow!("{place}.{resource}: {error}"))?))
    };
    quantities.into_iter().flatten().map(one).collect()
}

/// The requests, and the limits.
fn both(resources: Option<&Resources>) -> anyhow::Result<(Amounts, Amounts)> {
    let requests = read(resources.and_then(|it| it.requests.as_ref()), "resources.requests")?;
    Ok((requests, read(resources.and_then(|it| it.limits.as_ref()), "resources.limits")?))
}

impl Container {
    /// Kubernetes takes the limit for a request that is left out.
    fn requests(&self) -> anyhow::Result<Amounts> {
        let (requests, limits) = both(self.resources.as_ref()).with_context(|| format!("container {}", self.name))?;
        let is_above = |resource: &&String| limits.get(*resource).is_some_and(|limit| requests[*resource] > *limit);
        match requests.keys().find(is_above) {
            Some(resource) => Err(anyhow!("container {}: its request of {resource} is above its limit", self.name)),
            None => Ok(limits.into_iter().chain(requests).collect()),
        }
    }
}

impl Spec {
    /// The most that runs at once: the containers with every sidecar, or an init container with those before it.
    fn requests(&self) -> anyhow::Result<Amounts> {
        let (mut lasting, mut moments) = (Amounts::new(), Vec::new());
        for container in self.init_containers.iter().flatten() {
            let mut moment = container.requests()?;
            add(&mut moment, &lasting);
            if container.restart_policy.as_deref() == Some("Always") {
                lasting.clone_from(&moment);
            }
            moments.push(moment);
        }
        for container in &self.containers {
            add(&mut lasting, &container.requests()?);
        }
        let mut most = lasting;
        for (resource, needed) in moments.into_iter().flatten() {
            most.insert(resource.clone(), needed.max(amount(&most, &resource)));
        }
        let (requests, limits) = both(self.resources.as_ref())?;
        let mut all: Amounts = limits.into_iter().chain(most).chain(requests).collect();
        add(&mut all, &read(self.overhead.as_ref(), "overhead")?);
        all.insert(PODS.into(), 1);
        all.retain(|_, amount| *amount > 0);
        Ok(all)
    }

    fn caveats(&self) -> anyhow::Result<Vec<String>> {
        let mut caveats = Vec::new();
        for container in self.containers.iter().filter(|_| self.resources.is_none()) {
            let (name, requests) = (&container.name, container.requests()?);
            for resource in [CPU, MEMORY].into_iter().filter(|resource| amount(&requests, resource) == 0) {
                caveats.push(format!("container {name} requests no {resource}, so a node takes more than it can run"));
            }
            if (1..MIB).contains(&amount(&requests, MEMORY)) {
                caveats.push(format!("container {name} requests less than 1Mi of memory; is its unit right?"));
            }
        }
        if let Some(class) = self.runtime_class_name.as_ref().filter(|_| self.overhead.is_none()) {
            caveats.push(format!("the overhead of the RuntimeClass {class} is not counted"));
        }
        if self.resource_claims.as_ref().is_some_and(|claims| !claims.is_empty()) {
            caveats.push("the pod's resourceClaims are not counted".into());
        }
        Ok(caveats)
    }

    fn shuns_its_like(&self, labels: &Labels) -> bool {
        let anti_affinity = self.affinity.iter().filter_map(|it| it.pod_anti_affinity.as_ref());
        let terms =
            anti_affinity.flat_map(|it| it.required_during_scheduling_ignored_during_execution.iter().flatten());
        let on_one_node = terms.filter(|term| term.topology_key == label::HOSTNAME);
        on_one_node
            .filter_map(|term| Selector::try_from(term.label_selector.clone()?).ok())
            .any(|it| it.matches(labels))
    }
}

impl Workload {
    /// `pod` is a pod, or the template of one.
    pub fn of(pod: &Value) -> anyhow::Result<Self> {
        let Pod { metadata, spec } = manifest::typed(pod)?;
        let mut selector = spec.node_selector.clone().unwrap_or_default();
        if let Some(os) = &spec.os {
            selector.entry(label::OS.into()).or_insert_with(|| os.name.clone());
        }
        let affinity = spec.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
        let required = affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
        let labels = metadata.and_then(|it| it.labels).unwrap_or_default();
        Ok(Self {
            requests: spec.requests()?,
            terms: selector::terms(&selector, required)?,
            ceilings: spec.shuns_its_like(&labels).then_some(("anti-affinity", 1)).into_iter().collect(),
            caveats: spec.caveats()?,
            tolerations: spec.tolerations.unwrap_or_default(),
        })
    }

    /// Something that runs on every node.
    pub fn everywhere(requests: Amounts) -> Self {
        Self { requests, terms: vec![Vec::new()], ..Self::default() }
    }
}
