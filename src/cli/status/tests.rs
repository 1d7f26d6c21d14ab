use serde_json::{Value, json};

use super::{
    report::{Detail, Listing, Report},
    tree::Drawing,
};
use crate::{
    api::{
        Condition, GameServer, GameServerSet, Object, Squad,
        names::{annotation, condition::POD_READY},
        server::{State, Withdrawal},
        verdict::{Judgement, Verdict},
    },
    cli::style::Palette,
    controller::{set::member, squad::revision::new_set},
    fixtures::{self, Edit, allocate, at, pod_template, report, start},
};

const PLAIN: Drawing = Drawing {
    palette: Palette { has_colour: false },
    now: jiff::Timestamp::constant(1_800_000_090, 0),
    names_namespaces: false,
    examples: 2,
};

fn set_of(squad: &Squad, revision: u64, replicas: u32) -> GameServerSet {
    new_set(squad, &[]).edited(|set| {
        (set.metadata.name, set.metadata.uid) = (Some(format!("arena-r{revision}")), Some(format!("uid-r{revision}")));
        set.spec.replicas = replicas;
        set.annotate(annotation::REVISION, revision);
    })
}

fn member_of(set: &GameServerSet, number: usize, node: &str, edit: Edit) -> GameServer {
    member::build(set).edited(|server| {
        server.metadata.name = Some(format!("{}-{number}", set.name()));
        server.metadata.creation_timestamp = serde_json::from_value(json!(at(0))).unwrap();
        start(server, node, at(0));
        edit(server);
    })
}

fn crash(server: &mut GameServer) {
    server.status_mut().state = State::Failed;
    let cause = Condition::new(POD_READY, false).because("GameExited", "code 3:\nno \u{1b}[2Jmap");
    server.status_mut().conditions.set(cause, at(0));
}

/// A Squad in the middle of a rollout to a broken build, and a server of its own.
fn listing(idle: usize) -> Listing {
    let old = fixtures::squad(json!({}));
    let mut squad = fixtures::squad(json!({"template": {"spec": {"template": pod_template("game:2")}}}));
    let failure =
        json!({"type": "ReplicaFailure", "status": "True", "reason": "GameExited", "message": "arena-r3-0: code 3"});
    let status = json!({"observedGeneration": 1, "revision": 3, "desiredReplicas": 6, "conditions": [failure]});
    squad.status = serde_json::from_value(status).unwrap();
    let sets = vec![set_of(&old, 1, 0), set_of(&old, 2, 6), set_of(&squad, 3, 2)];
    let mut servers: Vec<_> = (0..idle).map(|number| member_of(&sets[1], number, "node-a", |_| {})).collect();
    servers.extend([
        member_of(&sets[1], idle, "node-b", allocate),
        member_of(&sets[2], 0, "node-a", crash),
        member_of(&sets[2], 1, "", |server| server.status = None),
        fixtures::running("lobby", "node-a", json!({"sdk": "Agones"})),
    ]);
    let nodes = vec![fixtures::node(json!({"metadata": {"name": "node-b"}, "spec": {"unschedulable": true}}))];
    Listing { squads: vec![squad], sets, servers, nodes }
}

#[test]
fn the_tree_says_why_anything_is_not_ready() {
    let expected = "\
squad/arena   RollingUpdate   6 desired: 5 Available, 1 Allocated, 1 Starting, 1 Failed
├─ RollingOut: revision 3 has 0 of 6 servers up
├─ GameExited: arena-r3-0: code 3
├─ revision 3 (current)   arena-r3   game:2   2 desired: 1 Starting, 1 Failed
│  ├─ Failed     arena-r3-0   node-a   203.0.113.1   90s   GameExited: code 3: no \u{fffd}[2Jmap
│  └─ Starting   arena-r3-1   -        -             90s   NotRunning: the game is not running
├─ revision 2   arena-r2   game:1   6 desired: 5 Available, 1 Allocated
│  ├─ Allocated   arena-r2-5   node-b   203.0.113.1   90s   NodeClosed: the node is cordoned
│  ├─ Available   arena-r2-0   node-a   203.0.113.1   90s
│  ├─ Available   arena-r2-1   node-a   203.0.113.1   90s
│  └─ and 3 more Available
└─ kept for rollback: 1

standalone servers   1 NotReady
└─ NotReady   lobby   node-a   203.0.113.1   90s   AwaitingGame: the game has not called Ready";
    let report = Report::of(listing(5), at(90));
    assert_eq!(PLAIN.report(&report), expected);
    let coloured = Drawing { palette: Palette { has_colour: true }, ..PLAIN }.report(&report);
    assert!(coloured.contains("\u{1b}[31m1 Failed\u{1b}[0m") && !coloured.contains("\u{1b}[2J"));
}

#[test]
fn a_large_squad_takes_no_more_lines_and_its_data_has_every_server() {
    let [small, large] = [5, 2000].map(|idle| Report::of(listing(idle), at(90)));
    assert_eq!(PLAIN.report(&large).lines().count(), PLAIN.report(&small).lines().count());
    assert_eq!(Drawing { examples: usize::MAX, ..PLAIN }.report(&large).matches("─ Available ").count(), 2000);
    let old: &Value = &json!(large)["squads"][0]["revisions"][1];
    assert_eq!((old["servers"].as_array().unwrap().len(), &old["availableReplicas"]), (2001, &json!(2000)));
}

#[test]
fn what_has_lost_its_owner_is_still_shown() {
    let mut listing = listing(1);
    listing.squads.clear();
    listing.sets.truncate(2);
    let text = Drawing { names_namespaces: true, ..PLAIN }.report(&Report::of(listing, at(90)));
    assert!(text.contains("gss/arena-r2 in games   game:1   6 desired: 1 Available, 1 Allocated"), "{text}");
    assert!(text.contains("standalone servers in games   1 Starting, 1 NotReady, 1 Failed"), "{text}");
}

#[test]
fn each_obstacle_is_named() {
    let cases: [(Edit, Verdict, &[&str]); 7] = [
        (|_| {}, Verdict::Avoid, &[]),
        (|_| {}, Verdict::Unreachable, &["NodeClosed"]),
        (|it| (it.status, it.metadata.finalizers) = (None, None), Verdict::Fine, &["NotSeen", "NotRunning"]),
        (|it| it.spec.readiness_gates.push("loaded".into()), Verdict::Fine, &["ReadinessGate"]),
        (
            |it| it.status_mut().conditions.set(Condition::new("Reachable", false).because("NoNodeAddress", ""), at(0)),
            Verdict::Fine,
            &["NoNodeAddress"],
        ),
        (
            |it| {
                it.spec.deletable_gates.push("empty".into());
                it.withdraw(Withdrawal::ScaleDown, at(0));
            },
            Verdict::Fine,
            &["ScaleDown", "DeletableGate"],
        ),
        (
            |it| {
                it.spec.deletable_gates.push("empty".into());
                report(it, "empty", true);
            },
            Verdict::Fine,
            &["Retired"],
        ),
    ];
    for (edit, verdict, expected) in cases {
        let server = fixtures::running("one", "node-a", json!({})).edited(edit);
        let detail = Detail::of(&server, None, &Judgement::new(verdict, "why"), at(0));
        assert_eq!(detail.server.causes.iter().map(|cause| &cause.reason).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn one_server_is_shown_in_full() {
    let mut server = member_of(&listing(0).sets[1], 0, "node-a", allocate);
    let endpoint = json!({"address": "2001:db8::1", "ports": [{"name": "game", "port": 7000, "endPort": 7001, "protocol": "UDP"}]});
    server.status_mut().endpoint = serde_json::from_value(endpoint).unwrap();
    let expected = "\
gs/arena-r2-0   Allocated   live   90s
├─ Squad: arena
├─ Set: arena-r2
├─ Session: Allocated for 90s, request match
├─ Endpoint: [2001:db8::1]:7000-7001/UDP game
└─ Pod: on node-a

CONDITION   STATUS   AGE   REASON   MESSAGE
PodReady    True     -     -        -
Ready       True     90s   -        -";
    assert_eq!(PLAIN.server(&Detail::of(&server, None, &Judgement::default(), at(90))), expected);
}
