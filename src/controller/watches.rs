//! The watches that fill the leader's cache.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use tokio::{sync::oneshot, task::JoinSet, time::sleep};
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

/// Adds the watches that allocation needs to `tasks`, and returns once each has listed its kind.
pub async fn start_for_allocation(writer: &Arc<Writer>, tasks: &mut JoinSet<()>) {
    let (mut lists, namespaces) = (Lists::default(), writer.cache().namespaces().clone());
    tasks.spawn(lists.mirror::<Node>(writer, Scope::default()));
    let refusals = join_all(namespaces.iter().map(|namespace| refusal(writer, namespace))).await;
    for (namespace, refusal) in namespaces.into_iter().zip(refusals) {
        // A namespace that has been deleted takes our rights with it, and must not hold up the others.
        if let Some(cause) = refusal {
            error!(namespace, cause, "leaving out a namespace that cannot be read");
            writer.cache().leave_out(&namespace);
            tasks.spawn(end_once_readable(writer.clone(), namespace));
            continue;
        }
        let all = Scope { namespace, ..Scope::default() };
        tasks.spawn(lists.mirror::<GameServer>(writer, all.clone()));
        tasks.spawn(lists.mirror::<GameServerSet>(writer, all.clone()));
        tasks.spawn(lists.mirror::<Squad>(writer, all));
    }
    lists.ended().await;
}

/// The same for what the planners need besides. Pods are the longest list, so callers do not wait for it.
pub async fn start_for_planning(writer: &Arc<Writer>, tasks: &mut JoinSet<()>) {
    let (mut lists, namespaces) = (Lists::default(), writer.cache().namespaces().clone());
    for namespace in namespaces {
        let of_servers = Scope::labelled(&namespace, label::SERVER.into());
        tasks.spawn(lists.mirror::<Pod>(writer, of_servers.clone()));
        tasks.spawn(lists.mirror::<Service>(writer, of_servers));
        tasks.spawn(lists.mirror::<Budget>(writer, Scope { namespace, ..Scope::default() }));
    }
    lists.ended().await;
}

/// The first list of each of some watches.
#[derive(Default)]
struct Lists(Vec<oneshot::Receiver<()>>);

impl Lists {
    fn mirror<K: Cached>(&mut self, writer: &Arc<Writer>, scope: Scope) -> impl Future<Output = ()> + use<K> {
        let ((first_list, ended), writer) = (oneshot::channel(), writer.clone());
        self.0.push(ended);
        async move {
            let mut first_list = Some(first_list);
            let deliver = |event: Event<K>| {
                let ended = first_list.take_if(|_| matches!(event, Event::ListEnded { .. }));
                writer.cache().apply_from(&scope.namespace, event);
                ended.map(|ended| ended.send(()));
            };
            match writer.cluster.follow(scope.clone(), deliver).await {}
        }
    }

    async fn ended(self) {
        join_all(self.0).await;
    }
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
