//! Calls a user's webhook. Carrier's hooks and Agones' autoscaler share one envelope.

use std::time::Duration;

use anyhow::{Context, ensure};
use axum::body::{Body, to_bytes};
use http::{Request, StatusCode, header::CONTENT_TYPE};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{api::webhook::ClientConfig, crypto};

const MAX_REPLY: usize = 64 * 1024;

#[derive(Deserialize)]
struct Reply<T> {
    response: T,
}

/// Sends `request` with a new uid, and returns the reply's `response`.
pub async fn call<T: DeserializeOwned>(
    target: &ClientConfig,
    mut request: Value,
    timeout: Duration,
) -> Result<T, String> {
    request["uid"] = new_uuid().into();
    let body = json!({"request": request, "response": null}).to_string();
    match tokio::time::timeout(timeout, post(target, body)).await {
        Ok(reply) => reply.map_err(|error| format!("{error:#}")),
        Err(_) => Err(format!("the webhook did not answer in {timeout:?}")),
    }
}

async fn post<T: DeserializeOwned>(target: &ClientConfig, body: String) -> anyhow::Result<T> {
    let tls = rustls::ClientConfig::builder_with_provider(crypto::provider()).with_safe_default_protocol_versions()?;
    let tls = tls.with_root_certificates(roots(target)?).with_no_client_auth();
    let connector =
        hyper_rustls::HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().build();
    let request = Request::post(target.url()).header(CONTENT_TYPE, "application/json").body(Body::from(body))?;
    let reply = Client::builder(TokioExecutor::new())
        .build(connector)
        .request(request)
        .await
        .context("cannot reach the webhook")?;
    ensure!(reply.status() == StatusCode::OK, "the webhook answered {}", reply.status());
    let bytes = to_bytes(Body::new(reply.into_body()), MAX_REPLY).await.context("cannot read the webhook's reply")?;
    // The reply is left out of the error, which ends up where more people can read it than can reach the webhook.
    let reply =
        serde_json::from_slice::<Reply<T>>(&bytes).ok().context("the webhook's reply holds no valid `response`")?;
    Ok(reply.response)
}

fn roots(target: &ClientConfig) -> anyhow::Result<RootCertStore> {
    let Some(bundle) = &target.ca_bundle else {
        return Ok(RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() });
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&bundle.0).flatten());
    ensure!(!roots.is_empty(), "caBundle holds no PEM certificate");
    Ok(roots)
}

fn new_uuid() -> String {
    let (version, variant) = (fastrand::u16(0x4000..0x5000), fastrand::u16(0x8000..0xc000));
    format!(
        "{:08x}-{:04x}-{version:04x}-{variant:04x}-{:012x}",
        fastrand::u32(..),
        fastrand::u16(..),
        fastrand::u64(..1 << 48)
    )
}
