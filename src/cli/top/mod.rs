//! `flattop top`. Three watches feed the [`board`], and the [`view`] draws it twice a second.

mod board;
#[cfg(test)]
mod tests;
mod view;

use std::{
    cell::RefCell,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use jiff::Timestamp;
use parking_lot::Mutex;
use ratatui::{DefaultTerminal, crossterm::event};
use tokio::{sync::mpsc, time::MissedTickBehavior};
use tracing::Level;

use self::{board::Board, view::View};
use super::{
    Format, print,
    status::{cannot_list, collect},
    stop_signal,
    style::{self, Palette},
    target::Reach,
};
use crate::{
    api::{GameServer, Node, Object, Squad},
    cluster::{
        Cluster, Fault,
        watch::{Event, Scope},
    },
};

const WITHOUT_NODES: &str = "you may not list them";

#[derive(clap::Args)]
pub struct Options {
    /// Print the tables once, as happens off a terminal
    #[arg(long)]
    once: bool,
    /// Print them once, as data
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    reach: Reach,
}

pub async fn run(Options { once, output, reach }: Options) -> anyhow::Result<()> {
    let (cluster, namespace) = reach.connect().await?;
    let scope = Scope { namespace, ..Scope::default() };
    // A watch tries again for ever, so a missing right has to show first.
    let (squads, servers, nodes) = tokio::join!(
        probe::<Squad>(&cluster, &scope.namespace),
        probe::<GameServer>(&cluster, &scope.namespace),
        probe::<Node>(&cluster, "")
    );
    squads.as_ref().map_err(cannot_list::<Squad>)?;
    servers.as_ref().map_err(cannot_list::<GameServer>)?;
    let has_nodes = !matches!(nodes, Err(Fault::Forbidden(_)));
    if once || output.is_some() || !style::is_a_screen() {
        return print_once(&cluster, &scope, has_nodes, output).await;
    }
    let mut terminal = ratatui::try_init().context("cannot draw on this terminal")?;
    let outcome = watch(&mut terminal, &cluster, scope, has_nodes).await;
    ratatui::try_restore().context("cannot restore the terminal").and(outcome)
}

async fn probe<K: Object>(cluster: &Cluster, namespace: &str) -> Result<(), Fault> {
    let path = K::url_path(&(), Some(namespace).filter(|namespace| !namespace.is_empty()));
    cluster.get_path::<serde::de::IgnoredAny>(&format!("{path}?limit=1")).await.map(drop)
}

async fn print_once(cluster: &Cluster, scope: &Scope, has_nodes: bool, output: Option<Format>) -> anyhow::Result<()> {
    let nodes = async {
        if has_nodes {
            return collect(cluster, &Scope::default()).await;
        }
        eprintln!("note: nodes are left out, because {WITHOUT_NODES}");
        Ok(Vec::new())
    };
    let (squads, servers, nodes) = tokio::try_join!(collect(cluster, scope), collect(cluster, scope), nodes)?;
    let (mut board, now) = (Board::default(), Timestamp::now());
    for squad in squads {
        board.squads.apply("", Event::Listed(squad));
    }
    for node in nodes {
        board.nodes.apply("", Event::Listed(node));
    }
    for server in servers {
        board.apply(Event::Listed(server), now);
    }
    let summary = board.summary(now);
    output.map_or_else(|| print(view::text(&summary)), |format| format.print(&summary))
}

async fn watch(terminal: &mut DefaultTerminal, cluster: &Cluster, scope: Scope, has_nodes: bool) -> anyhow::Result<()> {
    let (board, complaint) = (RefCell::new(Board::default()), Arc::new(Complaint::default()));
    let logs = tracing_subscriber::fmt().with_max_level(Level::WARN).with_ansi(false).with_target(false).without_time();
    let _logs = tracing::subscriber::set_default(logs.with_writer(complaint.clone()).finish());
    let (inputs, mut input) = mpsc::channel(16);
    std::thread::spawn(move || while inputs.blocking_send(event::read()).is_ok() {});

    let mut view = View::new(Palette::of_stdout(), &scope.namespace, (!has_nodes).then_some(WITHOUT_NODES));
    let draw = async {
        let mut frames = tokio::time::interval(Duration::from_millis(500));
        frames.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = frames.tick() => {}
                Some(input) = input.recv() => {
                    if input?.as_key_press_event().is_some_and(|key| !view.press(key)) {
                        return Ok(());
                    }
                }
            }
            let board = board.borrow();
            let warning = complaint.recent().or_else(|| (!board.is_synced()).then(|| "reading the cluster".into()));
            terminal.draw(|frame| view.draw(frame, &board.summary(Timestamp::now()), warning.as_deref()))?;
        }
    };
    tokio::select! {
        outcome = draw => outcome,
        () = stop_signal()? => Ok(()),
        never = cluster.follow(scope.clone(), |event| board.borrow_mut().apply(event, Timestamp::now())) => match never {},
        never = cluster.follow(scope, |event| drop(board.borrow_mut().squads.apply("", event))) => match never {},
        never = cluster.follow(Scope::default(), |event| drop(board.borrow_mut().nodes.apply("", event))), if has_nodes => {
            match never {}
        }
    }
}

/// The latest line of the log. The screen shows it, since writing it to the terminal would tear the picture.
#[derive(Default)]
struct Complaint(Mutex<Option<(Instant, String)>>);

impl Complaint {
    /// A watch that keeps failing complains every few seconds.
    fn recent(&self) -> Option<String> {
        self.0.lock().clone().filter(|(at, _)| at.elapsed() < Duration::from_secs(8)).map(|(_, line)| line)
    }
}

impl io::Write for &Complaint {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        *self.0.lock() = Some((Instant::now(), String::from_utf8_lossy(line).trim().into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
