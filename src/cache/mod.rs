//! The leader's view of the cluster: one store for each kind, and the indexes derived from them.
//!
//! Every change passes through [`Cached::changed`] as `(old, new)`, which keeps the indexes exact however
//! often an event repeats, and names the work that the change calls for. Nothing here does I/O.

pub mod ports;
mod store;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use tokio::sync::mpsc::UnboundedSender;

use self::{
    ports::PortPool,
    store::{Change, Store},
};
use crate::{
    allocator::desk::Desk,
    api::{
        GameServer, GameServerSet, Key, Node, Object, Pod, Squad,
        budget::Budget,
        names::label,
        verdict::{Drainable, Verdict},
    },
    clock,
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
    pub nodes: UnboundedSender<()>,
    /// Namespaces whose disruption budgets need a look.
    pub budgets: UnboundedSender<String>,
}

/// Each node's verdict, and how many game pods it has.
pub type NodeStates = Arc<HashMap<String, (Verdict, usize)>>;

pub struct Cache {
    pub servers: Store<GameServer>,
    pub pods: Store<Pod>,
    pub nodes: Store<Node>,
    pub sets: Store<GameServerSet>,
    pub squads: Store<Squad>,
    pub budgets: Store<Budget>,
    pub ports: PortPool,
    pub desk: Desk,
    servers_by_owner: Index<GameServer>,
    sets_by_owner: Index<GameServerSet>,
    pods_by_node: Index<Pod>,
    pods_by_namespace: Index<Pod>,
    node_states: NodeStates,
    /// For each node, how many live servers it has, and since when it has had none.
    matches: HashMap<String, (usize, Timestamp)>,
    started: Timestamp,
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
            budgets: Store::default(),
            ports,
            desk,
            servers_by_owner: Index::new(|server| server.controller().map(|owner| &*owner.uid)),
            sets_by_owner: Index::new(|set| set.controller().map(|owner| &*owner.uid)),
            pods_by_node: Index::new(|pod| Some(&*pod.spec.node_name).filter(|_| pod.controller().is_some())),
            pods_by_namespace: Index::new(|pod| pod.controller().map(|_| pod.ns())),
            node_states: NodeStates::default(),
            matches: HashMap::new(),
            started: clock::now(),
            wake,
        }
    }

    pub fn is_synced(&self) -> bool {
        self.servers.is_synced()
            && self.pods.is_synced()
            && self.nodes.is_synced()
            && self.sets.is_synced()
            && self.squads.is_synced()
            && self.budgets.is_synced()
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

    pub fn node_states(&self) -> NodeStates {
        self.node_states.clone()
    }

    pub fn pods_in<'a>(&'a self, namespace: &str) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
        self.pods_by_namespace.get(namespace)
    }

    pub fn squad_of(&self, server: &GameServer) -> Option<&Arc<Squad>> {
        self.squads.get(&Key::new(server.ns(), server.label(label::SQUAD).filter(|_| server.is_in_a_set())?))
    }

    /// When the server's node will have had no live server for `delay`. The node that its Squad would allocate on
    /// next never gets there, so that an allocation rarely has to restore protection.
    pub fn surplus_at(&self, server: &GameServer, delay: SignedDuration, now: Timestamp) -> Option<Timestamp> {
        let node = &server.status().node_name;
        let (live, quiet_since) = self.matches.get(node).copied().unwrap_or((0, self.started));
        let started = server.status().process.as_ref().filter(|_| live == 0)?.started_at.0;
        let time = quiet_since.max(started).checked_add(delay).ok()?;
        // One that is not Ready yet may turn out to be next.
        let may_be_next = || {
            !server.is_available()
                || self.squad_of(server).is_some_and(|it| self.desk.next_node(it).as_ref() == Some(node))
        };
        let is_held = time <= now && server.unprotected_mark().is_none() && !server.is_live() && may_be_next();
        if is_held {
            now.checked_add(delay.clamp(SignedDuration::from_secs(1), SignedDuration::from_secs(60))).ok()
        } else {
            Some(time)
        }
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

    pub fn wake_nodes_if(&self, is_needed: bool) {
        if is_needed {
            self.wake.nodes.send(()).ok();
        }
    }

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
        cache.count_matches(change);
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
            let pods = cache.pods_by_node.groups.get(node).map_or(0, BTreeMap::len);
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

impl Cached for Node {
    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.nodes
    }

    fn changed(cache: &mut Cache, change: &Change<Self>) {
        let pair = change.old.as_ref().zip(change.new.as_ref());
        cache.wake_nodes_if(!pair.is_some_and(|(old, new)| new.is_heartbeat_of(old)));
        let is_news = !pair.is_some_and(|(old, new)| old.looks_like(new) && old.drain_order() == new.drain_order());
        let Some(name) = change.both().map(|node| node.name()).find(|_| is_news) else { return };
        let verdict = change.new.as_ref().map(|node| node.judge().verdict);
        match verdict {
            Some(verdict) => Arc::make_mut(&mut cache.node_states)
                .insert(name.into(), (verdict, cache.pods_by_node.get(name).count())),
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
        if let Change { old: Some(squad), new: None } = change {
            cache.desk.prefer(squad, None);
        }
        let for_servers = |squad: &Option<Arc<Self>>| {
            squad.as_ref().map(|it| {
                (
                    it.drain_order(),
                    it.spec.autoscale.is_some(),
                    it.status.as_ref().is_some_and(|it| it.has_had_sessions),
                )
            })
        };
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
