//! Standalone servers.

use flattop::api::{GameServer, Object, Pod, server::State};
use serde_json::{Value, json};

use crate::harness::{checks, merged, nodes::Nodes, plane::Plane, pod_template, range, server, squad};

#[tokio::test]
async fn applying_again_changes_nothing() {
    let (plane, _leader, _nodes) = Plane::running(2).await;
    let ports = json!([{"portPolicy": "Dynamic", "containerPortRange": range(7000, 7002)}, {"containerPort": 1, "hostPort": 7777}]);
    for (name, apply) in [("client", "apply -f -"), ("server", "apply --server-side -f -")] {
        let kube = plane.kube.new_namespace(name).await;
        let spec = json!({"ports": [ports[0]], "counters": {"rooms": {"count": 1}}});
        let items = [server("one", spec.clone()), squad("arena", json!({"replicas": 1}), spec)];
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
        kube.kubectl(apply, &list).await.unwrap();
        kube.ready("one").await;
        kube.patch::<GameServer>(
            "one",
            json!({"spec": {"session": {"state": "Allocated"}, "current": {"counters": {"rooms": {"count": 2}}}}}),
        )
        .await;
        kube.wait("condition=RolledOut", "squad/arena").await;
        let before = kube.run("get gs,gss,squad,pods -o yaml").await;
        kube.kubectl(apply, &list).await.unwrap();
        assert_eq!(kube.run("get gs,gss,squad,pods -o yaml").await, before, "{apply}");
    }
}

#[tokio::test]
async fn a_server_that_cannot_start_shows_why_and_holds_up_no_other() {
    let plane = Plane::start().await;
    let (kube, _leader, _nodes) =
        (&plane.kube, plane.leader(&["--ports=7000-7009"]).await, Nodes::start(&plane.kube, 1).await);
    let container = |extra: Value| json!({"template": {"spec": {"containers": [merged::<Value>(json!({"name": "server", "image": "x"}), &extra)]}}});
    let cases = [
        ("typo", container(json!({"comand": ["run"]})), "PodRefused", "comand"),
        (
            "volume",
            container(json!({"volumeMounts": [{"name": "maps", "mountPath": "/maps"}]})),
            "PodRefused",
            "volumeMounts",
        ),
        ("type", container(json!({"env": "A=b"})), "PodRefused", "containers[0].env"),
        (
            "block",
            json!({"ports": [{"portPolicy": "Dynamic", "containerPortRange": range(1, 11)}]}),
            "NoPorts",
            "pool 7000-7009",
        ),
    ];
    for (name, spec, ..) in &cases {
        kube.apply(&server(name, spec.clone())).await;
    }
    kube.run("create serviceaccount default").await;
    kube.run("run stray --image x --labels carrier.ocgi.dev/gameserver=stray").await;
    for good in ["with.a.dot", &"a".repeat(63)] {
        kube.apply(&server(good, json!({}))).await;
        kube.ready(good).await;
    }
    for (name, _, reason, cause) in cases {
        let message = kube.not_ready(name, &[reason]).await;
        assert!(message.contains(cause), "{name}: {message}");
    }
    assert!(!kube.get::<Pod>("stray").await.is_deleting(), "a pod without an owner is left alone");
    kube.apply(&server("typo", json!({"template": pod_template("x", &[])}))).await;
    kube.ready("typo").await;
    let table = kube.run("get gs typo").await;
    assert_eq!(
        table.split_whitespace().take(8).collect::<Vec<_>>(),
        ["NAME", "STATE", "READY", "SESSION", "ADDRESS", "PORT", "NODE", "AGE"]
    );
}

#[tokio::test]
async fn ports_come_back_only_once_the_pod_has_gone() {
    let (plane, _leader, nodes) = Plane::running(1).await;
    let kube = &plane.kube;
    let port_of = async |name: &str| {
        kube.apply(&server(name, json!({}))).await;
        kube.ready(name).await.agones_ports()[0].1
    };
    assert_eq!(port_of("first").await, 10000);
    nodes.finish_deletions(false);
    kube.run("delete gs first --wait=false").await;
    kube.not_ready("first", &["Deleting"]).await;
    assert_eq!(port_of("second").await, 10001);
    nodes.finish_deletions(true);
    kube.gone::<GameServer>("first").await;
    assert_eq!(port_of("third").await, 10000);
}

#[tokio::test]
async fn what_went_while_no_controller_ran_is_noticed_and_replaced() {
    let (plane, mut leader, _nodes) = Plane::running(3).await;
    let kube = &plane.kube;
    kube.apply(&squad("arena", json!({"replicas": 2}), json!({}))).await;
    let members = kube.available(2).await;
    for name in ["lost", "deleted"] {
        kube.apply(&server(name, json!({}))).await;
        kube.ready(name).await;
    }
    assert!(leader.process.stop("TERM").await.success());
    kube.run(&format!("delete pod lost deleted {}", members[0].name())).await;
    kube.run("delete gs deleted --wait=false").await;
    kube.run(&format!("delete node {}", members[1].status().node_name)).await;

    let _leader = plane.leader(&[]).await;
    let lost = kube.when("lost", "to fail", |it: &GameServer| it.status().state == State::Failed).await;
    assert!(lost.conditions().is_true("PodDeleted") && !lost.is_ready());
    for name in ["deleted", members[0].name(), members[1].name()] {
        kube.gone::<GameServer>(name).await;
    }
    kube.available(2).await;
    kube.run("delete gs lost").await;
    checks::one_pod_each(kube, 2).await;
}
