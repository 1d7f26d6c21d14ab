//! Contains a broken build: each generation of servers that dies unused slows down the next.

use jiff::{SignedDuration, Timestamp};

use super::census::{Census, Member};
use crate::{
    api::{
        Condition, GameServer, Object,
        names::{
            condition::{HEALTHY, POD_READY, READY, SHUTDOWN},
            reason,
        },
        server::State,
    },
    controller::setback::delay,
};

/// A build that crashes at start-up can be Ready for a moment, so being Ready proves nothing for this long.
const SETTLING: SignedDuration = SignedDuration::from_secs(5);

#[derive(Debug, Default)]
pub struct Strikes {
    count: u32,
    /// The newest member at the last strike. Only younger ones can add a strike, or clear them.
    judged_up_to: Option<Timestamp>,
    next_batch: Timestamp,
    cause: Option<Condition>,
}

impl Strikes {
    pub fn review(&mut self, census: &Census, replicas: u32, now: Timestamp) {
        let judged_up_to = self.judged_up_to;
        let is_young = |member: &&Member| member.is_current && Some(member.server.created()) > judged_up_to;
        let has_settled = |member: &Member| member.settles_at.is_some_and(|time| time <= now);
        if census.counted.iter().filter(is_young).any(has_settled) {
            (self.count, self.cause) = (0, None);
        }
        if let Some(Member { server, .. }) = census.uncounted.iter().filter(is_young).find(|m| died_unused(&m.server)) {
            self.count += 1;
            self.judged_up_to = census.all().map(|member| member.server.created()).max();
            self.next_batch = now + delay(self.count);
            let quit = Condition::new(POD_READY, false)
                .because("GameQuit", "the game gave up its server as soon as it had started");
            self.cause = Some(blame(
                server,
                server.conditions().denied(POD_READY).filter(|_| server.is_stopped()).unwrap_or(&quit),
            ));
        }
        if census.count(has_settled) >= replicas {
            (self.count, self.cause) = (0, None);
        }
    }

    pub fn cause(&self) -> Option<&Condition> {
        self.cause.as_ref()
    }

    /// How many of the missing servers to make now, or else when to ask again.
    pub fn ration(&mut self, missing: u32, now: Timestamp) -> Result<u32, Timestamp> {
        if self.count == 0 || missing == 0 {
            return Ok(missing);
        }
        if now < self.next_batch {
            return Err(self.next_batch);
        }
        self.next_batch = now + delay(self.count);
        Ok((missing >> self.count.min(31)).max(1))
    }
}

/// A server's condition, with the server named in its message.
pub fn blame(server: &GameServer, cause: &Condition) -> Condition {
    cause.clone().because(&cause.reason, format!("{}: {}", server.name(), cause.message))
}

/// When a server that is up has shown that its build works.
pub fn settles_at(server: &GameServer) -> Option<Timestamp> {
    if server.spec.session.is_some() {
        return Some(Timestamp::UNIX_EPOCH);
    }
    let ready = server.conditions().get(READY).filter(|_| server.is_ready())?;
    ready.last_transition_time.as_ref()?.0.checked_add(SETTLING).ok()
}

/// It stopped through a fault of its own, so its logs are worth reading.
pub fn has_crashed(server: &GameServer) -> bool {
    let status = server.status();
    let cause = server.conditions().denied(POD_READY).map_or("", |cause| &cause.reason);
    match status.state {
        State::Failed => ![reason::POD_LOST, reason::NODE_LOST, reason::NODE_DEAD].contains(&cause),
        State::Exited => {
            !server.is_out_of_service() && status.last_exit.as_ref().is_some_and(|exit| exit.exit_code != 0)
        }
        _ => false,
    }
}

fn died_unused(server: &GameServer) -> bool {
    let exited = || {
        let exit = server.status().last_exit.as_ref().filter(|_| server.is_stopped())?;
        Some(exit.finished_at.as_ref()?.0.duration_since(exit.started_at.as_ref()?.0))
    };
    let said_so = || {
        let gates = server.spec.deletable_gates.iter().map(String::as_str).filter(|_| server.is_retired());
        let said = gates
            .chain([SHUTDOWN])
            .filter_map(|name| server.conditions().get(name)?.last_transition_time.as_ref())
            .max()?;
        Some(said.0.duration_since(server.status().process.as_ref()?.started_at.0))
    };
    let gave_up_at_once = !server.is_out_of_service() && exited().or_else(said_so).is_some_and(|ran| ran < SETTLING);
    server.spec.session.is_none() && (has_crashed(server) || gave_up_at_once)
}

/// Its game has fallen silent, and the server controller is about to mark it Failed.
pub fn is_failing(server: &GameServer) -> bool {
    !server.is_stopped() && server.conditions().denied(HEALTHY).is_some()
}
