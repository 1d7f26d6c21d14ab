//! Autoscaling with a real allocator and real webhooks.

use flattop::api::Squad;
use futures::future::join_all;
use serde_json::{Value, json};

use crate::harness::{
    checks,
    http::Webhooks,
    matchmaker::{Matchmaker, from_squad},
    merged,
    plane::Plane,
    squad,
};

#[tokio::test]
async fn waiting_requests_wake_a_squad_to_exactly_their_number() {
    let (plane, leader, _nodes) = Plane::running(2).await;
    let kube = &plane.kube;
    let labelled =
        json!({"autoscale": {"buffer": 0, "maxReplicas": 50}, "template": {"metadata": {"labels": {"mode": "duel"}}}});
    kube.apply(&squad("arena", labelled, json!({"sdk": "Agones"}))).await;
    kube.wait("condition=RolledOut", "squad/arena").await;
    let caller = Matchmaker::with_token(kube, leader.allocator_port).await;
    let requests = [
        from_squad("arena"),
        json!({"namespace": "games", "gameServerSelectors": [{"matchLabels": {"mode": "duel"}}]}),
    ];
    let given = join_all((0..20).map(|index| caller.grpc(&requests[index % 2], &[("flattop-wait", "120s")]))).await;
    checks::all_different(&given.into_iter().map(|reply| reply.unwrap().game_server_name).collect::<Vec<_>>());
    kube.wait("jsonpath={.status.allocatedReplicas}=20", "squad/arena").await;
    checks::one_pod_each(kube, 20).await;
    assert_eq!(kube.get::<Squad>("arena").await.metadata.generation, Some(1), "the spec is never written");
}

#[tokio::test]
async fn a_webhook_is_asked_in_agones_json_when_an_allocation_happens() {
    let (plane, leader, _nodes) = Plane::running(1).await;
    let kube = &plane.kube;
    let answer = |path: &str, request: &Value| match path {
        "good" => {
            json!({"response": {"scale": true, "replicas": request["status"]["allocatedReplicas"].as_u64().unwrap() + 2}})
        }
        _ => json!({}),
    };
    let hooks = Webhooks::serve("127.0.0.1", answer).await;
    let rule = |name: &str| json!({"name": name, "webhook": {"url": format!("http://127.0.0.1:{}/{name}", hooks.port), "periodSeconds": 3600}});
    let autoscale = json!({"autoscale": {"rules": [rule("broken"), rule("good")], "maxReplicas": 9}});
    kube.apply(&squad("arena", autoscale, json!({"counters": {"rooms": {"capacity": 4}}}))).await;
    kube.available(2).await;
    let request = merged(from_squad("arena"), &json!({"counters": {"rooms": {"action": "Increment", "amount": 1}}}));
    Matchmaker::with_token(kube, leader.allocator_port).await.grpc(&request, &[("flattop-wait", "60s")]).await.unwrap();
    kube.wait("jsonpath={.status.readyReplicas}=3", "squad/arena").await;

    let asked = hooks.requests("good").pop().unwrap();
    assert_eq!([&asked["name"], &asked["namespace"]], ["arena", "games"]);
    assert_eq!(
        asked["status"]["counters"]["rooms"],
        json!({"count": 1, "capacity": 8, "allocatedCount": 1, "allocatedCapacity": 4})
    );
    let status = kube.get::<Squad>("arena").await.status.unwrap();
    assert_eq!(status.autoscale.unwrap().rule, "good");
    assert!(status.conditions.denied("Autoscaling").unwrap().message.starts_with("broken: "));
}
