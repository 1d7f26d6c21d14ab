//! A server as a game written for Carrier expects to see it.

use kube::ResourceExt;

use crate::{
    api::{
        Condition, GameServer, Object, ports,
        server::{Constraint, Ingress, IngressPort},
    },
    sidecar::{seconds, shown_annotations},
    wire::carrier::{
        self,
        game_server::{
            ObjectMeta, Spec, Status, spec,
            status::{
                GameServerCondition, LoadBalancerStatus,
                load_balancer_status::{
                    LoadBalancerIngress,
                    load_balancer_ingress::{LoadBalancerPort, load_balancer_port::PortRange},
                },
            },
        },
    },
};

pub fn of(server: &GameServer) -> carrier::GameServer {
    let object_meta = ObjectMeta {
        name: server.name().into(),
        namespace: server.ns().into(),
        uid: server.id().into(),
        resource_version: server.resource_version().unwrap_or_default(),
        generation: server.metadata.generation.unwrap_or_default(),
        creation_timestamp: seconds(server.metadata.creation_timestamp.as_ref()),
        deletion_timestamp: seconds(server.metadata.deletion_timestamp.as_ref()),
        annotations: shown_annotations(server),
        labels: server.labels().clone(),
    };
    let spec = Spec {
        constraints: server.spec.constraints.iter().map(constraint).collect(),
        readiness_gates: server.readiness_gates().map(String::from).collect(),
        deletable_gates: server.spec.deletable_gates.clone(),
    };
    let status = server.status();
    let balancer = status.load_balancer_status.as_ref();
    let status = Status {
        state: format!("{:?}", status.state),
        address: status.address.clone(),
        node_name: status.node_name.clone(),
        load_balancer_status: balancer
            .map(|it| LoadBalancerStatus { ingress: it.ingress.iter().map(ingress).collect() }),
        conditions: status.conditions.0.iter().map(condition).collect(),
    };
    carrier::GameServer { object_meta: Some(object_meta), spec: Some(spec), status: Some(status) }
}

fn constraint(constraint: &Constraint) -> spec::Constraint {
    spec::Constraint {
        r#type: constraint.r#type.clone(),
        effective: constraint.effective.unwrap_or_default(),
        message: constraint.message.clone(),
        time_added: seconds(constraint.time_added.as_ref()),
    }
}

fn condition(condition: &Condition) -> GameServerCondition {
    GameServerCondition {
        r#type: condition.r#type.clone(),
        status: format!("{:?}", condition.status),
        last_probe_time: seconds(condition.last_probe_time.as_ref()),
        last_transition_time: seconds(condition.last_transition_time.as_ref()),
        message: condition.message.clone(),
    }
}

fn ingress(ingress: &Ingress) -> LoadBalancerIngress {
    let range =
        |range: ports::PortRange| PortRange { min_port: range.min_port.into(), max_port: range.max_port.into() };
    let port = |port: &IngressPort| LoadBalancerPort {
        container_port: port.container_port.map(i32::from),
        external_port: port.external_port.map(i32::from),
        container_port_range: port.container_port_range.map(range),
        external_port_range: port.external_port_range.map(range),
        protocol: port.protocol.clone(),
        name: port.name.clone(),
    };
    LoadBalancerIngress { ip: ingress.ip.clone(), ports: ingress.ports.iter().map(port).collect() }
}
