//! The Service of a server that asks for one: what to make, and where it lets players in.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::endpoint::{self, NO_NODE_ADDRESS, Waiting};
use crate::{
    api::{
        GameServer, Object,
        names::{label, reason},
        ports::{Binding, PortRange},
        server::LoadBalancerStatus,
        service::{Service, ServiceType},
    },
    controller::setback::Setback,
};

#[derive(Clone, Copy)]
pub enum Exposure<'a> {
    Unwanted,
    /// With the last failure to make it.
    Missing(Option<&'a Setback>),
    Made(ServiceType, &'a Service),
}

impl<'a> Exposure<'a> {
    pub fn of(server: &GameServer, service: Option<&'a Service>, setback: Option<&'a Setback>) -> Self {
        match (&server.spec.service, service.filter(|it| it.is_controlled_by(server) && !it.is_deleting())) {
            (None, _) => Self::Unwanted,
            (Some(_), None) => Self::Missing(setback.filter(|setback| setback.reason == reason::SERVICE_REFUSED)),
            (Some(request), Some(service)) => Self::Made(request.r#type, service),
        }
    }

    /// The Service's ports as an outside controller would list them, or what they wait for.
    pub fn listing(
        self,
        server: &GameServer,
        node_address: Option<&str>,
    ) -> Option<Result<LoadBalancerStatus, Waiting>> {
        Some(match self {
            Self::Unwanted => return None,
            Self::Missing(Some(refusal)) => Err((refusal.reason, refusal.message.clone().into())),
            Self::Missing(None) => Err(("AwaitingService", "the Service has not been made yet".into())),
            Self::Made(ServiceType::NodePort, service) => on_the_node(server, service, node_address),
            Self::Made(ServiceType::LoadBalancer, service) => on_the_balancer(server, service),
        })
    }
}

fn carried(server: &GameServer) -> impl Iterator<Item = Binding<'_>> {
    server.spec.bindings().filter(endpoint::is_balanced)
}

pub fn build(server: &GameServer) -> Option<Value> {
    let (request, key) = (server.spec.service.as_ref()?, server.service_key()?);
    let mut ports = BTreeSet::new();
    for Binding { port, container, .. } in carried(server) {
        for number in container.numbers() {
            ports.extend(port.protocol.on_the_wire().iter().map(|protocol| (number, *protocol)));
        }
    }
    let port = |(number, protocol): (u16, &str)| {
        let name = format!("{}-{number}", protocol.to_ascii_lowercase());
        json!({"name": name, "protocol": protocol, "port": number})
    };
    Some(json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {
            "name": key.name,
            "labels": {label::SERVER: server.name()},
            "annotations": request.annotations,
            "ownerReferences": server.as_owner(),
        },
        "spec": {
            "type": request.r#type,
            "loadBalancerClass": request.load_balancer_class,
            "selector": {label::SERVER: server.name()},
            "ports": ports.into_iter().map(port).collect::<Vec<_>>(),
            // A match must not pass through another node, which an autoscaler may remove.
            "externalTrafficPolicy": "Local",
            // Nor must a failed probe or a gap in its node's heartbeats cut its players off.
            "publishNotReadyAddresses": true,
        },
    }))
}

fn on_the_node(server: &GameServer, service: &Service, address: Option<&str>) -> Result<LoadBalancerStatus, Waiting> {
    let address = address.ok_or(NO_NODE_ADDRESS)?;
    let entry = |binding: Binding| {
        let port = binding.container.min_port;
        let missing = || ("NoNodePort", format!("the Service {} has no node port for {port}", service.name()).into());
        Ok(endpoint::ingress(&binding, address, PortRange::single(service.node_port(port).ok_or_else(missing)?)))
    };
    Ok(LoadBalancerStatus {
        domain: String::new(),
        ingress: carried(server).map(entry).collect::<Result<_, Waiting>>()?,
    })
}

fn on_the_balancer(server: &GameServer, service: &Service) -> Result<LoadBalancerStatus, Waiting> {
    let waiting = |what: &str| (GameServer::AWAITING_BALANCER, format!("the Service {} {what}", service.name()).into());
    let no_address = || waiting("has no address yet; its Events say why");
    let balancer = service.load_balancer().ok_or_else(no_address)?;
    if let Some((port, error)) = balancer.ports.iter().flatten().find_map(|it| Some((it.port, it.error.as_ref()?))) {
        return Err(waiting(&format!("cannot open port {port}: {error}")));
    }
    // Carrier's SDK shows a game no domain, so a host name stands in for the IP too.
    let address = balancer.ip.as_ref().or(balancer.hostname.as_ref()).ok_or_else(no_address)?;
    Ok(LoadBalancerStatus {
        domain: if balancer.ip.is_none() { address.clone() } else { String::new() },
        ingress: carried(server).map(|binding| endpoint::ingress(&binding, address, binding.container)).collect(),
    })
}
