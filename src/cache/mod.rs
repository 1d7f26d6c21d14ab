//! The leader's view of the cluster: one store for each kind, and the indexes derived from them.
//!
//! Every change passes through [`Cached::changed`] as `(old, new)`, which keeps the indexes exact however
//! often an event repeats, and names the work that the change calls for. Nothing here does I/O.

pub mod ports;
mod store;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use jiff::Timestamp;
use tokio::sync::mpsc::UnboundedSender;

use self::{
    ports::PortPool,
    store::{Change, Store},
};
use crate::{
    allocator::desk::Desk,
    api::{GameServer, GameServerSet, Key, Node, Object, Pod, Squad},
    cluster::watch::Event,
};

/// What keeps a group of servers at its size: a Squad with all its sets, or a set that has no Squad.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Fleet {
    Squad(Key),
    Set(Key),
}

/// Where the cache sends the keys that need another look.
pub struct Wakeups {
    pub servers: UnboundedSender<Key>,
    pub fleets: UnboundedSender<Fleet>,
    /// Servers that have claims to store.
    pub lanes: UnboundedSender<Key>,
}

pub struct Cache {
    pub servers: Store<GameServer>,
    pub pods: Store<Pod>,
    pub nodes: Store<Node>,
    pub sets: Store<GameServerSet>,
    pub squads: Store<Squad>,
    pub ports: PortPool,
    pub desk: Desk,
    servers_by_owner: Index<GameServer>,
    sets_by_owner: Index<GameServerSet>,
    pods_by_node: Index<Pod>,
    wake: Wakeups,
}

impl Cache {
    pub fn new(ports: PortPool, wake: Wakeups) -> Self {
        let fleets = wake.fleets.clone();
        let desk = Desk::new(wake.lanes.clone(), move |squad| drop(fleets.send(Fleet::Squad(squad))));
        Self {
            servers: Store::default(),
            pods: Store::default(),
            nodes: Store::default(),
            sets: Store::default(),
            squads: Store::default(),
            ports,
            desk,
            servers_by_owner: Index::new(|server| server.controller().map(|owner| &*owner.uid)),
            sets_by_owner: Index::new(|set| set.controller().map(|owner| &*owner.uid)),
            pods_by_node: Index::new(|pod| Some(&*pod.spec.node_name).filter(|_| pod.controller().is_some())),
            wake,
        }
    }

    pub fn is_synced(&self) -> bool {
        self.servers.is_synced()
            && self.pods.is_synced()
            && self.nodes.is_synced()
            && self.sets.is_synced()
            && self.squads.is_synced()
    }

    pub fn apply<K: Cached>(&mut self, event: Event<K>) {
        K::store(self).apply(event).iter().for_each(|change| K::changed(self, change));
    }

    pub fn record<K: Cached>(&mut self, written: K) {
        K::store(self).record(written).iter().for_each(|change| K::changed(self, change));
    }

    pub fn members(&self, set: &GameServerSet) -> Vec<Arc<GameServer>> {
        self.servers_by_owner.get(set.id()).filter(|server| server.ns() == set.ns()).cloned().collect()
    }

    pub fn sets_of(&self, squad: &Squad) -> impl Iterator<Item = &Arc<GameServerSet>> {
        self.sets_by_owner.get(squad.id()).filter(|set| set.ns() == squad.ns())
    }

    /// How many game pods each node has.
    pub fn node_loads(&self) -> HashMap<String, usize> {
        let placed = self.pods_by_node.groups.iter().filter(|(node, _)| !node.is_empty());
        placed.map(|(node, pods)| (node.clone(), pods.len())).collect()
    }

    pub fn node(&self, name: &str) -> Option<&Arc<Node>> {
        self.nodes.get(&Key::new("", name))
    }

    pub fn fleet_of(&self, set: &GameServerSet) -> Fleet {
        let squad = set.controller().and_then(|owner| self.squads.get(&Key::new(set.ns(), &owner.name)));
        match squad.filter(|squad| set.is_controlled_by(squad.as_ref())) {
            Some(squad) => Fleet::Squad(squad.key()),
            None => Fleet::Set(set.key()),
        }
    }

    /// Sending fails only once the queue has stopped, when there is no more work to do.
    pub fn wake_fleet(&self, fleet: Fleet) {
        self.wake.fleets.send(fleet).ok();
    }

    fn wake_server(&self, key: Key) {
        self.wake.servers.send(key).ok();
    }
}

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
        for server in change.both() {
            if let Some(set) = server.controller().and_then(|owner| cache.sets.get(&Key::new(server.ns(), &owner.name)))
            {
                cache.wake_fleet(cache.fleet_of(set));
            }
        }
        if let Some(key) = change.both().next().map(|server| server.key()) {
            cache.desk.observe(&key, change.new.as_ref(), Timestamp::now());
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
        change.both().take(1).for_each(|pod| cache.wake_server(pod.key()));
    }
}

impl Cached for Node {
    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.nodes
    }

    fn changed(cache: &mut Cache, change: &Change<Self>) {
        if !matches!(change, Change { old: Some(old), new: Some(new) } if old.looks_like(new)) {
            let pods = change.both().take(1).flat_map(|node| cache.pods_by_node.get(node.name()));
            pods.for_each(|pod| cache.wake_server(pod.key()));
        }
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
        if let Change { old: Some(squad), new: None } = change {
            cache.desk.prefer(squad, None);
        }
        for squad in change.both() {
            cache.wake_fleet(Fleet::Squad(squad.key()));
            // A set that outlives its Squad is a fleet of its own.
            cache.sets_of(squad).for_each(|set| cache.wake_fleet(cache.fleet_of(set)));
        }
    }
}

/// Objects grouped by one of their fields.
struct Index<K> {
    group_of: fn(&K) -> Option<&str>,
    groups: HashMap<String, BTreeMap<String, Arc<K>>>,
}

impl<K: Object> Index<K> {
    fn new(group_of: fn(&K) -> Option<&str>) -> Self {
        Self { group_of, groups: HashMap::new() }
    }

    fn get<'a>(&'a self, group: &str) -> impl Iterator<Item = &'a Arc<K>> + use<'a, K> {
        self.groups.get(group).into_iter().flat_map(BTreeMap::values)
    }

    fn update(&mut self, Change { old, new }: &Change<K>) {
        if let Some(old) = old
            && let Some(name) = (self.group_of)(old)
            && let Some(group) = self.groups.get_mut(name)
        {
            group.remove(old.id());
            if group.is_empty() {
                self.groups.remove(name);
            }
        }
        if let Some(new) = new
            && let Some(name) = (self.group_of)(new)
        {
            self.groups.entry(name.into()).or_default().insert(new.id().into(), new.clone());
        }
    }
}
