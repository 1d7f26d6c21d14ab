//! Players talk to the example game here. Each test has a namespace of its own.

mod allocation;
mod rollouts;
mod sdk;
mod servers;

use std::{path::PathBuf, time::Duration};

use flattop::api::GameServer;
use tokio::{net::UdpSocket, time::timeout};

use crate::harness::{kube::Kube, until};

/// Never the kubeconfig that happens to be current: these tests taint and drain nodes.
async fn namespace(name: &str) -> Kube {
    let kubeconfig = std::env::var_os("FLATTOP_E2E_KUBECONFIG").map(PathBuf::from);
    let kubeconfig =
        kubeconfig.expect("these tests need a cluster: run `make test`, or name one in FLATTOP_E2E_KUBECONFIG");
    Kube::connect(&kubeconfig, "").await.new_namespace(&format!("{name}-{:04x}", fastrand::u16(..))).await
}

/// Held to change a node, or else to rely on no node changing.
static NODES: tokio::sync::RwLock<()> = tokio::sync::RwLock::const_new(());

struct Player {
    socket: UdpSocket,
    /// Tells one process of the game from any other.
    run: String,
}

impl Player {
    async fn join(server: &GameServer) -> Self {
        let endpoint = server.status().endpoint.as_ref().unwrap();
        Self::dial(&endpoint.address, endpoint.ports[0].port).await
    }

    async fn dial(address: &str, port: u16) -> Self {
        until("the game to answer", async || {
            // A new socket for each try, because a node remembers that it had nowhere to send the last one's packets.
            let mut player = Self { socket: UdpSocket::bind("0.0.0.0:0").await.unwrap(), run: String::new() };
            player.socket.connect((address, port)).await.unwrap();
            player.run = player.exchange("hello", Duration::from_secs(1)).await?.0;
            Some(player)
        })
        .await
    }

    async fn exchange(&self, text: &str, patience: Duration) -> Option<(String, String)> {
        self.socket.send(text.as_bytes()).await.ok()?;
        let mut reply = [0; 1024];
        let length = timeout(patience, self.socket.recv(&mut reply)).await.ok()?.ok()?;
        let (run, text) = str::from_utf8(&reply[..length]).unwrap().trim_end().split_once(": ").unwrap();
        Some((run.into(), text.into()))
    }

    /// The process that the player joined must answer, and carry out the command if it is one.
    async fn say(&self, text: &str) {
        let reply = self.exchange(text, Duration::from_secs(30)).await.expect("the player has lost the game");
        assert_eq!(reply, (self.run.clone(), text.into()));
    }

    async fn plays_during<T>(&self, upheaval: impl Future<Output = T>) -> T {
        let mut upheaval = std::pin::pin!(upheaval);
        loop {
            let outcome = timeout(Duration::from_millis(100), &mut upheaval).await;
            self.say("move").await;
            if let Ok(outcome) = outcome {
                return outcome;
            }
        }
    }
}
