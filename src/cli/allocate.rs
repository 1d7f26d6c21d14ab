//! `flattop allocate`.
//!
//! It reaches the allocator through the API server's proxy, with a short-lived token that is good for the
//! allocator alone. So a kubeconfig is all that it needs, and the user's own credentials go nowhere else.

use std::time::Duration;

use anyhow::{Context, bail};
use http::{Request, StatusCode};
use jiff::SignedDuration;
use k8s_openapi::api::{authentication::v1::TokenRequest, core::v1::ServiceAccount};
use kube::{Api, api::PostParams};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    Format, dial, print, printable,
    target::{self, Target},
};
use crate::{
    allocator::{
        auth::{AUDIENCE, TOKEN_HEADER},
        tls::SERVICE,
        validate::{LIFETIME, REQUEST_ID, WAIT},
    },
    api::{Key, Squad, names::label, session::new_request_id},
    cluster::{Cluster, Fault, backoff},
    wire::{allocation::AllocationResponse, json},
};

/// Beyond `--wait`: long enough to sit out a change of leader.
const RETRY_FOR: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Options {
    /// The Squad to take a server from
    #[arg(value_parser = target::squad)]
    squad: String,
    /// Allocating again with the same id gives the same server
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// How long to wait for a server if none is free, such as 30s
    #[arg(long, value_name = "DURATION", default_value = "0s")]
    wait: SignedDuration,
    /// Delete the server if its session lasts longer than this, such as 2h
    #[arg(long, value_name = "DURATION")]
    lifetime: Option<SignedDuration>,
    /// Print the allocator's whole reply
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
    /// Allocate as this service account of the namespace [default: flattop-cli, which may allocate anywhere]
    #[arg(long, value_name = "NAME", value_parser = target::name)]
    service_account: Option<String>,
    /// Where Flattop is installed
    #[arg(long, value_name = "NAMESPACE", default_value = "flattop-system", value_parser = target::name)]
    flattop_namespace: String,
    #[command(flatten)]
    target: Target,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (cluster, namespace) = options.target.connect().await?;
    // Not everyone who may allocate may read Squads, so only a sure absence counts.
    if let Ok(None) = cluster.get::<Squad>(&Key::new(&namespace, &options.squad)).await {
        bail!("there is no Squad {} in the namespace {namespace}", options.squad);
    }
    let reply = allocate(&options, &cluster, &namespace).await?;
    if let Some(format) = options.output {
        return format.print(&reply);
    }
    let AllocationResponse { game_server_name, address, ports, .. } = json::read(reply)?;
    let dial = dial(&address, ports.first().map(|first| first.port));
    print(printable(&format!("{game_server_name} {dial}")))
}

async fn allocate(options: &Options, cluster: &Cluster, namespace: &str) -> anyhow::Result<Value> {
    let token = token(options, cluster, namespace).await?;
    let id = options.request_id.clone().unwrap_or_else(new_request_id);
    let body =
        json!({"namespace": namespace, "gameServerSelectors": [{"matchLabels": {label::AGONES_FLEET: options.squad}}]});
    let url = format!(
        "/api/v1/namespaces/{}/services/https:{SERVICE}:443/proxy/gameserverallocation",
        options.flattop_namespace
    );
    let wait_ends = Instant::now() + Duration::try_from(options.wait).context("--wait must not be negative")?;
    let mut failures = 0;
    loop {
        let wait = format!("{}ms", wait_ends.saturating_duration_since(Instant::now()).as_millis());
        let mut request = Request::post(&url).header(TOKEN_HEADER, &token).header(REQUEST_ID, &id).header(WAIT, wait);
        if let Some(lifetime) = options.lifetime {
            request = request.header(LIFETIME, lifetime.to_string());
        }
        let request =
            request.body(body.to_string().into_bytes().into()).context("--request-id must be printable ASCII")?;
        let exchange = async {
            let reply = cluster.client().send(request).await?;
            Ok::<_, kube::Error>((reply.status(), reply.into_body().collect_bytes().await?))
        };
        let cause = match timeout_at(wait_ends + RETRY_FOR, exchange).await {
            Ok(Ok((StatusCode::OK, body))) => return Ok(json::parse(&body)?),
            Ok(Ok((StatusCode::TOO_MANY_REQUESTS, body))) if json::parse(&body).is_ok_and(|it| it["code"] == 8) => {
                bail!("the Squad {} has no server that is Ready and free; --wait waits for one", options.squad);
            }
            Ok(Ok((status, body))) => {
                let message = json::parse(&body).ok().and_then(|it| Some(it["message"].as_str()?.to_owned()));
                let message = message.unwrap_or(status.to_string());
                if !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS {
                    bail!(message);
                }
                message
            }
            Ok(Err(error)) => Fault::from(error).to_string(),
            Err(_) => "it did not answer".into(),
        };
        failures += 1;
        if Instant::now() >= wait_ends + RETRY_FOR {
            bail!("cannot reach the allocator: {cause}; it is safe to try again with --request-id {id}");
        }
        sleep(backoff(failures, Duration::from_secs(1))).await;
    }
}

async fn token(options: &Options, cluster: &Cluster, namespace: &str) -> anyhow::Result<String> {
    let (namespace, name) = match &options.service_account {
        Some(name) => (namespace, name.as_str()),
        None => (options.flattop_namespace.as_str(), "flattop-cli"),
    };
    let lasts = 600 + options.wait.as_secs().max(0);
    let request: TokenRequest =
        serde_json::from_value(json!({"metadata": {}, "spec": {"audiences": [AUDIENCE], "expirationSeconds": lasts}}))?;
    let accounts = Api::<ServiceAccount>::namespaced(cluster.client().clone(), namespace);
    let granted = accounts.create_token_request(name, &PostParams::default(), &request).await.map_err(Fault::from);
    let granted = granted.with_context(|| format!("cannot get a token for the service account {namespace}/{name}"))?;
    granted.status.map(|status| status.token).context("the API server gave no token")
}
