//! Whether cost stays level as one Squad grows tenfold, and how long callers wait when things happen to the leader.

use std::time::Duration;

use flattop::api::{GameServer, Object};
use futures::future::join_all;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    contest::Contender,
    figures::Figures,
    harness::{
        checks,
        matchmaker::{Matchmaker, from_squad},
        squad,
    },
    measure::{Cost, Gauge, load, percentile},
    ours::Flattop,
};

const ALLOCATIONS: usize = 800;

pub async fn run(figures: &mut Figures) {
    for (column, servers) in [("1,000 servers", 1000), ("10,000 servers", 10_000)] {
        figures.column(column);
        let mut flattop = Flattop::start().await;
        flattop.arena(json!({}), json!({})).await;
        each(figures, "Up", &flattop.scale_up(servers).await, servers);
        figures.add("The leader's resident memory, MiB", flattop.resident());
        allocate(&flattop, figures).await;
        look(&flattop, figures).await;
        fail_over(&mut flattop, figures).await;
        each(figures, "Down", &flattop.scale_down(servers).await, servers);
    }
    figures.column("2,000 servers");
    allocate_during_a_scale_up(&Flattop::start().await, figures).await;
}

fn each(figures: &mut Figures, work: &str, cost: &Cost, count: usize) {
    figures.add(format!("{work}: ms each"), cost.seconds * 1000.0 / count as f64);
    figures.add(format!("{work}: Flattop's CPU, ms each"), cost.controller * 1000.0 / count as f64);
    figures.add(format!("{work}: writes each"), f64::from(cost.writes.of("")) / count as f64);
}

async fn allocate(flattop: &Flattop, figures: &mut Figures) {
    let (kube, request) = (&flattop.plane.kube, from_squad("arena"));
    // A Squad's first session has each of its servers looked at again, once.
    flattop.matches(load(1, 1, Duration::ZERO, async |_| flattop.allocate(&request).await)).await;
    let calls = load(ALLOCATIONS, 100, Duration::ZERO, async |_| flattop.allocate(&request).await);
    each(figures, "Allocation at 100 callers", &flattop.matches(calls).await.1, ALLOCATIONS);

    let all = kube.list::<GameServer>().await;
    for server in all.iter().step_by(all.len() / 100) {
        kube.patch::<GameServer>(server.name(), json!({"metadata": {"labels": {"map": "rare"}}})).await;
    }
    let is_rare = json!({"key": "map", "operator": "In", "values": ["rare"]});
    for (name, selector) in [
        ("a label", json!({"matchLabels": {"map": "rare"}})),
        ("an expression", json!({"matchExpressions": [is_rare]})),
    ] {
        let request = json!({"namespace": "games", "gameServerSelectors": [selector]});
        let calls = load(100, 1, Duration::ZERO, async |_| flattop.allocate(&request).await);
        let (calls, _) = flattop.matches(calls).await;
        figures.add(format!("One of 100 servers by {name}: p50, ms"), percentile(&calls.milliseconds, 50));
    }
}

async fn seconds<T>(work: impl Future<Output = T>) -> f64 {
    let began = Instant::now();
    work.await;
    began.elapsed().as_secs_f64()
}

/// By turns, because the API server answers some lists from its cache and others, far more slowly, from etcd.
async fn look(flattop: &Flattop, figures: &mut Figures) {
    let kube = &flattop.plane.kube;
    for _ in 0..3 {
        figures.add("Listing the servers, s", seconds(kube.list::<GameServer>()).await);
        figures.add("`flattop status`, s", seconds(async { kube.flattop("status").await.unwrap() }).await);
    }
}

/// A caller on the standby asks until it is served, from the moment of the signal.
async fn fail_over(flattop: &mut Flattop, figures: &mut Figures) {
    let request = from_squad("arena");
    for (row, signal) in [("Allocation resumes after a graceful stop, s", "TERM"), ("After `kill -9`, s", "KILL")] {
        let standby = flattop.plane.controller(&[]).await;
        flattop.caller = Matchmaker::with_token(&flattop.plane.kube, standby.allocator_port).await;
        let calls = load(20, 1, Duration::ZERO, async |_| flattop.allocate(&request).await).await;
        figures.add("An allocation through the standby: p50, ms", percentile(&calls.milliseconds, 50));
        let mut old = std::mem::replace(&mut flattop.leader, standby);
        let change = async {
            old.process.stop(signal).await;
            flattop.allocate(&request).await
        };
        figures.add(row, seconds(change).await);
    }
    let restart = async {
        flattop.restart(&[]).await;
        flattop.allocate(&request).await
    };
    figures.add("A restart, until everything is listed, s", seconds(restart).await);
    figures.add("The new leader's resident memory, MiB", flattop.resident());
    for server in flattop.plane.kube.list::<GameServer>().await.iter().filter(|server| server.is_live()) {
        flattop.plane.kube.set_session(server.name(), None).await;
    }
}

/// The calls keep their pace whether or not earlier ones have been answered.
async fn allocate_during_a_scale_up(flattop: &Flattop, figures: &mut Figures) {
    let (kube, request) = (&flattop.plane.kube, from_squad("lobby"));
    let available = Gauge::start(kube, |it: &GameServer| it.is_available() && it.name().starts_with("arena"));
    kube.apply(&Flattop::fleet()).await;
    kube.apply(&squad("lobby", json!({"replicas": 1000}), json!({}))).await;
    kube.wait("jsonpath={.status.availableReplicas}=1000", "squad/lobby").await;
    flattop.allocate(&request).await;
    let call = async |number: u32| {
        tokio::select! {
            () = sleep(Duration::from_millis(50) * number) => {}
            () = available.reaches(2000) => return None,
        }
        let began = Instant::now();
        Some((flattop.allocate(&request).await, began.elapsed().as_secs_f64() * 1000.0))
    };
    let up = seconds(async { tokio::join!(flattop.resize(2000), available.reaches(2000)) });
    let (up, calls) = tokio::join!(up, join_all((0..999).map(call)));
    figures.add("Up, with sidecars, beside 20 allocations a second: ms each", up / 2.0);
    let (servers, milliseconds): (Vec<_>, Vec<_>) = calls.into_iter().flatten().unzip();
    checks::all_different(&servers);
    for rank in [50, 99] {
        figures.add(format!("20 allocations a second during a scale-up: p{rank}, ms"), percentile(&milliseconds, rank));
    }
}
