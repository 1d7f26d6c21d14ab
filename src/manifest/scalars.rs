//! What kubectl takes a plain scalar for. Its rules are neither those of YAML 1.1 nor those of 1.2.

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

const BOOLEANS: [(&str, [&str; 11]); 2] = [
    ("true", ["y", "Y", "yes", "Yes", "YES", "on", "On", "ON", "true", "True", "TRUE"]),
    ("false", ["n", "N", "no", "No", "NO", "off", "Off", "OFF", "false", "False", "FALSE"]),
];
/// JSON cannot hold these, so they stay as they are, to be refused.
const NOT_FINITE: [&str; 12] =
    [".inf", ".Inf", ".INF", "+.inf", "+.Inf", "+.INF", "-.inf", "-.Inf", "-.INF", ".nan", ".NaN", ".NAN"];

/// Respells each key and value that readers differ on, so that all take it as kubectl does. No line moves.
pub fn respelt(text: &str) -> String {
    let (mut result, mut copied) = (String::new(), 0);
    // An error is left for the reader, which meets it in the same place.
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        if let Event::Scalar(word, ScalarStyle::Plain, _, None) = event
            && let Some(spelling) = spelling(&word)
            && let Some(range) = span.byte_range().filter(|range| text.get(range.clone()) == Some(&word))
            && let Some(before) = text.get(copied..range.start)
        {
            result.extend([before, &spelling]);
            copied = range.end;
        }
    }
    result + &text[copied..]
}

fn spelling(word: &str) -> Option<String> {
    if let Some((flag, _)) = BOOLEANS.iter().find(|(_, words)| words.contains(&word)) {
        return Some((*flag).into());
    }
    let is_like_a_boolean = BOOLEANS.iter().flat_map(|(_, words)| words).any(|it| it.eq_ignore_ascii_case(word));
    let is_like_a_number = word.starts_with(|c: char| c.is_ascii_digit() || "+-._".contains(c))
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c))
        && !NOT_FINITE.contains(&word);
    (is_like_a_boolean || is_like_a_number).then(|| number(word).unwrap_or_else(|| format!("\"{word}\"")))
}

/// In decimal. One that is too large for a float, such as the commit `1234e567`, is a string.
fn number(word: &str) -> Option<String> {
    let bare = if word.starts_with(['.', '_']) { word.into() } else { word.replace('_', "").to_lowercase() };
    let unsigned = bare.strip_prefix(['+', '-']).unwrap_or(&bare);
    let mut prefixes = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)].into_iter();
    let (digits, radix) =
        prefixes.find_map(|(prefix, radix)| Some((unsigned.strip_prefix(prefix)?, radix))).unwrap_or((unsigned, 10));
    match u64::from_str_radix(digits, radix) {
        Ok(whole) if !digits.starts_with('+') => {
            Some(format!("{}{whole}", if bare.starts_with('-') { "-" } else { "" }))
        }
        _ => {
            let float = bare.parse::<f64>().ok().filter(|float| float.is_finite())?;
            Some(format!("{float:?}").trim_end_matches(".0").into())
        }
    }
}
