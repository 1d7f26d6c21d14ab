//! The spec of a Fleet, and of a server.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::{is_empty, take};
use crate::{
    api::{names::annotation, ports::DEFAULT_POOL},
    manifest::{Remark, abridged, path_to, set},
};

pub const EVICTION_LABEL: &str = "agones.dev/safe-to-evict";
pub const AGONES_ACCOUNT: &str = "agones-sdk";
/// The fields that Agones has and we lack. Go writes some of them as null.
pub const NOT_OURS: [&str; 9] = [
    "priorities",
    "allocationOverflow",
    "players",
    "range",
    "logLevel",
    "creationTimestamp",
    "generateName",
    "finalizers",
    "ownerReferences",
];

pub struct Context<'a> {
    pub notes: &'a mut Vec<Remark>,
    /// The port pools that a note has been made of. One for each is enough.
    pub pools: &'a mut HashSet<String>,
    /// The object was read from a cluster, so it holds the ports that Agones assigned.
    pub was_stored: bool,
}

impl Context<'_> {
    fn note(&mut self, path: &str, field: &str, message: impl Into<String>) {
        self.notes.push(Remark::new(path_to(path, field), message));
    }

    fn leave_out(&mut self, parent: &mut Value, path: &str, field: &str, why: &str) {
        if take(parent, field).is_some_and(|value| !is_empty(&value)) {
            self.note(path, field, format!("left out: {why}"));
        }
    }

    pub fn fleet(&mut self, spec: &mut Value) {
        unset(spec, &["/scheduling", "/strategy/type"]);
        if is_empty(&spec["strategy"]) {
            take(spec, "strategy");
        }
        scheduling(spec);
        let why = format!("scale-down goes by the annotation {}, which a game can set", annotation::DELETION_COST);
        self.leave_out(spec, "spec", "priorities", &why);
        let why = format!(
            "a surplus server is no longer allocated, and its game sees the annotation {}",
            annotation::NOT_IN_SERVICE
        );
        self.leave_out(spec, "spec", "allocationOverflow", &why);
        if let Some(metadata) = spec.pointer_mut("/template/metadata") {
            for field in ["generateName", "finalizers", "ownerReferences"] {
                self.leave_out(metadata, "spec.template.metadata", field, "a server takes only labels and annotations");
            }
        }
        if let Some(server) = spec.pointer_mut("/template/spec").filter(|server| server.is_object()) {
            self.server(server, "spec.template.spec");
        }
    }

    pub fn server(&mut self, spec: &mut Value, path: &str) {
        set(spec, &["sdk"], "Agones");
        unset(spec, &["/scheduling", "/container", "/eviction/safe"]);
        unset(spec, &["/sdkServer/logLevel", "/sdkServer/grpcPort", "/sdkServer/httpPort"]);
        scheduling(spec);
        // Agones takes the only container, whatever the field says.
        if spec["template"]["spec"]["containers"].as_array().is_some_and(|containers| containers.len() == 1) {
            take(spec, "container");
        }
        if let Some(Value::Array(ports)) = spec.get_mut("ports") {
            let twins = if self.was_stored { join_pairs(ports) } else { HashSet::new() };
            for (index, mut port) in std::mem::take(ports).into_iter().enumerate().filter(|(it, _)| !twins.contains(it))
            {
                self.port(&mut port, &format!("{path}.ports[{index}]"));
                ports.push(port);
            }
        }
        self.health(spec, path);
        self.eviction(spec, path);
        self.leave_out(spec, path, "players", "the alpha player calls answer UNIMPLEMENTED; use a list");
        if let Some(settings) = spec.get_mut("sdkServer")
            && take(settings, "logLevel").is_some_and(|level| level != "Info")
        {
            self.note(&path_to(path, "sdkServer"), "logLevel", "left out: the sidecar logs at one level");
        }
        if let Some(pod) = spec.pointer_mut("/template/spec") {
            for field in ["serviceAccountName", "serviceAccount"] {
                if pod[field] == AGONES_ACCOUNT {
                    self.leave_out(
                        pod,
                        &format!("{path}.template.spec"),
                        field,
                        "the sidecar gets an account from Flattop",
                    );
                }
            }
        }
        for field in ["health", "sdkServer", "eviction"] {
            if is_empty(&spec[field]) {
                take(spec, field);
            }
        }
    }

    fn port(&mut self, port: &mut Value, path: &str) {
        let Value::Object(fields) = port else { return };
        fields.retain(|_, value| !is_unset(value));
        // Without a policy, Flattop would wait for a load balancer.
        let policy = fields.entry("portPolicy").or_insert(json!("Dynamic")).clone();
        let is_pooled = policy == "Dynamic" || policy == "Passthrough";
        if self.was_stored && is_pooled {
            fields.retain(|key, _| key != "hostPort" && (key != "containerPort" || policy == "Dynamic"));
        }
        if policy == "None" {
            self.leave_out(port, path, "hostPort", "the policy None opens no host port");
        }
        let range = take(port, "range").filter(|range| range != DEFAULT_POOL);
        match range {
            Some(_) if !is_pooled => self.note(path, "range", "left out: this policy takes no port from a pool"),
            Some(range) => {
                if let Some(name) = range.as_str().map(abridged).filter(|name| self.pools.insert(name.clone())) {
                    self.note(path, "range", format!("the controller needs FLATTOP_PORT_POOLS={name}=FIRST-LAST"));
                }
                set(port, &["pool"], range);
            }
            None if is_pooled && self.pools.insert(DEFAULT_POOL.into()) => {
                let message =
                    "host ports come from 10000-20000, not 7000-8000: open them in the firewall, or set FLATTOP_PORTS";
                self.notes.push(Remark::new(path, message));
            }
            None => {}
        }
    }

    fn health(&mut self, spec: &mut Value, path: &str) {
        if let Some(Value::Object(health)) = spec.get_mut("health") {
            health.retain(|_, value| value.as_i64().is_none_or(|number| number > 0));
        }
        let containers = spec["template"]["spec"]["containers"].as_array().into_iter().flatten();
        let game = containers.enumerate().find(|(_, it)| spec.get("container").is_none_or(|name| *name == it["name"]));
        // Agones never starts to count the pings of such a game, so it may send none.
        if let Some((index, _)) = game.filter(|(_, game)| game["livenessProbe"].is_object())
            && spec["health"]["disabled"] != true
            && spec.get("health").is_none_or(Value::is_object)
        {
            set(spec, &["health", "disabled"], true);
            let message = "health.disabled is now true, because Agones checks no pings beside a probe";
            self.note(&format!("{path}.template.spec.containers[{index}]"), "livenessProbe", message);
        }
    }

    /// In Agones the pod's own marks win over `eviction.safe`. Flattop writes the marks, from that field alone.
    fn eviction(&mut self, spec: &mut Value, path: &str) {
        let Some(metadata) = spec.pointer("/template/metadata") else { return };
        let mark = |place: &str, key: &str| metadata[place][key].as_str().map(|value| value == "true");
        let (annotated, labelled) = (mark("annotations", annotation::SAFE_TO_EVICT), mark("labels", EVICTION_LABEL));
        let given = match spec["eviction"]["safe"].as_str() {
            Some(given @ ("Never" | "OnUpgrade" | "Always")) => given,
            None if spec.get("eviction").is_none_or(|eviction| *eviction == json!({})) => "Never",
            _ => return,
        };
        let given = if annotated == Some(true) { "Always" } else { given };
        let safe = match (annotated.unwrap_or(given == "Always"), labelled.unwrap_or(given != "Never")) {
            _ if annotated.is_none() && labelled.is_none() => return,
            (true, true) => "Always",
            (false, true) => "OnUpgrade",
            (_, false) => "Never",
        };
        set(spec, &["eviction", "safe"], safe);
        for (place, key) in [("annotations", annotation::SAFE_TO_EVICT), ("labels", EVICTION_LABEL)] {
            if let Some(marks) = spec.pointer_mut(&format!("/template/metadata/{place}"))
                && take(marks, key).is_some()
            {
                self.note(&format!("{path}.template.metadata.{place}"), key, format!("became eviction.safe: {safe}"));
            }
        }
    }
}

/// Go writes these for what is not set.
fn is_unset(value: &Value) -> bool {
    *value == 0 || *value == ""
}

fn unset(spec: &mut Value, pointers: &[&str]) {
    for (parent, field) in pointers.iter().filter_map(|pointer| pointer.rsplit_once('/')) {
        if let Some(parent) = spec.pointer_mut(parent).filter(|parent| is_unset(&parent[field])) {
            take(parent, field);
        }
    }
}

/// Agones stores a TCPUDP port as `NAME-tcp` and `NAME-udp`, alike in all else. This makes the first of each such pair
/// the TCPUDP port again, and gives the places of the others.
fn join_pairs(ports: &mut [Value]) -> HashSet<usize> {
    let joined = |port: &Value, suffix: &str, protocol: &str| {
        let name = port["name"].as_str()?.strip_suffix(suffix)?;
        let mut joined = (port["protocol"] == protocol && port["hostPort"].as_u64()? > 0).then(|| port.clone())?;
        set(&mut joined, &["name"], name);
        set(&mut joined, &["protocol"], "TCPUDP");
        Some(joined)
    };
    let mut halves: HashMap<_, _> =
        ports.iter().enumerate().filter_map(|(index, port)| Some((joined(port, "-udp", "UDP")?, index))).collect();
    let mut twins = HashSet::new();
    for port in ports {
        if let Some((whole, twin)) = joined(port, "-tcp", "TCP").and_then(|whole| halves.remove_entry(&whole)) {
            *port = whole;
            twins.insert(twin);
        }
    }
    twins
}

/// Distributed adds no affinity and removes the oldest first, which is Default, not LeastAllocated.
fn scheduling(spec: &mut Value) {
    match spec["scheduling"].as_str() {
        Some("Packed") => set(spec, &["scheduling"], "MostAllocated"),
        Some("Distributed") => set(spec, &["scheduling"], "Default"),
        _ => {}
    }
}
