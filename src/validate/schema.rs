//! The part of OpenAPI that the definitions and Kubernetes' own types use.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
};

use k8s_openapi::ByteString;
use regex::Regex;
use schemars::JsonSchema;
use serde_json::{Map, Value};

use super::rules;
use crate::{
    api::{digest::quantity_in_nanos, names},
    manifest::{self, Remark, abridged, path_to},
};

pub struct Schema {
    root: Value,
    patterns: RefCell<HashMap<String, Result<Regex, regex::Error>>>,
}

#[derive(Default)]
pub struct Verdict {
    pub remarks: Vec<Remark>,
    /// How many of them are about unknown fields, which no rule reads.
    unknown: usize,
}

impl Verdict {
    pub fn is_sound(&self) -> bool {
        self.remarks.len() == self.unknown
    }

    pub fn extend(&mut self, other: Self) {
        self.remarks.extend(other.remarks);
        self.unknown += other.unknown;
    }

    fn say(&mut self, path: &str, message: impl Into<String>) {
        self.remarks.push(Remark::new(path, message));
    }
}

impl Schema {
    pub fn new(root: Value) -> Self {
        Self { root, patterns: RefCell::default() }
    }

    pub fn of<T: JsonSchema>() -> Self {
        Self::new(schemars::schema_for!(T).to_value())
    }

    pub fn root(&self) -> &Value {
        &self.root
    }

    /// The value is at `path` in its object. A null field counts as absent, unless it is unknown.
    pub fn check(&self, value: &Value, path: &str) -> Verdict {
        let mut verdict = Verdict::default();
        self.walk(&self.root, value, path, &mut verdict);
        verdict
    }

    fn walk(&self, schema: &Value, value: &Value, path: &str, verdict: &mut Verdict) {
        if let Some(name) = schema["$ref"].as_str().and_then(|target| target.strip_prefix("#/$defs/")) {
            if !name.ends_with(".Quantity") {
                self.walk(&self.root["$defs"][name], value, path, verdict);
            } else if quantity(value).is_none() {
                verdict.say(path, format!("must be a quantity such as 500m or 2Gi, not {}", shown(value)));
            }
            return;
        }
        if let Some(message) = wrong_type(schema, value) {
            return verdict.say(path, message);
        }
        if let Some(message) = out_of_bounds(schema, value).or_else(|| self.wrong_form(schema, value)) {
            verdict.say(path, message);
        }
        match value {
            Value::Object(fields) => self.walk_fields(schema, fields, path, verdict),
            Value::Array(items) => self.walk_items(schema, items, path, verdict),
            _ => {}
        }
    }

    fn walk_fields(&self, schema: &Value, fields: &Map<String, Value>, path: &str, verdict: &mut Verdict) {
        let known = schema["properties"].as_object();
        for name in strings(&schema["required"]) {
            if fields.get(name).is_none_or(Value::is_null) && schema["properties"][name]["default"].is_null() {
                verdict.say(&path_to(path, name), "is required");
            }
        }
        let has_checked_keys = rules::checks_keys(schema);
        for (key, field) in fields {
            let path = path_to(path, key);
            if has_checked_keys
                && !field.is_null()
                && let Err(cause) = names::check_key(&abridged(key))
            {
                verdict.say(&path, cause);
            }
            match (schema["properties"].get(key).or_else(|| schema.get("additionalProperties")), known) {
                (Some(_), _) if field.is_null() => {}
                (Some(inner), _) => self.walk(inner, field, &path, verdict),
                (None, Some(known)) if schema["x-kubernetes-preserve-unknown-fields"] != true => {
                    let hint = nearest(key, known.keys().map(String::as_str)).map(|it| format!("; did you mean {it}?"));
                    verdict.say(&path, format!("{UNKNOWN}{}", hint.unwrap_or_default()));
                    verdict.unknown += 1;
                }
                _ => {}
            }
        }
    }

    fn walk_items(&self, schema: &Value, items: &[Value], path: &str, verdict: &mut Verdict) {
        let keys: Vec<_> = strings(&schema["x-kubernetes-list-map-keys"]).collect();
        let mut seen = HashSet::new();
        for (index, item) in items.iter().enumerate() {
            let path = format!("{path}[{index}]");
            self.walk(&schema["items"], item, &path, verdict);
            let identity: Vec<_> = keys.iter().filter_map(|key| item.get(key)).filter(|it| !it.is_null()).collect();
            if !identity.is_empty() && !seen.insert(identity) {
                verdict.say(&path, format!("has the same {} as an earlier entry", keys.join(" and ")));
            }
        }
    }

    fn wrong_form(&self, schema: &Value, value: &Value) -> Option<String> {
        let text = value.as_str()?;
        if schema["enum"].is_array() {
            return not_among(&strings(&schema["enum"]).collect::<Vec<_>>(), text);
        }
        let expected = match schema["format"].as_str() {
            Some("date-time") if !self.matches(RFC_3339, text) || text.parse::<jiff::Timestamp>().is_err() => {
                "be a time before the year 3000, such as 2030-01-31T18:00:00Z".into()
            }
            Some("byte") if text.is_empty() || manifest::typed::<ByteString>(value).is_err() => "be base64".into(),
            _ => format!("match {}", schema["pattern"].as_str().filter(|pattern| !self.matches(pattern, text))?),
        };
        Some(format!("must {expected}, not {}", shown(value)))
    }

    fn matches(&self, pattern: &str, text: &str) -> bool {
        let mut patterns = self.patterns.borrow_mut();
        let regex = patterns.entry(pattern.into()).or_insert_with(|| Regex::new(pattern));
        regex.as_ref().is_ok_and(|regex| regex.is_match(text))
    }
}

/// How the remark on an unknown field begins.
pub const UNKNOWN: &str = "unknown field";

/// jiff alone would also take a space for the T, or a time without seconds.
const RFC_3339: &str = "^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\\.[0-9]+)?(Z|[-+][0-9]{2}:[0-9]{2})$";

fn wrong_type(schema: &Value, value: &Value) -> Option<String> {
    let (fits, expected) = match schema["type"].as_str() {
        _ if schema["x-kubernetes-int-or-string"] == true => {
            (value.is_i64() || value.is_string(), "a whole number or a string")
        }
        Some("object") => (value.is_object(), "an object"),
        Some("array") => (value.is_array(), "a list"),
        Some("string") => (value.is_string(), "a string"),
        Some("integer") => (value.is_i64(), "a whole number"),
        Some("number") => (value.is_number(), "a number"),
        Some("boolean") => (value.is_boolean(), "true or false"),
        _ => return None,
    };
    let needs_quotes = schema["type"] == "string" && (value.is_number() || value.is_boolean());
    let hint = if needs_quotes { "; put it in quotes" } else { "" };
    (!fits).then(|| format!("must be {expected}, not {}{hint}", shown(value)))
}

fn out_of_bounds(schema: &Value, value: &Value) -> Option<String> {
    let count = |length: usize| serde_json::Number::from(length).as_f64();
    let (size, [least, most], verb, unit) = match value {
        Value::Number(number) => (number.as_f64()?, ["minimum", "maximum"], "be", ""),
        Value::String(text) => (count(text.chars().count())?, ["minLength", "maxLength"], "have", " characters"),
        Value::Array(items) => (count(items.len())?, ["minItems", "maxItems"], "have", " entries"),
        Value::Object(fields) => (
            count(fields.values().filter(|it| !it.is_null()).count())?,
            ["minProperties", "maxProperties"],
            "have",
            " entries",
        ),
        _ => return None,
    };
    let of_format = (schema["format"] == "int32").then_some(f64::from(i32::MAX));
    let (limit, bound) = match (schema[least].as_f64(), schema[most].as_f64().or(of_format)) {
        (Some(least), _) if size < least => ("at least", least),
        (_, Some(most)) if size > most => ("at most", most),
        _ => return None,
    };
    Some(format!("must {verb} {limit} {bound}{unit}, not {size}"))
}

pub fn not_among(choices: &[&str], text: &str) -> Option<String> {
    (!choices.contains(&text)).then(|| format!("must be one of {}, not {:?}", choices.join(", "), abridged(text)))
}

pub fn quantity(value: &Value) -> Option<u128> {
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    quantity_in_nanos(text.trim().trim_start_matches('+'))
}

/// The name that `given` is most likely a slip for.
pub fn nearest<'a>(given: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let given = given.to_lowercase();
    let alike = names.into_iter().filter(|name| name.len().abs_diff(given.len()) <= 4);
    let distances = alike.map(|name| (strsim::osa_distance(&given, &name.to_lowercase()), name));
    distances.filter(|(distance, name)| *distance <= (name.len() / 4).max(1)).min().map(|(_, name)| name)
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn shown(value: &Value) -> String {
    match value {
        Value::Object(_) => "an object".into(),
        Value::Array(_) => "a list".into(),
        Value::String(text) => format!("{:?}", abridged(text)),
        _ => value.to_string(),
    }
}
