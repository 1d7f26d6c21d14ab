//! `flattop sidecar`: the SDK on a game's localhost.
//!
//! A call in either protocol becomes an [`intent`] in the [`ledger`], which answers reads from memory. The
//! [`store`] writes it to the game's own `GameServer`, and to nothing else.

mod agones;
mod carrier;
mod health;
pub mod intent;
pub mod ledger;
mod local;
pub mod state;
pub mod store;
mod streams;
#[cfg(test)]
mod tests;

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use axum::{Router, serve::ListenerExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use tokio::{net::TcpListener, task::JoinSet, time::timeout};
use tracing::info;

use self::state::Sidecar;
use crate::{
    api::{GameServer, Key, names::annotation, object::Labels, ports::SdkPorts},
    cluster::Cluster,
};

/// How long the last changes may take to store once the game has ended.
const LAST_WRITES: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Protocol {
    Agones,
    Carrier,
}

#[derive(clap::Args)]
pub struct Settings {
    /// Run without a cluster, serve both protocols, and print each call
    #[arg(long, env = "LOCAL")]
    pub local: bool,
    /// With --local: a GameServer, Squad or Fleet manifest to show the game, reloaded when it changes
    #[arg(long, short, env = "FILE", requires = "local")]
    file: Option<PathBuf>,
    /// The protocol that the two port options are for, and in a cluster the only one
    #[arg(long, value_enum, default_value = "agones")]
    sdk: Protocol,
    /// The gRPC port [default: 9357 for Agones, 9020 for Carrier]
    #[arg(long, env = "GRPC_PORT", value_name = "PORT")]
    grpc_port: Option<u16>,
    /// The HTTP port [default: 9358 for Agones, 9021 for Carrier]
    #[arg(long, env = "HTTP_PORT", value_name = "PORT")]
    http_port: Option<u16>,
    /// The address to listen on. There is no authentication [default: 127.0.0.1 and ::1]
    #[arg(long, env = "ADDRESS", value_name = "IP", requires = "local")]
    address: Option<String>,
    /// The GameServer of this pod
    #[arg(long, env = "GAMESERVER_NAME", required_unless_present = "local")]
    name: Option<String>,
    /// Its namespace
    #[arg(long, env = "POD_NAMESPACE", default_value = "default")]
    namespace: String,
}

pub async fn run(settings: Settings, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let sidecar = Arc::new(if settings.local { Sidecar::local() } else { Sidecar::default() });
    let mut listeners = JoinSet::new();
    if settings.local {
        sidecar.load(local::load(settings.file.as_deref())?);
        serve(&sidecar, settings.sdk, &settings, &mut listeners).await?;
        // Several local sidecars can each have their own ports for one protocol, but not for the other.
        let other = if settings.sdk == Protocol::Agones { Protocol::Carrier } else { Protocol::Agones };
        if let Err(error) = serve(&sidecar, other, &settings, &mut listeners).await {
            info!("serving one protocol only: {error:#}");
        }
        tokio::select! {
            never = local::run(&sidecar, settings.file) => match never {},
            () = stop => return Ok(()),
        }
    }
    serve(&sidecar, settings.sdk, &settings, &mut listeners).await?;
    let cluster = Cluster::connect().await?;
    let key = Key::new(&settings.namespace, &settings.name.unwrap_or_default());
    let finish = async {
        stop.await;
        timeout(LAST_WRITES, sidecar.until(|ledger| ledger.is_settled().then_some(()))).await.ok();
    };
    tokio::select! {
        never = store::run(&sidecar, &cluster, key) => match never {},
        never = carrier::hooks::run(&sidecar, &cluster) => match never {},
        never = health::enforce(&sidecar), if settings.sdk == Protocol::Agones => match never {},
        () = finish => Ok(()),
    }
}

async fn serve(
    sidecar: &Arc<Sidecar>,
    protocol: Protocol,
    settings: &Settings,
    listeners: &mut JoinSet<()>,
) -> anyhow::Result<()> {
    let ((grpc, rest), usual, name) = match protocol {
        Protocol::Agones => (agones::routes(sidecar), SdkPorts::AGONES, "Agones"),
        Protocol::Carrier => (carrier::routes(sidecar), SdkPorts::CARRIER, "Carrier"),
    };
    let port = |given: Option<u16>, usual| given.filter(|_| protocol == settings.sdk).unwrap_or(usual);
    let address = settings.address.as_deref().filter(|address| *address != "localhost");
    let address = address.map(|text| text.parse().with_context(|| format!("--address {text:?}"))).transpose()?;
    let grpc = listen(address, port(settings.grpc_port, usual.grpc), &grpc, listeners).await?;
    let http = listen(address, port(settings.http_port, usual.http), &rest, listeners).await?;
    info!("serving the {name} SDK: gRPC on port {grpc}, HTTP on port {http}");
    Ok(())
}

/// Returns the port. Clients resolve `localhost` to either loopback address, so by default both answer.
async fn listen(
    address: Option<IpAddr>,
    port: u16,
    routes: &Router,
    listeners: &mut JoinSet<()>,
) -> anyhow::Result<u16> {
    let failed = || format!("cannot listen on port {port}");
    let first = TcpListener::bind((address.unwrap_or(Ipv4Addr::LOCALHOST.into()), port)).await.with_context(failed)?;
    let port = first.local_addr()?.port();
    let second = match address {
        Some(_) => None,
        None => match TcpListener::bind((Ipv6Addr::LOCALHOST, port)).await {
            Err(error) if error.kind() != ErrorKind::AddrInUse => None,
            bound => Some(bound.with_context(failed)?),
        },
    };
    for listener in [first].into_iter().chain(second) {
        let server = axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), routes.clone());
        listeners.spawn(async move { drop(server.await) });
    }
    Ok(port)
}

type Reply<M> = Result<tonic::Response<M>, tonic::Status>;

/// A game's keys go behind its SDK's prefix, but for the one that sets its deletion cost.
fn annotation_key(prefix: &str, key: String) -> String {
    if key == annotation::DELETION_COST { key } else { format!("{prefix}{key}") }
}

fn shown_annotations(server: &GameServer) -> Labels {
    let shown = server.annotations().iter().filter(|(key, _)| *key != annotation::LAST_APPLIED);
    shown.map(|(key, value)| (key.clone(), value.clone())).collect()
}

fn seconds(time: Option<&Time>) -> i64 {
    time.map_or(0, |time| time.0.as_second())
}
