//! A server in one word, as the commands and the metrics show it.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use super::{GameServer, Object, names::label, server::State, session::SessionState, verdict::Verdict};

/// Each server is in one stage. Those that need attention come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Stage {
    Failed,
    /// It gets nowhere without help: its pod is refused, cannot be placed, or does not start.
    Stuck,
    /// It runs, and is not Ready or has no endpoint.
    NotReady,
    Starting,
    Updating,
    /// It, or its node, takes no new match.
    OutOfService,
    Exited,
    Deleting,
    Allocated,
    Reserved,
    /// A new match can take it.
    Available,
}

impl Stage {
    pub const ALL: [Self; 11] = [
        Self::Failed,
        Self::Stuck,
        Self::NotReady,
        Self::Starting,
        Self::Updating,
        Self::OutOfService,
        Self::Exited,
        Self::Deleting,
        Self::Allocated,
        Self::Reserved,
        Self::Available,
    ];

    /// `node` is the verdict on the server's node.
    pub fn of(server: &GameServer, node: Verdict) -> Self {
        match (server.status().state, server.session_state()) {
            _ if server.is_deleting() => Self::Deleting,
            (State::Failed, _) => Self::Failed,
            (State::Exited, _) => Self::Exited,
            (_, Some(SessionState::Allocated)) => Self::Allocated,
            (_, Some(SessionState::Reserved)) => Self::Reserved,
            _ if server.is_available() && server.status().endpoint.is_some() && node.takes_matches() => Self::Available,
            _ if !server.is_ready() && server.trouble().is_some() => Self::Stuck,
            _ if server.is_chosen_for_update() || server.is_restarting_for_update() => Self::Updating,
            _ if server.is_out_of_service() || server.is_retired() || !node.takes_matches() => Self::OutOfService,
            (State::Starting, _) => Self::Starting,
            (State::Running | State::Unknown, _) => Self::NotReady,
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl GameServer {
    /// The Squad that its set belongs to, or did.
    pub fn squad_name(&self) -> Option<&str> {
        self.label(label::SQUAD).filter(|_| self.is_in_a_set())
    }

    /// When the match that is running on it began, if one is and the time is known.
    pub fn match_began(&self) -> Option<Timestamp> {
        let session = self.spec.session.as_ref().filter(|it| it.state == SessionState::Allocated)?;
        session.since.as_ref().filter(|_| !self.is_stopped()).map(|since| since.0)
    }

    /// How often it has been allocated since it was `earlier`. Each seat counts, though seats can share a write.
    pub fn allocations_since(&self, earlier: &Self) -> usize {
        if self.session_state() != Some(SessionState::Allocated) {
            return 0;
        }
        let (now, before) = (self.request_ids(), earlier.request_ids());
        let claims = now.iter().rev().take_while(|id| Some(*id) != before.last()).count();
        claims.max((earlier.session_state() != Some(SessionState::Allocated)).into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        api::{
            Condition,
            names::{annotation, condition::POD_READY},
            server::Withdrawal,
        },
        fixtures::{self, Edit, allocate, at, report},
    };

    #[test]
    fn each_server_is_in_the_stage_that_tells_most() {
        let cases: [(Edit, Stage); 12] = [
            (|_| {}, Stage::Available),
            (allocate, Stage::Allocated),
            (|it| it.claim(SessionState::Reserved, "a", None, at(0)), Stage::Reserved),
            (|it| it.status = None, Stage::Starting),
            (|it| it.status_mut().endpoint = None, Stage::NotReady),
            (|it| it.spec.readiness_gates.push("loaded".into()), Stage::NotReady),
            (|it| it.withdraw(Withdrawal::ScaleDown, at(0)), Stage::OutOfService),
            (|it| it.annotate(annotation::UPDATING, true), Stage::Updating),
            (
                |it| {
                    it.status_mut().conditions.set(Condition::new(POD_READY, false).because("ErrImagePull", ""), at(0));
                },
                Stage::Stuck,
            ),
            (|it| it.status_mut().state = State::Exited, Stage::Exited),
            (
                |it| {
                    allocate(it);
                    it.status_mut().state = State::Failed;
                },
                Stage::Failed,
            ),
            (|it| it.metadata.deletion_timestamp.clone_from(&it.metadata.creation_timestamp), Stage::Deleting),
        ];
        let ready = fixtures::running("one", "node-a", json!({}));
        for (edit, stage) in cases {
            assert_eq!(Stage::of(&ready.edited(edit), Verdict::Fine), stage);
        }
        assert!(Stage::ALL.iter().all(|stage| cases.iter().any(|(_, seen)| seen == stage)));
        assert!(Stage::ALL.is_sorted());
        assert_eq!(Stage::of(&ready, Verdict::Avoid), Stage::Available);
        assert_eq!(Stage::of(&ready, Verdict::Unreachable), Stage::OutOfService);
        assert_eq!(Stage::of(&ready.edited(allocate), Verdict::Drain), Stage::Allocated);
    }

    #[test]
    fn every_claim_counts_once() {
        let claimed = |server: &GameServer, state, ids: std::ops::Range<u32>| {
            server.edited(|server| ids.for_each(|id| server.claim(state, &id.to_string(), None, at(0))))
        };
        let idle = fixtures::running("one", "node-a", json!({}));
        let (reserved, full) =
            (claimed(&idle, SessionState::Reserved, 0..1), claimed(&idle, SessionState::Allocated, 0..64));
        assert_eq!(reserved.allocations_since(&idle), 0);
        assert_eq!(claimed(&reserved, SessionState::Allocated, 1..2).allocations_since(&reserved), 1);
        assert_eq!(claimed(&full, SessionState::Allocated, 64..67).allocations_since(&full), 3);
        assert_eq!(full.edited(|it| report(it, "other", true)).allocations_since(&full), 0);
        let by_hand = fixtures::server(json!({"session": {"state": "Allocated"}}));
        assert_eq!((by_hand.allocations_since(&idle), by_hand.allocations_since(&by_hand)), (1, 0));
    }
}
