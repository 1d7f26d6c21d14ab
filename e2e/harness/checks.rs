//! What must hold in any cluster that has come to rest.

use std::collections::HashSet;

use flattop::api::{GameServer, Object};

use super::{kube::Kube, nodes::Pod};

/// Exactly `count` servers, each with one pod of its own, and no port twice on a node.
pub async fn one_pod_each(kube: &Kube, count: usize) {
    one_pod_for_each::<GameServer>(kube, count).await;
}

pub async fn one_pod_for_each<Server: Object>(kube: &Kube, count: usize) {
    let (servers, pods) = (kube.list::<Server>().await, kube.list::<Pod>().await);
    assert_eq!((servers.len(), pods.len()), (count, count), "servers and pods");
    let mut taken = HashSet::new();
    for (server, pod) in servers.iter().zip(&pods) {
        assert!(pod.is_controlled_by(server), "{} does not own {}", server.name(), pod.name());
        for port in pod.host_ports() {
            assert!(taken.insert((pod.node(), port.clone())), "{port:?} is taken twice on {}", pod.node());
        }
    }
}

pub fn all_different<'a>(names: impl IntoIterator<Item = &'a String>) {
    let mut seen = HashSet::new();
    for name in names {
        assert!(seen.insert(name), "{name} was handed out twice");
    }
}
