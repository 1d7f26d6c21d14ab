//! Agones' SDK protocol. This file has the stable service.

mod beta;
mod rest;
pub mod view;

use std::sync::Arc;

use axum::Router;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use jiff::{SignedDuration, Timestamp};
use tonic::{Request, Response, Status, Streaming, service::Routes};

use super::{Reply, intent::Intent, state::Sidecar};
use crate::{
    api::{names::AGONES_SDK_PREFIX, session::SessionState},
    wire::{
        MAX_MESSAGE,
        agones::{
            self, Duration, Empty, KeyValue,
            sdk_server::{Sdk, SdkServer},
        },
    },
};

#[derive(Clone)]
struct Agones(Arc<Sidecar>);

/// The gRPC routes and the REST ones.
pub fn routes(sidecar: &Arc<Sidecar>) -> (Router, Router) {
    let service = Agones(sidecar.clone());
    let stable = SdkServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE);
    let beta = agones::beta::sdk_server::SdkServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE);
    (Routes::new(stable).add_service(beta).into_axum_router(), rest::routes(service))
}

fn empty((): ()) -> Response<Empty> {
    Response::new(Empty {})
}

#[tonic::async_trait]
impl Sdk for Agones {
    type WatchGameServerStream = BoxStream<'static, Result<agones::GameServer, Status>>;

    async fn ready(&self, _: Request<Empty>) -> Reply<Empty> {
        self.0.called(format_args!("Ready"));
        self.0.ready().await.map(empty)
    }

    async fn allocate(&self, _: Request<Empty>) -> Reply<Empty> {
        self.0.called(format_args!("Allocate"));
        self.0.claim(SessionState::Allocated, None).await.map(empty)
    }

    async fn reserve(&self, request: Request<Duration>) -> Reply<Empty> {
        let Duration { seconds } = request.into_inner();
        self.0.called(format_args!("Reserve {seconds} s"));
        // Beyond a century is as good as never, and would not fit a stored time.
        let length = (1..3_000_000_000).contains(&seconds).then(|| SignedDuration::from_secs(seconds));
        self.0.claim(SessionState::Reserved, length.map(|length| Timestamp::now() + length)).await.map(empty)
    }

    async fn shutdown(&self, _: Request<Empty>) -> Reply<Empty> {
        self.0.called(format_args!("Shutdown"));
        self.0.ask(|_| Ok(Intent::Shutdown)).await.map(empty)
    }

    async fn health(&self, pings: Request<Streaming<Empty>>) -> Reply<Empty> {
        pings.into_inner().map_ok(|_| self.0.ping()).try_collect().await.map(empty)
    }

    async fn get_game_server(&self, _: Request<Empty>) -> Reply<agones::GameServer> {
        self.0.called(format_args!("GetGameServer"));
        Ok(Response::new(view::of(&self.0.view().await?)))
    }

    async fn watch_game_server(&self, _: Request<Empty>) -> Reply<Self::WatchGameServerStream> {
        self.0.called(format_args!("WatchGameServer"));
        Ok(Response::new(self.0.watch(view::of).await?.map(Ok).boxed()))
    }

    async fn set_label(&self, request: Request<KeyValue>) -> Reply<Empty> {
        let KeyValue { key, value } = request.into_inner();
        self.0.called(format_args!("SetLabel {key:?} = {value:?}"));
        self.0.ask(|server| Intent::label(server, format!("{AGONES_SDK_PREFIX}{key}"), value)).await.map(empty)
    }

    async fn set_annotation(&self, request: Request<KeyValue>) -> Reply<Empty> {
        let KeyValue { key, value } = request.into_inner();
        self.0.called(format_args!("SetAnnotation {key:?} = {value:?}"));
        self.0
            .ask(|server| Intent::annotation(server, super::annotation_key(AGONES_SDK_PREFIX, key), value))
            .await
            .map(empty)
    }
}
