//! The pod that a manifest gives, and the endpoint that comes of it.

use serde_json::{Value, json};

use super::Case;
use crate::{
    api::Object,
    controller::server::pod,
    fixtures::{self, range},
};

fn bound(ports: &Value, pod_spec: &Value) -> String {
    let case = Case::applied(json!({"ports": ports, "template": {"spec": pod_spec}}));
    let listed = case.manifest["spec"]["containers"][0]["ports"].as_array().cloned().unwrap_or_default();
    let text =
        |port: &Value| format!("{}>{}/{}", port["hostPort"], port["containerPort"], port["protocol"].as_str().unwrap());
    listed.iter().map(text).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_mix_of_ports_is_bound() {
    let dynamic = |port: u16| json!({"portPolicy": "Dynamic", "containerPort": port});
    let block = |first, last| json!({"portPolicy": "Dynamic", "containerPortRange": range(first, last)});
    let fixed = json!({"portPolicy": "Static", "containerPort": 7000, "hostPort": 7777});
    let balanced = json!({"portPolicy": "LoadBalancer", "containerPort": 8000});
    let fixed_block =
        json!({"portPolicy": "Static", "containerPortRange": range(8000, 8001), "hostPortRange": range(30000, 30001)});
    let cases = [
        ("a range pairs in order", json!([block(7000, 7002)]), "10000>7000/UDP 10001>7001/UDP 10002>7002/UDP"),
        ("Static beside LoadBalancer", json!([fixed, balanced]), "7777>7000/UDP"),
        ("Static before Dynamic", json!([fixed, dynamic(7001)]), "7777>7000/UDP 10000>7001/UDP"),
        (
            "Static range stays",
            json!([block(7000, 7001), fixed_block]),
            "10000>7000/UDP 10001>7001/UDP 30000>8000/UDP 30001>8001/UDP",
        ),
        ("each range has its own block", json!([block(1, 1), block(5, 6)]), "10000>1/UDP 10001>5/UDP 10002>6/UDP"),
        ("single and range", json!([dynamic(1), block(5, 6)]), "10000>1/UDP 10001>5/UDP 10002>6/UDP"),
        ("LoadBalancer before Dynamic", json!([balanced, dynamic(7000)]), "10000>7000/UDP"),
        ("a host port implies Static", json!([{"containerPort": 7000, "hostPort": 7777}]), "7777>7000/UDP"),
        ("no policy is LoadBalancer", json!([{"containerPort": 7000}]), ""),
        (
            "Dynamic avoids its own Static",
            json!([dynamic(1), {"containerPort": 2, "hostPort": 10000}]),
            "10001>1/UDP 10000>2/UDP",
        ),
    ];
    for (name, ports, expected) in cases {
        assert_eq!(bound(&ports, &json!({})), expected, "{name}");
    }
}

#[test]
fn every_policy_works_with_every_protocol() {
    let policies = [
        (json!({"portPolicy": "Static", "containerPort": 7000, "hostPort": 7777}), Some("7777>7000")),
        (json!({"portPolicy": "Dynamic", "containerPort": 7000}), Some("10000>7000")),
        (json!({"portPolicy": "Passthrough"}), Some("10000>10000")),
        (json!({"portPolicy": "LoadBalancer", "containerPort": 7000}), None),
        (json!({"portPolicy": "None", "containerPort": 7000}), None),
    ];
    for (port, pair) in policies {
        for (protocol, listed) in [("UDP", &["UDP"][..]), ("TCP", &["TCP"]), ("TCPUDP", &["UDP", "TCP"])] {
            let port: Value = fixtures::merged(port.clone(), &json!({"protocol": protocol}));
            let expected: Vec<_> = listed.iter().filter_map(|wire| Some(format!("{}/{wire}", pair?))).collect();
            assert_eq!(bound(&json!([port]), &json!({})), expected.join(" "), "{port}");
        }
    }
}

#[test]
fn a_port_is_declared_by_the_container_that_it_names_and_known_to_all() {
    let port = |name: &str, inside: u16| json!({"name": name, "container": name, "portPolicy": "Dynamic", "containerPort": inside});
    let pod = json!({
        "containers": [{"name": "server", "image": "x"}, {"name": "voice", "image": "x"}],
        "initContainers": [{"name": "proxy", "image": "x", "restartPolicy": "Always"}, {"name": "fetch", "image": "x"}],
    });
    let ports = [port("voice", 1), port("proxy", 2), port("fetch", 3), port("absent", 4)];
    let spec = &Case::applied(json!({"ports": ports, "template": {"spec": pod}})).manifest["spec"];
    let containers = ["containers", "initContainers"].into_iter().flat_map(|list| spec[list].as_array().unwrap());
    for (container, expected) in containers.zip([&[3, 4][..], &[1], &[2], &[]]) {
        let declared = container["ports"].as_array().into_iter().flatten().map(|port| port["containerPort"].clone());
        assert_eq!(declared.collect::<Value>(), json!(expected), "{container}");
        assert_eq!(container["env"][1], json!({"name": "FLATTOP_HOST_PORT_VOICE", "value": "10000"}));
    }
}

#[test]
fn agones_clients_see_tcpudp_as_two_names_with_one_number() {
    let both = json!({"name": "game", "portPolicy": "Passthrough", "protocol": "TCPUDP"});
    let spec = json!({"ports": [both, {"name": "query", "portPolicy": "Dynamic", "containerPort": 1}]});
    let expected = [("game-tcp", 10000), ("query", 10001), ("game-udp", 10000)].map(|(name, port)| (name.into(), port));
    assert_eq!(Case::applied(spec.clone()).server.agones_ports(), expected);
    assert_eq!(Case::running(spec).server.agones_ports(), expected);
}

#[test]
fn naming_the_default_pool_or_a_container_is_no_new_revision_but_another_pool_is() {
    let hash = |more: Value| {
        let port: Value = fixtures::merged(json!({"portPolicy": "Passthrough"}), &more);
        fixtures::squad(json!({"template": {"spec": {"ports": [port]}}})).spec.template.hash()
    };
    assert_eq!(hash(json!({"pool": "default", "container": "voice"})), hash(json!({})));
    assert_ne!(hash(json!({"pool": "voice"})), hash(json!({})));
}

#[test]
fn on_the_host_network_the_game_listens_on_the_assigned_port() {
    let ports = json!([{"name": "game", "portPolicy": "Dynamic", "containerPort": 7654}]);
    let case = Case::running(json!({"ports": ports, "template": {"spec": {"hostNetwork": true}}}));
    assert_eq!(bound(&ports, &json!({"hostNetwork": true})), "10000>10000/UDP");
    assert_eq!(
        case.manifest["spec"]["containers"][0]["env"][0],
        json!({"name": "FLATTOP_PORT_GAME", "value": "10000"})
    );
    let listed = json!({"name": "game", "containerPort": 10000, "externalPort": 10000, "protocol": "UDP"});
    assert_eq!(case.status()["loadBalancerStatus"]["ingress"], json!([{"ip": "10.0.0.5", "ports": [listed]}]));
}

#[test]
fn players_dial_the_annotation_then_the_external_address_then_the_internal_one() {
    let both = json!([{"type": "InternalIP", "address": "10.0.0.5"}, {"type": "ExternalIP", "address": "203.0.113.5"}]);
    let annotations = json!({"carrier.ocgi.dev/external-address": "eu1.example.com"});
    let cases = [
        (json!({}), "10.0.0.5"),
        (json!({"status": {"addresses": both}}), "203.0.113.5"),
        (json!({"status": {"addresses": both}, "metadata": {"annotations": annotations}}), "eu1.example.com"),
    ];
    let mut case = Case::running(json!({"ports": [{"name": "game", "portPolicy": "Dynamic", "containerPort": 7654}]}));
    for (node, address) in cases {
        case.node = Some(fixtures::node(node));
        case.settle();
        assert_eq!(
            case.status()["endpoint"],
            json!({"address": address, "ports": [{"name": "game", "port": 10000, "protocol": "UDP"}]})
        );
        assert_eq!(case.status()["loadBalancerStatus"]["ingress"][0]["ip"], address);
    }
}

#[test]
fn a_load_balancer_port_waits_for_an_outside_controller_and_keeps_what_it_wrote() {
    let mut case = Case::running(json!({"ports": [{"name": "game", "containerPort": 7654}]}));
    assert_eq!(case.server.conditions().denied("Reachable").unwrap().reason, "AwaitingLoadBalancer");
    let written =
        json!({"ingress": [{"ip": "198.51.100.1", "ports": [{"containerPort": 7654, "externalPort": 30001}]}]});
    case.server.status_mut().load_balancer_status = serde_json::from_value(written.clone()).unwrap();
    case.settle();
    assert_eq!(case.status()["loadBalancerStatus"], written);
    assert_eq!(
        (&case.status()["endpoint"]["address"], case.server.agones_ports()),
        (&json!("198.51.100.1"), vec![("game".into(), 30001)])
    );
}

#[test]
fn the_pod_has_the_servers_metadata_under_the_templates_under_ours() {
    let declared = json!({"labels": {"app": "x", "carrier.ocgi.dev/role": "other"}, "annotations": {"note": "kept"}});
    let server = fixtures::server(json!({"template": {"metadata": declared}})).edited(|server| {
        server.set_label("app", "overlaid");
        server.set_label("team", "red");
    });
    let metadata = &pod::build(&server, "").unwrap().manifest["metadata"];
    let labels =
        ["app", "team", "carrier.ocgi.dev/role", "carrier.ocgi.dev/gameserver"].map(|key| &metadata["labels"][key]);
    assert_eq!(labels, ["x", "red", "gameserver", "one"]);
    assert_eq!([&metadata["annotations"]["note"], &metadata["annotations"]["carrier.ocgi.dev"]], ["kept", "v1alpha1"]);
}

#[test]
fn affinity_and_tolerations_are_added_to_the_users_own() {
    const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
    let own = json!({"affinity": {"podAffinity": {PREFERRED: [{"weight": 1}]}}, "tolerations": [{"key": "gpu"}]});
    for (scheduling, attracting, repelling) in [("MostAllocated", 2, 0), ("LeastAllocated", 1, 1), ("Default", 1, 0)] {
        let spec = &Case::applied(json!({"scheduling": scheduling, "template": {"spec": own}})).manifest["spec"];
        let terms = |kind: &str| spec["affinity"][kind][PREFERRED].as_array().map_or(0, Vec::len);
        assert_eq!((terms("podAffinity"), terms("podAntiAffinity")), (attracting, repelling), "{scheduling}");
        let tolerated: Vec<_> = spec["tolerations"].as_array().unwrap().iter().map(|it| &it["key"]).collect();
        assert_eq!(tolerated, ["gpu", "node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"]);
    }
}

#[test]
fn adopting_twice_changes_nothing() {
    let server = Case::applied(json!({})).server;
    assert_eq!(server.edited(crate::api::GameServer::adopt), server);
    assert_eq!(server.metadata.finalizers.unwrap(), ["carrier.ocgi.dev"]);
}

#[test]
fn the_token_is_in_the_sidecar_alone() {
    let spec = &Case::applied(json!({"sdk": "Agones"})).manifest["spec"];
    assert_eq!(
        [&spec["serviceAccountName"], &spec["automountServiceAccountToken"]],
        [&json!("carrier-sdk"), &json!(false)]
    );
    assert_eq!(spec["containers"][0]["volumeMounts"], Value::Null);
    assert_eq!(spec["initContainers"][0]["volumeMounts"][0]["name"], spec["volumes"][0]["name"]);
    assert_eq!([&spec["initContainers"][0]["restartPolicy"], &spec["restartPolicy"]], ["Always", "Never"]);
}

#[test]
fn a_readable_annotation_sets_the_sidecars_requests() {
    let annotations = json!({"carrier.ocgi.dev/sdkserver-cpu": "200m", "carrier.ocgi.dev/sdkserver-memory": "lots"});
    let case = Case::applied(json!({"sdk": "Carrier", "template": {"metadata": {"annotations": annotations}}}));
    assert_eq!(
        case.manifest["spec"]["initContainers"][0]["resources"]["requests"],
        json!({"cpu": "200m", "memory": "16Mi"})
    );
}

#[test]
fn on_the_host_network_sdk_ports_come_from_the_pool_unless_they_are_fixed() {
    let case = Case::applied(
        json!({"sdk": "Agones", "sdkServer": {"httpPort": 9358}, "template": {"spec": {"hostNetwork": true}}}),
    );
    let declared: Vec<_> = case.manifest["spec"]["initContainers"][0]["ports"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| &it["hostPort"])
        .collect();
    assert_eq!(declared, [10000, 9358]);
    assert_eq!(
        case.manifest["spec"]["containers"][0]["env"][0],
        json!({"name": "AGONES_SDK_GRPC_PORT", "value": "10000"})
    );
}

#[test]
fn a_field_of_the_wrong_type_is_named() {
    let server = fixtures::server(json!({"template": {"spec": {"tolerations": "all"}}}));
    assert!(pod::build(&server, "").err().unwrap().starts_with("spec.template.spec.tolerations: "));
}
