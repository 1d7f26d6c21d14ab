//! A write that failed, remembered so that a planner can show its cause and space out the retries.

use jiff::{SignedDuration, Timestamp};

#[derive(Clone, Debug, PartialEq)]
pub struct Setback {
    pub reason: &'static str,
    pub message: String,
    pub retry_at: Timestamp,
    failures: u32,
}

impl Setback {
    pub fn after(
        earlier: Option<&Self>,
        reason: &'static str,
        message: impl std::fmt::Display,
        now: Timestamp,
    ) -> Self {
        let failures = earlier.map_or(0, |earlier| earlier.failures) + 1;
        Self { reason, message: message.to_string(), retry_at: now + delay(failures), failures }
    }

    pub fn holds(&self, now: Timestamp) -> bool {
        now < self.retry_at
    }
}

/// One second, doubling to half a minute.
pub fn delay(failures: u32) -> SignedDuration {
    SignedDuration::from_secs((1 << failures.clamp(1, 6).saturating_sub(1)).min(30))
}
