//! The queue that keeps a topic's last messages, as the source of replays.

mod replay;

use std::collections::BTreeSet;
use std::ops::Range;

use ferrymq_jms::{Message, Timestamp};
use ferrymq_store::{Seq, SeqMap, StoredQueue};
use ferrymq_system::Permit;
use ferrymq_system::clock::{MonotonicTime, Now};

use self::replay::Replayed;
use super::State;
use crate::effects::Effects;
use crate::queue::MAX_STEPS_PER_LOCK;
use crate::queue::deferred::DueTime;
use crate::queue::entry::{Entry, NewEntry};
use crate::queue::messages::Messages;
use crate::retention::{Arrival, ReplayCursor, Retention};

/// The part that a queue plays in retention.
pub(super) enum RetentionRole {
    Retains(Box<Retained>),
    Replays(Replayed),
}

/// What a queue that retains a topic's messages knows besides the messages themselves.
pub(super) struct Retained {
    limits: Retention,
    /// The arrival of each message, and the total size of the messages before it. Those of messages
    /// that have expired, or were replaced or purged, stay until they outnumber the others.
    arrivals: SeqMap<(Arrival, usize)>,
    /// The time of the last arrival, and the total size of all messages that have arrived.
    latest: Timestamp,
    total_bytes: usize,
    delays: SeqMap<DueTime>,
    /// How many replays have begun, the numbers of those that still run, and the highest end of
    /// their ranges.
    replays: u64,
    running: BTreeSet<u64>,
    replayed_end: Seq,
    /// The messages that the limits have dropped, and that running replays may have yet to copy.
    kept: SeqMap<Kept>,
    metadata: Permit,
}

struct Kept {
    entry: Entry,
    due: Option<Timestamp>,
    arrival: Arrival,
    /// The number of the last replay that began before the message was dropped.
    last_replay: u64,
}

impl Retained {
    fn record_arrival(&mut self, seq: Seq, mut arrival: Arrival, size: usize, now: Now) {
        // A transaction's messages have arrived before they join the topic.
        arrival.time = arrival.time.max(self.latest.min(now.wall));
        self.arrivals.insert(seq, (arrival, self.total_bytes));
        (self.latest, self.total_bytes) = (arrival.time, self.total_bytes + size);
    }

    /// Returns when the oldest message passes the limit on age.
    fn next_expiry(&self, messages: &Messages) -> Option<Timestamp> {
        let age = self.limits.age?;
        Some(self.arrivals.get(messages.backlog().oldest()?.seq())?.0.time + age)
    }

    /// Returns whether the ready messages exceed a limit on number or size, and whether the delayed
    /// ones do. They are limited separately, so that a message for later displaces no current one.
    fn excess(&self, messages: &Messages) -> [bool; 2] {
        messages.ready_and_delayed_amounts().map(|amount| self.limits.is_exceeded_by(amount))
    }

    /// Returns the first kept message, if no running replay needs it.
    fn first_unneeded(&self) -> Option<Seq> {
        let (seq, kept) = self.kept.iter_from(0).next()?;
        self.running.first().is_none_or(|oldest| *oldest > kept.last_replay).then_some(seq)
    }

    /// Drops the messages that are beyond the limits, up to a bounded number.
    fn trim(&mut self, messages: &mut Messages, effects: &mut Effects) {
        for _ in 0..MAX_STEPS_PER_LOCK {
            let is_too_old = self.next_expiry(messages).is_some_and(|at| at <= effects.now.wall);
            let dropped = match self.excess(messages) {
                [is_excess, _] if is_excess || is_too_old => messages.trim_oldest_ready(effects),
                [_, true] => messages.trim_first_delayed(effects),
                _ => None,
            };
            let Some((seq, mut entry, due)) = dropped else { break };
            self.delays.remove(seq);
            match self.arrivals.remove(seq) {
                Some((arrival, _)) if seq < self.replayed_end => {
                    messages.paging_mut().shrink(seq, &mut entry, effects);
                    self.kept.insert(seq, Kept { entry, due, arrival, last_replay: self.replays });
                }
                _ => messages.release_trimmed(seq, &entry, effects),
            }
        }
        for _ in 0..MAX_STEPS_PER_LOCK {
            let Some(seq) = self.first_unneeded() else { break };
            self.kept
                .remove(seq)
                .inspect(|kept| messages.release_trimmed(seq, &kept.entry, effects));
        }
        if self.arrivals.len() > 2 * messages.count() {
            let (arrivals, delays) =
                (std::mem::take(&mut self.arrivals), std::mem::take(&mut self.delays));
            for seq in messages.waiting_seqs() {
                arrivals.get(seq).map(|arrival| self.arrivals.insert(seq, *arrival));
                delays.get(seq).map(|due| self.delays.insert(seq, *due));
            }
        }
        let indexes = self.arrivals.heap_size() + self.delays.heap_size() + self.kept.heap_size();
        self.metadata.track(size_of::<RetentionRole>() + size_of::<Self>() + indexes);
    }

    /// Returns the first message that the cursor has not passed, which may have left the queue.
    fn peek(&self, cursor: &ReplayCursor) -> Option<(Seq, Arrival)> {
        let retained = self.arrivals.iter_from(cursor.seqs.start).next();
        let kept = self.kept.iter_from(cursor.seqs.start).next();
        (retained.map(|(seq, (arrival, _))| (seq, *arrival)).into_iter())
            .chain(kept.map(|(seq, kept)| (seq, kept.arrival)))
            .min()
            .filter(|(seq, _)| cursor.seqs.contains(seq))
    }
}

impl State {
    /// Makes a new queue keep its newest messages within `limits`, and be removed once it has been
    /// empty for its policy's idle time-out.
    pub(crate) fn open_retention(&mut self, limits: Retention) {
        let retained = Retained {
            limits,
            arrivals: SeqMap::new(),
            latest: Timestamp::MIN,
            total_bytes: 0,
            delays: SeqMap::new(),
            replays: 0,
            running: BTreeSet::new(),
            replayed_end: 0,
            kept: SeqMap::new(),
            metadata: self.messages.paging().resources().metadata().charge(0),
        };
        self.retention = Some(RetentionRole::Retains(retained.into()).into());
        self.is_removable = true;
    }

    /// Replaces the limits on retained messages. The queue's timer then drops those beyond them.
    pub(super) fn set_retention_limits(&mut self, limits: Retention) {
        if let Some(RetentionRole::Retains(retained)) = self.retention.as_deref_mut() {
            retained.limits = limits;
        }
    }

    /// Returns the sequence numbers of the messages that were retained at or after `since`, if there
    /// are any and a policy still retains them.
    pub(crate) fn retained_since(&self, since: Timestamp) -> Option<Range<Seq>> {
        let retained = self.retained().filter(|retained| retained.limits.is_on())?;
        let (arrivals, end) = (&retained.arrivals, self.messages.next_seq());
        let (mut low, mut high) = (arrivals.first_key()?, end);
        while since > Timestamp::MIN && low < high {
            let middle = low.midpoint(high);
            match arrivals.iter_from(middle).next() {
                Some((seq, (arrival, _))) if arrival.time < since => low = seq + 1,
                _ => high = middle,
            }
        }
        Some(arrivals.iter_from(low).next()?.0..end)
    }

    /// Returns at most how many retained messages are in `seqs`, and their total size.
    pub(crate) fn retained_amount(&self, seqs: &Range<Seq>) -> (usize, usize) {
        let Some(Retained { arrivals, total_bytes, .. }) = self.retained() else { return (0, 0) };
        let bytes_before =
            |seq| arrivals.iter_from(seq).next().map_or(*total_bytes, |(_, (_, before))| *before);
        let bytes = bytes_before(seqs.end).saturating_sub(bytes_before(seqs.start));
        let count = seqs.end.saturating_sub(seqs.start) as usize;
        (count.min(self.messages.count()), bytes.min(self.messages.bytes()))
    }

    /// Returns the average memory that a message takes in the queue's indexes.
    pub(crate) fn index_size_per_message(&self) -> usize {
        self.messages.heap_size().checked_div(self.messages.count()).unwrap_or(0)
    }

    /// Keeps the messages in `seqs` for a replay, even beyond the limits, until [`Self::close_cursor`].
    pub(crate) fn open_cursor(&mut self, seqs: Range<Seq>) -> Option<ReplayCursor> {
        let Some(RetentionRole::Retains(retained)) = self.retention.as_deref_mut() else {
            return None;
        };
        // A restart forgets non-persistent messages, whose numbers must not go to new ones.
        self.messages.skip_to(seqs.end);
        self.is_removable = false;
        retained.replays += 1;
        retained.running.insert(retained.replays);
        retained.replayed_end = retained.replayed_end.max(seqs.end);
        Some(ReplayCursor { replay: retained.replays, seqs })
    }

    pub(crate) fn close_cursor(&mut self, cursor: &ReplayCursor) {
        if let Some(RetentionRole::Retains(retained)) = self.retention.as_deref_mut() {
            retained.running.remove(&cursor.replay);
            if retained.running.is_empty() {
                (retained.replayed_end, self.is_removable) = (0, true);
            }
        }
    }

    /// Returns the arrival of the cursor's next message, if it has one.
    pub(crate) fn next_arrival(&self, cursor: &ReplayCursor) -> Option<Arrival> {
        Some(self.retained()?.peek(cursor)?.1)
    }

    /// Moves the cursor past its next message, and returns that message unless it is gone.
    fn advance_cursor(
        &self,
        cursor: &mut ReplayCursor,
    ) -> Option<(Seq, (Entry, Option<Timestamp>))> {
        let retained = self.retained()?;
        let (seq, _) = retained.peek(cursor)?;
        cursor.seqs.start = seq + 1;
        let found = match retained.kept.get(seq) {
            Some(kept) if kept.last_replay < cursor.replay => None,
            Some(kept) => Some((kept.entry.clone(), kept.due)),
            None => self.messages.find_waiting(seq, retained.delays.get(seq).copied()),
        };
        Some((seq, found?))
    }

    /// Records the arrival of the messages that were just pushed, if the queue retains them.
    #[inline]
    pub(super) fn retain(&mut self, pushed: &NewEntry, effects: &mut Effects) {
        let Some(RetentionRole::Retains(retained)) = self.retention.as_deref_mut() else { return };
        let now = effects.now;
        let arrival = match pushed.message().map(Message::metadata) {
            Some(metadata) => Arrival { time: metadata.arrived, serial: metadata.id.serial },
            None => Arrival { time: now.wall, serial: 0 },
        };
        let mut seq = self.messages.next_seq() - pushed.amount().0 as Seq;
        pushed.for_each(|entry, _| {
            if retained.limits.is_exceeded_by((1, entry.size())) {
                // The message would push out all the others before it was dropped itself.
                self.messages.discard_waiting(seq, pushed.deliver_at, effects);
            } else {
                retained.record_arrival(seq, arrival, entry.size(), now);
                pushed.deliver_at.map(|due| retained.delays.insert(seq, DueTime::new(due, now)));
            }
            seq += 1;
        });
        retained.trim(&mut self.messages, effects);
    }

    /// Drops retained messages that are beyond the limits, up to a bounded number.
    pub(crate) fn trim_retained(&mut self, effects: &mut Effects) {
        if !self.is_closed()
            && let Some(RetentionRole::Retains(retained)) = self.retention.as_deref_mut()
        {
            retained.trim(&mut self.messages, effects);
        }
    }

    /// Returns when [`Self::trim_retained`] next has a message to drop.
    #[inline]
    pub(super) fn next_trim(&self, now: Now) -> Option<MonotonicTime> {
        let retained = self.retained()?;
        match (retained.excess(&self.messages), retained.first_unneeded()) {
            ([false, false], None) => {
                retained.next_expiry(&self.messages).map(|at| now.monotonic_at(at))
            }
            _ => Some(now.monotonic),
        }
    }

    /// Takes the arrivals of restored messages. None is dropped yet, because an unfinished replay may
    /// need it.
    pub(super) fn restore_retention(&mut self, stored: &StoredQueue<'_>, effects: &Effects) {
        let now = effects.now;
        let Some(RetentionRole::Retains(retained)) = self.retention.as_deref_mut() else { return };
        // A message without an arrival time gets that of the next message, which is not earlier.
        let (mut undated, mut messages) = (Vec::new(), stored.messages().peekable());
        while let Some((seq, size, summary)) = messages.next() {
            undated.push((seq, size as usize));
            summary.deliver_at.map(|due| retained.delays.insert(seq, DueTime::new(due, now)));
            let at_end = messages.peek().is_none().then_some(now.wall);
            if let Some(time) = summary.arrived.or(at_end) {
                for (seq, size) in undated.drain(..) {
                    retained.record_arrival(seq, Arrival { time, serial: 0 }, size, now);
                }
            }
        }
    }

    #[inline]
    fn retained(&self) -> Option<&Retained> {
        match self.retention.as_deref() {
            Some(RetentionRole::Retains(retained)) if !self.is_closed() => Some(retained),
            _ => None,
        }
    }
}
