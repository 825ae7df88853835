//! Decides how many messages a producer sends, and when.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Error;
use super::payload::{FRAME_BYTES, Stamp};
use super::shared::{Phase, Shared};

/// The approximate size of one write. Larger writes do not fit in the processor's cache.
const BATCH_BYTES: u64 = 128 * 1024;
/// How late the runtime's timer can wake a producer on an idle machine. It rounds both the deadline
/// and the sleep up to whole milliseconds, and then the thread has to be scheduled.
const TIMER_SLACK: Duration = Duration::from_micros(2500);
const NANOS: u128 = 1_000_000_000;

/// What a producer has to wait for before it sends its next message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    Nothing,
    /// Credit, a confirmation, room in the socket's buffer, or a change of phase.
    Event,
    /// Room in the send window (`--window`), which deliveries on other connections free.
    Window,
    Time(Instant),
}

pub(super) struct Producer<'a> {
    shared: &'a Shared,
    index: u16,
    sent: u64,
    confirmed: u64,
    /// Whether the last batch left out messages that were due, as it does when the broker applies
    /// back-pressure.
    behind: bool,
    finished: bool,
}

impl<'a> Producer<'a> {
    pub(super) fn new(shared: &'a Shared, index: u16) -> Self {
        Self { shared, index, sent: 0, confirmed: 0, behind: false, finished: false }
    }

    pub(super) fn handle_confirmed(&mut self, total: u64) -> Result<(), Error> {
        if total > self.sent {
            return Err(Error::protocol("it confirmed more messages than were sent"));
        }
        self.shared.counts.confirmed.add(total - self.confirmed);
        self.confirmed = total;
        Ok(())
    }

    /// Adds the stamps of the next batch to `stamps`. The batch has at most `credit` messages, and
    /// the caller must send all of them.
    pub(super) fn next_batch(
        &mut self,
        phase: Phase,
        now: Instant,
        credit: u64,
        stamps: &mut Vec<Stamp>,
    ) -> Wait {
        let left = self.quota(phase, now).saturating_sub(self.sent);
        if left == 0 {
            self.finish_if_confirmed(phase, now);
            return Wait::Event;
        }
        // Batches consist of whole transactions. Only the last transaction of the run may be
        // smaller.
        let unit = self.shared.options.transaction.unwrap_or(1);
        let whole = |limit: u64| if limit >= left { left } else { limit - limit % unit };
        let due = whole(self.due(phase, now));
        let window = whole(self.window_room(unit));
        let room = whole(credit.min(self.confirm_room()));
        let batch = BATCH_BYTES / (u64::from(self.shared.options.size) + FRAME_BYTES);
        let count = due.min(window).min(room).min(whole(batch.max(unit)));

        self.stamp(phase, now, count, stamps);
        self.behind = count < due;
        match self.schedule(phase, self.sent + unit.min(left)) {
            _ if count == left => Wait::Nothing,
            Some(time) if count == due => Wait::Time(time),
            _ if count == room => Wait::Event,
            _ if count == window && self.shared.outstanding() > 0 => Wait::Window,
            _ => Wait::Nothing,
        }
    }

    /// Returns the total number of messages that this producer should have sent by the end of the
    /// phase.
    fn quota(&self, phase: Phase, now: Instant) -> u64 {
        let options = &self.shared.options;
        let share = |all| options.share(all, self.index);
        match (phase, options.duration()) {
            (Phase::Connecting | Phase::Closing, _) => 0,
            (Phase::Filling, _) => options.backlog.map_or(0, share),
            (Phase::Sending { since }, Some(duration)) if now >= since + duration => 0,
            (Phase::Sending { .. }, _) if self.shared.input_ended.load(Ordering::Relaxed) => 0,
            (Phase::Sending { .. }, _) => options.count.map_or(u64::MAX, share),
        }
    }

    fn finish_if_confirmed(&mut self, phase: Phase, now: Instant) {
        let confirmed = self.shared.options.confirm.is_none() || self.confirmed == self.sent;
        if matches!(phase, Phase::Sending { .. }) && confirmed && !self.finished {
            self.finished = true;
            self.shared.finish_producer(now);
        }
    }

    fn confirm_room(&self) -> u64 {
        let in_flight = self.sent - self.confirmed;
        self.shared.options.confirm.map_or(u64::MAX, |most| most.saturating_sub(in_flight))
    }

    /// Returns how many messages fit in the send window. An empty window always has room for one
    /// `unit`, however many deliveries that causes.
    fn window_room(&self, unit: u64) -> u64 {
        let options = &self.shared.options;
        options.window.map_or(u64::MAX, |window| {
            let outstanding = self.shared.outstanding();
            let room = window.saturating_sub(outstanding) / self.shared.routing.copies();
            if outstanding == 0 { room.max(unit) } else { room }
        })
    }

    /// Returns the scheduled send time of a message, if the run has a fixed rate. The producers
    /// take the time slots in turn.
    fn schedule(&self, phase: Phase, sequence: u64) -> Option<Instant> {
        let (since, rate) = self.fixed_rate(phase)?;
        let producers = u128::from(self.shared.options.producers);
        let turn = u128::from(sequence - 1) * producers + u128::from(self.index);
        Some(since + Duration::from_nanos((turn * NANOS).div_ceil(rate) as u64))
    }

    /// Returns the number of unsent messages whose scheduled time has passed.
    fn due(&self, phase: Phase, now: Instant) -> u64 {
        self.fixed_rate(phase).map_or(u64::MAX, |(since, rate)| {
            let turns = ((now - since).as_nanos() * rate / NANOS) as u64 + 1;
            let ours = turns.saturating_sub(self.index.into());
            ours.div_ceil(self.shared.options.producers.into()).saturating_sub(self.sent)
        })
    }

    fn fixed_rate(&self, phase: Phase) -> Option<(Instant, u128)> {
        let Phase::Sending { since } = phase else { return None };
        Some((since, self.shared.options.rate?.into()))
    }

    /// Creates the stamps for `count` messages, and counts them as sent.
    ///
    /// A message that the broker held up is stamped with its scheduled time, which corrects for
    /// coordinated omission: otherwise a broker that froze for a second would show only one slow
    /// message. The same applies to a message that is later than [`TIMER_SLACK`] explains, as when
    /// the broker was using the generator's core.
    fn stamp(&mut self, phase: Phase, now: Instant, count: u64, stamps: &mut Vec<Stamp>) {
        let Self { shared, index: producer, sent, behind, .. } = *self;
        let late =
            behind || self.schedule(phase, sent + 1).is_some_and(|at| at + TIMER_SLACK < now);
        let now = shared.micros(now);
        stamps.extend((sent + 1..=sent + count).map(|sequence| {
            let scheduled = late.then(|| self.schedule(phase, sequence)).flatten();
            Stamp { producer, sequence, sent_at: scheduled.map_or(now, |time| shared.micros(time)) }
        }));
        self.sent += count;
        shared.counts.sent.add(count);
        shared
            .counts
            .due
            .add(shared.routing.deliveries(self.sent) - shared.routing.deliveries(sent));
    }
}

#[cfg(test)]
mod tests {
    use ferrymq_net::Dialer;

    use super::super::Options;
    use super::*;

    /// Returns the send times, in milliseconds, of a batch that is taken `millis` into the run.
    fn batch(producer: &mut Producer<'_>, millis: u64, credit: u64) -> Vec<u64> {
        let since = producer.shared.epoch;
        let (now, mut stamps) = (since + Duration::from_millis(millis), Vec::new());
        producer.next_batch(Phase::Sending { since }, now, credit, &mut stamps);
        stamps.iter().map(|stamp| stamp.sent_at / 1000).collect()
    }

    #[test]
    fn messages_that_the_broker_held_up_keep_their_scheduled_times() {
        let shared = Shared::new(Options::from_words("--rate 100"), Dialer::default());
        let mut producer = Producer::new(&shared, 0);
        assert_eq!(batch(&mut producer, 1, 9), [1]);
        assert_eq!(batch(&mut producer, 11, 0), [0; 0]);
        assert_eq!(batch(&mut producer, 35, 9), [10, 20, 30]);
        assert_eq!(batch(&mut producer, 41, 9), [41]);
        assert_eq!(batch(&mut producer, 65, 9), [50, 60]);
    }

    #[test]
    fn transactions_are_whole_and_within_the_number_in_flight() {
        let shared = Shared::new(
            Options::from_words("--count 27 --confirm 25 --transaction 10"),
            Dialer::default(),
        );
        let mut producer = Producer::new(&shared, 0);
        assert_eq!(batch(&mut producer, 0, 99).len(), 20);
        assert_eq!(batch(&mut producer, 0, 99).len(), 0);
        producer.handle_confirmed(10).unwrap();
        assert_eq!(batch(&mut producer, 0, 99).len(), 7);
    }
}
