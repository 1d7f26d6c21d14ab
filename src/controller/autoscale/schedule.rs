//! When a scheduled rule applies.

use croner::Cron;
use jiff::{SignedDuration, Timestamp};

use crate::api::autoscale::Schedule;

#[derive(Debug, PartialEq)]
pub struct Window {
    pub is_open: bool,
    /// When that may next change.
    pub until: Option<Timestamp>,
}

pub fn window(schedule: &Schedule, now: Timestamp) -> Result<Window, String> {
    let (start, end) = (schedule.start.as_ref().map(|time| time.0), schedule.end.as_ref().map(|time| time.0));
    let period = match (&schedule.cron, &schedule.duration) {
        (Some(cron), Some(duration)) => period(cron, duration, schedule.time_zone.as_deref().unwrap_or("UTC"), now)?,
        _ => Window { is_open: true, until: None },
    };
    Ok(Window {
        is_open: period.is_open && start.is_none_or(|start| start <= now) && end.is_none_or(|end| now < end),
        until: [period.until, start, end].into_iter().flatten().filter(|time| *time > now).min(),
    })
}

fn period(cron: &str, duration: &str, zone: &str, now: Timestamp) -> Result<Window, String> {
    let times: Cron = cron.parse().map_err(|error| format!("cron {cron:?}: {error}"))?;
    let length: SignedDuration = duration.parse().map_err(|error| format!("duration {duration:?}: {error}"))?;
    // The first period that has not ended. Searching forwards only gives one answer for each change of the clocks.
    let earliest = now
        .checked_sub(length)
        .and_then(|time| Timestamp::from_second(time.as_second()))
        .map_err(|error| error.to_string())?;
    let earliest = earliest.in_tz(zone).map_err(|_| format!("timeZone {zone:?} is not a known zone"))?;
    let begins =
        times.find_next_occurrence(&earliest, false).map_err(|error| format!("cron {cron:?}: {error}"))?.timestamp();
    let is_open = begins <= now;
    Ok(Window { is_open, until: if is_open { begins.checked_add(length).ok() } else { Some(begins) } })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paris(cron: &str, duration: &str) -> Schedule {
        let zone = Some("Europe/Paris".into());
        Schedule { cron: Some(cron.into()), duration: Some(duration.into()), time_zone: zone, ..Schedule::default() }
    }

    /// Follows `until` from one time to another, as the controller does, and lists each opening and closing.
    fn changes(schedule: &Schedule, from: &str, to: &str) -> Vec<String> {
        let (mut now, to): (Timestamp, Timestamp) = (from.parse().unwrap(), to.parse().unwrap());
        let (mut was_open, mut changes) = (false, Vec::new());
        while now < to {
            let Window { is_open, until } = window(schedule, now).unwrap();
            if std::mem::replace(&mut was_open, is_open) != is_open {
                changes.push(now.strftime("%d %H:%M").to_string());
            }
            now = until.unwrap_or(to);
        }
        changes
    }

    #[test]
    fn an_evening_rule_follows_the_local_clock() {
        let evening = paris("0 19 * * *", "3h");
        let spring = changes(&evening, "2027-03-27T00:00Z", "2027-03-29T00:00Z");
        assert_eq!(spring, ["27 18:00", "27 21:00", "28 17:00", "28 20:00"]);
        let autumn = changes(&evening, "2027-10-30T00:00Z", "2027-11-01T00:00Z");
        assert_eq!(autumn, ["30 17:00", "30 20:00", "31 18:00", "31 21:00"]);
    }

    #[test]
    fn a_skipped_time_begins_when_the_clocks_jump() {
        let changes = changes(&paris("30 2 * * *", "1h"), "2027-03-27T12:00Z", "2027-03-28T12:00Z");
        assert_eq!(changes, ["28 01:00", "28 02:00"]);
    }

    #[test]
    fn a_repeated_time_begins_once() {
        let changes = changes(&paris("30 2 * * *", "10m"), "2027-10-30T12:00Z", "2027-10-31T12:00Z");
        assert_eq!(changes, ["31 00:30", "31 00:40"]);
    }

    #[test]
    fn a_duration_is_elapsed_time() {
        let changes = changes(&paris("0 23 * * *", "6h"), "2027-10-30T12:00Z", "2027-10-31T12:00Z");
        assert_eq!(changes, ["30 21:00", "31 03:00"]);
    }

    #[test]
    fn start_and_end_bound_the_periods() {
        let time = |text: &str| Some(crate::api::condition::stored_time(text.parse().unwrap()));
        let event =
            Schedule { start: time("2027-06-01T18:00Z"), end: time("2027-06-02T18:00Z"), ..paris("0 19 * * *", "3h") };
        assert_eq!(
            changes(&event, "2027-05-30T00:00Z", "2027-06-05T00:00Z"),
            ["01 18:00", "01 20:00", "02 17:00", "02 18:00"]
        );
    }

    #[test]
    fn a_bad_schedule_names_its_field() {
        let refusal = |schedule| window(&schedule, Timestamp::UNIX_EPOCH).unwrap_err();
        assert!(refusal(paris("61 * * * *", "1h")).starts_with("cron "));
        assert!(
            refusal(Schedule { time_zone: Some("Mars/Olympus".into()), ..paris("0 0 * * *", "1h") })
                .starts_with("timeZone ")
        );
    }
}
