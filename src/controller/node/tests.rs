use std::{collections::HashMap, sync::Arc};

use clap::Parser;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::{
    Settings,
    faults::{
        Feed,
        reports::{DeviceInfo, NodeInfo, check_code},
    },
    plan::plan,
};
use crate::{
    api::{Node, Object},
    fixtures::{self, at},
};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    settings: Settings,
}

struct Farm {
    nodes: Vec<Node>,
    feed: Feed,
    settings: Settings,
    now: i64,
}

impl Farm {
    fn new(nodes: &[Value], flags: &[&str]) -> Self {
        let named =
            |(index, node)| fixtures::node(fixtures::merged(json!({"metadata": {"name": format!("n{index}")}}), node));
        let settings =
            Flags::parse_from([&["flattop", "--fault-namespaces=mindx-dl,kube-system"], flags].concat()).settings;
        Self { nodes: nodes.iter().enumerate().map(named).collect(), feed: Feed::default(), settings, now: 0 }
    }

    /// Returns how many nodes were written.
    fn pass(&mut self) -> usize {
        let endpoints = HashMap::from([("n0".into(), "unix:///run/c.sock".into())]);
        let edits = plan(
            self.nodes.iter().cloned().map(Arc::new).collect(),
            &self.feed,
            &endpoints,
            &self.settings,
            at(self.now),
        )
        .edits;
        for (_, wanted) in &edits {
            *self.nodes.iter_mut().find(|node| node.name() == wanted.name()).unwrap() = wanted.clone();
        }
        self.feed.prune();
        edits.len()
    }

    fn verdicts(&mut self) -> String {
        self.pass();
        assert!(
            self.nodes.iter().all(|node| node.judge().verdict.is_going() == node.has_taint("carrier.ocgi.dev/closed"))
        );
        self.nodes.iter().map(|node| node.judge().verdict.to_string()).collect::<Vec<_>>().join(" ")
    }

    fn read(&mut self, map: &ConfigMap) -> Option<String> {
        self.feed.read(map, &self.settings)
    }
}

fn config_map(namespace: &str, name: &str, label: &str, data: &Value) -> ConfigMap {
    serde_json::from_value(
        json!({"metadata": {"namespace": namespace, "name": name, "labels": {label: "true"}}, "data": data}),
    )
    .unwrap()
}

fn node_report(node: &str, level: &str) -> ConfigMap {
    let info = json!({"FaultDevList": [{"DeviceType": "CPU", "DeviceId": 1, "FaultCode": ["<1>"], "FaultLevel": level}], "NodeStatus": ""});
    let report =
        json!({"NodeInfo": info, "CheckCode": check_code(&serde_json::from_value::<NodeInfo>(info.clone()).unwrap())});
    config_map(
        "mindx-dl",
        &format!("mindx-dl-nodeinfo-{node}"),
        "mx-consumer-cim",
        &json!({"NodeInfo": report.to_string()}),
    )
}

fn device_data(list: &Value) -> String {
    let info = json!({"DeviceList": list, "UpdateTime": 1});
    json!({"DeviceInfo": info, "SuperPodID": -1, "CheckCode": check_code(&serde_json::from_value::<DeviceInfo>(info.clone()).unwrap())}).to_string()
}

fn device_report(data: &Value) -> ConfigMap {
    config_map("kube-system", "mindx-dl-deviceinfo-n0", "mx-consumer-cim", data)
}

fn public(name: &str, sent: i64, header: &Value, faults: &[Value]) -> ConfigMap {
    let time = at(sent).as_millisecond();
    let fault = json!({
        "faultId": "fault-0001", "faultType": "NPU", "faultCode": "220001001", "faultTime": time, "assertion": "occur",
        "influence": [{"nodeName": "n0", "deviceIds": [0, 31]}],
    });
    let faults: Vec<Value> = faults.iter().map(|patch| fixtures::merged(fault.clone(), patch)).collect();
    let message: Value = fixtures::merged(
        json!({"id": "message-1", "timestamp": time, "version": "1.0", "resource": "CCAE", "faults": faults}),
        header,
    );
    config_map("mindx-dl", name, "mc-consumer-publicfault", &json!({"PublicFault": message.to_string()}))
}

#[test]
fn the_published_check_codes_match() {
    assert_eq!(check_code(&NodeInfo::default()), "4c97cddcb947bd707778eb50b0986a69768afc2ef3e4f351db0b92e9d07d1fed");
    assert_eq!(check_code(&DeviceInfo::default()), "aaa60c794e2dbec298a2f3c18ea64dea9a1fd2ccdb0cc577b8dfe2c3c5966965");
}

#[test]
fn each_format_and_level_has_its_verdict() {
    let chip = |level| json!({"DeviceInfoCfg": device_data(&json!({"huawei.com/Ascend910-Fault": json!([{"npu_name": "Ascend910-4", "fault_level": level}]).to_string()}))});
    let switch =
        |level| device_report(&json!({"SwitchInfoCfg": json!({"FaultCode": [], "FaultLevel": level}).to_string()}));
    let cases = [
        (node_report("n0", "NotHandleFault"), "fine"),
        (node_report("n0", "PreSeparateFault"), "drain"),
        (node_report("n0", "SeparateFault"), "doomed"),
        (device_report(&chip("SubHealthFault")), "avoid"),
        (device_report(&chip("RestartNPU")), "drain"),
        (device_report(&chip("SeparateNPU")), "doomed"),
        (
            device_report(
                &json!({"DeviceInfoCfg": device_data(&json!({"huawei.com/npu-NetworkUnhealthy": "npu-1", "huawei.com/npu-Unhealthy": ""}))}),
            ),
            "drain",
        ),
        (switch("NotHandle"), "fine"),
        (switch("SubHealthFault"), "avoid"),
        (switch("RestartRequest"), "doomed"),
        (public("a", 0, &json!({}), &[json!({"faultCode": "010001001"})]), "avoid"),
        (
            public(
                "a",
                0,
                &json!({}),
                &[json!({"faultCode": "123456789", "influence": [{"nodeSN": "SN1", "deviceIds": [1]}]})],
            ),
            "drain",
        ),
    ];
    for (map, verdict) in cases {
        let mut farm = Farm::new(
            &[json!({"metadata": {"annotations": {"product-serial-number": "SN1"}}})],
            &["--fault-code=123456789=PreSeparateNPU"],
        );
        assert_eq!((farm.read(&map), &*farm.verdicts(), farm.pass()), (None, verdict, 0), "{:?}", map.data);
    }
}

#[test]
fn a_malformed_report_warns_once_changes_nothing_and_does_not_hide_its_repair() {
    let mut farm = Farm::new(&[json!({})], &[]);
    farm.read(&node_report("n0", "SeparateFault"));
    farm.pass();
    let tampered = node_report("n0", "SeparateFault").edited(|map| {
        map.data.iter_mut().flatten().for_each(|(_, text)| *text = text.replace("Separate", "NotHandle"));
    });
    assert_eq!(
        [farm.read(&tampered), farm.read(&tampered)],
        [Some("NodeInfo: its CheckCode does not match".into()), None]
    );
    assert_eq!(farm.pass(), 0);
    farm.feed = Feed::default();
    farm.read(&tampered);
    assert_eq!(farm.verdicts(), "doomed", "also after a restart");
    farm.read(&node_report("n0", "NotHandleFault"));
    assert_eq!(farm.verdicts(), "fine");
    farm.read(&node_report("n0", "SeparateFault"));
    farm.pass();
    farm.feed.forget(&tampered.key());
    assert_eq!(farm.verdicts(), "fine");
}

#[test]
fn the_switch_key_comes_and_goes_by_itself_and_bad_device_data_does_not_hide_it() {
    let mut farm = Farm::new(&[json!({})], &[]);
    farm.read(&device_report(&json!({"DeviceInfoCfg": "{"})));
    assert!(
        farm.read(&device_report(&json!({"DeviceInfoCfg": "{", "SwitchInfoCfg": r#"{"FaultLevel": "Separate"}"#})))
            .is_some()
    );
    assert_eq!(farm.verdicts(), "doomed");
    farm.read(&device_report(&json!({"DeviceInfoCfg": "{"})));
    assert_eq!(farm.verdicts(), "fine");
}

#[test]
fn a_public_fault_outlasts_its_message_and_the_controller_until_it_recovers() {
    let (mut farm, occur) = (Farm::new(&[json!({})], &[]), public("a", 0, &json!({}), &[json!({})]));
    farm.read(&occur);
    farm.feed.forget(&occur.key());
    farm.pass();
    farm.feed = Feed::default();
    assert_eq!(farm.verdicts(), "doomed");
    farm.read(&public("b", 1, &json!({}), &[json!({"assertion": "recover"})]));
    assert_eq!(farm.verdicts(), "doomed", "a fault lasts five seconds at least");
    (farm.now, farm.feed) = (5, Feed::default());
    farm.read(&occur);
    assert_eq!(farm.verdicts(), "fine", "an old message that is read again does not bring it back");

    farm.read(&public("c", 9, &json!({}), &[json!({"assertion": "once"})]));
    assert_eq!(farm.verdicts(), "doomed");
    farm.now = 10;
    assert_eq!(farm.verdicts(), "fine");
}

#[test]
fn a_bad_header_refuses_the_message_and_a_bad_fault_only_itself() {
    for header in [
        json!({"id": "short"}),
        json!({"timestamp": 1}),
        json!({"version": "2"}),
        json!({"resource": "anyone"}),
        json!({"faults": []}),
    ] {
        let mut farm = Farm::new(&[json!({})], &[]);
        assert_eq!((farm.read(&public("a", 0, &header, &[json!({})])).is_some(), farm.pass()), (true, 0), "{header}");
    }
    let devices = |ids: Value| json!({"influence": [{"nodeName": "n0", "deviceIds": ids}]});
    let bad = [
        json!({"faultId": "has space"}),
        json!({"faultType": "Disk"}),
        json!({"faultCode": "000000000"}),
        json!({"assertion": "maybe"}),
        json!({"description": "a\tb"}),
        json!({"faultLocation": {"k": "v".repeat(129)}}),
        json!({"influence": [{"deviceIds": [0]}]}),
        devices(json!([32])),
        devices(json!([1, 1])),
        devices(json!([])),
    ];
    let good = json!({"faultId": "fault-0002", "influence": [{"nodeName": "n1", "deviceIds": [0]}]});
    for fault in bad {
        let mut farm = Farm::new(&[json!({}), json!({})], &[]);
        assert!(
            farm.read(&public("a", 0, &json!({}), &[fault.clone(), good.clone()])).unwrap().starts_with("faults[0]: ")
        );
        assert_eq!(farm.verdicts(), "fine doomed", "{fault}");
    }
}

#[test]
fn no_other_namespace_can_condemn_a_node() {
    let mut farm = Farm::new(&[json!({})], &[]);
    for map in [public("a", 0, &json!({}), &[json!({})]), node_report("n0", "SeparateFault")] {
        farm.read(&map.edited(|map| map.metadata.namespace = Some("games".into())));
    }
    assert_eq!(farm.pass(), 0);
}

#[test]
fn faults_drain_only_a_share_of_the_nodes_and_those_that_began_keep_their_place() {
    let mut farm = Farm::new(&vec![json!({}); 4], &["--fault-drain-percent=25"]);
    farm.read(&node_report("n2", "PreSeparateFault"));
    farm.pass();
    for node in ["n0", "n1"] {
        drop(farm.read(&node_report(node, "SeparateFault")));
    }
    assert_eq!(farm.verdicts(), "avoid avoid drain fine");
    farm.read(&node_report("n2", "NotHandleFault"));
    assert_eq!(farm.verdicts(), "doomed avoid fine fine");
}

#[test]
fn conditions_and_an_operators_own_signals_count() {
    let condition = |name, status| json!({"status": {"conditions": [{"type": name, "status": status}]}});
    let nodes = [
        condition("KernelDeadlock", "True"),
        condition("KernelDeadlock", "False"),
        condition("StorageReady", "False"),
        condition("FrequentKubeletRestart", "True"),
        condition("NTPProblem", "True"),
        condition("Cooling", "False"),
        json!({"spec": {"taints": [{"key": "example.com/retire", "effect": "PreferNoSchedule"}]}}),
    ];
    let signals =
        "--node-signal=condition:NTPProblem:True=fine,condition:Cooling:False=doomed,taint:example.com/retire=drain";
    let mut farm = Farm::new(&nodes, &[signals, "--fault-drain-percent=100"]);
    assert_eq!(farm.verdicts(), "drain fine drain avoid fine doomed drain");
    assert!(farm.nodes[6].has_taint("example.com/retire"));
    assert!(Flags::try_parse_from(["flattop", "--node-signal=taint:a=dead"]).is_err());
}

fn with_devices(ids: &[&str]) -> Value {
    let labels: Value =
        ids.iter().map(|ids| (format!("feature.node.kubernetes.io/pci-{ids}.present"), "true")).collect();
    json!({"metadata": {"labels": labels}})
}

#[test]
fn accelerators_are_published_by_kind() {
    let cases: [(&[&str], &[&str]); 7] = [
        (&["1200_19e5_d100"], &["huawei-Ascend310", "huawei-npu"]),
        (&["1200_19e5_d500", "1200_19e5_d803"], &["huawei-Ascend310P", "huawei-Ascend910", "huawei-npu"]),
        (&["1200_19e5"], &["huawei-npu"]),
        (&["0302_10de"], &["nvidia-gpu"]),
        (&["0380_1002", "0300_8086"], &["amd-gpu", "intel-gpu"]),
        (&["8086", "0200_10de"], &[]),
        (&[], &[]),
    ];
    for (ids, kinds) in cases {
        let mut farm = Farm::new(&[with_devices(ids)], &[]);
        farm.nodes[0].set_label("accelerator.carrier.ocgi.dev/removed", true);
        farm.pass();
        let labels = farm.nodes[0].metadata.labels.iter().flatten();
        assert_eq!(
            labels.filter_map(|(key, _)| key.strip_prefix("accelerator.carrier.ocgi.dev/")).collect::<Vec<_>>(),
            kinds
        );
    }
}

#[test]
fn an_odd_runtime_affects_no_other_node_and_only_a_change_is_written() {
    let runtime = |text| json!({"status": {"nodeInfo": {"containerRuntimeVersion": text}}});
    let stale = fixtures::merged(
        runtime("garbage"),
        &json!({"metadata": {"annotations": {"carrier.ocgi.dev/container-runtime-version": "1"}}}),
    );
    let mut farm =
        Farm::new(&[runtime("containerd://1.7.2"), stale, runtime("cri-o://1.30")], &["--runtime-endpoints"]);
    assert_eq!([farm.pass(), farm.pass()], [3, 0]);
    let published = |node: &Node| {
        json!([
            node.label("carrier.ocgi.dev/container-runtime"),
            node.metadata.annotations.iter().flatten().map(|(_, it)| it).collect::<Vec<_>>()
        ])
    };
    let expected = json!([["containerd", ["unix:///run/c.sock", "1.7.2"]], [null, []], ["cri-o", ["1.30"]]]);
    assert_eq!(farm.nodes.iter().map(published).collect::<Value>(), expected);
}

#[test]
fn the_agent_label_goes_only_on_workers_with_an_npu_and_only_ours_is_removed() {
    let npu = |labels: Value| fixtures::merged(with_devices(&["1200_19e5"]), &json!({"metadata": {"labels": labels}}));
    let nodes = [
        npu(json!({})),
        npu(json!({"node-role.kubernetes.io/control-plane": ""})),
        json!({}),
        npu(json!({"nodeDEnable": "theirs"})),
    ];
    let mut farm = Farm::new(&nodes, &["--fault-agent-label=nodeDEnable=on"]);
    let labels = |farm: &Farm| farm.nodes.iter().map(|node| node.label("nodeDEnable")).collect::<Value>();
    farm.pass();
    assert_eq!((farm.pass(), labels(&farm)), (0, json!(["on", null, null, "theirs"])));
    farm.settings.fault_agent_label = None;
    farm.pass();
    assert_eq!(labels(&farm), json!([null, null, null, "theirs"]));
}
