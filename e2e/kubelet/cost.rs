use flattop::api::{
    Key, Node, Object,
    sizing::{ContainerSizing, MIB, Size},
};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};

use super::{NODES, Player, namespace};
use crate::harness::{
    GAME,
    kube::Kube,
    squad, until,
    usage::{self, API_SERVICE, recommended},
};

/// What the kubelets have measured, in the shape that metrics-server gives it.
async fn measure(kube: Kube, namespace: String) -> Vec<Value> {
    let mut records = Vec::new();
    for node in kube.within("").list::<Node>().await {
        let path = format!("/api/v1/nodes/{}/proxy/stats/summary?only_cpu_and_memory=true", node.name());
        let summary: Value = kube.cluster.get_path(&path).await.unwrap();
        for pod in summary["pods"].as_array().unwrap().iter().filter(|pod| pod["podRef"]["namespace"] == namespace) {
            let containers = pod["containers"].as_array().into_iter().flatten();
            let Some(game) = containers.into_iter().find(|it| it["name"] == "server") else { continue };
            let (cpu, memory) = (&game["cpu"]["usageNanoCores"], &game["memory"]["workingSetBytes"]);
            let containers =
                json!([{"name": "server", "usage": {"cpu": format!("{cpu}n"), "memory": memory.to_string()}}]);
            let record = json!({"metadata": {"name": pod["podRef"]["name"]}, "timestamp": game["cpu"]["time"], "containers": containers});
            records.extend((cpu.is_number() && memory.is_number()).then_some(record));
        }
    }
    records
}

#[tokio::test]
async fn a_recommendation_follows_real_use_rises_after_a_kill_and_outlives_the_controller() {
    let (_installation, kube) = (NODES.write().await, namespace("cost").await);
    let resources = json!({"requests": {"cpu": "500m", "memory": "100Mi"}, "limits": {"memory": "150Mi"}});
    let template = json!({"spec": {"containers": [{"name": "server", "image": GAME, "resources": resources}]}});
    let sizing = json!({"periodSeconds": 5, "learningSeconds": 8});
    kube.apply(&squad(
        "arena",
        json!({"replicas": 1, "sizing": sizing}),
        json!({"sdk": "Agones", "template": template}),
    ))
    .await;
    let player = Player::join(&kube.available(1).await[0]).await;
    for command in ["BURN 200", "HOLD 80", "ALLOCATE"] {
        player.say(command).await;
    }
    let (here, reader) = (player.socket.local_addr().unwrap().ip().to_string(), kube.clone());
    let _metrics = usage::serve(&kube, &here, move |namespace| measure(reader.clone(), namespace)).await;

    // The first figures may be from before the load.
    let is_near = |it: &ContainerSizing| {
        let recommendation = it.recommendation.as_ref().unwrap();
        let Size { cpu, memory } = recommendation.target.or(Size::default());
        recommendation.is_confident() && (200..=300).contains(&cpu) && (80 * MIB..=115 * MIB).contains(&memory)
    };
    let steady = recommended(&kube, "to get a recommendation near 200m and 80Mi", is_near).await;
    player.socket.send(b"HOLD 200").await.unwrap();
    let raised = recommended(&kube, "to count the kill", |it| it.checkpoint.oom_kills == 1).await;
    println!("200m and 80Mi gave {steady:?}, and after the kill {raised:?}");
    assert!(raised.memory >= 250 * MIB, "100Mi above the limit");

    let system = kube.within("flattop-system");
    let holder = async || {
        system.cluster.get::<Lease>(&Key::new("flattop-system", "flattop")).await.unwrap()?.spec?.holder_identity
    };
    let leader = holder().await.unwrap();
    system.run(&format!("delete pod {}", leader.split('_').next().unwrap())).await;
    until("a new leader", async || holder().await.filter(|it| !it.is_empty() && *it != leader)).await;
    // Only the new leader can write this, and no match has given it a sample.
    kube.edit_squad("arena", json!({"sizing": {"learningSeconds": 86_400}})).await;
    let kept = recommended(&kube, "to be judged again", |it| {
        !it.recommendation.as_ref().unwrap().is_confident() && it.checkpoint.oom_kills == 1
    });
    assert_eq!(kept.await, raised);

    kube.run(&format!("delete {API_SERVICE} squad/arena")).await;
    system.run("rollout status deployment/flattop --timeout 180s").await;
}
