use std::sync::Arc;

use http::HeaderMap;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::{
    commit::undo,
    desk::{Denial, Desk, MOST_PENDING, MOST_WAITING, Outcome, Patience, Ticket},
    request::{Request, response},
    validate,
};
use crate::{
    api::{
        GameServer, Key, Object, condition::stored_time, names::label, server::Withdrawal, session::SessionState,
        verdict::Verdict,
    },
    fixtures::{self, at},
    wire::json,
};

fn parse(body: &Value, headers: &[(&'static str, &str)]) -> Result<Request, String> {
    let headers: HeaderMap =
        headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    validate::wait(&headers)?;
    validate::request(json::read(fixtures::merged(json!({"namespace": "games"}), body)).unwrap(), &headers)
}

fn ready(name: &str, node: &str) -> GameServer {
    fixtures::running(
        name,
        node,
        json!({"counters": {"rooms": {"capacity": 4}}, "lists": {"players": {"capacity": 3}}}),
    )
}

fn seat(player: &str) -> Value {
    json!({
        "gameServerSelectors": [{"gameServerState": "ALLOCATED", "lists": {"players": {"minAvailable": 1}}}, {}],
        "lists": {"players": {"addValues": [player]}},
    })
}

/// A desk, with an API server that accepts every write when [`Bench::commit`] is called.
struct Bench {
    desk: Desk,
    lanes: mpsc::UnboundedReceiver<Key>,
    writes: usize,
}

impl Bench {
    fn new(servers: impl IntoIterator<Item = GameServer>) -> Self {
        let (sender, lanes) = mpsc::unbounded_channel();
        let mut bench = Self { desk: Desk::new(sender, drop), lanes, writes: 0 };
        servers.into_iter().for_each(|server| bench.store(server));
        bench
    }

    fn store(&mut self, server: GameServer) {
        self.desk.judge_node(&server.status().node_name, Some(Verdict::Fine), at(0));
        self.desk.observe(&server.key(), Some(&Arc::new(server)), at(0));
    }

    fn submit(&mut self, body: &Value, id: &str, patience: Option<Patience>) -> oneshot::Receiver<Outcome> {
        self.desk.submit(parse(body, &[(validate::REQUEST_ID, id)]).unwrap(), patience, at(0))
    }

    fn commit(&mut self) {
        while let Ok(key) = self.lanes.try_recv() {
            while let Some(batch) = self.desk.begin(&key, at(0)) {
                self.writes += 1;
                assert!(self.desk.settle(&Arc::new(batch.wanted.clone())));
                self.store(batch.wanted);
            }
        }
    }

    fn allocate(&mut self, body: &Value) -> Outcome {
        let mut outcome = self.submit(body, &fastrand::u64(..).to_string(), None);
        self.commit();
        outcome.try_recv().unwrap()
    }

    /// The names in the order that they are handed out.
    fn drain(&mut self, body: &Value) -> Vec<String> {
        std::iter::from_fn(|| self.allocate(body).ok()).map(|server| server.name().into()).collect()
    }
}

fn name(mut outcome: oneshot::Receiver<Outcome>) -> String {
    outcome.try_recv().unwrap().unwrap().name().into()
}

#[test]
fn only_a_ready_reachable_server_in_service_is_offered() {
    let spoilers: [fn(&mut GameServer); 7] = [
        |it| fixtures::report(it, "PodReady", false),
        |it| fixtures::report(it, "ShutdownRequested", true),
        |it| it.withdraw(Withdrawal::ScaleDown, at(0)),
        |it| it.metadata.deletion_timestamp = Some(stored_time(at(0))),
        |it| it.status_mut().endpoint = None,
        |it| it.claim(SessionState::Reserved, "game", None, at(0)),
        |it| it.metadata.namespace = Some("other".into()),
    ];
    for (index, spoil) in spoilers.into_iter().enumerate() {
        assert_eq!(
            Bench::new([ready("a", "n").edited(spoil)]).allocate(&seat("ada")),
            Err(Denial::NoMatch),
            "case {index}"
        );
    }
}

#[test]
fn packed_fills_the_node_with_most_matches_then_the_one_with_most_servers() {
    let busy = ready("busy", "x").edited(fixtures::allocate);
    let servers = [ready("a", "z"), ready("b", "y"), ready("c", "y"), ready("d", "x"), busy];
    assert_eq!(Bench::new(servers).drain(&json!({})), ["d", "b", "c", "a"]);
}

#[test]
fn a_node_to_avoid_comes_last_and_a_closed_one_not_at_all() {
    let verdicts =
        [Verdict::Avoid, Verdict::Fine, Verdict::Unreachable, Verdict::Drain, Verdict::Doomed, Verdict::Dead];
    let mut bench = Bench::new(verdicts.map(|verdict| ready(&verdict.to_string(), &verdict.to_string())));
    for verdict in verdicts {
        bench.desk.judge_node(&verdict.to_string(), Some(verdict), at(0));
    }
    assert_eq!(bench.drain(&json!({})), ["fine", "avoid"]);
    let waiter = bench.submit(&json!({}), "id", Some(Patience { squad: None }));
    bench.desk.judge_node("drain", Some(Verdict::Fine), at(0));
    bench.commit();
    assert_eq!(name(waiter), "drain");
}

#[test]
fn distributed_spreads_over_the_nodes() {
    fastrand::seed(1);
    let mut bench = Bench::new((0..200).map(|index| ready(&format!("s{index}"), &format!("n{}", index % 4))));
    let nodes =
        (0..40).map(|_| bench.allocate(&json!({"scheduling": "Distributed"})).unwrap().status().node_name.clone());
    assert_eq!(nodes.collect::<std::collections::HashSet<_>>().len(), 4);
}

#[test]
fn priorities_rank_by_room_and_a_missing_key_comes_last() {
    let with_count = |name, count| ready(name, name).edited(|it| it.spec.counter_mut("rooms").unwrap().add(count));
    for (order, expected) in [("Ascending", ["c", "b", "a"]), ("Descending", ["b", "c", "a"])] {
        let mut bench = Bench::new([fixtures::running("a", "a", json!({})), with_count("b", 1), with_count("c", 3)]);
        assert_eq!(
            bench.drain(&json!({"scheduling": "Distributed", "priorities": [{"key": "rooms", "order": order}]})),
            expected
        );
    }
}

#[test]
fn selectors_filter_and_are_tried_in_order() {
    let expression = |operator, values: &[&str]| json!({"matchExpressions": [{"key": "map", "operator": operator, "values": values}]});
    let cases = [
        (json!([{"matchLabels": {"map": "dust"}}, {}]), vec!["b", "a"]),
        (json!([expression("In", &["dust", "nuke"])]), vec!["b"]),
        (json!([expression("NotIn", &["dust"])]), vec!["a"]),
        (json!([expression("Exists", &[])]), vec!["b"]),
        (json!([expression("DoesNotExist", &[])]), vec!["a"]),
        (json!([{"counters": {"rooms": {"minCount": 2, "maxAvailable": 2}}}]), vec!["b"]),
        (json!([{"counters": {"rooms": {"minAvailable": 3}}}]), vec!["a"]),
        (json!([{"counters": {"absent": {}}}]), vec![]),
        (json!([{"lists": {"players": {"containsValue": "ada"}}}]), vec!["b"]),
    ];
    let special = ready("b", "n").edited(|server| {
        server.set_label("map", "dust");
        server.spec.counter_mut("rooms").unwrap().add(2);
        server.spec.list_mut("players").unwrap().add("ada");
    });
    for (selectors, expected) in cases {
        assert_eq!(
            Bench::new([ready("a", "n"), special.clone()]).drain(&json!({"gameServerSelectors": selectors})),
            expected,
            "{selectors}"
        );
    }
    let deprecated = json!({"preferredGameServerSelectors": [{"matchLabels": {"map": "dust"}}]});
    assert_eq!(Bench::new([ready("a", "n"), special]).drain(&deprecated), ["b", "a"]);
}

#[test]
fn one_write_holds_the_session_the_metadata_and_the_actions() {
    let request = json!({
        "metadata": {"labels": {"mode": "duel"}},
        "metaPatch": {"labels": {"ignored": "yes"}},
        "counters": {"rooms": {"action": "Increment", "amount": 9, "capacity": 6}, "absent": {"capacity": 1}},
        "lists": {"players": {"addValues": ["a", "a", "b", "c", "d"], "deleteValues": ["b", "z"]}},
    });
    let mut bench = Bench::new([ready("a", "n")]);
    let reply = json::write(&response(&bench.allocate(&request).unwrap())).unwrap();
    assert_eq!(
        reply["metadata"],
        json!({"labels": {"mode": "duel"}, "annotations": {"agones.dev/last-allocated": at(0)}})
    );
    assert_eq!(reply["counters"], json!({"rooms": {"count": "6", "capacity": "6"}}));
    assert_eq!((&reply["lists"], bench.writes), (&json!({"players": {"values": ["a", "c"], "capacity": "3"}}), 1));
}

#[test]
fn seats_share_a_write_and_the_spare_is_untouched_until_the_server_is_full() {
    let mut bench = Bench::new([ready("a", "n"), ready("b", "n"), ready("c", "n")]);
    let outcomes = ["p1", "p2", "p3", "p4"].map(|player| bench.submit(&seat(player), player, None));
    bench.commit();
    assert_eq!((outcomes.map(name), bench.writes), (["a", "a", "a", "b"].map(String::from), 2));
}

#[test]
fn a_seat_can_put_off_the_end_of_a_match_but_not_give_it_one() {
    for (first, joining, ends) in [
        (None, Some(10), None),
        (Some(20), Some(10), Some(20)),
        (Some(10), Some(20), Some(20)),
        (Some(10), None, Some(10)),
    ] {
        let mut server = ready("a", "n");
        for expires in [first, joining] {
            server.claim(SessionState::Allocated, "id", expires.map(at), at(0));
        }
        assert_eq!(server.spec.session.unwrap().expires, ends.map(at).map(stored_time));
    }
}

#[test]
fn a_refused_write_is_tried_on_one_more_server() {
    let mut bench = Bench::new([ready("a", "n"), ready("b", "n"), ready("c", "n")]);
    let mut outcome = bench.submit(&json!({}), "id", None);
    while let Ok(key) = bench.lanes.try_recv() {
        assert!(outcome.try_recv().is_err() && bench.desk.begin(&key, at(0)).is_some());
        bench.desk.refuse(&key, "too large");
        bench.desk.observe(&key, None, at(0));
        assert!(bench.desk.begin(&key, at(0)).is_none());
    }
    assert_eq!(
        (outcome.try_recv().unwrap(), bench.drain(&json!({}))),
        (Err(Denial::Refused("too large".into())), vec!["c".into()])
    );
}

#[test]
fn a_retry_gets_the_same_server_while_in_flight_afterwards_and_from_a_new_leader() {
    let mut bench = Bench::new([ready("a", "n"), ready("b", "n")]);
    let (mut first, overtaking) = (bench.submit(&json!({}), "id", None), bench.submit(&json!({}), "id", None));
    bench.commit();
    let stored = GameServer::clone(&first.try_recv().unwrap().unwrap());
    let from_successor = Bench::new([stored, ready("b", "n")]).submit(&json!({}), "id", None);
    assert_eq!(
        ([overtaking, bench.submit(&json!({}), "id", None), from_successor].map(name), bench.writes),
        (["a"; 3].map(String::from), 1)
    );
}

#[test]
fn a_claim_whose_server_is_taken_or_deleted_moves_to_another() {
    let mut bench = Bench::new([ready("a", "n"), ready("b", "n"), ready("c", "n")]);
    let outcome = bench.submit(&json!({}), "id", None);
    let key = bench.lanes.try_recv().unwrap();
    bench.desk.begin(&key, at(0)).unwrap();
    bench.store(ready("a", "n").edited(fixtures::allocate));
    assert!(bench.desk.begin(&key, at(0)).is_none());
    bench.desk.observe(&Key::new("games", "b"), None, at(0));
    bench.commit();
    assert_eq!(name(outcome), "c");
}

#[test]
fn an_abandoned_request_consumes_no_server() {
    let mut bench = Bench::new([ready("a", "n")]);
    drop(bench.submit(&json!({}), "early", None));
    bench.commit();
    assert_eq!(bench.writes, 0);

    let caller = bench.submit(&json!({"metadata": {"labels": {"mode": "duel"}}}), "late", None);
    let batch = bench.desk.begin(&Key::new("games", "a"), at(0)).unwrap();
    drop(caller);
    assert!(!bench.desk.settle(&Arc::new(batch.wanted.clone())));
    let undone = undo(&batch, &batch.wanted).unwrap();
    assert!(undone.is_available() && undone.label("mode").is_none());
    assert_eq!(undo(&batch, &batch.wanted.edited(fixtures::allocate)), None, "someone else has joined it");
}

#[test]
fn overload_is_refused_at_once_and_passes() {
    let mut bench = Bench::new((0..=MOST_PENDING).map(|index| ready(&format!("s{index}"), "n")));
    let _queued: Vec<_> = (0..MOST_PENDING).map(|index| bench.submit(&json!({}), &index.to_string(), None)).collect();
    assert_eq!(bench.submit(&json!({}), "one more", None).try_recv().unwrap(), Err(Denial::Overloaded));
    bench.commit();
    assert!(bench.allocate(&json!({})).is_ok());
}

#[test]
fn waiting_callers_have_a_limit_that_leaves_the_others_alone() {
    let mut bench = Bench::new([]);
    let wait = |bench: &mut Bench, id: usize| bench.submit(&json!({}), &id.to_string(), Some(Patience { squad: None }));
    let _waiting: Vec<_> = (0..MOST_WAITING).map(|id| wait(&mut bench, id)).collect();
    assert_eq!(wait(&mut bench, MOST_WAITING).try_recv().unwrap(), Err(Denial::Overloaded));
    assert_eq!(bench.allocate(&json!({})), Err(Denial::NoMatch));
}

#[test]
fn waiters_are_demand_and_are_served_in_order() {
    let (mut bench, squad) = (Bench::new([]), Key::new("games", "arena"));
    let [first, gone, mut third] =
        ["1", "2", "3"].map(|id| bench.submit(&json!({}), id, Some(Patience { squad: Some(squad.clone()) })));
    drop(gone);
    bench.desk.abandon(&Ticket::new("games", "2"), at(0));
    assert_eq!(bench.desk.waiting_for(&squad), 2);
    bench.store(ready("a", "n"));
    assert_eq!(bench.allocate(&json!({})), Err(Denial::NoMatch), "nobody jumps the queue");
    assert_eq!((name(first), third.try_recv().is_err(), bench.desk.waiting_for(&squad)), ("a".into(), true, 1));
}

#[test]
fn a_waiter_is_no_demand_once_the_watch_shows_its_session() {
    let (mut bench, squad) = (Bench::new([]), Key::new("games", "arena"));
    let outcome = bench.submit(&json!({}), "1", Some(Patience { squad: Some(squad.clone()) }));
    bench.store(ready("a", "n"));
    let written = bench.desk.begin(&Key::new("games", "a"), at(0)).unwrap().wanted;
    assert_eq!(bench.desk.waiting_for(&squad), 1);
    bench.store(written.clone());
    assert_eq!(bench.desk.waiting_for(&squad), 0);
    assert!(bench.desk.settle(&Arc::new(written)));
    assert_eq!((name(outcome), bench.desk.waiting_for(&squad)), ("a".into(), 0));
}

#[test]
fn a_new_revision_gets_its_share_of_matches() {
    fastrand::seed(1);
    let squad = fixtures::squad(json!({}));
    for (share, expected) in [(1.0, 200..=200), (0.2, 25..=55)] {
        let mut bench = Bench::new((0..600).map(|index| {
            ready(&format!("s{index:03}"), "n").edited(|server| {
                server.set_label(label::SQUAD, "arena");
                server.set_label(
                    label::TEMPLATE_HASH,
                    if index < 300 { "old".into() } else { squad.spec.template.hash() },
                );
            })
        }));
        bench.desk.prefer(&squad, Some(share));
        let new =
            (0..200).filter(|_| bench.allocate(&json!({})).unwrap().label(label::TEMPLATE_HASH) != Some("old")).count();
        assert!(expected.contains(&new), "{new} of 200 at a share of {share}");
    }
}

#[test]
fn an_invalid_request_names_its_field() {
    let selector = |selector: Value| json!({"gameServerSelectors": [{}, selector]});
    let cases = [
        (json!({"namespace": ""}), "namespace: "),
        (json!({"multiClusterSetting": {"enabled": true}}), "multiClusterSetting.enabled: "),
        (json!({"scheduling": 7}), "scheduling: "),
        (selector(json!({"matchLabels": {"a b": "c"}})), "gameServerSelectors[1].matchLabels: "),
        (selector(json!({"matchExpressions": [{"key": "a"}]})), "gameServerSelectors[1].matchExpressions[0].values: "),
        (selector(json!({"counters": {"c": {"minCount": -1}}})), r#"gameServerSelectors[1].counters["c"].minCount: "#),
        (
            selector(json!({"lists": {"l": {"minAvailable": 3, "maxAvailable": 2}}})),
            r#"gameServerSelectors[1].lists["l"].maxAvailable: "#,
        ),
        (json!({"gameServerSelectors": vec![json!({}); 257]}), "gameServerSelectors: has 257 entries"),
        (json!({"priorities": [{}]}), "priorities[0].key: "),
        (json!({"counters": {"c": {"action": "Increment"}}}), r#"counters["c"].amount: "#),
        (json!({"lists": {"l": {"addValues": ["x".repeat(257)]}}}), r#"lists["l"].addValues: "#),
        (json!({"metadata": {"labels": {"a": "b c"}}}), "metadata.labels: "),
        (
            json!({"metadata": {"labels": {"carrier.ocgi.dev/squad": "other"}}}),
            r#"metadata.labels["carrier.ocgi.dev/squad"]: "#,
        ),
    ];
    for (body, start) in cases {
        let refusal = parse(&body, &[]).unwrap_err();
        assert!(refusal.starts_with(start), "{refusal}");
    }
    for header in [
        (validate::WAIT, "soon"),
        (validate::WAIT, "2h"),
        (validate::LIFETIME, "0s"),
        (validate::LIFETIME, "251602207200s"),
        (validate::REQUEST_ID, ""),
    ] {
        assert!(parse(&json!({}), &[header]).unwrap_err().starts_with(header.0));
    }
}

#[test]
fn a_wait_ends_before_the_callers_deadline() {
    let headers = [(validate::WAIT, "1m"), ("grpc-timeout", "5S")];
    let headers = headers.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    assert_eq!(validate::wait(&headers).unwrap().as_millis(), 4750);
}
