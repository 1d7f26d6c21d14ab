//! Public faults: messages that raise or clear one fault on some nodes.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;

use super::reports::verdict_of;
use crate::api::verdict::{Judgement, Verdict};

const USUAL_CODES: [(&str, &str); 4] = [
    ("200001006", "NotHandleFault"),
    ("010001001", "SubHealthFault"),
    ("110001022", "PreSeparateNPU"),
    ("220001001", "SeparateNPU"),
];
/// 13 digits, from the start of 2025.
const MILLISECONDS: std::ops::Range<i64> = 1_735_689_600_000..10_000_000_000_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Name(String),
    Serial(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Occur,
    Recover,
    Once,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assertion {
    pub kind: Kind,
    pub judgement: Judgement,
    /// The message's timestamp. Of two assertions about one fault, the later counts.
    pub sent: i64,
}

/// By node, and by sender and fault id.
pub type Assertions = BTreeMap<(Target, String), Assertion>;

#[derive(Deserialize)]
struct Message {
    id: String,
    timestamp: i64,
    version: String,
    resource: String,
    faults: Vec<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    fault_id: String,
    fault_type: String,
    fault_code: String,
    fault_time: i64,
    assertion: Kind,
    fault_location: Option<BTreeMap<String, String>>,
    description: Option<String>,
    influence: Vec<Influence>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Influence {
    node_name: Option<String>,
    #[serde(rename = "nodeSN")]
    node_sn: Option<String>,
    device_ids: Vec<u8>,
}

fn check(rules: &[(&str, bool)]) -> Result<(), String> {
    rules.iter().find(|(_, holds)| !holds).map_or(Ok(()), |(field, _)| Err(format!("{field} is not valid")))
}

fn is_id(id: &str) -> bool {
    (8..=128).contains(&id.len()) && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// The assertions, and why any were dropped. A bad header refuses the whole message.
pub fn parse(text: &str, senders: &[String], codes: &[(String, String)]) -> Result<(Assertions, Vec<String>), String> {
    let message: Message = serde_json::from_str(text).map_err(|error| error.to_string())?;
    check(&[
        ("id", is_id(&message.id)),
        ("timestamp", MILLISECONDS.contains(&message.timestamp)),
        ("version", message.version == "1.0"),
        ("resource", senders.contains(&message.resource)),
        ("the number of faults", (1..=100).contains(&message.faults.len())),
    ])?;
    let (mut assertions, mut dropped) = (Assertions::new(), Vec::new());
    for (index, fault) in message.faults.iter().enumerate() {
        match entry(fault, codes) {
            Ok((entry, verdict, targets)) => {
                let cause = format!("{} reports the {} fault {}", message.resource, entry.fault_type, entry.fault_code);
                let assertion = Assertion {
                    kind: entry.assertion,
                    judgement: Judgement::new(verdict, cause),
                    sent: message.timestamp,
                };
                let source = format!("{}/{}", message.resource, entry.fault_id);
                assertions.extend(targets.into_iter().map(|target| ((target, source.clone()), assertion.clone())));
            }
            Err(cause) => dropped.push(format!("faults[{index}]: {cause}")),
        }
    }
    Ok((assertions, dropped))
}

fn entry(fault: &Value, codes: &[(String, String)]) -> Result<(Entry, Verdict, Vec<Target>), String> {
    let entry = Entry::deserialize(fault).map_err(|error| error.to_string())?;
    let are_devices =
        |ids: &[u8]| !ids.is_empty() && ids.iter().filter(|id| **id < 32).collect::<BTreeSet<_>>().len() == ids.len();
    let is_location = |pairs: &BTreeMap<String, String>| {
        pairs.len() <= 10 && pairs.iter().all(|(key, value)| key.len() <= 16 && value.len() <= 128)
    };
    let is_description = |text: &String| text.chars().count() <= 512 && !text.contains(['\t', '\n', '\r']);
    check(&[
        ("faultId", is_id(&entry.fault_id)),
        ("faultType", ["NPU", "Node", "Network", "Storage"].contains(&&*entry.fault_type)),
        ("faultTime", MILLISECONDS.contains(&entry.fault_time)),
        ("faultLocation", entry.fault_location.as_ref().is_none_or(is_location)),
        ("description", entry.description.as_ref().is_none_or(is_description)),
        ("influence", (1..=1000).contains(&entry.influence.len())),
        ("deviceIds", entry.influence.iter().all(|it| are_devices(&it.device_ids))),
    ])?;
    let mut known = codes.iter().map(|(code, level)| (code.as_str(), level.as_str())).chain(USUAL_CODES);
    let (_, level) = known.find(|(code, _)| *code == entry.fault_code).ok_or("faultCode is not a configured one")?;
    let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    let target = |it: &Influence| given(&it.node_name).map(Target::Name).or(given(&it.node_sn).map(Target::Serial));
    let targets = entry.influence.iter().map(target).collect::<Option<_>>().ok_or("influence names no node")?;
    Ok((entry, verdict_of(level)?, targets))
}
