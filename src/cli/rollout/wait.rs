//! `flattop rollout status`: follows a rollout, and ends with a code that a pipeline can act on.

use std::time::Duration;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use jiff::SignedDuration;
use tokio::sync::watch;

use super::{
    progress::{Progress, State, is_promoted},
    sets_of,
};
use crate::{
    api::{Key, Object, Squad},
    cli::{
        Exit, Format, print,
        style::{self, Palette},
        table::one_line,
        target,
    },
    cluster::Cluster,
};

pub const FAILED: u8 = 3;
pub const HELD: u8 = 4;
pub const UNFINISHED: u8 = 5;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// What counts as success
    #[arg(long, value_name = "GOAL", default_value = "rolled-out")]
    until: Goal,
    /// Stop waiting after this long, such as 15m. The rollout goes on [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = limit)]
    timeout: Option<Duration>,
    /// With --watch=false, look once and do not wait
    #[arg(long, short, default_value = "true", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    watch: bool,
    /// Print the last state as data
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Goal {
    /// The canary is up, or more
    Threshold,
    /// The new template serves in full
    RolledOut,
    /// The matches on older templates have ended too
    Drained,
}

fn limit(text: &str) -> anyhow::Result<Duration> {
    Duration::try_from(text.parse::<SignedDuration>()?).context("it must not be negative")
}

/// The exit code, once waiting longer is of no use.
pub fn verdict(state: State, goal: Goal) -> Option<u8> {
    match (state, goal) {
        (State::Pending | State::RollingOut, _) | (State::RolledOut, Goal::Drained) => None,
        (State::Complete | State::RolledOut, _) | (State::AtThreshold, Goal::Threshold) => Some(0),
        (State::Paused | State::AtThreshold, _) => Some(HELD),
        (State::Failed | State::Deleting, _) => Some(FAILED),
    }
}

/// The template that is waited for: the first that is seen with no rollback pending.
#[derive(Default)]
pub struct Awaited(Option<String>);

impl Awaited {
    /// Another template's success is not this one's.
    pub fn progress(&mut self, squad: &Squad) -> Progress {
        let (progress, hash) = (Progress::of(squad), squad.spec.template.hash());
        if self.0.as_ref().is_some_and(|awaited| *awaited != hash) {
            let message = "its template has been rolled back or replaced".into();
            return Progress { state: State::Failed, message, failure: None, ..progress };
        }
        if squad.spec.rollback_to.is_none() {
            self.0 = Some(hash);
        }
        progress
    }
}

pub async fn run(options: &Options, cluster: &Cluster, key: &Key) -> anyhow::Result<()> {
    // A watch tries again for ever, so a wrong name or a missing right has to show first.
    let first: Squad = target::find(cluster, key).await?;
    let (mut progress, mut display) = (Progress::of(&first), Display::new(options.output.is_some()));
    let (latest, mut changes) = watch::channel(Some(first.clone()));
    let follow = async {
        let mut awaited = Awaited::default();
        loop {
            let squad = changes.borrow_and_update().clone().filter(|squad| squad.id() == first.id());
            let gone = || Exit { code: FAILED, message: format!("squad/{} has been deleted", key.name) };
            let squad = squad.ok_or_else(gone)?;
            let mut latest = awaited.progress(&squad);
            if latest.state == State::AtThreshold && is_promoted(&squad, &sets_of(cluster, &squad).await?) {
                latest.state = State::RollingOut;
            }
            progress = latest;
            if verdict(progress.state, options.until).is_some() || !options.watch {
                return anyhow::Ok(());
            }
            display.show(&progress)?;
            changes.changed().await?;
        }
    };
    // As for kubectl, a timeout of 0 is none.
    let patience = options.timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(Duration::MAX);
    let outcome = tokio::select! {
        biased;
        outcome = follow => outcome,
        never = cluster.follow_one(key.clone(), |squad| drop(latest.send_replace(squad))) => match never {},
        () = tokio::time::sleep(patience) => Ok(()),
    };
    display.bar.iter().for_each(ProgressBar::finish_and_clear);
    outcome?;
    options.output.map(|format| format.print(&progress)).transpose()?;
    let (subject, account) = (format!("squad/{}", key.name), account(&progress));
    let code = verdict(progress.state, options.until).unwrap_or(UNFINISHED);
    let message = match (code, progress.state) {
        (0, _) if options.output.is_some() => return Ok(()),
        (0, state) => return print(Palette::of_stdout().paint(state.tone(), &format!("{subject}: {account}"))),
        (HELD, State::Paused) => format!("{subject} is paused: {account}; 'flattop rollout resume' goes on"),
        (HELD, _) => format!("{subject} waits at its threshold: {account}; 'flattop rollout promote' goes on"),
        (FAILED, _) => format!("the rollout of {subject} has failed: {account}"),
        _ => format!("the rollout of {subject} has not finished: {account}"),
    };
    Err(Exit { code, message }.into())
}

fn account(Progress { message, failure, .. }: &Progress) -> String {
    one_line(&failure.as_ref().map_or(message.clone(), |failure| format!("{message}; {failure}")))
}

/// A bar on a terminal, and elsewhere a line for each change.
struct Display {
    bar: Option<ProgressBar>,
    /// Standard output is kept for data.
    is_beside_data: bool,
    shown: String,
}

impl Display {
    fn new(is_beside_data: bool) -> Self {
        let style = ProgressStyle::with_template("{bar:24} {elapsed:>4} {wide_msg}").ok();
        let bar = style.filter(|_| style::is_a_screen()).map(|style| {
            let bar = ProgressBar::with_draw_target(Some(1), ProgressDrawTarget::stdout()).with_style(style);
            bar.enable_steady_tick(Duration::from_millis(500));
            bar
        });
        Self { bar, is_beside_data, shown: String::new() }
    }

    fn show(&mut self, progress: &Progress) -> anyhow::Result<()> {
        let line = account(progress);
        if let Some(bar) = &self.bar {
            bar.set_length(progress.desired_replicas.max(1).into());
            bar.set_position(if progress.state == State::Pending { 0 } else { progress.updated_ready_replicas.into() });
            bar.set_message(line);
        } else if std::mem::replace(&mut self.shown, line.clone()) != line {
            if self.is_beside_data { eprintln!("{line}") } else { print(line)? }
        }
        Ok(())
    }
}
