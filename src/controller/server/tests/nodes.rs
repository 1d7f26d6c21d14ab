//! Drains and eviction protection.

use serde_json::{Value, json};

use super::Case;
use crate::{
    api::{GameServer, Object, server::State},
    controller::server::{plan::Step, protection},
    fixtures::{self, at},
};

fn tainted(key: &str) -> Value {
    json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}})
}

fn cordoned() -> Value {
    json!({"spec": {"unschedulable": true}})
}

impl Case {
    /// An idle member of a Squad that uses sessions.
    fn known_idle() -> Self {
        let mut case = Self::running(json!({}));
        let owner =
            json!({"apiVersion": "v1", "kind": "GameServerSet", "name": "set", "uid": "set", "controller": true});
        case.server.metadata.owner_references = serde_json::from_value(json!([owner])).unwrap();
        case.squad = Some(fixtures::squad(json!({"autoscale": {"buffer": 1, "maxReplicas": 1}})));
        case
    }

    fn on(&mut self, node: Value) -> Step {
        self.node = Some(fixtures::node(node));
        self.settle()
    }

    /// Sends the planned patch to the pod.
    fn patch_pod(&mut self, step: &Step) -> Step {
        let pod = self.pod.as_mut().unwrap();
        let patch =
            if *step == Step::ProtectPod { protection::protect(&self.server, pod) } else { protection::lift(pod) };
        let kube::api::Patch::Merge(patch) = patch else { unreachable!() };
        pod.metadata = fixtures::merged(json!(pod.metadata), &patch["metadata"]);
        self.settle()
    }

    fn marks(&self) -> [Option<&str>; 3] {
        let pod = self.pod.as_ref().unwrap();
        let annotations = ["cluster-autoscaler.kubernetes.io/safe-to-evict", "karpenter.sh/do-not-disrupt"]
            .map(|key| pod.annotation(key));
        [annotations[0], annotations[1], pod.label("carrier.ocgi.dev/protected")]
    }
}

const PROTECTED: [Option<&str>; 3] = [Some("false"), Some("true"), Some("true")];
const EVICTABLE: [Option<&str>; 3] = [Some("true"), None, None];

#[test]
fn a_pod_is_born_protected_unless_its_manifest_opts_out() {
    let annotated =
        json!({"template": {"metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}}}});
    let cases = [
        (json!({}), PROTECTED),
        (json!({"eviction": {"safe": "OnUpgrade"}}), [Some("false"), Some("true"), None]),
        (json!({"eviction": {"safe": "Always"}}), EVICTABLE),
        (annotated, EVICTABLE),
    ];
    for (spec, marks) in cases {
        let mut case = Case::running(spec.clone());
        assert_eq!((case.settle(), case.marks()), (Step::Rest, marks), "{spec}");
    }
}

#[test]
fn a_server_that_may_have_players_survives_every_signal_but_the_autoscalers_and_death() {
    let cases = [
        (cordoned(), State::Running, true),
        (tainted("aws-node-termination-handler/spot-itn"), State::Running, true),
        (tainted("node.kubernetes.io/unreachable"), State::Running, false),
        (tainted("ToBeDeletedByClusterAutoscaler"), State::Exited, true),
        (tainted("node.kubernetes.io/out-of-service"), State::Failed, false),
    ];
    for (node, state, is_told) in cases {
        let mut case = Case::running(json!({}));
        case.surplus_at = Some(at(0));
        case.on(node.clone());
        assert_eq!((case.server.status().state, case.server.is_out_of_service()), (state, is_told), "{node}");
        assert!(state != State::Running || case.server.unprotected_mark().is_none());
    }
}

#[test]
fn a_pod_that_is_pending_on_a_silent_node_says_so_and_names_the_node() {
    let mut case = Case::applied(json!({}));
    case.node = Some(fixtures::node(tainted("node.kubernetes.io/unreachable")));
    case.report(json!({"status": null}));
    assert_eq!((case.why_not_ready(), &*case.server.status().node_name), ("NodeClosed", "node-a"));
}

#[test]
fn a_match_hears_the_reason_and_the_deadline() {
    let mut case = Case::known_idle();
    fixtures::allocate(&mut case.server);
    case.on(cordoned());
    assert_eq!(json!(case.server.spec.constraints)[0]["reason"], "NodeDraining");
    case.on(tainted("aws-node-termination-handler/spot-itn"));
    case.now = 500;
    assert_eq!(case.settle(), Step::Rest, "a cloud's deadline ends nothing by itself");
    let message = format!("the spot node is being reclaimed; the server ends by {}", at(120));
    let told = json!({"type": "NotInService", "effective": true, "reason": "NodeDoomed", "message": message, "timeAdded": at(0), "deadline": at(120)});
    assert_eq!(json!(case.server.spec.constraints), json!([told]));
    case.on(json!({}));
    assert!(case.server.is_serving());
}

#[test]
fn only_a_deadline_that_the_user_set_ends_a_match() {
    let order = |value: String| json!({"metadata": {"annotations": {"carrier.ocgi.dev/drain": value}}});
    let mut case = Case::known_idle();
    fixtures::allocate(&mut case.server);
    assert_eq!(case.on(order("true".into())), Step::Rest);
    assert_eq!(case.on(order("tomorrow".into())), Step::Rest);
    assert_eq!(case.on(order(at(60).to_string())), Step::RestUntil(at(60)));
    case.now = 60;
    assert_eq!(case.settle(), Step::Delete);
}

#[test]
fn protection_is_lifted_after_the_mark_and_restored_before_it_goes() {
    let mut case = Case::known_idle();
    case.surplus_at = Some(at(300));
    assert_eq!(case.settle(), Step::RestUntil(at(300)));
    case.now = 300;
    assert_eq!(
        (case.settle(), case.server.unprotected_mark().is_some(), case.marks()),
        (Step::UnprotectPod, true, PROTECTED)
    );
    assert_eq!((case.patch_pod(&Step::UnprotectPod), case.marks()), (Step::Rest, EVICTABLE));

    let request = json!({"type": "ProtectionRequested", "status": "True", "lastProbeTime": at(300)});
    case.server.status_mut().conditions.set(serde_json::from_value(request).unwrap(), at(300));
    assert_eq!((case.settle(), case.server.unprotected_mark().is_some()), (Step::ProtectPod, true));
    assert_eq!(
        (case.patch_pod(&Step::ProtectPod), case.server.unprotected_mark(), case.marks()),
        (Step::RestUntil(at(600)), None, PROTECTED)
    );
}

#[test]
fn a_pod_that_looks_protected_is_still_stamped_in_case_a_lift_is_in_flight() {
    let mut case = Case::known_idle();
    assert_eq!((case.on(cordoned()), case.server.is_out_of_service()), (Step::UnprotectPod, false));
    fixtures::allocate(&mut case.server);
    assert_eq!((case.settle(), case.marks()), (Step::ProtectPod, PROTECTED));
}

#[test]
fn an_uncordon_restores_protection() {
    let mut case = Case::known_idle();
    case.on(cordoned());
    case.patch_pod(&Step::UnprotectPod);
    assert_eq!(case.on(json!({})), Step::ProtectPod);
    case.patch_pod(&Step::ProtectPod);
    assert!(case.history.last().is_some_and(GameServer::is_available) && case.marks() == PROTECTED);
}
