//! Generates an allocator client from the definition that ships in the `agones` crate.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=Cargo.lock");
    let metadata =
        Command::new(env::var("CARGO").unwrap()).args(["metadata", "--format-version=1", "--locked"]).output().unwrap();
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.stdout).unwrap();
    let agones = metadata["packages"].as_array().unwrap().iter().find(|package| package["name"] == "agones").unwrap();
    let protos = Path::new(agones["manifest_path"].as_str().unwrap()).with_file_name("proto");
    let includes = ["allocation", "googleapis", "grpc-gateway"].map(|folder| protos.join(folder));
    tonic_build::configure().build_server(false).compile_protos(&["allocation.proto"], &includes).unwrap();
}
