//! The session on a server: the claim that makes it live.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{GameServer, Object, condition::stored_time, names::annotation};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Session {
    /// Reserved holds the server for a match that may come. Allocated means that it has one.
    pub state: SessionState,
    /// When the session entered this state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    /// At this time a Reserved server becomes idle again, and an Allocated one is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<Time>,
    /// The latest requests that were given this server, oldest first. A retry of one gets it again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = Session::REMEMBERED_REQUESTS), inner(length(max = Session::MAX_REQUEST_ID)))]
    pub request_ids: Vec<String>,
}

impl Session {
    pub const REMEMBERED_REQUESTS: usize = 64;
    pub const MAX_REQUEST_ID: usize = 128;

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires.as_ref().is_some_and(|expires| expires.0 <= now)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SessionState {
    Reserved,
    Allocated,
}

/// An id for a claim that came without one.
pub fn new_request_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}

impl GameServer {
    pub fn session_state(&self) -> Option<SessionState> {
        self.spec.session.as_ref().map(|session| session.state)
    }

    pub fn request_ids(&self) -> &[String] {
        self.spec.session.as_ref().map_or(&[], |session| &session.request_ids)
    }

    /// Starts a session or joins the one there is. Every claim changes `spec.session`, so whoever means to
    /// end the session that they saw can tell that it has been claimed again.
    pub fn claim(&mut self, state: SessionState, request_id: &str, expires: Option<Timestamp>, now: Timestamp) {
        // Rounded up to the stored second.
        let expires =
            expires.map(|time| stored_time(time.checked_add(jiff::SignedDuration::from_millis(999)).unwrap_or(time)));
        let fresh = Session { state, since: Some(stored_time(now)), expires: expires.clone(), request_ids: Vec::new() };
        let session = self.spec.session.get_or_insert_with(|| fresh.clone());
        if session.state != state || state == SessionState::Reserved {
            *session = Session { request_ids: std::mem::take(&mut session.request_ids), ..fresh };
        } else if session.expires.is_some() {
            // Who joins a match can put off its end, and can never bring it forward or give it one.
            session.expires = session.expires.take().max(expires);
        }
        session.request_ids.push(request_id.into());
        session.request_ids.drain(..session.request_ids.len().saturating_sub(Session::REMEMBERED_REQUESTS));
        if state == SessionState::Allocated {
            self.annotate(annotation::LAST_ALLOCATED, now);
        }
    }
}
