use serde_json::{Value, json};

use super::World;
use crate::{
    api::GameServer,
    fixtures::{self, at},
};

fn scaled(autoscale: &Value) -> World {
    let autoscale: Value = fixtures::merged(json!({"maxReplicas": 100, "scaleDownDelaySeconds": 0}), autoscale);
    let tallies = json!({"counters": {"rooms": {"capacity": 4}}, "lists": {"players": {"capacity": 10}}});
    World::new(json!({"autoscale": autoscale, "template": {"spec": tallies}}))
}

fn decided_by(world: &World) -> &str {
    &world.squad.status.as_ref().unwrap().autoscale.as_ref().unwrap().rule
}

#[test]
fn a_buffer_is_kept_within_the_bounds() {
    let cases = [
        (json!({"buffer": 5}), 3, 8),
        (json!({"buffer": 0, "minReplicas": 3}), 3, 3),
        (json!({"buffer": "20%", "minReplicas": 9}), 9, 12),
        (json!({"buffer": 5, "maxReplicas": 6}), 4, 6),
    ];
    for (autoscale, allocated, replicas) in cases {
        assert_eq!(scaled(&autoscale).allocate(allocated).run().servers.len(), replicas, "{autoscale}");
    }
}

#[test]
fn a_new_squad_has_its_replicas_until_a_rule_decides() {
    let later = json!({"name": "launch", "buffer": 9, "schedule": {"start": at(3600)}});
    for (autoscale, made) in
        [(json!({"rules": [later], "maxReplicas": 9}), 3), (json!({"buffer": 1, "maxReplicas": 9}), 1)]
    {
        assert_eq!(World::new(json!({"replicas": 3, "autoscale": autoscale})).made, made, "{autoscale}");
    }
}

#[test]
fn waiting_requests_wake_a_squad_from_zero() {
    for policy in [json!({"buffer": 0}), json!({"buffer": "50%"}), json!({"list": {"key": "players", "buffer": 0}})] {
        let mut world = scaled(&policy);
        assert_eq!(world.made, 0);
        world.waiting = 1;
        assert_eq!(world.run().summary(), "game:1 1 ready", "{policy}");
    }
}

#[test]
fn a_stale_replica_count_does_not_collapse_the_pool_during_a_rollout() {
    let mut world = scaled(&json!({"buffer": 5}));
    world
        .edit(json!({"replicas": 2, "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 1}}}))
        .ship("game:2");
    for _ in 0..10 {
        assert!(world.step().count(GameServer::is_available) >= 4, "{}", world.summary());
    }
    assert_eq!((&*world.summary(), world.squad.spec.replicas), ("game:2 5 ready", 2));
}

#[test]
fn a_rollout_finishes_though_some_server_is_always_starting() {
    for strategy in [json!({}), json!({"type": "CanaryUpdate", "canaryUpdate": {"threshold": "100%"}})] {
        let mut world = scaled(&json!({"buffer": 4}));
        world.edit(json!({"strategy": strategy})).ship("game:2");
        for _ in 0..6 {
            fixtures::allocate(world.settle().boot().servers.iter_mut().rfind(|it| it.is_available()).unwrap());
            world.now += 10;
        }
        assert_eq!(world.settle().summary(), "game:2 6 busy 3 ready 1 starting", "{strategy}");
        assert!(world.holds("RolledOut"), "{strategy}");
    }
}

#[test]
fn the_end_of_a_match_starts_no_replacement() {
    let mut world = scaled(&json!({"buffer": 2, "scaleDownDelaySeconds": 60}));
    world.allocate(1).run().servers.remove(0);
    assert_eq!(world.run().names(), ["gs-002", "gs-003"]);
    assert_eq!(world.made, 3);
}

#[test]
fn a_surplus_stays_for_the_delay() {
    let mut world = scaled(&json!({"buffer": 2, "scaleDownDelaySeconds": 60}));
    world.allocate(2).run().now += 600;
    world.end_matches().settle().now += 59;
    assert_eq!(
        (world.settle().servers.len(), &*world.condition("Autoscaling").unwrap().reason),
        (4, "ScaleDownDelayed")
    );
    world.now += 1;
    assert_eq!(world.settle().servers.len(), 2);
}

#[test]
fn finished_servers_never_fill_the_maximum() {
    let mut world = scaled(&json!({"buffer": 2, "maxReplicas": 4}));
    for _ in 0..5 {
        let finished =
            world.allocate(2).run().servers.iter_mut().filter(|it| it.spec.session.is_some() && !it.is_finished());
        finished.for_each(|server| fixtures::report(server, "ShutdownRequested", true));
    }
    assert_eq!(world.run().count(GameServer::is_available), 2);
}

#[test]
fn room_in_a_counter_is_kept_within_the_capacity_bounds() {
    let cases = [
        (json!({"buffer": 6}), 3),
        (json!({"buffer": "50%", "minCapacity": 4}), 2),
        (json!({"buffer": 1, "minCapacity": 17}), 5),
        (json!({"buffer": 50, "maxCapacity": 13}), 3),
    ];
    for (policy, replicas) in cases {
        let mut world = scaled(&json!({"counter": fixtures::merged::<Value>(json!({"key": "rooms"}), &policy)}));
        world.allocate(1).servers[0].spec.counter_mut("rooms").unwrap().add(4);
        assert_eq!(world.run().servers.len(), replicas, "{policy}");
    }
}

#[test]
fn room_on_servers_that_cannot_go_does_not_make_the_size_swing() {
    let mut world = scaled(&json!({"list": {"key": "players", "buffer": 35}}));
    world.allocate(3).servers.iter_mut().take(3).for_each(|server| server.spec.list_mut("players").unwrap().add("ada"));
    world.edit(json!({"autoscale": {"list": {"buffer": 5}}})).run();
    assert_eq!((&*world.run().summary(), world.made), ("game:1 3 busy", 4));
}

#[test]
fn the_first_rule_that_is_active_and_does_not_fail_decides() {
    let rules = json!([
        {"name": "launch", "schedule": {"start": at(1000), "end": at(2000)}, "buffer": 9},
        {"name": "forecast", "webhook": {"url": "http://forecast.example"}, "maxReplicas": 6},
    ]);
    let mut world = scaled(&json!({"rules": rules, "buffer": 1}));
    assert_eq!((world.made, decided_by(&world)), (0, ""), "the webhook has not answered");
    world.memory.scaler.verdicts.insert("forecast".into(), Ok(7));
    assert_eq!((world.run().servers.len(), decided_by(&world)), (6, "forecast"));
    world.memory.scaler.verdicts.insert("forecast".into(), Err("it is down".into()));
    assert_eq!((world.run().servers.len(), decided_by(&world)), (1, "buffer"));
    assert_eq!(world.condition("Autoscaling").unwrap().message, "forecast: it is down");
    world.now = 1000;
    assert_eq!((world.run().servers.len(), decided_by(&world)), (9, "launch"));
}

#[test]
fn a_squad_stored_without_the_newer_fields_gets_their_defaults() {
    let squad = fixtures::squad(json!({"autoscale": {"buffer": 1, "maxReplicas": 2, "unknownField": true}}));
    assert_eq!(
        (squad.spec.autoscale.unwrap().scale_down_delay_seconds, squad.spec.progress_deadline_seconds),
        (60, 600)
    );
}
