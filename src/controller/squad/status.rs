//! A Squad's status: its counts, and conditions that a pipeline can wait on.

use jiff::{SignedDuration, Timestamp};

use super::{
    Phase,
    revision::Revision,
    rollout::{Progress, least_available},
};
use crate::{
    api::{
        Condition, GameServer, Object, Squad,
        condition::{Truth, stored_time},
        names::{
            condition::{AVAILABLE, DRAINED, PROGRESSING, REPLICA_FAILURE, ROLLED_OUT},
            reason,
        },
        set::selector_text,
        squad::SquadStatus,
    },
    controller::{
        server::update::ONLY_IN_PLACE,
        set::{
            census::{Member, count},
            strikes::blame,
        },
    },
};

pub const AT_THRESHOLD: &str = "ThresholdReached";
const UPDATING: &str = "GameServerSetUpdated";
const OVERDUE: &str = "ProgressDeadlineExceeded";

pub struct Observed<'a> {
    pub squad: &'a Squad,
    pub replicas: u32,
    pub phase: Phase,
    /// The set that has the Squad's template.
    pub current: Option<&'a Revision>,
    pub sets: &'a [Revision],
    /// Why that set cannot be made.
    pub refusal: Option<Condition>,
}

pub fn status(observed: &Observed, now: Timestamp) -> SquadStatus {
    let &Observed { squad, replicas, current, sets, .. } = observed;
    let before = squad.status.clone().unwrap_or_default();
    let updated = || current.into_iter().flat_map(|it| it.census.all()).filter(|it| it.is_updated() && !it.is_leaving);
    let mut status = SquadStatus {
        counts: sets.iter().map(|it| it.census.counts()).sum(),
        desired_replicas: replicas,
        updated_replicas: count(updated()),
        updated_ready_replicas: count(updated().filter(|it| it.is_up())),
        revision: current.map(|it| it.set.revision()),
        observed_generation: squad.metadata.generation,
        selector: selector_text(&squad.selector_labels()),
        ..before.clone()
    };
    status.has_had_sessions |= sets.iter().any(|it| it.census.all().any(Member::has_session));
    let rolled_out = rolled_out(observed, &before, &status);
    let progressing = progressing(observed, rolled_out.is_true(), &before, &status, now);
    for condition in [available(observed), progressing, rolled_out, drained(observed)] {
        status.conditions.set(condition, now);
    }
    let mut from_sets = current.into_iter().chain(sets.iter().rev().filter(|it| it.set.spec.replicas > 0));
    let failure = observed.refusal.clone().or_else(|| from_sets.find_map(|it| it.failure.clone()));
    status.conditions.set_or_remove(REPLICA_FAILURE, failure, now);
    status
}

/// When a rollout that goes no further will have missed its deadline.
pub fn deadline(squad: &Squad, status: &SquadStatus) -> Option<Timestamp> {
    let moving = status.conditions.get(PROGRESSING).filter(|it| it.reason == UPDATING)?;
    let allowed = SignedDuration::from_secs(squad.spec.progress_deadline_seconds.into());
    moving.last_update_time.as_ref()?.0.checked_add(allowed).ok()
}

fn available(&Observed { squad, replicas, sets, .. }: &Observed) -> Condition {
    let sessions = sets.iter().map(|it| it.census.sessions()).sum();
    let needed = least_available(squad, replicas, sessions);
    if sets.iter().map(|it| it.census.available()).sum::<u32>() >= needed {
        Condition::new(AVAILABLE, true).because("MinimumReplicasAvailable", "")
    } else {
        let cause = awaited_balancer(sets).map(|it| format!("; {}", it.message)).unwrap_or_default();
        let message = format!("fewer than {needed} servers are Ready for a new match{cause}");
        Condition::new(AVAILABLE, false).because("MinimumReplicasUnavailable", message)
    }
}

/// The one that has been awaited longest, so that the message changes seldom.
fn awaited_balancer<'a>(sets: impl IntoIterator<Item = &'a Revision>) -> Option<Condition> {
    let servers = sets.into_iter().flat_map(|it| &it.census.counted).map(|it| &it.server);
    let waiting = servers.filter_map(|server| Some((server, server.awaited_balancer()?)));
    waiting.min_by_key(|(server, _)| (server.created(), server.name())).map(|(server, cause)| blame(server, cause))
}

/// Once true it stays so for that revision: servers come and go all day in a Squad that is fully rolled out.
fn rolled_out(observed: &Observed, before: &SquadStatus, status: &SquadStatus) -> Condition {
    let was_so =
        status.revision.is_some() && before.revision == status.revision && before.conditions.is_true(ROLLED_OUT);
    let balancer = awaited_balancer(observed.current);
    let (reason, message) = match observed.phase {
        _ if was_so => return Condition::new(ROLLED_OUT, true).because("Serving", ""),
        Phase::Rolling(Progress::Complete) => return Condition::new(ROLLED_OUT, true).because("Serving", ""),
        Phase::Rolling(Progress::AtThreshold) | Phase::AwaitingThreshold => {
            (AT_THRESHOLD, "raise the threshold to go on")
        }
        Phase::Rolling(_) | Phase::AwaitingSet => match &balancer {
            Some(cause) => (GameServer::AWAITING_BALANCER, cause.message.as_str()),
            None => ("RollingOut", "the present template is not serving in full yet"),
        },
        Phase::Paused => ("SquadPaused", "the Squad is paused"),
        Phase::NotUpdatable => (reason::NOT_UPDATABLE, ONLY_IN_PLACE),
        Phase::Deleting => ("Deleting", "the Squad goes once its matches have ended"),
    };
    Condition::new(ROLLED_OUT, false).because(reason, message)
}

fn progressing(
    observed: &Observed,
    is_rolled_out: bool,
    before: &SquadStatus,
    status: &SquadStatus,
    now: Timestamp,
) -> Condition {
    let (truth, reason, message) = match observed.phase {
        Phase::Paused => (Truth::Unknown, "SquadPaused", "the Squad is paused"),
        Phase::Deleting => (Truth::True, "Draining", "the Squad goes once its matches have ended"),
        Phase::NotUpdatable => (Truth::False, reason::NOT_UPDATABLE, ONLY_IN_PLACE),
        _ if is_rolled_out => (Truth::True, "NewGameServerSetReady", ""),
        Phase::Rolling(Progress::AtThreshold) | Phase::AwaitingThreshold => {
            (Truth::True, AT_THRESHOLD, "raise the threshold to go on")
        }
        Phase::Rolling(_) | Phase::AwaitingSet => (Truth::True, UPDATING, ""),
    };
    let mut condition = Condition::new(PROGRESSING, truth).because(reason, message);
    condition.last_update_time = Some(stored_time(now));
    let Some(earlier) = before.conditions.get(PROGRESSING) else { return condition };
    // A build that crashes again and again is Ready again and again, which is no progress.
    let has_moved = status.revision != before.revision
        || status.updated_ready_replicas > before.updated_ready_replicas
            && observed.current.is_some_and(|it| it.failure.is_none());
    let is_same_stage = earlier.reason == reason || earlier.reason == OVERDUE && reason == UPDATING;
    if is_same_stage && !(reason == UPDATING && has_moved) {
        condition.last_update_time.clone_from(&earlier.last_update_time);
        if earlier.reason == OVERDUE || deadline(observed.squad, before).is_some_and(|deadline| deadline <= now) {
            let message =
                format!("no new server has become Ready for {} s", observed.squad.spec.progress_deadline_seconds);
            condition = Condition { status: Truth::False, ..condition.because(OVERDUE, message) };
        }
    }
    condition
}

fn drained(&Observed { current, sets, .. }: &Observed) -> Condition {
    let is_left = |revision: &Revision, it: &Member| {
        let is_updated = current.is_some_and(|current| std::ptr::eq(current, revision)) && it.is_updated();
        !is_updated && !it.server.is_stopped() && !it.is_stuck_terminating()
    };
    if sets.iter().any(|revision| revision.census.all().any(|it| is_left(revision, it))) {
        Condition::new(DRAINED, false).because("OldServersRemain", "servers of an older template are still running")
    } else {
        Condition::new(DRAINED, true).because("NoOldServers", "")
    }
}
