//! The watches that fill the leader's cache.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use tokio::{sync::Notify, task::JoinSet, time::sleep};
use tracing::{error, warn};

use super::writer::Writer;
use crate::{
    api::{GameServer, GameServerSet, Key, Node, Pod, Squad, budget::Budget, names::label, service::Service},
    cache::Cached,
    cluster::{
        Fault,
        watch::{Event, Scope},
    },
};

/// Adds the watches to `tasks`, and returns once each has listed its kind.
pub async fn start(writer: &Arc<Writer>, tasks: &mut JoinSet<()>) {
    let listed = Arc::new(Notify::new());
    tasks.spawn(mirror::<Node>(writer.clone(), Scope::default(), listed.clone()));
    let namespaces = writer.cache().namespaces().clone();
    let refusals = join_all(namespaces.iter().map(|namespace| refusal(writer, namespace))).await;
    for (namespace, refusal) in namespaces.into_iter().zip(refusals) {
        // A namespace that has been deleted takes our rights with it, and must not hold up the others.
        if let Some(cause) = refusal {
            error!(namespace, cause, "leaving out a namespace that cannot be read");
            writer.cache().leave_out(&namespace);
            tasks.spawn(end_once_readable(writer.clone(), namespace));
            continue;
        }
        let of_servers = Scope::labelled(&namespace, label::SERVER.into());
        let all = Scope { namespace, ..Scope::default() };
        tasks.spawn(mirror::<GameServer>(writer.clone(), all.clone(), listed.clone()));
        tasks.spawn(mirror::<Pod>(writer.clone(), of_servers.clone(), listed.clone()));
        tasks.spawn(mirror::<Service>(writer.clone(), of_servers, listed.clone()));
        tasks.spawn(mirror::<GameServerSet>(writer.clone(), all.clone(), listed.clone()));
        tasks.spawn(mirror::<Squad>(writer.clone(), all.clone(), listed.clone()));
        tasks.spawn(mirror::<Budget>(writer.clone(), all, listed.clone()));
    }
    while !writer.cache().is_synced() {
        listed.notified().await;
    }
}

async fn mirror<K: Cached>(writer: Arc<Writer>, scope: Scope, listed: Arc<Notify>) {
    let deliver = |event: Event<K>| {
        let ends_a_list = matches!(event, Event::ListEnded { .. });
        writer.cache().apply_from(&scope.namespace, event);
        if ends_a_list {
            listed.notify_one();
        }
    };
    match writer.cluster.follow(scope.clone(), deliver).await {}
}

async fn probe(writer: &Writer, namespace: &str) -> Result<(), Fault> {
    writer.cluster.get::<GameServer>(&Key::new(namespace, "any")).await.map(drop)
}

/// Why a named namespace may not be read, if the API server says so.
async fn refusal(writer: &Writer, namespace: &str) -> Option<String> {
    if namespace.is_empty() {
        return None;
    }
    match probe(writer, namespace).await {
        Err(Fault::Forbidden(cause)) => Some(cause),
        _ => None,
    }
}

/// Its ending ends the leader. No planner may see a namespace half listed, and a successor lists before it plans.
async fn end_once_readable(writer: Arc<Writer>, namespace: String) {
    while probe(&writer, &namespace).await.is_err() {
        sleep(Duration::from_secs(5)).await;
    }
    warn!(namespace, "restarting, to take up a namespace that can be read now");
}
