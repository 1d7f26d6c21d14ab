//! The node, device and switch reports of Ascend's fault agents. Each states the whole of what it covers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

use crate::api::verdict::{Judgement, Verdict};

pub struct Kind {
    /// Of the ConfigMap's name, before the node's.
    pub prefix: &'static str,
    pub key: &'static str,
    pub source: &'static str,
    pub parse: fn(&str) -> Result<Judgement, String>,
}

pub const KINDS: [Kind; 3] = [
    Kind { prefix: "mindx-dl-nodeinfo-", key: "NodeInfo", source: "node", parse: node },
    Kind { prefix: "mindx-dl-deviceinfo-", key: "DeviceInfoCfg", source: "device", parse: device },
    Kind { prefix: "mindx-dl-deviceinfo-", key: "SwitchInfoCfg", source: "switch", parse: switch },
];

/// "Nothing new" is a drain, and "move work now" is doom. Neither ends a match.
pub fn verdict_of(level: &str) -> Result<Verdict, String> {
    Ok(match level {
        "" | "NotHandle" | "NotHandleFault" | "Healthy" => Verdict::Fine,
        "SubHealthFault" | "SubHealthy" => Verdict::Avoid,
        "PreSeparate" | "PreSeparateFault" | "PreSeparateNPU" | "RestartRequest" | "RestartBusiness"
        | "FreeRestartNPU" | "RestartNPU" => Verdict::Drain,
        "Separate" | "SeparateFault" | "SeparateNPU" | "ManuallySeparateNPU" | "UnHealthy" => Verdict::Doomed,
        _ => return Err(format!("{level:?} is not a fault level")),
    })
}

/// Of `(level, what has it)`.
fn worst<'a>(faults: impl IntoIterator<Item = (&'a str, String)>) -> Result<Judgement, String> {
    let judge = |(level, subject)| Ok(Judgement::new(verdict_of(level)?, format!("{subject} reports {level}")));
    let all = faults.into_iter().map(judge).collect::<Result<Vec<_>, String>>()?;
    Ok(all.into_iter().max_by_key(|judgement| judgement.verdict).unwrap_or_default())
}

fn decode<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_str(text).map_err(|error| error.to_string())
}

/// SHA-256 of the JSON that Go would write, which escapes five characters that serde leaves alone.
pub fn check_code(inner: &impl Serialize) -> String {
    let json = serde_json::to_string(inner).unwrap_or_default();
    let escape = |json: String, c: char| json.replace(c, &format!("\\u{:04x}", u32::from(c)));
    let digest = Sha256::digest(['<', '>', '&', '\u{2028}', '\u{2029}'].into_iter().fold(json, escape));
    digest
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

#[derive(Deserialize)]
struct Checked<T> {
    #[serde(rename = "NodeInfo", alias = "DeviceInfo")]
    inner: T,
    #[serde(rename = "CheckCode", default)]
    code: String,
}

fn checked<T: DeserializeOwned + Serialize>(text: &str) -> Result<T, String> {
    let Checked { inner, code } = decode(text)?;
    if code == check_code(&inner) { Ok(inner) } else { Err("its CheckCode does not match".into()) }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct NodeInfo {
    fault_dev_list: Option<Vec<FaultyPart>>,
    node_status: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct FaultyPart {
    device_type: String,
    device_id: i64,
    fault_code: Option<Vec<String>>,
    fault_level: String,
}

fn node(text: &str) -> Result<Judgement, String> {
    let info: NodeInfo = checked(text)?;
    let parts = info
        .fault_dev_list
        .iter()
        .flatten()
        .map(|it| (&*it.fault_level, format!("{} {}", it.device_type, it.device_id)));
    worst([(&*info.node_status, "the node".into())].into_iter().chain(parts))
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct DeviceInfo {
    device_list: Option<BTreeMap<String, String>>,
    update_time: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FaultyChip {
    npu_name: String,
    fault_level: String,
}

fn device(text: &str) -> Result<Judgement, String> {
    let lists = checked::<DeviceInfo>(text)?.device_list.unwrap_or_default();
    let mut chips = Vec::new();
    for (_, faults) in lists.iter().filter(|(key, faults)| key.ends_with("-Fault") && !faults.is_empty()) {
        chips.extend(decode::<Option<Vec<FaultyChip>>>(faults)?.unwrap_or_default());
    }
    let unhealthy = lists.iter().find(|(key, chips)| key.ends_with("Unhealthy") && !chips.is_empty());
    let unhealthy = unhealthy.map(|(_, chips)| Judgement::new(Verdict::Drain, format!("{chips} is unhealthy")));
    let by_level = worst(chips.iter().map(|chip| (&*chip.fault_level, chip.npu_name.clone())))?;
    Ok(unhealthy.filter(|it| it.verdict > by_level.verdict).unwrap_or(by_level))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct SwitchInfo {
    fault_level: String,
    node_status: String,
}

fn switch(text: &str) -> Result<Judgement, String> {
    let SwitchInfo { fault_level, node_status } = decode(text)?;
    // For a switch, a restart cuts the node off.
    let level = if fault_level == "RestartRequest" { "Separate" } else { &fault_level };
    worst([&*node_status, level].map(|level| (level, "its switch".to_owned())))
}
