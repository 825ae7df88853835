//! What a queue does as time passes.

use std::time::Duration;

use super::State;
use super::backlog::{QueuePosition, earlier};
use super::consumer::{Attention, Consumer};
use super::deferred::Deferral;
use super::dispatch::EFFORT;
use crate::disk::Log;
use crate::effects::Effects;
use ferrymq_store::Seq;
use ferrymq_system::clock::{MonotonicTime, Now};

/// A message that stays for between one and two of these is copied out of its read buffer.
const LINGER: Duration = Duration::from_millis(100);

const SWEPT_AT_ONCE: Seq = 1024;

/// A subscriber that has taken nothing for this long has stalled.
const STALL: Duration = Duration::from_secs(2);

pub(super) struct Housekeeping {
    /// When the router will next call [`State::tick`].
    alarm: Option<MonotonicTime>,
    /// Whether the queue goes away when idle.
    removable: bool,
    /// When a message or consumer last left.
    last_departure: MonotonicTime,
    /// When to unpin the messages below `lingering`.
    sweep_at: Option<MonotonicTime>,
    lingering: Seq,
    swept: Seq,
}

/// A change of a queue's alarm.
pub(crate) struct DeadlineChange {
    pub from: Option<MonotonicTime>,
    pub to: Option<MonotonicTime>,
}

impl Housekeeping {
    pub(super) fn new(removable: bool, now: MonotonicTime) -> Self {
        Self { alarm: None, removable, last_departure: now, sweep_at: None, lingering: 0, swept: 0 }
    }

    pub(super) fn note_arrival(&mut self, now: MonotonicTime) {
        self.sweep_at.get_or_insert_with(|| now + LINGER);
    }

    pub(super) fn note_departure(&mut self, now: MonotonicTime) {
        self.last_departure = now;
    }
}

impl State {
    /// Brings the alarm forward if something is due sooner. It is never put back, since a tick
    /// with nothing to do costs less than an update for each message.
    pub(crate) fn update_deadline(&mut self, clock: Now) -> Option<DeadlineChange> {
        let now = clock.monotonic;
        let deadlines = [
            self.unfinished.then_some(now),
            self.backlog
                .next_expiry()
                .map(|expiry| clock.monotonic_at(expiry))
                .map(|due| if self.may_expire_more() { due } else { due.max(now + LINGER) }),
            self.paging.deadline(now),
            self.deferred.next_due(clock),
            self.upkeep.sweep_at,
            self.idle_at(),
        ];
        let from = self.upkeep.alarm;
        let to = deadlines.into_iter().fold(from, earlier).filter(|_| !self.is_finished());
        self.upkeep.alarm = to;
        (from != to).then_some(DeadlineChange { from, to })
    }

    /// Does a bounded amount of what is due.
    pub(crate) fn tick(&mut self, alarm: MonotonicTime, effects: &mut Effects) {
        let now = effects.now.monotonic;
        self.upkeep.alarm.take_if(|set| *set == alarm);
        for _ in 0..EFFORT {
            if let Some((seq, deferral, entry)) = self.deferred.pop_due(effects.now) {
                if deferral == Deferral::Retry {
                    self.end_retry(entry.group);
                } else if entry.home == Some(Log::Journal) {
                    self.record_due(seq, effects);
                }
                self.requeue(seq, entry, effects);
            } else if self.may_expire_more()
                && let Some(place) = self.backlog.pop_expired(effects.now.wall)
            {
                if let Some(entry) = self.backlog.remove(place) {
                    self.expire(place.seq(), entry, effects);
                }
            } else {
                break;
            }
        }
        if self.upkeep.sweep_at.is_some_and(|due| due <= now) {
            self.sweep(effects);
            self.reclaim_outboxes(effects);
        }
        self.drop_stale_windows(now);
    }

    pub(crate) fn is_idle(&self, now: MonotonicTime) -> bool {
        self.idle_at().is_some_and(|due| due <= now)
    }

    /// Whether it has `bytes` or more, of which its consumers are taking none.
    pub(crate) fn has_stalled_with(&self, bytes: usize, now: MonotonicTime) -> bool {
        self.bytes >= bytes && now.since(self.upkeep.last_departure) >= STALL
    }

    fn idle_at(&self) -> Option<MonotonicTime> {
        let removable = self.upkeep.removable && self.orders.are_none();
        let unused = removable && self.messages == 0 && self.consumers.is_empty();
        unused.then(|| self.upkeep.last_departure + self.policy.idle_timeout)
    }

    /// Messages that expire on disk move to an expiry queue only as fast as they are read back,
    /// and only while the disk has room for their copies.
    fn may_expire_more(&self) -> bool {
        self.policy.expiry_queue.is_none()
            || self.paging.exiling.len() < EFFORT && !self.paging.is_disk_short()
    }

    /// Takes back what stalled consumers have not collected, if others need the memory.
    fn reclaim_outboxes(&mut self, effects: &mut Effects) {
        let mut away = Vec::new();
        let is_behind = |it: &&mut Consumer| {
            it.outbox.back().is_some_and(|(_, entry)| self.paging.would_evict(entry))
        };
        for consumer in self.consumers.values_mut().filter(is_behind) {
            if consumer.attention == Attention::Present {
                consumer.attention = Attention::Doubtful;
                self.upkeep.note_arrival(effects.now.monotonic);
            } else {
                consumer.attention = Attention::Away;
                away.push(consumer.id);
            }
        }
        away.into_iter().for_each(|id| self.recall(id, 0, effects));
    }

    /// Relieves the messages that were already here at the last sweep.
    fn sweep(&mut self, effects: &mut Effects) {
        let (upkeep, paging, now) = (&mut self.upkeep, &mut self.paging, effects.now.monotonic);
        // Skips quickly over all that has been consumed.
        let firsts = self.backlog.entries_from(upkeep.swept).filter_map(|mut run| run.next());
        let from = firsts.map(QueuePosition::seq).min().unwrap_or(upkeep.lingering);
        upkeep.swept = upkeep.lingering.min(from + SWEPT_AT_ONCE);
        let runs = self.backlog.entries_from(from);
        let lingering = runs.flat_map(|run| run.take_while(|place| place.seq() < upkeep.swept));
        for place in lingering.collect::<Vec<_>>() {
            let seq = place.seq();
            self.backlog.lane_mut(place).relieve(seq, |entry| paging.relieve(seq, entry, effects));
        }
        if upkeep.swept < upkeep.lingering {
            return;
        }
        for consumer in self.consumers.values_mut() {
            let held = consumer.held.iter_mut_from(consumer.unpinned_to);
            for (tag, held) in held.take_while(|(_, held)| held.seq < upkeep.lingering) {
                paging.relieve(held.seq, &mut held.entry, effects);
                consumer.unpinned_to = tag + 1;
            }
            let outbox = consumer.outbox.iter_mut().filter(|(seq, _)| *seq < upkeep.lingering);
            outbox.for_each(|(_, entry)| paging.unpin(entry));
        }
        let more = upkeep.lingering < self.next_seq && self.messages > 0;
        upkeep.sweep_at = more.then(|| now + LINGER);
        upkeep.lingering = self.next_seq;
    }
}
