//! The commands that size servers and choose machines.

#[derive(clap::Subcommand)]
pub enum Command {}

#[allow(clippy::unused_async)]
pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {}
}
