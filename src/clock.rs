//! The controller's wall clock.

use jiff::Timestamp;

#[cfg(not(test))]
pub fn now() -> Timestamp {
    Timestamp::now()
}

/// Follows tokio's clock, which the simulation pauses and skips forward.
#[cfg(test)]
pub fn now() -> Timestamp {
    crate::fixtures::at(0) + START.get().elapsed()
}

#[cfg(test)]
thread_local! {
    pub static START: std::cell::Cell<tokio::time::Instant> = tokio::time::Instant::now().into();
}
