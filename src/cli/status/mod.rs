//! `flattop status`. This file reads the cluster, [`report`] makes sense of it, and [`tree`] draws that.

pub mod nodes;
pub mod report;
#[cfg(test)]
mod tests;
mod tree;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;

use self::{
    report::{Detail, Listing, Report},
    tree::Drawing,
};
use super::{
    Format, print,
    style::Palette,
    target::{self, Kind, Reach},
};
use crate::{
    api::{GameServer, Key, Node, Object, Pod, Squad, names::label},
    cluster::{Cluster, Fault, watch::Scope},
};

#[derive(clap::Args)]
pub struct Options {
    /// squad/NAME, gs/NAME, nodes or node/NAME [default: everything in the namespace]
    #[arg(value_parser = target::subject)]
    subject: Option<(Kind, Option<String>)>,
    #[arg(hide = true, value_parser = target::name)]
    name: Option<String>,
    /// Show every server, not only a few of each sort
    #[arg(long)]
    all: bool,
    /// Print all of it as data
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    reach: Reach,
}

pub async fn run(Options { subject, name, all, output, reach }: Options) -> anyhow::Result<()> {
    let (kind, name) = match (subject, name) {
        (Some((_, Some(_))), Some(second)) => bail!("give one name, not also {second}"),
        (Some((kind, first)), second) => (kind, first.or(second)),
        (None, _) => (Kind::Squad, None),
    };
    ensure!(name.is_none() || kind == Kind::Node || !reach.all_namespaces, "a name needs one namespace, not -A");
    let (cluster, namespace) = reach.connect().await?;
    let drawing = Drawing {
        palette: Palette::of_stdout(),
        now: Timestamp::now(),
        names_namespaces: reach.all_namespaces,
        examples: match name {
            _ if all => usize::MAX,
            Some(_) => 10,
            None => 3,
        },
    };
    match (kind, name) {
        (Kind::Node, name) => nodes::status(&cluster, name, output).await,
        (Kind::Server, Some(name)) => {
            let detail = read_server(&cluster, &Key::new(&namespace, &name), drawing.now).await?;
            output.map_or_else(|| print(drawing.server(&detail)), |format| format.print(&detail))
        }
        (_, name) => {
            let report = Report::of(list(&cluster, &namespace, name.as_deref()).await?, drawing.now);
            match (output, name.and(report.squads.first())) {
                (Some(format), Some(squad)) => format.print(squad),
                (Some(format), None) => format.print(&report),
                (None, _) if report.is_empty() => {
                    let place = if namespace.is_empty() {
                        "any namespace".into()
                    } else {
                        format!("the namespace {namespace}")
                    };
                    eprintln!("there are no Squads or game servers in {place}");
                    Ok(())
                }
                (None, _) => print(drawing.report(&report)),
            }
        }
    }
}

/// All four lists run at once, so this takes as long as that of the servers.
async fn list(cluster: &Cluster, namespace: &str, squad: Option<&str>) -> anyhow::Result<Listing> {
    let labels = squad.map(|name| format!("{}={name}", label::SQUAD));
    let scope = Scope { namespace: namespace.into(), labels, fields: None };
    let squads = async {
        match squad {
            Some(name) => Ok(vec![target::find::<Squad>(cluster, &Key::new(namespace, name)).await?]),
            None => collect(cluster, &scope).await,
        }
    };
    let nodes = async { Ok(if_allowed::<Node, _>(cluster.collect(&Scope::default()).await)?.unwrap_or_default()) };
    let (squads, sets, servers, nodes) =
        tokio::try_join!(squads, collect(cluster, &scope), collect(cluster, &scope), nodes)?;
    Ok(Listing { squads, sets, servers, nodes })
}

async fn read_server(cluster: &Cluster, key: &Key, now: Timestamp) -> anyhow::Result<Detail> {
    let (server, pod) = tokio::join!(target::find::<GameServer>(cluster, key), cluster.get::<Pod>(key));
    let (server, pod) = (server?, if_allowed::<Pod, _>(pod)?);
    let node = match server.status().node_name.as_str() {
        "" => None,
        name => if_allowed::<Node, _>(cluster.get::<Node>(&Key::new("", name)).await)?.flatten(),
    };
    let pod = pod.map(|pod| report::describe_pod(pod.as_ref().filter(|pod| pod.is_controlled_by(&server))));
    Ok(Detail::of(&server, pod, &node.map(|node| node.judge()).unwrap_or_default(), now))
}

pub async fn collect<K: Object>(cluster: &Cluster, scope: &Scope) -> anyhow::Result<Vec<K>> {
    cluster.collect(scope).await.map_err(|fault| cannot_list::<K>(&fault))
}

pub fn cannot_list<K: Object>(fault: &Fault) -> anyhow::Error {
    let hint = if matches!(fault, Fault::NotFound(_)) { "; is Flattop installed?" } else { "" };
    anyhow::anyhow!("cannot list {}: {}{hint}", K::plural(&()), fault.to_string().trim_end())
}

/// Whoever may see a namespace's servers may have no right to see nodes or pods.
fn if_allowed<K: Object, T>(read: Result<T, Fault>) -> anyhow::Result<Option<T>> {
    if let Err(Fault::Forbidden(_)) = read {
        eprintln!("note: you may not read {}, so what they would add is left out", K::plural(&()));
        return Ok(None);
    }
    read.map(Some).with_context(|| format!("cannot read {}", K::plural(&())))
}
