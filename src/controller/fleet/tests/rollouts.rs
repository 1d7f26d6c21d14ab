use serde_json::{Value, json};

use super::{World, image_of};
use crate::{
    api::{GameServer, Object, server::Withdrawal},
    fixtures::{self, at},
};

fn canary(order: &str, threshold: impl Into<Value>) -> Value {
    json!({"strategy": {"type": "CanaryUpdate", "canaryUpdate": {"type": order, "threshold": threshold.into()}}})
}

fn in_place(threshold: impl Into<Value>) -> Value {
    json!({"strategy": {"type": "InplaceUpdate", "inplaceUpdate": {"threshold": threshold.into()}}})
}

fn of_ten(spec: &Value) -> World {
    World::new(fixtures::merged(json!({"replicas": 10}), spec))
}

#[test]
fn old_servers_leave_only_as_new_ones_become_ready() {
    let mut world = of_ten(&json!({}));
    world.ship("game:2").settle().now += 300;
    assert_eq!(world.settle().summary(), "game:1 8 ready; game:2 5 starting");
    assert!(world.holds("Available") && !world.holds("RolledOut"));
    assert_eq!(world.run().summary(), "game:2 10 ready");
    assert!(world.holds("RolledOut") && world.holds("Drained"));
}

#[test]
fn a_rollout_is_done_before_the_old_matches_are() {
    for strategy in [
        json!({}),
        json!({"strategy": {"type": "Recreate"}}),
        canary("createFirst", "100%"),
        canary("deleteFirst", "100%"),
    ] {
        let mut world = of_ten(&strategy);
        assert_eq!(world.allocate(4).ship("game:2").run().summary(), "game:1 4 told; game:2 6 ready", "{strategy}");
        assert!(world.holds("RolledOut") && !world.holds("Drained"), "{strategy}");
        assert_eq!(world.end_matches().run().summary(), "game:2 10 ready");
        assert!(world.holds("Drained"));
    }
}

#[test]
fn under_turnover_the_old_revision_drains_and_the_buffer_does_not_double() {
    let mut world = World::new(json!({"replicas": 20}));
    world.allocate(14).ship("game:2").settle();
    assert_eq!(world.share_of_matches, Some(1.0));
    for _ in 0..20 {
        world.step();
        assert!(world.count(|server| server.spec.session.is_none()) <= 6 + 5, "{}", world.summary());
        world.servers.iter_mut().find(|server| server.spec.session.is_some()).unwrap().spec.session = None;
        fixtures::allocate(world.servers.iter_mut().rfind(|server| server.is_available()).unwrap());
    }
    assert_eq!(world.run().summary(), "game:2 14 busy 6 ready");
}

#[test]
fn with_every_server_in_a_match_the_surge_starts_the_new_build() {
    assert_eq!(of_ten(&json!({})).allocate(10).ship("game:2").settle().summary(), "game:1 10 busy; game:2 3 starting");
}

#[test]
fn scaling_below_the_old_matches_keeps_them_and_a_later_scale_up_works() {
    for replicas in [0, 2] {
        let mut world = of_ten(&json!({}));
        assert_eq!(
            world.allocate(5).ship("game:2").edit(json!({"replicas": replicas})).run().summary(),
            "game:1 5 told"
        );
        assert_eq!(world.edit(json!({"replicas": 10})).run().summary(), "game:1 5 told; game:2 5 ready");
    }
}

#[test]
fn of_two_sets_with_one_template_the_older_is_current() {
    let mut world = World::new(json!({"replicas": 2, "revisionHistoryLimit": 0}));
    let (first, twin) = (world.sets[0].name().to_owned(), world.sets[0].clone());
    world.sets.push(twin.edited(|twin| {
        twin.metadata = fixtures::merged(
            json!(twin.metadata),
            &json!({"name": "arena-a", "uid": "twin", "creationTimestamp": at(5)}),
        );
    }));
    world.run();
    assert_eq!((world.sets.iter().map(Object::name).collect::<Vec<_>>(), world.made), (vec![&*first], 2));
}

#[test]
fn recreate_waits_for_idle_servers_to_be_gone() {
    let mut world = World::new(json!({"replicas": 3, "strategy": {"type": "Recreate"}}));
    world.servers[0].metadata.deletion_timestamp = Some(crate::api::condition::stored_time(at(0)));
    assert_eq!(world.ship("game:2").settle().names(), ["gs-001"]);
    world.servers.clear();
    assert_eq!(world.settle().summary(), "game:2 3 starting");
}

#[test]
fn a_canary_follows_its_threshold_up_and_down() {
    let mut world = of_ten(&canary("createFirst", "10%"));
    assert_eq!(world.summary(), "game:1 10 ready");
    assert_eq!(
        world.edit(canary("createFirst", 5)).ship("game:2").settle().summary(),
        "game:1 10 ready; game:2 5 starting"
    );
    assert_eq!(world.run().summary(), "game:1 5 ready; game:2 5 ready");
    assert_eq!(world.edit(canary("createFirst", 2)).run().summary(), "game:1 8 ready; game:2 2 ready");
    assert_eq!(
        (world.share_of_matches, &*world.condition("Progressing").unwrap().reason),
        (Some(0.2), "ThresholdReached")
    );
    assert_eq!(world.edit(json!({"replicas": 12})).run().summary(), "game:1 10 ready; game:2 2 ready");
}

#[test]
fn promotion_belongs_to_one_revision_and_the_threshold_is_never_written() {
    let mut world = of_ten(&canary("createFirst", 10));
    assert_eq!(world.ship("game:2").run().edit(json!({"replicas": 12})).run().summary(), "game:2 12 ready");
    assert_eq!(world.ship("game:3").run().summary(), "game:2 2 ready; game:3 10 ready");
    assert_eq!(json!(world.squad.spec.strategy), canary("createFirst", 10)["strategy"]);
    assert_eq!(world.ship("game:2").run().summary(), "game:2 12 ready", "going back needs no canary");
}

#[test]
fn delete_first_shrinks_first_in_every_batch() {
    let mut world = of_ten(&canary("deleteFirst", 2));
    world.ship("game:2").run().edit(canary("deleteFirst", 4)).pass();
    assert_eq!(world.summary(), "game:1 6 ready; game:2 2 ready");
    assert_eq!(world.run().summary(), "game:1 6 ready; game:2 4 ready");
}

#[test]
fn a_strategy_without_its_block_holds_the_rollout() {
    for name in ["CanaryUpdate", "InplaceUpdate"] {
        let mut world = of_ten(&json!({"strategy": {"type": name}}));
        assert_eq!(world.ship("game:2").run().summary(), "game:1 10 ready", "{name}");
        assert_eq!(world.condition("RolledOut").unwrap().reason, "ThresholdReached");
    }
}

#[test]
fn an_autoscaled_squad_that_shrinks_does_not_promote_its_canary() {
    let mut world =
        World::new(fixtures::merged(canary("createFirst", 2), &json!({"autoscale": {"buffer": 5, "maxReplicas": 50}})));
    world.ship("game:2").run().edit(json!({"autoscale": {"buffer": 1, "scaleDownDelaySeconds": 0}})).run();
    assert_eq!(world.edit(json!({"autoscale": {"buffer": 5}})).run().summary(), "game:1 3 ready; game:2 2 ready");
}

#[test]
fn in_place_the_idle_update_now_and_the_busy_once_released() {
    let mut world = of_ten(&in_place("100%"));
    world.allocate(3).ship("game:2").settle();
    assert_eq!(world.count(GameServer::is_chosen_for_update), 1, "maxUnavailable of 7 idle servers");
    assert_eq!(
        (&*world.run().summary(), world.squad.status.as_ref().unwrap().updated_replicas),
        ("game:2 7 ready 3 told", 7)
    );
    assert!(world.holds("RolledOut") && !world.holds("Drained"));
    assert_eq!((&*world.end_matches().run().summary(), world.made, world.sets.len()), ("game:2 10 ready", 10, 1));
}

#[test]
fn in_place_progress_is_counted_by_hash() {
    let mut world = of_ten(&in_place(2));
    assert_eq!(world.ship("game:2").run().summary(), "game:1 8 ready; game:2 2 ready");
    assert_eq!(world.ship("game:3").run().count(|server| image_of(server) == "game:3"), 2);
}

#[test]
fn in_place_an_update_lifts_only_its_own_constraint() {
    let mut world = World::new(fixtures::merged(in_place(1), &json!({"replicas": 1})));
    world.allocate(1).servers[0].withdraw(Withdrawal::NodeDraining, at(0));
    world.ship("game:2").settle().end_matches().boot();
    assert_eq!(
        world.servers[0].withdrawals().map(|it| it.reason).collect::<Vec<_>>(),
        [Some(Withdrawal::NodeDraining)]
    );
}

#[test]
fn in_place_any_other_change_is_reported_and_nothing_of_it_applied() {
    let mut world = of_ten(&in_place("100%"));
    world.ship("game:2").edit(json!({"replicas": 11, "template": {"spec": {"sdk": "Agones"}}}));
    assert_eq!(world.run().summary(), "game:1 11 ready");
    assert_eq!((world.holds("Progressing"), &*world.condition("Progressing").unwrap().reason), (false, "NotUpdatable"));
}

#[test]
fn rollback_works_under_every_strategy_whatever_the_threshold() {
    let thresholds = [
        (json!({}), json!({})),
        (canary("createFirst", "100%"), canary("createFirst", 0)),
        (in_place("100%"), in_place(0)),
    ];
    for (open, closed) in thresholds {
        let mut world = of_ten(&open);
        world.ship("game:2").run().edit(closed).edit(json!({"rollbackTo": {"revision": 0}})).run();
        assert_eq!((&*world.summary(), &world.squad.spec.rollback_to), ("game:1 10 ready", &None), "{open}");
        assert_eq!(world.squad.annotation("carrier.ocgi.dev/revision"), Some("3"));
        world.edit(json!({"rollbackTo": {"revision": 9}})).run().edit(json!({"rollbackTo": {"revision": 3}})).run();
        assert_eq!(world.notices, ["SquadRollback", "SquadRollbackRevisionNotFound", "SquadRollbackTemplateUnchanged"]);
    }
}

#[test]
fn rolling_back_a_held_change_does_not_promote_the_next_one() {
    let mut world = of_ten(&in_place(0));
    world.ship("game:2").run().edit(json!({"rollbackTo": {"revision": 0}})).run();
    assert_eq!(world.ship("game:3").run().summary(), "game:1 10 ready");
}

#[test]
fn a_paused_squad_scales_and_does_not_roll() {
    let mut world = of_ten(&canary("createFirst", 5));
    world.ship("game:2").run().edit(json!({"paused": true, "replicas": 20})).ship("game:3");
    assert_eq!(world.run().summary(), "game:1 10 ready; game:2 10 ready");
    assert_eq!(world.condition("Progressing").unwrap().reason, "SquadPaused");
    assert_eq!(world.edit(json!({"paused": false})).run().summary(), "game:1 15 ready; game:3 5 ready");
}

#[test]
fn history_is_trimmed_to_its_limit() {
    let mut world = World::new(json!({"replicas": 1, "revisionHistoryLimit": 3}));
    (2..8).for_each(|tag| _ = world.ship(&format!("game:{tag}")).run());
    assert_eq!(world.sets.iter().map(crate::api::GameServerSet::revision).collect::<Vec<_>>(), [4, 5, 6, 7]);
}

#[test]
fn a_broken_build_backs_off_names_its_cause_and_the_old_one_keeps_serving() {
    let mut world = of_ten(&json!({"progressDeadlineSeconds": 60}));
    world.ship("broken");
    for _ in 0..300 {
        world.settle().boot().now += 1;
    }
    assert!(world.made < 10 + 30, "{} servers were made in five minutes", world.made);
    assert_eq!(world.settle().count(GameServer::is_stopped), 3);
    assert!(
        world
            .condition("ReplicaFailure")
            .unwrap()
            .message
            .ends_with("the game exited with code 3: cannot load the map")
    );
    assert_eq!(world.condition("Progressing").unwrap().reason, "ProgressDeadlineExceeded");

    world.allocate(8).servers.retain(|server| server.spec.session.is_none());
    assert_eq!(world.step().count(GameServer::is_available), 8, "the old revision refills");
}

#[test]
fn a_build_whose_trouble_passes_recovers_without_an_edit() {
    let mut world = of_ten(&json!({}));
    world.ship("game:2");
    for _ in 0..60 {
        let now = at(world.settle().now);
        world.servers.iter_mut().filter(|server| server.status.is_none()).for_each(|server| super::crash(server, now));
        world.now += 1;
    }
    assert!(world.settle().holds("ReplicaFailure"));
    (0..10).for_each(|_| _ = world.step());
    assert_eq!(world.summary(), "game:2 10 ready 3 stopped");
    assert!(world.holds("RolledOut") && !world.holds("ReplicaFailure"));
}

#[test]
fn a_build_that_has_had_no_room_to_run_is_not_rolled_out() {
    for strategy in [json!({}), json!({"strategy": {"type": "Recreate"}}), canary("createFirst", 1)] {
        let full = json!({"autoscale": {"buffer": 2, "maxReplicas": 2}});
        let mut world = World::new(fixtures::merged(full, &strategy));
        world.allocate(2).ship("broken").run();
        assert_eq!(world.condition("RolledOut").unwrap().reason, "RollingOut", "{strategy}");
        assert_eq!(world.sets[1].promoted_revision(), None, "{strategy}");
        world.ship("game:2").run().end_matches().run();
        assert_ne!(world.condition("RolledOut").unwrap().reason, "RollingOut", "{strategy}");
    }
    assert!(World::new(json!({"replicas": 0})).ship("game:2").run().holds("RolledOut"));
}
