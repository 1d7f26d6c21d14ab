//! `convert`, `validate` and `render`, against the API server that they speak for.
