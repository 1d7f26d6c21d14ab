//! Servers on a node that takes no more matches. Replacements start on `node-a`.

use serde_json::{Value, json};

use super::World;
use crate::{
    api::{Object, condition::stored_time, server::Withdrawal, verdict::Verdict},
    fixtures::{self, at},
};

/// Three servers, the first two of them on a node with this verdict.
fn with_node(verdict: Verdict, spec: &Value, has_had_sessions: bool) -> World {
    let mut world = World::new(fixtures::merged(json!({"replicas": 3}), spec));
    if has_had_sessions {
        world.allocate(1).settle().end_matches();
    }
    world.servers.iter_mut().take(2).for_each(|server| server.status_mut().node_name = "odd".into());
    world.nodes.insert("odd".into(), (verdict, 0));
    world
}

#[test]
fn known_idle_servers_go_once_their_replacements_are_ready() {
    for verdict in [Verdict::Drain, Verdict::Unreachable] {
        let mut world = with_node(verdict, &json!({}), true);
        assert_eq!(world.settle().summary(), "game:1 3 ready 2 starting");
        world.advance(3);
        assert_eq!(world.settle().names(), ["gs-001", "gs-003", "gs-004", "gs-005"]);
        assert_eq!(world.run().names(), ["gs-003", "gs-004", "gs-005"]);
    }
}

#[test]
fn on_a_doomed_node_they_go_at_once_and_a_match_stays() {
    let mut world = with_node(Verdict::Doomed, &json!({}), true);
    assert_eq!(world.allocate(1).settle().names(), ["gs-001", "gs-003", "gs-004"]);
}

#[test]
fn withdrawing_the_signal_midway_keeps_the_servers_that_were_there() {
    let mut world = with_node(Verdict::Drain, &json!({}), true);
    world.settle().nodes.clear();
    assert_eq!(world.run().names(), ["gs-001", "gs-002", "gs-003"]);
}

#[test]
fn servers_that_may_have_players_stay_until_the_user_scales_down() {
    for (verdict, exclude, servers) in
        [(Verdict::Drain, false, 3), (Verdict::Doomed, true, 5), (Verdict::Unreachable, false, 3)]
    {
        let mut world = with_node(verdict, &json!({"excludeConstraints": exclude}), false);
        world
            .servers
            .iter_mut()
            .take(if verdict.is_going() { 2 } else { 0 })
            .for_each(|it| it.withdraw(Withdrawal::NodeDraining, at(0)));
        assert_eq!(world.run().names()[..2], ["gs-001", "gs-002"], "{verdict}");
        assert_eq!(world.servers.len(), servers, "{verdict}");
        assert_eq!(world.edit(json!({"replicas": 0})).run().summary(), "");
    }
}

#[test]
fn a_scale_down_takes_from_a_node_to_avoid_first() {
    let mut world = with_node(Verdict::Avoid, &json!({}), false);
    assert_eq!(world.edit(json!({"replicas": 1})).run().names(), ["gs-003"]);
}

#[test]
fn a_pod_stuck_terminating_on_a_silent_node_holds_up_no_rollout() {
    let mut world = with_node(Verdict::Unreachable, &json!({"strategy": {"type": "Recreate"}}), true);
    world.servers[0].metadata.deletion_timestamp = Some(stored_time(at(0)));
    world.ship("game:2").run();
    assert!(world.servers[0].is_deleting() && world.holds("RolledOut") && world.holds("Drained"));
}

#[test]
fn pods_that_tolerate_a_closed_node_are_not_replaced_without_end() {
    let mut world = with_node(Verdict::Drain, &json!({}), true);
    world.nodes.insert("node-a".into(), (Verdict::Drain, 0));
    assert!(world.run().made <= 9, "{} were made", world.made);
}
