//! `recommend` and `plan`.
