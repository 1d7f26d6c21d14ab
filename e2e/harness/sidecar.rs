//! A sidecar as a process, with its pod's own token.

use std::ffi::OsStr;

use flattop::api::GameServer;
use serde_json::{Value, json};

use super::{
    kube::Kube,
    merged,
    nodes::BY_HAND,
    plane::Plane,
    process::{Daemon, command, free_port},
    server,
};

pub struct Game {
    pub sidecar: Daemon,
    pub grpc: u16,
    pub http: u16,
}

impl Plane {
    /// Applies a server, and returns a kubeconfig with the token that its sidecar would get.
    pub async fn place(&self, name: &str, spec: Value, annotations: Value) -> Kube {
        let annotations: Value = merged(json!({BY_HAND: ""}), &annotations);
        let account = spec["template"]["spec"]["serviceAccountName"].as_str().unwrap_or("carrier-sdk").to_owned();
        self.kube.apply(&merged(server(name, spec), &json!({"metadata": {"annotations": annotations}}))).await;
        self.kube.when(name, "to run", |it: &GameServer| it.status().process.is_some()).await;
        let token =
            self.kube.run(&format!("create token {account} --bound-object-kind Pod --bound-object-name {name}")).await;
        Kube::connect(&self.kubeconfig(name, &token), "games").await
    }

    pub async fn sidecar(&self, program: impl AsRef<OsStr>, own: &Kube, name: &str, sdk: &str) -> Game {
        let (grpc, http) = (free_port(), free_port());
        let arguments =
            format!("sidecar --sdk={sdk} --grpc-port={grpc} --http-port={http} --name={name} --namespace=games");
        let mut sidecar = Daemon::start(
            command(program).env("KUBECONFIG", &own.kubeconfig).args(arguments.split(' ')),
            &self.folder,
            "sidecar",
        );
        sidecar.says("serving the").await;
        Game { sidecar, grpc, http }
    }
}
