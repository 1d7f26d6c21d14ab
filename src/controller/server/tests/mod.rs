mod lifecycle;
mod nodes;
mod pods;
mod services;

use serde_json::{Value, json};

use super::{
    drain::Surroundings,
    plan::{Observed, Step, plan},
    pod,
};
use crate::{
    api::{GameServer, Node, Pod, Squad, ports::PortRange, service::Service},
    cache::ports::PortPool,
    controller::setback::Setback,
    fixtures::{self, at},
};

/// A server, its pod and its node, with the controller's writes to the server applied as they are planned.
struct Case {
    server: GameServer,
    manifest: Value,
    pod: Option<Pod>,
    service: Option<Service>,
    setback: Option<Setback>,
    node: Option<Node>,
    squad: Option<Squad>,
    surplus_at: Option<jiff::Timestamp>,
    now: i64,
    /// Each version of the server that was stored on the way.
    history: Vec<GameServer>,
}

impl Case {
    /// Up to the creation of the pod.
    fn applied(spec: Value) -> Self {
        let mut server = fixtures::server(spec);
        server.adopt();
        PortPool::new(PortRange { min_port: 10000, max_port: 20000 }).assign(&mut server).unwrap();
        let manifest = pod::build(&server, "flattop:test").unwrap().manifest;
        Self {
            server,
            manifest,
            pod: None,
            service: None,
            setback: None,
            node: Some(fixtures::node(json!({}))),
            squad: None,
            surplus_at: None,
            now: 0,
            history: Vec::new(),
        }
    }

    fn running(spec: Value) -> Self {
        let mut case = Self::applied(spec);
        case.report(json!({}));
        case
    }

    /// The kubelet reports a ready pod, but for `patch`.
    #[expect(clippy::needless_pass_by_value, reason = "callers write json! in place")]
    fn report(&mut self, patch: Value) -> Step {
        self.pod = Some(fixtures::ready_pod(&self.manifest, &patch));
        self.settle()
    }

    /// The first step that is not a write to the server.
    fn settle(&mut self) -> Step {
        for _ in 0..10 {
            let (node, squad) = (self.node.as_ref(), self.squad.as_ref());
            let surroundings = Surroundings {
                node,
                judgement: node.map(Node::judge).unwrap_or_default(),
                squad,
                surplus_at: self.surplus_at,
            };
            let observed = Observed {
                server: &self.server,
                pod: self.pod.as_ref(),
                service: self.service.as_ref(),
                surroundings,
                setback: self.setback.as_ref(),
            };
            match plan(&observed, at(self.now)) {
                Step::Save(next) | Step::SaveStatus(next) | Step::ConfirmLoss(_, next) => self.server = *next,
                step => return step,
            }
            self.history.push(self.server.clone());
        }
        panic!("the server does not settle: {:#?}", self.server);
    }

    fn status(&self) -> Value {
        json!(self.server.status())
    }

    fn why_not_ready(&self) -> &str {
        &self.server.conditions().denied("Ready").unwrap().reason
    }
}
