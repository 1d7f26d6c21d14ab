//! Decodes a stored object without its field managers, which nothing here reads.
//!
//! They are half of a pod's JSON, and as a tree of small maps they would be most of the cost of decoding it.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;

#[derive(Deserialize)]
struct Outline<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata<'a> {
    #[serde(borrow)]
    managed_fields: &'a RawValue,
}

pub fn object<T: DeserializeOwned>(json: &str) -> serde_json::Result<T> {
    let Ok(Outline { metadata }) = serde_json::from_str(json) else { return serde_json::from_str(json) };
    let managers = metadata.managed_fields.get();
    let start = managers.as_ptr().addr() - json.as_ptr().addr();
    serde_json::from_str(&[&json[..start], "null", &json[start + managers.len()..]].concat())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn only_the_objects_own_managers_are_dropped() {
        let namesake = json!({"managedFields": "é"});
        let object = |managers| json!({"metadata": {"labels": namesake, "managedFields": managers}, "spec": namesake});
        let cases = [
            (object(json!([{"fieldsV1": {"f:spec": {}}}])), object(Value::Null)),
            (json!({"metadata": {"labels": namesake}}), json!({"metadata": {"labels": namesake}})),
            (json!([1]), json!([1])),
        ];
        for (stored, decoded) in cases {
            assert_eq!(super::object::<Value>(&format!("{stored:#}")).unwrap(), decoded);
        }
    }
}
