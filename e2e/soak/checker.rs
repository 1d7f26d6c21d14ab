//! Reads the watch history and the callers' log. It decodes objects by itself, and uses none of Flattop's rules.

use std::{collections::HashMap, convert::Infallible};

use flattop::{
    api::Object,
    cluster::watch::{Event, Scope},
};
use kube::{Resource, api::ObjectMeta};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::Instant;

use crate::harness::{kube::Kube, nodes::Pod};

#[derive(Resource, Clone, Deserialize)]
#[resource(inherit = flattop::api::GameServer)]
struct Server {
    metadata: ObjectMeta,
    status: Status,
}

#[derive(Clone, Deserialize)]
struct Status {
    state: String,
}

/// From the reply that named the server until just before its players left.
pub struct Match {
    pub request: String,
    pub server: String,
    pub began: Instant,
    pub ended: Instant,
}

#[derive(Default)]
pub struct History {
    /// For each server, when it or its pod was first seen to be on its way out.
    endings: HashMap<String, (Instant, &'static str)>,
    /// By node and port, the pod that has it.
    ports: HashMap<(String, i32), String>,
    clashes: Vec<String>,
    pub servers: usize,
}

pub async fn record(kube: &Kube, history: &Mutex<History>) -> Infallible {
    let on_server = |event| {
        let (is_gone, Event::<Server>::Listed(server) | Event::Changed(server) | Event::Deleted(server)) =
            (matches!(event, Event::Deleted(_)), event)
        else {
            return;
        };
        let mut history = history.lock();
        history.servers += usize::from(is_gone);
        if is_gone || server.is_deleting() || ["Failed", "Exited"].contains(&&*server.status.state) {
            history.endings.entry(server.name().into()).or_insert((Instant::now(), "it was deleted or stopped"));
        }
    };
    let on_pod = |event: Event<Pod>| {
        let mut history = history.lock();
        match event {
            // A list is not in order, and some of what it omits is long gone.
            Event::ListEnded { keys, .. } => history.ports.retain(|_, pod| keys.contains(&kube.key(pod))),
            Event::Listed(_) => {}
            Event::Deleted(pod) => {
                pod.host_ports().for_each(|(port, _)| drop(history.ports.remove(&(pod.node().into(), port))));
            }
            Event::Changed(pod) if pod.is_deleting() => {
                _ = history.endings.entry(pod.name().into()).or_insert((Instant::now(), "its pod was deleted"));
            }
            Event::Changed(pod) => {
                for (port, _) in pod.host_ports().filter(|_| !pod.node().is_empty()) {
                    if let Some(other) = history
                        .ports
                        .insert((pod.node().into(), port), pod.name().into())
                        .filter(|other| other != pod.name())
                    {
                        history.clashes.push(format!(
                            "{other} and {} share the port {port} on {}",
                            pod.name(),
                            pod.node()
                        ));
                    }
                }
            }
        }
    };
    tokio::join!(kube.cluster.follow(Scope::default(), on_server), kube.cluster.follow(Scope::default(), on_pod)).0
}

pub fn fouls(history: &History, matches: &mut [Match]) -> Vec<String> {
    let mut fouls = history.clashes.clone();
    matches.sort_by(|a, b| (&a.server, a.began).cmp(&(&b.server, b.began)));
    let overlapping =
        matches.windows(2).filter(|pair| pair[0].server == pair[1].server && pair[1].began < pair[0].ended);
    fouls.extend(
        overlapping.map(|pair| format!("{} was handed to {} and {}", pair[0].server, pair[0].request, pair[1].request)),
    );
    for Match { request, server, ended, .. } in matches.iter() {
        if let Some((_, how)) = history.endings.get(server).filter(|(seen, _)| seen < ended) {
            fouls.push(format!("{request} lost {server}: {how}"));
        }
    }
    fouls
}
