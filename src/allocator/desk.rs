//! Where requests meet servers. It lives inside the cache, under its lock, and does no I/O.
//!
//! A claim is put on its server's *lane*, and the pool shows that server as it will be once its lane is stored.
//! So two requests never race for one server, and those that can share one share a write. Nobody is answered
//! until the API server has accepted the write against the version that the claim was checked on.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use jiff::Timestamp;
use tokio::sync::{mpsc::UnboundedSender, oneshot};

use super::{
    pool::Pool,
    request::{Request, offered_as},
};
use crate::{
    api::{GameServer, Key, Object, Squad, names::label, session::Session, verdict::Verdict},
    wire::allocation::GameServerSelector,
};

/// Past these, a quick refusal serves a caller better than a long queue.
pub const MOST_PENDING: usize = 2048;
pub const MOST_WAITING: usize = 10_000;
/// Fewer than a session remembers, so that a write whose reply was lost still shows every claim that it held.
const BATCH: usize = Session::REMEMBERED_REQUESTS / 2;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("no game server matches the request")]
    NoMatch,
    #[error("the allocator has too many requests under way; try again")]
    Overloaded,
    #[error("the API server refused the allocation: {0}")]
    Refused(String),
}

pub type Outcome = Result<Arc<GameServer>, Denial>;

/// A namespace, and a request id in it.
pub type Ticket = Key;

/// A request that may wait for capacity, and the Squad that should grow for it.
#[derive(Clone, Debug)]
pub struct Patience {
    pub squad: Option<Key>,
}

struct Claim {
    request: Request,
    /// More than one when a retry overtakes the first try.
    callers: Vec<oneshot::Sender<Outcome>>,
    patience: Option<Patience>,
    /// It has had to wait, and is counted in its Squad's demand.
    is_demand: bool,
    was_refused: bool,
    /// Its place in the order of arrival.
    turn: u64,
    place: Place,
}

#[derive(PartialEq)]
enum Place {
    Waiting,
    Queued(Key),
    /// In a write, which must be seen through even if every caller leaves.
    Sent,
}

impl Claim {
    fn is_abandoned(&self) -> bool {
        self.callers.iter().all(oneshot::Sender::is_closed)
    }
}

struct Known {
    stored: Arc<GameServer>,
    /// With its lane applied. This is the one in the pool.
    shown: Arc<GameServer>,
}

/// One write.
pub struct Batch {
    pub stored: Arc<GameServer>,
    pub wanted: GameServer,
    pub skipped: Vec<String>,
}

pub struct Desk {
    pool: Pool,
    servers: HashMap<Key, Known>,
    claims: HashMap<Ticket, Claim>,
    /// A lane lasts from its first claim until [`Desk::begin`] finds it empty, and has one committer all that time.
    lanes: HashMap<Key, Vec<Ticket>>,
    /// By namespace and turn.
    waiting: HashMap<String, BTreeMap<u64, Ticket>>,
    demand: HashMap<Key, u32>,
    /// The name of the server that each remembered request was given.
    served: HashMap<Ticket, String>,
    turns: u64,
    new_lanes: UnboundedSender<Key>,
    demand_changed: Box<dyn Fn(Key) + Send>,
}

impl Desk {
    pub fn new(new_lanes: UnboundedSender<Key>, demand_changed: impl Fn(Key) + Send + 'static) -> Self {
        Self {
            pool: Pool::default(),
            servers: HashMap::new(),
            claims: HashMap::new(),
            lanes: HashMap::new(),
            waiting: HashMap::new(),
            demand: HashMap::new(),
            served: HashMap::new(),
            turns: 0,
            new_lanes,
            demand_changed: Box::new(demand_changed),
        }
    }

    pub fn submit(
        &mut self,
        request: Request,
        patience: Option<Patience>,
        now: Timestamp,
    ) -> oneshot::Receiver<Outcome> {
        let (caller, outcome) = oneshot::channel();
        let ticket = Ticket::new(&request.namespace, &request.id);
        let served = self.served.get(&ticket).and_then(|name| self.servers.get(&Key::new(&request.namespace, name)));
        let pending = self.claims.len() - self.waiting.values().map(BTreeMap::len).sum::<usize>();
        if let Some(claim) = self.claims.get_mut(&ticket) {
            claim.callers.retain(|caller| !caller.is_closed());
            claim.callers.push(caller);
        } else if let Some(known) = served {
            caller.send(Ok(known.stored.clone())).ok();
        } else if pending >= MOST_PENDING || patience.is_some() && self.claims.len() - pending >= MOST_WAITING {
            caller.send(Err(Denial::Overloaded)).ok();
        } else {
            self.turns += 1;
            let claim = Claim {
                request,
                callers: vec![caller],
                patience,
                is_demand: false,
                was_refused: false,
                turn: self.turns,
                place: Place::Waiting,
            };
            self.claims.insert(ticket.clone(), claim);
            self.place(&ticket, now);
        }
        outcome
    }

    /// A caller has gone. Its claim goes too, unless another caller or a write still needs it.
    pub fn abandon(&mut self, ticket: &Ticket, now: Timestamp) {
        if self.claims.get(ticket).is_some_and(|claim| claim.is_abandoned() && claim.place != Place::Sent) {
            self.stop_waiting(ticket);
            if let Some(Claim { place: Place::Queued(server), .. }) = self.claims.remove(ticket) {
                self.lanes.entry(server.clone()).and_modify(|lane| lane.retain(|queued| queued != ticket));
                self.show(&server, now);
            }
        }
    }

    pub fn has_claims_on(&self, server: &Key) -> bool {
        self.lanes.contains_key(server)
    }

    /// Whether the request has found no server yet.
    pub fn is_waiting(&self, ticket: &Ticket) -> bool {
        self.claims.get(ticket).is_some_and(|claim| claim.place == Place::Waiting)
    }

    /// The requests for which this Squad should grow, until their servers are stored as Allocated.
    pub fn waiting_for(&self, squad: &Key) -> u32 {
        self.demand.get(squad).copied().unwrap_or_default()
    }

    /// Gives the Squad's present template this share of its fresh allocations.
    pub fn prefer(&mut self, squad: &Squad, share: Option<f32>) {
        self.pool.prefer(&squad.key(), share.map(|share| (squad.spec.template.hash(), share)));
    }

    pub fn judge_node(&mut self, name: &str, verdict: Option<Verdict>, now: Timestamp) {
        if self.pool.judge_node(name, verdict) {
            self.retry_waiters(now);
        }
    }

    pub fn close_squad(&mut self, squad: &Key, is_closed: bool, now: Timestamp) {
        if self.pool.close_squad(squad, is_closed) {
            self.retry_waiters(now);
        }
    }

    /// The node of the server that a plain request for this Squad would get.
    pub fn next_node(&self, squad: &Squad) -> Option<String> {
        let selector = GameServerSelector {
            match_labels: [(label::SQUAD.into(), squad.name().into())].into(),
            ..GameServerSelector::default()
        };
        let request =
            Request { namespace: squad.ns().into(), selectors: vec![selector], is_packed: true, ..Request::default() };
        self.pool.best(&request).map(|server| server.status().node_name.clone())
    }

    fn retry_waiters(&mut self, now: Timestamp) {
        let in_order: BTreeMap<_, _> =
            self.waiting.values().flatten().map(|(turn, ticket)| (*turn, ticket.clone())).collect();
        for ticket in in_order.values() {
            self.place(ticket, now);
        }
    }

    pub fn observe(&mut self, key: &Key, server: Option<&Arc<GameServer>>, now: Timestamp) {
        if let Some(Known { stored, shown }) = self.servers.remove(key) {
            self.pool.remove(&shown);
            for id in stored.request_ids() {
                let ticket = Ticket::new(&key.namespace, id);
                if self.served.get(&ticket) == Some(&key.name) {
                    self.served.remove(&ticket);
                }
            }
        }
        let Some(server) = server else { return };
        if !server.is_leaving() {
            self.served
                .extend(server.request_ids().iter().map(|id| (Ticket::new(&key.namespace, id), key.name.clone())));
        }
        if self.has_claims_on(key) {
            // The watch can show a claim's session before its reply does, and the autoscaler would count both.
            for id in server.request_ids() {
                self.end_demand(&Ticket::new(&key.namespace, id));
            }
        }
        self.pool.insert(server);
        self.servers.insert(key.clone(), Known { stored: server.clone(), shown: server.clone() });
        self.show(key, now);
    }

    /// The next write for a lane. `None` closes the lane.
    pub fn begin(&mut self, key: &Key, now: Timestamp) -> Option<Batch> {
        let stored = self.servers.get(key).map(|known| known.stored.clone());
        let mut batch = stored.map(|stored| Batch { wanted: GameServer::clone(&stored), stored, skipped: Vec::new() });
        let (mut staying, mut displaced) = (Vec::new(), Vec::new());
        for ticket in self.lanes.remove(key).unwrap_or_default() {
            let Some(claim) = self.claims.get_mut(&ticket) else { continue };
            match &mut batch {
                Some(batch) if claim.request.is_stored_in(&batch.stored) => {
                    self.answer(&ticket, &Ok(batch.stored.clone()));
                }
                _ if claim.is_abandoned() => self.answer(&ticket, &Err(Denial::NoMatch)),
                Some(_) if staying.len() >= BATCH => {
                    claim.place = Place::Queued(key.clone());
                    staying.push(ticket);
                }
                Some(batch) if self.pool.is_open(&batch.wanted) && claim.request.accepts(&batch.wanted) => {
                    batch.skipped.extend(claim.request.apply(&mut batch.wanted, now));
                    claim.place = Place::Sent;
                    staying.push(ticket);
                }
                _ => displaced.push(ticket),
            }
        }
        let batch = batch.filter(|_| !staying.is_empty());
        if batch.is_some() {
            self.lanes.insert(key.clone(), staying);
        }
        self.show(key, now);
        for ticket in &displaced {
            self.place(ticket, now);
        }
        batch
    }

    /// Answers the claims that `latest` holds. If all their callers have gone it answers none and returns false:
    /// the write is then to be undone, and until it is, a retry waits on its claim and is not told of this server.
    pub fn settle(&mut self, latest: &Arc<GameServer>) -> bool {
        let lane = self.lanes.get(&latest.key()).into_iter().flatten();
        let claims = lane.filter_map(|ticket| Some((ticket.clone(), self.claims.get(ticket)?)));
        let stored: Vec<_> = claims.filter(|(_, claim)| claim.request.is_stored_in(latest)).collect();
        if !stored.is_empty() && stored.iter().all(|(_, claim)| claim.is_abandoned()) {
            return false;
        }
        let tickets: Vec<_> = stored.into_iter().map(|(ticket, _)| ticket).collect();
        self.lanes.entry(latest.key()).and_modify(|lane| lane.retain(|ticket| !tickets.contains(ticket)));
        for ticket in &tickets {
            self.answer(ticket, &Ok(latest.clone()));
        }
        true
    }

    /// The API server will never accept the write under way. The fault may lie with the server, so each claim gets
    /// one more try.
    pub fn refuse(&mut self, key: &Key, cause: &str) {
        let Some(lane) = self.lanes.get_mut(key) else { return };
        let is_second_refusal =
            |claim: &mut Claim| claim.place == Place::Sent && std::mem::replace(&mut claim.was_refused, true);
        let refused: Vec<_> =
            lane.extract_if(.., |ticket| self.claims.get_mut(ticket).is_some_and(is_second_refusal)).collect();
        for ticket in &refused {
            self.answer(ticket, &Err(Denial::Refused(cause.into())));
        }
    }

    fn answer(&mut self, ticket: &Ticket, outcome: &Outcome) {
        self.stop_waiting(ticket);
        for caller in self.claims.remove(ticket).into_iter().flat_map(|claim| claim.callers) {
            caller.send(outcome.clone()).ok();
        }
    }

    fn place(&mut self, ticket: &Ticket, now: Timestamp) {
        let Some(claim) = self.claims.get_mut(ticket) else { return };
        match (self.pool.best(&claim.request), &claim.patience) {
            (Some(server), _) => self.enqueue(ticket, &server.key(), now),
            (None, None) => self.answer(ticket, &Err(Denial::NoMatch)),
            (None, Some(Patience { squad })) => {
                if let Some(squad) = squad.as_ref().filter(|_| !std::mem::replace(&mut claim.is_demand, true)) {
                    *self.demand.entry(squad.clone()).or_default() += 1;
                    (self.demand_changed)(squad.clone());
                }
                claim.place = Place::Waiting;
                self.waiting.entry(ticket.namespace.clone()).or_default().insert(claim.turn, ticket.clone());
            }
        }
    }

    fn enqueue(&mut self, ticket: &Ticket, key: &Key, now: Timestamp) {
        self.leave_the_line(ticket);
        let (Some(claim), Some(known)) = (self.claims.get_mut(ticket), self.servers.get_mut(key)) else { return };
        claim.place = Place::Queued(key.clone());
        self.pool.remove(&known.shown);
        claim.request.apply(Arc::make_mut(&mut known.shown), now);
        self.pool.insert(&known.shown);
        let lane = self.lanes.entry(key.clone()).or_insert_with(|| {
            self.new_lanes.send(key.clone()).ok();
            Vec::new()
        });
        lane.push(ticket.clone());
    }

    /// Puts the server in the pool as its lane will leave it, and offers what is left to those who wait.
    fn show(&mut self, key: &Key, now: Timestamp) {
        let Some(known) = self.servers.get_mut(key) else { return };
        let mut shown = known.stored.clone();
        for claim in self.lanes.get(key).into_iter().flatten().filter_map(|ticket| self.claims.get(ticket)) {
            if !claim.request.is_stored_in(&shown) && claim.request.accepts(&shown) {
                claim.request.apply(Arc::make_mut(&mut shown), now);
            }
        }
        if !Arc::ptr_eq(&shown, &known.shown) {
            self.pool.remove(&known.shown);
            self.pool.insert(&shown);
            known.shown = shown;
        }
        let mut from_turn = 0;
        while let Some((turn, ticket)) = self.first_to_accept(key, from_turn) {
            self.enqueue(&ticket, key, now);
            from_turn = turn;
        }
    }

    fn first_to_accept(&self, key: &Key, from_turn: u64) -> Option<(u64, Ticket)> {
        let (line, server) = (self.waiting.get(&key.namespace)?, &self.servers.get(key)?.shown);
        offered_as(server).filter(|_| self.pool.is_open(server))?;
        let accepts = |ticket: &Ticket| self.claims.get(ticket).is_some_and(|claim| claim.request.accepts(server));
        line.range(from_turn..).find(|(_, ticket)| accepts(ticket)).map(|(turn, ticket)| (*turn, ticket.clone()))
    }

    fn leave_the_line(&mut self, ticket: &Ticket) {
        if let (Some(claim), Some(line)) = (self.claims.get(ticket), self.waiting.get_mut(&ticket.namespace)) {
            line.remove(&claim.turn);
            if line.is_empty() {
                self.waiting.remove(&ticket.namespace);
            }
        }
    }

    /// For a claim that is about to be removed.
    fn stop_waiting(&mut self, ticket: &Ticket) {
        self.leave_the_line(ticket);
        self.end_demand(ticket);
    }

    fn end_demand(&mut self, ticket: &Ticket) {
        let Some(claim) = self.claims.get_mut(ticket) else { return };
        let was_demand = std::mem::take(&mut claim.is_demand);
        if let Some(squad) = claim.patience.as_ref().filter(|_| was_demand).and_then(|it| it.squad.clone()) {
            self.demand.entry(squad.clone()).and_modify(|count| *count -= 1);
            self.demand.retain(|_, count| *count > 0);
            (self.demand_changed)(squad);
        }
    }
}
