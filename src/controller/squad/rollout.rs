//! The size of each of a Squad's sets, under each strategy.
//!
//! Sizes are worked out afresh from the members in every pass, and the sets act on that same snapshot. A set
//! removes only idle servers, so no size given here can end a match.

use jiff::Timestamp;

use super::revision::Revision;
use crate::{
    api::{
        Object, Squad,
        names::annotation,
        squad::{CanaryOrder, StrategyType},
    },
    controller::set::census::{Member, Standing},
};

pub struct Rollout<'a> {
    pub squad: &'a Squad,
    pub replicas: u32,
    pub current: &'a mut Revision,
    /// In the order of their revisions.
    pub old: &'a mut [Revision],
    pub now: Timestamp,
}

/// How far a rollout has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    Moving,
    AtThreshold,
    Complete,
}

/// The servers without a session that must stay available, by the Squad's `maxUnavailable`.
pub fn least_available(squad: &Squad, replicas: u32, sessions: u32) -> u32 {
    let idle = replicas.saturating_sub(sessions);
    idle - squad.spec.strategy.unavailable(idle, replicas)
}

impl Rollout<'_> {
    pub fn advance(&mut self) -> Progress {
        let strategy = &self.squad.spec.strategy;
        let whole = self.target();
        let share = if self.is_unthrottled() { self.replicas } else { strategy.threshold(self.replicas) };
        let target = whole.min(share);
        match strategy.r#type {
            StrategyType::Recreate => self.remove_first(0, whole),
            StrategyType::RollingUpdate | StrategyType::InplaceUpdate => self.roll(whole),
            StrategyType::CanaryUpdate => match strategy.canary_order() {
                CanaryOrder::CreateFirst => self.create_first(self.replicas - share, target),
                CanaryOrder::DeleteFirst => self.remove_first(self.replicas - share, target),
            },
        }
        self.set_update_threshold(share);
        let progress = self.progress(target, share);
        if progress == Progress::Complete {
            self.current.promote();
        }
        progress
    }

    /// Whether the new revision may take every replica.
    pub fn is_unthrottled(&self) -> bool {
        let spec = &self.squad.spec;
        // A Squad that is small for the moment must not promote a canary by accident.
        let full_size = spec.autoscale.as_ref().map_or(self.replicas, |autoscale| autoscale.max_replicas).max(1);
        self.current.is_promoted()
            || self.squad.annotation(annotation::PROMOTED) == Some(&self.current.set.revision().to_string())
            || spec.strategy.threshold(full_size) >= full_size
    }

    /// The size of the current set once it is alone with the old matches, which count as replicas.
    fn target(&self) -> u32 {
        let Some(left) = self.replicas.checked_sub(self.old_sessions()) else { return 0 };
        // With every server in a match, the new build would otherwise never start. An autoscaler sees to that itself.
        let floor = if self.squad.spec.autoscale.is_some() { 0 } else { self.squad.spec.strategy.surge(self.replicas) };
        left.max(floor.min(self.replicas))
    }

    /// A busy Squad always has servers starting, for the matches that begin and end. So each match on the new revision
    /// excuses one server that is not up yet, or a rollout under load would never finish.
    fn has_reached(&self, target: u32, up: u32) -> bool {
        up + self.current.census.count(|it| it.is_updated() && it.has_session()) >= target
    }

    fn old_sessions(&self) -> u32 {
        self.old.iter().map(|old| old.census.sessions()).sum()
    }

    fn settles_at(&self) -> Option<Timestamp> {
        self.current.census.counted.iter().filter(|it| it.is_updated()).filter_map(|it| it.settles_at).min()
    }

    fn is_proven(&self) -> bool {
        self.current.is_promoted()
            || self.current.failure.is_none() && self.settles_at().is_some_and(|time| time <= self.now)
    }

    /// The old set that stands in for a new one that does not work.
    fn fallback(&self) -> Option<usize> {
        self.old.iter().rposition(|old| old.is_promoted() && old.failure.is_none() && !old.set.is_deleting())
    }

    fn roll(&mut self, target: u32) {
        let sessions = self.old_sessions() + self.current.census.sessions();
        let to_keep =
            least_available(self.squad, self.replicas, sessions).saturating_sub(self.current.census.available());
        let old_available: u32 = self.old.iter().map(|old| old.census.available()).sum();
        let (is_proven, fallback) = (self.is_proven() || target == 0, self.fallback());
        let mut spare = old_available.saturating_sub(to_keep);
        let mut staying = self.old_sessions();
        for (position, old) in self.old.iter_mut().enumerate() {
            let busy = old.census.count(|it| it.has_session() || it.standing == Standing::Withdrawn);
            let mut size = old.census.size_giving_up(&mut spare);
            if is_proven && to_keep == 0 {
                size = 0;
            } else if !is_proven && fallback == Some(position) {
                let from_here = to_keep.saturating_sub(old_available - old.census.available());
                size = if from_here > 0 { size.max(busy + from_here) } else { size };
            }
            // Both what is there and what is about to be made take up the surge.
            staying += old.census.size().max(size) - busy;
            old.set.spec.replicas = size;
        }
        let room = (self.replicas + self.squad.spec.strategy.surge(self.replicas)).saturating_sub(staying);
        // Old servers that are about to go must not push out new ones.
        let ready = self.current.census.count(Member::is_up);
        self.current.set.spec.replicas = target.min(room.max(ready));
    }

    fn create_first(&mut self, old_share: u32, target: u32) {
        let up = self.current.census.count(Member::is_up);
        let old_size: u32 = self.old.iter().map(|old| old.census.size()).sum();
        let old_total = if self.has_reached(target, up) && (self.is_proven() || target == 0) {
            old_share
        } else if self.current.failure.is_some() && !self.current.is_promoted() {
            self.replicas.saturating_sub(up).max(old_share)
        } else {
            old_size.clamp(old_share, self.replicas)
        };
        self.share_out(old_total);
        self.current.set.spec.replicas = target;
    }

    fn remove_first(&mut self, old_share: u32, target: u32) {
        self.share_out(old_share);
        let is_in_the_way = |old: &Revision| {
            let is_idle = |it: &Member| !it.server.is_live() && !it.server.is_stopped() && !it.is_stuck_terminating();
            let has_surplus = old.census.size() > old.set.spec.replicas && old.census.count(is_idle) > 0;
            has_surplus || old.census.uncounted.iter().any(|it| is_idle(it) && it.server.is_deleting())
        };
        let size = &mut self.current.set.spec.replicas;
        *size = if self.old.iter().any(is_in_the_way) { target.min(*size) } else { target };
    }

    /// Gives the old share to the set that served before. An abandoned canary stays only until that set is up.
    fn share_out(&mut self, total: u32) {
        let up = |old: &Revision| old.census.count(Member::is_up);
        let usable = self.old.iter().enumerate().filter(|(_, old)| !old.set.is_deleting());
        let Some(keeper) = self.fallback().or(usable.max_by_key(|(_, old)| up(old)).map(|(position, _)| position))
        else {
            return;
        };
        let mut missing = total.saturating_sub(up(&self.old[keeper]));
        for (_, old) in self.old.iter_mut().enumerate().rev().filter(|(position, _)| *position != keeper) {
            old.set.spec.replicas = up(old).min(missing);
            missing -= old.set.spec.replicas;
        }
        self.old[keeper].set.spec.replicas = total;
    }

    /// A set that a change of strategy has caught half updated finishes in place.
    fn set_update_threshold(&mut self, share: u32) {
        let Revision { set, census, .. } = &mut *self.current;
        let annotations = set.metadata.annotations.get_or_insert_default();
        annotations.retain(|key, _| key != annotation::UPDATE_THRESHOLD && key != annotation::UPDATED_REPLICAS);
        let is_mixed = census.count(|it| !it.is_updated()) > 0;
        if is_mixed || self.squad.spec.strategy.r#type == StrategyType::InplaceUpdate {
            set.annotate(annotation::UPDATE_THRESHOLD, share);
        }
        if is_mixed {
            set.annotate(annotation::UPDATED_REPLICAS, census.count(Member::is_updated));
        }
    }

    fn progress(&self, target: u32, share: u32) -> Progress {
        let is_told = |it: &Member| it.standing == Standing::Withdrawn;
        let current = &self.current.census;
        let arrived =
            current.count(|it| it.is_updated() && it.is_up() || it.is_current && !it.is_updated() && is_told(it));
        let outdated = current.count(|it| !it.is_current && !is_told(it))
            + self.old.iter().map(|old| old.census.count(|it| !is_told(it))).sum::<u32>();
        match self.settles_at() {
            _ if !self.has_reached(target, arrived) => Progress::Moving,
            // Old matches can leave the new revision no room, and a build that has not run has proved nothing.
            time if share > 0 && time.is_none_or(|time| time > self.now) => Progress::Moving,
            _ if !self.is_unthrottled() => Progress::AtThreshold,
            _ if outdated > 0 => Progress::Moving,
            _ => Progress::Complete,
        }
    }

    /// When the next pass may decide otherwise with no change to wake it.
    pub fn wake_at(&self) -> Option<Timestamp> {
        self.settles_at().filter(|time| *time > self.now)
    }
}

/// No rollout step, but the Squad's size is followed: the sets that have servers keep their proportions.
pub fn hold(sets: &mut [&mut Revision], replicas: u32) {
    let finishing: u32 = sets.iter().filter(|it| it.set.spec.replicas == 0).map(|it| it.census.sessions()).sum();
    let wanted = replicas.saturating_sub(finishing);
    let present: u64 = sets.iter().map(|it| u64::from(it.set.spec.replicas)).sum();
    let is_sized_for_it =
        |it: &&mut Revision| it.set.annotation(annotation::DESIRED_REPLICAS) == Some(&replicas.to_string());
    let active: Vec<_> = sets.iter().filter(|it| it.set.spec.replicas > 0).collect();
    if active.len() < 2 || !active.into_iter().all(is_sized_for_it) {
        let mut left = wanted;
        for it in sets.iter_mut().filter(|_| present > 0) {
            it.set.spec.replicas =
                u32::try_from(u64::from(it.set.spec.replicas) * u64::from(wanted) / present).unwrap_or(0);
            left -= it.set.spec.replicas;
        }
        let usable = sets.iter_mut().filter(|it| !it.set.is_deleting());
        if let Some(largest) = usable.max_by_key(|it| (it.stored.spec.replicas, it.is_promoted(), it.set.revision())) {
            largest.set.spec.replicas += left;
        }
    }
    for it in sets.iter_mut().filter(|it| it.set.update_threshold().is_some()) {
        it.set.annotate(annotation::UPDATE_THRESHOLD, 0);
    }
}
