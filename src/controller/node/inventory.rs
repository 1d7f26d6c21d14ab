//! What a node has, published under Flattop's prefix so that a Squad can select on it.

use kube::ResourceExt;

use crate::api::{
    Node, Object,
    names::{annotation, check_label_value, label},
    object::Labels,
};

/// The labels that vendors' own operators set.
const VENDOR_LABELS: [(&str, &str); 4] = [
    ("nvidia.com/gpu.present", "nvidia-gpu"),
    ("feature.node.kubernetes.io/amd-gpu", "amd-gpu"),
    ("feature.node.kubernetes.io/amd-vgpu", "amd-gpu"),
    ("intel.feature.node.kubernetes.io/gpu", "intel-gpu"),
];

/// The kinds of accelerator behind the ids of a PCI device, as Node Feature Discovery joins them.
fn of_pci_device(ids: &str) -> &'static [&'static str] {
    match ids.split('_').collect::<Vec<_>>()[..] {
        ["1200", "19e5", "d100", ..] => &["huawei-npu", "huawei-Ascend310"],
        ["1200", "19e5", "d500", ..] => &["huawei-npu", "huawei-Ascend310P"],
        ["1200", "19e5", "d801" | "d802" | "d803", ..] => &["huawei-npu", "huawei-Ascend910"],
        ["1200", "19e5", ..] => &["huawei-npu"],
        ["0300" | "0302", "10de", ..] | ["10de"] => &["nvidia-gpu"],
        ["0300" | "0380" | "1200", "1002", ..] | ["1002"] => &["amd-gpu"],
        // A bare 8086 may be a network card.
        ["0300" | "0380", "8086", ..] => &["intel-gpu"],
        _ => &[],
    }
}

fn accelerators(labels: &Labels) -> Vec<&'static str> {
    let present = labels.iter().filter(|(_, value)| *value == "true").map(|(key, _)| key.as_str());
    let kinds = |key: &str| {
        let device = key.strip_prefix("feature.node.kubernetes.io/pci-").and_then(|key| key.strip_suffix(".present"));
        let of_vendor = VENDOR_LABELS.into_iter().find(|(label, _)| *label == key).map(|(_, kind)| kind);
        device.map(of_pci_device).unwrap_or_default().iter().copied().chain(of_vendor)
    };
    present.flat_map(kinds).collect()
}

/// `agent` is the label that starts a fault agent, for nodes with an NPU.
pub fn publish(node: &mut Node, agent: Option<&(String, String)>, endpoint: Option<&str>) {
    let kinds = accelerators(node.labels());
    node.labels_mut().retain(|key, _| !key.starts_with(label::ACCELERATOR_PREFIX));
    for kind in &kinds {
        node.set_label(&format!("{}{kind}", label::ACCELERATOR_PREFIX), true);
    }
    let (name, version) = node.runtime().map(|(name, version)| (name.to_owned(), version.to_owned())).unzip();
    let endpoint = endpoint.filter(|_| name.is_some()).map(String::from);
    put(node.labels_mut(), label::RUNTIME, name.filter(|name| check_label_value(name).is_ok()));
    put(node.annotations_mut(), annotation::RUNTIME_VERSION, version);
    put(node.annotations_mut(), annotation::RUNTIME_ENDPOINT, endpoint);

    // The annotation records that the label is ours. One that somebody else has set is never changed or removed.
    if let Some(ours) = node.annotations_mut().remove(annotation::AGENT_LABEL) {
        node.labels_mut().remove(&ours);
    }
    let is_for_it = kinds.contains(&"huawei-npu") && node.label("node-role.kubernetes.io/control-plane").is_none();
    if let Some((key, value)) = agent.filter(|(key, _)| is_for_it && node.label(key).is_none()) {
        node.set_label(key, value);
        node.annotate(annotation::AGENT_LABEL, key);
    }
}

pub fn put(entries: &mut Labels, key: &str, value: Option<String>) {
    match value {
        Some(value) => entries.insert(key.into(), value),
        None => entries.remove(key),
    };
}
