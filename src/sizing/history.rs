//! What one container of a Squad has used, over all its servers, and what it should request.
//!
//! The rules are those of Kubernetes' Vertical Pod Autoscaler. A window's peak enters the histogram when the window
//! closes, and is added to a copy until then, so nothing is ever subtracted.

use std::collections::HashMap;

use super::{
    float,
    histogram::{Buckets, Histogram, Seconds, ratio, stored},
    whole,
};
use crate::api::sizing::{Checkpoint, MIB, Recommendation, Size, Sizing};

const FORMAT: &str = "v3";
const CPU_WEIGHT: f64 = 0.1;
const DAY: Seconds = 86_400;
/// How long after a window's end a sample from within it may still come.
const LATENESS: Seconds = 300;

/// `spec.sizing`, with its defaults.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub period: Seconds,
    pub window: Seconds,
    pub half_life: Seconds,
    pub learning: Seconds,
    /// For a whole pod.
    pub minimum: Size,
}

impl From<&Sizing> for Tuning {
    fn from(spec: &Sizing) -> Self {
        let or = |given: Option<u32>, default| given.map_or(default, Seconds::from).max(1);
        Self {
            period: or(spec.period_seconds, 30),
            window: or(spec.window_seconds, 1800),
            half_life: or(spec.half_life_seconds, DAY / 2),
            learning: or(spec.learning_seconds, DAY),
            minimum: spec.minimum.or(Size { cpu: 25, memory: 64 * MIB }),
        }
    }
}

/// The container in one server.
#[derive(Debug, Default)]
struct Instance {
    last_cpu: Option<Seconds>,
    last_kill: Option<Seconds>,
    window: Option<Window>,
}

#[derive(Clone, Copy, Debug)]
struct Window {
    last: Seconds,
    end: Seconds,
    usage: u64,
    /// What a kill has shown to be needed. It is kept apart, so that repeated kills do not compound.
    need: u64,
}

impl Window {
    fn add_to(self, histogram: &mut Histogram) {
        histogram.add(self.usage.max(self.need), 1.0, self.end);
    }
}

#[derive(Debug)]
pub struct History {
    tuning: Tuning,
    cpu: Histogram,
    closed_peaks: Histogram,
    /// The last leader's open peaks. They stand in until those servers have been measured again.
    inherited_peaks: Option<Histogram>,
    /// By the server's UID.
    instances: HashMap<String, Instance>,
    /// The times of the first and the last CPU sample.
    span: Option<(Seconds, Seconds)>,
    samples: u64,
    kills: u64,
    last_kill: Option<Seconds>,
    /// The times up to which the last leader has counted CPU samples, and kills.
    counted_until: (Option<Seconds>, Option<Seconds>),
}

/// Amounts before they are rounded for the status.
#[derive(Debug, PartialEq)]
pub struct Estimate {
    pub target: Size,
    pub lower: Size,
    pub upper: Size,
    pub median: Size,
    pub confidence: f64,
}

impl History {
    pub fn new(tuning: Tuning) -> Self {
        Self {
            tuning,
            cpu: Histogram::new(Buckets::MILLICORES, tuning.half_life),
            closed_peaks: Histogram::new(Buckets::BYTES, tuning.half_life),
            inherited_peaks: None,
            instances: HashMap::new(),
            span: None,
            samples: 0,
            kills: 0,
            last_kill: None,
            counted_until: (None, None),
        }
    }

    pub fn retune(&mut self, tuning: Tuning) {
        self.tuning = tuning;
        let all = [&mut self.cpu, &mut self.closed_peaks].into_iter().chain(&mut self.inherited_peaks);
        all.for_each(|histogram| histogram.set_half_life(tuning.half_life));
    }

    /// Says whether the sample was new.
    pub fn add_cpu(&mut self, server: &str, millicores: u64, time: Seconds) -> bool {
        let instance = self.instances.entry(server.into()).or_default();
        if Some(time) <= instance.last_cpu.or(self.counted_until.0) {
            return false;
        }
        instance.last_cpu = Some(time);
        self.cpu.add(millicores, CPU_WEIGHT, time);
        self.span = Some(self.span.map_or((time, time), |(first, last)| (first.min(time), last.max(time))));
        self.samples += 1;
        true
    }

    /// Says whether the sample was in order.
    pub fn add_memory(&mut self, server: &str, bytes: u64, time: Seconds) -> bool {
        let window = self.window_at(server, time);
        let is_in_order = time >= window.last;
        if is_in_order {
            (window.last, window.usage) = (time, window.usage.max(bytes));
            self.inherited_peaks = None;
        }
        is_in_order
    }

    /// The container was killed for want of memory, at about `bytes`. Says whether that was news.
    pub fn add_kill(&mut self, server: &str, bytes: u64, time: Seconds) -> bool {
        let instance = self.instances.entry(server.into()).or_default();
        let is_too_old = instance.window.is_some_and(|window| time < window.last - self.tuning.window);
        if is_too_old || Some(time) <= self.counted_until.1 {
            return false;
        }
        // A pod shows the same kill for as long as it is there.
        let is_news = instance.last_kill < Some(time);
        if !is_news && instance.window.is_none_or(|window| window.need == 0) {
            return false;
        }
        instance.last_kill = instance.last_kill.max(Some(time));
        // The usage that led to the kill may lie just before the end of a window.
        let used = bytes.max(instance.window.filter(|_| is_news).map_or(0, |window| window.usage));
        let window = self.window_at(server, time);
        window.last = window.last.max(time);
        window.need = window.need.max(used + 100 * MIB).max(whole(float(used) * 1.2));
        self.kills += u64::from(is_news);
        self.last_kill = self.last_kill.max(Some(time));
        is_news
    }

    /// Closes the server's window if `time` is past it. Windows align to the first sample.
    fn window_at(&mut self, server: &str, time: Seconds) -> &mut Window {
        let length = self.tuning.window;
        let fresh = |end| Window { last: time, end, usage: 0, need: 0 };
        let window = self.instances.entry(server.into()).or_default().window.get_or_insert(fresh(time + length));
        if time >= window.end {
            window.add_to(&mut self.closed_peaks);
            *window = fresh(window.end + ((time - window.end) / length + 1) * length);
        }
        window
    }

    /// Closes the windows that can get no more samples, and forgets servers that have gone. Says whether any closed.
    pub fn settle(&mut self, now: Seconds, exists: impl Fn(&str) -> bool) -> bool {
        let mut has_closed = false;
        self.instances.retain(|server, instance| {
            let exists = exists(server);
            if let Some(window) = instance.window.take_if(|window| !exists || window.end + LATENESS <= now) {
                window.add_to(&mut self.closed_peaks);
                has_closed = true;
            }
            exists
        });
        has_closed
    }

    /// A short window must not make a Squad forget its history during a quiet night.
    pub fn has_expired(&self, now: Seconds) -> bool {
        let last = self.span.map(|(_, last)| last).max(self.last_kill);
        last.is_some_and(|last| now - last >= 8 * self.tuning.window.max(DAY))
    }

    pub fn cpu(&self) -> &Histogram {
        &self.cpu
    }

    pub fn memory(&self) -> Histogram {
        let (mut lasting, open) = self.peaks();
        lasting.merge(open);
        lasting
    }

    /// The peaks that a new leader could not measure again, and those that it could.
    fn peaks(&self) -> (Histogram, Histogram) {
        let empty = || Histogram::new(Buckets::BYTES, self.tuning.half_life);
        let (mut lasting, mut open) = (self.closed_peaks.clone(), self.inherited_peaks.clone().unwrap_or_else(empty));
        for window in self.instances.values().filter_map(|instance| instance.window) {
            window.add_to(if window.need > 0 { &mut lasting } else { &mut open });
        }
        (lasting, open)
    }

    pub fn confidence(&self) -> f64 {
        let Tuning { period, learning, .. } = self.tuning;
        let spanned = self.span.map_or(0, |(first, last)| last - first);
        ratio(spanned, learning).min(float(self.samples) * ratio(period, learning))
    }

    /// `containers` share the pod's minimum. Without samples of both resources there is no estimate.
    pub fn estimate(&self, containers: u64) -> Option<Estimate> {
        let (memory, confidence) = (self.memory(), self.confidence());
        if self.cpu.is_empty() || memory.is_empty() {
            return None;
        }
        let percentile = |share| Size { cpu: self.cpu.percentile(share), memory: memory.percentile(share) };
        let estimate = |share, factor: f64| {
            percentile(share).combined(self.tuning.minimum, |used, minimum| {
                whole(float(used + whole(float(used) * 0.15)) * factor).max(minimum / containers.max(1))
            })
        };
        Some(Estimate {
            target: estimate(0.9, 1.0),
            lower: estimate(0.5, doubt(confidence, 0.001, -2)),
            upper: estimate(0.95, doubt(confidence, 1.0, 1)),
            median: percentile(0.5),
            confidence,
        })
    }

    pub fn save(&self, now: Seconds) -> Checkpoint {
        let (lasting, open) = self.peaks();
        Checkpoint {
            version: FORMAT.into(),
            last_update_time: Some(stored(now)),
            first_sample_start: self.span.map(|(first, _)| stored(first)),
            last_sample_start: self.span.map(|(_, last)| stored(last)),
            total_samples_count: self.samples,
            provisional: false,
            oom_kills: self.kills,
            last_oom_kill: self.last_kill.map(stored),
            cpu_histogram: self.cpu.save(),
            memory_histogram: lasting.save(),
            open_memory_histogram: open.save(),
        }
    }

    pub fn load(tuning: Tuning, saved: &Checkpoint) -> Result<Self, String> {
        if saved.version != FORMAT {
            return Err(format!("its version is {:?}, and this build reads {FORMAT}", saved.version));
        }
        let load = |buckets, saved: &Option<_>| Histogram::load(buckets, tuning.half_life, saved.as_ref());
        let [first, last, last_kill] = [&saved.first_sample_start, &saved.last_sample_start, &saved.last_oom_kill]
            .map(|time| time.as_ref().map(|time| time.0.as_second()));
        Ok(Self {
            tuning,
            cpu: load(Buckets::MILLICORES, &saved.cpu_histogram)?,
            closed_peaks: load(Buckets::BYTES, &saved.memory_histogram)?,
            inherited_peaks: Some(load(Buckets::BYTES, &saved.open_memory_histogram)?),
            instances: HashMap::new(),
            span: first.zip(last),
            samples: saved.total_samples_count,
            kills: saved.oom_kills,
            last_kill,
            counted_until: (last, last_kill),
        })
    }
}

/// The factor that moves a bound away from the target. It tends to 1 as the confidence grows.
pub fn doubt(confidence: f64, multiplier: f64, exponent: i32) -> f64 {
    (1.0 + multiplier / confidence).powi(exponent)
}

impl From<Estimate> for Recommendation {
    fn from(Estimate { target, lower, upper, median, confidence }: Estimate) -> Self {
        let rounded = |size: Size| Size { memory: size.memory.next_multiple_of(MIB), ..size }.into();
        Self {
            target: rounded(target),
            lower_bound: rounded(lower),
            upper_bound: (confidence > 0.0).then(|| rounded(upper)),
            used: rounded(median),
            confidence: (confidence * 1000.0).floor() / 1000.0,
        }
    }
}
