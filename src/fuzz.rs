//! Feeds each parser that Flattop has written with mutations of valid input. None may panic.
//!
//! `FLATTOP_FUZZ_ROUNDS` sets how many.

use http::HeaderMap;
use prost::Message;
use serde_json::{Value, json};

use crate::{
    allocator::{request::response, validate},
    api::{Squad, digest::quantity_in_nanos, names, ports::PortRange, squad::Amount},
    controller::{
        autoscale::schedule::window,
        node::{
            faults::{public, reports::KINDS},
            signals::Signal,
        },
        server::pod,
    },
    fixtures::{self, at},
    manifest,
    wire::{allocation::AllocationRequest, json},
};

const SPLICES: [&str; 16] = [
    "",
    "0",
    "-1",
    "65535",
    "4294967295",
    "9223372036854775807",
    "-9223372036854775808",
    "1e38",
    "é",
    "\u{0}",
    "%",
    ".",
    "/",
    "null",
    "[]",
    "{}",
];

/// Mostly replaces whole words, so that the mutant still gets past the syntax.
fn mutate(text: &str) -> String {
    let mut words: Vec<_> = text.split_inclusive(|c: char| !c.is_alphanumeric()).map(String::from).collect();
    for _ in 0..fastrand::usize(1..4) {
        let (target, source) = (fastrand::usize(..words.len()), fastrand::usize(..words.len()));
        let delimiter = words[target].trim_start_matches(char::is_alphanumeric).to_owned();
        words[target] = match fastrand::u8(..8) {
            0 => words[source].clone(),
            1 => words[target].repeat(fastrand::usize(..40)),
            2 => fastrand::char(..).to_string() + &words[target],
            _ => fastrand::choice(SPLICES).unwrap().to_owned() + &delimiter,
        };
    }
    words.concat()
}

/// `parse` says whether it accepted the input. Both answers must come up, or the mutants reach nothing.
fn fuzz(samples: &[&str], parse: impl Fn(&str) -> bool + std::panic::RefUnwindSafe) {
    fastrand::seed(1);
    let rounds = std::env::var("FLATTOP_FUZZ_ROUNDS").map_or(5000, |rounds| rounds.parse().unwrap());
    let mutants = (0..rounds).map(|_| mutate(fastrand::choice(samples).unwrap()));
    let accepted = mutants
        .filter(|mutant| std::panic::catch_unwind(|| parse(mutant)).unwrap_or_else(|_| panic!("on {mutant:?}")))
        .count();
    assert!(0 < accepted && accepted < rounds, "{accepted} of {rounds} mutants of {samples:?} were accepted");
}

#[test]
fn names_numbers_and_flags() {
    fuzz(&["1.5Gi", "500m", "1e3", "1 E"], |text| quantity_in_nanos(text).is_some());
    fuzz(&["7000-8000"], |text| text.parse::<PortRange>().is_ok());
    fuzz(&["condition:Cooling:False=drain", "taint:a.b/c=avoid"], |text| text.parse::<Signal>().is_ok());
    fuzz(&["example.com/key-1"], |text| {
        names::with_suffix(text, "x").len() <= names::MAX_NAME && names::check_key(text).is_ok()
    });
    fuzz(&["25%", "3 "], |text| {
        serde_json::from_value::<Amount>(text.into()).unwrap().share().of_rounding_up(u32::MAX) > 0
    });
}

#[test]
fn schedules() {
    let schedule = r#"{"cron": "*/5 1-3 * 2 MON", "duration": "2h45m", "timeZone": "Europe/Paris"}"#;
    fuzz(&[schedule], |text| serde_json::from_str(text).is_ok_and(|schedule| window(&schedule, at(0)).is_ok()));
}

#[test]
fn allocation_requests_and_their_headers() {
    let body = json!({
        "namespace": "games", "priorities": [{"key": "rooms", "order": "Descending"}], "metadata": {"labels": {"a": "b"}},
        "gameServerSelectors": [{"counters": {"rooms": {"minAvailable": 1, "maxCount": 9}}, "matchExpressions": [{"key": "a", "operator": "NotIn", "values": ["b"]}]}],
        "counters": {"rooms": {"action": "Decrement", "amount": 1, "capacity": 5}}, "lists": {"players": {"addValues": ["ada"], "capacity": 2}},
    });
    let server =
        fixtures::running("one", "node-a", json!({"counters": {"rooms": {"count": 1}}, "lists": {"players": {}}}));
    let serve = |message: AllocationRequest, headers: &HeaderMap| {
        let (request, mut server) = (validate::request(message, headers).ok()?, server.clone());
        std::hint::black_box((request.accepts(&server), request.priorities_of(&server).count()));
        request.apply(&mut server, at(0));
        json::write(&response(&server)).ok().zip(validate::wait(headers).ok())
    };
    let none = HeaderMap::new();
    fuzz(&[&body.to_string()], |text| {
        json::parse(text.as_bytes()).and_then(json::read).is_ok_and(|it| serve(it, &none).is_some())
    });
    let message: AllocationRequest = json::read(body).unwrap();
    let encoded: String = message.encode_to_vec().into_iter().map(char::from).collect();
    fuzz(&[&encoded], |text| {
        let bytes: Vec<_> = text.chars().map(|c| u32::from(c).to_le_bytes()[0]).collect();
        AllocationRequest::decode(&bytes[..]).is_ok_and(|it| serve(it, &none).is_some())
    });
    fuzz(&["1 h 30 m", "5 S", "30 s"], |text| {
        let Ok(value) = http::HeaderValue::from_bytes(text.replace(' ', "").as_bytes()) else { return false };
        let headers =
            [validate::WAIT, validate::LIFETIME, "grpc-timeout"].map(|name| (name.parse().unwrap(), value.clone()));
        serve(message.clone(), &headers.into_iter().collect()).is_some()
    });
}

#[test]
fn fault_reports() {
    let influence = json!([{"nodeName": "n0", "deviceIds": [0, 31]}]);
    let time = at(0).as_millisecond();
    let fault = json!({"faultId": "fault-0001", "faultType": "NPU", "faultCode": "220001001", "faultTime": time, "assertion": "once", "influence": influence});
    let message =
        json!({"id": "message-1", "timestamp": time, "version": "1.0", "resource": "CCAE", "faults": [fault]});
    fuzz(&[&message.to_string()], |text| public::parse(text, &["CCAE".into()], &[]).is_ok());
    let report = r#"{"FaultLevel": "Separate", "NodeInfo": {"FaultDevList": [{"DeviceId": 1}], "DeviceList": {"a-Fault": "[]"}}, "CheckCode": "0"}"#;
    fuzz(&[report], |text| KINDS.iter().filter(|kind| (kind.parse)(text).is_ok()).count() > 0);
}

#[test]
fn manifests() {
    fuzz(&[include_str!("../examples/squad.yaml"), include_str!("../examples/canary.yaml")], |text| {
        let squad = |object: &Value| manifest::typed::<Squad>(object).ok();
        let Some(squad) = manifest::parse(text).ok().and_then(|objects| objects.iter().find_map(squad)) else {
            return false;
        };
        std::hint::black_box((squad.spec.template.hash(), squad.spec.strategy.threshold(squad.spec.replicas)));
        pod::build(&crate::api::GameServer::new("one", squad.spec.template.spec), "").is_ok()
    });
}
