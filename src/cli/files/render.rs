//! `flattop render`: the controller's own steps from a manifest to a pod.

use anyhow::{anyhow, ensure};
use serde_json::Value;

use super::{Files, refuse};
use crate::{
    api::{
        GameServer, GameServerSet, Object, Squad,
        names::{self, annotation},
        squad::StrategyType,
    },
    cache::ports::{self, PortPool},
    controller::{LOCAL_IMAGE, server::pod, set::member, squad::revision},
    manifest::{self, Document, Finding, Remark, set},
    validate::{self, Validator},
};

/// Stands for the random end of a name.
const SUFFIX: &str = "xxxxx";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    files: Files,
    /// The namespace of objects that name none
    #[arg(long, short, default_value = "default")]
    namespace: String,
    #[command(flatten)]
    ports: ports::Settings,
    /// The image of the SDK sidecar
    #[arg(long, env = "FLATTOP_SIDECAR_IMAGE", value_name = "IMAGE", default_value = LOCAL_IMAGE)]
    sidecar_image: String,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let (pods, findings) = pods_of(&options.files.load()?, options);
    refuse(&findings)?;
    ensure!(!pods.is_empty(), "the input holds no GameServer, GameServerSet or Squad");
    options.files.print(&pods)
}

pub fn pods_of(documents: &[Document], options: &Options) -> (Vec<Value>, Vec<Finding>) {
    let (validator, pool) = (Validator::new(), PortPool::from(&options.ports));
    let (mut pods, mut findings) = (Vec::new(), Vec::new());
    for document in documents {
        let mut remarks = validator.check(&document.object);
        if remarks.is_empty() && validate::is_ours(&document.object) {
            match pod_of(document.object.clone(), options, &pool) {
                Ok(pod) => pods.extend(pod),
                Err(error) => remarks.push(Remark::new("spec", error.to_string())),
            }
        }
        findings.extend(document.findings(remarks));
    }
    (pods, findings)
}

fn pod_of(mut object: Value, options: &Options, pool: &PortPool) -> anyhow::Result<Option<Value>> {
    manifest::drop_nulls(&mut object);
    if object["metadata"]["name"].as_str().is_none_or(str::is_empty) {
        let name = format!("{}{SUFFIX}", object["metadata"]["generateName"].as_str().unwrap_or_default());
        set(&mut object, &["metadata", "name"], name);
    }
    if object["metadata"]["namespace"].as_str().is_none_or(str::is_empty) {
        set(&mut object, &["metadata", "namespace"], options.namespace.as_str());
    }
    let mut server = match object["kind"].as_str() {
        Some("GameServer") => manifest::typed::<GameServer>(&object)?.edited(GameServer::adopt),
        Some("GameServerSet") => first_member(&manifest::typed(&object)?),
        Some("Squad") => first_member(&first_set(&manifest::typed(&object)?)),
        _ => return Ok(None),
    };
    pool.assign(&mut server)?;
    let mut pod = pod::build(&server, &options.sidecar_image).map_err(|cause| anyhow!(cause))?.manifest;
    set(&mut pod, &["metadata", "namespace"], server.ns());
    // An owner has no UID until it is stored.
    set(&mut pod, &["metadata", "ownerReferences"], Value::Null);
    manifest::drop_nulls(&mut pod);
    Ok(Some(pod))
}

fn first_set(squad: &Squad) -> GameServerSet {
    let mut set = revision::new_set(squad, &[]);
    if squad.spec.strategy.r#type == StrategyType::InplaceUpdate {
        set.annotate(annotation::UPDATE_THRESHOLD, 0);
    }
    set
}

fn first_member(set: &GameServerSet) -> GameServer {
    member::build(set).edited(|server| server.metadata.name = Some(names::with_suffix(set.name(), SUFFIX)))
}
