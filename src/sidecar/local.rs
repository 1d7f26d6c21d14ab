//! `flattop sidecar --local`: the same ledger and protocols, with memory in place of a cluster.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use jiff::Timestamp;
use serde_json::{Value, json};
use tracing::{info, warn};

use super::{agones, ledger::Ledger, state::Sidecar, store::next_batch};
use crate::{
    api::{
        GameServer, Object,
        condition::stored_time,
        names::condition::SHUTDOWN,
        server::{Endpoint, EndpointPort, Sdk},
    },
    manifest,
};

const FIRST_PORT: u16 = 7777;

/// What Agones' conformance clients expect to find.
fn stock_server() -> Value {
    json!({
        "metadata": {"name": "local", "labels": {"islocal": "true"}, "annotations": {"annotation": "true"}},
        "spec": {
            "ports": [{"name": "default", "containerPort": FIRST_PORT}],
            "health": {"periodSeconds": 3, "failureThreshold": 5, "initialDelaySeconds": 10},
            "counters": {"rooms": {"count": 1, "capacity": 10}},
            "lists": {"players": {"values": ["test0", "test1", "test2"], "capacity": 100}},
        },
    })
}

pub fn load(file: Option<&Path>) -> anyhow::Result<GameServer> {
    let Some(file) = file else { return pretend_to_run(&stock_server()) };
    let documents = manifest::read(file)?;
    let kinds: Value = documents.iter().take(10).map(|document| document["kind"].clone()).collect();
    let mut found = documents.into_iter().filter_map(|mut document| match document["kind"].as_str()? {
        "GameServer" => Some(document),
        "Squad" | "GameServerSet" | "Fleet" => document.pointer_mut("/spec/template").map(Value::take),
        _ => None,
    });
    let Some(server) = found.next() else {
        bail!("{}: it holds no GameServer, Squad or Fleet with a template; its kinds are {kinds}", file.display())
    };
    pretend_to_run(&server).with_context(|| file.display().to_string())
}

/// Takes only what a game can see, so a manifest written for Agones does as well as one for Carrier.
fn pretend_to_run(given: &Value) -> anyhow::Result<GameServer> {
    let now = stored_time(Timestamp::now());
    let running = |r#type| json!({"type": r#type, "status": "True"});
    let mut server = json!({
        "metadata": {"name": "local", "namespace": "default", "uid": "1234", "resourceVersion": "v1", "generation": 1, "creationTimestamp": now},
        "spec": {"template": {"spec": {"containers": []}}},
        "status": {
            "state": "Running", "address": "127.0.0.1", "nodeName": "local", "process": {"startedAt": now},
            "conditions": [running("PodReady"), running("GameReady")],
        },
    });
    let copied = ["name", "namespace", "uid", "labels", "annotations"].map(|field| ("metadata", field));
    let visible = ["ports", "health", "counters", "lists", "readinessGates", "deletableGates", "constraints"];
    for (part, field) in copied.into_iter().chain(visible.map(|field| ("spec", field))) {
        // Agones' own examples for local mode keep counters and lists in the status.
        let in_status = ["counters", "lists"].contains(&field).then(|| &given["status"][field]);
        if let Some(value) = in_status.into_iter().chain([&given[part][field]]).find(|value| !value.is_null()) {
            server[part][field] = value.clone();
        }
    }
    let mut server: GameServer = manifest::typed(&server)?;
    server.spec.sdk = Sdk::Agones;
    let ports = server.spec.ports.iter().zip(FIRST_PORT..).map(|(port, spare)| EndpointPort {
        name: port.name.clone(),
        port: port.container_port.or(port.container_port_range.map(|range| range.min_port)).unwrap_or(spare),
        protocol: port.protocol,
        ..EndpointPort::default()
    });
    server.status_mut().endpoint = Some(Endpoint { address: "127.0.0.1".into(), ports: ports.collect() });
    server.refresh_ready(now.0);
    Ok(server)
}

pub async fn run(sidecar: &Sidecar, file: Option<PathBuf>) -> Infallible {
    futures::future::join3(apply(sidecar), expire(sidecar), reload(sidecar, file)).await.0
}

async fn apply(sidecar: &Sidecar) -> Infallible {
    loop {
        next_batch(sidecar, usize::MAX).await;
        sidecar.edit(|ledger| {
            let (wanted, outcomes) = ledger.wanted();
            store(ledger, wanted);
            ledger.finish(outcomes);
        });
    }
}

fn store(ledger: &mut Ledger, mut server: GameServer) {
    let state = agones::view::state(&server);
    if state != agones::view::state(ledger.stored()) {
        info!("the server is {state}");
    }
    server.metadata.resource_version = Some((ledger.stored().revision_in_store() + 1).to_string());
    ledger.observe(server);
}

/// On a desk any state may follow any other, so that one sidecar serves many runs of the game.
pub fn revive(ledger: &mut Ledger) {
    if ledger.stored().conditions().is_true(SHUTDOWN) {
        let revived = ledger.stored().edited(|server| {
            server.status_mut().conditions.set_or_remove(SHUTDOWN, None, Timestamp::now());
            server.refresh_ready(Timestamp::now());
        });
        store(ledger, revived);
    }
}

async fn expire(sidecar: &Sidecar) -> Infallible {
    loop {
        sidecar.until(|ledger| ledger.stored().spec.session.as_ref()?.expires.as_ref().map(drop)).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
        sidecar.edit(|ledger| {
            if ledger.stored().spec.session.as_ref().is_some_and(|session| session.has_expired(Timestamp::now())) {
                store(ledger, ledger.stored().edited(|server| server.spec.session = None));
            }
        });
    }
}

async fn reload(sidecar: &Sidecar, file: Option<PathBuf>) {
    let Some(file) = file else { return };
    let stamp = || file.metadata().ok().filter(std::fs::Metadata::is_file).map(|it| (it.modified().ok(), it.len()));
    let mut loaded = stamp();
    loop {
        tokio::time::sleep(Duration::from_millis(250)).await;
        if std::mem::replace(&mut loaded, stamp()) != loaded {
            match load(Some(&file)) {
                Ok(server) => {
                    info!("reloaded {}", file.display());
                    sidecar.load(server);
                }
                Err(error) => warn!("keeping the server as it was: {error:#}"),
            }
        }
    }
}
