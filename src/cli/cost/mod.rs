//! The commands that size servers and choose machines.

mod inputs;
mod instance_types;
mod plan;
mod recommend;

use std::path::PathBuf;

use super::{print, printable};
use crate::{
    api::sizing::MIB,
    sizing::{catalog, float},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what each Squad requests, what it uses in matches, and what it should request
    Recommend(Box<recommend::Options>),
    /// Rank machines by what it costs to run a number of servers on them
    Plan(Box<plan::Options>),
    /// List EC2 instance types, with what a node of each offers to pods
    InstanceTypes(Box<instance_types::Options>),
    /// Print the rows of the built-in catalogue for the output of `aws ec2 describe-instance-types`
    #[command(hide = true)]
    CatalogRows { file: PathBuf },
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Recommend(options) => recommend::run(&options).await,
        Command::Plan(options) => plan::run(&options).await,
        Command::InstanceTypes(options) => instance_types::run(&options),
        Command::CatalogRows { file } => print(catalog::to_csv(&inputs::catalog(Some(&file))?)?.trim_end()),
    }
}

/// On standard error, so that data stays data.
fn warn(text: impl AsRef<str>) {
    eprintln!("warning: {}", printable(text.as_ref()));
}

fn servers(count: u64) -> String {
    format!("{count} server{}", if count == 1 { "" } else { "s" })
}

fn cores(millicores: u64) -> String {
    if millicores < 10_000 { format!("{millicores}m") } else { format!("{:.1}", float(millicores) / 1000.0) }
}

fn bytes(bytes: u64) -> String {
    match bytes.div_ceil(MIB) {
        mib @ ..10_240 => format!("{mib}Mi"),
        mib => format!("{:.1}Gi", float(mib) / 1024.0),
    }
}

/// With at least three digits that are not leading zeros.
fn money(amount: f64) -> String {
    let decimals = (2..12).find(|decimals| amount.abs() * 10_f64.powi(*decimals) >= 100.0).unwrap_or(2);
    format!("{amount:.*}", decimals.unsigned_abs() as usize)
}
