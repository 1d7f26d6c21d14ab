//! `make bench`, on a real control plane with simulated nodes. docs/performance.md has the method.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a failed check ends the run")]
#![allow(clippy::needless_pass_by_value, reason = "callers write json! in place")]
#![allow(clippy::cast_precision_loss, reason = "the counts are small")]

mod agones;
mod churn;
mod contest;
mod figures;
mod floor;
#[allow(dead_code, clippy::allow_attributes, reason = "shared with the tests")]
#[path = "../harness/mod.rs"]
mod harness;
mod large;
mod measure;
mod ours;
mod scheduler;
mod sdk;
mod wide;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use self::{
    agones::{Agones, Tuning},
    figures::Figures,
    ours::Flattop,
};

#[derive(Parser)]
struct Options {
    #[arg(default_value = "contest")]
    suite: Suite,
    /// A folder with Agones' programs and its chart, to run beside Flattop
    #[arg(long, value_name = "FOLDER")]
    agones: Option<PathBuf>,
    /// One run, and Agones at its best tuning only
    #[arg(long, conflicts_with = "runs")]
    quick: bool,
    /// How many times to run everything, each on a new control plane
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// Where to write every run's figures
    #[arg(long, default_value = "target/bench.json")]
    json: PathBuf,
    /// The program whose sidecar is run, which should be the static one of the image
    #[arg(long, default_value = harness::process::FLATTOP)]
    sidecar: PathBuf,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// Flattop, the floor and Agones at 1,000 servers
    Contest,
    /// The memory of Flattop and of Agones at 5,000 servers
    Memory,
    /// Each feature through each interface
    Wide,
    /// One Squad of 1,000 and of 10,000, with cold start and failover
    Large,
    /// 2,000 servers under the real scheduler and controller manager
    Scheduler,
    /// Memory over 20 minutes of ever-new Squads
    Churn,
}

#[tokio::main]
async fn main() {
    let (options, mut figures) = (Options::parse(), Figures::default());
    let runs = if options.quick { 1 } else { options.runs };
    for run in 1..=runs {
        eprintln!("run {run} of {runs}");
        Box::pin(options.run(&mut figures)).await;
        std::fs::write(&options.json, figures.json()).unwrap();
    }
    println!("{figures}");
}

impl Options {
    async fn run(&self, figures: &mut Figures) {
        figures.column(figures::OURS);
        match self.suite {
            Suite::Contest => {
                contest::run(&Flattop::start().await, &self.sidecar, figures).await;
                let tunings = [Tuning::Best, Tuning::Defaults].into_iter().take(if self.quick { 1 } else { 2 });
                for (folder, tuning) in tunings.filter_map(|tuning| Some((self.agones.as_ref()?, tuning))) {
                    figures.column(tuning.name());
                    contest::run(&Agones::start(folder, tuning).await, &folder.join("sdk-server"), figures).await;
                }
                floor::run(contest::SERVERS, figures).await;
            }
            Suite::Memory => {
                contest::weigh(&Flattop::start().await, figures).await;
                if let Some(folder) = &self.agones {
                    figures.column(Tuning::Best.name());
                    contest::weigh(&Agones::start(folder, Tuning::Best).await, figures).await;
                }
            }
            Suite::Wide => Box::pin(wide::run(&self.sidecar, figures)).await,
            Suite::Large => large::run(figures).await,
            Suite::Scheduler => scheduler::run(figures).await,
            Suite::Churn => churn::run(figures).await,
        }
    }
}
