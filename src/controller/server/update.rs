//! In-place updates: how far one has come, and the patches that make it.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::pod;
use crate::{
    api::{
        Condition, GameServer, Object, Pod,
        names::{annotation, condition::UP_TO_DATE, label, reason},
        pod::Outgoing,
        pod_template::Draft,
    },
    controller::setback::Setback,
    sizing::requests::{self, Requests},
};

#[derive(Debug, PartialEq)]
pub enum Update {
    Done,
    /// Nothing of it is applied.
    Impossible(String),
    AwaitingIdle,
    /// A container that the kubelet is making from the old image would pass for an updated one.
    AwaitingStart,
    Begin,
    /// The pod has been patched, and containers with the old images remain.
    Restarting,
}

impl Update {
    pub fn of(server: &GameServer, pod: &Pod, setback: Option<&Setback>, now: Timestamp) -> Self {
        let outline = server.spec.template.outline();
        let is_current = pod.annotation(annotation::POD_DIGEST) == Some(&outline.digest)
            && pod.label(label::TEMPLATE_HASH) == Some(pod::template_hash(server));
        // One update at a time, or the first one's new container would pass for the second's.
        if !pod.outgoing().is_empty() && (is_current || !pod.has_a_stuck_container()) {
            Self::Restarting
        } else if is_current {
            Self::Done
        } else if pod.annotation(annotation::POD_SHAPE) != Some(&outline.shape) {
            Self::Impossible(ONLY_IN_PLACE.into())
        } else if let Some(refusal) =
            setback.filter(|it| it.reason == reason::NOT_UPDATABLE || it.reason == HELD_UP && it.holds(now))
        {
            Self::Impossible(refusal.message.clone())
        } else if server.is_live() {
            Self::AwaitingIdle
        } else if pod.is_creating_containers() {
            Self::AwaitingStart
        } else {
            Self::Begin
        }
    }

    pub fn condition(&self) -> Option<Condition> {
        let (reason, message) = match self {
            Self::Done => return None,
            Self::Impossible(cause) => (reason::NOT_UPDATABLE, cause.as_str()),
            Self::AwaitingIdle => ("Pending", "the server is live; it is updated once it is idle"),
            Self::AwaitingStart => ("Pending", "the pod is updated once its containers have started"),
            Self::Begin | Self::Restarting => (reason::UPDATING, "the pod is being updated in place"),
        };
        Some(Condition::new(UP_TO_DATE, false).because(reason, message))
    }
}

/// The reason of a refusal that may pass, such as a quota's.
pub const HELD_UP: &str = "UpdateHeldUp";

pub const ONLY_IN_PLACE: &str =
    "only the images and resources of containers, and the values of labels and annotations, can change in place";

/// Strategic merge patches, so a resource that the new template leaves out keeps its value.
pub struct Patches {
    /// For the `resize` subresource. It goes first: if it is refused, nothing has changed.
    pub resources: Option<Value>,
    /// It names the containers that it replaces, so it holds only for the version of the pod that it was made from.
    pub images: Value,
}

/// The patch for `resize`, with `recommended` in place of the template's requests.
pub fn resize(server: &GameServer, pod: &Pod, recommended: &Requests) -> Result<Option<Value>, String> {
    let mut containers = Vec::new();
    for container in server.spec.template.draft()?.spec.containers {
        // Its template cannot have changed, but it may run with a recommendation, which must not be taken back.
        let is_fixed = requests::restarts_on_resize(&json!(container));
        if !is_fixed && (container.resources.is_some() || recommended.contains_key(&container.name)) {
            containers.push(json!({"name": container.name, "resources": container.resources}));
        }
    }
    let mut patch = json!({"metadata": {"uid": pod.id()}, "spec": {"containers": containers}});
    requests::write(&mut patch, recommended);
    Ok((!containers.is_empty()).then_some(patch))
}

pub fn patches(server: &GameServer, pod: &Pod) -> Result<Patches, String> {
    let Draft { mut metadata, spec } = server.spec.template.draft()?;
    let mut outgoing = pod.outgoing();
    for container in &pod.spec.containers {
        if let Some(status) = pod.container_status(&container.name).filter(|status| !status.container_id.is_empty()) {
            let running = || Outgoing { id: status.container_id.clone(), image: container.image.clone() };
            outgoing.entry(container.name.clone()).or_insert_with(running);
        }
    }
    metadata = pod::metadata(server, metadata);
    metadata.annotations.retain(|key, _| key != annotation::SAFE_TO_EVICT && key != annotation::DO_NOT_DISRUPT);
    metadata.annotations.insert(annotation::OUTGOING.into(), json!(outgoing).to_string());
    let images: Vec<_> = spec.containers.iter().map(|c| json!({"name": c.name, "image": c.image})).collect();
    Ok(Patches {
        resources: resize(server, pod, &Requests::new())?,
        images: json!({
            "metadata": {"resourceVersion": pod.metadata.resource_version, "labels": metadata.labels, "annotations": metadata.annotations},
            "spec": {"containers": images},
        }),
    })
}
