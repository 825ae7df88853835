//! When a schedule fires. The rules are those of ActiveMQ Classic's scheduler.

use std::time::Duration;

use chrono::{DateTime, Local, NaiveDate};
use croner::Cron;
use croner::parser::{CronParser, Year};
use ferrymq_jms::{Condition, Refusal, Schedule, ScheduleRequest, Timestamp};

/// A shorter period is raised to this one.
const MIN_PERIOD_MS: u64 = 10;

const MAX_CRON_LENGTH: usize = 256;

/// An expression that matches any date does so within this many years.
const CALENDAR_CYCLE_YEARS: i32 = 41;

/// Returns the schedule for a message that arrives at `now`, or `None` if the message is simply sent
/// once. `deliver_at` is the end of the sender's delay.
pub(super) fn plan(
    ScheduleRequest { cron, period_ms, repeat }: ScheduleRequest,
    deliver_at: Option<Timestamp>,
    now: Timestamp,
) -> Result<Option<Schedule>, Refusal> {
    // Classic ignores a number of repeats that comes with no delay, period or cron expression.
    if cron.is_none() && period_ms == 0 && (repeat == 0 || deliver_at.is_none()) {
        return Ok(None);
    }
    let start = cron.as_deref().map_or(Ok(now), |cron| next_match(cron, now))?;
    let delay = deliver_at.map(|time| time.since(now)).filter(|delay| !delay.is_zero());
    let delay_ms = delay.map_or(period_ms, |delay| delay.as_millis() as u64);
    let next = (start + Duration::from_millis(delay_ms)).millis();
    // Without repeats, Classic delays only the first match of a cron expression.
    let delay_ms = if cron.is_some() && repeat == 0 { 0 } else { delay_ms };
    let repeat = repeat.try_into().ok();
    Ok(Some(Schedule { cron, delay_ms, period_ms, repeat, next, ..Schedule::default() }))
}

/// Returns the schedule as it is after a firing at `now`, or `None` if that was its last.
///
/// The next firing is always later than `now`, so missed firings are not made up for in a burst.
pub(super) fn advance(schedule: &Schedule, now: Timestamp) -> Option<Schedule> {
    let is_series_over = schedule.repeat.is_some_and(|repeat| schedule.fired_in_series >= repeat);
    let (next, fired_in_series) = if is_series_over {
        let delay = i64::try_from(schedule.delay_ms).unwrap_or(i64::MAX);
        let start = next_match(schedule.cron.as_deref()?, now.shifted(-delay)).ok()?;
        (start.shifted(delay), 0)
    } else {
        let period = Duration::from_millis(schedule.period_ms.max(MIN_PERIOD_MS));
        let on_time = Some(due(schedule) + period).filter(|next| *next > now);
        (on_time.unwrap_or(now + period), schedule.fired_in_series.saturating_add(1))
    };
    let fired = schedule.fired.saturating_add(1);
    Some(Schedule { next: next.millis(), fired_in_series, fired, ..schedule.clone() })
}

/// Returns when a schedule's next firing is due.
pub(super) fn due(schedule: &Schedule) -> Timestamp {
    Timestamp::from_millis(schedule.next).unwrap_or(Timestamp::MIN)
}

/// Returns the first time after `after` that a cron expression matches, in the broker's time zone.
fn next_match(expression: &str, after: Timestamp) -> Result<Timestamp, Refusal> {
    let invalid = |why: &str| {
        let quoted = format!("{expression:.MAX_CRON_LENGTH$}");
        Condition::Invalid.because(format!("the cron expression {quoted:?} {why}"))
    };
    if expression.len() > MAX_CRON_LENGTH {
        return Err(invalid(&format!("is longer than {MAX_CRON_LENGTH} bytes")));
    }
    let parser = CronParser::builder().year(Year::Disallowed).sloppy_ranges(true).build();
    let cron = (parser.parse(expression))
        .map_err(|error| invalid(&format!("is not valid: {:?}", error.to_string())))?;
    let next = DateTime::from_timestamp_secs(after.millis() / 1000)
        .filter(|_| ever_matches(&cron))
        .and_then(|start| cron.find_next_occurrence(&start.with_timezone(&Local), false).ok());
    next.and_then(|next| Timestamp::from_millis(next.timestamp_millis()))
        .ok_or_else(|| invalid("matches no date"))
}

/// The parser accepts dates such as 30 February, and a search for one runs to the last year that the
/// library supports. This search starts shortly before that year, so that it is always quick.
fn ever_matches(cron: &Cron) -> bool {
    let start = NaiveDate::from_yo_opt(croner::YEAR_UPPER_LIMIT - CALENDAR_CYCLE_YEARS, 1);
    let start = start.and_then(|date| date.and_hms_opt(0, 0, 0));
    start.is_some_and(|start| cron.find_next_occurrence(&start, true).is_ok())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A whole minute, in every time zone.
    const START: i64 = 1_800_000_000_000;

    fn at(millis: i64) -> Timestamp {
        Timestamp::from_millis(START + millis).unwrap()
    }

    fn planned(cron: &str, delay: Option<i64>, period_ms: u64, repeat: i64) -> Option<Schedule> {
        let cron = (!cron.is_empty()).then(|| cron.into());
        plan(ScheduleRequest { cron, period_ms, repeat }, delay.map(at), at(0)).unwrap()
    }

    /// Returns the times of the first six firings, each of which happens on time.
    fn times(cron: &str, delay: Option<i64>, period_ms: u64, repeat: i64) -> Vec<i64> {
        let first = planned(cron, delay, period_ms, repeat);
        let all = std::iter::successors(first, |schedule| advance(schedule, due(schedule)));
        all.take(6).map(|schedule| schedule.next - START).collect()
    }

    #[test]
    fn a_series_starts_after_the_delay_or_else_after_one_period() {
        assert_eq!(times("", Some(500), 100, 2), [500, 600, 700]);
        assert_eq!(times("", None, 100, 2), [100, 200, 300]);
        assert_eq!(times("", Some(0), 100, 0), [100]);
        assert_eq!(times("", None, 100, -1), [100, 200, 300, 400, 500, 600]);
        assert_eq!(times("", Some(0), 0, 2), [0, 10, 20]);
    }

    #[test]
    fn a_delay_or_repeats_alone_make_no_schedule() {
        assert_eq!(planned("", Some(500), 0, 0), None);
        assert_eq!(planned("", None, 0, 3), None);
    }

    #[test]
    fn each_match_of_a_cron_expression_starts_a_series() {
        assert_eq!(times("* * * * *", Some(5), 0, 0)[..3], [60_005, 120_000, 180_000]);
        assert_eq!(times("* * * * *", Some(5), 100, 1)[..4], [60_005, 60_105, 120_005, 120_105]);
        // The match at two minutes comes while the first series is still running.
        assert_eq!(times("* * * * *", Some(5), 70_000, 1)[..3], [60_005, 130_005, 180_005]);
    }

    #[test]
    fn an_expression_must_match_some_date() {
        for valid in ["0 0 29 2 *", "0 0 ? 2 MON#5", "0/15 * * * *", "@daily", "*/5 * * * * *"] {
            assert!(next_match(valid, at(0)).is_ok(), "{valid}");
        }
        for invalid in ["0 0 30 2 *", "* * *", "61 * * * *", "*/0 * * * *", "@reboot", "é"] {
            assert!(next_match(invalid, at(0)).is_err(), "{invalid}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn however_late_a_firing_is_the_next_lies_in_the_future(
            cron in prop::sample::select(&["", "* * * * * *", "0 3 * * 1"]),
            period_ms in prop_oneof![0..100u64, any::<u64>()],
            delay in prop_oneof![0..100_000i64, 0..i64::MAX / 2],
            repeat in -1..3i64,
            late in 0..10_000_000_000i64,
        ) {
            if let Some(schedule) = planned(cron, Some(delay), period_ms, repeat) {
                let now = at(late);
                prop_assert!(advance(&schedule, now).is_none_or(|next| due(&next) > now));
            }
        }

        #[test]
        fn no_expression_causes_a_panic(expression in "([0-9*?/,#LW+é-]{1,6} ){4,6}") {
            prop_assert!(next_match(&expression, at(0)).ok().is_none_or(|next| next > at(0)));
        }
    }
}
