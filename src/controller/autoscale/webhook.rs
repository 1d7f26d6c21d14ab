//! Asks a Squad's scaling webhooks, beside its passes, so that a slow one holds up nothing.

use std::{collections::HashMap, time::Duration};

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::Memory;
use crate::{
    api::{GameServer, Object, Squad, autoscale::ScalingWebhook, session::SessionState, set::Counts, tally::Counter},
    clock, webhook,
};

const TIMEOUT: Duration = Duration::from_secs(15);
/// However fast the allocations come.
const SHORTEST_GAP: SignedDuration = SignedDuration::from_millis(250);

/// By rule.
#[derive(Default)]
pub struct Polls(HashMap<String, Poll>);

struct Poll {
    webhook: ScalingWebhook,
    asked_at: Timestamp,
    allocated: u32,
    reply: Option<oneshot::Receiver<Result<u32, String>>>,
    _call: AbortOnDropHandle<()>,
}

#[derive(Deserialize)]
struct Verdict {
    #[serde(default)]
    scale: bool,
    #[serde(default)]
    replicas: u32,
}

impl Polls {
    /// Hands the answers that have come to the autoscaler.
    pub fn collect(&mut self, memory: &mut Memory) {
        for (rule, poll) in &mut self.0 {
            if let Some(verdict) = poll.reply.as_mut().and_then(|reply| reply.try_recv().ok()) {
                memory.verdicts.insert(rule.clone(), verdict);
                poll.reply = None;
            }
        }
        memory.verdicts.retain(|rule, _| self.0.contains_key(rule));
    }

    /// Starts the calls that are due, and returns when the next is.
    pub fn ask(
        &mut self,
        consulted: Vec<(String, ScalingWebhook)>,
        counts: Counts,
        request: impl Fn() -> Value,
        wake: impl Fn() + Clone + Send + 'static,
    ) -> Option<Timestamp> {
        let (now, allocated) = (clock::now(), counts.allocated_replicas);
        self.0.retain(|rule, poll| consulted.iter().any(|(name, webhook)| name == rule && *webhook == poll.webhook));
        let due = |poll: &Poll| {
            let period = SignedDuration::from_secs(poll.webhook.period_seconds.into());
            poll.reply
                .is_none()
                .then(|| poll.asked_at + if poll.allocated == allocated { period } else { SHORTEST_GAP })
        };
        for (rule, webhook) in consulted {
            if self.0.get(&rule).is_none_or(|poll| due(poll).is_some_and(|due| due <= now)) {
                let (sender, reply) = oneshot::channel();
                let (target, request, wake) = (webhook.target.clone(), request(), wake.clone());
                let call = tokio::spawn(async move {
                    let verdict = webhook::call::<Verdict>(&target, request, TIMEOUT).await;
                    sender.send(verdict.map(|it| if it.scale { it.replicas } else { counts.replicas })).ok();
                    wake();
                });
                self.0.insert(
                    rule,
                    Poll { webhook, asked_at: now, allocated, reply: Some(reply), _call: AbortOnDropHandle::new(call) },
                );
            }
        }
        self.0.values().filter_map(due).min()
    }
}

/// The Squad as Agones describes a Fleet.
pub fn request<'a>(squad: &Squad, counts: Counts, servers: impl Iterator<Item = &'a GameServer>) -> Value {
    let mut status = json!({
        "replicas": counts.replicas,
        "readyReplicas": counts.available_replicas,
        "reservedReplicas": counts.reserved_replicas,
        "allocatedReplicas": counts.allocated_replicas,
    });
    for server in servers.filter(|server| !server.is_leaving()) {
        let lists = server.spec.all_lists().map(|(name, list)| ("lists", name, list.usage()));
        for (kind, name, Counter { count, capacity }) in
            server.spec.all_counters().map(|(name, it)| ("counters", name, it)).chain(lists)
        {
            let allocated = i64::from(server.session_state() == Some(SessionState::Allocated));
            let amounts = [count, capacity, count * allocated, capacity * allocated];
            for (field, amount) in ["count", "capacity", "allocatedCount", "allocatedCapacity"].into_iter().zip(amounts)
            {
                let total = &mut status[kind][name][field];
                *total = total.as_i64().unwrap_or_default().saturating_add(amount).into();
            }
        }
    }
    let mut request = json!({"name": squad.name(), "namespace": squad.ns(), "status": status});
    for (field, entries) in [("labels", squad.labels()), ("annotations", squad.annotations())] {
        if !entries.is_empty() {
            request[field] = json!(entries);
        }
    }
    request
}
