//! Carrier's SDK protocol, over gRPC and REST.

pub mod hooks;
mod view;

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    routing::{get, put},
};
use futures::{StreamExt, stream::BoxStream};
use tonic::{Request, Response, Status, service::Routes};

use super::{Reply, annotation_key, intent::Intent, state::Sidecar, streams};
use crate::{
    api::names::CARRIER_SDK_PREFIX,
    wire::{
        MAX_MESSAGE,
        carrier::{
            self, Empty, KeyValue,
            sdk_server::{Sdk, SdkServer},
        },
        rest::{Body, RawBody, reply, with_fallbacks},
    },
};

#[derive(Clone)]
struct Carrier(Arc<Sidecar>);

/// The gRPC routes and the REST ones.
pub fn routes(sidecar: &Arc<Sidecar>) -> (Router, Router) {
    type Service = State<Carrier>;
    let service = Carrier(sidecar.clone());
    let rest = Router::new()
        .route("/gameserver", get(async |sdk: Service, Body(it)| reply(sdk.get_game_server(Request::new(it)).await)))
        .route(
            "/watch/gameserver",
            get(async |State(Carrier(sidecar)), upgrade, _: RawBody| streams::watch(&sidecar, upgrade, view::of).await),
        )
        .route("/metadata/label", put(async |sdk: Service, Body(it)| reply(sdk.set_label(Request::new(it)).await)))
        .route(
            "/metadata/annotation",
            put(async |sdk: Service, Body(it)| reply(sdk.set_annotation(Request::new(it)).await)),
        )
        .route("/condition", put(async |sdk: Service, Body(it)| reply(sdk.set_condition(Request::new(it)).await)));
    let grpc = Routes::new(SdkServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE));
    (grpc.into_axum_router(), with_fallbacks(rest).with_state(service))
}

fn empty((): ()) -> Response<Empty> {
    Response::new(Empty {})
}

#[tonic::async_trait]
impl Sdk for Carrier {
    type WatchGameServerStream = BoxStream<'static, Result<carrier::GameServer, Status>>;

    async fn get_game_server(&self, _: Request<Empty>) -> Reply<carrier::GameServer> {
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
        self.0.ask(|server| Intent::label(server, format!("{CARRIER_SDK_PREFIX}{key}"), value)).await.map(empty)
    }

    async fn set_annotation(&self, request: Request<KeyValue>) -> Reply<Empty> {
        let KeyValue { key, value } = request.into_inner();
        self.0.called(format_args!("SetAnnotation {key:?} = {value:?}"));
        self.0.ask(|server| Intent::annotation(server, annotation_key(CARRIER_SDK_PREFIX, key), value)).await.map(empty)
    }

    async fn set_condition(&self, request: Request<KeyValue>) -> Reply<Empty> {
        let KeyValue { key, value } = request.into_inner();
        self.0.called(format_args!("SetCondition {key:?} = {value:?}"));
        self.0.ask(|server| Intent::condition(server, key, value == "True")).await.map(empty)
    }
}
