//! The commands that read manifests and need no cluster.

#[derive(clap::Subcommand)]
pub enum Command {}

#[allow(clippy::unused_async)]
pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {}
}
