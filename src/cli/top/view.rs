//! The screen of `top`, and the same tables as plain text.

use ratatui::{
    Frame,
    crossterm::event::{KeyCode, KeyEvent, KeyModifiers},
    layout::{Constraint, Layout, Rect},
    style::{Color, Style},
    text::{Line, Span},
    widgets::{Block, Borders, Row, Sparkline, Table},
};

use super::board::{SquadRow, Summary, WINDOW};
use crate::{
    api::{stage::Stage, verdict::Verdict},
    cli::{
        status::nodes,
        style::{Palette, Tone},
        table::{self, one_line},
    },
};

const SQUADS: [&str; 10] =
    ["NAMESPACE", "SQUAD", "DESIRED", "AVAILABLE", "ALLOCATED", "RESERVED", "OTHER", "ALLOC/MIN", "ROLLOUT", "PROBLEM"];
const NODES: [&str; 7] = ["NODE", "VERDICT", "SERVERS", "LIVE", "READY", "EVICTABLE", "CAUSE"];

type Cells<const N: usize> = [(Tone, String); N];

fn squad_cells(row: &SquadRow) -> Cells<10> {
    let shown = [Stage::Available, Stage::Allocated, Stage::Reserved];
    let [available, allocated, reserved] =
        shown.map(|stage| (stage.into(), row.states.get(&stage).unwrap_or(&0).to_string()));
    let others = || row.states.iter().filter(|(stage, _)| !shown.contains(stage));
    [
        (Tone::Plain, row.namespace.clone()),
        (Tone::Strong, if row.name.is_empty() { "(none)".into() } else { row.name.clone() }),
        (Tone::Plain, row.desired_replicas.map(|count| count.to_string()).unwrap_or_default()),
        available,
        allocated,
        reserved,
        (
            others().next().map_or(Tone::Faint, |(worst, _)| (*worst).into()),
            others().map(|(_, count)| count).sum::<u32>().to_string(),
        ),
        (Tone::Plain, row.allocations_last_minute.to_string()),
        row.rollout.map_or((Tone::Plain, String::new()), |state| (state.tone(), format!("{state:?}"))),
        (Tone::Bad, row.problem.clone().unwrap_or_default()),
    ]
}

fn node_cells(row: &nodes::Row) -> Cells<7> {
    let tone = match row.verdict {
        Verdict::Fine => Tone::Good,
        Verdict::Avoid | Verdict::Drain => Tone::Waiting,
        Verdict::Unreachable | Verdict::Doomed | Verdict::Dead => Tone::Bad,
    };
    let [servers, live, ready, evictable] = [row.tally.servers, row.tally.live, row.tally.ready, row.tally.evictable]
        .map(|it| (Tone::Plain, it.to_string()));
    let (name, verdict) = ((Tone::Strong, row.name.into()), (tone, row.verdict.to_string()));
    [name, verdict, servers, live, ready, evictable, (tone, row.cause.clone())]
}

pub fn text(summary: &Summary) -> String {
    let squads = table::render(SQUADS, summary.squads.iter().map(|row| squad_cells(row).map(|(_, text)| text)));
    let nodes = table::render(NODES, summary.nodes.iter().map(|row| node_cells(row).map(|(_, text)| text)));
    if summary.nodes.is_empty() { squads } else { format!("{squads}\n\n{nodes}") }
}

pub struct View {
    palette: Palette,
    /// Empty for all.
    namespace: String,
    /// Shown in place of the nodes.
    without_nodes: Option<&'static str>,
    /// The table that the keys scroll, and the first row shown of each.
    focus: usize,
    first_rows: [usize; 2],
}

impl View {
    pub fn new(palette: Palette, namespace: &str, without_nodes: Option<&'static str>) -> Self {
        Self { palette, namespace: namespace.into(), without_nodes, focus: 0, first_rows: [0; 2] }
    }

    /// Says whether to go on.
    pub fn press(&mut self, key: KeyEvent) -> bool {
        let first = &mut self.first_rows[self.focus];
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Down | KeyCode::Char('j') => *first = first.saturating_add(1),
            KeyCode::Up | KeyCode::Char('k') => *first = first.saturating_sub(1),
            KeyCode::PageDown => *first = first.saturating_add(10),
            KeyCode::PageUp => *first = first.saturating_sub(10),
            KeyCode::Home => *first = 0,
            KeyCode::End => *first = usize::MAX,
            KeyCode::Tab | KeyCode::BackTab => self.focus = 1 - self.focus,
            _ => {}
        }
        true
    }

    /// `warning` says why the figures may be out of date.
    pub fn draw(&mut self, frame: &mut Frame, summary: &Summary, warning: Option<&str>) {
        let room = frame.area().height.saturating_sub(6);
        let needs = |rows: usize| u16::try_from(rows + 3).unwrap_or(u16::MAX);
        // Each table has half of the room, and whatever the other does not need.
        let for_squads =
            needs(summary.squads.len()).min((room / 2).max(room.saturating_sub(needs(summary.nodes.len()))));
        let [one, four] = [1, 4].map(Constraint::Length);
        let [head, chart, squads, nodes, foot] =
            Layout::vertical([one, four, Constraint::Length(for_squads), Constraint::Fill(1), one]).areas(frame.area());

        let place = if self.namespace.is_empty() { "all namespaces" } else { &self.namespace };
        let mut totals = vec![self.span(Tone::Strong, &format!("flattop top: {place}"))];
        for stage in Stage::ALL.into_iter().rev() {
            let count: u32 = summary.squads.iter().filter_map(|row| row.states.get(&stage)).sum();
            totals.extend((count > 0).then(|| self.span(stage.into(), &format!("   {count} {stage}"))));
        }
        frame.render_widget(Line::from(totals), head);

        let (all, peak) = (summary.allocations.iter().sum::<u64>(), summary.allocations.iter().max().unwrap_or(&0));
        let title = format!("Allocations: {all} in the last minute, at most {peak} a second ");
        let width = usize::from(chart.width);
        let bars = (1..=width).map(|column| summary.allocations[(column * WINDOW).div_ceil(width) - 1]);
        let line = Sparkline::default().data(bars).style(self.style(Tone::Busy));
        frame.render_widget(line.block(self.block(Tone::Plain, &title)), chart);

        // The namespace is in the heading, unless there are many.
        let hidden = usize::from(!self.namespace.is_empty());
        let rows: Vec<_> = summary.squads.iter().map(|row| squad_cells(row)[hidden..].to_vec()).collect();
        self.table(frame, squads, 0, &SQUADS[hidden..], &rows);
        if let Some(cause) = self.without_nodes {
            frame.render_widget(self.block(Tone::Faint, &format!("Nodes: {cause} ")), nodes);
        } else {
            let rows: Vec<_> = summary.nodes.iter().map(|row| node_cells(row).to_vec()).collect();
            self.table(frame, nodes, 1, &NODES, &rows);
        }
        let keys = self.span(Tone::Faint, "q quit   tab other table   up/down scroll");
        frame.render_widget(warning.map_or(keys, |warning| self.span(Tone::Bad, warning)), foot);
    }

    fn table(&mut self, frame: &mut Frame, area: Rect, pane: usize, headings: &[&str], rows: &[Vec<(Tone, String)>]) {
        let fits = usize::from(area.height.saturating_sub(2));
        let first = self.first_rows[pane].min(rows.len().saturating_sub(fits));
        self.first_rows[pane] = first;
        let shown = &rows[first..rows.len().min(first + fits)];
        let name = ["Squads", "Nodes"][pane];
        let title = match rows.len() {
            all if all > shown.len() => format!("{name}: {}-{} of {all} ", first + 1, first + shown.len()),
            all => format!("{name}: {all} "),
        };
        let width = |(column, heading): (usize, &&str)| {
            let widest = rows.iter().map(|row| row[column].1.len()).fold(heading.len(), usize::max);
            let is_last = column + 1 == headings.len();
            if is_last { Constraint::Fill(1) } else { Constraint::Length(u16::try_from(widest).unwrap_or(u16::MAX)) }
        };
        let body = shown.iter().map(|row| Row::new(row.iter().map(|(tone, text)| self.span(*tone, text))));
        let table = Table::new(body, headings.iter().enumerate().map(width))
            .column_spacing(2)
            .header(Row::new(headings.iter().map(|heading| self.span(Tone::Faint, heading))))
            .block(self.block(if pane == self.focus { Tone::Strong } else { Tone::Plain }, &title));
        frame.render_widget(table, area);
    }

    fn block(&self, tone: Tone, title: &str) -> Block<'static> {
        Block::new().borders(Borders::TOP).title(self.span(tone, title))
    }

    fn span(&self, tone: Tone, text: &str) -> Span<'static> {
        Span::styled(one_line(text), self.style(tone))
    }

    fn style(&self, tone: Tone) -> Style {
        let colour = match tone {
            Tone::Strong => return Style::new().bold(),
            Tone::Faint => return Style::new().dim(),
            Tone::Good if self.palette.has_colour => Color::Green,
            Tone::Busy if self.palette.has_colour => Color::Cyan,
            Tone::Waiting if self.palette.has_colour => Color::Yellow,
            Tone::Bad if self.palette.has_colour => Color::Red,
            _ => Color::Reset,
        };
        Style::new().fg(colour)
    }
}
