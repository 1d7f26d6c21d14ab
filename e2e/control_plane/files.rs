//! `validate`, `render` and `convert`, held against a real API server and the real controller.

use std::path::Path;

use flattop::{
    api::{GameServer, Object, Squad},
    manifest,
};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::admission::{bad_manifests, carrier_manifests, is_kept};
use crate::harness::{
    kube::Kube,
    merged,
    nodes::Nodes,
    plane::Plane,
    process::{FLATTOP, Scratch, command, output},
    server, squad,
};

async fn flattop(arguments: &str, input: &str) -> Result<String, String> {
    output(command(FLATTOP).current_dir(env!("CARGO_MANIFEST_DIR")).args(arguments.split(' ')), input).await
}

/// Whether it succeeded, its standard output and its standard error.
async fn outcome(arguments: &[&str], file: &Path) -> (bool, String, String) {
    let ended = command(FLATTOP).args(arguments).arg(file).output().await.unwrap();
    (ended.status.success(), String::from_utf8(ended.stdout).unwrap(), String::from_utf8(ended.stderr).unwrap())
}

/// What `validate` finds in each manifest.
async fn findings(manifests: &[Value]) -> Vec<Vec<String>> {
    let (folder, text) = (Scratch::new(), manifests.iter().map(Value::to_string).collect::<Vec<_>>().join("\n---\n"));
    let (_, listed, errors) = outcome(&["validate", "-o", "json"], &folder.write("all.yaml", text)).await;
    let mut findings = vec![Vec::new(); manifests.len()];
    for finding in serde_json::from_str::<Vec<Value>>(&listed).expect(&errors) {
        let (line, text) = (finding["line"].as_u64().unwrap(), |key: &str| finding[key].as_str().unwrap());
        findings[usize::try_from(line / 2).unwrap()].push(format!("{}: {}", text("field"), text("message")));
    }
    findings
}

/// Asks the API server to create each one, as kubectl would, but to keep none.
async fn refusals(kube: &Kube, manifests: &[Value]) -> Vec<Option<String>> {
    let ask = async |manifest: &Value| {
        let (version, kind) = (manifest["apiVersion"].as_str().unwrap(), manifest["kind"].as_str().unwrap());
        let api = if version == "v1" { "api" } else { "apis" };
        let path =
            format!("/{api}/{version}/namespaces/games/{}s?dryRun=All&fieldValidation=Strict", kind.to_lowercase());
        let request = http::Request::post(path).header("content-type", "application/json");
        let request = request.body(manifest.to_string().into_bytes()).unwrap();
        kube.cluster.client().request_text(request).await.err().map(|error| error.to_string())
    };
    stream::iter(manifests).map(ask).buffered(4).collect().await
}

fn with(object: &Value, key: &str, value: Value) -> Value {
    let mut copy = object.clone();
    copy[key] = value;
    copy
}

/// Some are valid.
fn odd_metadata() -> Vec<Value> {
    let owner = |more: Value| merged::<Value>(json!({"apiVersion": "v1", "kind": "A", "name": "a", "uid": "1"}), &more);
    let (first, second) = (owner(json!({"controller": true})), owner(json!({"controller": true, "uid": "2"})));
    let mut all = vec![json!({"ownerReferences": [first, first]}), json!({"ownerReferences": [first, second]})];
    let values = [
        ("apiVersion", ""),
        ("apiVersion", "a/"),
        ("apiVersion", "a/b/c"),
        ("kind", ""),
        ("kind", "Event"),
        ("name", ""),
        ("uid", ""),
    ];
    all.extend(values.map(|(field, value)| json!({"ownerReferences": [owner(json!({field: value}))]})));
    let finalizers = json!([["bad name"], [""], ["plain"], ["a.b/c"], ["orphan", "foregroundDeletion"]]);
    all.extend(finalizers.as_array().unwrap().iter().map(|names| json!({"finalizers": names})));
    for prefix in ["BAD_", "a-", "a.", "-", "a"] {
        all.extend([json!({"generateName": prefix}), json!({"generateName": prefix, "name": null})]);
    }
    all.iter().map(|metadata| merged(server("a", json!({})), &json!({"metadata": metadata}))).collect()
}

/// A copy for each way to spoil each value in a manifest. Some are still valid.
fn mutations(manifest: &Value, pointer: &str, all: &mut Vec<Value>) {
    let value = manifest.pointer(pointer).unwrap();
    let (inner, others): (Vec<String>, Value) = match value {
        Value::Object(fields) => (
            fields.keys().cloned().collect(),
            json!([null, {}, "x", with(value, "Not a key", json!("x")), with(value, "typo", Value::Null)]),
        ),
        Value::Array(items) => {
            ((0..items.len()).map(|it| it.to_string()).collect(), json!([null, [], [items[0], items[0]], {}]))
        }
        Value::String(_) => (Vec::new(), json!([null, "", "Not valid!", "a".repeat(64), 7])),
        Value::Number(_) => (Vec::new(), json!([null, -1, 0, 1.5, 70_000, 3_000_000_000_u32, "7"])),
        _ => (Vec::new(), json!([null, "true"])),
    };
    for other in others.as_array().unwrap() {
        let mut copy = manifest.clone();
        *copy.pointer_mut(pointer).unwrap() = other.clone();
        all.push(copy);
    }
    // The API server takes the inside of a pod template on trust, so that has a test of its own.
    if !pointer.ends_with("/template") || value["spec"]["containers"].is_null() {
        for key in inner {
            mutations(manifest, &format!("{pointer}/{key}"), all);
        }
    }
}

#[tokio::test]
async fn validate_and_the_api_server_agree() {
    let plane = Plane::start().await;
    let (bad, said): (Vec<_>, Vec<_>) = bad_manifests().into_iter().unzip();
    for (found, said) in findings(&bad).await.iter().zip(said) {
        let field = said.split(':').next().unwrap();
        assert!(found.iter().any(|finding| finding.contains(field)), "{field} is not named in {found:?}");
    }

    let converted = manifest::parse(&flattop("convert e2e/agones", "").await.unwrap()).unwrap();
    let chosen = converted
        .into_iter()
        .filter(|it| ["everything", "by-chain", "by-list"].iter().any(|name| it["metadata"]["name"] == *name));
    let good: Vec<_> = carrier_manifests().into_iter().chain(chosen).collect();
    assert_eq!(findings(&good).await.concat(), Vec::<String>::new());
    let mut corpus = [good.clone(), bad, odd_metadata()].concat();
    for manifest in &good {
        for part in ["/metadata", "/spec", "/webhooks"].into_iter().filter(|part| manifest.pointer(part).is_some()) {
            mutations(manifest, part, &mut corpus);
        }
    }
    let (ours, theirs) = tokio::join!(findings(&corpus), refusals(&plane.kube, &corpus));
    let refused = theirs.iter().flatten().count();
    println!("the API server refuses {refused} of {} manifests", corpus.len());
    assert!(refused > 500 && corpus.len() - refused > 200);
    // Only the controller reads these.
    let is_beyond_it = |finding: &String| finding.contains("schedule: timeZone") || finding.contains("schedule: cron");
    let differences = corpus
        .iter()
        .zip(ours)
        .zip(theirs)
        .filter(|((_, ours), theirs)| ours.iter().all(is_beyond_it) == theirs.is_some());
    let differences: Vec<_> =
        differences.map(|((manifest, ours), theirs)| format!("{ours:?} against {theirs:?}: {manifest}")).collect();
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

#[tokio::test]
async fn an_unknown_field_without_a_value_is_refused_though_a_client_side_apply_drops_it() {
    let plane = Plane::start().await;
    let mut typos = [server("a", json!({})), server("b", json!({}))];
    typos[0]["spec"]["typo"] = Value::Null;
    typos[1]["spec"]["template"]["spec"]["typo"] = Value::Null;
    let expected = [["spec.typo: unknown field"], ["spec.template.spec.typo: unknown field"]];
    assert_eq!(findings(&typos).await, expected);
    for (verb, passes) in [("create", false), ("apply --server-side", false), ("apply", true)] {
        let said = plane.kube.kubectl(&format!("{verb} --dry-run=server -f -"), &typos[0].to_string()).await;
        assert_eq!(said.is_ok(), passes, "{verb}: {said:?}");
    }
}

#[tokio::test]
async fn validate_refuses_the_pod_templates_whose_pods_the_api_server_refuses() {
    let plane = Plane::start().await;
    plane.kube.run("create serviceaccount default").await;
    let game = |more: Value| json!({"containers": [merged::<Value>(json!({"name": "server", "image": "x"}), &more)]});
    let pod = |more: Value| merged::<Value>(game(json!({})), &more);
    let cases = [
        (game(json!({"resources": {"requests": {"cpu": 0.5}, "limits": {"cpu": "1", "memory": "1e9"}}})), None),
        (game(json!({"readinessProbe": {"tcpSocket": {"port": "game"}}, "imagePullPolicy": "", "env": null})), None),
        (
            merged(
                game(json!({"volumeMounts": [{"name": "a", "mountPath": "/a"}]})),
                &json!({"volumes": [{"name": "a", "emptyDir": {}}]}),
            ),
            None,
        ),
        (game(json!({"resoures": {}})), Some("containers[0].resoures")),
        (game(json!({"env": [{"name": "A", "value": 1}]})), Some("env[0].value")),
        (game(json!({"env": [{"value": "1"}]})), Some("env[0].name")),
        (game(json!({"args": "--fast"})), Some("args")),
        (game(json!({"resources": {"limits": {"memory": "1GB"}}})), Some("limits.memory")),
        (game(json!({"resources": {"limits": {"cpu": "500m"}, "requests": {"cpu": 1}}})), Some("requests.cpu")),
        (game(json!({"imagePullPolicy": "always"})), Some("imagePullPolicy")),
        (game(json!({"name": "Server"})), Some("containers[0].name")),
        (game(json!({"ports": [{"containerPort": 1, "protocol": "udp"}]})), Some("ports[0].protocol")),
        (game(json!({"ports": [{"containerPort": 70000}]})), Some("ports[0].containerPort")),
        (game(json!({"volumeMounts": [{"name": "absent", "mountPath": "/a"}]})), Some("volumeMounts[0].name")),
        (pod(json!({"initContainers": [{"name": "server", "image": "x"}]})), Some("initContainers[0].name")),
        (pod(json!({"initContainers": [{"name": "fetch"}]})), Some("initContainers[0].image")),
        (pod(json!({"nodeSelector": {"spot": true}})), Some("nodeSelector.spot")),
        (pod(json!({"restartPolicy": "never"})), Some("restartPolicy")),
        (pod(json!({"dnsPolicy": "Cluster"})), Some("dnsPolicy")),
        (pod(json!({"tolerations": [{"key": "a", "operator": "Exist"}]})), Some("tolerations[0].operator")),
        (pod(json!({"affinity": {"nodeAfinity": {}}})), Some("affinity.nodeAfinity")),
    ];
    let pods = cases
        .clone()
        .map(|(spec, _)| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}));
    let squads = cases.clone().map(|(spec, _)| squad("a", json!({}), json!({"template": {"spec": spec}})));
    let (ours, theirs) = tokio::join!(findings(&squads), refusals(&plane.kube, &pods));
    for (((spec, field), ours), theirs) in cases.iter().zip(ours).zip(theirs) {
        assert_eq!([ours.len(), theirs.iter().len()], [field.iter().len(); 2], "{spec}: {ours:?} against {theirs:?}");
        assert!(field.is_none_or(|field| ours[0].contains(&format!("{field}: "))), "{ours:?}");
    }
}

#[tokio::test]
async fn each_kind_of_agones_manifest_converts_passes_validate_and_runs() {
    let plane = Plane::start().await;
    let (kube, _leader) = (&plane.kube, plane.leader(&["--port-pools=voice=9000-9009"]).await);
    let _nodes = Nodes::start(kube, 1).await;
    let yaml = flattop("convert e2e/agones", "").await.unwrap();
    assert_eq!(flattop("validate -", &yaml).await.unwrap(), "12 objects valid; 1 of other APIs not checked");
    assert_eq!(flattop("convert -", &yaml).await.unwrap(), yaml);

    // What kubectl reads in the YAML is what was meant, which the JSON shows.
    let meant = manifest::parse(&flattop("convert e2e/agones -o json", "").await.unwrap()).unwrap();
    let stored = kube.kubectl("create --validate=strict -o json -f -", &yaml).await.unwrap();
    let stored: Vec<Value> = serde_json::Deserializer::from_str(&stored).into_iter().map(Result::unwrap).collect();
    assert_eq!(meant.len(), stored.len());
    for (meant, stored) in meant.iter().zip(&stored) {
        assert!(is_kept(meant, stored), "{meant}\nbecame\n{stored}");
    }

    let sizes =
        [("rolling", 2), ("by-buffer", 2), ("by-counter", 2), ("by-list", 1), ("by-schedule", 1), ("by-wasm", 1)];
    for (name, size) in sizes {
        let has_its_size =
            |it: &Squad| it.status.as_ref().is_some_and(|it| (it.desired_replicas, it.counts.replicas) == (size, size));
        kube.when(name, "to have its size", has_its_size).await;
    }
    let placed = kube.when("everything", "to have an endpoint", |it: &GameServer| it.status().endpoint.is_some()).await;
    let ports = placed.agones_ports();
    let names: Vec<_> = ports.iter().map(|(name, _)| name.as_str()).collect();
    assert_eq!(names, ["game", "both-tcp", "admin", "voice", "proxy", "inside", "both-udp"]);
    assert_eq!([ports[2].1, ports[3].1, ports[5].1, ports[6].1], [8001, 9000, 9100, ports[1].1]);
}

#[tokio::test]
async fn render_prints_the_pod_that_the_controller_makes() {
    let (plane, _leader, _nodes) = Plane::running(1).await;
    let in_place = json!({"replicas": 1, "strategy": {"type": "InplaceUpdate"}});
    let manifests = [
        server("one", json!({"sdk": "Carrier"})),
        squad("rolling", json!({"replicas": 1}), json!({"sdk": "Agones", "template": {"spec": {"hostNetwork": true}}})),
        squad("in-place", in_place, json!({})),
    ];
    let mut known = Vec::new();
    for (manifest, pool) in manifests.iter().zip(["10000-20000", "10001-20000", "10004-20000"]) {
        plane.kube.apply(manifest).await;
        let servers = plane
            .kube
            .servers_when("a new pod", |all| {
                all.iter().filter(|it| it.status().endpoint.is_some()).count() > known.len()
            })
            .await;
        let name = servers.iter().map(|it| it.name().to_owned()).find(|name| !known.contains(name)).unwrap();
        let made: Value = serde_json::from_str(&plane.kube.run(&format!("get pod {name} -o json")).await).unwrap();

        let arguments = format!("render - -o json -n games --sidecar-image=flattop:test --ports={pool}");
        let rendered = flattop(&arguments, &manifest.to_string())
            .await
            .unwrap()
            .replace("xxxxx", name.rsplit('-').next().unwrap());
        // The API server fills in its defaults, as it did for the other.
        let filled = plane
            .kube
            .kubectl(
                "create --dry-run=server -o json -f -",
                &rendered.replacen(&format!("\"name\": \"{name}\""), "\"name\": \"copy\"", 1),
            )
            .await;
        let filled: Value = serde_json::from_str(&filled.unwrap()).unwrap();
        assert_eq!(filled["spec"], merged::<Value>(made["spec"].clone(), &json!({"nodeName": null})));
        for part in ["labels", "annotations"] {
            assert_eq!(filled["metadata"][part], made["metadata"][part]);
        }
        known.push(name);
    }
}

#[tokio::test]
async fn findings_give_file_line_and_field_and_a_pipe_gets_all_or_nothing() {
    let folder = Scratch::new();
    let squad = include_str!("../../examples/squad.yaml");
    folder.write("a.yaml", "a: [\n");
    let typo = folder
        .write("b.yml", format!("\u{feff}{}", squad.replace("requests", "\"request\\e[2J\"").replace('\n', "\r\n")));
    folder.write("c.txt", "not a manifest");
    let (passed, found, said) = outcome(&["validate"], &folder.path("")).await;
    let found: Vec<_> =
        found.lines().map(|line| line.strip_prefix(folder.path("").to_str().unwrap()).unwrap()).collect();
    let field = "spec.template.spec.template.spec.containers[0].resources.request\u{fffd}[2J";
    assert!(found[0].starts_with("a.yaml:"), "{found:?}");
    assert_eq!(found[1..], [format!("b.yml:19: Squad/arena: {field}: unknown field")]);
    assert_eq!((passed, said.as_str()), (false, "error: found 2 problems\n"));

    let fleet = include_str!("../../examples/agones/arena.yaml");
    let refused = [
        ("render", typo, "b.yml:19"),
        ("convert", folder.write("orphan", fleet.replace("fleetName: arena", "fleetName: other")), "orphan:32"),
        ("convert", folder.write("empty", "# nothing\n"), "holds no manifest"),
        ("render", folder.write("large", vec![b' '; (16 << 20) + 1]), "larger than 16 MiB"),
        ("convert", folder.write("wide", b"\xff\xfea\0"), "not UTF-8"),
        ("render", folder.write("pool", squad.replace("name: game,", "pool: voice,")), "there is no port pool"),
    ];
    for (name, file, cause) in refused {
        let (passed, printed, said) = outcome(&[name], &file).await;
        assert!(!passed && printed.is_empty() && said.contains(cause), "{cause} is not in: {said}");
    }
    let (passed, _, said) = outcome(&["convert"], &folder.write("fleet", fleet)).await;
    assert!(passed && said.contains("fleet:14: Fleet/arena: spec.template.spec.ports[0]: host ports"), "{said}");
    assert!(flattop("validate examples", "").await.unwrap().ends_with("objects valid"));
}

#[tokio::test]
async fn kubectl_reads_the_strings_of_a_converted_file_as_they_were() {
    let strings = [
        "on",
        "No",
        "y",
        "~",
        "1e3",
        "0x1F",
        "017",
        "1_000",
        "1__0",
        "0X1F",
        "1234e567",
        "nO",
        "12:30:45",
        "2024-01-01",
        "=",
        "<<",
        ".inf",
        "1.",
        "a: b",
        "a #b",
        "*a",
        " a",
        "a ",
        "",
        "\n",
        "a\n\n\n",
        " a\nb",
        "a\n b \n",
        "\ta\nb",
        "a\n\tb",
        "a\r\nb",
        "a\n---\nb",
        "a\n\u{1b}[2J",
        "\u{7f}",
        "a\u{85}b\nc",
        "a\u{2028}b\nc",
        "\u{feff}a",
        "é😀",
        &"a  b ".repeat(50),
    ];
    let map = |text: &str| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {text: text, "z": text}});
    let given = strings.map(map);
    let list = json!({"kind": "List", "items": given.to_vec()}).to_string().replace('\u{7f}', "\\u007f");
    let yaml = flattop("convert -", &list).await.unwrap();
    assert!(!yaml.contains('\u{1b}'));
    let read = output(command("kubectl").args("patch --local -f - --type merge -p {} -o json".split(' ')), &yaml)
        .await
        .unwrap();
    let read: Vec<Value> = serde_json::Deserializer::from_str(&read).into_iter().map(Result::unwrap).collect();
    assert_eq!(read.len(), given.len());
    for (read, given) in read.iter().zip(&given) {
        assert_eq!(read, given);
    }
}

#[tokio::test]
async fn plain_scalars_are_read_as_kubectl_reads_them() {
    let words = "1234e567 12e03456 1e-999 nO tRue oN yEs nULL Null y N Yes OFF TRUE 089 0644 -017 0 00 1_000 1__0 _1 1_ 0o17 \
        0O17 0X1F -0x1F 0x 0x+1 0b1 +1 ++1 1e3 1E3 .5 1. 1_0.5 08.5 1.2.3 500m 1:20 2001-01-01 inf +inf nan .iNf -.nan --x";
    let values: Vec<_> = words.split(' ').map(|word| format!("- {word}\n- {{a: {word}}}\n")).collect();
    let keys = "{on: 1, n: 2, nO: 3, 010: 4, 1.50: 5, 1e3: 6, 'yes': 7}";
    let yaml = format!("apiVersion: v1\nkind: A\nmetadata: {{name: a}}\nkeys: {keys}\nvalues:\n{}", values.concat());
    let read = output(command("kubectl").args("patch --local -f - --type merge -p {} -o json".split(' ')), &yaml).await;
    assert_eq!(manifest::parse(&yaml).unwrap(), [serde_json::from_str::<Value>(&read.unwrap()).unwrap()]);
}

#[tokio::test]
async fn no_format_prints_a_control_character() {
    let map = r#"{"apiVersion": "v1", "kind": "ConfigMap", "data": {"a\u009b": "\u001b\u007f\u0080\u009f\u00a0"}}"#;
    let server =
        r#"{"apiVersion": "carrier.ocgi.dev/v1alpha1", "kind": "GameServer", "metadata": {"name": "\ta\n\u009b"}}"#;
    let folder = Scratch::new();
    for (name, input) in [("convert", map), ("validate", server)] {
        let file = folder.write(name, input);
        let (json, yaml) =
            (outcome(&[name, "-o", "json"], &file).await.1, outcome(&[name, "-o", "yaml"], &file).await.1);
        assert!(json.contains("\\u009b"), "{json}");
        assert!(![&json, &yaml].iter().any(|it| it.contains(|c: char| c.is_control() && c != '\n')), "{json}{yaml}");
        assert_eq!(manifest::parse(&yaml).unwrap(), [serde_json::from_str::<Value>(&json).unwrap()]);
    }
}
