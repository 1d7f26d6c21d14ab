//! Fails a server whose game has stopped pinging.

use std::{convert::Infallible, time::Duration};

use jiff::{SignedDuration, Timestamp};
use tracing::warn;

use super::{intent::Intent, state::Sidecar};
use crate::api::GameServer;

const TICK: Duration = Duration::from_millis(500);

/// What the sidecar itself has been through.
#[derive(Clone, Copy)]
pub struct Listening {
    pub started: Timestamp,
    /// Since when it has been able to hear a ping, with no pause of its own.
    pub since: Timestamp,
    pub last_ping: Option<Timestamp>,
}

/// When silence fails the server. The clock starts with the game container, however long its image took.
pub fn deadline(server: &GameServer, listening: Listening) -> Option<Timestamp> {
    let health = server.spec.health.with_defaults();
    let game_started = server.status().process.as_ref()?.started_at.0;
    // Most clients open their health stream once, so a sidecar that has restarted may never hear from a good game.
    let may_be_cut_off = listening.last_ping.is_none() && listening.started.duration_since(game_started).as_secs() >= 2;
    if health.disabled || server.is_finished() || server.is_restarting_for_update() || may_be_cut_off {
        return None;
    }
    let seconds = |seconds: u16| SignedDuration::from_secs(seconds.into());
    let from = (game_started + seconds(health.initial_delay_seconds))
        .max(listening.last_ping.unwrap_or_default())
        .max(listening.since);
    // The half period spares a game that pings exactly once a period.
    from.checked_add(
        seconds(health.period_seconds) * i32::from(health.failure_threshold) + seconds(health.period_seconds) / 2,
    )
    .ok()
}

pub async fn enforce(sidecar: &Sidecar) -> Infallible {
    let started = Timestamp::now();
    let (mut since, mut last_tick) = (started, started);
    loop {
        tokio::time::sleep(TICK).await;
        let now = Timestamp::now();
        // After a freeze, or a step of the clock, the silence is ours and not the game's.
        if now.duration_since(std::mem::replace(&mut last_tick, now)).as_secs() >= 2 {
            since = now;
        }
        let listening = Listening { started, since, last_ping: sidecar.last_ping() };
        let overdue = |server: &GameServer| {
            Ok(deadline(server, listening).filter(|deadline| *deadline <= now).map(|_| server.spec.health))
        };
        if let Ok(Some(health)) = sidecar.read(overdue).await {
            let health = health.with_defaults();
            let message = format!(
                "the game missed {} health pings, due every {} s",
                health.failure_threshold, health.period_seconds
            );
            warn!("{message}");
            sidecar.ask(|_| Ok(Intent::Silence(message))).await.ok();
        }
    }
}
