//! Flattop at its default settings, with protection and authentication on.

use std::path::Path;

use flattop::api::{GameServer, Squad};
use serde_json::{Value, json};

use crate::{
    contest::Contender,
    harness::{
        matchmaker::Matchmaker,
        nodes::{Nodes, Options},
        plane::{Controller, Plane},
        sidecar::Game,
        squad,
    },
};

pub struct Flattop {
    pub leader: Controller,
    pub caller: Matchmaker,
    _nodes: Nodes,
    pub plane: Plane,
}

impl Flattop {
    pub async fn start() -> Self {
        Self::on(Options::default()).await
    }

    pub async fn on(nodes: Options) -> Self {
        let plane = Plane::start().await;
        let (leader, nodes) = tokio::join!(plane.leader(&[]), Nodes::with(&plane.kube, 100, nodes));
        let caller = Matchmaker::with_token(&plane.kube, leader.allocator_port).await;
        Self { leader, caller, _nodes: nodes, plane }
    }

    pub async fn restart(&mut self, arguments: &[&str]) {
        self.leader.process.stop("TERM").await;
        self.leader = self.plane.leader(arguments).await;
        self.caller = Matchmaker::with_token(&self.plane.kube, self.leader.allocator_port).await;
    }

    /// Makes `arena` anew, with no servers. It has no sidecar, unless `server` says so.
    pub async fn arena(&self, mut spec: Value, server: Value) {
        let kube = &self.plane.kube;
        kube.run("delete squads --all").await;
        spec["replicas"] = 0.into();
        kube.apply(&squad("arena", spec, server)).await;
    }
}

impl Contender for Flattop {
    type Server = GameServer;
    type Fleet = Squad;

    fn is_available(server: &GameServer) -> bool {
        server.is_available()
    }

    fn fleet() -> Value {
        squad("arena", json!({"replicas": 0}), json!({"sdk": "Agones"}))
    }

    fn release() -> Value {
        json!({"spec": {"session": null}})
    }

    fn plane(&self) -> &Plane {
        &self.plane
    }

    fn processes(&self) -> Vec<u32> {
        vec![self.leader.process.id()]
    }

    fn caller(&self) -> &Matchmaker {
        &self.caller
    }

    async fn game(&self, sidecar: &Path) -> Game {
        let spec =
            json!({"sdk": "Agones", "health": {"disabled": true}, "counters": {"rooms": {}}, "lists": {"players": {}}});
        let own = self.plane.place("alone", spec, json!({})).await;
        self.plane.sidecar(sidecar, &own, "alone", "agones").await
    }
}
