//! Objects that a running Flattop has stored. Every later version must open them whole, and roll nothing.

use std::path::Path;

use flattop::api::{GameServer, GameServerSet, Object, Squad, WebhookConfiguration, names::label};
use serde::Serialize;
use serde_json::{Value, json};

use super::admission::is_kept;
use crate::harness::plane::Plane;

fn reopened<K: Object + Serialize>(stored: &Value) -> Value {
    json!(serde_json::from_value::<K>(stored.clone()).unwrap())
}

#[tokio::test]
async fn stored_objects_open_whole_and_keep_their_hashes() {
    let plane = Plane::start().await;
    let versions: Vec<_> =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("e2e/stored").read_dir().unwrap().map(Result::unwrap).collect();
    assert!(!versions.is_empty());
    for version in versions {
        for stored in serde_json::from_slice::<Vec<Value>>(&std::fs::read(version.path()).unwrap()).unwrap() {
            let (kind, name) = (stored["kind"].as_str().unwrap(), stored["metadata"]["name"].as_str().unwrap());
            let opened = match kind {
                "GameServer" => reopened::<GameServer>(&stored),
                "GameServerSet" => reopened::<GameServerSet>(&stored),
                "Squad" => reopened::<Squad>(&stored),
                _ => reopened::<WebhookConfiguration>(&stored),
            };
            assert!(is_kept(&stored, &opened), "{stored}\nopened as\n{opened}");
            if kind == "GameServerSet" {
                let set: GameServerSet = serde_json::from_value(stored.clone()).unwrap();
                assert_eq!(set.label(label::TEMPLATE_HASH), Some(&*set.spec.template.hash()), "{name} would roll");
            }
            if kind == "GameServer" {
                let server: GameServer = serde_json::from_value(stored.clone()).unwrap();
                assert!(
                    server.is_in_a_set()
                        || server.annotation("test/pod-digest") == Some(&server.spec.template.outline().digest),
                    "{name} would restart"
                );
            }

            let mut fresh = stored.clone();
            fresh["metadata"]
                .as_object_mut()
                .unwrap()
                .retain(|key, _| ["name", "labels", "annotations"].contains(&key.as_str()));
            let mut accepted = plane.kube.kubectl("create -o json -f -", &fresh.to_string()).await.unwrap();
            if let Some(status) = stored.get("status") {
                let patch = json!({"status": status}).to_string();
                accepted = plane
                    .kube
                    .kubectl(
                        &format!(
                            "patch {kind} {name} --subresource status --type merge -o json --patch-file /dev/stdin"
                        ),
                        &patch,
                    )
                    .await
                    .unwrap();
            }
            assert!(is_kept(&fresh, &serde_json::from_str(&accepted).unwrap()), "{fresh}\nwas stored as\n{accepted}");
            plane.kube.run(&format!("delete {kind} {name}")).await;
        }
    }
}
