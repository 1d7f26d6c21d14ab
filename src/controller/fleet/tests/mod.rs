//! The fleet's planners, driven through a cluster in which every write lands at once.

mod autoscale;
mod nodes;
mod properties;
mod rollouts;
mod scaling;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use serde_json::{Value, json};

use super::plan::{Fate, Memory, Snapshot, plan};
use crate::{
    api::{
        Condition, GameServer, GameServerSet, Object, Squad,
        condition::stored_time,
        names::annotation,
        server::{Exit, State, Withdrawal},
        verdict::Verdict,
    },
    controller::set::member,
    fixtures::{self, at, pod_template},
};

struct World {
    squad: Squad,
    sets: Vec<GameServerSet>,
    servers: Vec<GameServer>,
    nodes: HashMap<String, (Verdict, usize)>,
    memory: Memory,
    now: i64,
    waiting: u32,
    /// How many servers have ever been made.
    made: usize,
    share_of_matches: Option<f32>,
    notices: Vec<String>,
}

fn image_of(server: &GameServer) -> String {
    server.spec.template.draft().unwrap().spec.containers.remove(0).image
}

impl World {
    /// A Squad whose servers are all Ready.
    fn new(spec: Value) -> Self {
        let mut world = Self {
            squad: fixtures::squad(spec),
            sets: Vec::new(),
            servers: Vec::new(),
            nodes: HashMap::new(),
            memory: Memory::default(),
            now: 0,
            waiting: 0,
            made: 0,
            share_of_matches: None,
            notices: Vec::new(),
        };
        world.run();
        world
    }

    #[expect(clippy::needless_pass_by_value, reason = "callers write json! in place")]
    fn edit(&mut self, spec: Value) -> &mut Self {
        self.squad = fixtures::merged(json!(self.squad), &json!({"spec": spec}));
        self
    }

    fn ship(&mut self, image: &str) -> &mut Self {
        self.edit(json!({"template": {"spec": {"template": pod_template(image)}}}))
    }

    fn members(&self, set: &GameServerSet) -> Vec<Arc<GameServer>> {
        self.servers.iter().filter(|server| server.is_controlled_by(set)).cloned().map(Arc::new).collect()
    }

    /// One pass, which must not end a live server. Returns whether it changed anything.
    fn pass(&mut self) -> bool {
        let before = (self.squad.clone(), self.sets.clone(), self.servers.clone());
        let mut nodes = self.nodes.clone();
        for node in self.servers.iter().map(|server| &server.status().node_name).filter(|node| !node.is_empty()) {
            nodes.entry(node.clone()).or_default().1 += 1;
        }
        let sets = self.sets.iter().map(|set| (Arc::new(set.clone()), self.members(set))).collect();
        let snapshot =
            Snapshot { squad: Some(Arc::new(self.squad.clone())), sets, nodes: Arc::new(nodes), waiting: self.waiting };
        let plan = plan(&snapshot, &mut self.memory, at(self.now));
        if let Some((squad, notice)) = plan.amendment {
            self.squad = squad;
            self.notices.extend(notice.map(|notice| notice.reason));
        } else if let Some(mut set) = plan.new_set {
            assert!(self.sets.iter().all(|other| other.name() != set.name()));
            set.metadata.uid = Some(format!("uid-{}-{}", set.name(), set.revision()));
            set.metadata.creation_timestamp = Some(stored_time(at(self.now)));
            self.sets.push(set);
        } else {
            (self.squad, self.share_of_matches) = (plan.squad.unwrap(), plan.share_of_matches);
            self.sets.clear();
            for set in plan.sets {
                self.carry_out(set);
            }
        }
        before != (self.squad.clone(), self.sets.clone(), self.servers.clone())
    }

    fn carry_out(&mut self, super::SetPlan { wanted, actions, fate, .. }: super::SetPlan) {
        for doomed in &actions.delete {
            assert!(!doomed.is_live(), "a live server was deleted: {doomed:#?}");
            self.servers.retain(|server| server.name() != doomed.name());
        }
        for (_, edited) in actions.edit {
            *self.server(edited.name()) = edited.clone();
        }
        for _ in 0..actions.create {
            self.made += 1;
            self.servers.push(member::build(&wanted).edited(|server| {
                server.metadata.name = Some(format!("gs-{:03}", self.made));
                server.metadata.creation_timestamp = Some(stored_time(at(self.now)));
            }));
        }
        assert!(fate == Fate::Keep || self.members(&wanted).is_empty());
        self.sets.extend((fate == Fate::Keep).then_some(wanted));
    }

    /// Passes until nothing changes, while no pod does anything.
    fn settle(&mut self) -> &mut Self {
        assert!((0..50).any(|_| !self.pass()), "the fleet does not settle: {}", self.summary());
        self
    }

    /// What the kubelet and the server controller would do to one server. An image named `broken` crashes.
    fn advance(&mut self, position: usize) {
        let (now, server) = (at(self.now), &mut self.servers[position]);
        let is_updating = server.is_chosen_for_update() && !server.is_live();
        if is_updating {
            server.annotate(annotation::UPDATING, false);
            server.lift(Withdrawal::InplaceUpdate);
            server.status = None;
        } else if server.status().state == State::Starting && image_of(server) == "broken" {
            crash(server, now);
        } else if server.status().state == State::Starting {
            fixtures::start(server, "node-a", now);
        } else if !server.is_stopped() && server.is_withdrawn_for(Withdrawal::ScaleDown) && !server.is_live() {
            server.status_mut().state = State::Exited;
        }
    }

    fn boot(&mut self) -> &mut Self {
        (0..self.servers.len()).for_each(|position| self.advance(position));
        self
    }

    /// Lets ten seconds go by.
    fn step(&mut self) -> &mut Self {
        self.settle().boot().now += 10;
        self.settle()
    }

    /// Until only an edit or a player could change anything.
    fn run(&mut self) -> &mut Self {
        let is_quiet = |_| {
            let before = self.settle().servers.clone();
            self.step().servers == before
        };
        assert!((0..100).any(is_quiet), "the fleet does not come to rest: {}", self.summary());
        self
    }

    fn server(&mut self, name: &str) -> &mut GameServer {
        self.servers.iter_mut().find(|server| server.name() == name).unwrap()
    }

    fn names(&self) -> Vec<&str> {
        self.servers.iter().map(Object::name).collect()
    }

    fn allocate(&mut self, count: usize) -> &mut Self {
        let available: Vec<_> = self.servers.iter_mut().filter(|server| server.is_available()).take(count).collect();
        assert_eq!(available.len(), count);
        available.into_iter().for_each(fixtures::allocate);
        self
    }

    fn end_matches(&mut self) -> &mut Self {
        self.servers.iter_mut().for_each(|server| server.spec.session = None);
        self
    }

    fn count(&self, test: impl Fn(&GameServer) -> bool) -> usize {
        self.servers.iter().filter(|server| test(server)).count()
    }

    /// For each image, how many servers are in each state, such as `game:1 2 ready 1 told; game:2 3 starting`.
    fn summary(&self) -> String {
        let mut images: BTreeMap<String, BTreeMap<&str, usize>> = BTreeMap::new();
        for server in &self.servers {
            let state = match () {
                () if server.is_stopped() => "stopped",
                () if server.is_out_of_service() => "told",
                () if server.spec.session.is_some() => "busy",
                () if server.is_available() => "ready",
                () => "starting",
            };
            *images.entry(image_of(server)).or_default().entry(state).or_default() += 1;
        }
        let line = |(image, states): (String, BTreeMap<_, _>)| {
            states.iter().fold(image, |line, (state, count)| format!("{line} {count} {state}"))
        };
        images.into_iter().map(line).collect::<Vec<_>>().join("; ")
    }

    fn condition(&self, name: &str) -> Option<&Condition> {
        self.squad.status.as_ref()?.conditions.get(name)
    }

    fn holds(&self, name: &str) -> bool {
        self.condition(name).is_some_and(Condition::is_true)
    }
}

fn crash(server: &mut GameServer, now: jiff::Timestamp) {
    let exit = Exit { exit_code: 3, message: "cannot load the map".into(), ..Exit::default() };
    let status = server.status_mut();
    status.conditions.set(Condition::new("PodReady", false).because("GameExited", exit.to_string()), now);
    (status.state, status.last_exit) = (State::Failed, Some(exit));
    server.refresh_ready(now);
}
