//! How far a rollout has come, from the Squad alone.

use serde::Serialize;

use crate::{
    api::{
        GameServer, GameServerSet, Object, Squad,
        condition::Truth,
        names::{
            annotation,
            condition::{DRAINED, PROGRESSING, REPLICA_FAILURE, ROLLED_OUT},
        },
    },
    cli::style::Tone,
    controller::squad::status::AT_THRESHOLD,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum State {
    /// The status does not describe the latest change yet, so nothing in it can be trusted.
    Pending,
    RollingOut,
    Paused,
    AtThreshold,
    Failed,
    Deleting,
    /// The present template serves, and servers of an older one are left.
    RolledOut,
    Complete,
}

impl State {
    pub fn tone(self) -> Tone {
        match self {
            Self::RolledOut | Self::Complete => Tone::Good,
            Self::RollingOut => Tone::Busy,
            Self::Pending | Self::Paused | Self::AtThreshold | Self::Deleting => Tone::Waiting,
            Self::Failed => Tone::Bad,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    pub state: State,
    pub message: String,
    pub revision: Option<u64>,
    pub updated_ready_replicas: u32,
    pub desired_replicas: u32,
    /// Why servers do not start, if they do not.
    pub failure: Option<String>,
}

impl Progress {
    pub fn of(squad: &Squad) -> Self {
        let status = squad.status.clone().unwrap_or_default();
        let (conditions, up, desired) = (&status.conditions, status.updated_ready_replicas, status.desired_replicas);
        let subject = status.revision.map_or("the new template".into(), |revision| format!("revision {revision}"));
        let balancer = conditions.denied(ROLLED_OUT).filter(|it| it.reason == GameServer::AWAITING_BALANCER);
        let balancer = balancer.map(|it| format!("; {}: {}", it.reason, it.message)).unwrap_or_default();
        let count = format!("{subject} has {up} of {desired} servers up{balancer}");
        let paused = if squad.spec.paused { "; the Squad is paused" } else { "" };
        let is_at_threshold = conditions.denied(ROLLED_OUT).is_some_and(|it| it.reason == AT_THRESHOLD);
        let stalled = conditions.get(PROGRESSING).filter(|it| it.status == Truth::False);
        let (state, message) = match stalled {
            _ if squad.is_deleting() => (State::Deleting, "the Squad goes once its matches have ended".into()),
            _ if status.observed_generation != squad.metadata.generation => {
                (State::Pending, "the controller has not seen the latest change yet".into())
            }
            _ if squad.spec.rollback_to.is_some() && squad.spec.paused => (State::Paused, "a rollback waits".into()),
            _ if squad.spec.rollback_to.is_some() => (State::Pending, "the rollback has not begun yet".into()),
            _ if conditions.is_true(ROLLED_OUT) && conditions.is_true(DRAINED) => {
                (State::Complete, format!("{subject} is serving{paused}"))
            }
            _ if conditions.is_true(ROLLED_OUT) => {
                let old = status.counts.replicas.saturating_sub(status.updated_replicas);
                (State::RolledOut, format!("{subject} is serving, and {old} older servers have yet to finish{paused}"))
            }
            _ if squad.spec.paused => (State::Paused, count),
            Some(stalled) => (State::Failed, format!("{}{balancer}", stalled.message)),
            None if is_at_threshold && !is_promoted(squad, &[]) => (State::AtThreshold, count),
            None => (State::RollingOut, count),
        };
        let failure = conditions.get(REPLICA_FAILURE).filter(|_| state != State::Pending);
        Self {
            state,
            message,
            revision: status.revision,
            updated_ready_replicas: up,
            desired_replicas: desired,
            failure: failure.map(|it| format!("{}: {}", it.reason, it.message)),
        }
    }
}

/// The revision of the Squad's template. One that InplaceUpdate holds at a threshold of 0 has none yet, and gets its
/// set's next. The set is written before the Squad's status, so it may have taken the template already.
pub fn upcoming_revision(squad: &Squad, sets: &[GameServerSet]) -> Option<u64> {
    let status = squad.status.as_ref()?;
    let is_held = status.conditions.denied(ROLLED_OUT).is_some_and(|it| it.reason == AT_THRESHOLD);
    let set = sets.iter().filter(|set| is_held && !set.is_deleting()).max_by_key(|set| set.revision());
    let next = |set: &GameServerSet| set.revision() + u64::from(set.spec.template.hash() != squad.spec.template.hash());
    status.revision.or(set.map(next))
}

/// A promotion is an annotation, so no generation shows that the status is older than it.
pub fn is_promoted(squad: &Squad, sets: &[GameServerSet]) -> bool {
    upcoming_revision(squad, sets).is_some_and(|it| squad.annotation(annotation::PROMOTED) == Some(&it.to_string()))
}
