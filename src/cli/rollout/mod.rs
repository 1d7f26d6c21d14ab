//! `flattop rollout`. Each order is one write to the Squad, which the controller acts on.

mod history;
mod orders;
pub mod progress;
#[cfg(test)]
mod tests;
mod wait;

use std::time::Duration;

use anyhow::{Context, bail};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use self::{
    orders::Outcome,
    progress::{Progress, State},
};
use super::{
    Format, print,
    status::collect,
    target::{self, Target},
};
use crate::{
    api::{GameServerSet, Key, Object, Squad, names::label},
    cluster::{Cluster, Fault, backoff, watch::Scope},
};

/// Long enough to sit out a change of leader.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Wait for the rollout, and show its progress
    #[command(after_help = "Exit codes: 0 done, 1 error, 2 bad usage, 3 the rollout has failed, \
                            4 it is paused or at its threshold, 5 it has not finished in time")]
    Status {
        #[command(flatten)]
        squad: Named,
        #[command(flatten)]
        options: wait::Options,
    },
    /// List the revisions that are kept
    History {
        #[command(flatten)]
        squad: Named,
        /// Show this revision, with its template
        #[arg(long, value_name = "NUMBER")]
        revision: Option<u64>,
        /// Print the revisions as data
        #[arg(long, short, value_name = "FORMAT")]
        output: Option<Format>,
    },
    /// Hold rollouts. Scaling goes on
    Pause(Named),
    /// Let rollouts go on
    Resume(Named),
    /// Let the present revision pass its threshold. The next one is held to it again
    Promote(Named),
    /// Go back to an earlier revision
    Undo {
        #[command(flatten)]
        squad: Named,
        /// The revision [default: the one before]
        #[arg(long, value_name = "NUMBER")]
        to_revision: Option<u64>,
    },
    /// Replace every server, by the Squad's strategy. Live servers finish first
    Restart {
        #[command(flatten)]
        squad: Named,
        /// Go ahead though the Squad has no sessions and no deletable gates, so that servers with players go too
        #[arg(long)]
        end_matches: bool,
    },
}

#[derive(clap::Args)]
struct Named {
    /// NAME or squad/NAME
    #[arg(value_name = "SQUAD", value_parser = target::squad)]
    name: String,
}

pub async fn run(Options { command, target }: Options) -> anyhow::Result<()> {
    let (cluster, namespace) = &target.connect().await?;
    let key = |Named { name }| Key::new(namespace, &name);
    match command {
        Command::Status { squad, options } => wait::run(&options, cluster, &key(squad)).await,
        Command::History { squad, revision, output } => {
            let squad = target::find(cluster, &key(squad)).await?;
            history::show(&history::entries(&squad, &sets_of(cluster, &squad).await?), revision, output)
        }
        Command::Pause(squad) => {
            give(cluster, &target::find(cluster, &key(squad)).await?, "pause", async |it| Ok(orders::pause(it, true)))
                .await
        }
        Command::Resume(squad) => {
            give(cluster, &target::find(cluster, &key(squad)).await?, "resume", async |it| Ok(orders::pause(it, false)))
                .await
        }
        Command::Promote(squad) => {
            let promote = async |it: &Squad| orders::promote(it, &sets_of(cluster, it).await?);
            give(cluster, &once_seen(cluster, &key(squad)).await?, "promote", promote).await
        }
        Command::Undo { squad, to_revision } => {
            let undo = async |it: &Squad| orders::undo(it, &sets_of(cluster, it).await?, to_revision.unwrap_or(0));
            give(cluster, &once_seen(cluster, &key(squad)).await?, "roll back", undo).await
        }
        Command::Restart { squad, end_matches } => {
            let restart = async |it: &Squad| orders::restart(it, end_matches, Timestamp::now());
            give(cluster, &target::find(cluster, &key(squad)).await?, "restart", restart).await
        }
    }
}

async fn sets_of(cluster: &Cluster, squad: &Squad) -> anyhow::Result<Vec<GameServerSet>> {
    let scope = Scope::labelled(squad.ns(), format!("{}={}", label::SQUAD, squad.name()));
    let sets: Vec<GameServerSet> = collect(cluster, &scope).await?;
    Ok(sets.into_iter().filter(|set| set.is_controlled_by(squad)).collect())
}

/// The Squad once its revisions are numbered. Right after an edit, a number would name the wrong template.
async fn once_seen(cluster: &Cluster, key: &Key) -> anyhow::Result<Squad> {
    let began = Instant::now();
    loop {
        let squad = target::find(cluster, key).await?;
        match Progress::of(&squad) {
            Progress { state: State::Pending, message, .. } if began.elapsed() > PATIENCE => {
                bail!("squad/{}: {message}; is Flattop running?", key.name)
            }
            Progress { state: State::Pending, .. } => sleep(Duration::from_millis(200)).await,
            _ => return Ok(squad),
        }
    }
}

/// Writes an order against the version that it was decided on. A busy Squad's status changes all the time, so a conflict
/// is tried again, unless the template is no longer the one that the user meant.
async fn give(
    cluster: &Cluster,
    meant: &Squad,
    verb: &str,
    order: impl AsyncFn(&Squad) -> Outcome,
) -> anyhow::Result<()> {
    let (subject, mut squad) = (format!("squad/{}", meant.name()), meant.clone());
    let cannot = || format!("cannot {verb} {subject}");
    for failures in 0..20 {
        let (wanted, news) = order(&squad).await.with_context(cannot)?;
        let saved = if wanted == squad { Ok(()) } else { cluster.save(&squad, &wanted).await.map(drop) };
        if !matches!(saved, Err(Fault::Conflict)) {
            saved.with_context(cannot)?;
            return print(format!("{subject} {news}"));
        }
        sleep(backoff(failures, Duration::from_millis(300))).await;
        squad = target::find(cluster, &meant.key()).await?;
        if squad.id() != meant.id() || squad.spec.template != meant.spec.template {
            bail!("{}: its template has just been changed; look at it, and try again", cannot());
        }
    }
    bail!("{}: it keeps changing; try again", cannot())
}
