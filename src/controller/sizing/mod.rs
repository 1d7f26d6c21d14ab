//! Samples what servers use, and keeps each Squad's recommendation.

use std::sync::Arc;

use super::writer::Writer;

#[derive(Clone, clap::Args)]
#[group(id = "sizing")]
pub struct Settings {}

pub async fn run(_writer: Arc<Writer>, _settings: Settings) {
    std::future::pending().await
}
