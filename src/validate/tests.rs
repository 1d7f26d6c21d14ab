//! `e2e/control_plane/files.rs` compares the verdicts with a real API server's. Here are the words, and what it cannot see.

use kube_cel::CompiledSchema;
use serde_json::{Value, json};

use super::{Rules, Validator};
use crate::fixtures::{merged, pod_template};

fn said(validator: &Validator, object: &Value) -> String {
    let remarks = validator.check(object).into_iter().map(|it| format!("{}: {}", it.field, it.message));
    remarks.collect::<Vec<_>>().join("\n")
}

fn server(patch: &Value) -> Value {
    let spec = json!({"template": pod_template("game:1")});
    merged(
        json!({"apiVersion": "carrier.ocgi.dev/v1alpha1", "kind": "GameServer", "metadata": {"name": "one"}, "spec": spec}),
        patch,
    )
}

#[test]
fn a_finding_names_the_field_and_the_cause() {
    let ports = |port: Value| json!({"spec": {"ports": [port]}});
    let cases = [
        (json!({"spec": {"shceduling": "Default"}}), "spec.shceduling: unknown field; did you mean scheduling?"),
        (json!({"spec": {"sdk": "agones"}}), r#"spec.sdk: must be one of Carrier, Agones, None, not "agones""#),
        (ports(json!({"containerPort": "7654"})), r#"spec.ports[0].containerPort: must be a whole number, not "7654""#),
        (ports(json!({"containerPort": 65536})), "spec.ports[0].containerPort: must be at most 65535, not 65536"),
        (ports(json!({"hostPort": 1})), "spec.ports[0].hostPort: needs containerPort"),
        (json!({"metadata": {"labels": {"v": 1.5}}}), "metadata.labels.v: must be a string, not 1.5; put it in quotes"),
        (json!({"metadata": null}), "metadata.name: is required"),
        (
            json!({"metadata": {"name": "a".repeat(64)}}),
            "metadata.name: has at most 63 characters, because it is used as a label value",
        ),
        (
            json!({"spec": {"container": "a".repeat(3 << 20)}}),
            ": it is larger than the 3 MiB that the API server takes",
        ),
        (json!({"apiVersion": "agone.dev/v1"}), "apiVersion: unknown API; did you mean agones.dev/v1?"),
        (json!({"apiVersion": "v1", "kind": "Fleet"}), "apiVersion: unknown API; did you mean agones.dev/v1?"),
        (json!({"apiVersion": "fleet.example.com/v1", "kind": "Fleet"}), ""),
        (json!({"kind": null}), "kind: is required"),
        (json!({"kind": "Sqaud"}), "kind: must be one of GameServer, GameServerSet, Squad, WebhookConfiguration"),
        (json!({"apiVersion": "carrier.ocgi.dev/v1"}), "apiVersion: must be carrier.ocgi.dev/v1alpha1"),
        (json!({"apiVersion": "carrier.ocgi.io/v1alpha1"}), "apiVersion: must be carrier.ocgi.dev/v1alpha1"),
        (json!({"apiVersion": "v1"}), "apiVersion: must be carrier.ocgi.dev/v1alpha1"),
        (json!({"apiVersion": "agones.dev/v1"}), "apiVersion: this is for Agones: run `flattop convert` on it"),
        (json!({"apiVersion": "game.example.com/v1", "spec": 1}), ""),
        (json!({"apiVersion": "v1", "kind": "ConfigMap"}), ""),
        (json!("text"), ": this is not an object with an apiVersion and a kind"),
    ];
    let validator = Validator::new();
    for (patch, expected) in cases {
        assert_eq!(said(&validator, &server(&patch)), expected, "{patch}");
    }
}

#[test]
fn one_pass_finds_a_typo_a_broken_rule_and_each_slip_in_the_pod() {
    let game = json!({"name": "server", "image": "x", "resource": {}, "env": [{"name": "A", "value": 1}], "imagePullPolicy": "always"});
    let spec = json!({"helth": {}, "container": "game", "template": {"spec": {"containers": [game]}}});
    let expected = [
        "spec.container: no game container: name one container 'server', or set this to the name of one",
        "spec.helth: unknown field; did you mean health?",
        "spec.template.spec.containers[0].env[0].value: must be a string, not 1; put it in quotes",
        r#"spec.template.spec.containers[0].imagePullPolicy: must be one of Always, IfNotPresent, Never, not "always""#,
        "spec.template.spec.containers[0].resource: unknown field; did you mean resources?",
    ];
    assert_eq!(said(&Validator::new(), &server(&json!({"spec": spec}))), expected.join("\n"));
}

#[test]
fn a_field_without_a_value_is_absent_unless_it_is_unknown() {
    let mut server = server(&json!({}));
    let game = json!({"name": "server", "image": "x", "resource": null, "env": null});
    server["spec"] = json!({"typo": null, "health": null, "template": {"spec": {"containers": [game]}}});
    let expected =
        "spec.template.spec.containers[0].resource: unknown field; did you mean resources?\nspec.typo: unknown field";
    assert_eq!(said(&Validator::new(), &server), expected);
}

#[test]
fn a_schedule_that_the_controller_cannot_read_is_found() {
    let validator = Validator::new();
    for (cron, zone, cause) in [("0 25 * * *", "UTC", "cron"), ("0 1 * * *", "Europe/Pairs", "timeZone")] {
        let rule = json!({"name": "a", "buffer": 1, "schedule": {"cron": cron, "duration": "1h", "timeZone": zone}});
        let mut squad = server(&json!({"kind": "Squad"}));
        squad["spec"] = json!({"template": {"spec": squad["spec"]}, "autoscale": {"maxReplicas": 1, "rules": [rule]}});
        let said = said(&validator, &squad);
        assert!(said.starts_with(&format!("spec.autoscale.rules[0].schedule: {cause} ")), "{said}");
    }
}

/// Fails when a definition gains something that `validate` would pass over.
#[test]
fn every_keyword_and_rule_of_the_definitions_is_understood() {
    const UNDERSTOOD: &str = "type format enum pattern default description title required properties additionalProperties \
        items minimum maximum minLength maxLength minItems maxItems minProperties maxProperties x-kubernetes-validations \
        x-kubernetes-int-or-string x-kubernetes-preserve-unknown-fields x-kubernetes-list-type x-kubernetes-list-map-keys";
    fn keywords(schema: &Value) {
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            assert!(UNDERSTOOD.split(' ').any(|known| known == keyword), "{keyword}");
            match (keyword.as_str(), value.as_str()) {
                ("properties", _) => value.as_object().unwrap().values().for_each(keywords),
                ("items" | "additionalProperties", _) => keywords(value),
                ("pattern", Some(pattern)) => drop(regex::Regex::new(pattern).unwrap()),
                ("format", Some(it)) => {
                    assert!(["int32", "int64", "double", "byte", "date-time"].contains(&it), "{it}");
                }
                ("x-kubernetes-list-type", Some(it)) => assert_ne!(it, "set"),
                _ => {}
            }
        }
    }
    fn rules(schema: &CompiledSchema) {
        for compiled in &schema.validations {
            let rule = &compiled.as_ref().unwrap().rule.rule;
            assert!(!rule.contains("format.") && !rule.contains("oldSelf"), "{rule}");
        }
        schema
            .properties
            .values()
            .chain(schema.items.as_deref())
            .chain(schema.additional_properties.as_deref())
            .for_each(rules);
    }
    for kind in Validator::new().kinds {
        keywords(kind.schema.root());
        rules(&Rules::new(kind.schema.root()).0);
    }
}
