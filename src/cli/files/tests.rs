use clap::Parser;
use serde_json::{Value, json};

use super::render::{Options, pods_of};
use crate::{
    convert::convert,
    fixtures::merged,
    manifest::{self, Document},
    validate::Validator,
};

#[derive(Parser)]
struct Render {
    #[command(flatten)]
    options: Options,
}

fn pointers(value: &Value, at: &str) -> Vec<String> {
    let keys: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, field)| (key.replace('/', "~1"), field)).collect(),
        Value::Array(items) => items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
        _ => Vec::new(),
    };
    keys.into_iter().flat_map(|(key, inner)| pointers(inner, &format!("{at}/{key}"))).chain([at.into()]).collect()
}

/// A copy with each of a few types in each place, and copies with several changes at random.
fn mutants(object: &Value, random: &mut fastrand::Rng) -> Vec<Value> {
    let others =
        [json!(null), json!([]), json!("x"), json!(1), json!({}), json!(""), json!(true), json!([null]), json!(-1)];
    let (places, mut all) = (pointers(object, ""), Vec::new());
    for (place, other) in places.iter().flat_map(|place| others[..4].iter().map(move |other| (place, other))) {
        let mut copy = object.clone();
        *copy.pointer_mut(place).unwrap() = other.clone();
        all.push(copy);
    }
    for _ in 0..150 {
        let mut copy = object.clone();
        for _ in 0..random.usize(1..4) {
            let borrowed = object.pointer(random.choice(&places).unwrap()).unwrap();
            let other = random.choice(&others).filter(|_| random.bool()).unwrap_or(borrowed);
            if let Some(place) = copy.pointer_mut(random.choice(&places).unwrap()) {
                *place = other.clone();
            }
        }
        all.push(copy);
    }
    all
}

fn documents(objects: &[Value]) -> Vec<Document> {
    manifest::documents("in", &json!({"kind": "List", "items": objects}).to_string()).unwrap()
}

#[test]
fn no_value_in_any_place_makes_convert_validate_or_render_panic() {
    let server = manifest::parse(include_str!("../../../e2e/agones/servers.yaml")).unwrap().remove(0);
    let marks = json!({
        "labels": {"agones.dev/safe-to-evict": "true"},
        "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"},
    });
    let mut server: Value = merged(server, &json!({"spec": {"template": {"metadata": marks}}, "status": {}}));
    server["spec"]["template"]["spec"]["containers"][0]["livenessProbe"] = json!({});
    let arena = manifest::parse(include_str!("../../../examples/agones/arena.yaml")).unwrap();
    let scaler = json!({"apiVersion": "a.b/v1", "kind": "A", "spec": {"scaleTargetRef": {"apiVersion": "agones.dev/v1", "kind": "Fleet"}}});
    let random = &mut fastrand::Rng::with_seed(1);

    let mut theirs = [mutants(&server, random), mutants(&arena[0], random), mutants(&scaler, random)].concat();
    // An autoscaler is read only beside its Fleet, so each pair has a namespace.
    for (index, autoscaler) in mutants(&arena[1], random).into_iter().enumerate() {
        for mut object in [arena[0].clone(), autoscaler] {
            manifest::set(&mut object, &["metadata", "namespace"], format!("n{index}"));
            theirs.push(object);
        }
    }
    let (result, validator) = (convert(&documents(&theirs)), Validator::new());
    let invalid = result.objects.iter().filter(|object| !validator.check(object).is_empty()).count();
    assert!(0 < invalid && invalid < result.objects.len() && invalid <= result.errors.len());

    let ours = convert(&documents(&[vec![server], arena].concat())).objects;
    let ours: Vec<_> = ours.iter().flat_map(|object| mutants(object, random)).collect();
    let Render { options } = Render::parse_from(["render", "-", "--port-pools=voice=9000-9009"]);
    let (pods, findings) = pods_of(&documents(&ours), &options);
    assert!(pods.len() > 50 && findings.len() > 50, "{} pods and {} findings", pods.len(), findings.len());
}
