//! Agones' REST routes, which Unity and Unreal use. Each calls its gRPC method.

use axum::{
    Json, Router,
    extract::{Path, RawQuery, State},
    routing::{any, get, post, put},
};
use prost_types::FieldMask;
use serde_json::{Map, Value, json};
use tonic::{Request, Status};

use super::{Agones, view};
use crate::{
    sidecar::streams,
    wire::{
        agones::{
            beta::{
                AddListValueRequest, CounterUpdateRequest, GetCounterRequest, GetListRequest, List,
                RemoveListValueRequest, UpdateCounterRequest, UpdateListRequest, sdk_server::Sdk as _,
            },
            sdk_server::Sdk as _,
        },
        json,
        rest::{Body, RawBody, Refusal, Reply, reply, with_fallbacks},
    },
};

type Sdk = State<Agones>;

pub(super) fn routes(service: Agones) -> Router {
    let routes = Router::new()
        .route("/ready", post(async |sdk: Sdk, Body(it)| reply(sdk.ready(Request::new(it)).await)))
        .route("/allocate", post(async |sdk: Sdk, Body(it)| reply(sdk.allocate(Request::new(it)).await)))
        .route("/reserve", post(async |sdk: Sdk, Body(it)| reply(sdk.reserve(Request::new(it)).await)))
        .route("/shutdown", post(async |sdk: Sdk, Body(it)| reply(sdk.shutdown(Request::new(it)).await)))
        .route("/health", post(health))
        .route("/gameserver", get(async |sdk: Sdk, Body(it)| reply(sdk.get_game_server(Request::new(it)).await)))
        .route(
            "/watch/gameserver",
            get(async |State(Agones(sidecar)), upgrade, _: RawBody| streams::watch(&sidecar, upgrade, view::of).await),
        )
        .route("/metadata/label", put(async |sdk: Sdk, Body(it)| reply(sdk.set_label(Request::new(it)).await)))
        .route(
            "/metadata/annotation",
            put(async |sdk: Sdk, Body(it)| reply(sdk.set_annotation(Request::new(it)).await)),
        )
        .route("/v1beta1/counters/{name}", get(get_counter).patch(update_counter))
        .route("/v1beta1/lists/{name}", get(get_list).patch(update_list).post(change_list))
        .route(
            "/alpha/{*call}",
            any(async || Refusal(Status::unimplemented("player tracking is not served; use a list"))),
        );
    with_fallbacks(routes).with_state(service)
}

/// Each object in the body is one ping.
async fn health(State(Agones(sidecar)): Sdk, RawBody(body): RawBody) -> Reply {
    let pings: Result<Vec<Map<String, Value>>, _> = serde_json::Deserializer::from_slice(&body).into_iter().collect();
    if !pings.is_ok_and(|pings| !pings.is_empty()) {
        return Err(Status::invalid_argument("a ping is a JSON object, such as {}").into());
    }
    sidecar.ping();
    Ok(Json(json!({})))
}

async fn get_counter(sdk: Sdk, Path(name): Path<String>, _: RawBody) -> Reply {
    reply(sdk.get_counter(Request::new(GetCounterRequest { name })).await)
}

async fn update_counter(sdk: Sdk, Path(name): Path<String>, Body(update): Body<CounterUpdateRequest>) -> Reply {
    let counter_update_request = Some(CounterUpdateRequest { name, ..update });
    reply(sdk.update_counter(Request::new(UpdateCounterRequest { counter_update_request })).await)
}

async fn get_list(sdk: Sdk, Path(name): Path<String>, _: RawBody) -> Reply {
    reply(sdk.get_list(Request::new(GetListRequest { name })).await)
}

/// The mask is the query's, or else the keys of the body.
async fn update_list(sdk: Sdk, Path(name): Path<String>, RawQuery(query): RawQuery, RawBody(body): RawBody) -> Reply {
    let body = json::parse(&body)?;
    let query = query.unwrap_or_default();
    let masks = form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| key == "update_mask" || key == "updateMask");
    let mut paths: Vec<String> =
        masks.flat_map(|(_, mask)| mask.split(',').map(String::from).collect::<Vec<_>>()).collect();
    if paths.is_empty() {
        // The name changes nothing, and keeps an empty body from reading as a capacity of 0.
        paths = body.as_object().into_iter().flat_map(Map::keys).cloned().chain(["name".into()]).collect();
    }
    let list = Some(List { name, ..json::read(body)? });
    reply(sdk.update_list(Request::new(UpdateListRequest { list, update_mask: Some(FieldMask { paths }) })).await)
}

async fn change_list(
    sdk: Sdk,
    Path(target): Path<String>,
    Body(AddListValueRequest { value, .. }): Body<AddListValueRequest>,
) -> Reply {
    match target.rsplit_once(':') {
        Some((name, "addValue")) => {
            reply(sdk.add_list_value(Request::new(AddListValueRequest { name: name.into(), value })).await)
        }
        Some((name, "removeValue")) => {
            reply(sdk.remove_list_value(Request::new(RemoveListValueRequest { name: name.into(), value })).await)
        }
        _ => Err(Status::unimplemented("POST takes NAME:addValue or NAME:removeValue").into()),
    }
}
