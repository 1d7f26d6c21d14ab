//! `flattop status nodes`.

use std::collections::HashMap;

use anyhow::Context;
use kube::ResourceExt;
use serde::Serialize;

use super::{Format, print, table};
use crate::{
    api::{
        GameServer, Node, Object,
        names::{annotation, label},
        verdict::Verdict,
    },
    cluster::{Cluster, watch::Scope},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row<'a> {
    name: &'a str,
    verdict: Verdict,
    cause: String,
    #[serde(flatten)]
    tally: Tally,
    accelerators: Vec<&'a str>,
    runtime: Option<String>,
    runtime_endpoint: Option<&'a str>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Tally {
    servers: u32,
    live: u32,
    ready: u32,
    /// Idle servers whose protection has been lifted.
    evictable: u32,
}

pub async fn status(cluster: &Cluster, format: Option<Format>) -> anyhow::Result<()> {
    let everywhere = Scope::default();
    let (nodes, servers) =
        tokio::join!(cluster.collect::<Node>(&everywhere), cluster.collect::<GameServer>(&everywhere));
    let (nodes, servers) = (nodes.context("cannot list nodes")?, servers.context("cannot list game servers")?);
    let mut counts: HashMap<&str, Tally> = HashMap::new();
    for server in servers.iter().filter(|server| !server.is_stopped()) {
        let count = counts.entry(&server.status().node_name).or_default();
        count.servers += 1;
        count.live += u32::from(server.is_live());
        count.ready += u32::from(server.is_available());
        count.evictable += u32::from(server.unprotected_mark().is_some());
    }
    let rows = nodes.iter().map(|node| {
        let judgement = node.judge();
        Row {
            name: node.name(),
            verdict: judgement.verdict,
            cause: judgement.cause,
            tally: counts.get(node.name()).copied().unwrap_or_default(),
            accelerators: node.labels().keys().filter_map(|key| key.strip_prefix(label::ACCELERATOR_PREFIX)).collect(),
            runtime: node.runtime().map(|(name, version)| format!("{name} {version}")),
            runtime_endpoint: node.annotation(annotation::RUNTIME_ENDPOINT),
        }
    });
    if let Some(format) = format {
        return format.print(&rows.collect::<Vec<_>>());
    }
    let cells = |row: Row| {
        let [all, live, ready, evictable] =
            [row.tally.servers, row.tally.live, row.tally.ready, row.tally.evictable].map(|it| it.to_string());
        [
            row.name.into(),
            row.verdict.to_string(),
            all,
            live,
            ready,
            evictable,
            row.accelerators.join(","),
            row.runtime.unwrap_or_default(),
            row.cause,
        ]
    };
    print(table::render(
        ["NAME", "VERDICT", "SERVERS", "LIVE", "READY", "EVICTABLE", "ACCELERATORS", "RUNTIME", "CAUSE"],
        rows.map(cells),
    ))
}
