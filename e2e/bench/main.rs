//! `make bench`: Flattop beside the floor, on a real control plane with simulated nodes. docs/performance.md has the method.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a failed check ends the run")]
#![allow(clippy::needless_pass_by_value, reason = "callers write json! in place")]
#![allow(clippy::cast_precision_loss, reason = "the counts are small")]

mod floor;
#[allow(dead_code, clippy::allow_attributes, reason = "shared with the tests")]
#[path = "../harness/mod.rs"]
mod harness;
mod measure;
mod subject;

use std::path::PathBuf;

use clap::Parser;

use self::measure::Figures;

#[derive(Parser)]
struct Options {
    /// The size of the Squad
    #[arg(long, default_value_t = 1000, value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(200..=10_000))]
    servers: usize,
    /// How many times to run everything, each on a new control plane
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// Where to write every run's figures
    #[arg(long, default_value = "target/bench.json")]
    json: PathBuf,
    /// The program whose sidecar is weighed, which should be the static one of the image
    #[arg(long, default_value = harness::process::FLATTOP)]
    sidecar: PathBuf,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() {
    let (options, mut figures) = (Options::parse(), Figures::default());
    for run in 1..=options.runs {
        eprintln!("run {run} of {}", options.runs);
        floor::run(options.servers, &mut figures).await;
        subject::run(options.servers, &options.sidecar, &mut figures).await;
    }
    println!("{figures}");
    std::fs::write(&options.json, figures.json()).unwrap();
}
