//! Sizes a Squad by demand. It runs in the Squad's own pass, so it answers an allocation, not a poll.

mod policy;
pub mod schedule;
pub mod webhook;

use std::collections::{HashMap, VecDeque};

use jiff::{SignedDuration, Timestamp};

use self::policy::Answer;
pub use self::policy::Demand;
use super::set::census::count;
use crate::api::{
    Condition,
    autoscale::{Autoscale, AutoscaleStatus, Policy, ScalingWebhook},
    names::condition::AUTOSCALING,
    tally::Tally,
};

#[derive(Debug, Default)]
pub struct Memory {
    /// What the rules last asked for.
    wanted: Option<u32>,
    /// Higher numbers that they asked for before, each with the time that it stopped being so. Highest first.
    peaks: VecDeque<(Timestamp, u32)>,
    /// What each rule's webhook last said.
    pub verdicts: HashMap<String, Result<u32, String>>,
}

#[derive(Debug)]
pub struct Decision {
    pub replicas: u32,
    pub status: AutoscaleStatus,
    pub condition: Condition,
    /// The webhooks whose answers matter at present, by rule.
    pub consulted: Vec<(String, ScalingWebhook)>,
    pub wake_at: Option<Timestamp>,
}

pub fn decide(spec: &Autoscale, demand: &Demand, memory: &mut Memory, now: Timestamp) -> Decision {
    let present = demand.squad.status.as_ref().map_or(0, |status| status.desired_replicas);
    let mut chain = Chain { demand, memory, now, failures: Vec::new(), consulted: Vec::new(), wake_at: None };
    let (rule, (asked, how), (least, most)) = chain.first_answer(spec).unwrap_or_else(|| {
        let has_been_sized = demand.squad.status.as_ref().is_some_and(|status| status.observed_generation.is_some());
        let size = if has_been_sized { present } else { demand.squad.spec.replicas };
        let unchanged = (chain.memory.wanted.unwrap_or(size), "no rule decides, so the size stays".into());
        (String::new(), unchanged, (None, None))
    });
    let Chain { failures, consulted, wake_at, .. } = chain;
    let most = most.unwrap_or(u32::MAX).clamp(spec.min_replicas.min(spec.max_replicas), spec.max_replicas);
    let wanted = asked.max(least.unwrap_or_default()).max(spec.min_replicas).min(most);

    let delay = SignedDuration::from_secs(spec.scale_down_delay_seconds.into());
    let peak = memory.peak(wanted, present, delay, now);
    // The delay keeps servers that are there. It never starts one in place of a match that has ended.
    let replicas =
        wanted.max(peak.map_or(0, |(_, peak)| peak).min(count(demand.members.iter())).min(spec.max_replicas));
    let (reason, remark) = match () {
        () if replicas > wanted => {
            ("ScaleDownDelayed", format!("; {} more stay for the scale-down delay", replicas - wanted))
        }
        () if wanted < asked => ("AtMaximum", format!("; limited to {wanted}")),
        () if wanted > asked => ("AtMinimum", format!("; raised to {wanted}")),
        () => ("FollowingDemand", String::new()),
    };
    let condition = if failures.is_empty() {
        Condition::new(AUTOSCALING, true).because(reason, "")
    } else {
        Condition::new(AUTOSCALING, false).because("RuleFailed", failures.join("; "))
    };
    let wake_at = wake_at.into_iter().chain(peak.map(|(until, _)| until)).min();
    Decision {
        replicas,
        status: AutoscaleStatus { rule, message: format!("{how}{remark}") },
        condition,
        consulted,
        wake_at,
    }
}

impl Memory {
    /// The most that was wanted within the delay, and until when that holds. A new leader starts from the status.
    fn peak(&mut self, wanted: u32, present: u32, delay: SignedDuration, now: Timestamp) -> Option<(Timestamp, u32)> {
        let last = self.wanted.replace(wanted).unwrap_or(present);
        self.peaks.retain(|(ended, peak)| *peak > last.max(wanted) && now.duration_since(*ended) < delay);
        if last > wanted && delay.is_positive() {
            self.peaks.push_back((now, last));
        }
        self.peaks.front().and_then(|(ended, peak)| Some((ended.checked_add(delay).ok()?, *peak)))
    }
}

/// A walk through the rules, and what it met on the way.
struct Chain<'a> {
    demand: &'a Demand<'a>,
    memory: &'a Memory,
    now: Timestamp,
    failures: Vec<String>,
    consulted: Vec<(String, ScalingWebhook)>,
    wake_at: Option<Timestamp>,
}

type Bounds = (Option<u32>, Option<u32>);

impl Chain<'_> {
    fn first_answer(&mut self, spec: &Autoscale) -> Option<(String, Answer, Bounds)> {
        let rules = spec
            .rules
            .iter()
            .map(|it| (&*it.name, it.schedule.as_ref(), &it.policy, (it.min_replicas, it.max_replicas)));
        let last = spec.policy.kind().map(|kind| (kind, None, &spec.policy, (None, None)));
        for (name, schedule, policy, bounds) in rules.chain(last) {
            let answer = match schedule.map(|schedule| schedule::window(schedule, self.now)).transpose() {
                Ok(window) => {
                    self.wake_at = self.wake_at.into_iter().chain(window.as_ref().and_then(|it| it.until)).min();
                    if window.is_some_and(|window| !window.is_open) {
                        continue;
                    }
                    // Until a webhook has answered once, neither it nor a later rule decides.
                    self.ask(name, policy)?
                }
                Err(failure) => Err(failure),
            };
            match answer {
                Ok(answer) => return Some((name.into(), answer, bounds)),
                Err(failure) => self.failures.push(format!("{name}: {failure}")),
            }
        }
        None
    }

    fn ask(&mut self, rule: &str, policy: &Policy) -> Option<Result<Answer, String>> {
        Some(match policy {
            Policy { buffer: Some(buffer), .. } => Ok(self.demand.buffer(buffer)),
            Policy { counter: Some(counter), .. } => self.demand.capacity(Tally::Counter(&counter.key), counter),
            Policy { list: Some(list), .. } => self.demand.capacity(Tally::List(&list.key), list),
            Policy { webhook: Some(webhook), .. } => {
                self.consulted.push((rule.into(), webhook.clone()));
                // Agones' JSON cannot tell a webhook of waiting requests, so they are a floor under its answer.
                let floor = if self.demand.waiting > 0 { self.demand.allocated() + self.demand.waiting } else { 0 };
                let verdict = self.memory.verdicts.get(rule)?.clone();
                verdict.map(|asked| {
                    (asked.max(floor), format!("the webhook asked for {asked}, with {} waiting", self.demand.waiting))
                })
            }
            _ => Err("it has no policy".into()),
        })
    }
}
