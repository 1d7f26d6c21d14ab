//! Figures, and the instruments that take them.

use std::{
    collections::HashSet,
    fmt,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use flattop::{
    api::Object,
    cluster::watch::{Event, Scope},
};
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::{PATIENCE, kube::Kube};

/// Each row's value in each run.
#[derive(Default)]
pub struct Figures(Vec<(String, Vec<f64>)>);

impl Figures {
    pub fn add(&mut self, row: impl Into<String>, value: f64) {
        let row = row.into();
        match self.0.iter_mut().find(|(name, _)| *name == row) {
            Some((_, values)) => values.push(value),
            None => self.0.push((row, vec![value])),
        }
    }

    pub fn json(&self) -> String {
        format!("{:#}", self.0.iter().map(|(row, values)| json!({"row": row, "runs": values})).collect::<Value>())
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "| Work | Median | Range |\n|---|---|---|")?;
        for (row, values) in &self.0 {
            let digits = [100.0, 10.0].into_iter().take_while(|bound| percentile(values, 50) < *bound).count();
            let [least, median, most] = [0, 50, 100].map(|rank| format!("{:.digits$}", percentile(values, rank)));
            writeln!(f, "| {row} | {median} | {least}-{most} |")?;
        }
        Ok(())
    }
}

pub fn percentile(values: &[f64], rank: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * rank / 100).min(sorted.len() - 1)]
}

pub fn cpu_seconds(process: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    stat.rsplit(')')
        .next()
        .unwrap()
        .split_whitespace()
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap())
        .sum::<f64>()
        / 100.0
}

/// A line of /proc/PID/status, in MiB.
pub fn memory(process: u32, line: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    status
        .lines()
        .find_map(|it| it.strip_prefix(line))
        .unwrap()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<f64>()
        .unwrap()
        / 1024.0
}

pub struct Load<T> {
    pub replies: Vec<T>,
    pub per_second: f64,
    pub milliseconds: Vec<f64>,
}

/// Makes `total` calls from this many callers, each of which waits `pause` between its calls.
pub async fn load<T>(total: usize, callers: usize, pause: Duration, call: impl AsyncFn(usize) -> T) -> Load<T> {
    let (next, began) = (AtomicUsize::new(0), Instant::now());
    let caller = async |_| {
        let mut timed = Vec::new();
        while let Some(number) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| *number < total) {
            let called = Instant::now();
            timed.push((call(number).await, called.elapsed().as_secs_f64() * 1000.0));
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
        }
        timed
    };
    let (replies, milliseconds) = join_all((0..callers).map(caller)).await.into_iter().flatten().unzip();
    Load { replies, milliseconds, per_second: total as f64 / began.elapsed().as_secs_f64() }
}

/// Counts the objects that pass a test, from a watch, so that waiting for a number costs the API server nothing more.
pub struct Gauge {
    count: watch::Receiver<usize>,
    _watch: AbortOnDropHandle<()>,
}

impl Gauge {
    pub fn start<K: Object>(kube: &Kube, test: fn(&K) -> bool) -> Self {
        let ((sender, count), cluster, mut passing) =
            (watch::channel(usize::MAX), kube.cluster.clone(), HashSet::new());
        let deliver = move |event: Event<K>| {
            // Halfway through a list, the count passes through numbers that were never true.
            let is_whole = !matches!(event, Event::Listed(_));
            match event {
                Event::Listed(object) | Event::Changed(object) if test(&object) => _ = passing.insert(object.key()),
                Event::Listed(object) | Event::Changed(object) | Event::Deleted(object) => {
                    _ = passing.remove(&object.key());
                }
                Event::ListEnded { keys, .. } => passing.retain(|key| keys.contains(key)),
            }
            if is_whole {
                sender.send_replace(passing.len());
            }
        };
        Self {
            count,
            _watch: AbortOnDropHandle::new(tokio::spawn(async move {
                match cluster.follow(Scope::default(), deliver).await {}
            })),
        }
    }

    pub async fn reaches(&self, wanted: usize) {
        tokio::time::timeout(PATIENCE * 4, self.count.clone().wait_for(|count| *count == wanted))
            .await
            .unwrap()
            .unwrap();
    }
}
