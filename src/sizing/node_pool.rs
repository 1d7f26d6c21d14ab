//! A Karpenter `NodePool` for the best instance types.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    plan::Fit,
    selector::{Operator, Requirement, label},
};
use crate::api::names::label::ACCELERATOR_PREFIX;

/// Leaves out types without a price, and then previous generations, each unless there is nothing else.
pub fn shortlist(fits: &mut Vec<Fit>) {
    let tests: [fn(&Fit) -> bool; 2] = [|fit| fit.cost_per_hour.is_some(), |fit| !fit.is_outdated()];
    for passes in tests {
        if fits.iter().any(passes) {
            fits.retain(passes);
        }
    }
}

/// `best` is in the order of merit. A pool has one list of requirements, so types that need others than the first
/// does are left out.
pub fn manifest(name: &str, best: &[Fit]) -> Value {
    let of_the_pool = |fit: &Fit| -> Vec<Requirement> {
        fit.term.iter().filter(|it| it.decided_by.is_none() || it.key == label::CAPACITY_TYPE).cloned().collect()
    };
    let mut asked = best.first().map(of_the_pool).unwrap_or_default();
    let best: Vec<_> = best.iter().filter(|fit| of_the_pool(fit) == asked).collect();
    let named = asked.iter().find(|it| it.key == "karpenter.sh/nodepool" && it.operator == Operator::In);
    let name = named.and_then(|it| it.values.first()).map_or(name, String::as_str).to_owned();
    // Karpenter sets these by itself, and refuses them here.
    asked.retain(|it| !["karpenter.sh/nodepool", label::HOSTNAME, label::NODE_NAME].contains(&it.key.as_str()));

    let one_of = |key: &str, values: Vec<&str>| {
        Requirement::new(key, Operator::In, values.into_iter().map(String::from).collect())
    };
    let present = |key| best.iter().filter_map(|fit| fit.machine.label(key)).collect::<BTreeSet<_>>();
    let mut requirements = vec![one_of(label::INSTANCE_TYPE, best.iter().map(|fit| fit.name).collect())];
    requirements.extend([label::ARCH, label::OS].map(|key| one_of(key, present(key).into_iter().collect())));
    if asked.iter().all(|it| it.key != label::CAPACITY_TYPE) {
        // AWS takes a spot instance back in the middle of a match.
        requirements.push(one_of(label::CAPACITY_TYPE, vec!["on-demand"]));
    }
    // Karpenter starts a node only for labels that it knows of, and those of accelerators come after the start.
    let is_foreign = |it: &&Requirement| it.key == label::HAS_NVIDIA_GPU || it.key.starts_with(ACCELERATOR_PREFIX);
    requirements.extend(best.first().into_iter().flat_map(|fit| fit.term).filter(is_foreign).cloned());
    requirements.extend(asked);
    json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": name},
        "spec": {
            "template": {"spec": {
                "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"},
                "expireAfter": "Never",
                "requirements": requirements,
            }},
            "disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "1m"},
        },
    })
}
