//! The two forms of a message in a queue: [`NewEntry`] on the way in, and [`Entry`] from then on.

use std::num::NonZeroU64;
use std::ops::Range;

use ferrymq_jms::{Headers, Keys, Message, Timestamp};
use ferrymq_store::{DeliveryCounts, KeyHash, MessageSummary, QueueId, Seq, key_hash};

use crate::disk::Log;
use crate::duplicates::DuplicateId;
use crate::effects::Source;

/// A message of this size or more is never copied out of its read buffer. It takes up most of that
/// buffer, so a copy would free little.
const UNPIN_SIZE_LIMIT: usize = 128 << 10;

/// The highest count of failures. The next value marks a message that is being dead-lettered.
pub(super) const MAX_FAILURE_COUNT: u16 = DeliveryCounts::DEAD_LETTER_PENDING.failures - 1;

/// A hash of a group's name. Two groups that collide merely share a consumer.
pub(super) type GroupId = NonZeroU64;

/// A message, and what one queue knows about it.
#[derive(Clone)]
pub(super) struct Entry {
    /// The message, or `None` while it is paged out to [`Self::log`].
    pub(super) message: Option<Message>,
    /// The log that has a copy of the message, if any does.
    pub(super) log: Option<Log>,
    pub(super) size: u32,
    pub(super) priority: u8,
    pub(super) counts: DeliveryCounts,
    /// Whether the message still refers to the read buffer that it arrived in.
    pub(super) pinned: bool,
    // The remaining fields are unknown for a message that went straight to disk, until it is paged
    // in.
    pub(super) expires: Option<Timestamp>,
    pub(super) group: Option<GroupId>,
    pub(super) closes_group: bool,
    pub(super) is_dead_letter: bool,
}

/// A message that is about to be added to any number of queues. In a large transaction, one value
/// can stand for a run of messages on disk.
pub(crate) struct NewEntry {
    pub(super) entry: Entry,
    pub(crate) persistent: bool,
    /// Whether publishing the message starts a schedule, and adds it to no queue. The schedule's
    /// permits count its bytes, so it is neither copied nor paged out.
    pub(crate) starts_schedule: bool,
    pub(super) deliver_at: Option<Timestamp>,
    /// Whether the sender gave `deliver_at` as a delay rather than as a time.
    pub(super) is_delay_relative: bool,
    pub(super) last_value: Option<Box<KeyHash>>,
    pub(crate) duplicate_id: Option<Box<DuplicateId>>,
    /// Set if the message waits on disk for its transaction to commit.
    stored: Option<Box<StoredRun>>,
}

/// Consecutive messages on disk that differ only in size, so that each costs four bytes of memory.
struct StoredRun {
    store: QueueId,
    first: Seq,
    sizes: Vec<u32>,
}

impl Entry {
    /// Creates the entry of a message that is only on disk.
    pub(super) fn paged_out(log: Log, size: u32, priority: u8, counts: DeliveryCounts) -> Self {
        Self {
            message: None,
            log: Some(log),
            size,
            priority,
            counts,
            pinned: false,
            expires: None,
            group: None,
            closes_group: false,
            is_dead_letter: false,
        }
    }

    /// Creates the entry of a message that was recovered from the journal.
    pub(super) fn recovered(size: u32, summary: MessageSummary) -> Self {
        let entry = Self::paged_out(Log::Journal, size, summary.priority, summary.attempts);
        Self { expires: summary.expires, ..entry }
    }

    pub(super) fn size(&self) -> usize {
        self.size as usize
    }

    pub(super) fn is_expired(&self, now: Timestamp) -> bool {
        self.expires.is_some_and(|expiry| expiry <= now)
    }

    /// Returns the log to read the message from, if the message is not in memory.
    pub(super) fn paged_out_to(&self) -> Option<Log> {
        self.log.filter(|_| self.message.is_none())
    }

    /// Copies the message out of its read buffer, all of which it would otherwise keep alive.
    pub(super) fn unpin(&mut self) {
        if std::mem::take(&mut self.pinned)
            && let Some(message) = &mut self.message
        {
            *message = message.unpinned();
        }
    }

    /// Puts back the message after it was read from disk.
    pub(super) fn fill(&mut self, message: Message) {
        let Self { log, size, counts, .. } = *self;
        let keys = message.keys();
        *self = Self { log, size, counts, ..Self::describe(&message, &keys) };
        self.message = Some(message);
    }

    /// Clears the priority, expiry and group, and everything else that could make the message leave
    /// a strictly ordered queue out of turn. The message's own headers do not change.
    pub(super) fn clear_ordering(&mut self) {
        (self.priority, self.expires, self.group) = (Headers::DEFAULT_PRIORITY, None, None);
        (self.closes_group, self.is_dead_letter) = (false, false);
    }

    /// Returns an entry with the attributes of `message`, but without the message itself.
    #[inline(always)]
    fn describe(message: &Message, keys: &Keys<'_>) -> Self {
        let (headers, size) = (message.headers(), message.encoded().len());
        let hash = |group: &str| GroupId::MIN | xxhash_rust::xxh3::xxh3_64(group.as_bytes());
        Self {
            message: None,
            log: None,
            size: u32::try_from(size).expect("limits keep a message under 4 GiB"),
            priority: headers.priority,
            counts: DeliveryCounts::default(),
            pinned: size < UNPIN_SIZE_LIMIT,
            expires: headers.expires,
            group: keys.group.as_deref().map(hash),
            closes_group: keys.closes_group,
            is_dead_letter: message
                .broker_annotations()
                .is_some_and(|annotations| annotations.dead_letter.is_some()),
        }
    }
}

impl NewEntry {
    #[inline(always)]
    pub(crate) fn new(message: Message) -> Self {
        let Headers { persistent, deliver_at, is_delay_relative, keyed, has_schedule, .. } =
            *message.headers();
        let (mut entry, last_value, duplicate_id) = match keyed {
            true => Self::read_keys(&message),
            false => (Entry::describe(&message, &Keys::default()), None, None),
        };
        entry.message = Some(message);
        Self {
            entry,
            persistent,
            starts_schedule: has_schedule,
            deliver_at,
            is_delay_relative,
            last_value,
            duplicate_id,
            stored: None,
        }
    }

    /// Returns the entry of a message that may have keys, its last-value key and its duplicate id.
    #[inline(never)]
    fn read_keys(message: &Message) -> (Entry, Option<Box<KeyHash>>, Option<Box<DuplicateId>>) {
        let keys = message.keys();
        let last_value = MessageSummary::of(message, &keys).last_value.map(Box::new);
        let hash = keys.duplicate_id.as_deref().map(key_hash);
        let duplicate_id = hash.map(|hash| DuplicateId { hash, history: None }.into());
        (Entry::describe(message, &keys), last_value, duplicate_id)
    }

    /// Prepares a message that comes from a queue of another broker, with the delivery counts that
    /// it had there. That broker has already checked its duplicate id.
    #[inline]
    pub(crate) fn relayed(message: Message, mut counts: DeliveryCounts) -> Self {
        let mut new_entry = Self::new(message);
        counts.failures = counts.failures.min(MAX_FAILURE_COUNT);
        new_entry.deliver_at.take_if(|_| counts != DeliveryCounts::default());
        (new_entry.entry.counts, new_entry.duplicate_id) = (counts, None);
        new_entry.starts_schedule = false;
        new_entry
    }

    pub(crate) fn message(&self) -> Option<&Message> {
        self.entry.message.as_ref()
    }

    pub(crate) fn unpin(&mut self) {
        if !self.starts_schedule {
            self.entry.unpin();
        }
    }

    /// Returns the number of messages that this stands for.
    #[inline]
    pub(crate) fn count(&self) -> u64 {
        self.stored.as_ref().map_or(1, |run| run.sizes.len() as u64)
    }

    /// Returns the number of messages that this stands for, and their total size.
    pub(crate) fn amount(&self) -> (usize, usize) {
        self.stored.as_ref().map_or((1, self.entry.size()), |run| {
            (run.sizes.len(), run.sizes.iter().map(|size| *size as usize).sum())
        })
    }

    /// Returns the sequence numbers that the messages have in their transaction's store, if they have
    /// left memory.
    pub(crate) fn stored_seqs(&self) -> Option<Range<Seq>> {
        self.stored.as_ref().map(|run| run.first..run.first + run.sizes.len() as Seq)
    }

    /// Calls `visit` for each message that this stands for, with the source that a log copies it
    /// from.
    #[inline]
    pub(super) fn for_each(&self, mut visit: impl FnMut(Entry, Source<'_>)) {
        if let Some(message) = self.message() {
            visit(self.entry.clone(), Source::Memory(message));
        } else if let Some(StoredRun { store, first, sizes }) = self.stored.as_deref() {
            for (seq, &size) in (*first..).zip(sizes) {
                visit(Entry { size, ..self.entry.clone() }, Source::Stored(*store, seq));
            }
        }
    }

    /// Drops the message from memory. `store` now has it under the sequence number `first`, in each
    /// log that its target queues use.
    pub(crate) fn leave_in(&mut self, store: QueueId, first: Seq) {
        if self.starts_schedule {
            return;
        }
        self.entry.message = None;
        self.stored = Some(StoredRun { store, first, sizes: vec![self.entry.size] }.into());
    }

    /// Appends `next` to this run on disk if the two differ only in size, and returns whether it
    /// did.
    pub(crate) fn absorb(&mut self, next: &Self) -> bool {
        let attributes = |new: &Self| {
            let is_plain = new.last_value.is_none() && new.duplicate_id.is_none();
            let delay = (new.deliver_at, new.is_delay_relative);
            is_plain.then_some((new.persistent, new.entry.priority, new.entry.expires, delay))
        };
        let is_alike = attributes(self).is_some() && attributes(self) == attributes(next);
        match (&mut self.stored, &next.stored) {
            (Some(run), Some(next))
                if is_alike && run.first + run.sizes.len() as Seq == next.first =>
            {
                run.sizes.extend(&next.sizes);
                true
            }
            _ => false,
        }
    }
}
