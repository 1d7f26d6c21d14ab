//! `flattop recommend`.

use anyhow::{Context, anyhow, ensure};
use serde::Serialize;
use serde_json::Value;

use super::{
    bytes, cores,
    inputs::{self, Market},
    money, warn,
};
use crate::{
    api::{
        Condition, Key, Object, Squad,
        names::condition::SIZING,
        sizing::{ContainerSizing, Mode, Size},
    },
    cli::{
        Format, print, printable, table,
        target::{self, Target},
    },
    cluster::{Cluster, watch::Scope},
    controller::sizing::ledger::{model_pod, model_server},
    sizing::{
        float,
        histogram::Histogram,
        history::{History, Tuning},
        requests::{self, Requests},
        whole,
    },
};

const BARS: usize = 12;
const LONGEST_BAR: f64 = 40.0;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// One Squad, with its histograms [default: all in the namespace]
    squad: Option<String>,
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    machines: inputs::Options,
    #[command(flatten)]
    target: Target,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    squad: &'a str,
    servers: u32,
    condition: Option<&'a Condition>,
    containers: Vec<Container>,
    /// Over all servers. It is negative where they request too little.
    saving: Saving,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Saving {
    cpu_millis: i128,
    memory_bytes: i128,
    /// On the best machine for each size. It needs prices.
    cost_per_hour: Option<f64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Container {
    name: String,
    requested: Size,
    used: Size,
    /// The target, within the Squad's bounds and the container's limits.
    recommended: Size,
    target: Size,
    lower_bound: Size,
    upper_bound: Option<Size>,
    confidence: f64,
    samples: u64,
    oom_kills: u64,
    cpu_histogram: Vec<Bar>,
    memory_histogram: Vec<Bar>,
}

#[derive(Serialize)]
struct Bar {
    from: u64,
    to: u64,
    share: f64,
}

pub async fn get(cluster: &Cluster, key: &Key) -> anyhow::Result<Squad> {
    let found = cluster.get(key).await.with_context(|| format!("cannot read Squad {key}"))?;
    found.with_context(|| format!("there is no Squad {} in the namespace {}", key.name, key.namespace))
}

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let (cluster, namespace) = options.target.connect().await?;
    let squads = match &options.squad {
        Some(name) => {
            let name = target::name(name.strip_prefix("squad/").unwrap_or(name))?;
            vec![get(&cluster, &Key::new(&namespace, &name)).await?]
        }
        None => cluster
            .collect(&Scope { namespace: namespace.clone(), ..Scope::default() })
            .await
            .context("cannot list Squads")?,
    };
    let market = match options.machines.prices {
        Some(_) => Some(options.machines.load(&options.target, &[]).await?),
        None => None,
    };
    let mut reports = Vec::new();
    for squad in &squads {
        match report(squad, market.as_ref()).with_context(|| format!("Squad {}", squad.name())) {
            Err(error) if options.squad.is_none() => warn(format!("{error:#}")),
            report => reports.push(report?),
        }
    }
    if let Some(format) = options.output {
        return format.print(&reports);
    }
    ensure!(!squads.is_empty(), "there is no Squad in the namespace {namespace}");
    let headings = ["SQUAD", "CONTAINER", "RESOURCE", "REQUESTED", "USED", "RECOMMENDED", "SAVING", "CONFIDENCE"];
    let rows: Vec<_> = reports.iter().flat_map(Report::rows).collect();
    let mut parts: Vec<_> = (!rows.is_empty()).then(|| table::render(headings, rows)).into_iter().collect();
    let in_detail = reports.iter().filter(|_| options.squad.is_some()).flat_map(|report| &report.containers);
    parts.extend(in_detail.flat_map(Container::histograms));
    parts.push(reports.iter().flat_map(Report::verdict).collect::<Vec<_>>().join("\n"));
    print(printable(&parts.join("\n\n")))
}

fn report<'a>(squad: &'a Squad, market: Option<&Market>) -> anyhow::Result<Report<'a>> {
    let pod = model_pod(squad).map_err(|error| anyhow!(error))?;
    let (recommended, status) = (requests::recommended(squad, &pod), squad.status.as_ref());
    let saved = status.into_iter().flat_map(|status| &status.sizing);
    let containers = saved.filter_map(|saved| container(squad, &pod, &recommended, saved).transpose());
    let containers: Vec<_> = containers.collect::<Result<_, _>>()?;
    let servers = status.map_or(0, |status| status.counts.replicas);
    let mut saving = Saving::default();
    for Container { requested, recommended, .. } in &containers {
        let over_all = |old: u64, new: u64| (i128::from(old) - i128::from(new)) * i128::from(servers);
        saving.cpu_millis += over_all(requested.cpu, recommended.cpu);
        saving.memory_bytes += over_all(requested.memory, recommended.memory);
    }
    if let Some(market) = market.filter(|_| servers > 0 && !containers.is_empty()) {
        let cost = |requests: &Requests| -> anyhow::Result<f64> {
            let mut pod = pod.clone();
            requests::write(&mut pod, requests);
            let workload = market.workload(&model_server(squad), &pod)?;
            let best = market.rank(&workload, servers.into())?.first().and_then(|fit| fit.cost_per_hour);
            best.context("no machine that fits has a price")
        };
        saving.cost_per_hour = Some(cost(&Requests::new())? - cost(&recommended)?);
    }
    let condition = status.and_then(|status| status.conditions.get(SIZING));
    if squad.spec.sizing.mode == Mode::Disabled {
        warn(format!("Squad {} has spec.sizing.mode: Disabled", squad.name()));
    }
    Ok(Report { squad: squad.name(), servers, condition, containers, saving })
}

fn container(squad: &Squad, pod: &Value, all: &Requests, saved: &ContainerSizing) -> anyhow::Result<Option<Container>> {
    let declared = requests::containers(pod, "containers").find(|container| container["name"] == saved.name);
    let (Some(declared), Some(recommended), Some(found)) = (declared, all.get(&saved.name), &saved.recommendation)
    else {
        return Ok(None);
    };
    let history = History::load(Tuning::from(&squad.spec.sizing), &saved.checkpoint)
        .map_err(|error| anyhow!("the checkpoint of container {}: {error}", saved.name))?;
    let bars = |it: &Histogram| it.ranges(BARS).into_iter().map(|(from, to, share)| Bar { from, to, share }).collect();
    Ok(Some(Container {
        name: saved.name.clone(),
        requested: requests::declared(declared),
        used: found.used.or(Size::default()),
        recommended: *recommended,
        target: found.target.or(Size::default()),
        lower_bound: found.lower_bound.or(Size::default()),
        upper_bound: found.upper_bound.as_ref().map(|bound| bound.or(Size::default())),
        confidence: found.confidence,
        samples: saved.checkpoint.total_samples_count,
        oom_kills: saved.checkpoint.oom_kills,
        cpu_histogram: bars(history.cpu()),
        memory_histogram: bars(&history.memory()),
    }))
}

/// A resource's name, its part of a size, and how that is written.
type Resource = (&'static str, fn(Size) -> u64, fn(u64) -> String);
const RESOURCES: [Resource; 2] = [("cpu", |size| size.cpu, cores), ("memory", |size| size.memory, bytes)];

impl Report<'_> {
    fn rows(&self) -> impl Iterator<Item = [String; 8]> {
        self.containers.iter().flat_map(|it| {
            RESOURCES.map(|(resource, part, show)| {
                let (requested, recommended) = (part(it.requested), part(it.recommended));
                let if_requested = |text: String| if requested > 0 { text } else { String::new() };
                [
                    self.squad.into(),
                    it.name.clone(),
                    resource.into(),
                    if_requested(show(requested)),
                    show(part(it.used)),
                    show(recommended),
                    if_requested(format!("{:.0}%", 100.0 * (1.0 - float(recommended) / float(requested)))),
                    format!("{}%", whole(it.confidence.min(1.0) * 100.0)),
                ]
            })
        })
    }

    fn verdict(&self) -> Vec<String> {
        let Saving { cpu_millis, memory_bytes, cost_per_hour } = self.saving;
        let change = |saved: i128, show: fn(u64) -> String| {
            let size = show(u64::try_from(saved.unsigned_abs()).unwrap_or(u64::MAX));
            format!("{size} {}", if saved < 0 { "more" } else { "less" })
        };
        let cost = cost_per_hour.map(|saved| {
            format!(", and cost {} {} an hour", money(saved.abs()), if saved < 0.0 { "more" } else { "less" })
        });
        let saving = (!self.containers.is_empty()).then(|| {
            let (cpu, memory) = (change(cpu_millis, cores), change(memory_bytes, bytes));
            format!(
                "at the recommended size, its {} would request {cpu} CPU and {memory} memory{}",
                super::servers(self.servers.into()),
                cost.unwrap_or_default()
            )
        });
        let capped = self.containers.iter().filter(|it| it.recommended.combined(it.target, u64::min) != it.target);
        let capped = capped.map(|Container { name, target, .. }| {
            format!(
                "container {name} needs {} and {}, which is above its limits or bounds",
                cores(target.cpu),
                bytes(target.memory)
            )
        });
        let killed = self.containers.iter().filter(|it| it.oom_kills > 0);
        let killed =
            killed.map(|it| format!("times that container {} has run out of memory: {}", it.name, it.oom_kills));
        let state = self.condition.map_or("it is not sampled", |condition| &condition.message);
        let lines = saving.into_iter().chain(capped).chain(killed).chain([state.into()]);
        lines.filter(|line| !line.is_empty()).map(|line| format!("{}: {line}", self.squad)).collect()
    }
}

impl Container {
    fn histograms(&self) -> impl Iterator<Item = String> {
        let both = [(&self.cpu_histogram, "CPU in matches"), (&self.memory_histogram, "peaks of memory")];
        both.into_iter().zip(RESOURCES).map(|((bars, title), (_, part, show))| {
            let longest = bars.iter().map(|bar| bar.share).fold(0.0, f64::max);
            let line = |Bar { from, to, share }: &Bar| {
                let bar: String = (0..whole((share / longest * LONGEST_BAR).ceil())).map(|_| '█').collect();
                format!("{:>9} to {:<8} {:>3.0}% {bar}", show(*from), show(*to), share * 100.0).trim_end().to_owned()
            };
            let upper =
                self.upper_bound.map_or("no upper bound yet".into(), |bound| format!("at most {}", show(part(bound))));
            let title = format!("{}: {title} (request at least {}, {upper})", self.name, show(part(self.lower_bound)));
            [title].into_iter().chain(bars.iter().map(line)).collect::<Vec<_>>().join("\n")
        })
    }
}
