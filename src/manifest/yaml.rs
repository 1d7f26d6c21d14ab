//! YAML as kubectl reads it. Reading keeps the line of every field, within limits that bound time and memory.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, SeqAccess},
};
use serde_json::{Map, Value};
use serde_saphyr::{Error, Spanned, budget::BudgetBreach};

use super::scalars::respelt;

const MAX_VALUES: usize = 4_000_000;
const MAX_TEXT: usize = 64 << 20;
const MAX_DEPTH: usize = 64;
const MAX_ALIASES: usize = 50_000;
/// Of all that the aliases of a file stand for.
const MAX_ALIASED_VALUES: usize = 250_000;

pub struct Node {
    pub value: Value,
    pub place: Place,
}

/// The line of a value, and those of its parts. What an alias stands for is where its anchor is.
#[derive(Default)]
pub struct Place {
    line: u64,
    fields: BTreeMap<String, Place>,
    items: Vec<Place>,
}

impl Place {
    pub fn line_of(&self, path: &str) -> u64 {
        let item = || {
            let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
            Some((self.items.get(index.parse::<usize>().ok()?)?, rest))
        };
        // A key may hold dots of its own, so the longest that fits is meant.
        let field = || {
            let path = path.strip_prefix('.').unwrap_or(path);
            let mut ends = [path.len()].into_iter().chain(path.rmatch_indices(['.', '[']).map(|(end, _)| end));
            ends.find_map(|end| Some((self.fields.get(&path[..end])?, &path[end..])))
        };
        item().or_else(field).map_or(self.line, |(inner, rest)| inner.line_of(rest))
    }

    pub fn into_items_of(mut self, key: &str) -> Vec<Self> {
        self.fields.remove(key).unwrap_or_default().items
    }
}

/// The documents that are not empty, or else the line and the cause.
pub fn parse(text: &str) -> Result<Vec<Node>, (Option<u64>, String)> {
    let options = serde_saphyr::options! {
        // For a number with a tag. `respelt` sees to the others.
        legacy_octal_numbers: true,
        with_snippet: false,
        emit_comments: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_ALIASED_VALUES },
        budget: serde_saphyr::budget! {
            max_nodes: MAX_VALUES,
            max_total_scalar_bytes: MAX_TEXT,
            max_depth: MAX_DEPTH,
            max_aliases: MAX_ALIASES,
            max_anchors: MAX_ALIASES,
            max_recorded_anchor_events: MAX_ALIASED_VALUES,
            // The limits above bound these, and one anchor that many documents use is no abuse.
            max_events: usize::MAX,
            max_documents: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
    };
    let text = text.trim_start_matches('\u{feff}');
    let text = with_separators(text).unwrap_or_else(|| respelt(text));
    let documents = serde_saphyr::from_multiple_with_options(&text, options)
        .map_err(|error| (error.location().map(|location| location.line()), explain(&error)))?;
    Ok(documents.into_iter().map(placed).filter(|node| !node.value.is_null()).collect())
}

/// jq and kubectl print one JSON object after another, which is YAML once each begins with `---`. No line moves.
fn with_separators(text: &str) -> Option<String> {
    let mut objects = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut separated, mut copied) = (String::new(), 0);
    while let Some(object) = objects.next() {
        object.ok()?;
        let (space, rest) =
            text[copied..objects.byte_offset()].split_once('{').filter(|(space, _)| space.trim().is_empty())?;
        separated.extend([space, if copied == 0 { "{" } else { "--- {" }, rest]);
        copied = objects.byte_offset();
    }
    Some(separated)
}

fn explain(error: &Error) -> String {
    let aliased = || format!("its aliases stand for more than {MAX_ALIASED_VALUES} values");
    match error {
        Error::Budget { breach, .. } => match breach {
            BudgetBreach::Nodes { .. } => format!("it holds more than {MAX_VALUES} keys and values"),
            BudgetBreach::Depth { .. } => format!("it nests more than {MAX_DEPTH} deep"),
            BudgetBreach::Aliases { .. } | BudgetBreach::Anchors { .. } => {
                format!("it has more than {MAX_ALIASES} aliases or anchors")
            }
            BudgetBreach::ScalarBytes { .. } | BudgetBreach::RecordedAnchorBytes { .. } => {
                format!("its aliases make it larger than {} MiB", MAX_TEXT >> 20)
            }
            BudgetBreach::RecordedAnchorEvents { .. } => aliased(),
            _ => error.to_string(),
        },
        Error::AliasReplayLimitExceeded { .. } => aliased(),
        Error::AliasError { error, .. } => explain(error),
        _ => error.render_with_formatter(&serde_saphyr::UserMessageFormatter),
    }
}

/// Documents that kubectl reads back as these objects, once the last line is ended.
pub fn write(objects: &[Value]) -> Result<String, serde_saphyr::SerializeError> {
    let document = |object| {
        let options = serde_saphyr::ser_options! {
            folded_wrap_chars: usize::MAX,
            prefer_block_scalars: suits_block_scalars(object),
        };
        serde_saphyr::to_string_with_options(object, options)
    };
    let text = objects.iter().map(document).collect::<Result<Vec<_>, _>>()?.join("---\n");
    // Any blank lines before the last break belong to a string.
    Ok(text.strip_suffix('\n').unwrap_or(&text).into())
}

/// kubectl refuses a block that begins with a tab, and breaks lines at more characters than YAML 1.2 does.
fn suits_block_scalars(value: &Value) -> bool {
    match value {
        Value::String(text) => {
            !text.starts_with(char::is_whitespace) && !text.contains(['\r', '\u{85}', '\u{2028}', '\u{2029}'])
        }
        Value::Array(items) => items.iter().all(suits_block_scalars),
        Value::Object(fields) => fields.values().all(suits_block_scalars),
        _ => true,
    }
}

fn placed(Spanned { mut value, defined, .. }: Spanned<Node>) -> Node {
    value.place.line = defined.line();
    value
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Visitor)
    }
}

struct Visitor;

impl<T: Into<Value>> From<T> for Node {
    fn from(scalar: T) -> Self {
        Self { value: scalar.into(), place: Place::default() }
    }
}

impl<'de> de::Visitor<'de> for Visitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(().into())
    }

    fn visit_none<E>(self) -> Result<Node, E> {
        Ok(().into())
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Node, E> {
        Ok(flag.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Node, E> {
        Ok(number.into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Node, E> {
        Ok(number.into())
    }

    /// kubectl sends `3.0` as `3`.
    fn visit_f64<E>(self, number: f64) -> Result<Node, E> {
        Ok(number.to_string().parse::<i64>().map_or_else(|_| number.into(), Node::from))
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Node, A::Error> {
        let (mut values, mut place) = (Vec::new(), Place::default());
        while let Some(item) = sequence.next_element()?.map(placed) {
            values.push(item.value);
            place.items.push(item.place);
        }
        Ok(Node { value: Value::Array(values), place })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let (mut values, mut place) = (Map::new(), Place::default());
        while let Some((key, field)) = map.next_entry::<Spanned<String>, Node>()? {
            place.fields.insert(key.value.clone(), Place { line: key.defined.line(), ..field.place });
            values.insert(key.value, field.value);
        }
        Ok(Node { value: Value::Object(values), place })
    }
}
