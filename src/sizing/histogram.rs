//! Histograms whose buckets widen, and whose samples fade, exponentially.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{float, whole};
use crate::api::sizing::SavedHistogram;

/// A time since the Unix epoch, or a length of time.
pub type Seconds = i64;

/// A lighter bucket counts as empty.
const EPSILON: f64 = 0.0001;
const HEAVIEST_SAVED: f64 = 10_000.0;
/// Newer samples weigh more, so that older ones need no change. After this many doublings all are scaled down.
const MOST_DOUBLINGS: Seconds = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Buckets {
    pub first_width: f64,
    pub growth: f64,
    pub max: f64,
}

impl Buckets {
    pub const MILLICORES: Self = Self { first_width: 10.0, growth: 1.05, max: 1e6 };
    pub const BYTES: Self = Self { first_width: 1e7, growth: 1.05, max: 1e12 };

    fn position(self, value: f64) -> f64 {
        (value * (self.growth - 1.0) / self.first_width + 1.0).log(self.growth)
    }

    pub fn last(self) -> usize {
        index(self.position(self.max).ceil())
    }

    pub fn find(self, value: f64) -> usize {
        if value < self.first_width { 0 } else { index(self.position(value)).min(self.last()) }
    }

    pub fn start(self, bucket: usize) -> f64 {
        self.first_width * ((self.growth.powf(float(bucket as u64)) - 1.0) / (self.growth - 1.0))
    }
}

fn index(position: f64) -> usize {
    usize::try_from(whole(position)).unwrap_or(usize::MAX)
}

#[expect(clippy::cast_precision_loss, reason = "times stay far below 2^53")]
pub fn ratio(time: Seconds, unit: Seconds) -> f64 {
    time as f64 / unit as f64
}

pub fn stored(time: Seconds) -> Time {
    Time(Timestamp::from_second(time).unwrap_or_default())
}

#[derive(Clone, Debug, PartialEq)]
pub struct Histogram {
    buckets: Buckets,
    half_life: Seconds,
    weights: Vec<f64>,
    /// The time at which a sample has its plain weight.
    reference: Seconds,
    latest: Option<Seconds>,
}

impl Histogram {
    pub fn new(buckets: Buckets, half_life: Seconds) -> Self {
        Self { buckets, half_life, weights: vec![0.0; buckets.last() + 1], reference: 0, latest: None }
    }

    pub fn add(&mut self, value: u64, weight: f64, time: Seconds) {
        if self.latest.is_none() || time > self.reference + MOST_DOUBLINGS * self.half_life {
            self.refer_to((time + self.half_life / 2).div_euclid(self.half_life) * self.half_life);
        }
        self.weights[self.buckets.find(float(value))] += weight * ratio(time - self.reference, self.half_life).exp2();
        self.latest = self.latest.max(Some(time));
    }

    fn refer_to(&mut self, reference: Seconds) {
        let factor = ratio(self.reference - reference, self.half_life).exp2();
        self.weights.iter_mut().filter(|weight| **weight > 0.0).for_each(|weight| *weight *= factor);
        self.reference = reference;
    }

    /// What has faded so far stays faded.
    pub fn set_half_life(&mut self, half_life: Seconds) {
        if half_life != self.half_life {
            self.refer_to(self.latest.unwrap_or_default());
            self.half_life = half_life;
        }
    }

    pub fn merge(&mut self, mut other: Self) {
        if other.latest.is_some() {
            let reference = self.reference.max(other.reference);
            self.refer_to(reference);
            other.refer_to(reference);
            self.weights.iter_mut().zip(other.weights).for_each(|(weight, more)| *weight += more);
            self.latest = self.latest.max(other.latest);
        }
    }

    fn filled(&self) -> impl DoubleEndedIterator<Item = (usize, f64)> {
        self.weights.iter().copied().enumerate().filter(|(_, weight)| *weight >= EPSILON)
    }

    pub fn is_empty(&self) -> bool {
        self.filled().next().is_none()
    }

    /// The upper edge of the bucket in which this share of the weight is reached, or 0 without samples.
    pub fn percentile(&self, share: f64) -> u64 {
        let (wanted, mut sum) = (share * self.weights.iter().sum::<f64>(), 0.0);
        let reached = self.filled().find(|(_, weight)| {
            sum += weight;
            sum >= wanted
        });
        let bucket = reached.or_else(|| self.filled().next_back());
        bucket.map_or(0, |(bucket, _)| whole(self.buckets.start((bucket + 1).min(self.buckets.last()))))
    }

    /// At most `most` ranges that follow each other, each with its start, its end and its share of the weight.
    pub fn ranges(&self, most: usize) -> Vec<(u64, u64, f64)> {
        let Some(((first, _), (last, _))) = self.filled().next().zip(self.filled().next_back()) else {
            return Vec::new();
        };
        let (total, width) = (self.weights.iter().sum::<f64>(), (last + 1 - first).div_ceil(most));
        let range = |(weights, start): (&[f64], usize)| {
            let edge = |bucket| whole(self.buckets.start(bucket));
            (edge(start), edge(start + weights.len()), weights.iter().sum::<f64>() / total)
        };
        self.weights[first..=last].chunks(width).zip((first..).step_by(width)).map(range).collect()
    }

    /// It refers to its latest sample, so that it means the same under any half-life.
    pub fn save(&self) -> Option<SavedHistogram> {
        let mut copy = self.clone();
        copy.refer_to(self.latest?);
        let heaviest = copy.filled().map(|(_, weight)| weight).reduce(f64::max)?;
        let scaled = |(bucket, weight): (usize, f64)| {
            let weight = u32::try_from(whole(weight * HEAVIEST_SAVED / heaviest + 0.5)).ok()?;
            (weight > 0).then(|| (bucket.to_string(), weight))
        };
        Some(SavedHistogram {
            reference_timestamp: stored(copy.reference),
            total_weight: copy.weights.iter().sum(),
            bucket_weights: copy.filled().filter_map(scaled).collect(),
        })
    }

    pub fn load(buckets: Buckets, half_life: Seconds, saved: Option<&SavedHistogram>) -> Result<Self, String> {
        let mut histogram = Self::new(buckets, half_life);
        let Some(saved) = saved else { return Ok(histogram) };
        if !(0.0..1e100).contains(&saved.total_weight) {
            return Err(format!("{} is not a total weight", saved.total_weight));
        }
        let sum: f64 = saved.bucket_weights.values().copied().map(f64::from).sum();
        for (bucket, weight) in &saved.bucket_weights {
            let place = bucket.parse::<usize>().ok().and_then(|bucket| histogram.weights.get_mut(bucket));
            *place.ok_or_else(|| format!("there is no bucket {bucket:?}"))? =
                f64::from(*weight) * saved.total_weight / sum.max(1.0);
        }
        histogram.reference = saved.reference_timestamp.0.as_second();
        histogram.latest = Some(histogram.reference);
        Ok(histogram)
    }
}
