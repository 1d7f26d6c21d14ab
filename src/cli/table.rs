//! Tables as kubectl prints them.

use jiff::Timestamp;

use super::printable;

pub fn render<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let cell = |text: String| if text.is_empty() { "-".into() } else { one_line(&text) };
    let rows: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).map(|row| row.map(cell)).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("   ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn one_line(text: &str) -> String {
    printable(&text.replace(['\n', '\t'], " "))
}

pub fn age(since: Timestamp) -> String {
    age_at(since, Timestamp::now())
}

pub fn age_at(since: Timestamp, now: Timestamp) -> String {
    match now.duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h{}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d", seconds / 86400),
    }
}
