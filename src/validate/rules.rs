//! The CEL rules of a definition.

use kube_cel::CompiledSchema;
use regex::Regex;
use serde_json::Value;

use crate::manifest::{self, Remark};

const RULES: &str = "x-kubernetes-validations";
/// The evaluator lacks this function. The walk of the schema stands in for it, and so can name the key as well.
const KEY_RULE: &str = "self.all(key, !format.qualifiedName().validate(key).hasValue())";

pub fn checks_keys(schema: &Value) -> bool {
    schema[RULES].as_array().is_some_and(|rules| rules.iter().any(|rule| rule["rule"] == KEY_RULE))
}

pub struct Rules(pub CompiledSchema);

impl Rules {
    pub fn new(schema: &Value) -> Self {
        let mut schema = schema.clone();
        if let Ok(optional) = Regex::new(r"([\w.]+)\.\?(\w+)\.orValue\(([^()]*)\)") {
            adapt(&mut schema, &optional);
        }
        Self(kube_cel::compile_schema(&schema))
    }

    pub fn check(&self, object: &Value) -> Vec<Remark> {
        let mut object = object.clone();
        // The API server makes a name before it applies the rules, of at most 63 characters.
        if object["metadata"]["name"].is_null() {
            manifest::set(&mut object, &["metadata", "name"], "generated");
        }
        let errors = kube_cel::validate_compiled(&self.0, &object, None).err().into_iter().flatten();
        // A rule on the whole object has no path, and begins its message with one.
        let remark = |error: kube_cel::ValidationError| match error.message.split_once(' ') {
            Some((field, rest)) if error.field_path.is_empty() && field.contains('.') => Remark::new(field, rest),
            _ => Remark::new(error.field_path.trim_start_matches('.'), error.message),
        };
        errors.map(remark).collect()
    }
}

/// Gives the rules as they stand for a new object, in the syntax without optional values that the evaluator reads.
fn adapt(schema: &mut Value, optional: &Regex) {
    if let Some(Value::Array(rules)) = schema.get_mut(RULES) {
        rules.retain_mut(|rule| {
            let text = rule["rule"].as_str().unwrap_or_default();
            let applies = text != KEY_RULE && (rule["optionalOldSelf"] == true || !text.contains("oldSelf"));
            let text = text.replace("oldSelf.hasValue()", "false");
            rule["rule"] = optional.replace_all(&text, "(has($1.$2) ? $1.$2 : $3)").into();
            applies
        });
    }
    if let Value::Object(parts) = schema {
        parts.values_mut().for_each(|part| adapt(part, optional));
    }
}
