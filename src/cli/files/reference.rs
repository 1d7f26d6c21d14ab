//! Writes `docs/reference.md` from the definitions.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use crate::{
    api::{
        crd,
        names::{GROUP, VERSION},
    },
    manifest::path_to,
};

pub fn markdown() -> String {
    let mut lines = vec![
        "# API reference\n".to_owned(),
        format!(
            "Every kind is in `{GROUP}/{VERSION}`, and has a namespace. `make crds` writes this page from `src/api`."
        ),
        "`[]` stands for each entry of a list, and `*` for each value of a map.".into(),
    ];
    for (_, definition) in crd::definitions() {
        let (names, schema) =
            (&definition["spec"]["names"], &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
        lines.push(format!("\n## {}\n\n{}\n", text(&names["kind"]), text(&schema["description"])));
        lines.push(format!("`kubectl get {}`, or {}.", text(&names["plural"]), codes(&names["shortNames"])));
        let mut table = Table::default();
        table.gather_rules(schema, "");
        lines.extend(table.rules.remove("").into_iter().flatten().map(|message| format!("{message}.")));
        for (part, inner) in schema["properties"].as_object().into_iter().flatten() {
            lines.push("\n| Field | Type | Default | Description |\n|---|---|---|---|".into());
            table.add(inner, part, is_required(schema, part));
            lines.append(&mut table.rows);
        }
    }
    lines.join("\n")
}

#[derive(Default)]
struct Table {
    rows: Vec<String>,
    /// The messages with which the API server refuses a value, by the field that they are about.
    rules: HashMap<String, BTreeSet<String>>,
}

impl Table {
    fn gather_rules(&mut self, schema: &Value, path: &str) {
        for rule in schema["x-kubernetes-validations"].as_array().into_iter().flatten() {
            let field = format!("{path}{}", text(&rule["fieldPath"]));
            self.rules.entry(field.trim_end_matches("[]").into()).or_default().insert(text(&rule["message"]));
        }
    }

    fn add(&mut self, schema: &Value, path: &str, is_needed: bool) {
        let default = match &schema["default"] {
            Value::Null if is_needed => "required".into(),
            Value::Null | Value::Object(_) => String::new(),
            value => format!("`{}`", text(value)),
        };
        let (inner, inner_path) = match (schema.get("items"), schema.get("additionalProperties")) {
            (Some(items), _) => (items, format!("{path}[]")),
            (_, Some(values)) => (values, format!("{path}.*")),
            _ => (schema, path.into()),
        };
        self.gather_rules(schema, path);
        if inner_path != path {
            self.gather_rules(inner, &inner_path);
        }
        let mut about = vec![text(&schema["description"]).replace('<', "&lt;")];
        about.extend(self.rules.remove(path).into_iter().flatten().map(|message| format!("<br>Rule: {message}.")));
        // Sets and Squads hold the spec of a server, which is listed once.
        let is_server_spec = path == "spec.template.spec" && inner["properties"]["sdk"].is_object();
        if is_server_spec {
            about.push("It has the fields of a [GameServer](#gameserver)'s, but not those of a running one.".into());
        }
        let cells = [format!("`{path}`"), type_of(schema), default, about.join(" ").trim().into()];
        self.rows.push(format!("| {} |", cells.map(|cell| cell.replace('|', "\\|")).join(" | ")));
        for (name, field) in inner["properties"].as_object().into_iter().flatten().filter(|_| !is_server_spec) {
            self.add(field, &path_to(&inner_path, name), is_required(inner, name));
        }
    }
}

fn is_required(schema: &Value, field: &str) -> bool {
    schema["required"].as_array().is_some_and(|required| required.iter().any(|name| name == field))
}

fn type_of(schema: &Value) -> String {
    let name = match (schema["type"].as_str(), schema["format"].as_str()) {
        _ if schema["enum"].is_array() => return codes(&schema["enum"]),
        _ if schema["x-kubernetes-int-or-string"] == true => return "integer or percentage".into(),
        (_, Some("date-time")) => "time".into(),
        (_, Some("byte")) => "base64".into(),
        (Some("array"), _) => "list".into(),
        _ if schema["additionalProperties"].is_object() => "map".into(),
        _ => text(&schema["type"]),
    };
    let bound = |keywords: [&str; 4]| keywords.into_iter().find_map(|keyword| schema[keyword].as_i64());
    let least = bound(["minimum", "minLength", "minItems", "minProperties"]);
    let most = bound(["maximum", "maxLength", "maxItems", "maxProperties"]).filter(|most| *most < i32::MAX.into());
    let bounds = match (least, most) {
        (Some(least), Some(most)) => format!(" ({least} to {most})"),
        (Some(least), None) => format!(" (from {least})"),
        (None, Some(most)) => format!(" (up to {most})"),
        (None, None) => String::new(),
    };
    let inner = schema.get("items").or_else(|| schema.get("additionalProperties"));
    format!("{name}{bounds}{}", inner.map(|inner| format!(" of {}", type_of(inner))).unwrap_or_default())
}

fn codes(list: &Value) -> String {
    list.as_array().into_iter().flatten().map(|item| format!("`{}`", text(item))).collect::<Vec<_>>().join(", ")
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_reference_is_not_stale() {
        assert!(include_str!("../../../docs/reference.md").trim_end() == super::markdown(), "run `make crds`");
    }
}
