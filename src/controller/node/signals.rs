//! The conditions that mean a fault, and the taints and conditions that an operator adds.

use std::str::FromStr;

use clap::ValueEnum;

use crate::api::{
    Node,
    verdict::{Judgement, Verdict},
};

/// Of node-problem-detector, where True is the problem.
const FATAL: [&str; 8] = [
    "KernelDeadlock",
    "ReadonlyFilesystem",
    "XfsShutdown",
    "CperHardwareErrorFatal",
    "DiskBadBlock",
    "CorruptDockerOverlay2",
    "KubeletUnhealthy",
    "ContainerRuntimeUnhealthy",
];
const WORRYING: [&str; 6] = [
    "FrequentUnregisterNetDevice",
    "FrequentKubeletRestart",
    "FrequentDockerRestart",
    "FrequentContainerdRestart",
    "KubeProxyUnhealthy",
    "NTPProblem",
];
/// Of the EKS monitoring agent, where False is.
const VITAL: [&str; 5] =
    ["KernelReady", "NetworkingReady", "StorageReady", "ContainerRuntimeReady", "AcceleratedHardwareReady"];

#[derive(Clone, Debug, PartialEq)]
pub enum Signal {
    Taint(String, Verdict),
    /// Its type, and the status that counts.
    Condition(String, String, Verdict),
}

impl FromStr for Signal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let usage =
            "give taint:KEY=VERDICT or condition:TYPE:STATUS=VERDICT, with a verdict of fine, avoid, drain or doomed";
        let (signal, verdict) = text.trim().rsplit_once('=').ok_or(usage)?;
        // Dead ends matches, so only Kubernetes' own taint may say it.
        let verdict = Verdict::from_str(verdict, true).ok().filter(|verdict| *verdict != Verdict::Dead).ok_or(usage)?;
        match signal.split(':').collect::<Vec<_>>()[..] {
            ["taint", key] if !key.is_empty() => Ok(Self::Taint(key.into(), verdict)),
            ["condition", name, status @ ("True" | "False" | "Unknown")] => {
                Ok(Self::Condition(name.into(), status.into(), verdict))
            }
            _ => Err(usage.into()),
        }
    }
}

pub fn by_taints(node: &Node, signals: &[Signal]) -> impl Iterator<Item = Judgement> {
    signals.iter().filter_map(|signal| match signal {
        Signal::Taint(key, verdict) if node.has_taint(key) => {
            Some(Judgement::new(*verdict, format!("the node has the taint {key}")))
        }
        _ => None,
    })
}

/// An operator's signal for a condition takes the place of the usual one.
pub fn by_conditions(node: &Node, signals: &[Signal]) -> impl Iterator<Item = Judgement> {
    let given = || {
        signals.iter().filter_map(|signal| match signal {
            Signal::Condition(name, status, verdict) => Some((name.as_str(), status.as_str(), *verdict)),
            Signal::Taint(..) => None,
        })
    };
    let usual = FATAL.map(|name| (name, "True", Verdict::Drain)).into_iter();
    let usual = usual
        .chain(WORRYING.map(|name| (name, "True", Verdict::Avoid)))
        .chain(VITAL.map(|name| (name, "False", Verdict::Drain)));
    let all = usual.filter(move |(name, ..)| given().all(|(other, ..)| other != *name)).chain(given());
    all.filter(|(name, status, _)| node.condition(name) == Some(status))
        .map(|(name, status, verdict)| Judgement::new(verdict, format!("the node's condition {name} is {status}")))
}
