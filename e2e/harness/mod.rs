//! What the tests and the benchmark share.

pub mod checks;
pub mod http;
pub mod kube;
pub mod matchmaker;
pub mod nodes;
pub mod plane;
pub mod player;
pub mod process;
pub mod sidecar;
pub mod usage;

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

/// Only a failure takes this long.
pub const PATIENCE: Duration = Duration::from_mins(3);
pub const GAME: &str = "localhost/flattop-game:1";

/// Polls until there is an answer.
pub async fn until<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(answer) = ask().await {
            return answer;
        }
        assert!(began.elapsed() < PATIENCE, "timed out waiting for {what}");
        sleep(Duration::from_millis(50) + asked.elapsed() * 3).await;
    }
}

pub fn merged<K: DeserializeOwned>(mut base: Value, patch: &Value) -> K {
    json_patch::merge(&mut base, patch);
    serde_json::from_value(base).unwrap()
}

pub fn pod_template(image: &str, args: &[&str]) -> Value {
    json!({"spec": {"containers": [{"name": "server", "image": image, "args": args}]}})
}

/// The spec of a server with one Dynamic port and no sidecar, but for `patch`.
fn server_spec(patch: &Value) -> Value {
    let ports = json!([{"name": "game", "portPolicy": "Dynamic", "containerPort": 7654}]);
    merged(json!({"sdk": "None", "ports": ports, "template": pod_template(GAME, &[])}), patch)
}

pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "carrier.ocgi.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn server(name: &str, spec: Value) -> Value {
    object("GameServer", name, server_spec(&spec))
}

pub fn squad(name: &str, spec: Value, server: Value) -> Value {
    object("Squad", name, merged(json!({"template": {"spec": server_spec(&server)}}), &spec))
}

pub fn range(first: u16, last: u16) -> Value {
    json!({"minPort": first, "maxPort": last})
}
