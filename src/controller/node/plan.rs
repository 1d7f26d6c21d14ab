//! What each node should carry: its inventory, its faults, and the taint that keeps new game pods off it.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Taint;
use kube::ResourceExt;
use serde_json::json;

use super::{
    Settings,
    faults::Feed,
    inventory::{self, put},
    signals,
};
use crate::api::{
    Node, Object,
    names::{CLOSED_TAINT, annotation},
    squad::Share,
    verdict::{Drainable, Judgement, Verdict},
};

#[derive(Default)]
pub struct Plan {
    /// The stored node, and what it is to become.
    pub edits: Vec<(Arc<Node>, Node)>,
    pub wake_at: Option<Timestamp>,
}

/// `endpoints` has the runtime endpoints that have been looked up, by node.
pub fn plan(
    mut nodes: Vec<Arc<Node>>,
    feed: &Feed,
    endpoints: &HashMap<String, String>,
    settings: &Settings,
    now: Timestamp,
) -> Plan {
    let mut plan = Plan::default();
    let mut places =
        Share::Percent(settings.fault_drain_percent.into()).of_rounding_up(nodes.len().try_into().unwrap_or(u32::MAX));
    // A node that is draining keeps its place, or each new fault would start another drain and call off none in time.
    nodes.sort_by_cached_key(|node| (!node.finding().is_some_and(|it| it.verdict.is_going()), node.name().to_owned()));
    for stored in nodes {
        let record = feed.record(&stored, now);
        let ends = record.values().filter_map(|fault| fault.public?.until).filter(|until| *until > now);
        plan.wake_at = ends.chain(plan.wake_at).min();
        let faults = record.values().filter(|fault| fault.holds(now)).map(|fault| fault.judgement.clone());
        let mut fault =
            faults.chain(signals::by_conditions(&stored, &settings.node_signal)).max_by_key(|it| it.verdict);
        if let Some(fault) = fault.as_mut().filter(|fault| fault.verdict.is_going()) {
            match places.checked_sub(1) {
                Some(left) => places = left,
                None => {
                    *fault = Judgement::new(
                        Verdict::Avoid,
                        format!("{}, but faults drain too many nodes already", fault.cause),
                    );
                }
            }
        }
        let finding = signals::by_taints(&stored, &settings.node_signal).chain(fault).max_by_key(|it| it.verdict);
        let finding = finding.filter(|it| it.verdict != Verdict::Fine);

        let mut node = Node::clone(&stored);
        let is_closed = finding.as_ref().is_some_and(|it| it.verdict.is_going()) || stored.drain_order().is_some();
        if is_closed != node.has_taint(CLOSED_TAINT) {
            node.spec.taints.retain(|taint| taint.key != CLOSED_TAINT);
            node.spec.taints.extend(is_closed.then(|| Taint {
                key: CLOSED_TAINT.into(),
                effect: "NoSchedule".into(),
                ..Taint::default()
            }));
        }
        put(node.annotations_mut(), annotation::FINDING, finding.map(|finding| json!(finding).to_string()));
        put(node.annotations_mut(), annotation::FAULTS, (!record.is_empty()).then(|| json!(record).to_string()));
        let endpoint =
            endpoints.get(stored.name()).map(String::as_str).or(stored.annotation(annotation::RUNTIME_ENDPOINT));
        inventory::publish(
            &mut node,
            settings.fault_agent_label.as_ref(),
            endpoint.filter(|_| settings.runtime_endpoints),
        );
        // An absent map and an empty one are the same.
        if (node.labels(), node.annotations(), &node.spec) != (stored.labels(), stored.annotations(), &stored.spec) {
            plan.edits.push((stored, node));
        }
    }
    plan
}
