//! The active schedules, indexed by id and by the time at which each is next tried.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use ferrymq_jms::{Message, MessageId, Schedule, Target, Timestamp};
use ferrymq_store::Seq;
use ferrymq_system::Permit;
use ferrymq_system::clock::Now;

use super::timing;

/// A blocked firing is tried again after as long as it has been blocked, within these limits.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

/// One schedule and its message.
pub(crate) struct Entry {
    /// The message that is sent. Its id is that of the schedule.
    pub(crate) message: Message,
    pub(crate) schedule: Schedule,
    /// The number under which the journal has the schedule, if it is stored.
    pub(super) seq: Option<Seq>,
    pub(crate) blocked: Option<Box<Blocked>>,
}

/// Why a firing that is due has not happened.
pub(crate) struct Blocked {
    pub(crate) reason: String,
    since: Timestamp,
    retry_at: Timestamp,
    _memory: Permit,
}

type Key = (u64, u64);

#[derive(Default)]
pub(super) struct Table {
    by_id: BTreeMap<Key, Box<Entry>>,
    by_time: BTreeSet<(Timestamp, Key)>,
    /// How many of the entries are blocked.
    blocked: usize,
    /// The [`Now::wall_offset`] under which the times were computed.
    wall_offset: i64,
}

impl Entry {
    pub(crate) fn id(&self) -> MessageId {
        self.message.metadata().id
    }

    pub(crate) fn target(&self) -> Target {
        let destination = self.message.metadata().destination.clone();
        Target { destination, subscription: self.schedule.subscription.as_deref().map(Into::into) }
    }

    /// Puts the firing off. `memory` will count the reason.
    pub(super) fn block(&mut self, reason: String, now: Timestamp, mut memory: Permit) {
        let since = self.blocked.as_ref().map_or(now, |blocked| blocked.since);
        let retry_at = now + now.since(since).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        memory.resize(size_of::<Blocked>() + reason.capacity());
        self.blocked = Some(Blocked { reason, since, retry_at, _memory: memory }.into());
    }

    fn next_try(&self) -> Timestamp {
        self.blocked.as_ref().map_or(timing::due(&self.schedule), |blocked| blocked.retry_at)
    }
}

impl Table {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn blocked(&self) -> usize {
        self.blocked
    }

    pub(super) fn get(&self, id: MessageId) -> Option<&Entry> {
        self.by_id.get(&key(id)).map(|entry| &**entry)
    }

    /// Returns the entries whose ids are above `after`, in order of id.
    pub(super) fn iter_after(&self, after: Option<MessageId>) -> impl Iterator<Item = &Entry> {
        let start = after.map_or(Bound::Unbounded, |id| Bound::Excluded(key(id)));
        self.by_id.range((start, Bound::Unbounded)).map(|(_, entry)| &**entry)
    }

    /// Adds an entry. No other may have its id.
    pub(super) fn insert(&mut self, entry: Box<Entry>) {
        self.by_time.insert((entry.next_try(), key(entry.id())));
        self.blocked += usize::from(entry.blocked.is_some());
        self.by_id.insert(key(entry.id()), entry);
    }

    pub(super) fn remove(&mut self, id: MessageId) -> Option<Box<Entry>> {
        let entry = self.by_id.remove(&key(id))?;
        self.by_time.remove(&(entry.next_try(), key(id)));
        self.blocked -= usize::from(entry.blocked.is_some());
        Some(entry)
    }

    /// Returns when the first entry is to be tried.
    pub(super) fn next_try(&self) -> Option<Timestamp> {
        self.by_time.first().map(|(time, _)| *time)
    }

    /// Removes the first entry, if it is to be tried by `now`.
    pub(super) fn pop_due(&mut self, now: Now) -> Option<Box<Entry>> {
        self.follow_clock(now);
        let &(_, (epoch, serial)) = self.by_time.first().filter(|(time, _)| *time <= now.wall)?;
        self.remove(MessageId { epoch, serial })
    }

    /// Moves the times that stand for intervals by any step of the wall clock, so that the intervals
    /// keep their length. A match of a cron expression stays where it is.
    pub(super) fn follow_clock(&mut self, now: Now) {
        let step = now.wall_offset() - std::mem::replace(&mut self.wall_offset, now.wall_offset());
        if step == 0 {
            return;
        }
        self.by_time.clear();
        for (key, entry) in &mut self.by_id {
            if entry.schedule.cron.is_none() || entry.schedule.fired_in_series > 0 {
                entry.schedule.next = timing::due(&entry.schedule).shifted(step).millis();
            }
            if let Some(blocked) = &mut entry.blocked {
                blocked.retry_at = blocked.retry_at.shifted(step);
            }
            self.by_time.insert((entry.next_try(), *key));
        }
    }
}

fn key(id: MessageId) -> Key {
    (id.epoch, id.serial)
}
