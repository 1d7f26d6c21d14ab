//! The table of results: each cell's value in each run.

use std::{collections::HashMap, fmt};

use serde_json::{Value, json};

use crate::{
    agones::Tuning,
    measure::{Cost, percentile},
};

pub const OURS: &str = "Flattop";

#[derive(Default)]
pub struct Figures {
    rows: Vec<String>,
    columns: Vec<String>,
    column: String,
    cells: HashMap<(String, String), Vec<f64>>,
}

impl Figures {
    /// Later figures go in this column.
    pub fn column(&mut self, name: &str) {
        self.column = name.into();
    }

    /// More is better in a row that ends with "per s", and less in any other.
    pub fn add(&mut self, row: impl Into<String>, value: f64) {
        let row = row.into();
        eprintln!("{}: {row}: {value:.2}", self.column);
        for (names, name) in [(&mut self.rows, &row), (&mut self.columns, &self.column)] {
            if !names.contains(name) {
                names.push(name.clone());
            }
        }
        self.cells.entry((row, self.column.clone())).or_default().push(value);
    }

    /// A whole row: the cost of each of `count` pieces of work.
    pub fn add_cost(&mut self, row: &str, cost: &Cost, count: usize) {
        for (column, total) in [
            ("Time, ms", cost.seconds * 1000.0),
            ("Flattop's CPU, ms", cost.controller * 1000.0),
            ("The API server's CPU, ms", cost.api_server * 1000.0),
            ("Writes", cost.writes.of("").into()),
        ] {
            self.column(column);
            self.add(row, total / count as f64);
        }
    }

    fn runs(&self, row: &str, column: &str) -> Option<&[f64]> {
        self.cells.get(&(row.into(), column.into())).map(Vec::as_slice)
    }

    /// How many times better Flattop's median is than that of tuned Agones.
    fn lead(&self, row: &str) -> Option<f64> {
        let [ours, theirs] = [OURS, Tuning::Best.name()].map(|column| Some(percentile(self.runs(row, column)?, 50)));
        let ratio = if row.ends_with("per s") { ours? / theirs? } else { theirs? / ours? };
        (ratio.is_normal() && !row.contains('%')).then_some(ratio)
    }

    pub fn json(&self) -> String {
        let row = |row: &String| {
            let runs: Value = self.columns.iter().filter_map(|it| Some((it, self.runs(row, it)?))).collect();
            json!({"row": row, "runs": runs})
        };
        format!("{:#}", self.rows.iter().map(row).collect::<Value>())
    }
}

/// The median, and the range if there is one.
fn cell(runs: &[f64]) -> String {
    let digits = [100.0, 10.0].into_iter().take_while(|bound| percentile(runs, 50) < *bound).count();
    let [least, median, most] = [0, 50, 100].map(|rank| format!("{:.digits$}", percentile(runs, rank)));
    if least == most { median } else { format!("{median} ({least}-{most})") }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let has_peer = self.columns.iter().any(|column| column == Tuning::Best.name());
        let headings: Vec<_> = self.columns.iter().map(String::as_str).chain(has_peer.then_some("Lead")).collect();
        writeln!(f, "| Work | {} |\n|---|{}", headings.join(" | "), "---|".repeat(headings.len()))?;
        for row in &self.rows {
            let cells = self.columns.iter().map(|column| self.runs(row, column).map(cell));
            let lead = has_peer.then(|| self.lead(row).map(|ratio| format!("{ratio:.1}x")));
            let cells: Vec<_> = cells.chain(lead).map(Option::unwrap_or_default).collect();
            writeln!(f, "| {row} | {} |", cells.join(" | "))?;
        }
        Ok(())
    }
}
