//! The fault feed: ConfigMaps in, and out a record of faults for each node.
//!
//! The record is an annotation on the node. So it outlasts the controller, a message that has been deleted, and a
//! report that has turned malformed.

pub mod public;
pub mod reports;

use std::collections::{BTreeMap, HashMap};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};

use self::{
    public::{Assertion, Assertions, Kind, Target},
    reports::KINDS,
};
use super::Settings;
use crate::api::{
    Key, Node, Object,
    names::annotation,
    verdict::{Judgement, Verdict},
};

pub const LABELS: [&str; 2] = ["mx-consumer-cim", "mc-consumer-publicfault"];
const SHORTEST_FAULT: SignedDuration = SignedDuration::from_secs(5);
const MOST_ASSERTIONS: usize = 50_000;
/// An annotation has limited room.
const MOST_ON_A_NODE: usize = 128;

/// By source.
pub type Record = BTreeMap<String, Fault>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    #[serde(flatten)]
    pub judgement: Judgement,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub public: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    sent: i64,
    since: Timestamp,
    pub until: Option<Timestamp>,
}

impl Fault {
    pub fn holds(&self, now: Timestamp) -> bool {
        self.public.and_then(|span| span.until).is_none_or(|until| now < until)
    }
}

#[derive(Default)]
pub struct Feed {
    /// How many watches have yet to list. Until none has, a fault that seems to have cleared may only be unread.
    pub unlisted: usize,
    /// The data last read from each ConfigMap, so that the same bad data is complained of once.
    seen: HashMap<Key, Option<BTreeMap<String, String>>>,
    /// By node, source and namespace. `None` is a malformed report, which leaves the record as it is.
    reports: BTreeMap<(String, &'static str, String), Option<Judgement>>,
    /// Each with the ConfigMap that holds it, or none once that has moved on.
    assertions: BTreeMap<(Target, String), (Assertion, Option<Key>)>,
}

impl Feed {
    /// Returns what is wrong with the ConfigMap.
    pub fn read(&mut self, map: &ConfigMap, settings: &Settings) -> Option<String> {
        if !settings.fault_namespaces.iter().any(|namespace| namespace == map.ns())
            || self.seen.get(&map.key()) == Some(&map.data)
        {
            return None;
        }
        self.forget(&map.key());
        self.seen.insert(map.key(), map.data.clone());
        let entry = |label: &str, key: &str| map.data.as_ref().filter(|_| map.label(label) == Some("true"))?.get(key);
        let mut complaints = Vec::new();
        for kind in &KINDS {
            if let Some((node, text)) = map.name().strip_prefix(kind.prefix).zip(entry(LABELS[0], kind.key)) {
                let report = (kind.parse)(text).map_err(|cause| complaints.push(format!("{}: {cause}", kind.key)));
                self.reports.insert((node.into(), kind.source, map.ns().into()), report.ok());
            }
        }
        match entry(LABELS[1], "PublicFault")
            .map(|text| public::parse(text, &settings.fault_senders, &settings.fault_code))
        {
            Some(Ok((assertions, dropped))) => {
                complaints.extend(dropped.into_iter().chain(self.hear(assertions, &map.key())));
            }
            Some(Err(cause)) => complaints.push(format!("PublicFault: {cause}")),
            None => {}
        }
        (!complaints.is_empty()).then(|| complaints.join("; "))
    }

    fn hear(&mut self, assertions: Assertions, from: &Key) -> Option<String> {
        for (subject, assertion) in assertions {
            match self.assertions.get(&subject) {
                None if self.assertions.len() >= MOST_ASSERTIONS => {
                    return Some(format!("more than {MOST_ASSERTIONS} faults are held"));
                }
                Some((known, _)) if known.sent > assertion.sent => {}
                _ => drop(self.assertions.insert(subject, (assertion, Some(from.clone())))),
            }
        }
        None
    }

    /// Clears a deleted ConfigMap's reports. What it asserted stays.
    pub fn forget(&mut self, map: &Key) {
        self.seen.remove(map);
        for kind in &KINDS {
            if let Some(node) = map.name.strip_prefix(kind.prefix) {
                self.reports.remove(&(node.into(), kind.source, map.namespace.clone()));
            }
        }
        self.assertions.values_mut().for_each(|(_, holder)| _ = holder.take_if(|holder| holder == map));
    }

    /// Drops the assertions that no ConfigMap holds any longer. Every node's record must be stored and up to date.
    pub fn prune(&mut self) {
        self.assertions.retain(|_, (_, holder)| holder.is_some());
    }

    /// The node's stored record, brought up to date.
    pub fn record(&self, node: &Node, now: Timestamp) -> Record {
        let mut record: Record =
            node.annotation(annotation::FAULTS).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        for source in KINDS.map(|kind| kind.source) {
            let from = (node.name().to_owned(), source, String::new());
            let reports =
                self.reports.range(from..).take_while(|((name, other, _), _)| name == node.name() && *other == source);
            let stored = record.remove(source).map(|fault| fault.judgement);
            let worst = reports.filter_map(|(_, report)| report.clone().or(stored.clone())).max_by_key(|it| it.verdict);
            let worst = worst.or(stored.filter(|_| self.unlisted > 0));
            record.extend(
                worst
                    .filter(|it| it.verdict != Verdict::Fine)
                    .map(|judgement| (source.into(), Fault { judgement: brief(judgement), public: None })),
            );
        }
        let serial = node.annotation("product-serial-number").map(|serial| Target::Serial(serial.into()));
        let about_it = serial.into_iter().chain([Target::Name(node.name().into())]).flat_map(|target| {
            self.assertions.range((target.clone(), String::new())..).take_while(move |((other, _), _)| *other == target)
        });
        let heard: Vec<_> = about_it.map(|((_, source), (assertion, _))| (source, assertion)).collect();
        // A fault that is over stays on record while a message about it could be read again.
        record.retain(|source, fault| {
            self.unlisted > 0 || fault.holds(now) || heard.iter().any(|(heard, _)| *heard == source)
        });
        for (source, assertion) in heard {
            if record.len() < MOST_ON_A_NODE || record.contains_key(source) {
                record.insert(source.clone(), apply(record.get(source), assertion, now));
            }
        }
        record
    }
}

fn brief(mut judgement: Judgement) -> Judgement {
    judgement.cause = judgement.cause.chars().filter(|c| !c.is_control()).take(200).collect();
    judgement
}

fn apply(stored: Option<&Fault>, Assertion { kind, judgement, sent }: &Assertion, now: Timestamp) -> Fault {
    let earlier = stored.and_then(|fault| Some((fault, fault.public?)));
    let since = match earlier {
        // A recovery wins over what was sent in the same millisecond.
        Some((fault, span))
            if span.sent > *sent || span.sent == *sent && (*kind != Kind::Recover || span.until.is_some()) =>
        {
            return fault.clone();
        }
        Some((fault, span)) if fault.holds(now) => span.since,
        _ if *kind == Kind::Recover => now - SHORTEST_FAULT,
        _ => now,
    };
    let until = (*kind != Kind::Occur).then(|| since + SHORTEST_FAULT);
    Fault { judgement: judgement.clone(), public: Some(Span { sent: *sent, since, until }) }
}
