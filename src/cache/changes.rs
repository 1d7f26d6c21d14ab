//! What a change of each kind does to the indexes, and the work that it calls for.

use std::sync::Arc;

use super::{
    Cache, Fleet,
    store::{Change, Store},
};
use crate::{
    api::{
        GameServer, GameServerSet, Key, Node, Object, Pod, Squad, budget::Budget, service::Service, verdict::Drainable,
    },
    clock,
};

pub trait Cached: Object {
    fn store(cache: &mut Cache) -> &mut Store<Self>;
    fn changed(cache: &mut Cache, change: &Change<Self>);
}

impl Cached for GameServer {
    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.servers
    }

    fn changed(cache: &mut Cache, change: &Change<Self>) {
        if let Some(old) = &change.old {
            cache.ports.release(&old.held_ports());
        }
        if let Some(new) = &change.new {
            cache.ports.hold(&new.held_ports());
        }
        cache.servers_by_owner.update(change);
        cache.count_matches(change);
        cache.records.server_changed(change, &cache.servers);
        change.both().for_each(|server| cache.wake_fleet_of(server));
        if let Some(key) = change.both().next().map(|server| server.key()) {
            cache.desk.observe(&key, change.new.as_ref(), clock::now());
            cache.wake_server(key);
        }
    }
}

impl Cached for Pod {
    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.pods
    }

    fn changed(cache: &mut Cache, change: &Change<Self>) {
        cache.pods_by_node.update(change);
        cache.pods_by_namespace.update(change);
        for node in change.both().map(|pod| &pod.spec.node_name) {
            let pods = cache.pods_by_node.size_of(node);
            if cache.node_states.get(node).is_some_and(|(_, counted)| *counted != pods) {
                Arc::make_mut(&mut cache.node_states).entry(node.clone()).or_default().1 = pods;
            }
        }
        if let Change { old: None, new: Some(pod) } | Change { old: Some(pod), new: None } = change {
            cache.wake.budgets.send(pod.ns().into()).ok();
        }
        change.both().take(1).for_each(|pod| cache.wake_server(pod.key()));
    }
}

impl Cached for Service {
    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.services
    }

    fn changed(cache: &mut Cache, change: &Change<Self>) {
        let owners = change.both().filter_map(|service| Some(Key::new(service.ns(), &service.controller()?.name)));
        owners.for_each(|server| cache.wake_server(server));
    }
}

impl Cached for Node {
    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.nodes
    }

    fn changed(cache: &mut Cache, change: &Change<Self>) {
        let pair = change.old.as_ref().zip(change.new.as_ref());
        if !pair.is_some_and(|(old, new)| new.is_heartbeat_of(old)) {
            cache.wake_nodes();
        }
        let is_news = !pair.is_some_and(|(old, new)| old.looks_like(new) && old.drain_order() == new.drain_order());
        let Some(name) = change.both().map(|node| node.name()).find(|_| is_news) else { return };
        let verdict = change.new.as_ref().map(|node| node.judge().verdict);
        match verdict {
            Some(verdict) => {
                Arc::make_mut(&mut cache.node_states).insert(name.into(), (verdict, cache.pods_by_node.size_of(name)))
            }
            None => Arc::make_mut(&mut cache.node_states).remove(name),
        };
        cache.desk.judge_node(name, verdict, clock::now());
        cache.forget_if_gone(name);
        cache.wake_servers_on(name);
        cache
            .pods_by_node
            .get(name)
            .filter_map(|pod| cache.servers.get(&pod.key()))
            .for_each(|server| cache.wake_fleet_of(server));
    }
}

impl Cached for Budget {
    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.budgets
    }

    fn changed(cache: &mut Cache, change: &Change<Self>) {
        // Its status changes with every pod.
        let is_edit = change.old.as_ref().map(|it| it.metadata.generation)
            != change.new.as_ref().map(|it| it.metadata.generation);
        change.both().take(is_edit.into()).for_each(|budget| drop(cache.wake.budgets.send(budget.ns().into())));
    }
}

impl Cached for GameServerSet {
    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.sets
    }

    fn changed(cache: &mut Cache, change: &Change<Self>) {
        cache.sets_by_owner.update(change);
        change.both().for_each(|set| cache.wake_fleet(cache.fleet_of(set)));
    }
}

impl Cached for Squad {
    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.squads
    }

    fn changed(cache: &mut Cache, change: &Change<Self>) {
        cache.records.squad_changed(change);
        if let Change { old: Some(squad), new: None } = change {
            cache.desk.prefer(squad, None);
        }
        let for_servers = |squad: &Option<Arc<Self>>| squad.as_ref().map(|it| (it.drain_order(), it.uses_sessions()));
        if let Some(squad) = change.both().find(|_| for_servers(&change.old) != for_servers(&change.new)) {
            let is_closed = change.new.as_ref().is_some_and(|squad| squad.drain_order().is_some());
            cache.desk.close_squad(&squad.key(), is_closed, clock::now());
            cache.sets_of(squad).flat_map(|set| cache.members(set)).for_each(|server| cache.wake_server(server.key()));
        }
        for squad in change.both() {
            cache.wake_fleet(Fleet::Squad(squad.key()));
            // A set that outlives its Squad is a fleet of its own.
            cache.sets_of(squad).for_each(|set| cache.wake_fleet(cache.fleet_of(set)));
        }
    }
}

impl Cache {
    fn wake_fleet_of(&self, server: &GameServer) {
        if let Some(set) = server.controller().and_then(|owner| self.sets.get(&Key::new(server.ns(), &owner.name))) {
            self.wake_fleet(self.fleet_of(set));
        }
    }

    fn wake_servers_on(&self, node: &str) {
        self.pods_by_node.get(node).for_each(|pod| self.wake_server(pod.key()));
    }

    fn count_matches(&mut self, Change { old, new }: &Change<GameServer>) {
        let node_of = |server: &Option<Arc<GameServer>>| {
            server.as_ref().filter(|it| it.is_live()).map(|it| it.status().node_name.clone())
        };
        let (left, joined) = (node_of(old), node_of(new));
        if let Some(node) = joined {
            self.matches.entry(node).or_default().0 += 1;
        }
        if let Some((node, (live, quiet_since))) =
            left.as_ref().and_then(|node| Some((node, self.matches.get_mut(node)?)))
        {
            (*live, *quiet_since) = (*live - 1, clock::now());
            if *live == 0 {
                self.wake_servers_on(node);
                self.forget_if_gone(node);
            }
        }
    }

    fn forget_if_gone(&mut self, node: &str) {
        if self.node(node).is_none() && self.matches.get(node).is_some_and(|(live, _)| *live == 0) {
            self.matches.remove(node);
        }
    }
}
