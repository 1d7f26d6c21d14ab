//! The events in the lives of servers, counted by Squad as the cache learns of them.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use prometheus_client::metrics::{counter::Counter, histogram::Histogram};

use crate::{
    api::{GameServer, Key, Object, Squad, server::State},
    cache::store::{Change, Store},
    clock,
};

const TO_READY: [f64; 12] = [0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0];
const SESSIONS: [f64; 12] = [10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1200.0, 1800.0, 3600.0, 7200.0, 21600.0, 86400.0];

/// A clone shares the counts.
#[derive(Clone)]
pub(super) struct Record {
    pub seconds_to_ready: Histogram,
    pub session_seconds: Histogram,
    pub allocations: Counter,
    pub sessions_lost: Counter,
}

impl Default for Record {
    fn default() -> Self {
        Self {
            seconds_to_ready: Histogram::new(TO_READY),
            session_seconds: Histogram::new(SESSIONS),
            allocations: Counter::default(),
            sessions_lost: Counter::default(),
        }
    }
}

#[derive(Default)]
pub struct Records {
    /// Only a Squad's own coming and going adds or removes an entry, so a server's label cannot leave one behind.
    pub(super) squads: BTreeMap<Key, Record>,
    /// Of the servers that have no Squad.
    pub(super) others: Record,
    /// By UID: when each new server that has yet to be Ready was first seen. Stored times have only whole seconds.
    pub(super) starting: HashMap<String, Timestamp>,
}

impl Records {
    pub fn squad_changed(&mut self, change: &Change<Squad>) {
        match (&change.old, &change.new) {
            (None, Some(squad)) => drop(self.squads.insert(squad.key(), Record::default())),
            (Some(squad), None) => drop(self.squads.remove(&squad.key())),
            _ => {}
        }
    }

    pub fn server_changed(&mut self, Change { old, new }: &Change<GameServer>, store: &Store<GameServer>) {
        let Some(old) = old else {
            // The servers of the first list may be of any age.
            let born = new.iter().filter(|new| store.has_listed(new.ns()) && !new.is_ready());
            return self.starting.extend(born.map(|new| (new.id().into(), clock::now())));
        };
        let seconds_since = |time| clock::now().duration_since(time).as_secs_f64().max(0.0);
        let Some(new) = new else {
            self.starting.remove(old.id());
            return old
                .match_began()
                .into_iter()
                .for_each(|at| self.of(old).session_seconds.observe(seconds_since(at)));
        };
        if let Some(born) = self.starting.get(new.id()).copied().filter(|_| new.is_ready()) {
            self.starting.remove(new.id());
            self.of(new).seconds_to_ready.observe(seconds_since(born));
        }
        if let Some(began) = old.match_began().filter(|began| new.match_began() != Some(*began)) {
            let record = self.of(new);
            record.session_seconds.observe(seconds_since(began));
            record.sessions_lost.inc_by(has_failed(new).into());
        }
        if let claims @ 1.. = new.allocations_since(old) {
            self.of(new).allocations.inc_by(claims as u64);
        }
    }

    fn of(&self, server: &GameServer) -> &Record {
        server.squad_name().and_then(|name| self.squads.get(&Key::new(server.ns(), name))).unwrap_or(&self.others)
    }
}

/// A game that crashes beside a sidecar leaves its server Exited.
fn has_failed(server: &GameServer) -> bool {
    let status = server.status();
    status.state == State::Failed
        || status.state == State::Exited && status.last_exit.as_ref().is_some_and(|exit| exit.exit_code != 0)
}
