//! Adds the SDK sidecar to a pod.

use serde_json::{Map, Value, json};

use crate::api::{
    GameServer, Object,
    digest::quantity_in_nanos,
    names::annotation,
    pod_template::{Container, DraftSpec},
    server::Sdk,
};

const NAME: &str = "carrier-gameserver-sidecar";
const TOKEN_VOLUME: &str = "flattop-sidecar-token";

pub fn add(spec: &mut DraftSpec, server: &GameServer, image: &str) {
    let prefix = match server.spec.sdk {
        Sdk::Carrier => "CARRIER",
        Sdk::Agones => "AGONES",
        Sdk::None => return,
    };
    let ports = server.sdk_ports();
    let variables = [("GRPC", ports.grpc), ("HTTP", ports.http)]
        .map(|(protocol, port)| json!({"name": format!("{prefix}_SDK_{protocol}_PORT"), "value": port.to_string()}));
    let mut has_its_own = false;
    for container in spec.init_containers.iter_mut().chain(&mut spec.containers) {
        has_its_own |= container.name == NAME;
        container.env.retain(|declared| variables.iter().all(|ours| ours["name"] != declared["name"]));
        container.env.splice(..0, variables.clone());
        if container.name == NAME {
            mount_token(container);
        }
    }
    spec.volumes.push(token_volume());
    if !has_its_own {
        // First among the init containers, so that it starts before the game and outlasts it.
        spec.init_containers.insert(0, container(server, image));
    }
}

fn container(server: &GameServer, image: &str) -> Container {
    let request =
        |key, default| server.pod_annotation(key).filter(|text| quantity_in_nanos(text).is_some()).unwrap_or(default);
    let (cpu, memory) = (request(annotation::SIDECAR_CPU, "5m"), request(annotation::SIDECAR_MEMORY, "16Mi"));
    // A quota may demand limits. They leave room for a burst, and never fall below a request.
    let limit = |request, usual| if quantity_in_nanos(request) > quantity_in_nanos(usual) { request } else { usual };
    let ports = server.sdk_ports();
    let mut rest = Map::new();
    rest.insert("restartPolicy".into(), json!("Always"));
    rest.insert(
        "args".into(),
        json!([
            "sidecar",
            if server.spec.sdk == Sdk::Agones { "--sdk=agones" } else { "--sdk=carrier" },
            format!("--grpc-port={}", ports.grpc),
            format!("--http-port={}", ports.http)
        ]),
    );
    rest.insert(
        "securityContext".into(),
        json!({
            "runAsNonRoot": true,
            "runAsUser": 65532,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }),
    );
    if server.spec.template.outline().host_network {
        // Declared, so that the scheduler keeps servers with the same SDK ports apart.
        let declare = |port: u16| json!({"containerPort": port, "hostPort": port, "protocol": "TCP"});
        rest.insert("ports".into(), json!([declare(ports.grpc), declare(ports.http)]));
    }
    let mut container = Container {
        name: NAME.into(),
        image: image.into(),
        env: vec![
            json!({"name": "GAMESERVER_NAME", "value": server.name()}),
            json!({"name": "POD_NAMESPACE", "value": server.ns()}),
        ],
        resources: Some(json!({
            "requests": {"cpu": cpu, "memory": memory},
            "limits": {"cpu": limit(cpu, "500m"), "memory": limit(memory, "64Mi")},
        })),
        rest,
        ..Container::default()
    };
    mount_token(&mut container);
    container
}

fn mount_token(container: &mut Container) {
    let mount =
        json!({"name": TOKEN_VOLUME, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "readOnly": true});
    if let Value::Array(mounts) = container.rest.entry("volumeMounts").or_insert(json!([])) {
        mounts.push(mount);
    }
}

/// What Kubernetes would mount in every container, for the sidecar alone.
fn token_volume() -> Value {
    json!({"name": TOKEN_VOLUME, "projected": {"sources": [
        {"serviceAccountToken": {"path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
    ]}})
}
