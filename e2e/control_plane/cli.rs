//! `status`, `rollout` and `top`.
