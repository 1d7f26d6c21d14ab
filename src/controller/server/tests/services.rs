use serde_json::{Value, json};

use super::{Case, Step};
use crate::{
    api::{Object, names::reason},
    controller::{server::service, setback::Setback},
    fixtures::{self, at},
};

fn behind(kind: &str) -> Value {
    let ports = json!([
        {"name": "game", "containerPort": 7654, "protocol": "TCPUDP"},
        {"name": "admin", "portPolicy": "Dynamic", "containerPort": 9000},
    ]);
    json!({"service": {"type": kind}, "ports": ports})
}

impl Case {
    /// The Service is stored as it was built, but for `patch`.
    #[expect(clippy::needless_pass_by_value, reason = "callers write json! in place")]
    fn serve(&mut self, patch: Value) -> Step {
        let mut stored = service::build(&self.server).unwrap();
        json_patch::merge(&mut stored, &patch);
        self.service = Some(serde_json::from_value(stored).unwrap());
        self.settle()
    }

    fn balance(&mut self, ingress: &Value) -> Step {
        self.serve(json!({"status": {"loadBalancer": {"ingress": [ingress]}}}))
    }
}

#[test]
fn the_service_waits_until_the_pod_has_a_node() {
    for kind in ["NodePort", "LoadBalancer"] {
        let mut case = Case::applied(behind(kind));
        assert_eq!(case.settle(), Step::CreatePod);
        assert_eq!(case.manifest["spec"]["enableServiceLinks"], false);
        assert_eq!(case.report(pending_on("")), Step::Rest);
        assert_eq!(case.report(pending_on("node-a")), Step::CreateService);
        assert_eq!(case.serve(json!({"metadata": {"ownerReferences": null}})), Step::CreateService);
        assert_eq!(case.serve(json!({})), Step::Rest);
    }
}

fn pending_on(node: &str) -> Value {
    json!({"spec": {"nodeName": node}, "status": {"phase": "Pending", "podIP": null, "conditions": [], "containerStatuses": []}})
}

#[test]
fn a_refused_service_is_trouble_whether_or_not_the_pod_runs() {
    for pod in [pending_on("node-a"), json!({})] {
        let mut case = Case::applied(behind("LoadBalancer"));
        case.setback = Some(Setback::after(None, reason::SERVICE_REFUSED, "over quota", at(0)));
        assert_eq!(case.report(pod), Step::RestUntil(at(1)));
        assert_eq!(case.server.trouble().unwrap().message, "over quota");
        case.now = 1;
        assert_eq!(case.settle(), Step::CreateService);
        case.serve(json!({}));
        assert_eq!(case.server.trouble(), None);
    }
}

#[test]
fn a_node_port_is_dialled_on_the_servers_own_node() {
    let mut case = Case::running(behind("NodePort"));
    case.serve(json!({"spec": {"ports": [{"port": 7654, "nodePort": 31000}]}}));
    let ports = [("game-tcp", 31000), ("admin", 10000), ("game-udp", 31000)].map(|(name, port)| (name.into(), port));
    assert_eq!((case.server.is_ready(), case.server.agones_ports()), (true, ports.into()));
    assert_eq!(case.status()["endpoint"]["address"], case.node.as_ref().unwrap().address().unwrap());
    assert_eq!(case.status()["loadBalancerStatus"]["ingress"][0]["ports"][0]["externalPort"], 31000);
}

#[test]
fn a_server_is_not_ready_until_its_balancer_carries_every_port() {
    let mut case = Case::running(behind("LoadBalancer"));
    case.serve(json!({}));
    assert_eq!(case.why_not_ready(), "AwaitingLoadBalancer");
    case.balance(&json!({"ip": "198.51.100.1", "ports": [{"port": 7654, "protocol": "UDP", "error": "NoMixing"}]}));
    assert!(case.server.conditions().denied("Ready").unwrap().message.ends_with("port 7654: NoMixing"));
    assert!(case.history.iter().all(|server| !server.is_ready() && server.status().endpoint.is_none()));

    for (ingress, address) in
        [(json!({"ip": "198.51.100.1"}), "198.51.100.1"), (json!({"hostname": "lb.test"}), "lb.test")]
    {
        case.balance(&ingress);
        let endpoint = &case.status()["endpoint"];
        assert_eq!((&endpoint["address"], &endpoint["ports"][0]["port"]), (&json!(address), &json!(7654)));
        assert_eq!(endpoint["ports"][1]["address"], case.node.as_ref().unwrap().address().unwrap());
        assert!(case.server.is_ready());
    }
}

#[test]
fn a_deleted_service_is_made_again_and_ends_no_match() {
    let mut case = Case::running(behind("LoadBalancer"));
    case.balance(&json!({"ip": "198.51.100.1"}));
    case.server.spec.session = serde_json::from_value(json!({"state": "Allocated"})).unwrap();
    case.service = None;
    assert_eq!(case.settle(), Step::CreateService);
    assert_eq!((case.why_not_ready(), case.server.is_live()), ("AwaitingService", true));
    assert_eq!(
        (&case.server.status().endpoint, &case.server.status().load_balancer_status.as_ref().unwrap().ingress.len()),
        (&None, &1)
    );
}

#[test]
fn the_service_goes_after_the_pod_and_before_the_server() {
    let mut deleted = Case::running(behind("LoadBalancer"));
    deleted.serve(json!({}));
    deleted.server.metadata.deletion_timestamp = Some(k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(at(0)));
    assert_eq!(deleted.settle(), Step::DeletePod);
    deleted.pod = None;
    assert_eq!((deleted.settle(), deleted.server.has_our_finalizer()), (Step::DeleteService, true));
    deleted.service = None;
    assert_eq!((deleted.settle(), deleted.server.has_our_finalizer()), (Step::Rest, false));

    // One that is kept for its logs is not billed for a balancer meanwhile.
    let mut failed = Case::running(behind("LoadBalancer"));
    failed.serve(json!({}));
    assert_eq!(failed.report(json!({"status": {"phase": "Failed"}})), Step::DeleteService);
}

#[test]
fn every_server_has_a_valid_service_name_of_its_own() {
    let long = format!("1{}", "a".repeat(62));
    let names = ["lobby", "eu.lobby", "eu-lobby", "1v1", &long].map(|name| {
        let server = fixtures::server(behind("NodePort")).edited(|server| server.metadata.name = Some(name.into()));
        server.service_key().unwrap().name
    });
    assert_eq!((&*names[0], &*names[2]), ("lobby", "eu-lobby"));
    assert!(names[1].starts_with("gs-eu-lobby-") && names[3].starts_with("gs-1v1-") && names[4].len() == 63);
    assert_eq!(fixtures::server(json!({})).service_key(), None);
}
