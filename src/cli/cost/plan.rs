//! `flattop plan`.

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;

use super::{bytes, cores, inputs, money, warn};
use crate::{
    api::{
        GameServer, Key, Object, Squad,
        names::GROUP,
        sizing::{CPU, MEMORY, Recommendation},
    },
    cli::{
        Format, print, printable, table,
        target::{self, Target},
    },
    controller::{server::pod, set::member, sizing::ledger::model_server},
    manifest::{self, Document},
    sizing::{amount, node_pool, plan::Fit, prices::some_of, requests, workload::Workload},
    validate::Validator,
};

const USUAL_ROWS: usize = 20;
const USUAL_POOL: usize = 10;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// A manifest with a Squad, a GameServerSet or a GameServer, or a Squad in the cluster
    #[arg(value_name = "FILE|squad/NAME")]
    subject: String,
    /// How many servers run at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=10_000_000))]
    servers: u64,
    /// Which object to plan for, in a file that has several
    #[arg(long)]
    name: Option<String>,
    /// Take the Squad's recommended requests in place of its template's
    #[arg(long)]
    use_recommendation: bool,
    /// Print a Karpenter NodePool for the best types
    #[arg(long, conflicts_with = "cluster_nodes")]
    node_pool: bool,
    /// How many of the best to print [default: 20 in a table, 10 in a NodePool, and otherwise all]
    #[arg(long, value_name = "N")]
    top: Option<std::num::NonZeroUsize>,
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    machines: inputs::Options,
    #[command(flatten)]
    target: Target,
}

struct Subject {
    name: String,
    server: GameServer,
    squad: Option<Squad>,
    /// The objects of its file.
    beside: Vec<Value>,
}

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let subject = match options.subject.split_once('/') {
        Some(("squad" | "squads" | "sqd", name)) if !Path::new(&options.subject).exists() => {
            let (cluster, namespace) = options.target.connect().await?;
            let squad = super::recommend::get(&cluster, &Key::new(&namespace, &target::name(name)?)).await?;
            Subject { name: name.into(), server: model_server(&squad), squad: Some(squad), beside: Vec::new() }
        }
        _ => choose(&manifest::load(Path::new(&options.subject))?, options.name.as_deref())?,
    };
    let market = options.machines.load(&options.target, &subject.beside).await?;
    let workload = subject.pod(options.use_recommendation).and_then(|pod| market.workload(&subject.server, &pod));
    let workload = workload.with_context(|| options.subject.clone())?;
    workload.caveats.iter().for_each(warn);
    let mut fits = market.rank(&workload, options.servers)?;

    let assumed = fits.iter().take(1).filter(|fit| !fit.machine.is_real).flat_map(|fit| fit.term);
    for requirement in assumed.filter(|it| it.decided_by.is_none() && !options.node_pool) {
        warn(format!("{requirement} does not depend on the instance type, and is taken as met"));
    }
    let (all, priced) = (fits.len(), fits.iter().filter(|fit| fit.cost_per_hour.is_some()).count());
    if options.machines.prices.is_some() && priced < all {
        warn(format!("{} of the {all} types that fit have no price, and come last", all - priced));
    }
    let top = |usual| options.top.map_or(usual, usize::from);
    if options.node_pool {
        node_pool::shortlist(&mut fits);
        if fits.iter().any(Fit::is_outdated) {
            warn("the template and the prices leave only types of previous generations");
        }
        fits.truncate(top(USUAL_POOL));
        return options.output.unwrap_or(Format::Yaml).print(&node_pool::manifest(&subject.name, &fits));
    }
    fits.truncate(top(if options.output.is_some() { all } else { USUAL_ROWS }));
    match options.output {
        Some(format) => format.print(&fits),
        None => print(describe(&subject.name, options.servers, &workload, &fits, all)),
    }
}

fn choose(documents: &[Document], wanted: Option<&str>) -> anyhow::Result<Subject> {
    let name = |document: &Document| {
        let metadata = &document.object["metadata"];
        metadata["name"]
            .as_str()
            .or(metadata["generateName"].as_str())
            .unwrap_or_default()
            .trim_end_matches('-')
            .to_owned()
    };
    let runs_servers = |document: &&Document| {
        matches!(manifest::group_and_kind(&document.object), (GROUP, "Squad" | "GameServerSet" | "GameServer"))
    };
    let all: Vec<_> = documents.iter().filter(runs_servers).collect();
    let chosen: Vec<_> = all.iter().filter(|document| wanted.is_none_or(|wanted| name(document) == wanted)).collect();
    let document = match chosen[..] {
        [document] => *document,
        _ if all.is_empty() => {
            refuse_if_invalid(documents)?;
            bail!("the file has no Squad, GameServerSet or GameServer of {GROUP}")
        }
        _ => bail!("give --name one of {}", all.into_iter().map(name).collect::<Vec<_>>().join(", ")),
    };
    refuse_if_invalid(std::slice::from_ref(document))?;
    let mut object = document.object.clone();
    manifest::drop_nulls(&mut object);
    let (server, squad) = match object["kind"].as_str() {
        Some("Squad") => manifest::typed(&object).map(|squad| (model_server(&squad), Some(squad)))?,
        Some("GameServerSet") => (member::build(&manifest::typed(&object)?), None),
        // One that was saved from a cluster has its ports, which its neighbours would not share.
        _ => (manifest::typed::<GameServer>(&object)?.edited(|server| server.spec.assigned_ports.clear()), None),
    };
    Ok(Subject { name: name(document), server, squad, beside: documents.iter().map(|it| it.object.clone()).collect() })
}

/// A misspelt field would be passed over, and the plan would be for another pod.
fn refuse_if_invalid(documents: &[Document]) -> anyhow::Result<()> {
    let validator = Validator::new();
    let findings = documents.iter().flat_map(|document| document.findings(validator.check(&document.object)));
    let findings: Vec<_> = findings.map(|finding| finding.to_string()).collect();
    ensure!(findings.is_empty(), "{}", some_of(&findings, "\n"));
    Ok(())
}

impl Subject {
    /// The pod that the controller would make now.
    fn pod(&self, uses_recommendation: bool) -> anyhow::Result<Value> {
        let mut pod = pod::build(&self.server, "").map_err(|error| anyhow!(error))?.manifest;
        let choose = if uses_recommendation { requests::recommended } else { requests::applied };
        let requests = self.squad.as_ref().map(|squad| choose(squad, &pod)).unwrap_or_default();
        ensure!(
            !uses_recommendation || !requests.is_empty(),
            "it has no recommendation; a Squad in a cluster gets one from its matches"
        );
        for container in requests.keys() {
            if !self
                .squad
                .as_ref()
                .and_then(|it| it.recommendation(container))
                .is_some_and(Recommendation::is_confident)
            {
                warn(format!("the recommendation for container {container} rests on few samples"));
            }
        }
        requests::write(&mut pod, &requests);
        Ok(pod)
    }
}

fn describe(name: &str, servers: u64, workload: &Workload, fits: &[Fit], all: usize) -> String {
    let (cpu, memory) = (cores(amount(&workload.requests, CPU)), bytes(amount(&workload.requests, MEMORY)));
    let cells = |fit: &Fit| {
        let [each, total] = [fit.cost_per_server_hour, fit.cost_per_hour].map(|it| it.map(money).unwrap_or_default());
        let (per_node, limited_by) = (fit.servers_per_node.to_string(), fit.limited_by.join(","));
        [
            fit.name.into(),
            per_node,
            limited_by,
            fit.nodes.to_string(),
            format!("{:.1}%", fit.waste * 100.0),
            each,
            total,
        ]
    };
    let headings = ["TYPE", "SERVERS/NODE", "LIMITED-BY", "NODES", "WASTE", "COST/SERVER-HOUR", "COST/HOUR"];
    let order = if fits.iter().any(|fit| fit.cost_per_hour.is_some()) {
        "cost"
    } else {
        "waste, current generations first; --prices ranks by cost"
    };
    format!(
        "{} of {}, whose pod requests {cpu} of CPU and {memory} of memory\n\n{}\n\n\
         The best {} of {all} that fit, by {order}.",
        super::servers(servers),
        printable(name),
        table::render(headings, fits.iter().map(cells)),
        fits.len(),
    )
}
