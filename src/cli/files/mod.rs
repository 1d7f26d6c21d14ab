//! The commands that read manifests and need no cluster.

mod reference;
mod render;
#[cfg(test)]
mod tests;

use std::{io::Write, path::PathBuf};

use anyhow::{bail, ensure};
use serde_json::{Value, json};

use super::{Format, print, printable};
use crate::{
    convert,
    manifest::{self, Document, Finding},
    validate::{self, Validator},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check manifests as a cluster would, without one, and find slips in their pod templates
    Validate(Files),
    /// Print the pod that each GameServer, GameServerSet or Squad would run
    Render(render::Options),
    /// Turn Agones' manifests into Flattop's, and name on standard error what does not carry over
    ///
    /// A FleetAutoscaler becomes part of its Fleet's Squad, so give both. Objects of other APIs pass through. Comments
    /// and anchors are not kept.
    Convert(Files),
    /// Print docs/reference.md
    #[command(hide = true)]
    Reference,
}

#[derive(clap::Args)]
pub struct Files {
    /// YAML or JSON files, folders of them, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    paths: Vec<PathBuf>,
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
}

#[allow(clippy::unused_async, reason = "every group of commands is run alike")]
pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Validate(files) => validate(&files),
        Command::Render(options) => render::run(&options),
        Command::Convert(files) => convert(&files),
        Command::Reference => print(reference::markdown()),
    }
}

fn validate(files: &Files) -> anyhow::Result<()> {
    let (validator, mut findings) = (Validator::new(), Vec::new());
    let (mut ours, mut others) = (0, 0);
    for file in manifest::files(&files.paths)? {
        // One file at a time, and one that cannot be read hides nothing in the next.
        for document in manifest::load(&file).map_err(|finding| findings.push(finding)).unwrap_or_default() {
            *(if validate::is_ours(&document.object) { &mut ours } else { &mut others }) += 1;
            findings.extend(document.findings(validator.check(&document.object)));
        }
    }
    ensure!(ours + others + findings.len() > 0, NOTHING);
    match files.output {
        Some(format) => format.print(&findings)?,
        None if !findings.is_empty() => print(lines("", &findings))?,
        None if others > 0 => print(format!("{} valid; {others} of other APIs not checked", count(ours, "object")))?,
        None => print(format!("{} valid", count(ours, "object")))?,
    }
    ensure!(findings.is_empty(), "found {}", count(findings.len(), "problem"));
    Ok(())
}

fn convert(files: &Files) -> anyhow::Result<()> {
    let conversion = convert::convert(&files.load()?);
    refuse(&conversion.errors)?;
    tell("note: ", &conversion.notes);
    files.print(&conversion.objects)
}

const NOTHING: &str = "the input holds no manifest";

impl Files {
    fn load(&self) -> anyhow::Result<Vec<Document>> {
        let mut documents = Vec::new();
        for file in manifest::files(&self.paths)? {
            documents.extend(manifest::load(&file)?);
        }
        ensure!(!documents.is_empty(), NOTHING);
        Ok(documents)
    }

    /// In a form that kubectl applies.
    fn print(&self, objects: &[Value]) -> anyhow::Result<()> {
        match (self.output, objects) {
            (Some(Format::Json), [one]) => Format::Json.print(one),
            (Some(Format::Json), _) => {
                Format::Json.print(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))
            }
            (_, []) => Ok(()),
            _ => print(manifest::to_yaml(objects)?),
        }
    }
}

/// Prints nothing to standard output, so that a pipe into kubectl applies all or nothing.
fn refuse(findings: &[Finding]) -> anyhow::Result<()> {
    if findings.is_empty() {
        return Ok(());
    }
    tell("", findings);
    bail!("found {}, so nothing is printed", count(findings.len(), "problem"))
}

fn tell(prefix: &str, findings: &[Finding]) {
    if !findings.is_empty() {
        writeln!(std::io::stderr(), "{}", lines(prefix, findings)).ok();
    }
}

fn lines(prefix: &str, findings: &[Finding]) -> String {
    printable(&findings.iter().map(|finding| format!("{prefix}{finding}")).collect::<Vec<_>>().join("\n"))
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
