//! Holds the controller to its promises. It reads raw objects and what callers were told, and none of Flattop's rules.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::api::Objects;

#[derive(Default)]
pub struct Referee {
    pub fouls: Vec<String>,
    /// By server: the request that its players came with, and the image that they are on.
    matches: BTreeMap<String, (String, Value)>,
    ended: BTreeSet<String>,
    /// Servers that the world has taken away, which is no fault of the controller's.
    pub lost: BTreeSet<String>,
    /// The most servers that one set can have a reason to run.
    pub ceiling: usize,
    /// With no write in doubt, the pool has no excuse for sharing a number.
    pub ports_are_exact: bool,
}

fn find<'a>(objects: &'a Objects, kind: &str, name: &str) -> &'a Value {
    objects.get(kind).and_then(|all| all.get(name)).unwrap_or(&Value::Null)
}

fn servers(objects: &Objects) -> impl Iterator<Item = &Value> {
    objects.get("gameservers").into_iter().flat_map(BTreeMap::values)
}

pub fn is_running(server: &Value) -> bool {
    server.is_object()
        && server["metadata"]["deletionTimestamp"].is_null()
        && !matches!(server["status"]["state"].as_str(), Some("Failed" | "Exited"))
}

impl Referee {
    pub fn begin(&mut self, server: &str, request: &str, objects: &Objects) {
        if let Some((other, _)) = self
            .matches
            .iter()
            .find(|(other, (id, _))| id == request && *other != server && !self.lost.contains(*other))
        {
            self.fouls.push(format!("the request {request} was given both {other} and {server}"));
        }
        let image = find(objects, "pods", server)["spec"]["containers"][0]["image"].clone();
        if self.matches.insert(server.into(), (request.into(), image)).is_some_and(|(earlier, _)| earlier != request) {
            self.fouls.push(format!("{server} was handed out twice"));
        }
        self.inspect(objects);
    }

    pub fn end(&mut self, server: &str) {
        self.ended.extend(self.matches.remove(server).map(|(request, _)| request));
    }

    pub fn has_ended(&self, request: &str) -> bool {
        self.ended.contains(request)
    }

    pub fn playing(&self) -> Vec<String> {
        self.matches.keys().cloned().collect()
    }

    pub fn inspect(&mut self, objects: &Objects) {
        for (name, (request, image)) in self.matches.iter().filter(|(name, _)| !self.lost.contains(*name)) {
            let (server, pod) = (find(objects, "gameservers", name), find(objects, "pods", name));
            let has_session = server["spec"]["session"]["requestIds"]
                .as_array()
                .is_some_and(|ids| ids.iter().any(|id| id == request));
            let foul = match () {
                () if !is_running(server) || !is_running(pod) => "was ended",
                () if pod["spec"]["containers"][0]["image"] != *image => "was restarted",
                () if !has_session => "lost its session",
                () if pod["metadata"]["labels"]["carrier.ocgi.dev/protected"] != "true" => "can be evicted",
                () => continue,
            };
            self.fouls.push(format!("the match on {name} {foul}"));
        }
    }

    pub fn deletes(&mut self, kind: &str, object: &Value) {
        if kind == "gameservers" && is_running(object) && object["spec"]["session"].is_object() {
            self.fouls.push(format!("{} was deleted with a session", object["metadata"]["name"]));
        }
    }

    pub fn creates(&mut self, kind: &str, new: &Value, objects: &Objects) {
        if kind != "gameservers" {
            return;
        }
        let owner = |server: &Value| server["metadata"]["ownerReferences"][0]["uid"].clone();
        if servers(objects).filter(|server| is_running(server) && owner(server) == owner(new)).count() >= self.ceiling {
            self.fouls.push(format!("{} is one server too many", new["metadata"]["name"]));
        }
        if self.ports_are_exact
            && servers(objects).any(|server| server["spec"]["assignedPorts"] == new["spec"]["assignedPorts"])
        {
            self.fouls.push(format!("{} was given a port that is held", new["metadata"]["name"]));
        }
    }
}
