//! Plans a Squad: which sets it has, and the size of each.

pub mod revision;
pub mod rollout;
pub mod status;

use jiff::Timestamp;

use self::{
    revision::Revision,
    rollout::{Progress, Rollout, hold},
};
use crate::api::{GameServerSet, Object, Squad, names::annotation, squad::StrategyType};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Deleting,
    Paused,
    /// The set for the Squad's template has yet to be made.
    AwaitingSet,
    /// Under InplaceUpdate, a new template waits for a threshold above 0.
    AwaitingThreshold,
    /// Under InplaceUpdate, the new template differs in more than can change in place.
    NotUpdatable,
    Rolling(Progress),
}

pub struct Course {
    pub phase: Phase,
    /// The position of the set that has the Squad's template.
    pub current: Option<usize>,
    pub new_set: Option<GameServerSet>,
    /// The current revision may take every replica, so new matches should go to it.
    pub is_unthrottled: bool,
    pub wake_at: Option<Timestamp>,
}

/// Edits `sets`, which are in the order of their revisions, to what they should be for `replicas` servers in all.
pub fn steer(squad: &Squad, replicas: u32, sets: &mut Vec<Revision>, now: Timestamp) -> Course {
    let mut course =
        Course { phase: Phase::Paused, current: None, new_set: None, is_unthrottled: false, wake_at: None };
    let mut current = revision::find_current(squad, sets).map(|position| sets.remove(position));
    course.phase = match &mut current {
        _ if squad.is_deleting() => Phase::Deleting,
        _ if squad.spec.paused => Phase::Paused,
        None => {
            course.new_set = Some(revision::new_set(squad, sets));
            Phase::AwaitingSet
        }
        Some(current) => update_template(squad, replicas, current).unwrap_or_else(|| {
            revision::renumber(current, sets);
            revision::describe(&mut current.set, squad);
            let mut rollout = Rollout { squad, replicas, current, old: sets, now };
            let progress = rollout.advance();
            (course.is_unthrottled, course.wake_at) = (rollout.is_unthrottled(), rollout.wake_at());
            Phase::Rolling(progress)
        }),
    };
    course.current =
        current.as_ref().filter(|it| it.set.spec.template.hash() == squad.spec.template.hash()).map(|_| sets.len());
    sets.extend(current);
    match course.phase {
        Phase::Rolling(_) => {}
        Phase::Deleting => sets.iter_mut().for_each(|it| it.set.spec.replicas = 0),
        _ => hold(&mut sets.iter_mut().collect::<Vec<_>>(), replicas),
    }
    for Revision { set, .. } in sets.iter_mut().filter(|it| it.set.spec.replicas > 0) {
        set.annotate(annotation::DESIRED_REPLICAS, replicas);
        set.annotate(annotation::MAX_REPLICAS, replicas + squad.spec.strategy.surge(replicas));
    }
    course
}

/// Under InplaceUpdate, gives the one set the Squad's template. Returns what stands in the way, if anything does.
fn update_template(squad: &Squad, replicas: u32, current: &mut Revision) -> Option<Phase> {
    let (wanted, strategy) = (&squad.spec.template, &squad.spec.strategy);
    if strategy.r#type != StrategyType::InplaceUpdate || current.set.spec.template.hash() == wanted.hash() {
        return None;
    }
    let has_servers = current.census.size() > 0;
    let is_rollback = squad.annotation(annotation::PROMOTED) == Some(&(current.set.revision() + 1).to_string());
    if has_servers && current.set.spec.template.shape() != wanted.shape() {
        return Some(Phase::NotUpdatable);
    }
    if has_servers && strategy.threshold(replicas) == 0 && !is_rollback {
        return Some(Phase::AwaitingThreshold);
    }
    revision::replace_template(&mut current.set, squad);
    if !has_servers {
        current.promote();
    }
    current.census.compare_with(&current.set);
    current.failure = None;
    None
}
