//! Recommendations from what real containers use.
