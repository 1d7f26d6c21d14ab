//! Draws a report. Servers that are alike are cut to a few examples, so the size of a Squad does not set the length.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::report::{Cause, Detail, Report, ServerReport, SetReport, SquadReport, Stages, tally};
use crate::{
    api::{server::EndpointPort, stage::Stage},
    cli::{
        dial,
        style::{Palette, Tone},
        table,
    },
};

pub struct Drawing {
    pub palette: Palette,
    pub now: Timestamp,
    pub names_namespaces: bool,
    /// How many servers to show of those that have the same state for the same reason.
    pub examples: usize,
}

struct Branch(String, Vec<Branch>);

impl Branch {
    fn leaf(text: String) -> Self {
        Self(text, Vec::new())
    }

    fn write(&self, lines: &mut Vec<String>, lead: &str, indent: &str) {
        lines.push(format!("{lead}{}", self.0).trim_end().into());
        for (position, child) in self.1.iter().enumerate() {
            let (twig, trunk) = if position + 1 == self.1.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            child.write(lines, &format!("{indent}{twig}"), &format!("{indent}{trunk}"));
        }
    }

    fn text(&self) -> String {
        let mut lines = Vec::new();
        self.write(&mut lines, "", "");
        lines.join("\n")
    }
}

impl Drawing {
    pub fn report(&self, report: &Report) -> String {
        let mut roots: Vec<_> = report.squads.iter().map(|squad| self.squad(squad)).collect();
        roots.extend(report.sets.iter().map(|set| self.set(self.title("gss", &set.namespace, &set.name), set)));
        let mut standalone = BTreeMap::<_, Vec<_>>::new();
        for server in &report.servers {
            standalone.entry(&server.namespace).or_default().push(server);
        }
        for (namespace, servers) in standalone {
            let title = self.paint(Tone::Strong, &format!("standalone servers{}", self.place(namespace)));
            let stages = self.stages(&tally(servers.iter().copied()));
            roots.push(Branch(format!("{title}   {stages}"), self.servers(servers)));
        }
        roots.iter().map(Branch::text).collect::<Vec<_>>().join("\n\n")
    }

    fn squad(&self, squad: &SquadReport) -> Branch {
        let state = self.paint(squad.rollout.state.tone(), &format!("{:?}", squad.rollout.state));
        let mut branches = vec![Branch::leaf(format!("{state}: {}", self.paint(Tone::Plain, &squad.rollout.message)))];
        branches.extend(
            squad.autoscale.iter().map(|how| Branch::leaf(self.paint(Tone::Plain, &format!("Autoscale: {how}")))),
        );
        branches.extend(self.causes(&squad.causes, Tone::Bad));
        let (shown, empty): (Vec<_>, Vec<_>) =
            squad.revisions.iter().partition(|set| set.current || set.desired_replicas > 0 || !set.servers.is_empty());
        branches.extend(shown.into_iter().map(|set| {
            let title = format!("revision {}{}", set.revision, if set.current { " (current)" } else { "" });
            self.set(format!("{}   {}", self.paint(Tone::Strong, &title), self.paint(Tone::Plain, &set.name)), set)
        }));
        if !empty.is_empty() {
            let numbers: Vec<_> = empty.iter().map(|set| set.revision.to_string()).collect();
            branches.push(Branch::leaf(self.paint(Tone::Faint, &format!("kept for rollback: {}", numbers.join(", ")))));
        }
        let (title, stages) = (self.title("squad", &squad.namespace, &squad.name), self.stages(&squad.states));
        Branch(format!("{title}   {:?}   {} desired: {stages}", squad.strategy, squad.desired_replicas), branches)
    }

    fn set(&self, mut line: String, set: &SetReport) -> Branch {
        let images = self.paint(Tone::Plain, &set.images.join(","));
        line = format!("{line}   {images}   {} desired: {}", set.desired_replicas, self.stages(&set.states));
        if set.outdated_replicas > 0 {
            line = format!("{line}; {} not updated yet", set.outdated_replicas);
        }
        Branch(line, self.causes(&set.causes, Tone::Bad).chain(self.servers(&set.servers)).collect())
    }

    fn servers<'a>(&self, servers: impl IntoIterator<Item = &'a ServerReport>) -> Vec<Branch> {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for server in servers {
            alike.entry((server.state, server.causes.first().map(|cause| &cause.reason))).or_default().push(server);
        }
        let cells = |server: &ServerReport| {
            let endpoint = server.endpoint.as_ref().map(|it| dial(&it.address, it.ports.first().map(|it| it.port)));
            let age = table::age_at(server.created, self.now);
            [server.state.to_string(), server.name.clone(), server.node.clone(), endpoint.unwrap_or_default(), age]
        };
        let shown = || alike.values().flat_map(|servers| servers.iter().take(self.examples));
        let widths = shown()
            .map(|server| cells(server))
            .fold([1; 5], |widths, row| std::array::from_fn(|column| widths[column].max(row[column].chars().count())));
        let row = |server: &&ServerReport| {
            let tones = [server.state.into(), Tone::Plain, Tone::Faint, Tone::Faint, Tone::Faint];
            let padded = cells(server).into_iter().zip(widths).zip(tones).map(|((cell, width), tone)| {
                self.paint(tone, &format!("{:width$}", if cell.is_empty() { "-" } else { &cell }))
            });
            let causes: Vec<_> = server.causes.iter().map(|cause| self.cause(cause, Tone::Plain)).collect();
            Branch::leaf(padded.chain([causes.join("; ")]).collect::<Vec<_>>().join("   "))
        };
        let mut branches = Vec::new();
        for ((state, reason), servers) in &alike {
            branches.extend(servers.iter().take(self.examples).map(row));
            if let more @ 1.. = servers.len().saturating_sub(self.examples) {
                let reason = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
                branches.push(Branch::leaf(self.paint(Tone::Faint, &format!("and {more} more {state}{reason}"))));
            }
        }
        branches
    }

    pub fn server(&self, detail: &Detail) -> String {
        let Detail { server, session, .. } = detail;
        let ago = |time: Timestamp| table::age_at(time, self.now);
        let session = session.as_ref().map(|it| {
            let since = it.since.as_ref().map(|since| format!(" for {}", ago(since.0))).unwrap_or_default();
            let expires = it.expires.as_ref().map(|expires| format!(", until {}", expires.0)).unwrap_or_default();
            let request = it.request_ids.last().map(|id| format!(", request {id}")).unwrap_or_default();
            format!("{:?}{since}{expires}{request}", it.state)
        });
        let endpoint = server.endpoint.as_ref().map(|endpoint| {
            let port = |EndpointPort { name, port, end_port, protocol, address }: &EndpointPort| {
                let at = dial(address.as_ref().unwrap_or(&endpoint.address), Some(port));
                let end = end_port.map(|end| format!("-{end}")).unwrap_or_default();
                format!("{at}{end}/{} {name}", protocol.name()).trim_end().to_owned()
            };
            let ports: Vec<_> = endpoint.ports.iter().map(port).collect();
            if ports.is_empty() { endpoint.address.clone() } else { ports.join(", ") }
        });
        let facts = [
            ("Squad", detail.squad.clone()),
            ("Set", detail.set.clone()),
            ("Session", session),
            ("Endpoint", endpoint),
            ("Pod", detail.pod.clone().or(Some(format!("on {}", server.node)).filter(|_| !server.node.is_empty()))),
            ("Eviction", detail.evictable.then(|| "allowed, until it is given a session".into())),
            ("Last exit", detail.last_exit.as_ref().map(ToString::to_string)),
        ];
        let facts = facts.into_iter().filter_map(|(name, value)| Some(format!("{name}: {}", value?)));
        let tone = if matches!(server.state, Stage::Failed | Stage::Stuck) { Tone::Bad } else { Tone::Waiting };
        let branches =
            self.causes(&server.causes, tone).chain(facts.map(|it| Branch::leaf(self.paint(Tone::Plain, &it))));
        let (title, state) = (self.title("gs", "", &server.name), server.state.to_string());
        let life = if server.live { "live" } else { "idle" };
        let line = format!("{title}   {}   {life}   {}", self.paint(server.state.into(), &state), ago(server.created));
        let tree = Branch(line, branches.collect()).text();
        if detail.conditions.is_empty() {
            return tree;
        }
        let rows = detail.conditions.0.iter().map(|it| {
            let age = it.last_transition_time.as_ref().map(|time| ago(time.0)).unwrap_or_default();
            [it.r#type.clone(), format!("{:?}", it.status), age, it.reason.clone(), it.message.clone()]
        });
        format!("{tree}\n\n{}", table::render(["CONDITION", "STATUS", "AGE", "REASON", "MESSAGE"], rows))
    }

    fn causes(&self, causes: &[Cause], tone: Tone) -> impl Iterator<Item = Branch> {
        causes.iter().map(move |cause| Branch::leaf(self.cause(cause, tone)))
    }

    fn cause(&self, Cause { reason, message }: &Cause, tone: Tone) -> String {
        let colon = if message.is_empty() || reason.is_empty() { "" } else { ": " };
        format!("{}{colon}{}", self.paint(tone, reason), self.paint(Tone::Plain, message))
    }

    fn stages(&self, stages: &Stages) -> String {
        let each = stages.iter().rev().map(|(stage, count)| self.paint((*stage).into(), &format!("{count} {stage}")));
        if stages.is_empty() { "no servers".into() } else { each.collect::<Vec<_>>().join(", ") }
    }

    fn title(&self, kind: &str, namespace: &str, name: &str) -> String {
        self.paint(Tone::Strong, &format!("{kind}/{name}{}", self.place(namespace)))
    }

    fn place(&self, namespace: &str) -> String {
        if self.names_namespaces { format!(" in {namespace}") } else { String::new() }
    }

    fn paint(&self, tone: Tone, text: &str) -> String {
        self.palette.paint(tone, text)
    }
}
