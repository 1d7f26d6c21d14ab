//! Servers behind a Service of their own, or behind an outside controller.

use flattop::api::{GameServer, Object, Squad};
use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};

use crate::harness::{
    matchmaker::{Matchmaker, from_squad},
    merged,
    plane::Plane,
    range, server, squad, until,
};

fn behind(service: Value) -> Value {
    json!({"service": service, "ports": [{"name": "game", "containerPort": 7654}]})
}

#[tokio::test]
async fn a_server_is_handed_out_at_its_load_balancer_which_goes_with_it() {
    let (plane, leader, _nodes) = Plane::running(1).await;
    let (kube, matchmaker) = (&plane.kube, Matchmaker::with_token(&plane.kube, leader.allocator_port).await);
    let before = plane.writes().await;
    kube.apply(&server("plain", json!({}))).await;
    kube.ready("plain").await;
    kube.run("delete gs plain").await;
    assert_eq!(plane.writes().await.since(&before).of("services"), 0);

    let request =
        json!({"type": "LoadBalancer", "loadBalancerClass": "example.com/lb", "annotations": {"tier": "edge"}});
    kube.apply(&squad("arena", json!({"replicas": 1}), behind(request))).await;
    let name = kube.servers_when("a server", |all| all.len() == 1).await[0].name().to_owned();
    assert!(kube.not_ready(&name, &["AwaitingLoadBalancer"]).await.contains(&name));
    assert_eq!(matchmaker.rest(&from_squad("arena"), &[]).await.0, 429);
    let named = async || kube.flattop("rollout status arena --watch=false").await.err().filter(|it| it.contains(&name));
    assert!(until("the rollout to name the balancer", named).await.contains("AwaitingLoadBalancer"));
    let service = kube.get::<Service>(&name).await;
    assert_eq!(service.annotation("tier"), Some("edge"));
    assert_eq!(service.spec.unwrap().load_balancer_class.unwrap(), "example.com/lb");

    kube.patch_status::<Service>(&name, json!({"loadBalancer": {"ingress": [{"hostname": "one.lb.test"}]}})).await;
    assert_eq!(kube.ready(&name).await.status().load_balancer_status.as_ref().unwrap().domain, "one.lb.test");
    let granted = matchmaker.grpc(&from_squad("arena"), &[("flattop-wait", "1m")]).await.unwrap();
    assert_eq!((&*granted.address, granted.ports[0].port), ("one.lb.test", 7654));

    // The match keeps its way in through a scale-down. No garbage collector runs here.
    kube.edit_squad("arena", json!({"replicas": 0})).await;
    kube.when(&name, "to be surplus", GameServer::is_out_of_service).await;
    assert!(!kube.get::<Service>(&name).await.is_deleting());
    kube.set_session(&name, None).await;
    kube.gone::<GameServer>(&name).await;
    assert!(kube.list::<Service>().await.is_empty());
}

#[tokio::test]
async fn an_outside_controllers_endpoint_is_handed_out_the_same_way() {
    let (plane, leader, _nodes) = Plane::running(1).await;
    let (kube, matchmaker) = (&plane.kube, Matchmaker::with_token(&plane.kube, leader.allocator_port).await);
    kube.apply(&squad("arena", json!({"replicas": 1}), behind(Value::Null))).await;
    let is_waiting = |all: &[GameServer]| all.iter().any(|it| it.conditions().denied("Reachable").is_some());
    let name = kube.servers_when("a server without an endpoint", is_waiting).await[0].name().to_owned();
    assert_eq!(matchmaker.rest(&from_squad("arena"), &[]).await.0, 429);

    let written =
        json!({"ingress": [{"ip": "198.51.100.7", "ports": [{"containerPort": 7654, "externalPort": 4000}]}]});
    kube.patch_status::<GameServer>(&name, json!({"loadBalancerStatus": written})).await;
    let granted = matchmaker.grpc(&from_squad("arena"), &[("flattop-wait", "1m")]).await.unwrap();
    assert_eq!((&*granted.address, granted.ports[0].port), ("198.51.100.7", 4000));
    assert_eq!(json!(kube.get::<GameServer>(&name).await.status().load_balancer_status), written);
    assert!(kube.list::<Service>().await.is_empty());
}

#[tokio::test]
async fn a_service_that_cannot_be_made_shows_why_and_a_deleted_one_comes_back() {
    let (plane, _leader, _nodes) = Plane::running(1).await;
    let (kube, node_port) = (&plane.kube, behind(json!({"type": "NodePort"})));
    kube.run("create service clusterip lobby --tcp 80").await;
    kube.apply(&server("lobby", node_port.clone())).await;
    assert!(kube.not_ready("lobby", &["ServiceRefused"]).await.contains("already exists"));
    kube.run("delete service lobby").await;
    kube.ready("lobby").await;

    kube.apply(&server("1v1.eu", node_port.clone())).await;
    let name = kube.ready("1v1.eu").await.service_key().unwrap().name;
    kube.run(&format!("delete service {name}")).await;
    let again = kube.when(&name, "to be made again", |_: &Service| true).await.spec.unwrap().ports.unwrap();
    let dials_it = |server: &GameServer| {
        server.is_ready() && again[0].node_port == server.agones_ports().first().map(|(_, port)| (*port).into())
    };
    kube.when("1v1.eu", "to publish its new port", dials_it).await;

    let refused = behind(json!({"type": "LoadBalancer", "loadBalancerClass": "not a class"}));
    kube.apply(&squad("arena", json!({"replicas": 1}), refused)).await;
    let failure = async || kube.get::<Squad>("arena").await.status?.conditions.get("ReplicaFailure").cloned();
    assert!(until("the Squad to show it", failure).await.message.contains("loadBalancerClass"));

    let with_a_range = merged(node_port, &json!({"ports": [{"containerPortRange": range(7000, 7001)}]}));
    for (name, spec, message) in [
        ("new", json!({"service": {"type": "NodePort"}}), "spec.service: Invalid value"),
        ("new", with_a_range, "node ports are not contiguous"),
        ("new", behind(json!({"type": "ClusterIP"})), "service.type"),
        ("new", behind(json!({"type": "NodePort", "loadBalancerClass": "a"})), "service.loadBalancerClass"),
        ("new", behind(json!({"type": "NodePort", "annotations": {"a b": ""}})), "service.annotations"),
        ("lobby", behind(json!({"type": "LoadBalancer"})), "cannot change"),
    ] {
        let error = kube.try_apply(&server(name, spec)).await.unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}
