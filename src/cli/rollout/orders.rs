//! What each order does to a Squad, or why it cannot be given.

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;

use super::progress::{Progress, State, upcoming_revision};
use crate::{
    api::{
        GameServerSet, Object, Squad,
        names::annotation,
        squad::{Rollback, StrategyType},
    },
    controller::squad::revision,
};

const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

/// The Squad as it is to become, and what to say of it after its name. An order that changes nothing is no error, so
/// that a pipeline can run again.
pub type Outcome = anyhow::Result<(Squad, String)>;

pub fn pause(squad: &Squad, paused: bool) -> (Squad, String) {
    let news = match (squad.spec.paused, paused) {
        (false, true) => "paused",
        (true, false) => "resumed",
        (true, true) => "is paused already",
        (false, false) => "is not paused",
    };
    (squad.edited(|squad| squad.spec.paused = paused), news.into())
}

/// The promotion names one revision, so the next is held to the threshold again.
pub fn promote(squad: &Squad, sets: &[GameServerSet]) -> Outcome {
    let Progress { state, message, .. } = Progress::of(squad);
    let has_a_threshold =
        matches!(squad.spec.strategy.r#type, StrategyType::CanaryUpdate | StrategyType::InplaceUpdate);
    if matches!(state, State::RolledOut | State::Complete) {
        return Ok((squad.clone(), format!("needs no promotion: {message}")));
    }
    can_move(squad)?;
    if !has_a_threshold {
        return Ok((squad.clone(), format!("needs no promotion: {:?} has no threshold", squad.spec.strategy.r#type)));
    }
    let revision = upcoming_revision(squad, sets).filter(|_| state != State::Pending).context(message)?;
    Ok((squad.edited(|squad| squad.annotate(annotation::PROMOTED, revision)), format!("promoted revision {revision}")))
}

pub fn undo(squad: &Squad, sets: &[GameServerSet], wanted: u64) -> Outcome {
    can_move(squad)?;
    let kept = revision::history(sets);
    let Some(&(revision, template, _)) = revision::rollback_target(squad, wanted, &kept) else {
        ensure!(wanted > 0, "it has no earlier revision");
        let numbers: Vec<_> = kept.iter().map(|(revision, ..)| revision.to_string()).collect();
        bail!("revision {wanted} is not kept; these are: {}", numbers.join(", "));
    };
    if template.hash() == squad.spec.template.hash() {
        return Ok((squad.clone(), format!("has the template of revision {revision} already")));
    }
    let ordered = squad.edited(|squad| squad.spec.rollback_to = Some(Rollback { revision }));
    Ok((ordered, format!("is rolling back to revision {revision}")))
}

pub fn restart(squad: &Squad, end_matches: bool, now: Timestamp) -> Outcome {
    can_move(squad)?;
    let held = match squad.spec.strategy.r#type {
        StrategyType::InplaceUpdate => {
            bail!("InplaceUpdate restarts a container only for a new image; change the image, or the strategy")
        }
        StrategyType::CanaryUpdate => ", up to its threshold",
        StrategyType::RollingUpdate | StrategyType::Recreate => "",
    };
    ensure!(
        squad.shows_its_matches() || end_matches,
        "it uses no sessions and has no deletable gates, so a server that is full of players counts as idle and would \
         be replaced; --end-matches goes ahead"
    );
    let matches = if squad.shows_its_matches() { "its matches go on" } else { "any matches on it end" };
    let stamped = squad.edited(|squad| {
        squad.spec.template.metadata.annotations.insert(RESTARTED_AT.into(), now.to_string());
    });
    Ok((stamped, format!("is restarting{held}; {matches}")))
}

fn can_move(squad: &Squad) -> anyhow::Result<()> {
    ensure!(!squad.is_deleting(), "it is being deleted");
    ensure!(!squad.spec.paused, "it is paused; resume it first");
    Ok(())
}
