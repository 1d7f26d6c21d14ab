//! Objects for tests, written as the JSON that a user or the API server would give.

use jiff::{SignedDuration, Timestamp};
use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::{Condition, GameServer, Node, Object, Pod, Squad, session::SessionState};

pub type Edit = fn(&mut GameServer);

/// A time, in seconds from an arbitrary start.
pub fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000).unwrap() + SignedDuration::from_secs(seconds)
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn merged<K: DeserializeOwned>(mut base: Value, patch: &Value) -> K {
    json_patch::merge(&mut base, patch);
    serde_json::from_value(base).unwrap()
}

pub fn range(first: u16, last: u16) -> Value {
    json!({"minPort": first, "maxPort": last})
}

pub fn pod_template(image: &str) -> Value {
    json!({"spec": {"containers": [{"name": "server", "image": image}]}})
}

pub fn metadata(name: &str) -> Value {
    json!({"name": name, "namespace": "games", "uid": format!("uid-{name}"), "resourceVersion": "1", "generation": 1, "creationTimestamp": at(0)})
}

/// A server without a sidecar that has just been applied, with `spec` merged in.
#[expect(clippy::needless_pass_by_value, reason = "callers write json! in place")]
pub fn server(spec: Value) -> GameServer {
    merged(
        json!({"metadata": metadata("one"), "spec": {"sdk": "None", "template": pod_template("game:1")}}),
        &json!({"spec": spec}),
    )
}

#[expect(clippy::needless_pass_by_value, reason = "callers write json! in place")]
pub fn squad(spec: Value) -> Squad {
    let template = json!({"spec": {"sdk": "None", "template": pod_template("game:1")}});
    merged(json!({"metadata": metadata("arena"), "spec": {"template": template}}), &json!({"spec": spec}))
}

/// Gives a server the status that it has once its pod is ready on `node`.
pub fn start(server: &mut GameServer, node: &str, now: Timestamp) {
    let status = json!({
        "state": "Running", "address": "10.1.0.1", "nodeName": node, "endpoint": {"address": "203.0.113.1"},
        "process": {"startedAt": now}, "conditions": [{"type": "PodReady", "status": "True"}],
    });
    server.status = Some(serde_json::from_value(status).unwrap());
    server.refresh_ready(now);
}

/// A Ready server.
pub fn running(name: &str, node: &str, spec: Value) -> GameServer {
    server(spec).edited(|server| {
        server.metadata = serde_json::from_value(metadata(name)).unwrap();
        start(server, node, at(0));
    })
}

pub fn allocate(server: &mut GameServer) {
    server.claim(SessionState::Allocated, "match", None, at(0));
}

pub fn report(server: &mut GameServer, condition: &str, holds: bool) {
    server.status_mut().conditions.set(Condition::new(condition, holds), at(0));
    server.refresh_ready(at(0));
}

#[expect(clippy::needless_pass_by_value, reason = "callers write json! in place")]
pub fn node(patch: Value) -> Node {
    let addresses = json!([{"type": "InternalIP", "address": "10.0.0.5"}]);
    merged(json!({"metadata": {"name": "node-a"}, "status": {"addresses": addresses}}), &patch)
}

/// The pod of a manifest, as a kubelet reports it once it is ready.
pub fn ready_pod(manifest: &Value, patch: &Value) -> Pod {
    let game = json!({"name": "server", "containerID": "first", "state": {"running": {"startedAt": at(0)}}});
    let running = json!({
        "metadata": {"namespace": "games", "uid": "uid-pod"},
        "spec": {"nodeName": "node-a"},
        "status": {"phase": "Running", "podIP": "10.1.0.1", "conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [game]},
    });
    merged(merged(manifest.clone(), &running), patch)
}
