//! A restart of the game container ends its session and clears what the old process reported.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::api::{
    GameServer, Object, Pod,
    names::{annotation, condition},
    tally::Current,
};

/// The run in a server's status has ended.
pub struct Restart {
    old_finished: Option<Timestamp>,
    new_started: Option<Timestamp>,
}

impl Restart {
    /// Needs evidence of an ending. A container that merely shows no state, as while a kubelet restarts, runs on.
    pub fn of(server: &GameServer, pod: &Pod) -> Option<Self> {
        let (recorded, game) = (server.status().process.as_ref()?, pod.container_status(server.game_container())?);
        let exit = game.state.terminated.as_ref().or(game.last_state.terminated.as_ref());
        let is_that_run = exit.is_some_and(|exit| exit.started_at.as_ref() == Some(&recorded.started_at));
        let has_ended = game.state.terminated.is_some()
            || game.restart_count > recorded.restarts
            || game.state.running.is_none() && is_that_run;
        let time = |time: &Option<Time>| time.as_ref().map(|time| time.0);
        has_ended.then(|| Self {
            old_finished: exit.and_then(|exit| time(&exit.finished_at)),
            new_started: game.state.running.as_ref().and_then(|running| time(&running.started_at)),
        })
    }

    /// The new process can report, and even be allocated, before the controller hears of the restart.
    fn came_after(&self, time: Option<Timestamp>) -> bool {
        time.is_some_and(|time| {
            self.old_finished.is_some_and(|finished| time.as_second() > finished.as_second())
                || self.new_started.is_some_and(|started| time >= started)
        })
    }

    pub fn clear_spec(&self, server: &mut GameServer) {
        // The new process may have joined the old one's session.
        let claimed = server.annotation(annotation::LAST_ALLOCATED).and_then(|time| time.parse().ok());
        let spec = &mut server.spec;
        spec.session.take_if(|session| !self.came_after(session.since.as_ref().map(|time| time.0).max(claimed)));
        // The sidecar says again what the new process has counted so far.
        if spec.session.is_none() {
            spec.current = Current::default();
        }
    }

    pub fn clear_status(&self, server: &mut GameServer) {
        let status = server.status_mut();
        status.process = None;
        status.conditions.0.retain(|reported| {
            let name = reported.r#type.as_str();
            condition::DERIVED.contains(&name)
                || [condition::LOAD_BALANCER_READY, condition::HEALTHY].contains(&name)
                || self.came_after(reported.last_probe_time.as_ref().map(|time| time.0))
        });
    }
}
