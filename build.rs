//! Compiles `proto/` without protoc.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["agones/sdk.proto", "agones/beta.proto", "agones/allocation.proto", "carrier/sdk.proto"];
    let mut descriptors = protox::compile(files, ["proto"])?;
    // Every sidecar holds the descriptors in memory, and needs no comments.
    descriptors.file.iter_mut().for_each(|file| file.source_code_info = None);
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names().btree_map(["."]);
    Ok(tonic_prost_build::configure().compile_fds_with_config(descriptors, config)?)
}
