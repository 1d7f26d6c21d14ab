//! Stands for metrics-server: the API server passes requests for `metrics.k8s.io` on to the test.

use std::sync::Arc;

use axum::{Json, Router, extract::Path, routing::get};
use flattop::api::{
    Squad,
    sizing::{ContainerSizing, Size},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::kube::Kube;

pub const API_SERVICE: &str = "apiservice/v1beta1.metrics.k8s.io";

/// `address` is where the API server reaches the test, and `measure` gives the records of a namespace's pods.
pub async fn serve<F: Future<Output = Vec<Value>> + Send + 'static>(
    kube: &Kube,
    address: &str,
    measure: impl Fn(String) -> F + Clone + Send + Sync + 'static,
) -> AbortOnDropHandle<()> {
    let (group, listener) = ("metrics.k8s.io/v1beta1", TcpListener::bind((address, 0)).await.unwrap());
    let pods = json!({"name": "pods", "namespaced": true, "kind": "PodMetrics", "verbs": ["list"]});
    let resources = json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": group, "resources": [pods]});
    let list = move |Path(namespace)| {
        let items = measure(namespace);
        async move { Json(json!({"kind": "PodMetricsList", "apiVersion": group, "metadata": {}, "items": items.await})) }
    };
    let routes = Router::new()
        .route(&format!("/apis/{group}"), get(Json(resources)))
        .route(&format!("/apis/{group}/namespaces/{{namespace}}/pods"), get(list));
    let identity = rcgen::generate_simple_self_signed([address.into()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let tls = ServerConfig::builder_with_provider(flattop::crypto::provider());
    let tls = tls
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.into()], key.into());
    let (tls, port) = (TlsAcceptor::from(Arc::new(tls.unwrap())), listener.local_addr().unwrap().port());
    let server = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (handshake, routes) = (tls.accept(stream), TowerToHyperService::new(routes.clone()));
            tokio::spawn(async move {
                let stream = TokioIo::new(handshake.await.ok()?);
                auto::Builder::new(TokioExecutor::new()).serve_connection(stream, routes).await.ok()
            });
        }
    }));

    let here = json!({"type": "ExternalName", "externalName": address});
    kube.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "metrics"}, "spec": here})).await;
    let spec = json!({
        "group": "metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100,
        "insecureSkipTLSVerify": true, "service": {"namespace": kube.namespace, "name": "metrics", "port": port},
    });
    let metadata = json!({"name": "v1beta1.metrics.k8s.io"});
    kube.apply(
        &json!({"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": metadata, "spec": spec}),
    )
    .await;
    kube.wait("condition=Available", API_SERVICE).await;
    server
}

/// Waits until the Squad `arena` has a recommendation that passes the test, and returns its target.
pub async fn recommended(kube: &Kube, what: &str, test: impl Fn(&ContainerSizing) -> bool) -> Size {
    let passes =
        |squad: &Squad| squad.recommendation("server").is_some() && test(&squad.status.as_ref().unwrap().sizing[0]);
    kube.when("arena", what, passes).await.recommendation("server").unwrap().target.or(Size::default())
}

pub async fn sizing_is(kube: &Kube, reason: &str) -> Squad {
    let says_so =
        |squad: &Squad| squad.status.iter().filter_map(|it| it.conditions.get("Sizing")).any(|it| it.reason == reason);
    kube.when("arena", &format!("to say {reason}"), says_so).await
}
