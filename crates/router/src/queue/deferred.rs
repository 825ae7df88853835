//! The messages of a queue that wait for a delivery time or for a retry.

use std::collections::BTreeMap;

use ferrymq_jms::Timestamp;
use ferrymq_store::{DeliveryCounts, Seq, SeqMap};
use ferrymq_system::clock::{MonotonicTime, Now};

use super::entry::Entry;
use super::sorted_set::SortedSet;
use super::{earlier, tree_size};
use crate::disk::Log;

/// The widths in bits of the fields of a [`Packed`] entry, from the most significant: its due time,
/// sequence number, size, priority, log, and whether it is [`Deferral::Delayed`].
const FIELD_BITS: [u32; 6] = [44, 48, 30, 4, 1, 1];

/// Why a message is not yet offered to consumers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Deferral {
    /// The sender named a time on the wall clock.
    Scheduled,
    /// The sender named a delay.
    Delayed,
    /// A delivery failed, or consumers keep releasing the message.
    Retry,
}

/// The time until which a message was deferred, by which it can be found after a step of the clock.
#[derive(Clone, Copy)]
pub(super) struct DueTime {
    due: Timestamp,
    wall_offset: i64,
}

impl DueTime {
    pub(super) fn new(due: Timestamp, now: Now) -> Self {
        Self { due, wall_offset: now.wall_offset() }
    }
}

/// When a message is due, and its sequence number.
type Key = (Timestamp, Seq);

/// Messages in the order in which they become due.
///
/// The keys are times on the wall clock. When that clock is stepped, the messages that wait for an
/// interval are moved by the same step, so that the interval keeps its length.
#[derive(Default)]
pub(super) struct DeferredMessages {
    entries: BTreeMap<Key, (Deferral, Entry)>,
    /// When each of those that await a retry is due, so that the oldest can be found.
    retries: BTreeMap<Seq, Timestamp>,
    /// The messages that are paged out and have never been delivered, as [`Packed`] numbers.
    packed: SortedSet,
    /// The expiry times of those messages.
    expiries: SeqMap<Timestamp>,
    /// The [`Now::wall_offset`] under which the keys were computed.
    wall_offset: i64,
}

/// A deferred message in one number, which sorts as its key does.
#[derive(Clone, Copy)]
struct Packed(u128);

impl Packed {
    /// Returns `None` if that would lose anything but the expiry time and what a page-in restores.
    fn new((due, seq): Key, deferral: Deferral, entry: &Entry) -> Option<Self> {
        let is_plain = deferral != Deferral::Retry && entry.counts == DeliveryCounts::default();
        let (log, is_delayed) =
            (entry.paged_out_to().filter(|_| is_plain)?, deferral == Deferral::Delayed);
        let due = due.millis().unsigned_abs();
        Self::of_fields([
            due,
            seq,
            entry.size.into(),
            entry.priority.into(),
            log as u64,
            is_delayed.into(),
        ])
    }

    /// Returns the lowest number whose key is not below `key`.
    fn lower_bound((due, seq): Key) -> u128 {
        let due = due.millis().unsigned_abs();
        let bound =
            Self::of_fields([due, seq, 0, 0, 0, 0]).or(Self::of_fields([due + 1, 0, 0, 0, 0, 0]));
        bound.map_or(u128::MAX, |Self(number)| number)
    }

    fn of_fields(fields: [u64; 6]) -> Option<Self> {
        let append = |number: u128, (field, bits): (u64, u32)| {
            (field >> bits == 0).then_some(number << bits | u128::from(field))
        };
        fields.into_iter().zip(FIELD_BITS).try_fold(0, append).map(Self)
    }

    fn fields(self) -> [u64; 6] {
        let mut rest = self.0;
        FIELD_BITS.map(|bits| {
            rest = rest.rotate_left(bits);
            rest as u64 & ((1 << bits) - 1)
        })
    }

    fn key(self) -> Key {
        let [due, seq, ..] = self.fields();
        (Timestamp::from_millis(due.cast_signed()).unwrap_or(Timestamp::MIN), seq)
    }

    fn expand(self, expires: Option<Timestamp>) -> (Deferral, Entry) {
        let [_, _, size, priority, log, is_delayed] = self.fields();
        let log = Log::BOTH[log as usize];
        let entry = Entry::paged_out(log, size as u32, priority as u8, DeliveryCounts::default());
        (
            if is_delayed == 1 { Deferral::Delayed } else { Deferral::Scheduled },
            Entry { expires, ..entry },
        )
    }
}

impl DeferredMessages {
    pub(super) fn len(&self) -> usize {
        self.entries.len() + self.packed.len()
    }

    #[inline]
    pub(super) fn heap_size(&self) -> usize {
        self.full_entries_size() + self.packed.heap_size() + self.expiries.heap_size()
    }

    /// Returns the memory for the entries that are not packed.
    #[inline]
    pub(super) fn full_entries_size(&self) -> usize {
        tree_size(&self.entries) + tree_size(&self.retries)
    }

    pub(super) fn insert(&mut self, key: Key, deferral: Deferral, entry: Entry, now: Now) {
        self.follow_clock(now);
        self.put(key, deferral, entry);
    }

    pub(super) fn remove(&mut self, due: Timestamp, seq: Seq) -> Option<(Deferral, Entry)> {
        self.remove_entry((due, seq)).or_else(|| {
            let packed =
                self.packed_from((due, seq)).next().filter(|found| found.key() == (due, seq))?;
            Some(self.remove_packed(packed))
        })
    }

    /// Returns when a message is due now, and a copy of its entry.
    pub(super) fn find(&self, seq: Seq, at: DueTime) -> Option<(Timestamp, Entry)> {
        [at.due, at.due.shifted(self.wall_offset - at.wall_offset)].into_iter().find_map(|due| {
            let (found_due, found, entry) = self.iter_from((due, seq)).next()?;
            (found == seq).then_some((found_due, entry))
        })
    }

    /// Returns the key of the first message from the sequence number `start` on that awaits a retry.
    pub(super) fn first_retry_from(&self, start: Seq) -> Option<Key> {
        self.retries.range(start..).next().map(|(seq, due)| (*due, *seq))
    }

    /// Returns when the first message becomes due.
    #[inline]
    pub(super) fn next_due(&mut self, now: Now) -> Option<MonotonicTime> {
        self.follow_clock(now);
        self.first_key().map(|(due, _)| now.monotonic_at(due))
    }

    /// Removes the first message, if it is due.
    pub(super) fn pop_due(&mut self, now: Now) -> Option<(Seq, Deferral, Entry)> {
        self.next_due(now).filter(|due| *due <= now.monotonic).and_then(|_| self.pop_first())
    }

    pub(super) fn pop_first(&mut self) -> Option<(Seq, Deferral, Entry)> {
        let key = self.first_key()?;
        let (deferral, entry) = match self.remove_entry(key) {
            Some(first) => first,
            None => self.remove_packed(Packed(self.packed.first()?)),
        };
        Some((key.1, deferral, entry))
    }

    pub(super) fn iter_from(&self, start: Key) -> impl Iterator<Item = (Timestamp, Seq, Entry)> {
        let (mut entries, mut packed) =
            (self.entries.range(start..).peekable(), self.packed_from(start).peekable());
        std::iter::from_fn(move || {
            let next_packed = packed.peek().map(|packed| packed.key());
            match entries.next_if(|(key, _)| next_packed.is_none_or(|other| **key < other)) {
                Some((&(due, seq), (_, entry))) => Some((due, seq, entry.clone())),
                None => {
                    let (due, seq) = next_packed?;
                    Some((due, seq, packed.next()?.expand(self.expiries.get(seq).copied()).1))
                }
            }
        })
    }

    #[inline]
    fn first_key(&self) -> Option<Key> {
        let packed = self.packed.first().map(|number| Packed(number).key());
        earlier(self.entries.first_key_value().map(|(key, _)| *key), packed)
    }

    fn packed_from(&self, start: Key) -> impl Iterator<Item = Packed> {
        self.packed.iter_from(Packed::lower_bound(start)).map(Packed)
    }

    fn put(&mut self, key: Key, deferral: Deferral, entry: Entry) {
        match Packed::new(key, deferral, &entry) {
            Some(Packed(number)) => {
                self.packed.insert(number);
                entry.expires.inspect(|expiry| _ = self.expiries.insert(key.1, *expiry));
            }
            None => {
                if deferral == Deferral::Retry {
                    self.retries.insert(key.1, key.0);
                }
                self.entries.insert(key, (deferral, entry));
            }
        }
    }

    fn remove_entry(&mut self, key: Key) -> Option<(Deferral, Entry)> {
        self.entries.remove(&key).inspect(|_| _ = self.retries.remove(&key.1))
    }

    fn remove_packed(&mut self, packed: Packed) -> (Deferral, Entry) {
        self.packed.remove(packed.0);
        packed.expand(self.expiries.remove(packed.key().1))
    }

    #[inline]
    fn follow_clock(&mut self, now: Now) {
        let step = now.wall_offset() - std::mem::replace(&mut self.wall_offset, now.wall_offset());
        if step != 0 {
            self.shift_intervals(step);
        }
    }

    #[cold]
    fn shift_intervals(&mut self, step: i64) {
        let expiries = std::mem::take(&mut self.expiries);
        let expand =
            |packed: Packed| (packed.key(), packed.expand(expiries.get(packed.key().1).copied()));
        let packed = self.packed.drain().map(Packed).map(expand);
        for ((due, seq), (deferral, entry)) in
            std::mem::take(&mut self.entries).into_iter().chain(packed)
        {
            let due = if deferral == Deferral::Scheduled { due } else { due.shifted(step) };
            self.put((due, seq), deferral, entry);
        }
    }
}
