//! Colour, on a terminal and unless `NO_COLOR` is set.

use std::{env, io::IsTerminal};

use clap::builder::styling::{AnsiColor, Style};

use super::table::one_line;
use crate::api::stage::Stage;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tone {
    Plain,
    Strong,
    Faint,
    Good,
    Busy,
    Waiting,
    Bad,
}

impl From<Stage> for Tone {
    fn from(stage: Stage) -> Self {
        match stage {
            Stage::Failed | Stage::Stuck => Self::Bad,
            Stage::NotReady | Stage::Starting | Stage::Updating | Stage::OutOfService => Self::Waiting,
            Stage::Exited | Stage::Deleting => Self::Faint,
            Stage::Allocated | Stage::Reserved => Self::Busy,
            Stage::Available => Self::Good,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Palette {
    pub has_colour: bool,
}

impl Palette {
    pub fn of_stdout() -> Self {
        let is_declined = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        Self { has_colour: is_a_screen() && !is_declined }
    }

    /// The text on one line, with no control characters but those of its colour.
    pub fn paint(self, tone: Tone, text: &str) -> String {
        let style = match tone {
            _ if !self.has_colour => Style::new(),
            Tone::Plain => Style::new(),
            Tone::Strong => Style::new().bold(),
            Tone::Faint => Style::new().dimmed(),
            Tone::Good => AnsiColor::Green.on_default(),
            Tone::Busy => AnsiColor::Cyan.on_default(),
            Tone::Waiting => AnsiColor::Yellow.on_default(),
            Tone::Bad => AnsiColor::Red.on_default(),
        };
        format!("{style}{}{style:#}", one_line(text))
    }
}

/// Whether standard output is a terminal that can be drawn on.
pub fn is_a_screen() -> bool {
    std::io::stdout().is_terminal() && env::var_os("TERM").is_none_or(|term| term != "dumb")
}
