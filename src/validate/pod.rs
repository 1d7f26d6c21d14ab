//! Slips in a pod template that its types allow, and that Kubernetes refuses only when the pod is made.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    metadata::not_a_dns_label,
    schema::{not_among, quantity},
};
use crate::manifest::{Remark, path_to};

const RESTART_POLICIES: &[&str] = &["Always", "OnFailure", "Never"];

pub fn check(spec: &Value, path: &str) -> Vec<Remark> {
    let mut remarks = Vec::new();
    remarks.extend(choice(spec, path, "restartPolicy", RESTART_POLICIES));
    remarks.extend(choice(spec, path, "dnsPolicy", &["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"]));
    for (path, toleration) in entries(spec, path, "tolerations") {
        remarks.extend(choice(toleration, &path, "operator", &["Equal", "Exists"]));
        remarks.extend(choice(toleration, &path, "effect", &["NoSchedule", "PreferNoSchedule", "NoExecute"]));
    }
    let containers = || entries(spec, path, "containers").chain(entries(spec, path, "initContainers"));
    unique_names(containers(), &mut remarks);
    let volumes = unique_names(entries(spec, path, "volumes"), &mut remarks);
    for (path, container) in containers() {
        if container["image"].is_null() {
            remarks.push(Remark::new(path_to(&path, "image"), "is required"));
        }
        remarks.extend(choice(container, &path, "imagePullPolicy", &["Always", "IfNotPresent", "Never"]));
        remarks.extend(choice(container, &path, "restartPolicy", RESTART_POLICIES));
        for (path, port) in entries(container, &path, "ports") {
            remarks.extend(choice(port, &path, "protocol", &["TCP", "UDP", "SCTP"]));
            for (field, least) in [("containerPort", 1), ("hostPort", 0)] {
                if port[field].as_i64().is_some_and(|number| !(least..=65535).contains(&number)) {
                    remarks.push(Remark::new(path_to(&path, field), "must be from 1 to 65535"));
                }
            }
        }
        for (path, mount) in entries(container, &path, "volumeMounts") {
            if mount["name"].as_str().is_some_and(|name| !volumes.contains(name)) {
                remarks.push(Remark::new(path_to(&path, "name"), "must name one of the pod's volumes"));
            }
        }
        let resources = &container["resources"];
        for (resource, request) in resources["requests"].as_object().into_iter().flatten() {
            if quantity(&resources["limits"][resource]).is_some_and(|limit| quantity(request) > Some(limit)) {
                let field = path_to(&format!("{path}.resources.requests"), resource);
                remarks.push(Remark::new(field, "must not be above its limit"));
            }
        }
    }
    remarks
}

/// The items of a list, each with its path.
pub fn entries<'a>(parent: &'a Value, path: &str, list: &str) -> impl Iterator<Item = (String, &'a Value)> + use<'a> {
    let path = path_to(path, list);
    parent[list]
        .as_array()
        .into_iter()
        .flatten()
        .enumerate()
        .map(move |(index, item)| (format!("{path}[{index}]"), item))
}

/// An empty string asks for the default.
fn choice(parent: &Value, path: &str, field: &str, choices: &[&str]) -> Option<Remark> {
    let given = parent[field].as_str().filter(|text| !text.is_empty())?;
    Some(Remark::new(path_to(path, field), not_among(choices, given)?))
}

fn unique_names<'a>(items: impl Iterator<Item = (String, &'a Value)>, remarks: &mut Vec<Remark>) -> HashSet<&'a str> {
    let mut names = HashSet::new();
    for (path, item) in items {
        let Some(name) = item["name"].as_str() else { continue };
        let cause = if names.insert(name) { not_a_dns_label(name) } else { Some("is the name of another entry") };
        remarks.extend(cause.map(|cause| Remark::new(path_to(&path, "name"), cause)));
    }
    names
}
