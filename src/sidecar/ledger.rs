//! The server as it is stored, and the intents that are not stored yet. Nothing here does I/O.

use std::{collections::VecDeque, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use tokio::sync::oneshot;
use tonic::Status;

use super::intent::Intent;
use crate::api::{GameServer, Object};

/// Reached only when the API server has been away for long. Changes of state are taken even then.
pub const MOST_PENDING: usize = 10_000;

const MOST_REPORTS: usize = 256;

pub type Receipt = oneshot::Receiver<Result<(), Status>>;

struct Entry {
    intent: Intent,
    at: Timestamp,
    receipt: Option<oneshot::Sender<Result<(), Status>>>,
}

pub struct Ledger {
    stored: Arc<GameServer>,
    pending: VecDeque<Entry>,
    /// How many of them are in the write under way. That set stays the same until the write's fate is known.
    sending: usize,
    /// With every pending intent applied. Calls are checked against it.
    projected: GameServer,
    /// What the game has said of itself. The controller clears that when it learns of a restart, which can be
    /// after the new process has spoken.
    reports: Vec<(Intent, Timestamp)>,
    last_call: Timestamp,
}

impl Ledger {
    pub fn new(stored: GameServer) -> Self {
        Self {
            projected: stored.clone(),
            stored: Arc::new(stored),
            pending: VecDeque::new(),
            sending: 0,
            reports: Vec::new(),
            last_call: Timestamp::UNIX_EPOCH,
        }
    }

    pub fn stored(&self) -> &Arc<GameServer> {
        &self.stored
    }

    pub fn projected(&self) -> &GameServer {
        &self.projected
    }

    /// What the game is shown.
    pub fn view(&self) -> GameServer {
        if self.pending.iter().any(|entry| entry.intent.changes_state()) {
            self.fold(self.pending.iter().filter(|entry| !entry.intent.changes_state())).0
        } else {
            self.projected.clone()
        }
    }

    pub fn is_settled(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn submit(&mut self, intent: Intent, now: Timestamp) -> Result<Receipt, Status> {
        if self.pending.len() >= MOST_PENDING && !intent.changes_state() {
            return Err(Status::unavailable(format!(
                "{MOST_PENDING} changes are waiting for the API server; try again"
            )));
        }
        // Stored times have microseconds, and must go forward even if the clock does not.
        let reported = self.stored.spec.current.reported_at.as_ref().map_or(self.last_call, |time| time.0);
        let at = Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now);
        self.last_call = at.max(self.last_call.max(reported) + SignedDuration::from_micros(1));
        intent.apply(&mut self.projected, self.last_call)?;
        let report = match &intent {
            Intent::Ready { .. } | Intent::Claim { .. } => Some(Intent::Ready { ends: Vec::new() }),
            Intent::Condition(..) | Intent::Counter(..) | Intent::List(..) => Some(intent.clone()),
            _ => None,
        };
        if let Some(report) = report {
            self.reports.retain(|(earlier, _)| !report.supersedes(earlier));
            self.reports.push((report, self.last_call));
            let is_a_count = |(intent, _): &(Intent, _)| matches!(intent, Intent::Counter(..) | Intent::List(..));
            if let Some(oldest) = self.reports.iter().position(is_a_count).filter(|_| self.reports.len() > MOST_REPORTS)
            {
                self.reports.remove(oldest);
            }
        }
        let mut unsent = self.pending.split_off(self.sending);
        unsent.retain(|entry| !intent.supersedes(&entry.intent));
        let (sender, receipt) = oneshot::channel();
        self.pending.extend(unsent.into_iter().chain([Entry { intent, at: self.last_call, receipt: Some(sender) }]));
        Ok(receipt)
    }

    /// Takes a copy from the watch or from a reply, in whichever order they come.
    pub fn observe(&mut self, latest: GameServer) {
        if latest.id() != self.stored.id() || latest.revision_in_store() <= self.stored.revision_in_store() {
            return;
        }
        let (before, now) = (self.stored.status().process.as_ref(), latest.status().process.as_ref());
        if now != before && now.is_some_and(|run| run.restarts > 0) {
            // Counts apply only in the order of their times, so these go before what is pending.
            let unsent = self.pending.split_off(self.sending);
            let again =
                self.reports.iter().map(|(intent, at)| Entry { intent: intent.clone(), at: *at, receipt: None });
            self.pending.extend(again.chain(unsent));
        }
        self.stored = Arc::new(latest);
        self.projected = self.fold(self.pending.iter()).0;
    }

    /// Starts a write of at most `limit` intents, and says whether there are any. It waits for the controller to
    /// record the running game: that write then supplies the last input of Ready, and never conflicts with ours.
    pub fn begin(&mut self, limit: usize) -> bool {
        if self.sending == 0 && self.stored.status().process.is_some() {
            let is_unwanted = |entry: &Entry| {
                matches!(entry.intent, Intent::Claim { .. })
                    && entry.receipt.as_ref().is_some_and(oneshot::Sender::is_closed)
            };
            self.pending.retain(|entry| !is_unwanted(entry));
            self.projected = self.fold(self.pending.iter()).0;
            self.sending = self.pending.len().min(limit);
        }
        self.sending > 0
    }

    /// The stored server with the write under way applied, and how each of its intents fares.
    pub fn wanted(&self) -> (GameServer, Vec<Result<(), Status>>) {
        self.fold(self.pending.iter().take(self.sending))
    }

    pub fn finish(&mut self, outcomes: Vec<Result<(), Status>>) {
        for (entry, outcome) in self.pending.drain(..std::mem::take(&mut self.sending)).zip(outcomes) {
            entry.receipt.map(|receipt| receipt.send(outcome));
        }
        self.projected = self.fold(self.pending.iter()).0;
    }

    /// The API server will never accept the write. Drops its intent if it had only one, and says whether it did.
    pub fn refuse(&mut self, refusal: Status) -> bool {
        let is_alone = self.sending == 1;
        if is_alone {
            self.finish(vec![Err(refusal)]);
        }
        self.sending = 0;
        is_alone
    }

    fn fold<'a>(&self, entries: impl Iterator<Item = &'a Entry>) -> (GameServer, Vec<Result<(), Status>>) {
        let mut server = GameServer::clone(&self.stored);
        let outcomes = entries.map(|entry| entry.intent.apply(&mut server, entry.at)).collect();
        (server, outcomes)
    }
}
