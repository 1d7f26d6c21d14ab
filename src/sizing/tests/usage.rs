//! The numbers here are those of the Vertical Pod Autoscaler's own cases.

use std::collections::BTreeMap;

use serde_json::json;

use crate::{
    api::sizing::{MIB, SavedHistogram, Size},
    fixtures::merged,
    sizing::{
        float,
        histogram::{Buckets, Histogram, stored},
        history::{History, Tuning, doubt},
        whole,
    },
};

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const T: i64 = 20_000 * DAY;
const VPA: Tuning =
    Tuning { period: 60, window: DAY, half_life: DAY, learning: DAY, minimum: Size { cpu: 25, memory: 250 * MIB } };

fn peaks(all: &[(u64, i64)]) -> Option<SavedHistogram> {
    let mut histogram = Histogram::new(Buckets::BYTES, DAY);
    for (mib, time) in all {
        histogram.add(mib * MIB, 1.0, *time);
    }
    histogram.save()
}

fn start(bucket: usize) -> u64 {
    whole(Buckets::BYTES.start(bucket))
}

fn inside(bucket: usize) -> u64 {
    start(bucket).midpoint(start(bucket + 1))
}

#[test]
fn buckets_widen() {
    let buckets = Buckets { first_width: 40.0, growth: 1.5, max: 500.0 };
    let starts: Vec<_> = (0..=buckets.last()).map(|bucket| buckets.start(bucket)).collect();
    assert_eq!(starts, [0.0, 40.0, 100.0, 190.0, 325.0, 527.5]);
    assert_eq!([39.99, 40.0, 100.0, 900.0].map(|value| buckets.find(value)), [0, 1, 2, 5]);
    assert_eq!([Buckets::MILLICORES, Buckets::BYTES].map(|it| it.last() + 1), [176, 176]);
}

#[test]
fn newer_samples_weigh_more() {
    let mut histogram = Histogram::new(Buckets::BYTES, HOUR);
    assert_eq!(histogram.percentile(0.5), 0);
    for i in 1..=4_u8 {
        histogram.add(inside(i.into()), i.into(), T + i64::from(i) * HOUR);
    }
    for (percent, edge) in [(2, 2), (3, 3), (10, 3), (11, 4), (34, 4), (35, 5), (100, 5)] {
        assert_eq!(histogram.percentile(f64::from(percent) / 100.0), start(edge), "p{percent}");
    }
    histogram.add(inside(0), 1.0, T + 100_000 * HOUR);
    assert_eq!(histogram.percentile(1.0), 10_000_000, "what has faded is gone, and nothing overflows");
    histogram.add(u64::MAX, 1.0, T + 100_000 * HOUR);
    assert_eq!(histogram.percentile(1.0), start(175), "the last bucket has no upper edge");
}

#[test]
fn a_longer_half_life_does_not_freeze_the_past() {
    let mut histogram = Histogram::new(Buckets::BYTES, HOUR);
    histogram.add(inside(50), 1.0, T);
    histogram.add(inside(50), 1.0, T + 90 * HOUR);
    histogram.set_half_life(DAY);
    histogram.add(inside(3), 2.0, T + 90 * HOUR);
    assert_eq!(histogram.percentile(0.5), start(4));
}

#[test]
fn checkpoints_scale_the_heaviest_bucket_to_ten_thousand() {
    let save = |weights: &[f64]| {
        let mut histogram = Histogram::new(Buckets::BYTES, DAY);
        weights.iter().enumerate().for_each(|(bucket, weight)| histogram.add(inside(bucket), *weight, T));
        let saved = histogram.save().unwrap();
        (json!(saved.bucket_weights), whole(saved.total_weight))
    };
    assert_eq!(save(&[1.0, 10_000.0, 50.0]), (json!({"0": 1, "1": 10_000, "2": 50}), 10_051));
    assert_eq!(save(&[1.0, 100_000.0]), (json!({"1": 10_000}), 100_001));

    let load = |total_weight, bucket: &str| {
        let bucket_weights = BTreeMap::from([("0".into(), 1), (bucket.into(), 2)]);
        let saved = SavedHistogram { reference_timestamp: stored(T), total_weight, bucket_weights };
        Histogram::load(Buckets::BYTES, DAY, Some(&saved))
    };
    let mut expected = Histogram::new(Buckets::BYTES, DAY);
    expected.add(inside(0), 2.0, T);
    expected.add(inside(1), 4.0, T);
    assert_eq!(load(6.0, "1"), Ok(expected));
    assert_eq!(load(-6.0, "1"), Err("-6 is not a total weight".into()));
    assert_eq!(load(6.0, "176"), Err("there is no bucket \"176\"".into()));
    let other_version = merged(json!(History::new(VPA).save(T)), &json!({"version": "v2"}));
    assert!(History::load(VPA, &other_version).unwrap_err().contains("\"v2\""));
}

#[test]
fn a_window_gives_one_peak_and_samples_must_be_in_order() {
    let mut history = History::new(VPA);
    for (mib, time) in [(500, T), (1000, T + DAY / 2), (200, T + DAY)] {
        assert!(history.add_memory("one", mib * MIB, time) && history.add_cpu("one", 100, time));
    }
    assert!(!history.add_cpu("one", 100, T + DAY) && history.add_cpu("two", 100, T + DAY));
    assert!(history.add_memory("one", 1, T + DAY) && !history.add_memory("one", 9000 * MIB, T + DAY - 1));
    assert_eq!(history.memory().save(), peaks(&[(1000, T + DAY), (200, T + 2 * DAY)]));

    let saved = history.save(T + DAY);
    assert_eq!((saved.total_samples_count, saved.memory_histogram), (4, peaks(&[(1000, T + DAY)])));
}

#[test]
fn a_window_that_opens_with_no_usage_still_has_a_peak() {
    let mut history = History::new(VPA);
    assert!(history.add_memory("one", 0, T) && history.add_memory("one", 700 * MIB, T + 1));
    assert_eq!(history.memory().save(), peaks(&[(700, T + DAY)]));
}

#[test]
fn a_kill_counts_as_more_than_was_used_and_does_not_compound() {
    let mut history = History::new(VPA);
    for (request, peak) in [(1000, 1200), (999, 1200), (2000, 2400)] {
        history.add_kill("one", request * MIB, T);
        assert_eq!(history.memory().save(), peaks(&[(peak, T + DAY)]), "{request}");
    }
    for (used, request, peak) in [(0, 1, 101), (3000, 1000, 3600)] {
        let mut history = History::new(VPA);
        assert!(history.add_memory("one", used * MIB, T) && history.add_kill("one", request * MIB, T));
        assert_eq!(history.memory().save(), peaks(&[(peak, T + DAY)]));
    }

    let mut history = History::new(VPA);
    history.add_memory("one", 1000 * MIB, T);
    assert!(!history.add_kill("one", 1000 * MIB, T - 30 * HOUR));
    assert!(history.add_kill("one", 1000 * MIB, T - HOUR));
    assert!(!history.add_memory("one", 1, T - 1), "a late kill does not turn the time back");
    assert!(history.add_memory("one", 1100 * MIB, T + 1) && history.add_kill("one", 1, T + 2));
    assert_eq!(history.memory().save(), peaks(&[(1320, T + DAY)]), "usage below a kill's peak is remembered");
}

#[test]
fn the_target_has_a_margin_and_the_bounds_follow_the_confidence() {
    let steady = |millicores, samples, containers| {
        let mut history = History::new(VPA);
        for time in (T..).step_by(120).take(samples) {
            assert!(history.add_cpu("one", millicores, time) && history.add_memory("one", 1_000_000, time));
        }
        history.estimate(containers).unwrap()
    };
    for (millicores, bucket, percentile, target) in [(1000, 36, 1016, 1168), (500, 25, 511, 587)] {
        let estimate = steady(millicores, 9, 1);
        assert_eq!(Buckets::MILLICORES.find(float(millicores)), bucket);
        assert_eq!((estimate.median.cpu, estimate.target.cpu), (percentile, target));
    }
    let estimate = steady(1000, 9, 1);
    assert!((estimate.confidence - 0.00625).abs() < 1e-12);
    assert!((3140.0 * doubt(estimate.confidence, 0.1, 2) - 907_460.0).abs() < 1e-6);
    assert_eq!((estimate.lower.cpu, estimate.upper.cpu), (868, 1168 * 161));
    let first = steady(1000, 1, 1);
    assert_eq!((first.lower.cpu, first.upper.cpu), (25, 100_000_000_000_000));
    assert_eq!(steady(1, 9, 2).target, Size { cpu: 12, memory: 125 * MIB });
}

#[test]
fn a_new_leader_goes_on_from_a_checkpoint_and_counts_nothing_twice() {
    let mut history = History::new(VPA);
    assert!(history.add_cpu("live", 500, T) && history.add_memory("live", 300 * MIB, T));
    assert!(history.add_kill("dead", 1000 * MIB, T));
    let mut successor = History::load(VPA, &history.save(T)).unwrap();
    assert_eq!(successor.estimate(1), history.estimate(1));
    assert!(!successor.add_cpu("live", 500, T) && !successor.add_kill("dead", 1000 * MIB, T));
    assert!(successor.add_memory("live", 300 * MIB, T));
    assert_eq!(successor.memory().save(), peaks(&[(300, T + DAY), (1200, T + DAY)]));
    assert!(!successor.has_expired(T + 8 * DAY - 1) && successor.has_expired(T + 8 * DAY));
}
