//! Puts a Squad's recommendation into a pod.
//!
//! Only the pod changes. Templates stay as the user wrote them, so no hash moves, and nothing rolls or restarts.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{
    Squad,
    sizing::{Mode, Recommendation, Resources, Size},
};

/// By container name.
pub type Requests = BTreeMap<String, Size>;

impl Squad {
    pub fn recommendation(&self, container: &str) -> Option<&Recommendation> {
        self.status.as_ref()?.sizing.iter().find(|it| it.name == container)?.recommendation.as_ref()
    }
}

impl Recommendation {
    pub fn is_confident(&self) -> bool {
        self.confidence >= 1.0
    }
}

/// The recommendation for each container of `pod` that has one, within the Squad's bounds and the container's limits.
/// A limit is never lowered, because that could end a match.
pub fn recommended(squad: &Squad, pod: &Value) -> Requests {
    let for_container = |container: &Value| {
        let name = container["name"].as_str()?;
        let bounds = squad.spec.sizing.bounds.get(name).cloned().unwrap_or_default();
        let (least, most) = (bounds.min.or(Size::default()), bounds.max.or(Size::UNLIMITED));
        let size = squad.recommendation(name)?.target.or(declared(container)).combined(least, u64::max);
        Some((name.into(), size.combined(most, u64::min).combined(limits(container, Size::UNLIMITED), u64::min)))
    };
    containers(pod, "containers").filter_map(for_container).collect()
}

/// What a pod that is made or updated now takes in place of its template's requests.
pub fn applied(squad: &Squad, pod: &Value) -> Requests {
    if squad.spec.sizing.mode != Mode::Apply || obstacle(pod).is_some() {
        return Requests::new();
    }
    let mut requests = recommended(squad, pod);
    requests.retain(|name, _| squad.recommendation(name).is_some_and(Recommendation::is_confident));
    requests
}

/// Why a pod's requests must stay as they are.
pub fn obstacle(pod: &Value) -> Option<&'static str> {
    let is_guaranteed = |container: &Value| {
        let limits = limits(container, Size::default());
        limits.cpu > 0 && limits.memory > 0 && limits == declared(container)
    };
    if pod["spec"]["resources"].as_object().is_some_and(|resources| !resources.is_empty()) {
        Some("the template sets resources for the whole pod")
    } else if containers(pod, "containers").chain(containers(pod, "initContainers")).all(is_guaranteed) {
        Some("other requests would take the pod out of the Guaranteed class")
    } else {
        None
    }
}

/// `pod` is a manifest, or a patch of one.
pub fn write(pod: &mut Value, requests: &Requests) {
    for container in pod.pointer_mut("/spec/containers").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(size) = container["name"].as_str().and_then(|name| requests.get(name)) {
            json_patch::merge(container, &json!({"resources": {"requests": Resources::from(*size)}}));
        }
    }
}

/// What a container requests. Kubernetes takes the limit for a request that is left out.
pub fn declared(container: &Value) -> Size {
    Resources::deserialize(&container["resources"]["requests"])
        .unwrap_or_default()
        .or(limits(container, Size::default()))
}

fn limits(container: &Value, default: Size) -> Size {
    Resources::deserialize(&container["resources"]["limits"]).unwrap_or_default().or(default)
}

pub fn containers<'a>(pod: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    pod["spec"][list].as_array().into_iter().flatten()
}
