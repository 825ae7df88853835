//! Tells consumers that are slow from consumers that have stopped.

use std::time::Duration;

use ferrymq_system::clock::MonotonicTime;

/// Consumers have stopped once they are silent for this many of their usual intervals.
const SILENT_INTERVALS: u32 = 3;

/// The limits on that silence.
const MIN_SILENCE: Duration = Duration::from_secs(10);
const MAX_SILENCE: Duration = Duration::from_secs(300);

/// The pace at which a queue's messages are acknowledged. It is updated when the queue is sampled,
/// and not for each message.
#[derive(Default)]
pub(super) struct Progress {
    acknowledged: u64,
    last_ack: Option<MonotonicTime>,
    /// The recent time between acknowledgements. It rises at once, and falls by half each time.
    interval_ms: u32,
    /// Whether messages remained after the last acknowledgement. If none did, the time until the
    /// next one says nothing about the consumers.
    had_backlog: bool,
}

impl Progress {
    /// Takes the queue's count of acknowledgements, and the time of its latest.
    pub(super) fn update(&mut self, acknowledged: u64, at: MonotonicTime, has_backlog: bool) {
        if std::mem::replace(&mut self.acknowledged, acknowledged) == acknowledged {
            return;
        }
        if let Some(previous) = self.last_ack.replace(at).filter(|_| self.had_backlog) {
            let interval_ms = at.since(previous).min(MAX_SILENCE).as_millis() as u32;
            self.interval_ms = interval_ms.max(self.interval_ms / 2);
        }
        self.had_backlog = has_backlog;
    }

    /// Returns when the consumers count as stopped, unless they acknowledge again. Returns `None` if
    /// they never have.
    pub(super) fn stops_at(&self) -> Option<MonotonicTime> {
        let silence = Duration::from_millis(self.interval_ms.into()) * SILENT_INTERVALS;
        Some(self.last_ack? + silence.clamp(MIN_SILENCE, MAX_SILENCE))
    }
}

#[cfg(test)]
mod tests {
    use ferrymq_system::clock::Now;

    use super::*;

    /// Returns the seconds of silence that are allowed after acknowledgements at these seconds.
    fn silence_after(acks: &[u64], has_backlog: bool) -> u64 {
        let (mut progress, start) = (Progress::default(), Now::read().monotonic);
        let at = |second: &u64| start + Duration::from_secs(*second);
        (1..).zip(acks).for_each(|(count, second)| progress.update(count, at(second), has_backlog));
        progress.stops_at().unwrap().since(at(acks.last().unwrap())).as_secs()
    }

    #[test]
    fn the_allowed_silence_follows_the_pace_of_the_consumers() {
        assert_eq!(Progress::default().stops_at(), None);
        assert_eq!(silence_after(&[0, 3, 6], true), 10);
        assert_eq!(silence_after(&[0, 40, 80], true), 120);
        assert_eq!(silence_after(&[0, 3600], true), 300);
        assert_eq!(silence_after(&[0, 40, 41, 42, 43, 44], true), 10);
    }

    #[test]
    fn time_with_an_empty_queue_is_not_taken_for_slowness() {
        assert_eq!(silence_after(&[0, 3600], false), 10);
    }
}
