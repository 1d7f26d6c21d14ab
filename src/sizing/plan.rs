//! How many servers fit on each kind of machine, and which kind is best.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::bail;
use serde::Serialize;

use super::{
    Amounts, add, amount, float,
    machine::Machine,
    prices::Prices,
    selector::{Requirement, label, repels},
    workload::Workload,
};
use crate::api::{
    GameServer,
    sizing::{CPU, MEMORY},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
    Any,
}

pub struct Question<'a> {
    pub server: &'a Workload,
    pub servers: u64,
    /// What else runs on the nodes that it selects.
    pub daemons: &'a [Workload],
    pub prices: &'a Prices,
    /// Without it, amd64 unless the template chooses.
    pub arch: Option<Arch>,
    pub allows_burstable: bool,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Fit<'a> {
    pub name: &'a str,
    pub servers_per_node: u64,
    /// Everything that leaves no room for one more.
    pub limited_by: Vec<&'a str>,
    pub nodes: u64,
    /// The share of the nodes that no server requests, averaged over CPU, memory and any accelerators.
    pub waste: f64,
    pub price_per_node_hour: Option<f64>,
    pub cost_per_server_hour: Option<f64>,
    pub cost_per_hour: Option<f64>,
    #[serde(skip)]
    pub machine: &'a Machine,
    /// The requirements that it meets.
    #[serde(skip)]
    pub term: &'a [Requirement],
}

/// How many of this server have host ports on one node. `pools` are the names and sizes of the port pools.
pub fn room_by_ports(server: &GameServer, pools: &BTreeMap<&str, usize>) -> Option<u64> {
    let mut demand = BTreeMap::<&str, usize>::new();
    server.port_demand().into_iter().for_each(|(pool, ports)| *demand.entry(pool).or_default() += ports);
    let by_pool = demand.into_iter().map(|(pool, ports)| (pools.get(pool).unwrap_or(&0) / ports) as u64);
    // Before any are assigned, a server holds only the ports that are the same for all.
    by_pool.chain((!server.held_ports().is_empty()).then_some(1)).min()
}

impl Fit<'_> {
    /// It is of a previous generation, and the template does not ask for it.
    pub fn is_outdated(&self) -> bool {
        let is_picked = self.term.iter().any(|it| it.picks_by("family") || it.picks_by("generation"));
        self.machine.is_previous_generation && !is_picked
    }
}

impl<'a> Question<'a> {
    /// The best first: by cost where there is a price, and then by waste, with previous generations last.
    /// If nothing fits, the error says why.
    pub fn answer(&self, machines: &'a [Machine]) -> anyhow::Result<Vec<Fit<'a>>> {
        let (mut fits, mut obstacles) = (Vec::new(), BTreeMap::<String, usize>::new());
        for machine in machines {
            match self.fit(machine) {
                Ok(fit) => fits.push(fit),
                Err(obstacle) => *obstacles.entry(obstacle).or_default() += 1,
            }
        }
        if fits.is_empty() {
            let mut obstacles: Vec<_> = obstacles.into_iter().collect();
            obstacles.sort_by_key(|(_, count)| Reverse(*count));
            let lines = obstacles.into_iter().map(|(obstacle, count)| format!("{count:>6}  {obstacle}"));
            bail!(
                "none of the {} machines can run this server:\n{}",
                machines.len(),
                lines.collect::<Vec<_>>().join("\n")
            );
        }
        // Real nodes of one type differ a little. The one with the least room stands for them all.
        fits.sort_by_key(|fit| (fit.name, fit.servers_per_node));
        fits.dedup_by_key(|fit| fit.name);
        let generation = [label::INSTANCE_PREFIX, "generation"].concat();
        // Rounded, so that a type and its double tie, and the smaller wins: an empty node goes sooner.
        let rank = |fit: &Fit| {
            let rounded = |number: f64| (number * 1e9).round().to_bits();
            let generation = fit.machine.label(&generation).and_then(|it| it.parse::<u8>().ok());
            let cost = rounded(fit.cost_per_server_hour.unwrap_or(f64::INFINITY));
            (
                cost,
                fit.cost_per_hour.is_none() && fit.is_outdated(),
                rounded(fit.waste),
                fit.servers_per_node,
                Reverse(generation),
            )
        };
        fits.sort_by_cached_key(rank);
        Ok(fits)
    }

    fn fit(&self, machine: &'a Machine) -> Result<Fit<'a>, String> {
        let term = self.term_for(machine)?;
        let mut taken = Amounts::new();
        for daemon in self.daemons {
            if daemon.terms.iter().any(|its| its.iter().all(|requirement| requirement.is_met_in(machine, term))) {
                add(&mut taken, &daemon.requests);
            }
        }
        let by_resource = self.server.requests.iter().map(|(resource, each)| {
            (resource.as_str(), amount(&machine.allocatable, resource).saturating_sub(amount(&taken, resource)) / each)
        });
        let room: Vec<_> = by_resource.chain(self.server.ceilings.iter().copied()).collect();
        let servers_per_node = room.iter().map(|(_, room)| *room).min().unwrap_or_default();
        let limited_by: Vec<_> = room.iter().filter(|(_, room)| *room == servers_per_node).map(|(by, _)| *by).collect();
        if servers_per_node == 0 {
            return Err(format!("too little {}", limited_by.join(" and ")));
        }
        let nodes = self.servers.div_ceil(servers_per_node);
        let used = |(resource, size): (&String, &u64)| {
            float(self.servers) * float(amount(&self.server.requests, resource)) / (float(nodes) * float(*size))
        };
        let used = machine.size.iter().map(used).map(|share| share.min(1.0)).sum::<f64>();
        let price = self.prices.get(&machine.name.to_ascii_lowercase()).copied();
        Ok(Fit {
            name: &machine.name,
            servers_per_node,
            limited_by,
            nodes,
            waste: 1.0 - used / float(machine.size.len().max(1) as u64),
            price_per_node_hour: price,
            cost_per_server_hour: price.map(|price| price * float(nodes) / float(self.servers)),
            cost_per_hour: price.map(|price| price * float(nodes)),
            machine,
            term,
        })
    }

    fn term_for(&self, machine: &Machine) -> Result<&'a [Requirement], String> {
        if !machine.is_real && machine.label(label::OS).is_none() {
            return Err("cannot run the AMI family".into());
        }
        if [CPU, MEMORY].iter().any(|resource| amount(&machine.capacity, resource) == 0) {
            return Err("report no CPU or no memory".into());
        }
        if let Some(taint) = machine.taints.iter().find(|taint| repels(taint, &self.server.tolerations)) {
            return Err(format!("have the taint {}", taint.key));
        }
        let mut obstacle = None;
        for term in &self.server.terms {
            match self.obstacle(term, machine) {
                None => return Ok(term),
                found => obstacle = obstacle.or(found),
            }
        }
        Err(obstacle.unwrap_or_default())
    }

    fn obstacle(&self, term: &[Requirement], machine: &Machine) -> Option<String> {
        if let Some(unmet) = term.iter().find(|requirement| requirement.is_met_by(machine) == Some(false)) {
            return Some(format!("do not meet {unmet}"));
        }
        let picks_by = |labels: [&str; 2]| term.iter().any(|it| labels.iter().any(|label| it.picks_by(label)));
        let chooses_arch = || {
            picks_by(["family", "cpu-manufacturer"])
                || term.iter().any(|it| it.decided_by.as_deref() == Some(label::ARCH))
        };
        let wanted = match self.arch {
            Some(Arch::Any) => None,
            None if chooses_arch() => None,
            Some(Arch::Amd64) | None => Some("amd64"),
            Some(Arch::Arm64) => Some("arm64"),
        };
        if let Some((arch, _)) = machine.label(label::ARCH).zip(wanted).filter(|(arch, wanted)| arch != wanted) {
            Some(format!("are {arch} (see --arch)"))
        } else if machine.is_burstable && !self.allows_burstable && !picks_by(["family", "category"]) {
            Some("are burstable (see --burstable)".into())
        } else {
            None
        }
    }
}
