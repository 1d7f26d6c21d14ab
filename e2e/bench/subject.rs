//! Flattop at its default settings, with protection and authentication on.

use std::{path::Path, time::Duration};

use flattop::api::{GameServer, Object, Pod, Squad, names::label};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    harness::{
        checks,
        http::call,
        matchmaker::{Matchmaker, from_squad},
        nodes::Nodes,
        plane::{Controller, Plane},
        squad,
    },
    measure::{Figures, Gauge, Load, cpu_seconds, load, memory, percentile},
};

struct Run<'a> {
    plane: Plane,
    leader: Controller,
    nodes: Nodes,
    caller: Matchmaker,
    available: Gauge,
    servers: usize,
    figures: &'a mut Figures,
}

pub async fn run(servers: usize, sidecar: &Path, figures: &mut Figures) {
    let (plane, leader, nodes) = Plane::running(100).await;
    let (caller, available) = (
        Matchmaker::with_token(&plane.kube, leader.allocator_port).await,
        Gauge::start(&plane.kube, GameServer::is_available),
    );
    let mut run = Run { plane, leader, nodes, caller, available, servers, figures };
    run.scale_up("None").await;
    run.scale_down("None").await;
    run.scale_up("Agones").await;
    for protocol in ["gRPC", "REST"] {
        run.allocate(&format!("{protocol}, a trickle"), 20, 1, Duration::from_millis(100)).await;
        for (callers, total) in [(1, 100), (10, servers / 2), (100, servers)] {
            run.allocate(&format!("{protocol}, {callers} at once"), total, callers, Duration::ZERO).await;
        }
    }
    run.ready_again().await;
    run.stand_idle().await;
    run.scale_down("Agones").await;
    run.weigh_sidecar(sidecar).await;
}

impl Run<'_> {
    async fn scale_up(&mut self, sdk: &str) {
        let (kube, row, count) = (&self.plane.kube, format!("Up, `sdk: {sdk}`"), self.servers as f64);
        kube.apply(&squad("arena", json!({"replicas": 0}), json!({"sdk": sdk}))).await;
        kube.wait("condition=RolledOut", "squad/arena").await;
        let processes = [
            ("Flattop", self.leader.process.id()),
            ("the API server", self.plane.api_server.id()),
            ("the harness", std::process::id()),
        ];
        let (before, cpu, began) =
            (self.plane.writes().await, processes.map(|(_, id)| cpu_seconds(id)), Instant::now());
        kube.edit_squad("arena", json!({"replicas": self.servers})).await;
        self.available.reaches(self.servers).await;
        self.figures.add(format!("{row}: s"), began.elapsed().as_secs_f64());
        for ((name, id), before) in processes.into_iter().zip(cpu) {
            self.figures.add(format!("{row}: CPU of {name}, s"), cpu_seconds(id) - before);
        }
        kube.wait(&format!("jsonpath={{.status.readyReplicas}}={}", self.servers), "squad/arena").await;
        let writes = self.plane.writes().await.since(&before);
        let of_owners = writes.of("squads/") + writes.of("gameserversets/");
        self.figures.add(format!("{row}: writes per server"), f64::from(writes.of("") - of_owners) / count);
        self.figures.add(format!("{row}: Squad and set writes per server"), f64::from(of_owners) / count);
        self.figures.add(
            format!("{row}: conflicts, % of writes"),
            f64::from(writes.of(" 409")) * 100.0 / f64::from(writes.of("")),
        );
        self.figures
            .add(format!("{row}: the leader's resident memory, MiB"), memory(self.leader.process.id(), "VmRSS"));
        checks::one_pod_each(kube, self.servers).await;
    }

    async fn scale_down(&mut self, sdk: &str) {
        let (kube, existing) = (&self.plane.kube, Gauge::start(&self.plane.kube, |_: &GameServer| true));
        existing.reaches(self.servers).await;
        let began = Instant::now();
        kube.edit_squad("arena", json!({"replicas": 0})).await;
        existing.reaches(0).await;
        self.figures.add(format!("Down, `sdk: {sdk}`: s"), began.elapsed().as_secs_f64());
        checks::one_pod_each(kube, 0).await;
        kube.run("delete squad/arena").await;
        kube.gone::<Squad>("arena").await;
    }

    /// The row's name starts with the protocol. The servers are made free again afterwards.
    async fn allocate(&mut self, row: &str, total: usize, callers: usize, pause: Duration) {
        let (request, before) = (from_squad("arena"), self.plane.writes().await);
        let call = async |_| {
            if row.starts_with("gRPC") {
                self.caller.grpc(&request, &[]).await.unwrap().game_server_name
            } else {
                self.caller.rest(&request, &[]).await.1["gameServerName"].as_str().unwrap().to_owned()
            }
        };
        let Load { replies, per_second, milliseconds } = load(total, callers, pause, call).await;
        let writes = self.plane.writes().await.since(&before);
        checks::all_different(&replies);
        if pause.is_zero() {
            self.figures.add(format!("{row}: allocations per s"), per_second);
        }
        self.figures.add(format!("{row}: p50, ms"), percentile(&milliseconds, 50));
        if callers == 100 {
            let of_protection = writes.of("PATCH pods/");
            self.figures.add(format!("{row}: p99, ms"), percentile(&milliseconds, 99));
            self.figures.add(format!("{row}: writes each"), f64::from(writes.of("") - of_protection) / total as f64);
            self.figures.add(format!("{row}: protection writes each"), f64::from(of_protection) / total as f64);
        }
        self.available.reaches(self.servers - total).await;
        load(total, 32, Duration::ZERO, async |number| self.plane.kube.set_session(&replies[number], None).await).await;
        self.available.reaches(self.servers).await;
    }

    async fn ready_again(&mut self) {
        let (mut milliseconds, mut writes) = (Vec::new(), 0);
        for _ in 0..10 {
            let name = self.caller.grpc(&from_squad("arena"), &[]).await.unwrap().game_server_name;
            let sidecar = self.nodes.sidecar(&self.plane.kube.key(&name)).unwrap();
            sidecar.until(|ledger| ledger.stored().spec.session.as_ref().map(drop)).await;
            self.available.reaches(self.servers - 1).await;
            let (before, began) = (self.plane.writes().await, Instant::now());
            sidecar.ready().await.unwrap();
            self.available.reaches(self.servers).await;
            milliseconds.push(began.elapsed().as_secs_f64() * 1000.0);
            writes += self.plane.writes().await.since(&before).of("gameservers/");
        }
        self.figures.add("`Ready()` to allocatable: p50, ms", percentile(&milliseconds, 50));
        self.figures.add("`Ready()` to allocatable: writes", f64::from(writes) / 10.0);
    }

    /// A leader with a short delay stands for five minutes without a match.
    async fn stand_idle(&mut self) {
        self.leader.process.stop("TERM").await;
        let before = self.plane.writes().await;
        self.leader = self.plane.leader(&["--idle-node-delay=1s"]).await;
        // The node that is next in line stays protected.
        let protected = Gauge::start(&self.plane.kube, |pod: &Pod| pod.label(label::PROTECTED).is_some());
        protected.reaches(self.servers.div_ceil(100)).await;
        let lifting = self.plane.writes().await.since(&before).of("");
        self.figures
            .add("Lifting protection from an idle buffer: writes per server", f64::from(lifting) / self.servers as f64);
        self.leader.process.stop("TERM").await;
        self.leader = self.plane.leader(&[]).await;
        self.caller = Matchmaker::with_token(&self.plane.kube, self.leader.allocator_port).await;
        self.allocate("gRPC, 100 at once, after standing idle", self.servers, 100, Duration::ZERO).await;
    }

    async fn weigh_sidecar(&mut self, program: &Path) {
        let own = self.plane.place("weighed", json!({"sdk": "Agones", "counters": {"rooms": {}}}), json!({})).await;
        let game = self.plane.sidecar(program, &own, "weighed", "agones").await;
        let mut client =
            flattop::wire::agones::sdk_client::SdkClient::connect(format!("http://127.0.0.1:{}", game.grpc))
                .await
                .unwrap();
        let mut watch = client.watch_game_server(flattop::wire::agones::Empty {}).await.unwrap().into_inner();
        let round = [
            ("POST /health", "{}"),
            ("POST /allocate", ""),
            ("PATCH /v1beta1/counters/rooms", r#"{"countDiff": 1}"#),
            ("GET /gameserver", ""),
            ("POST /ready", ""),
        ];
        let play = async {
            for (path, body) in round.into_iter().cycle().take(500) {
                assert_eq!(call(game.http, path, body).await.0, 200);
            }
        };
        tokio::select! {
            () = play => {}
            () = async { while watch.message().await.unwrap().is_some() {} } => panic!("the watch has ended"),
        }
        self.figures.add("A sidecar's anonymous memory after 100 matches, MiB", memory(game.sidecar.id(), "RssAnon"));
    }
}
