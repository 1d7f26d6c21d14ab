//! The same work and the same checks, for Flattop and for Agones.

use std::{path::Path, time::Duration};

use flattop::{
    api::Object,
    wire::agones::{Empty, sdk_client::SdkClient},
};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    figures::Figures,
    harness::{
        checks,
        http::call,
        matchmaker::{Matchmaker, from_squad},
        nodes::Pod,
        plane::Plane,
        sidecar::Game,
    },
    measure::{Cost, Gauge, Load, cost, load, memory, percentile},
};

pub const SERVERS: usize = 1000;
pub const UP: &str = "0 to 1,000 Ready, s";
pub const DOWN: &str = "1,000 to 0, s";
pub const RATE: &str = "Allocations at 100 callers, per s";

/// A controller on a control plane of its own, with games that speak Agones' SDK.
pub trait Contender: 'static {
    type Server: Object;
    type Fleet: Object;

    fn is_available(server: &Self::Server) -> bool;
    /// A fleet named `arena`, of no servers.
    fn fleet() -> Value;
    /// The merge patch that ends a server's match.
    fn release() -> Value;
    fn plane(&self) -> &Plane;
    fn processes(&self) -> Vec<u32>;
    fn caller(&self) -> &Matchmaker;
    /// A server on its own, with a counter `rooms`, and this program as its sidecar.
    async fn game(&self, sidecar: &Path) -> Game;

    async fn cost<T>(&self, work: impl Future<Output = T>) -> (T, Cost) {
        cost(self.plane(), &self.processes(), work).await
    }

    fn resident(&self) -> f64 {
        self.processes().into_iter().map(|process| memory(process, "VmRSS")).sum()
    }

    async fn resize(&self, replicas: usize) {
        self.plane().kube.patch::<Self::Fleet>("arena", json!({"spec": {"replicas": replicas}})).await;
    }

    async fn scale_up(&self, servers: usize) -> Cost {
        let available = Gauge::start(&self.plane().kube, Self::is_available);
        let ((), cost) = self.cost(async { tokio::join!(self.resize(servers), available.reaches(servers)).0 }).await;
        checks::one_pod_for_each::<Self::Server>(&self.plane().kube, servers).await;
        cost
    }

    async fn scale_down(&self, servers: usize) -> Cost {
        let kube = &self.plane().kube;
        let (existing, pods) = (Gauge::start(kube, |_: &Self::Server| true), Gauge::start(kube, |_: &Pod| true));
        tokio::join!(existing.reaches(servers), pods.reaches(servers));
        self.cost(async { tokio::join!(self.resize(0), existing.reaches(0), pods.reaches(0)) }).await.1
    }

    /// Over gRPC. A refusal is tried again, and counts towards the time of its call.
    async fn allocate(&self, request: &Value) -> String {
        let began = Instant::now();
        loop {
            match self.caller().grpc(request, &[]).await {
                Ok(reply) => return reply.game_server_name,
                Err(refusal) => assert!(began.elapsed() < Duration::from_mins(1), "{refusal}"),
            }
        }
    }

    /// Checks that each call got a server of its own, and makes those free again.
    async fn matches(&self, calls: impl Future<Output = Load<String>>) -> (Load<String>, Cost) {
        let ((calls, cost), kube) = (self.cost(calls).await, &self.plane().kube);
        checks::all_different(&calls.replies);
        let release = async |number: usize| kube.patch::<Self::Server>(&calls.replies[number], Self::release()).await;
        load(calls.replies.len(), 32, Duration::ZERO, release).await;
        (calls, cost)
    }
}

pub async fn run<C: Contender>(contender: &C, sidecar: &Path, figures: &mut Figures) {
    contender.plane().kube.apply(&C::fleet()).await;
    let up = contender.scale_up(SERVERS).await;
    let writes = f64::from(up.writes.of(""));
    figures.add(UP, up.seconds);
    figures.add("Up: CPU of the controller, s", up.controller);
    figures.add("Up: CPU of the API server, s", up.api_server);
    figures.add("Up: CPU of the harness, s", up.harness);
    figures.add("Up: writes per server", writes / SERVERS as f64);
    figures.add("Up: conflicts, % of writes", f64::from(up.writes.of(" 409")) * 100.0 / writes);

    let request = from_squad("arena");
    let call = async |_| contender.allocate(&request).await;
    let (trickle, _) = contender.matches(load(30, 1, Duration::from_millis(500), call)).await;
    figures.add("An allocation at a trickle: p50, ms", percentile(&trickle.milliseconds, 50));
    let total = SERVERS * 9 / 10;
    let (burst, cost) = contender.matches(load(total, 100, Duration::ZERO, call)).await;
    figures.add(RATE, burst.per_second);
    figures.add("At 100 callers: p50, ms", percentile(&burst.milliseconds, 50));
    figures.add("At 100 callers: p99, ms", percentile(&burst.milliseconds, 99));
    figures.add("At 100 callers: writes each", f64::from(cost.writes.of("")) / total as f64);

    figures.add(DOWN, contender.scale_down(SERVERS).await.seconds);
    play(contender, sidecar, figures).await;
}

pub async fn weigh<C: Contender>(contender: &C, figures: &mut Figures) {
    contender.plane().kube.apply(&C::fleet()).await;
    figures.add("0 to 5,000 Ready, s", contender.scale_up(5000).await.seconds);
    figures.add("Resident memory at 5,000 servers, MiB", contender.resident());
}

/// One game beside the real sidecar, with a watch open.
async fn play<C: Contender>(contender: &C, sidecar: &Path, figures: &mut Figures) {
    let (game, available) = (contender.game(sidecar).await, Gauge::start(&contender.plane().kube, C::is_available));
    let mut client = SdkClient::connect(format!("http://127.0.0.1:{}", game.grpc)).await.unwrap();
    let mut watch = client.watch_game_server(Empty {}).await.unwrap().into_inner();
    let ask = async |path, body| assert_eq!(call(game.http, path, body).await.0, 200, "{path}");
    let matches = async {
        let mut milliseconds = Vec::new();
        for _ in 0..9 {
            let began = Instant::now();
            ask("POST /ready", "{}").await;
            available.reaches(1).await;
            milliseconds.push(began.elapsed().as_secs_f64() * 1000.0);
            ask("POST /allocate", "{}").await;
            available.reaches(0).await;
        }
        for _ in 0..100 {
            ask("POST /health", "{}").await;
            ask("PATCH /v1beta1/counters/rooms", r#"{"countDiff": 1}"#).await;
            ask("GET /gameserver", "").await;
        }
        milliseconds
    };
    let milliseconds = tokio::select! {
        milliseconds = matches => milliseconds,
        () = async { while watch.message().await.unwrap().is_some() {} } => panic!("the watch has ended"),
    };
    figures.add("`Ready()` to allocatable: p50, ms", percentile(&milliseconds, 50));
    figures.add("The sidecar's anonymous memory, MiB", memory(game.sidecar.id(), "RssAnon"));
    figures.add("The sidecar's program, MB", std::fs::metadata(sidecar).unwrap().len() as f64 / 1e6);
}
