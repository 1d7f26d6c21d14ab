//! The facts about EC2 instance types: built in, or read from `aws ec2 describe-instance-types`.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::whole;
use crate::api::names::check_label_value;

/// Text, so that it costs a process nothing until it is read. `scripts/catalog` writes it.
const BUILT_IN: &str = include_str!("catalog.csv");

/// One row of the built-in catalogue. An empty text or a `None` is a label that the type does not have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    pub name: String,
    /// Kubernetes' name for it. A Mac has none.
    pub arch: String,
    pub vcpus: u16,
    pub memory_mib: u32,
    /// On the default network card.
    pub interfaces: u16,
    pub addresses_per_interface: u16,
    pub burstable: bool,
    /// Separated by spaces.
    pub capacity_types: String,
    pub hypervisor: String,
    pub encrypts_in_transit: Option<bool>,
    pub cpu_manufacturer: String,
    pub cpu_mhz: Option<u64>,
    pub network_mbps: Option<u64>,
    pub ebs_mbps: Option<u32>,
    pub local_gb: Option<u32>,
    pub local_nvme_gb: Option<u32>,
    /// Each as `RESOURCE=COUNT`, separated by spaces.
    pub devices: String,
    /// It has an FPGA, a transcoder or the like, which is paid for and is no resource here.
    pub other_devices: bool,
    pub gpu_name: String,
    pub gpu_manufacturer: String,
    pub gpu_count: Option<u16>,
    pub gpu_memory_mib: Option<u32>,
    pub accelerator_name: String,
    pub accelerator_manufacturer: String,
    pub accelerator_count: Option<u16>,
    pub previous_generation: bool,
}

pub fn built_in() -> anyhow::Result<Vec<Facts>> {
    let mut rows = csv::ReaderBuilder::new().comment(Some(b'#')).from_reader(BUILT_IN.as_bytes());
    rows.deserialize().collect::<Result<_, _>>().context("the built-in catalogue")
}

pub fn to_csv(all: &[Facts]) -> anyhow::Result<String> {
    let mut rows = csv::Writer::from_writer(Vec::new());
    all.iter().try_for_each(|facts| rows.serialize(facts))?;
    Ok(String::from_utf8(rows.into_inner()?)?)
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page<'a> {
    #[serde(borrow)]
    instance_types: Vec<&'a RawValue>,
    next_token: Option<String>,
}

/// The types in the order of their names, and a sentence for each record that is left out.
/// Pages may follow one another, and `--query InstanceTypes` may have made each a bare list.
pub fn from_aws(text: &str) -> anyhow::Result<(Vec<Facts>, Vec<String>)> {
    let (mut all, mut problems, mut position, mut has_more) = (BTreeMap::new(), Vec::new(), 0, false);
    for page in serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter::<&RawValue>() {
        let page = page.and_then(|page| match page.get() {
            list if list.starts_with('[') => Ok(Page { instance_types: serde_json::from_str(list)?, next_token: None }),
            page => serde_json::from_str(page),
        });
        let page = page.context("it is not what `aws ec2 describe-instance-types --output json` prints")?;
        has_more = page.next_token.is_some();
        for json in page.instance_types {
            position += 1;
            match read(json) {
                Ok(facts) if all.get(&facts.name).is_some_and(|earlier| *earlier != facts) => {
                    problems
                        .push(format!("left out record {position} ({}): it contradicts an earlier one", facts.name));
                }
                Ok(facts) => drop(all.insert(facts.name.clone(), facts)),
                Err(error) => {
                    let record: serde_json::Value = serde_json::from_str(json.get()).unwrap_or_default();
                    let name = record["InstanceType"].as_str().unwrap_or("no name");
                    problems.push(format!("left out record {position} ({name}): {error}"));
                }
            }
        }
    }
    if all.is_empty() {
        bail!("it has no instance types{}", problems.first().map(|first| format!("; {first}")).unwrap_or_default());
    }
    problems.extend(has_more.then(|| "it ends with a NextToken, so AWS has more types than it lists".into()));
    Ok((all.into_values().collect(), problems))
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Record {
    instance_type: String,
    v_cpu_info: VCpus,
    memory_info: Memory,
    processor_info: Processor,
    network_info: Networking,
    #[serde(default)]
    burstable_performance_supported: bool,
    current_generation: Option<bool>,
    supported_usage_classes: Option<Vec<String>>,
    hypervisor: Option<String>,
    ebs_info: Option<Ebs>,
    instance_storage_info: Option<Storage>,
    gpu_info: Option<Devices>,
    neuron_info: Option<Devices>,
    inference_accelerator_info: Option<Devices>,
    fpga_info: Option<IgnoredAny>,
    media_accelerator_info: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct VCpus {
    default_v_cpus: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Memory {
    size_in_mi_b: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Processor {
    supported_architectures: Vec<String>,
    manufacturer: Option<String>,
    sustained_clock_speed_in_ghz: Option<f64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Networking {
    network_cards: Vec<Card>,
    #[serde(default)]
    default_network_card_index: usize,
    ipv4_addresses_per_interface: u16,
    encryption_in_transit_supported: Option<bool>,
    efa_info: Option<Efa>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Card {
    maximum_network_interfaces: u16,
    baseline_bandwidth_in_gbps: Option<f64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Efa {
    maximum_efa_interfaces: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Ebs {
    ebs_optimized_info: Option<EbsSpeed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct EbsSpeed {
    maximum_bandwidth_in_mbps: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Storage {
    total_size_in_g_b: u32,
    nvme_support: Option<String>,
}

#[derive(Deserialize)]
struct Devices {
    #[serde(rename = "Gpus", alias = "NeuronDevices", alias = "Accelerators")]
    models: Vec<Model>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Model {
    name: String,
    /// A Neuron device names none.
    manufacturer: Option<String>,
    count: u16,
    /// A share of a GPU has a `Count` of 0, and is one device to Kubernetes.
    logical_gpu_count: Option<u16>,
    memory_info: Option<Memory>,
    core_info: Option<Cores>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Cores {
    count: u16,
}

impl Model {
    fn devices(&self) -> u16 {
        if self.count == 0 { self.logical_gpu_count.unwrap_or(1) } else { self.count }
    }

    fn maker(&self) -> &str {
        self.manufacturer.as_deref().unwrap_or("AWS")
    }
}

fn models(devices: Option<&Devices>) -> &[Model] {
    devices.map_or(&[], |devices| &devices.models)
}

fn label_value(text: &str) -> String {
    text.to_lowercase().replace(' ', "-")
}

fn read(json: &RawValue) -> anyhow::Result<Facts> {
    let record: Record = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json.get()))?;
    let (network, processor, storage) = (&record.network_info, &record.processor_info, &record.instance_storage_info);
    let card = network.network_cards.get(network.default_network_card_index);
    let card = card.context("NetworkInfo.NetworkCards lacks the default card")?;
    ensure!(!record.instance_type.is_empty(), "InstanceType is empty");
    check_label_value(&record.instance_type).map_err(anyhow::Error::msg)?;
    for (field, number) in [
        ("VCpuInfo.DefaultVCpus", record.v_cpu_info.default_v_cpus.into()),
        ("MemoryInfo.SizeInMiB", record.memory_info.size_in_mi_b),
        ("NetworkInfo.Ipv4AddressesPerInterface", network.ipv4_addresses_per_interface.into()),
        ("the default card's MaximumNetworkInterfaces", card.maximum_network_interfaces.into()),
    ] {
        ensure!(number > 0, "{field} is 0");
    }
    let arch = processor.supported_architectures.iter().find_map(|arch| match arch.as_str() {
        "x86_64" => Some("amd64"),
        "arm64" => Some("arm64"),
        _ => None,
    });
    let is_sold_as =
        |class: &&str| record.supported_usage_classes.as_ref().is_none_or(|all| all.iter().any(|it| it == class));
    let gbps: Option<f64> = network.network_cards.iter().map(|card| card.baseline_bandwidth_in_gbps).sum();
    let thousandths = |number: f64| whole((number * 1000.0).round());
    let has_nvme = |storage: &&Storage| storage.nvme_support.as_deref() != Some("unsupported");
    let gpus = models(record.gpu_info.as_ref());
    let accelerators = models(record.neuron_info.as_ref().or(record.inference_accelerator_info.as_ref()));
    let [gpu, accelerator] = [gpus, accelerators].map(|models| models.first().filter(|_| models.len() == 1));
    Ok(Facts {
        name: record.instance_type.clone(),
        arch: arch.unwrap_or_default().into(),
        vcpus: record.v_cpu_info.default_v_cpus,
        memory_mib: record.memory_info.size_in_mi_b,
        interfaces: card.maximum_network_interfaces,
        addresses_per_interface: network.ipv4_addresses_per_interface,
        burstable: record.burstable_performance_supported,
        capacity_types: ["on-demand", "spot"].into_iter().filter(is_sold_as).collect::<Vec<_>>().join(" "),
        hypervisor: record.hypervisor.as_deref().map(label_value).unwrap_or_default(),
        encrypts_in_transit: network.encryption_in_transit_supported,
        cpu_manufacturer: processor.manufacturer.as_deref().map(label_value).unwrap_or_default(),
        cpu_mhz: processor.sustained_clock_speed_in_ghz.map(thousandths),
        network_mbps: gbps.map(thousandths),
        ebs_mbps: record.ebs_info.as_ref().and_then(|ebs| ebs.ebs_optimized_info.as_ref()?.maximum_bandwidth_in_mbps),
        local_gb: storage.as_ref().map(|storage| storage.total_size_in_g_b),
        local_nvme_gb: storage.as_ref().filter(has_nvme).map(|storage| storage.total_size_in_g_b),
        devices: devices(gpus, accelerators, network.efa_info.as_ref()),
        other_devices: record.fpga_info.or(record.media_accelerator_info).is_some()
            || accelerators.iter().any(|it| it.maker() != "AWS"),
        gpu_name: gpu.map(|gpu| label_value(&gpu.name)).unwrap_or_default(),
        gpu_manufacturer: gpu.and_then(|gpu| gpu.manufacturer.as_deref()).map(label_value).unwrap_or_default(),
        gpu_count: gpu.map(Model::devices),
        gpu_memory_mib: gpu.and_then(|gpu| gpu.memory_info.as_ref()).map(|memory| memory.size_in_mi_b),
        accelerator_name: accelerator.map(|it| label_value(&it.name)).unwrap_or_default(),
        accelerator_manufacturer: accelerator.map(|it| label_value(it.maker())).unwrap_or_default(),
        accelerator_count: accelerator.map(Model::devices),
        previous_generation: record.current_generation == Some(false),
    })
}

fn devices(gpus: &[Model], accelerators: &[Model], efa: Option<&Efa>) -> String {
    let sum = |models: &[Model], maker, each: fn(&Model) -> u16| -> u64 {
        models.iter().filter(|it| it.maker() == maker).map(|it| u64::from(it.devices()) * u64::from(each(it))).sum()
    };
    let counts = [
        ("nvidia.com/gpu", sum(gpus, "NVIDIA", |_| 1)),
        ("amd.com/gpu", sum(gpus, "AMD", |_| 1)),
        ("habana.ai/gaudi", sum(gpus, "Habana", |_| 1)),
        ("aws.amazon.com/neuron", sum(accelerators, "AWS", |_| 1)),
        ("aws.amazon.com/neuroncore", sum(accelerators, "AWS", |it| it.core_info.as_ref().map_or(0, |it| it.count))),
        ("vpc.amazonaws.com/efa", efa.map_or(0, |efa| efa.maximum_efa_interfaces.into())),
    ];
    let present = counts.into_iter().filter(|(_, count)| *count > 0);
    present.map(|(resource, count)| format!("{resource}={count}")).collect::<Vec<_>>().join(" ")
}
