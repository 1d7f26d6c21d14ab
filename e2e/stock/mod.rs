//! Runs Agones' own clients, which `make stock-clients` builds from the folders beside this file.

use std::path::PathBuf;

use crate::harness::process::{command, output};

pub const CLIENTS: [&str; 2] = ["node", "rust"];
const NODE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/e2e/stock/node/play.js");
const RUST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/stock/debug/stock-client");

/// Every stable and beta call, ending in Shutdown.
pub async fn play(client: &str, grpc_port: u16) {
    let (program, argument) = if client == "node" { ("node", NODE) } else { (RUST, "play") };
    let outcome = output(command(program).arg(argument).env("AGONES_SDK_GRPC_PORT", grpc_port.to_string()), "").await;
    outcome.unwrap_or_else(|error| panic!("the {client} client failed: {error}"));
}

/// `files` are the authority, the client's certificate and its key.
pub async fn allocate(port: u16, files: &[PathBuf]) -> String {
    output(command(RUST).args(["allocate", &port.to_string()]).args(files), "").await.unwrap()
}
