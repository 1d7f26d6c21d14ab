//! What `top` knows: the watched objects, and the allocations of the last minute.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    api::{GameServer, Key, Node, Object, Squad, stage::Stage},
    cache::store::{Change, Store},
    cli::{
        rollout::progress::{Progress, State},
        status::{
            nodes,
            report::{Stages, squad_causes},
        },
    },
    cluster::watch::Event,
};

pub const WINDOW: usize = 60;

#[derive(Default)]
pub struct Board {
    pub squads: Store<Squad>,
    pub nodes: Store<Node>,
    servers: Store<GameServer>,
    /// By second, and then by Squad.
    allocations: BTreeMap<i64, HashMap<Key, u64>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary<'a> {
    pub squads: Vec<SquadRow>,
    pub nodes: Vec<nodes::Row<'a>>,
    /// For each second of the last minute, oldest first.
    #[serde(skip)]
    pub allocations: Vec<u64>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SquadRow {
    pub namespace: String,
    /// Empty for the servers of no Squad.
    pub name: String,
    pub desired_replicas: Option<u32>,
    pub states: Stages,
    pub allocations_last_minute: u64,
    pub rollout: Option<State>,
    pub problem: Option<String>,
}

impl Board {
    pub fn is_synced(&self) -> bool {
        self.squads.has_listed("") && self.servers.has_listed("")
    }

    pub fn apply(&mut self, event: Event<GameServer>, now: Timestamp) {
        for Change { old, new } in self.servers.apply("", event) {
            let Some(new) = new else { continue };
            // Of a server that is seen for the first time, only the start of its present match is known.
            let (time, count) = match (old, new.match_began()) {
                (Some(old), _) => (now, new.allocations_since(&old)),
                (None, began) => (began.unwrap_or(now).min(now), began.is_some().into()),
            };
            if count > 0 {
                *self.allocations.entry(time.as_second()).or_default().entry(squad_of(&new)).or_default() +=
                    count as u64;
            }
        }
        while self.allocations.first_key_value().is_some_and(|(second, _)| *second < *last_minute(now).start()) {
            self.allocations.pop_first();
        }
    }

    pub fn summary(&self, now: Timestamp) -> Summary<'_> {
        let mut nodes = nodes::rows(self.nodes.iter().map(AsRef::as_ref), self.servers.iter().map(AsRef::as_ref));
        nodes.sort_by_key(|it| (std::cmp::Reverse((it.verdict, it.tally.live, it.tally.servers)), it.name));
        let verdicts: HashMap<_, _> = nodes.iter().map(|node| (node.name, node.verdict)).collect();
        let mut squads: BTreeMap<_, _> = self.squads.iter().map(|squad| (squad.key(), SquadRow::of(squad))).collect();
        for server in self.servers.iter() {
            let verdict = verdicts.get(server.status().node_name.as_str()).copied().unwrap_or_default();
            *row(&mut squads, squad_of(server)).states.entry(Stage::of(server, verdict)).or_default() += 1;
        }
        for (squad, count) in self.allocations.range(last_minute(now)).flat_map(|(_, counts)| counts) {
            row(&mut squads, squad.clone()).allocations_last_minute += count;
        }
        let in_second = |second| self.allocations.get(&second).map_or(0, |counts| counts.values().sum());
        Summary {
            squads: squads.into_values().collect(),
            nodes,
            allocations: last_minute(now).map(in_second).collect(),
        }
    }
}

#[expect(clippy::cast_possible_wrap, reason = "it is a small constant")]
fn last_minute(now: Timestamp) -> std::ops::RangeInclusive<i64> {
    now.as_second() - (WINDOW as i64 - 1)..=now.as_second()
}

fn squad_of(server: &GameServer) -> Key {
    Key::new(server.ns(), server.squad_name().unwrap_or_default())
}

fn row(rows: &mut BTreeMap<Key, SquadRow>, squad: Key) -> &mut SquadRow {
    let blank =
        |key: &Key| SquadRow { namespace: key.namespace.clone(), name: key.name.clone(), ..SquadRow::default() };
    rows.entry(squad).or_insert_with_key(blank)
}

impl SquadRow {
    fn of(squad: &Squad) -> Self {
        let progress = Progress::of(squad);
        let cause = squad_causes(squad).into_iter().next().map(|it| format!("{}: {}", it.reason, it.message));
        Self {
            namespace: squad.ns().into(),
            name: squad.name().into(),
            desired_replicas: Some(progress.desired_replicas),
            rollout: Some(progress.state),
            problem: cause.or((progress.state == State::Failed).then_some(progress.message)),
            ..Self::default()
        }
    }
}
