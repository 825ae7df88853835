//! The two ends of retention: the queue that keeps a topic's last messages, and the new subscription
//! that begins with a copy of them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use ferrymq_jms::{Headers, Message, Timestamp};
use ferrymq_store::{Position, Seq, SeqMap, StoredQueue};
use ferrymq_system::Permit;
use ferrymq_system::clock::{MonotonicTime, Now};
use parking_lot::MutexGuard;

use super::State;
use crate::effects::Effects;
use crate::queue::MAX_STEPS_PER_LOCK;
use crate::queue::entry::{Entry, NewEntry};
use crate::queue::messages::Messages;
use crate::retention::Retention;

/// The sequence numbers of the messages that are replayed to a subscription with a selector.
///
/// The selector cannot be applied to a message that is paged out, so it is applied when the message
/// is read. The number marks the messages for which that is necessary, and does so after a restart too.
const UNSELECTED_SEQS: Range<Seq> = 1 << 46..1 << 47;

/// The part that a queue plays in retention.
pub(super) enum RetentionRole {
    Retains(Retained),
    /// The queue is a subscription that began with this many bytes of retained messages.
    Replays(usize),
}

/// What a queue that retains a topic's messages knows besides the messages themselves.
pub(super) struct Retained {
    limits: Retention,
    /// The arrival of each message. Those of messages that have expired, or were replaced or
    /// purged, stay until they outnumber the others.
    arrivals: SeqMap<Arrival>,
    metadata: Permit,
}

/// Orders the messages of different topics.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Arrival {
    time: Timestamp,
    /// The serial number of the message's id, which orders what one connection sends within a
    /// millisecond. It is zero if the message has not been in memory since it was retained.
    serial: u64,
}

impl Retained {
    /// Returns when the oldest message passes the limit on age.
    fn next_expiry(&self, messages: &Messages) -> Option<Timestamp> {
        let age = self.limits.age?;
        Some(self.arrivals.get(messages.backlog().oldest()?.seq())?.time + age)
    }

    /// Returns whether the ready messages exceed a limit on number or size, and whether the delayed
    /// ones do. They are limited separately, so that a message for later displaces no current one.
    fn excess(&self, messages: &Messages) -> [bool; 2] {
        messages.ready_and_delayed_amounts().map(|amount| self.limits.is_exceeded_by(amount))
    }

    /// Drops the messages that are beyond the limits, up to a bounded number.
    fn trim(&mut self, messages: &mut Messages, effects: &mut Effects) {
        for _ in 0..MAX_STEPS_PER_LOCK {
            let is_too_old = self.next_expiry(messages).is_some_and(|at| at <= effects.now.wall);
            let dropped = match self.excess(messages) {
                [is_excess, _] if is_excess || is_too_old => messages.drop_oldest_ready(effects),
                [_, true] => messages.drop_first_delayed(effects),
                _ => None,
            };
            let Some(seq) = dropped else { break };
            self.arrivals.remove(seq);
        }
        if self.arrivals.len() > 2 * messages.count() {
            let ready = (0..=Headers::MAX_PRIORITY).flat_map(|level| messages.ready_from(level, 0));
            let seqs = ready.map(|(seq, _)| seq).chain(messages.delayed().map(|(_, seq, _)| seq));
            let all = std::mem::take(&mut self.arrivals);
            for (seq, arrival) in seqs.filter_map(|seq| Some((seq, *all.get(seq)?))) {
                self.arrivals.insert(seq, arrival);
            }
        }
        self.metadata.track(size_of::<RetentionRole>() + self.arrivals.heap_size());
    }
}

impl State {
    /// Makes a new queue keep its newest messages within `limits`, and be removed once it has been
    /// empty for its policy's idle time-out.
    pub(crate) fn open_retention(&mut self, limits: Retention) {
        let metadata = self.messages.paging().resources().metadata().charge(0);
        let retained = Retained { limits, arrivals: SeqMap::new(), metadata };
        self.retention = Some(RetentionRole::Retains(retained).into());
        self.is_removable = true;
    }

    /// Returns at most how many messages a replay from `since` would copy from this queue.
    pub(crate) fn replay_len(&self, since: Timestamp) -> usize {
        let start = self.replay_start(since);
        let len = start.map_or(0, |(_, first)| (self.messages.next_seq() - first) as usize);
        len.min(self.messages.count())
    }

    /// Fills a new subscription with the messages that `sources` have retained `since` a time, in
    /// order of arrival. `selects` is its selector, if it has one, and `durable` is how far the
    /// journal is synced.
    pub(crate) fn replay(
        &mut self,
        sources: &mut [MutexGuard<'_, Self>],
        since: Timestamp,
        selects: Option<impl Fn(&Message) -> bool>,
        durable: Position,
        effects: &mut Effects,
    ) {
        if selects.is_some() {
            self.messages.skip_to(UNSELECTED_SEQS.start);
        }
        let mut is_held = false;
        for source in sources.iter_mut() {
            source.messages.barrier_mut().release(durable);
            is_held |= source.messages.barrier().awaited_by(Seq::MAX).is_some();
        }
        if is_held {
            // A crash or a failover could still undo a retained message.
            self.messages.hold_behind_journal(effects);
        }
        let sources: Vec<_> = (sources.iter())
            .filter_map(|source| Some((&**source, source.replay_start(since)?)))
            .collect();
        let mut add = |source: &Self, seq, entry: Entry, due| {
            let selection = selects.as_ref().zip(entry.message.as_ref());
            if selection.is_none_or(|(selects, message)| selects(message)) {
                self.messages.add_replayed((source.id, seq), entry, due, effects);
            }
        };
        for priority in (0..=Headers::MAX_PRIORITY).rev() {
            let runs = sources.iter().map(|&(source, (retained, first))| {
                source.messages.ready_from(priority, first).map(move |(seq, entry)| {
                    (retained.arrivals.get(seq).copied(), (source, seq, entry))
                })
            });
            merge(runs, |(source, seq, entry)| add(source, seq, entry, None));
        }
        for &(source, (_, first)) in &sources {
            for (due, seq, entry) in source.messages.delayed().filter(|(_, seq, _)| *seq >= first) {
                add(source, seq, entry, Some(due));
            }
        }
        if selects.is_some() {
            self.messages.skip_to(UNSELECTED_SEQS.end);
        }
        self.retention = Some(RetentionRole::Replays(self.messages.bytes()).into());
        self.housekeeping.schedule_sweep(effects.now.monotonic);
    }

    /// Returns the size of the retained messages that a subscription began with.
    pub(crate) fn replayed_bytes(&self) -> usize {
        if let Some(RetentionRole::Replays(bytes)) = self.retention.as_deref() { *bytes } else { 0 }
    }

    /// Drops the replayed messages among `fetched` that the subscription's selector does not match.
    pub(crate) fn drop_unselected(
        &mut self,
        fetched: &mut Vec<(Seq, Message)>,
        selects: impl Fn(&Message) -> bool,
        effects: &mut Effects,
    ) {
        let is_unselected = |(seq, message): &mut (Seq, Message)| {
            UNSELECTED_SEQS.contains(seq) && !selects(message)
        };
        for (seq, _) in fetched.extract_if(.., is_unselected) {
            self.messages.remove_damaged(seq, true, effects);
        }
    }

    /// Records the arrival of the messages that were just pushed, if the queue retains them.
    #[inline]
    pub(super) fn retain(&mut self, pushed: &NewEntry, effects: &mut Effects) {
        let Some(RetentionRole::Retains(retained)) = self.retention.as_deref_mut() else { return };
        let arrival = match pushed.message().map(Message::metadata) {
            Some(metadata) => Arrival { time: metadata.arrived, serial: metadata.id.serial },
            None => Arrival { time: effects.now.wall, serial: 0 },
        };
        let (end, (count, _)) = (self.messages.next_seq(), pushed.amount());
        (end - count as Seq..end).for_each(|seq| _ = retained.arrivals.insert(seq, arrival));
        retained.trim(&mut self.messages, effects);
    }

    pub(super) fn trim_retained(&mut self, effects: &mut Effects) {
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
        match retained.excess(&self.messages) {
            [false, false] => retained.next_expiry(&self.messages).map(|at| now.monotonic_at(at)),
            _ => Some(now.monotonic),
        }
    }

    pub(super) fn restore_retention(&mut self, stored: &StoredQueue<'_>, effects: &mut Effects) {
        if UNSELECTED_SEQS.contains(&self.messages.next_seq()) {
            self.messages.skip_to(UNSELECTED_SEQS.end);
        }
        let Some(RetentionRole::Retains(retained)) = self.retention.as_deref_mut() else { return };
        // A message without an arrival time gets that of the next message, which is not earlier.
        let (mut undated, mut messages) = (Vec::new(), stored.messages().peekable());
        while let Some((seq, _, summary)) = messages.next() {
            undated.push(seq);
            let at_end = messages.peek().is_none().then_some(effects.now.wall);
            if let Some(time) = summary.arrived.or(at_end) {
                let arrival = Arrival { time, serial: 0 };
                undated.drain(..).for_each(|seq| _ = retained.arrivals.insert(seq, arrival));
            }
        }
        retained.trim(&mut self.messages, effects);
    }

    #[inline]
    fn retained(&self) -> Option<&Retained> {
        match self.retention.as_deref() {
            Some(RetentionRole::Retains(retained)) => Some(retained),
            _ => None,
        }
    }

    /// Returns the sequence number of the first retained message that arrived at or after `since`.
    fn replay_start(&self, since: Timestamp) -> Option<(&Retained, Seq)> {
        let retained = self.retained().filter(|_| !self.is_closed())?;
        let (first, _) =
            retained.arrivals.iter_from(0).find(|(_, arrival)| arrival.time >= since)?;
        Some((retained, first))
    }
}

/// Visits the items of all runs, each run in its own order, and always the one with the lowest key
/// next.
fn merge<K: Ord + Copy, T>(
    runs: impl Iterator<Item = impl Iterator<Item = (K, T)>>,
    mut visit: impl FnMut(T),
) {
    let mut runs: Vec<_> = (runs.map(Iterator::peekable))
        .filter_map(|mut run| run.peek().is_some().then_some(run))
        .collect();
    let mut heads: BinaryHeap<_> = (runs.iter_mut().enumerate())
        .filter_map(|(index, run)| Some(Reverse((run.peek()?.0, index))))
        .collect();
    while let Some(Reverse((_, index))) = heads.pop() {
        runs[index].next().into_iter().for_each(|(_, item)| visit(item));
        heads.extend(runs[index].peek().map(|(key, _)| Reverse((*key, index))));
    }
}
