//! `flattop status nodes`.

use std::collections::HashMap;

use anyhow::bail;
use kube::ResourceExt;
use serde::Serialize;

use super::collect;
use crate::{
    api::{
        GameServer, Node, Object,
        names::{annotation, label},
        verdict::Verdict,
    },
    cli::{Format, print, table},
    cluster::{Cluster, watch::Scope},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row<'a> {
    pub name: &'a str,
    pub verdict: Verdict,
    pub cause: String,
    #[serde(flatten)]
    pub tally: Tally,
    accelerators: Vec<&'a str>,
    runtime: Option<String>,
    runtime_endpoint: Option<&'a str>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Tally {
    pub servers: u32,
    pub live: u32,
    pub ready: u32,
    /// Idle servers whose protection has been lifted.
    pub evictable: u32,
}

pub fn rows<'a>(nodes: impl Iterator<Item = &'a Node>, servers: impl Iterator<Item = &'a GameServer>) -> Vec<Row<'a>> {
    let mut counts: HashMap<&str, Tally> = HashMap::new();
    for server in servers.filter(|server| !server.is_stopped()) {
        let count = counts.entry(&server.status().node_name).or_default();
        count.servers += 1;
        count.live += u32::from(server.is_live());
        count.ready += u32::from(server.is_available());
        count.evictable += u32::from(server.unprotected_mark().is_some());
    }
    let row = |node: &'a Node| {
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
    };
    nodes.map(row).collect()
}

pub(super) async fn status(cluster: &Cluster, name: Option<String>, format: Option<Format>) -> anyhow::Result<()> {
    let by = |field| Scope { fields: name.as_ref().map(|name| format!("{field}={name}")), ..Scope::default() };
    let (nodes, servers) = (by("metadata.name"), by("status.nodeName"));
    let (nodes, servers) =
        tokio::try_join!(collect::<Node>(cluster, &nodes), collect::<GameServer>(cluster, &servers))?;
    if let Some(name) = name.filter(|_| nodes.is_empty()) {
        bail!("there is no node {name}");
    }
    let rows = rows(nodes.iter(), servers.iter());
    if let Some(format) = format {
        return format.print(&rows);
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
        rows.into_iter().map(cells),
    ))
}
