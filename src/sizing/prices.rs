//! Reads hourly prices from a table that a spreadsheet has saved.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};

use crate::api::names::check_label_value;

/// By instance type, in lower case.
pub type Prices = BTreeMap<String, f64>;

/// The headings of the column of types, the likeliest first, as [`letters`] gives them.
const TYPE_HEADINGS: [&str; 8] =
    ["instancetype", "apiname", "machinetype", "instancename", "instance", "sku", "type", "name"];
const PRICE_WORDS: [&str; 9] = ["price", "cost", "hourly", "perhour", "usd", "eur", "gbp", "jpy", "ondemand"];
/// What else the heading of an hourly price may hold. A word comes before those that it begins with.
const FILLERS: [&str; 12] =
    ["hour", "hr", "h", "per", "rate", "spot", "linux", "list", "unit", "instance", "in", "node"];
const OTHER_PERIODS: [&str; 7] = ["month", "year", "annual", "week", "day", "daily", "minute"];
const NO_PRICE: [&str; 6] = ["", "-", "n/a", "na", "#n/a", "unavailable"];
const MOST_NAMED: usize = 10;

struct Row {
    line: u64,
    cells: Vec<String>,
}

impl Row {
    fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }
}

struct Table {
    rows: Vec<Row>,
    /// None for two columns that begin with their first type.
    headings: Option<Vec<String>>,
    type_column: usize,
}

fn letters(heading: &str) -> String {
    heading.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// A currency sign counts as the word `price`.
fn has(heading: &str, words: &[&str]) -> bool {
    let heading = letters(&heading.replace(['$', '€', '£', '¥'], "price"));
    words.iter().any(|word| heading.contains(word))
}

/// Any word that is not known may be another period, or another thing that is paid for.
fn has_only_known_words(heading: &str) -> bool {
    let letters = letters(heading);
    let mut rest = letters.as_str();
    while let Some(shorter) = PRICE_WORDS.iter().chain(&FILLERS).find_map(|word| rest.strip_prefix(word)) {
        rest = shorter;
    }
    rest.is_empty()
}

fn is_a_type(cell: &str) -> bool {
    check_label_value(cell).is_ok() && cell.contains(char::is_alphabetic) && cell.contains(char::is_numeric)
}

impl Table {
    fn split(text: &str, separator: u8) -> anyhow::Result<Vec<Row>> {
        let mut reader = csv::ReaderBuilder::new();
        let reader = reader.delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
        let mut rows = Vec::new();
        for record in reader.into_records() {
            let record = record?;
            // The reader's own count is of where it began to look, which may be some empty lines earlier.
            let began = record.position().map_or((0, 1), |at| (usize::try_from(at.byte()).unwrap_or(0), at.line()));
            let skipped = text.as_bytes()[began.0..].iter().take_while(|byte| b"\r\n".contains(byte));
            let line = began.1 + skipped.map(|byte| u64::from(*byte == b'\n')).sum::<u64>();
            let mut cells: Vec<_> = record.iter().map(|cell| cell.trim().trim_matches('"').trim().to_owned()).collect();
            cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
            rows.extend((!cells.is_empty()).then_some(Row { line, cells }));
        }
        Ok(rows)
    }

    /// Titles may come first. The separator is the one under which a row of headings, or of a type and a price, appears.
    fn find(text: &str) -> anyhow::Result<Self> {
        let mut bare = None;
        for separator in *b",;\t|" {
            let mut rows = Self::split(text, separator)?;
            let type_column = |row: &Row| {
                let find = |heading: &&str| row.cells.iter().position(|cell| letters(cell) == *heading);
                TYPE_HEADINGS.iter().find_map(find).filter(|_| row.cells.len() > 1)
            };
            if let Some((at, type_column)) = rows.iter().enumerate().find_map(|(at, it)| Some((at, type_column(it)?))) {
                let headings = rows.drain(..=at).next_back().map(|row| row.cells);
                return Ok(Self { rows, headings, type_column });
            }
            if let Some(at) = rows.iter().position(|row| row.cells.len() > 1 && is_a_type(row.cell(0))) {
                let body = rows.split_off(at);
                let headings = rows.pop().map(|row| row.cells).filter(|cells| cells.len() > 1);
                bare.get_or_insert(Self { rows: body, headings, type_column: 0 });
            }
        }
        bare.context("found no column of instance types; give the columns the headings instance_type and price")
    }

    fn price_column(&self, wanted: Option<&str>) -> anyhow::Result<usize> {
        let Some(headings) = &self.headings else {
            ensure!(wanted.is_none(), "found no row of headings with instance_type in it");
            return Ok(1);
        };
        let others = || headings.iter().enumerate().filter(|(at, it)| *at != self.type_column && !it.is_empty());
        let is_it = |(_, heading): &(usize, &String)| match wanted {
            Some(wanted) => letters(heading) == letters(wanted),
            None => has(heading, &PRICE_WORDS) && !has(heading, &OTHER_PERIODS),
        };
        match others().filter(is_it).collect::<Vec<_>>()[..] {
            [(column, heading)] if wanted.is_some() || has_only_known_words(heading) => Ok(column),
            _ => bail!(
                "cannot tell which column has the price of an hour; give --price-column one of {}",
                some_of(&others().map(|(_, heading)| format!("{heading:?}")).collect::<Vec<_>>(), ", ")
            ),
        }
    }
}

/// A price without its currency and unit, and the currency.
fn undress(cell: &str) -> (String, String) {
    let mut text = cell.to_lowercase().replace(|c: char| c.is_whitespace() || "'’".contains(c), "");
    if let Some(bare) = ["hourly", "perhour", "/hour", "/hr", "/h"].iter().find_map(|unit| text.strip_suffix(unit)) {
        text = bare.into();
    }
    let signs =
        [("us$", "$"), ("usd", "$"), ("$", "$"), ("eur", "€"), ("€", "€"), ("gbp", "£"), ("£", "£"), ("¥", "¥")];
    let without = |(sign, currency): (&str, &str)| {
        Some((text.strip_prefix(sign).or(text.strip_suffix(sign))?.to_owned(), currency.to_owned()))
    };
    signs.into_iter().find_map(without).unwrap_or((text, String::new()))
}

/// The decimal mark that a number shows beyond doubt. `1,234` shows none.
fn decimal_mark(number: &str) -> Option<char> {
    let (before, after) = number.rsplit_once(['.', ','])?;
    let mark = number[before.len()..].chars().next()?;
    let could_group = after.len() == 3 && (1..=3).contains(&before.len()) && !before.starts_with('0');
    (!could_group && !before.contains(mark)).then_some(mark)
}

fn number(text: &str, mark: Option<char>) -> Result<f64, &'static str> {
    let (mark, grouping) = if mark == Some(',') { (',', '.') } else { ('.', ',') };
    let (units, fraction) = text.split_once(mark).unwrap_or((text, ""));
    if units.contains(grouping) && (units.starts_with('0') || units.split(grouping).skip(1).any(|it| it.len() != 3)) {
        return Err("has another decimal mark than the other rows");
    }
    if text.contains(grouping) && !text.contains(mark) {
        return Err("could be in thousands or in thousandths; write every price with a decimal point and no grouping");
    }
    let point = if text.contains(mark) { "." } else { "" };
    let price =
        format!("{}{point}{fraction}", units.replace(grouping, "")).parse::<f64>().map_err(|_| "is not a number")?;
    if (1e-9..1e9).contains(&price) { Ok(price) } else { Err("is not a price above 0") }
}

/// The prices, and a sentence for each kind of row that gave none. `column` is the heading of the prices.
pub fn read(text: &str, column: Option<&str>) -> anyhow::Result<(Prices, Vec<String>)> {
    let table = Table::find(text)?;
    let (price_column, width) = (table.price_column(column)?, table.headings.as_ref().map_or(2, Vec::len));
    let mark = table.rows.iter().find_map(|row| decimal_mark(&undress(row.cell(price_column)).0));
    let (mut found, mut errors, mut skipped) = (BTreeMap::<String, (f64, u64)>::new(), Vec::new(), Vec::new());
    let mut currency = String::new();
    for row in table.rows.iter().filter(|row| Some(&row.cells) != table.headings.as_ref()) {
        let (name, cell) = (row.cell(table.type_column).to_lowercase(), row.cell(price_column));
        if NO_PRICE.contains(&cell.to_lowercase().as_str()) || name.starts_with("total") || name.starts_with('#') {
            skipped.push(format!("{} (line {})", row.cell(table.type_column), row.line));
            continue;
        }
        let (bare, sign) = undress(cell);
        if currency.is_empty() {
            currency.clone_from(&sign);
        }
        let error = match number(&bare, mark) {
            _ if row.cells.len() > width => {
                format!("it has {} cells, and the table has {width} columns", row.cells.len())
            }
            _ if name.is_empty() || check_label_value(&name).is_err() => format!("{name:?} is not an instance type"),
            _ if !sign.is_empty() && sign != currency => {
                format!("{cell:?} is not in {currency}, as the rows before are")
            }
            Err(error) => format!("the price of {name}, {cell:?}, {error}"),
            Ok(price) => match *found.entry(name.clone()).or_insert((price, row.line)) {
                (first, _) if first.total_cmp(&price).is_eq() => continue,
                (_, line) => format!("{name} has another price in line {line}; keep one region and one way to pay"),
            },
        };
        errors.push(format!("line {}: {error}", row.line));
    }
    ensure!(errors.is_empty(), "{}", some_of(&errors, "\n"));
    ensure!(!found.is_empty(), "it has no prices");
    let notes = (!skipped.is_empty()).then(|| format!("rows without the price of a type: {}", some_of(&skipped, ", ")));
    Ok((found.into_iter().map(|(name, (price, _))| (name, price)).collect(), notes.into_iter().collect()))
}

/// The first few, and how many more there are.
pub fn some_of(all: &[impl AsRef<str>], separator: &str) -> String {
    let mut named: Vec<_> = all.iter().take(MOST_NAMED).map(|it| it.as_ref().to_owned()).collect();
    named.extend((all.len() > MOST_NAMED).then(|| format!("and {} more", all.len() - MOST_NAMED)));
    named.join(separator)
}
