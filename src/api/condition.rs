//! Conditions, in the one shape that servers, sets and Squads share.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The API server stores whole seconds, so a finer time would always look changed.
pub fn stored_time(now: Timestamp) -> Time {
    Time(Timestamp::from_second(now.as_second()).unwrap_or(now))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Truth {
    True,
    False,
    Unknown,
}

impl From<bool> for Truth {
    fn from(value: bool) -> Self {
        if value { Self::True } else { Self::False }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// What the condition is about.
    pub r#type: String,
    /// Whether it holds.
    pub status: Truth,
    /// Why, in one word.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// Why, in a sentence.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When the game or a webhook last reported it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_probe_time: Option<Time>,
    /// When a rollout last made progress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_update_time: Option<Time>,
    /// When the status last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Time>,
}

impl Condition {
    const MAX_MESSAGE: usize = 1024;

    pub fn new(r#type: &str, status: impl Into<Truth>) -> Self {
        Self {
            r#type: r#type.into(),
            status: status.into(),
            reason: String::new(),
            message: String::new(),
            last_probe_time: None,
            last_update_time: None,
            last_transition_time: None,
        }
    }

    #[must_use]
    pub fn because(self, reason: &str, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(Self::MAX_MESSAGE));
        Self { reason: reason.into(), message, ..self }
    }

    pub fn is_true(&self) -> bool {
        self.status == Truth::True
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Of duplicates, the last counts.
    pub fn get(&self, r#type: &str) -> Option<&Condition> {
        self.0.iter().rfind(|condition| condition.r#type == r#type)
    }

    pub fn is_true(&self, r#type: &str) -> bool {
        self.get(r#type).is_some_and(Condition::is_true)
    }

    /// The condition, if it is there and does not hold.
    pub fn denied(&self, r#type: &str) -> Option<&Condition> {
        self.get(r#type).filter(|condition| !condition.is_true())
    }

    /// Adds or replaces a condition. Its transition time moves only when its status does.
    pub fn set(&mut self, mut new: Condition, now: Timestamp) {
        new.last_transition_time = Some(stored_time(now));
        match self.0.iter_mut().rfind(|old| old.r#type == new.r#type) {
            Some(old) if old.status == new.status => {
                *old = Condition { last_transition_time: old.last_transition_time.take(), ..new };
            }
            Some(old) => *old = new,
            None => self.0.push(new),
        }
    }

    /// For conditions that are present only while there is something to say.
    pub fn set_or_remove(&mut self, r#type: &str, new: Option<Condition>, now: Timestamp) {
        match new {
            Some(new) => self.set(new, now),
            None => self.0.retain(|condition| condition.r#type != r#type),
        }
    }
}
