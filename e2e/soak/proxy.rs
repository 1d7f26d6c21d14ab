//! Stands between a controller and the API server, and on demand is slow or answers 429.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{
    Json, Router,
    body::{Body, to_bytes},
    extract::Request,
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use http::StatusCode;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub struct Proxy {
    pub url: String,
    is_troubled: Arc<AtomicBool>,
    _server: AbortOnDropHandle<()>,
}

impl Proxy {
    /// It adds no credential of its own: the caller's is passed on.
    pub async fn start(mut upstream: kube::Config) -> Self {
        (upstream.auth_info, upstream.default_retry) = (kube::config::AuthInfo::default(), false);
        let (client, is_troubled) = (kube::Client::try_from(upstream).unwrap(), Arc::<AtomicBool>::default());
        let (listener, trouble) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), is_troubled.clone());
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = Router::new()
            .fallback(async move |request| pass_on(&client, request, trouble.load(Ordering::Relaxed)).await);
        let server = axum::serve(listener.tap_io(|stream| stream.set_nodelay(true).unwrap()), routes);
        Self { url, is_troubled, _server: AbortOnDropHandle::new(tokio::spawn(async { server.await.unwrap() })) }
    }

    pub fn trouble(&self, is_troubled: bool) {
        self.is_troubled.store(is_troubled, Ordering::Relaxed);
    }
}

async fn pass_on(client: &kube::Client, request: Request, is_troubled: bool) -> Response {
    let failure = |code: StatusCode| {
        (code, Json(json!({"kind": "Status", "status": "Failure", "code": code.as_u16()}))).into_response()
    };
    let dawdle = || tokio::time::sleep(Duration::from_millis(if is_troubled { fastrand::u64(..300) } else { 0 }));
    if is_troubled && fastrand::u8(..5) == 0 {
        return failure(StatusCode::TOO_MANY_REQUESTS);
    }
    let (head, body) = request.into_parts();
    let Ok(body) = to_bytes(body, usize::MAX).await else { return failure(StatusCode::BAD_REQUEST) };
    dawdle().await;
    let reply = client.send(Request::from_parts(head, body.into())).await;
    dawdle().await;
    reply.map_or_else(|_| failure(StatusCode::BAD_GATEWAY), |reply| reply.map(Body::new))
}
