//! What `kubectl apply` refuses, and what it keeps.

use serde_json::{Value, json};

use crate::harness::{merged, object, plane::Plane, range, server, squad};

fn ports(ports: Value) -> Value {
    json!({"ports": ports})
}

fn containers(names: &[&str]) -> Value {
    let containers: Value = names.iter().map(|name| json!({"name": name, "image": "x"})).collect();
    json!({"template": {"spec": {"containers": containers}}})
}

fn fixed(inside: u16, protocol: &str) -> Value {
    json!({"containerPort": inside, "hostPort": 7777, "protocol": protocol})
}

/// Manifests that the API server refuses, each with something that it says.
pub fn bad_manifests() -> Vec<(Value, &'static str)> {
    let cases = [
        (
            ports(json!([{"containerPortRange": range(1, 5), "hostPortRange": range(9, 5)}])),
            "ports[0].hostPortRange.minPort",
        ),
        (ports(json!([{"containerPortRange": range(1, 5), "hostPortRange": range(11, 12)}])), "ports[0].hostPortRange"),
        (ports(json!([fixed(1, "UDP"), fixed(2, "TCPUDP")])), "ports: Invalid value"),
        (
            ports(json!([fixed(1, "UDP"), {"containerPortRange": range(1, 9), "hostPortRange": range(7770, 7778)}])),
            "ports: Invalid value",
        ),
        (ports(json!([{"portPolicy": "Random", "containerPort": 1}])), "ports[0].portPolicy"),
        (ports(json!([{"portPolicy": "Dynamic", "containerPort": 1, "hostPort": 2}])), "ports[0].portPolicy"),
        (ports(json!([{"containerPort": 1, "hostPort": 2, "pool": "voice"}])), "ports[0].pool"),
        (ports(json!([{"containerPort": 65536}])), "ports[0].containerPort"),
        (
            ports(json!([{"portPolicy": "Dynamic", "containerPortRange": range(1, 1001)}])),
            "a range has at most 1000 ports",
        ),
        (ports(json!(vec![json!({"containerPort": 1}); 33])), "ports: Too many"),
        (
            json!({"counters": (0..1001).map(|name| (name.to_string(), json!({}))).collect::<Value>()}),
            "counters: Too many",
        ),
        (containers(&["game", "log"]), "spec.container"),
        (json!({"template": {"spec": {"containers": [{"name": "server"}]}}}), "containers[0].image"),
        (json!({"template": {"metadata": {"labels": {"map": "x".repeat(64)}}}}), "metadata.labels.map"),
        (json!({"readinessGates": ["Ready"]}), "readinessGates"),
        (json!({"lists": {"players": {"capacity": 1001}}}), "lists.players.capacity"),
        (json!({"shceduling": "Default"}), "shceduling"),
    ];
    let of_both_kinds = cases
        .into_iter()
        .flat_map(|(spec, field)| [(server("bad", spec.clone()), field), (squad("bad", json!({}), spec), field)]);
    let autoscale = |autoscale: Value| {
        squad("bad", json!({"autoscale": merged::<Value>(json!({"maxReplicas": 5}), &autoscale)}), json!({}))
    };
    let others = [
        (server(&"a".repeat(64), json!({})), "metadata.name"),
        (squad(&"a".repeat(64), json!({}), json!({})), "metadata.name"),
        (squad("bad", json!({"replicas": -1}), json!({})), "spec.replicas"),
        (squad("bad", json!({"selector": {"matchLabels": {"app": "a b"}}}), json!({})), "spec.selector.matchLabels"),
        (squad("bad", json!({"strategy": {"rollingUpdate": {"maxSurge": "lots"}}}), json!({})), "maxSurge"),
        (autoscale(json!({"buffer": "100%"})), "spec.autoscale.buffer"),
        (autoscale(json!({"buffer": 1, "minReplicas": 6})), "spec.autoscale.minReplicas"),
        (autoscale(json!({"list": {"key": "absent", "buffer": 1}})), "spec.autoscale.list.key"),
        (
            autoscale(json!({"rules": [{"name": "a", "buffer": 1, "schedule": {"end": "9999-12-31T23:59:59Z"}}]})),
            "schedule.end",
        ),
        (autoscale(json!({})), "spec.autoscale"),
    ];
    of_both_kinds.chain(others).collect()
}

#[tokio::test]
async fn bad_manifests_are_refused_with_the_field_named() {
    let plane = Plane::start().await;
    for (manifest, field) in bad_manifests() {
        let refusal = plane.kube.try_apply(&manifest).await.expect_err(&manifest.to_string());
        assert!(refusal.contains(field), "{field} is not named in: {refusal}");
    }

    plane.kube.apply(&server("one", ports(json!([fixed(1, "UDP"), fixed(2, "TCP")])))).await;
    let more_containers = merged(containers(&["server", "log"]), &ports(json!([fixed(1, "UDP"), fixed(2, "TCP")])));
    for (change, field) in
        [(ports(json!([fixed(1, "UDP")])), "spec.ports"), (more_containers, "spec.template.spec.containers")]
    {
        let refusal = plane.kube.try_apply(&server("one", change)).await.unwrap_err();
        assert!(refusal.contains(field), "{field} is not named in: {refusal}");
    }
}

/// Whether all of `given` is in `stored`. A null stands for nothing.
pub fn is_kept(given: &Value, stored: &Value) -> bool {
    match given {
        Value::Null => true,
        Value::Object(fields) => fields.iter().all(|(key, field)| is_kept(field, &stored[key])),
        Value::Array(items) => items.iter().enumerate().all(|(index, item)| is_kept(item, &stored[index])),
        _ => given == stored,
    }
}

/// Between them, they have every field of Carrier's.
pub fn carrier_manifests() -> Vec<Value> {
    let spec = json!({
        "health": {"disabled": true}, "sdkServer": {"logLevel": "Info", "grpcPort": 9020, "httpPort": 9021},
        "ports": [{"name": "game", "container": "server", "portPolicy": "Static", "protocol": "TCPUDP", "containerPortRange": range(1, 2), "hostPortRange": range(3, 4)}],
        "scheduling": "Default", "readinessGates": ["loaded"], "deletableGates": ["empty"],
        "constraints": [{"type": "NotInService", "effective": false, "message": "no", "timeAdded": "2027-01-01T00:00:00Z"}],
        "template": {
            "metadata": {"creationTimestamp": null, "labels": {"app": "x"}, "annotations": {"a": "b"}},
            "spec": {"hostNetwork": true, "containers": [{"name": "server", "image": "x", "env": [{"name": "A", "value": "b"}]}]},
        },
    });
    let strategy = json!({
        "type": "CanaryUpdate", "rollingUpdate": {"maxSurge": "10%", "maxUnavailable": 1},
        "canaryUpdate": {"type": "deleteFirst", "tpye": "deleteFirst", "threshold": "50%"}, "inplaceUpdate": {"threshold": 2},
    });
    let template = json!({"metadata": {"creationTimestamp": null, "labels": {"app": "x"}}, "spec": spec});
    let set = json!({"replicas": 1, "scheduling": "Default", "selector": {"matchLabels": {"app": "x"}}, "excludeConstraints": true, "template": template});
    let rollouts =
        json!({"strategy": strategy, "revisionHistoryLimit": 3, "paused": true, "rollbackTo": {"revision": 2}});
    let target =
        json!({"service": {"namespace": "ops", "name": "hooks", "path": "/ready", "port": 443}, "caBundle": "UEVN"});
    let hook = json!({"name": "loaded", "type": "ReadinessWebhook", "clientConfig": target, "timeoutSeconds": 1, "periodSeconds": 2, "requestPolicy": "Once"});
    vec![
        object("GameServer", "all", spec.clone()),
        object("GameServer", "no-ports", json!({"ports": null, "template": spec["template"]})),
        object("GameServerSet", "all", set.clone()),
        object("Squad", "all", merged(set, &rollouts)),
        merged(object("WebhookConfiguration", "all", json!({})), &json!({"spec": null, "webhooks": [hook]})),
    ]
}

#[tokio::test]
async fn every_field_of_a_carrier_manifest_is_kept() {
    let plane = Plane::start().await;
    for manifest in carrier_manifests() {
        let stored = plane.kube.kubectl("create --validate=strict -o json -f -", &manifest.to_string()).await.unwrap();
        assert!(is_kept(&manifest, &serde_json::from_str(&stored).unwrap()), "{manifest}\nbecame\n{stored}");
    }
    plane.kube.run("apply --dry-run=server -f examples").await;
    assert!(plane.kube.run("explain squad.spec.autoscale.buffer").await.contains("How many servers to keep"));
}
