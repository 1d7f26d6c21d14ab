//! Judges manifests as the API server would, without one.
