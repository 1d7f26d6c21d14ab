//! `GET /watch/gameserver`, as lines of JSON or over a WebSocket.

use std::{convert::Infallible, sync::Arc};

use axum::{
    body::Body,
    extract::ws::{Message as Frame, WebSocket, WebSocketUpgrade, rejection::WebSocketUpgradeRejection},
    response::{IntoResponse, Response},
};
use futures::{Stream, StreamExt};
use http::header::CONTENT_TYPE;
use prost::{Message, Name};
use serde_json::json;

use super::state::Sidecar;
use crate::{
    api::GameServer,
    wire::{json, rest::Refusal},
};

pub type Upgrade = Result<WebSocketUpgrade, WebSocketUpgradeRejection>;

pub async fn watch<M>(sidecar: &Arc<Sidecar>, upgrade: Upgrade, show: fn(&GameServer) -> M) -> Result<Response, Refusal>
where
    M: Message + Name + Clone + PartialEq + 'static,
{
    sidecar.called(format_args!("WatchGameServer"));
    let events = sidecar.watch(show).await?.map(|server| match json::write(&server) {
        Ok(server) => json!({"result": server}).to_string(),
        Err(status) => json!({"error": Refusal(status).body()}).to_string(),
    });
    Ok(if let Ok(upgrade) = upgrade {
        upgrade.read_buffer_size(1024).max_message_size(4096).on_upgrade(|socket| relay(events, socket))
    } else {
        let lines = events.map(|event| Ok::<_, Infallible>(event + "\n"));
        ([(CONTENT_TYPE, "application/json")], Body::from_stream(lines)).into_response()
    })
}

async fn relay(events: impl Stream<Item = String>, mut socket: WebSocket) {
    let mut events = std::pin::pin!(events);
    loop {
        tokio::select! {
            Some(event) = events.next() => if socket.send(Frame::text(event)).await.is_err() { return },
            // Reading is what answers pings and sees the close.
            frame = socket.recv() => if !matches!(frame, Some(Ok(_))) { return },
        }
    }
}
