//! The ledger, shared between the protocols that fill it and the task that stores it.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, watch},
    time::timeout,
};
use tonic::Status;
use tracing::info;

use super::{
    intent::{Intent, UNPROTECTED},
    ledger::Ledger,
    local,
};
use crate::api::{
    GameServer,
    names::condition::PROTECTION_REQUESTED,
    session::{SessionState, new_request_id},
};

/// Clients give up after 30 s at start-up, and C# after 15 s in any call.
const PATIENCE: Duration = Duration::from_secs(10);
const WAIT_FOR_ADDRESS: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Sidecar {
    /// `None` until the server has been read.
    ledger: watch::Sender<Option<Ledger>>,
    last_ping: Mutex<Option<Timestamp>>,
    has_waited_for_address: OnceCell<()>,
    is_local: bool,
}

impl Sidecar {
    /// Prints each call, and answers it only once it has been applied.
    pub fn local() -> Self {
        Self { is_local: true, ..Self::default() }
    }

    pub fn called(&self, call: std::fmt::Arguments) {
        if self.is_local {
            info!("{call}");
        }
    }

    /// Starts afresh from this server.
    pub fn load(&self, server: GameServer) {
        self.ledger.send_replace(Some(Ledger::new(server)));
    }

    pub fn observe(&self, latest: GameServer) {
        self.ledger.send_modify(|ledger| match ledger {
            Some(ledger) => ledger.observe(latest),
            None => *ledger = Some(Ledger::new(latest)),
        });
    }

    /// Changes the ledger, if there is one yet, and wakes those who wait on it.
    pub fn edit<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> Option<T> {
        let mut outcome = None;
        self.ledger.send_modify(|ledger| outcome = ledger.as_mut().map(change));
        outcome
    }

    /// Waits until the ledger has an answer to `ask`.
    pub async fn until<T>(&self, mut ask: impl FnMut(&Ledger) -> Option<T>) -> T {
        let mut changes = self.ledger.subscribe();
        loop {
            if let Some(answer) = changes.borrow_and_update().as_ref().and_then(&mut ask) {
                return answer;
            }
            // It fails only without a sender, which `self` holds.
            changes.changed().await.ok();
        }
    }

    /// Answers from the server with every change that the game has asked for.
    pub async fn read<T>(&self, ask: impl Fn(&GameServer) -> Result<T, Status>) -> Result<T, Status> {
        timeout(PATIENCE, self.until(|ledger| Some(ask(ledger.projected())))).await.map_err(|_| not_read_yet())?
    }

    /// A game often asks for its address a moment before the controller has seen its pod run.
    pub async fn view(&self) -> Result<GameServer, Status> {
        self.read(|_| Ok(())).await?;
        let placed = self.until(|ledger| ledger.stored().status().process.as_ref().map(drop));
        self.has_waited_for_address
            .get_or_init(async || timeout(WAIT_FOR_ADDRESS, placed).await.unwrap_or_default())
            .await;
        Ok(self.until(|ledger| Some(ledger.view())).await)
    }

    /// The server now, and after each change that shows in `M`.
    pub async fn watch<M>(
        self: &Arc<Self>,
        show: fn(&GameServer) -> M,
    ) -> Result<impl Stream<Item = M> + use<M>, Status>
    where
        M: Clone + PartialEq + Send + 'static,
    {
        let first = show(&self.view().await?);
        let later = stream::unfold((self.clone(), first.clone()), move |(sidecar, last)| async move {
            let next = sidecar.until(|ledger| Some(show(&ledger.view())).filter(|next| *next != last)).await;
            Some((next.clone(), (sidecar, next)))
        });
        Ok(stream::iter([first]).chain(later))
    }

    /// Queues what `decide` makes of a call. It is then retried until it is stored, and only a claim waits for that.
    pub async fn ask(&self, decide: impl FnOnce(&GameServer) -> Result<Intent, Status>) -> Result<(), Status> {
        self.read(|_| Ok(())).await?;
        let submit = |ledger: &mut Ledger| {
            let intent = decide(ledger.projected())?;
            if self.is_local && intent.changes_state() {
                local::revive(ledger);
            }
            Ok::<_, Status>((matches!(intent, Intent::Claim { .. }), ledger.submit(intent, Timestamp::now())?))
        };
        let (is_claim, receipt) = self.edit(submit).ok_or_else(not_read_yet)??;
        if !is_claim && !self.is_local {
            return Ok(());
        }
        match timeout(PATIENCE, receipt).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) if !is_claim => Ok(()),
            _ => Err(Status::unavailable("the session has not been stored yet; try again")),
        }
    }

    pub async fn ready(&self) -> Result<(), Status> {
        self.read(|_| Ok(())).await?;
        let sessions =
            |ledger: &Ledger| Some([ledger.stored(), ledger.projected()].map(|server| server.spec.session.clone()));
        let ends = self.until(sessions).await.into_iter().flatten().collect();
        self.ask(|_| Ok(Intent::Ready { ends })).await
    }

    /// Gets the server a session. If its protection has been lifted, the controller must restore that first.
    pub async fn claim(&self, state: SessionState, expires: Option<Timestamp>) -> Result<(), Status> {
        let (id, replaces) = (new_request_id(), self.read(|server| Ok(server.spec.session.clone())).await?);
        loop {
            match self.ask(|_| Ok(Intent::Claim { state, id: id.clone(), expires, replaces: replaces.clone() })).await {
                Err(refusal) if refusal.message() == UNPROTECTED => {
                    self.ask(|_| Ok(Intent::Condition(PROTECTION_REQUESTED.into(), true))).await?;
                    let is_decided = |ledger: &Ledger| {
                        (ledger.stored().unprotected_mark().is_none() || ledger.stored().is_finished()).then_some(())
                    };
                    timeout(PATIENCE, self.until(is_decided)).await.map_err(|_| refusal)?;
                }
                outcome => return outcome,
            }
        }
    }

    pub fn ping(&self) {
        self.called(format_args!("Health"));
        *self.last_ping.lock() = Some(Timestamp::now());
    }

    pub fn last_ping(&self) -> Option<Timestamp> {
        *self.last_ping.lock()
    }
}

fn not_read_yet() -> Status {
    Status::unavailable("the sidecar has not read its GameServer yet: it does not exist, or the log says why")
}
