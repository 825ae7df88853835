//! The part of a backlog that has one priority.

use std::collections::{BTreeMap, BTreeSet};

use ferrymq_jms::Message;
use ferrymq_store::{DeliveryCounts, Seq, SeqMap};

use crate::disk::Log;
use crate::queue::entry::Entry;
use crate::queue::{earlier, tree_size};

/// A cursor remembers this many requeued messages. With more, it goes back to the first of them.
const MAX_MISSED: usize = 32;

/// The memory for a parked message's position in its group.
const PARKED_POSITION_SIZE: usize = 3 * size_of::<Seq>();

/// The messages of one priority. Each message is in exactly one of the four maps.
#[derive(Default)]
pub(super) struct PriorityLevel {
    /// Messages in memory. While consumers keep up, all messages are here.
    resident: SeqMap<Entry>,
    /// Messages that are only on disk. Nearly all of a large backlog is here.
    paged: SeqMap<PagedEntry>,
    /// Requeued messages that have a history or a group, or that a cursor may have passed.
    returned: BTreeMap<Seq, Entry>,
    /// Messages that wait for their group. Only browsers and expiry see them.
    parked: BTreeMap<Seq, Entry>,
}

/// How a level stores the [`Entry`] of a paged-out message in eight bytes.
#[derive(Clone, Copy)]
struct PagedEntry {
    size: u32,
    log: Log,
    /// Whether the message may have been delivered before a crash.
    is_redelivered: bool,
}

/// How far a consumer has searched a level, so that it does not examine a message, or read it from
/// disk, twice.
#[derive(Default)]
pub(super) struct LevelCursor {
    /// The next sequence number to examine among the resident and paged messages.
    next: Seq,
    /// The next sequence number to examine among the returned messages.
    returned: Seq,
    /// Messages that were returned after `returned` had passed them.
    missed: BTreeSet<Seq>,
}

impl PagedEntry {
    /// Returns the compact form of `entry`, if it is paged out and has no history to lose.
    fn of(entry: &Entry) -> Option<Self> {
        let DeliveryCounts { redeliveries: redeliveries @ 0..=1, failures: 0 } = entry.counts
        else {
            return None;
        };
        Some(Self {
            size: entry.size,
            log: entry.paged_out_to()?,
            is_redelivered: redeliveries > 0,
        })
    }

    fn entry(self, priority: u8) -> Entry {
        let counts = DeliveryCounts { redeliveries: self.is_redelivered.into(), failures: 0 };
        Entry::paged_out(self.log, self.size, priority, counts)
    }
}

impl LevelCursor {
    pub(super) fn next_seq(&self) -> Seq {
        self.next
    }

    pub(super) fn move_to(&mut self, seq: Seq) {
        self.next = seq;
    }

    pub(super) fn record_requeue(&mut self, seq: Seq) {
        self.missed.extend((seq < self.returned).then_some(seq));
        if self.missed.len() > MAX_MISSED {
            self.returned = std::mem::take(&mut self.missed).first().copied().unwrap_or(seq);
        }
    }
}

impl PriorityLevel {
    pub(super) const EMPTY: Self = Self {
        resident: SeqMap::new(),
        paged: SeqMap::new(),
        returned: BTreeMap::new(),
        parked: BTreeMap::new(),
    };

    #[inline]
    pub(super) fn heap_size(&self) -> usize {
        self.resident.heap_size() + self.paged.heap_size() + self.full_entries_size()
    }

    /// Returns the memory for the entries that stay full when their messages are paged out.
    #[inline]
    pub(super) fn full_entries_size(&self) -> usize {
        let parked = tree_size(&self.parked) + self.parked.len() * PARKED_POSITION_SIZE;
        tree_size(&self.returned) + parked
    }

    pub(super) fn contains(&self, seq: Seq) -> bool {
        self.get(seq).is_some() || self.is_compact(seq)
    }

    /// Returns whether a message has a [`PagedEntry`].
    pub(super) fn is_compact(&self, seq: Seq) -> bool {
        self.paged.get(seq).is_some()
    }

    /// Returns the full entry of a message. A [`PagedEntry`] is not found.
    pub(super) fn get(&self, seq: Seq) -> Option<&Entry> {
        self.resident.get(seq).or_else(|| self.returned.get(&seq)).or_else(|| self.parked.get(&seq))
    }

    /// Returns a copy of a message's entry, expanding a [`PagedEntry`] if need be.
    pub(super) fn describe(&self, seq: Seq, priority: u8) -> Option<Entry> {
        self.get(seq).cloned().or_else(|| Some(self.paged.get(seq)?.entry(priority)))
    }

    #[inline]
    pub(super) fn insert_resident(&mut self, seq: Seq, entry: Entry) {
        self.resident.insert(seq, entry);
    }

    /// Stores `entry` in compact form if that loses nothing, and returns whether it did.
    pub(super) fn try_insert_paged(&mut self, seq: Seq, entry: &Entry) -> bool {
        PagedEntry::of(entry).map(|paged| self.paged.insert(seq, paged)).is_some()
    }

    pub(super) fn insert_returned(&mut self, seq: Seq, entry: Entry) {
        self.returned.insert(seq, entry);
    }

    pub(super) fn remove(&mut self, seq: Seq, priority: u8) -> Option<Entry> {
        (self.remove_offered(seq))
            .or_else(|| self.remove_parked(seq))
            .or_else(|| Some(self.paged.remove(seq)?.entry(priority)))
    }

    pub(super) fn park(&mut self, seq: Seq) {
        if let Some(entry) = self.remove_offered(seq) {
            self.parked.insert(seq, entry);
        }
    }

    pub(super) fn remove_parked(&mut self, seq: Seq) -> Option<Entry> {
        self.parked.remove(&seq)
    }

    pub(super) fn first_paged_from(&self, seq: Seq) -> Option<Seq> {
        self.paged.iter_from(seq).next().map(|(seq, _)| seq)
    }

    fn remove_offered(&mut self, seq: Seq) -> Option<Entry> {
        self.resident.remove(seq).or_else(|| self.returned.remove(&seq))
    }

    /// Returns the first message that is not parked.
    pub(super) fn first(&self) -> Option<Seq> {
        earlier(self.resident.first_key(), self.first_returned_or_paged())
    }

    pub(super) fn offers_nothing(&self) -> bool {
        self.resident.is_empty() && self.paged.is_empty() && self.returned.is_empty()
    }

    /// Removes the first message, if it is among the resident ones and `is_wanted` accepts it.
    #[inline]
    pub(super) fn pop_resident_if(
        &mut self,
        is_wanted: impl FnOnce(&Entry) -> bool,
    ) -> Option<(Seq, Entry)> {
        let other = self.first_returned_or_paged();
        self.resident
            .pop_first_if(|seq, entry| other.is_none_or(|other| seq < other) && is_wanted(entry))
    }

    #[inline]
    fn first_returned_or_paged(&self) -> Option<Seq> {
        earlier(self.returned.first_key_value().map(|(seq, _)| *seq), self.paged.first_key())
    }

    /// Advances `cursor` to the first message that is wanted, or that must be paged in to find out.
    pub(super) fn search(
        &self,
        cursor: &mut LevelCursor,
        steps_left: &mut usize,
        wants: impl Fn(Seq, &Entry) -> bool,
    ) -> Option<Seq> {
        let is_wanted = |seq: &Seq| self.returned.get(seq).is_some_and(|entry| wants(*seq, entry));
        while cursor.missed.first().is_some_and(|seq| !is_wanted(seq)) {
            *steps_left = steps_left.checked_sub(1)?;
            cursor.missed.pop_first();
        }
        let returned = cursor.missed.first().copied().or_else(|| {
            let unseen = iter_from(&self.returned, cursor.returned);
            advance(&mut cursor.returned, unseen, steps_left, &wants)
        });
        let paged = self.first_paged_from(cursor.next);
        let before_paged = |(seq, _): &(Seq, _)| paged.is_none_or(|paged| *seq < paged);
        let resident = self.resident.iter_from(cursor.next).take_while(before_paged);
        earlier(returned, advance(&mut cursor.next, resident, steps_left, &wants).or(paged))
    }

    pub(super) fn entries_from(&self, seq: Seq) -> [Box<dyn Iterator<Item = Seq> + '_>; 3] {
        [
            Box::new(self.resident.iter_from(seq).map(|(seq, _)| seq)),
            Box::new(iter_from(&self.returned, seq).map(|(seq, _)| seq)),
            Box::new(iter_from(&self.parked, seq).map(|(seq, _)| seq)),
        ]
    }

    /// Returns the first message from `seq` on, including parked ones.
    pub(super) fn first_from(&self, seq: Seq) -> Option<Seq> {
        let firsts = [
            self.resident.iter_from(seq).next().map(|(seq, _)| seq),
            self.first_paged_from(seq),
            iter_from(&self.returned, seq).next().map(|(seq, _)| seq),
            iter_from(&self.parked, seq).next().map(|(seq, _)| seq),
        ];
        firsts.into_iter().flatten().min()
    }

    /// Returns the messages from `seq` on that are in the same map as that message: the sequence
    /// number and size of each, and its log if it is paged out.
    pub(super) fn run_from(
        &self,
        seq: Seq,
    ) -> Box<dyn Iterator<Item = (Seq, usize, Option<Log>)> + '_> {
        if self.is_compact(seq) {
            let entries = self.paged.iter_from(seq);
            return Box::new(
                entries.map(|(seq, paged)| (seq, paged.size as usize, Some(paged.log))),
            );
        }
        let part = if self.parked.contains_key(&seq) { &self.parked } else { &self.returned };
        Box::new(iter_from(part, seq).map(|(seq, entry)| (seq, entry.size(), entry.paged_out_to())))
    }

    /// Puts a message that was read from disk back into its entry, if the entry is still here.
    pub(super) fn page_in(&mut self, seq: Seq, message: Message) {
        if let Some(paged) = self.paged.remove(seq) {
            let mut entry = paged.entry(message.headers().priority);
            entry.fill(message);
            self.resident.insert(seq, entry);
        } else if let Some(entry) = self.returned.get_mut(&seq).or(self.parked.get_mut(&seq)) {
            entry.fill(message);
        }
    }

    /// Calls `change` on a full entry, and compacts the entry if that paged it out.
    pub(super) fn modify(&mut self, seq: Seq, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.resident.get_mut(seq) {
            change(entry);
            if let Some(paged) = PagedEntry::of(entry) {
                self.resident.remove(seq);
                self.paged.insert(seq, paged);
            }
        } else if let Some(entry) = self.returned.get_mut(&seq).or(self.parked.get_mut(&seq)) {
            change(entry);
        }
    }
}

fn iter_from(entries: &BTreeMap<Seq, Entry>, seq: Seq) -> impl Iterator<Item = (Seq, &Entry)> {
    entries.range(seq..).map(|(seq, entry)| (*seq, entry))
}

/// Moves `cursor` over `entries` to the first that is wanted, at one unit of `steps_left` for each
/// that it skips.
fn advance<'a>(
    cursor: &mut Seq,
    entries: impl Iterator<Item = (Seq, &'a Entry)>,
    steps_left: &mut usize,
    wants: impl Fn(Seq, &Entry) -> bool,
) -> Option<Seq> {
    for (seq, entry) in entries {
        if wants(seq, entry) {
            *cursor = seq;
            return Some(seq);
        }
        *steps_left = steps_left.checked_sub(1)?;
        *cursor = seq + 1;
    }
    None
}
