//! A server as a game written for Agones expects to see it.

use kube::ResourceExt;

use crate::{
    api::{
        GameServer, Object,
        names::{
            annotation,
            condition::{GAME_READY, HEALTHY},
        },
        server::{State, Withdrawal},
        session::SessionState,
    },
    sidecar::{seconds, shown_annotations},
    wire::agones::{
        self,
        game_server::{ObjectMeta, Spec, Status, spec::Health, status},
    },
};

/// The release of Agones whose protocol is served.
const SDK_VERSION: &str = "1.61.0";

pub fn state(server: &GameServer) -> &'static str {
    match server.session_state() {
        _ if server.status().state == State::Failed || server.conditions().denied(HEALTHY).is_some() => "Unhealthy",
        _ if server.is_finished() => "Shutdown",
        Some(SessionState::Allocated) => "Allocated",
        Some(SessionState::Reserved) => "Reserved",
        None if server.is_ready() => "Ready",
        None if server.conditions().is_true(GAME_READY) => "RequestReady",
        // The sidecar is running, so the pod has a node.
        None => "Scheduled",
    }
}

pub fn of(server: &GameServer) -> agones::GameServer {
    let health = server.spec.health.with_defaults();
    let health = Health {
        disabled: health.disabled,
        period_seconds: health.period_seconds.into(),
        failure_threshold: health.failure_threshold.into(),
        initial_delay_seconds: health.initial_delay_seconds.into(),
    };
    let address = |(r#type, address): (&str, &str)| status::Address { r#type: r#type.into(), address: address.into() };
    let counters = server.spec.all_counters();
    let lists = server.spec.all_lists();
    let status = Status {
        state: state(server).into(),
        address: server.status().endpoint.as_ref().map(|endpoint| endpoint.address.clone()).unwrap_or_default(),
        addresses: server.addresses().map(address).collect(),
        ports: server.agones_ports().into_iter().map(|(name, port)| status::Port { name, port: port.into() }).collect(),
        players: None,
        counters: counters
            .map(|(name, it)| (name.clone(), status::CounterStatus { count: it.count, capacity: it.capacity }))
            .collect(),
        lists: lists
            .map(|(name, it)| (name.clone(), status::ListStatus { capacity: it.capacity, values: it.values.clone() }))
            .collect(),
    };
    agones::GameServer {
        object_meta: Some(metadata(server)),
        spec: Some(Spec { health: Some(health) }),
        status: Some(status),
    }
}

fn metadata(server: &GameServer) -> ObjectMeta {
    let mut annotations = shown_annotations(server);
    annotations.insert(annotation::SDK_VERSION.into(), SDK_VERSION.into());
    // Agones has no constraints, so this is how its games hear of one.
    if let Some(constraint) =
        server.withdrawals().max_by_key(|it| (it.reason == Some(Withdrawal::NodeDoomed), it.deadline.is_some()))
    {
        let reason = constraint.reason.map_or("Requested".into(), |reason| format!("{reason:?}"));
        let deadline = constraint.deadline.as_ref().map(|deadline| ("-deadline", deadline.0.to_string()));
        let parts = [("", reason), ("-message", constraint.message.clone())].into_iter().chain(deadline);
        annotations.extend(parts.map(|(suffix, value)| (format!("{}{suffix}", annotation::NOT_IN_SERVICE), value)));
    }
    ObjectMeta {
        name: server.name().into(),
        namespace: server.ns().into(),
        uid: server.id().into(),
        resource_version: server.resource_version().unwrap_or_default(),
        // Unity reads it into 32 bits.
        generation: server.metadata.generation.unwrap_or_default().min(i32::MAX.into()),
        creation_timestamp: seconds(server.metadata.creation_timestamp.as_ref()),
        deletion_timestamp: seconds(server.metadata.deletion_timestamp.as_ref()),
        annotations,
        labels: server.labels().clone(),
    }
}
