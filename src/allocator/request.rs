//! An allocation request: what it accepts, what it does to the server, and the reply.

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use crate::{
    api::{
        GameServer, Object,
        object::Labels,
        session::SessionState,
        tally::{List, Tally},
    },
    wire::allocation::{
        AllocationResponse, CounterAction, GameServerSelector, ListAction, MetaPatch, Priority,
        allocation_response as reply, game_server_selector::GameServerState, label_match_expressions::Operator,
        priority,
    },
};

#[derive(Debug, Default)]
pub struct Request {
    pub namespace: String,
    /// The caller's, or one made up for it.
    pub id: String,
    /// In order of preference. Never empty.
    pub selectors: Vec<GameServerSelector>,
    pub is_packed: bool,
    pub priorities: Vec<Priority>,
    pub metadata: MetaPatch,
    pub counters: std::collections::BTreeMap<String, CounterAction>,
    pub lists: std::collections::BTreeMap<String, ListAction>,
    pub lifetime: Option<SignedDuration>,
}

/// The state in which a server is on offer, if it is.
pub fn offered_as(server: &GameServer) -> Option<GameServerState> {
    match server.session_state() {
        _ if !server.is_serving() || server.status().endpoint.is_none() => None,
        None => Some(GameServerState::Ready),
        Some(SessionState::Allocated) => Some(GameServerState::Allocated),
        Some(SessionState::Reserved) => None,
    }
}

impl GameServerSelector {
    /// For a server that is on offer in this selector's state.
    pub fn accepts(&self, server: &GameServer) -> bool {
        let within = |value, least, most| value >= least && (most == 0 || value <= most);
        self.accepts_labels(server.labels())
            && self.counters.iter().all(|(name, wanted)| {
                server.spec.counter(name).is_some_and(|counter| {
                    within(counter.count, wanted.min_count, wanted.max_count)
                        && within(counter.room(), wanted.min_available, wanted.max_available)
                })
            })
            && self.lists.iter().all(|(name, wanted)| {
                server.spec.list(name).is_some_and(|list| {
                    within(list.usage().room(), wanted.min_available, wanted.max_available)
                        && (wanted.contains_value.is_empty() || list.contains(&wanted.contains_value))
                })
            })
    }

    pub fn accepts_labels(&self, labels: &Labels) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|expression| {
                let value = labels.get(&expression.key);
                let is_listed = || value.is_some_and(|value| expression.values.contains(value));
                match expression.operator() {
                    Operator::In => is_listed(),
                    Operator::NotIn => !is_listed(),
                    Operator::Exists => value.is_some(),
                    Operator::DoesNotExist => value.is_none(),
                }
            })
    }
}

impl Request {
    pub fn accepts(&self, server: &GameServer) -> bool {
        let state = offered_as(server);
        self.selectors.iter().any(|selector| state == Some(selector.game_server_state()) && selector.accepts(server))
    }

    /// Lower is better. A server that lacks a priority's key comes last in either order.
    pub fn priorities_of<'a>(&'a self, server: &'a GameServer) -> impl Iterator<Item = i64> + 'a {
        self.priorities.iter().map(|priority| {
            let tally = match priority.r#type() {
                priority::Type::Counter => Tally::Counter(&priority.key),
                priority::Type::List => Tally::List(&priority.key),
            };
            server.spec.usage(tally).map_or(i64::MAX, |usage| match priority.order() {
                priority::Order::Ascending => usage.room().min(i64::MAX - 1),
                priority::Order::Descending => -usage.room(),
            })
        })
    }

    /// Returns the actions that were skipped. As in Agones, they do not fail the allocation.
    pub fn apply(&self, server: &mut GameServer, now: Timestamp) -> Vec<String> {
        server.labels_mut().extend(self.metadata.labels.clone());
        server.annotations_mut().extend(self.metadata.annotations.clone());
        server.claim(
            SessionState::Allocated,
            &self.id,
            self.lifetime.and_then(|lifetime| now.checked_add(lifetime).ok()),
            now,
        );
        let mut skipped = Vec::new();
        for (name, action) in &self.counters {
            let Some(counter) = server.spec.counter_mut(name) else {
                skipped.push(format!("there is no counter {name:?}"));
                continue;
            };
            action.capacity.into_iter().for_each(|capacity| counter.set_capacity(capacity));
            match action.action.as_deref().zip(action.amount) {
                Some(("Increment", amount)) => counter.add(amount),
                Some(("Decrement", amount)) => counter.add(-amount),
                Some((word, _)) => skipped.push(format!("{word:?} is neither Increment nor Decrement")),
                None => {}
            }
        }
        for (name, action) in &self.lists {
            let Some(list) = server.spec.list_mut(name) else {
                skipped.push(format!("there is no list {name:?}"));
                continue;
            };
            match action.capacity {
                Some(capacity @ ..=List::MAX_CAPACITY) => list.set_capacity(capacity),
                Some(capacity) => {
                    skipped.push(format!("a list holds at most {} values, not {capacity}", List::MAX_CAPACITY));
                }
                None => {}
            }
            action.add_values.iter().for_each(|value| list.add(value));
            action.delete_values.iter().for_each(|value| list.remove(value));
        }
        skipped
    }

    pub fn is_stored_in(&self, server: &GameServer) -> bool {
        server.request_ids().contains(&self.id)
    }
}

pub fn response(server: &GameServer) -> AllocationResponse {
    let counter = |(name, counter): (&String, crate::api::tally::Counter)| {
        (name.clone(), reply::CounterStatus { count: Some(counter.count), capacity: Some(counter.capacity) })
    };
    let list = |(name, list): (&String, &List)| {
        (name.clone(), reply::ListStatus { values: list.values.clone(), capacity: Some(list.capacity) })
    };
    let address = |(r#type, address): (&str, &str)| reply::GameServerStatusAddress {
        r#type: r#type.into(),
        address: address.into(),
    };
    AllocationResponse {
        game_server_name: server.name().into(),
        address: server.status().endpoint.as_ref().map(|endpoint| endpoint.address.clone()).unwrap_or_default(),
        ports: server
            .agones_ports()
            .into_iter()
            .map(|(name, port)| reply::GameServerStatusPort { name, port: port.into() })
            .collect(),
        addresses: server.addresses().map(address).collect(),
        node_name: server.status().node_name.clone(),
        source: "local".into(),
        metadata: Some(reply::GameServerMetadata {
            labels: server.labels().clone(),
            annotations: server.annotations().clone(),
        }),
        counters: server.spec.all_counters().map(counter).collect(),
        lists: server.spec.all_lists().map(list).collect(),
    }
}
