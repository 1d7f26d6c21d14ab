use serde_json::{Value, json};

use super::{Conversion, convert};
use crate::{
    fixtures::{merged, pod_template},
    manifest::{self, Finding},
};

fn converted(objects: &[Value]) -> Conversion {
    let text: Vec<_> = objects.iter().map(Value::to_string).collect();
    convert(&manifest::documents("in", &text.join("\n---\n")).unwrap())
}

fn fields(findings: &[Finding]) -> String {
    findings.iter().map(|finding| finding.field.as_str()).collect::<Vec<_>>().join(" ")
}

fn server(patch: &Value) -> Value {
    let spec = json!({"template": pod_template("game:1")});
    merged(
        json!({"apiVersion": "agones.dev/v1", "kind": "GameServer", "metadata": {"name": "one"}, "spec": spec}),
        patch,
    )
}

fn fleet(patch: &Value) -> Value {
    let tallies = json!({"spec": {"counters": {"rooms": {"capacity": 4}}, "lists": {"players": {"capacity": null}}}});
    let mut fleet = server(&json!({"kind": "Fleet", "metadata": {"name": "arena"}}));
    fleet["spec"] = json!({"replicas": 3, "template": {"spec": server(&tallies)["spec"]}});
    merged(fleet, patch)
}

fn autoscaler(policy: &Value) -> Value {
    let spec = json!({"fleetName": "arena", "policy": policy});
    json!({"apiVersion": "autoscaling.agones.dev/v1", "kind": "FleetAutoscaler", "metadata": {"name": "scaler"}, "spec": spec})
}

fn buffer() -> Value {
    json!({"type": "Buffer", "buffer": {"bufferSize": "20%", "minReplicas": 1, "maxReplicas": 9}})
}

#[test]
fn each_field_of_a_server_carries_over_or_is_named() {
    let probed = json!({"spec": {"containers": [{"name": "server", "image": "game:1", "livenessProbe": {}}]}});
    let marked = |place: &str, key: &str, value: &str| json!({"metadata": {place: {key: value}}});
    let (label, annotation) = ("agones.dev/safe-to-evict", "cluster-autoscaler.kubernetes.io/safe-to-evict");
    let kept = json!({"sdkServer": {"httpPort": 1}, "health": {"periodSeconds": 9}, "eviction": {"safe": "OnUpgrade"}, "lists": {"a": {"values": ["x"]}}});
    let cases = [
        (kept.clone(), kept, ""),
        (
            json!({"ports": [{"containerPort": 1}]}),
            json!({"ports": [{"portPolicy": "Dynamic", "containerPort": 1}]}),
            "spec.ports[0]",
        ),
        (
            json!({"ports": [{"portPolicy": "Passthrough", "range": "voice", "containerPort": 0, "protocol": "TCPUDP"}]}),
            json!({"ports": [{"portPolicy": "Passthrough", "pool": "voice", "protocol": "TCPUDP"}]}),
            "spec.ports[0].range",
        ),
        (
            json!({"ports": [{"portPolicy": "None", "range": "default", "containerPort": 1, "hostPort": 2}]}),
            json!({"ports": [{"portPolicy": "None", "containerPort": 1}]}),
            "spec.ports[0].hostPort",
        ),
        (
            json!({"scheduling": "", "eviction": {"safe": ""}, "sdkServer": {"grpcPort": 0, "logLevel": ""}}),
            json!({}),
            "",
        ),
        (json!({"scheduling": "Packed"}), json!({"scheduling": "MostAllocated"}), ""),
        (json!({"scheduling": "Distributed"}), json!({"scheduling": "Default"}), ""),
        (
            json!({"container": "other", "health": {"periodSeconds": -1}, "sdkServer": {"logLevel": "Info"}}),
            json!({}),
            "",
        ),
        (
            json!({"players": {"initialCapacity": 1}, "sdkServer": {"logLevel": "Debug"}}),
            json!({}),
            "spec.players spec.sdkServer.logLevel",
        ),
        (
            json!({"template": {"spec": {"serviceAccountName": "agones-sdk"}}}),
            json!({}),
            "spec.template.spec.serviceAccountName",
        ),
        (
            json!({"template": probed}),
            json!({"template": probed, "health": {"disabled": true}}),
            "spec.template.spec.containers[0].livenessProbe",
        ),
        (
            json!({"template": marked("labels", label, "true")}),
            json!({"template": {"metadata": {"labels": {}}}, "eviction": {"safe": "OnUpgrade"}}),
            "spec.template.metadata.labels.agones.dev/safe-to-evict",
        ),
        (
            json!({"template": marked("labels", label, "false"), "eviction": {"safe": "Always"}}),
            json!({"template": {"metadata": {"labels": {}}}, "eviction": {"safe": "Never"}}),
            "spec.template.metadata.labels.agones.dev/safe-to-evict",
        ),
        (
            json!({"template": marked("annotations", annotation, "true")}),
            json!({"template": {"metadata": {"annotations": {}}}, "eviction": {"safe": "Always"}}),
            "spec.template.metadata.annotations.cluster-autoscaler.kubernetes.io/safe-to-evict",
        ),
    ];
    for (given, expected, noted) in cases {
        let result = converted(&[server(&json!({"spec": given}))]);
        let ours = json!({"apiVersion": "carrier.ocgi.dev/v1alpha1", "spec": merged::<Value>(expected, &json!({"sdk": "Agones"}))});
        assert_eq!((&result.objects, &result.errors), (&vec![server(&ours)], &vec![]), "{given}");
        assert_eq!(fields(&result.notes), noted, "{given}");
    }
}

#[test]
fn each_policy_folds_into_the_squad() {
    let room = |key| json!({"key": key, "bufferSize": 5, "minCapacity": 10, "maxCapacity": 100});
    let ours = |key| json!({"key": key, "buffer": 5, "minCapacity": 10, "maxCapacity": 100});
    let hook = json!({"service": {"name": "scaler", "namespace": "ops", "path": "scale"}, "caBundle": "UEVN"});
    let during = |between: Value, period: Value| json!({"type": "Schedule", "schedule": {"between": between, "activePeriod": period, "policy": buffer()}});
    let rule = |more: Value| {
        merged::<Value>(json!({"name": "schedule", "buffer": "20%", "minReplicas": 1, "maxReplicas": 9}), &more)
    };
    let named = |id: &str, policy: Value| merged::<Value>(policy, &json!({"id": id}));
    let wasm = json!({"type": "Wasm", "wasm": {"from": {"url": {"url": "http://plugins/a.wasm"}}}});
    let cases = [
        (buffer(), json!({"autoscale": rule(json!({"name": null}))}), ""),
        (named("zz", buffer()), json!({"autoscale": rule(json!({"name": null}))}), "spec.policy.id"),
        (
            json!({"type": "Counter", "counter": room("rooms")}),
            json!({"autoscale": {"counter": ours("rooms"), "maxReplicas": 100}}),
            "",
        ),
        (
            json!({"type": "List", "list": room("players"), "counter": room("rooms")}),
            json!({"autoscale": {"list": ours("players"), "maxReplicas": 100}}),
            "spec.policy.counter",
        ),
        (
            json!({"type": "Webhook", "webhook": hook}),
            json!({"replicas": 3, "autoscale": {"webhook": hook, "maxReplicas": i32::MAX}}),
            "spec.policy.webhook",
        ),
        (
            during(
                json!({"start": "2030-01-01T00:00:00-05:00", "end": "9999-12-31T00:00:00Z"}),
                json!({"startCron": "@daily", "duration": "1.5h", "timezone": "Europe/Paris"}),
            ),
            json!({"replicas": 3, "autoscale": {"maxReplicas": 9, "rules": [rule(json!({"schedule": {
                "start": "2030-01-01T00:00:00-05:00", "cron": "0 0 * * *", "duration": "1h30m", "timeZone": "Europe/Paris",
            }}))]}}),
            "",
        ),
        (
            during(json!({"start": ""}), json!({"startCron": "0 1 * * *"})),
            json!({"replicas": 3, "autoscale": {"maxReplicas": 9, "rules": [rule(json!({}))]}}),
            "spec.policy.schedule.activePeriod",
        ),
        (
            json!({"type": "Chain", "chain": [
                named("launch", during(json!({"end": "2030-01-01T00:00:00Z"}), json!({}))), wasm, {"type": "List", "list": room("players")},
            ]}),
            json!({"replicas": 3, "autoscale": {"maxReplicas": 100, "rules": [
                rule(json!({"name": "launch", "schedule": {"end": "2030-01-01T00:00:00Z"}})),
                {"name": "2", "list": ours("players"), "maxReplicas": 100},
            ]}}),
            "spec.policy.chain[1].wasm",
        ),
        (wasm, json!({"replicas": 3}), "spec.policy.wasm"),
    ];
    for (policy, expected, noted) in cases {
        let result = converted(&[autoscaler(&policy), fleet(&json!({}))]);
        let [squad] = &result.objects[..] else { panic!("{policy}") };
        assert_eq!((&squad["kind"], &result.errors), (&json!("Squad"), &vec![]), "{policy}");
        assert_eq!(merged::<Value>(squad["spec"].clone(), &json!({"template": null})), expected, "{policy}");
        assert_eq!(fields(&result.notes), noted, "{policy}");
    }
}

#[test]
fn the_sync_interval_paces_a_webhook_and_nothing_else() {
    let sync = json!({"spec": {"sync": {"type": "FixedInterval", "fixedInterval": {"seconds": 7}}}});
    let with_sync = |policy| converted(&[fleet(&json!({})), merged(autoscaler(&policy), &sync)]);
    let hooked = with_sync(json!({"type": "Webhook", "webhook": {"url": "http://scaler"}}));
    assert_eq!(hooked.objects[0]["spec"]["autoscale"]["webhook"]["periodSeconds"], 7);
    assert_eq!(fields(&with_sync(buffer()).notes), "spec.sync");
}

#[test]
fn what_would_give_a_wrong_result_is_an_error_in_the_right_document() {
    let plain = fleet(&json!({}));
    let scaled = |policy: Value| vec![plain.clone(), autoscaler(&policy)];
    let nested = json!({"type": "Schedule", "schedule": {"policy": {"type": "Chain", "chain": []}}});
    let patched = |patch: Value| vec![plain.clone(), merged(autoscaler(&buffer()), &patch)];
    let evictable = json!({"metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}}});
    let mut blank = plain.clone();
    blank["spec"]["template"]["spec"]["template"]["spec"]["containers"][0]["resource"] = Value::Null;
    blank["spec"]["template"]["metadata"] = json!({"creationTimestamp": null});
    blank["spec"]["priorities"] = Value::Null;
    let cases = [
        (vec![blank], "containers[0].resource: unknown field"),
        (
            vec![server(&json!({"spec": {"eviction": "Always", "template": evictable}}))],
            "spec.eviction: must be an object",
        ),
        (vec![server(&json!({"spec": {"eviction": {"safe": "x"}, "template": evictable}}))], "safe: must be one of"),
        (
            vec![server(&json!({"apiVersion": "carrier.ocgi.dev/v1alpha1", "spec": {"bogus": 1}}))],
            "spec.bogus: unknown",
        ),
        (vec![fleet(&json!({"apiVersion": "agone.dev/v1"}))], "did you mean agones.dev/v1?"),
        (vec![fleet(&json!({"apiVersion": "agones.dev/v9"}))], "apiVersion: must be agones.dev/v1"),
        (patched(json!({"apiVersion": "agones.dev/v1"})), "apiVersion: must be autoscaling.agones.dev/v1"),
        (patched(json!({"sync": {}})), "FleetAutoscaler/scaler: sync: unknown field"),
        (patched(json!({"spec": {"sync": {"type": "Bogus"}}})), "spec.sync.type: unknown variant"),
        (vec![autoscaler(&buffer())], "in:1: FleetAutoscaler/scaler: spec.fleetName: names no Fleet"),
        (
            vec![fleet(&json!({"metadata": {"namespace": "eu"}})), autoscaler(&buffer())],
            "in:3: FleetAutoscaler/scaler: spec.fleetName",
        ),
        (
            [scaled(buffer()), vec![autoscaler(&buffer())]].concat(),
            "in:5: FleetAutoscaler/scaler: spec.fleetName: another",
        ),
        (scaled(json!({"type": "Buffer"})), "spec.policy.buffer: is required"),
        (
            scaled(merged(buffer(), &json!({"buffer": {"maxReplica": 1}}))),
            "spec.policy.buffer.maxReplica: unknown field",
        ),
        (
            scaled(merged(buffer(), &json!({"buffer": {"minReplicas": 10}}))),
            "in:3: FleetAutoscaler/scaler: spec.policy: in the Squad",
        ),
        (scaled(nested), "spec.policy.schedule.policy.type: a Chain cannot be nested"),
        (
            vec![fleet(&json!({"spec": {"replica": 1}}))],
            "in:1: Fleet/arena: spec.replica: unknown field; did you mean replicas?",
        ),
        (vec![fleet(&json!({"spec": "text"}))], "spec: must be an object"),
        (vec![fleet(&json!({"kind": "Fleat"}))], "kind: must be one of"),
        (vec![fleet(&json!({"apiVersion": null}))], "apiVersion: is required"),
        (
            vec![server(&json!({"spec": {"ports": [{"containerPort": 1, "hostPort": 2}]}}))],
            "portPolicy: must be Static",
        ),
    ];
    for (objects, expected) in cases {
        let errors: Vec<_> = converted(&objects).errors.iter().map(Finding::to_string).collect();
        assert!(
            matches!(&errors[..], [error] if error.contains(expected)),
            "{expected} is not the one error in {errors:?}"
        );
    }
}

#[test]
fn an_object_read_from_a_cluster_converts_like_the_one_that_was_applied() {
    let applied = json!({"spec": {"ports": [{"containerPort": 1}, {"portPolicy": "Passthrough"}]}});
    let stored = json!({
        "metadata": {"uid": "1", "resourceVersion": "2", "finalizers": ["agones.dev/controller"], "annotations": {"agones.dev/sdk-version": "1"}},
        "spec": {"ports": [{"containerPort": 1, "hostPort": 7001, "range": "default"}, {"portPolicy": "Passthrough", "containerPort": 7002, "hostPort": 7002}]},
        "status": {"state": "Ready"},
    });
    assert_eq!(converted(&[server(&stored)]).objects, converted(&[server(&applied)]).objects);
}

#[test]
fn other_objects_pass_through_and_those_without_a_counterpart_are_named() {
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"a": null}, "status": 1});
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "rules": [{"apiGroups": ["allocation.agones.dev"]}]});
    let scaler = |version, kind| json!({"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "spec": {"scaleTargetRef": {"apiVersion": version, "kind": kind}}});
    let result = converted(&[
        map.clone(),
        role.clone(),
        scaler("agones.dev/v1", "Fleet"),
        json!({"apiVersion": "allocation.agones.dev/v1", "kind": "GameServerAllocation"}),
        server(&json!({"metadata": {"annotations": {"agones.dev/dev-address": "192.0.2.1"}}})),
        server(&json!({"metadata": {"ownerReferences": [{"apiVersion": "agones.dev/v1", "kind": "GameServerSet"}]}})),
    ]);
    assert_eq!(result.objects, [map, role, scaler("carrier.ocgi.dev/v1alpha1", "Squad")]);
    let noted = "rules[0].apiGroups spec.scaleTargetRef kind metadata.annotations.agones.dev/dev-address metadata.ownerReferences";
    assert_eq!((fields(&result.notes), result.errors), (noted.into(), vec![]));
}

#[test]
fn an_empty_string_in_a_fleet_is_unset() {
    let result = converted(&[fleet(&json!({"spec": {"scheduling": "", "strategy": {"type": ""}}}))]);
    assert_eq!((result.objects, result.errors), (converted(&[fleet(&json!({}))]).objects, vec![]));
}

#[test]
fn the_stored_halves_of_a_tcpudp_port_are_one_port_again() {
    let port = |name, protocol, host| json!({"name": name, "protocol": protocol, "containerPort": 7, "hostPort": host});
    let ports = [
        port("g-tcp", "TCP", 7001),
        port("h-tcp", "TCP", 7002),
        port("h-udp", "UDP", 7003),
        port("g-udp", "UDP", 7001),
    ];
    let result = converted(&[server(&json!({"metadata": {"uid": "1"}, "spec": {"ports": ports}}))]);
    let expected = [("g", "TCPUDP"), ("h-tcp", "TCP"), ("h-udp", "UDP")].map(
        |(name, protocol)| json!({"name": name, "protocol": protocol, "containerPort": 7, "portPolicy": "Dynamic"}),
    );
    assert_eq!(result.objects[0]["spec"]["ports"], json!(expected));
}

#[test]
fn what_is_on_its_way_out_is_not_made_again() {
    let ending = json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}});
    let cases = [
        (vec![server(&ending)], 0, "metadata.deletionTimestamp"),
        (vec![server(&json!({"status": {"state": "Shutdown"}}))], 0, "status.state"),
        (vec![fleet(&ending), autoscaler(&buffer())], 0, "spec.fleetName metadata.deletionTimestamp"),
        (vec![fleet(&json!({})), merged(autoscaler(&buffer()), &ending)], 1, "metadata.deletionTimestamp"),
    ];
    for (objects, kept, noted) in cases {
        let result = converted(&objects);
        assert_eq!((result.objects.len(), fields(&result.notes), result.errors), (kept, noted.into(), vec![]));
    }
}

#[test]
fn a_reference_to_what_agones_had_is_rewritten_or_named() {
    let other = |more: Value| merged::<Value>(json!({"apiVersion": "example.com/v1", "kind": "Other"}), &more);
    let scaler = |version| other(json!({"spec": {"scaleTargetRef": {"apiVersion": version, "kind": "GameServerSet"}}}));
    let label = "agones.dev/safe-to-evict";
    let budget =
        other(json!({"spec": {"selector": {"matchLabels": {label: "false"}, "matchExpressions": [{"key": label}]}}}));
    let binding =
        other(json!({"roleRef": {"name": "agones-sdk"}, "subjects": [{"name": "own"}, {"name": "agones-sdk"}]}));
    let result = converted(&[scaler("agones.dev/v1"), budget.clone(), binding.clone()]);
    assert_eq!(result.objects, [scaler("carrier.ocgi.dev/v1alpha1"), budget, binding]);
    let noted =
        "spec.scaleTargetRef spec.selector.matchExpressions[0] spec.selector.matchLabels roleRef.name subjects[1].name";
    assert_eq!(fields(&result.notes), noted);
}
