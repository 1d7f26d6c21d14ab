//! Digests of templates that do not depend on spelling.
//!
//! A changed digest rolls every Squad in a cluster, so nothing here may change what it returns for
//! a template that is valid today. The tests pin known values.

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::names::SUFFIX_LETTERS;

/// Values that Kubernetes fills in when they are left out.
const POD_DEFAULTS: [(&str, &str); 5] = [
    ("protocol", "TCP"),
    ("dnsPolicy", "ClusterFirst"),
    ("schedulerName", "default-scheduler"),
    ("terminationMessagePath", "/dev/termination-log"),
    ("terminationMessagePolicy", "File"),
];

/// Ten characters that are valid in a name.
pub fn digest(value: &Value) -> String {
    let hash = Sha256::digest(value.to_string());
    hash[..10].iter().map(|byte| char::from(SUFFIX_LETTERS[usize::from(byte % 27)])).collect()
}

/// Drops what is empty or at Kubernetes' default, and gives each quantity one spelling.
pub fn canonicalize(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(canonicalize),
        Value::Object(fields) => {
            fields.retain(|key, field| {
                match (key.as_str(), &mut *field) {
                    ("labels" | "annotations" | "matchLabels" | "nodeSelector", _) => {}
                    ("requests" | "limits", Value::Object(amounts)) => amounts.values_mut().for_each(respell_quantity),
                    _ => canonicalize(field),
                }
                !says_nothing(key, field)
            });
            fields.sort_keys();
        }
        _ => {}
    }
}

fn says_nothing(key: &str, value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        // An empty selector selects everything, and an absent one nothing.
        Value::Object(fields) => fields.is_empty() && !matches!(key, "labelSelector" | "namespaceSelector"),
        Value::String(text) => POD_DEFAULTS.contains(&(key, text)),
        Value::Bool(flag) => !flag && key == "hostNetwork",
        Value::Number(_) => false,
    }
}

fn respell_quantity(amount: &mut Value) {
    let text = amount.as_str().map_or_else(|| amount.to_string(), String::from);
    if let Some(nanos) = quantity_in_nanos(&text) {
        *amount = format!("{nanos}n").into();
    }
}

/// The exact value of a Kubernetes quantity such as `500m`, `1.5Gi` or `1e3`.
pub fn quantity_in_nanos(text: &str) -> Option<u128> {
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..).find(|(name, _)| *name == suffix);
    let decimal =
        ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter().zip(0..).find(|(name, _)| *name == suffix);
    let (factor, tens) = match (binary, decimal) {
        (Some((_, power)), _) => (1024_u128.pow(power), 9),
        (_, Some((_, power))) => (1, 3 * power),
        _ => (1, 9 + i32::from(suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?)),
    };
    let tens = tens - i32::try_from(fraction.len()).ok()?;
    let (scaled, shift) = (digits.checked_mul(factor)?, 10_u128.checked_pow(tens.unsigned_abs())?);
    if tens < 0 { Some(scaled.div_ceil(shift)) } else { scaled.checked_mul(shift) }
}

#[cfg(test)]
mod tests {
    use super::quantity_in_nanos;

    #[test]
    fn quantities_are_exact() {
        for (a, b) in [("0.5", "500m"), ("1Gi", "1024Mi"), ("1e3", "1k"), ("1.5Ki", "1536"), (".1", "100000u")] {
            assert_eq!(quantity_in_nanos(a).unwrap(), quantity_in_nanos(b).unwrap(), "{a} and {b}");
        }
        for bad in ["", "Mi", "1 Gi", "1.2.3", "-1", "1e999", "lots"] {
            assert_eq!(quantity_in_nanos(bad), None, "{bad}");
        }
    }
}
