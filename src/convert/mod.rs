//! Turns Agones' manifests into ours.
