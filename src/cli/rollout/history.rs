//! `flattop rollout history`.

use anyhow::Context;
use serde::Serialize;

use crate::{
    api::{GameServerSet, Object, Squad, set::Template},
    cli::{Format, print, status::report::images, table},
    controller::squad::revision,
};

const CHANGE_CAUSE: &str = "kubernetes.io/change-cause";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry<'a> {
    revision: u64,
    /// It has the Squad's present template.
    current: bool,
    set: &'a str,
    images: Vec<String>,
    /// These are known only for the revision that its set has now.
    replicas: Option<u32>,
    allocated_replicas: Option<u32>,
    change_cause: Option<&'a str>,
    template: &'a Template,
}

pub fn entries<'a>(squad: &Squad, sets: &'a [GameServerSet]) -> Vec<Entry<'a>> {
    let present = squad.status.as_ref().and_then(|status| status.revision);
    let entry = |(revision, template, set): revision::Kept<'a>| {
        let own = Some(set).filter(|set| set.revision() == revision);
        let counts = own.and_then(|set| Some(set.status.as_ref()?.counts));
        Entry {
            revision,
            current: present == Some(revision),
            set: set.name(),
            images: images(template),
            replicas: counts.map(|it| it.replicas),
            allocated_replicas: counts.map(|it| it.allocated_replicas),
            change_cause: own.and_then(|set| set.annotation(CHANGE_CAUSE)),
            template,
        }
    };
    revision::history(sets).into_iter().map(entry).collect()
}

pub fn show(entries: &[Entry], revision: Option<u64>, format: Option<Format>) -> anyhow::Result<()> {
    match (revision, format) {
        (Some(wanted), _) => {
            let entry = entries.iter().find(|entry| entry.revision == wanted);
            format.unwrap_or(Format::Yaml).print(entry.with_context(|| format!("revision {wanted} is not kept"))?)
        }
        (None, Some(format)) => format.print(&entries),
        (None, None) => print(render(entries)),
    }
}

pub fn render(entries: &[Entry]) -> String {
    let number = |count: Option<u32>| count.map(|count| count.to_string()).unwrap_or_default();
    let rows = entries.iter().map(|it| {
        [
            format!("{}{}", it.revision, if it.current { " (current)" } else { "" }),
            it.set.into(),
            it.images.join(","),
            number(it.replicas),
            number(it.allocated_replicas),
            it.change_cause.unwrap_or_default().into(),
        ]
    });
    table::render(["REVISION", "SET", "IMAGES", "SERVERS", "ALLOCATED", "CHANGE-CAUSE"], rows)
}
