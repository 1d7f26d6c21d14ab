use serde_json::json;

use super::{World, crash};
use crate::{
    api::{
        Condition, Object, condition::stored_time, names::annotation::DELETION_COST, server::Withdrawal, set::Template,
    },
    fixtures::{self, at},
};

fn gated(replicas: u32) -> World {
    World::new(json!({"replicas": replicas, "template": {"spec": {"deletableGates": ["empty"]}}}))
}

#[test]
fn the_lowest_readable_cost_leaves_first() {
    for (costs, survivors) in [
        (["30", "10", "20"], ["gs-001", "gs-003"]),
        (["abc", "5", "+1"], ["gs-001", "gs-003"]),
        (["01", "", "9"], ["gs-001", "gs-002"]),
        (["0", "1", "-1"], ["gs-001", "gs-002"]),
    ] {
        let mut world = World::new(json!({"replicas": 3}));
        world.servers.iter_mut().zip(costs).for_each(|(server, cost)| server.annotate(DELETION_COST, cost));
        assert_eq!(world.edit(json!({"replicas": 2})).settle().names(), survivors, "{costs:?}");
    }
}

#[test]
fn packing_empties_the_node_that_has_fewest_servers_now() {
    let mut world = World::new(json!({"replicas": 5}));
    for (server, node) in world.servers.iter_mut().zip(["a", "a", "b", "b", "b"]) {
        server.status_mut().node_name = node.into();
    }
    world.servers.truncate(3);
    assert_eq!(world.edit(json!({"replicas": 2})).settle().names(), ["gs-001", "gs-002"]);
}

#[test]
fn without_packing_the_oldest_leaves() {
    let mut world = World::new(json!({"replicas": 2, "scheduling": "LeastAllocated"}));
    world.server("gs-001").metadata.creation_timestamp = Some(stored_time(at(5)));
    assert_eq!(world.edit(json!({"replicas": 1})).settle().names(), ["gs-001"]);
}

#[test]
fn starting_servers_leave_before_ready_ones_and_matches_are_only_told() {
    let mut world = World::new(json!({"replicas": 3}));
    world.allocate(2).edit(json!({"replicas": 5})).settle();
    assert_eq!(world.edit(json!({"replicas": 3})).settle().summary(), "game:1 2 busy 1 ready");
    assert_eq!(world.edit(json!({"replicas": 1})).run().summary(), "game:1 1 busy 1 told");
    assert_eq!(world.end_matches().run().summary(), "game:1 1 ready");
}

#[test]
fn a_gated_server_stays_until_its_game_releases_it() {
    let mut world = gated(2);
    assert_eq!(world.edit(json!({"replicas": 1})).run().summary(), "game:1 1 ready 1 told");
    fixtures::report(world.server("gs-001"), "empty", true);
    assert_eq!(world.run().names(), ["gs-002"]);
}

#[test]
fn a_server_that_retires_unasked_is_replaced_even_while_the_squad_grows() {
    let mut world = gated(2);
    world.server("gs-001").status_mut().conditions.set(Condition::new("empty", true), at(60));
    assert_eq!(world.edit(json!({"replicas": 3})).settle().names(), ["gs-002", "gs-003", "gs-004"]);
}

#[test]
fn a_game_that_shuts_down_as_it_starts_is_a_broken_build() {
    let mut world = World::new(json!({"replicas": 0}));
    world.edit(json!({"replicas": 1})).settle().boot();
    let now = at(world.now);
    world.servers[0].status_mut().conditions.set(Condition::new("ShutdownRequested", true), now);
    assert_eq!((world.settle().made, &*world.condition("ReplicaFailure").unwrap().reason), (1, "GameQuit"));
}

#[test]
fn a_drained_squad_starts_no_server() {
    let mut world = gated(2);
    world.squad.annotate("carrier.ocgi.dev/drain", true);
    fixtures::report(world.server("gs-001"), "empty", true);
    assert_eq!(world.run().names(), ["gs-002"]);
}

#[test]
fn exclude_constraints_starts_a_replacement_while_a_server_drains() {
    let mut world = gated(2);
    world.server("gs-001").withdraw(Withdrawal::NodeDraining, at(0));
    assert_eq!(world.run().summary(), "game:1 1 ready 1 told");
    assert_eq!(world.edit(json!({"excludeConstraints": true})).run().summary(), "game:1 2 ready 1 told");
}

#[test]
fn settings_reach_the_set_without_a_rollout() {
    let mut world = World::new(json!({"replicas": 1}));
    world.edit(json!({"scheduling": "Default", "excludeConstraints": true})).run();
    let spec = json!(world.sets[0].spec);
    assert_eq!((world.made, &spec["scheduling"], &spec["excludeConstraints"]), (1, &json!("Default"), &json!(true)));
}

#[test]
fn members_get_the_selectors_labels_and_no_bookkeeping() {
    let mut world = World::new(json!({"replicas": 0, "selector": {"matchLabels": {"app": "x"}}}));
    world.squad.annotate("kubectl.kubernetes.io/last-applied-configuration", "{}");
    world.squad.annotate("team", "red");
    let server = world.edit(json!({"replicas": 3})).run().servers[0].clone();
    assert_eq!((world.made, server.label("app"), server.label("agones.dev/fleet")), (3, Some("x"), Some("arena")));
    assert_eq!(
        json!(server.metadata.annotations),
        json!({"carrier.ocgi.dev": "carrier.ocgi.dev/v1alpha1", "team": "red"})
    );
}

#[test]
fn growth_never_passes_the_target_while_servers_fail() {
    let mut world = World::new(json!({"replicas": 0}));
    world.edit(json!({"replicas": 500}));
    for round in 0..30 {
        world.pass();
        assert!(world.count(|server| !server.is_leaving()) <= 500);
        if let Some(server) = world.servers.last_mut().filter(|_| round < 10) {
            crash(server, at(world.now));
        }
        world.boot().now += 10;
    }
    assert_eq!(world.run().count(crate::api::GameServer::is_available), 500);
}

#[test]
fn a_refused_pod_stops_growth_and_is_named_until_it_is_accepted() {
    let mut world = World::new(json!({"replicas": 0}));
    world.edit(json!({"replicas": 1})).settle();
    let refusal = Condition::new("PodReady", false).because("PodRefused", "exceeded quota: pods");
    world.servers[0].status_mut().conditions.set(refusal, at(0));
    assert_eq!(world.edit(json!({"replicas": 100})).settle().made, 1);
    assert_eq!(world.condition("ReplicaFailure").unwrap().message, "gs-001: exceeded quota: pods");
    assert_eq!((world.run().made, world.condition("ReplicaFailure")), (100, None));
}

#[test]
fn a_deleted_squad_keeps_its_finalizer_until_its_matches_end() {
    let mut world = World::new(json!({"replicas": 3}));
    world.allocate(1).squad.metadata.deletion_timestamp = Some(stored_time(at(0)));
    assert_eq!((&*world.run().summary(), world.squad.has_our_finalizer()), ("game:1 1 told", true));
    world.end_matches().run();
    assert_eq!((world.sets.len(), world.squad.has_our_finalizer()), (0, false));
}

fn hash(spec: &serde_json::Value) -> String {
    serde_json::from_value::<Template>(json!({"spec": spec})).unwrap().hash()
}

#[test]
fn the_template_hash_is_pinned_and_ignores_spelling() {
    let plain = json!({
        "ports": [{"containerPort": 7000, "hostPort": 7777}],
        "template": {"spec": {"containers": [{"name": "server", "image": "game:1", "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}}}]}},
    });
    let container = json!({"image": "game:1", "name": "server", "env": [], "resources": {"requests": {"memory": "1024Mi", "cpu": 0.5}, "limits": {}}});
    let verbose = json!({
        "template": {"metadata": {"creationTimestamp": null}, "spec": {"dnsPolicy": "ClusterFirst", "hostNetwork": false, "containers": [container]}},
        "ports": [{"portPolicy": "Static", "protocol": "UDP", "containerPort": 7000, "hostPort": 7777}],
        "health": {"periodSeconds": 5}, "sdk": "Carrier", "scheduling": "Default", "readinessGates": [],
    });
    assert_eq!([hash(&plain), hash(&verbose)], ["4rmvvgpdmz"; 2], "a changed hash rolls every Squad in every cluster");
    for change in [
        json!({"sdk": "Agones"}),
        json!({"counters": {"rooms": {}}}),
        json!({"template": {"metadata": {"labels": {"a": ""}}}}),
    ] {
        assert_ne!(hash(&fixtures::merged(plain.clone(), &change)), hash(&plain), "{change}");
    }
}
