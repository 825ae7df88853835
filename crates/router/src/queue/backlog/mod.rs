//! The messages that wait for a consumer, in the order of delivery.

mod level;

use std::ops::Range;

use ferrymq_jms::{ConsumerId, Headers, Message, Timestamp};
use ferrymq_store::{DeliveryCounts, Seq};
use foldhash::HashMap;

use self::level::{LevelCursor, PriorityLevel};
use super::entry::Entry;
use super::sorted_set::SortedSet;
use super::table_size;
use crate::disk::Log;

const LEVELS: usize = Headers::MAX_PRIORITY as usize + 1;

/// Stands in for a level that has never had a message.
static UNUSED_LEVEL: PriorityLevel = PriorityLevel::EMPTY;

/// A message's position in the order of delivery: its priority level, then its sequence number. The
/// lower position is delivered first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueuePosition(pub(super) u64);

/// The messages that are ready for delivery, whether in memory or paged out.
#[derive(Default)]
pub(super) struct Backlog {
    /// One level for each priority, from the highest down.
    levels: [Option<Box<PriorityLevel>>; LEVELS],
    /// One bit for each level that has ever had a message. Usually only one is set.
    used_levels: u16,
    len: usize,
    bytes: usize,
    /// Expiry times, each in the upper half of a number whose lower half is the message's position.
    /// Those of messages that have left stay until they are due or outnumber the others.
    expiries: SortedSet,
    /// How far each browser or filtering consumer has searched, so that it examines each message
    /// once.
    cursors: HashMap<ConsumerId, [LevelCursor; LEVELS]>,
    /// See [`Self::take_has_news`].
    has_news: bool,
}

impl QueuePosition {
    const SEQ_BITS: u32 = 60;

    pub(super) fn new(priority: u8, seq: Seq) -> Self {
        Self::in_level(Headers::MAX_PRIORITY.saturating_sub(priority).into(), seq)
    }

    pub(super) fn seq(self) -> Seq {
        self.0 % (1 << Self::SEQ_BITS)
    }

    fn in_level(level: usize, seq: Seq) -> Self {
        Self((level as u64) << Self::SEQ_BITS | seq)
    }

    fn level(self) -> usize {
        (self.0 >> Self::SEQ_BITS) as usize
    }

    fn priority(self) -> u8 {
        Headers::MAX_PRIORITY - self.level() as u8
    }
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Returns the total size of the messages.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns how much memory the backlog would take if none of it were paged out.
    pub(super) fn memory_size(&self) -> usize {
        self.bytes + self.len * Message::OVERHEAD
    }

    /// Returns the memory that the backlog takes apart from its messages.
    #[inline]
    pub(super) fn heap_size(&self) -> usize {
        let level_size = |level| size_of::<PriorityLevel>() + self.level_at(level).heap_size();
        let levels: usize = levels_in(self.used_levels).map(level_size).sum();
        levels + self.expiries.heap_size() + table_size(&self.cursors)
    }

    /// Returns the memory for the entries that stay full when their messages are paged out.
    pub(super) fn full_entries_size(&self) -> usize {
        levels_in(self.used_levels).map(|level| self.level_at(level).full_entries_size()).sum()
    }

    #[inline]
    fn level_at(&self, index: usize) -> &PriorityLevel {
        self.levels[index].as_deref().unwrap_or(&UNUSED_LEVEL)
    }

    fn level(&self, of: QueuePosition) -> &PriorityLevel {
        self.level_at(of.level())
    }

    fn level_mut(&mut self, of: QueuePosition) -> &mut PriorityLevel {
        self.levels[of.level()].get_or_insert_default()
    }

    /// Adds a message that no cursor has passed.
    pub(super) fn push(&mut self, seq: Seq, entry: Entry) {
        let position = self.count(seq, &entry);
        if entry.message.is_some() {
            self.level_mut(position).insert_resident(seq, entry);
        } else if !self.level_mut(position).try_insert_paged(seq, &entry) {
            self.offer_again(position, entry);
        }
    }

    /// Puts a message that was delivered or deferred back at its original position.
    pub(super) fn reinsert(&mut self, seq: Seq, entry: Entry) {
        if self.cursors.is_empty()
            && entry.group.is_none()
            && entry.counts == DeliveryCounts::default()
        {
            // The entry has no history to keep, and there is no cursor that has passed it.
            return self.push(seq, entry);
        }
        let position = self.count(seq, &entry);
        self.offer_again(position, entry);
    }

    /// Returns the position of the message with this sequence number, whatever its priority.
    pub(super) fn find(&self, seq: Seq) -> Option<QueuePosition> {
        let mut positions =
            levels_in(self.used_levels).map(|level| QueuePosition::in_level(level, seq));
        positions.find(|position| self.contains(*position))
    }

    /// Returns a copy of the entry with this sequence number.
    pub(super) fn describe(&self, seq: Seq) -> Option<Entry> {
        levels_in(self.used_levels).find_map(|level| {
            self.level_at(level).describe(seq, QueuePosition::in_level(level, seq).priority())
        })
    }

    pub(super) fn contains(&self, position: QueuePosition) -> bool {
        self.level(position).contains(position.seq())
    }

    /// Returns whether the message at `position` is paged out and has a compact entry.
    pub(super) fn is_compact(&self, position: QueuePosition) -> bool {
        self.level(position).is_compact(position.seq())
    }

    /// Returns the entry at `position`, if its message is in memory.
    pub(super) fn resident(&self, position: QueuePosition) -> Option<&Entry> {
        self.level(position).get(position.seq()).filter(|entry| entry.message.is_some())
    }

    /// Returns copies of the entries from `from` on, in order of delivery, leaving out sequence
    /// numbers from `end` on.
    pub(super) fn iter_from(
        &self,
        from: QueuePosition,
        end: Seq,
    ) -> impl Iterator<Item = (QueuePosition, Entry)> {
        levels_in(self.used_levels).filter(move |level| *level >= from.level()).flat_map(
            move |index| {
                let (level, start) =
                    (self.level_at(index), from.max(QueuePosition::in_level(index, 0)).seq());
                let seqs =
                    std::iter::successors(level.first_from(start), |seq| level.first_from(seq + 1));
                seqs.take_while(move |seq| *seq < end).filter_map(move |seq| {
                    let position = QueuePosition::in_level(index, seq);
                    Some((position, level.describe(seq, position.priority())?))
                })
            },
        )
    }

    /// Returns the position of the message that arrived first.
    pub(super) fn oldest(&self) -> Option<QueuePosition> {
        self.oldest_from(0)
    }

    /// Returns the position of the message with the lowest sequence number from `start` on.
    pub(super) fn oldest_from(&self, start: Seq) -> Option<QueuePosition> {
        let first_of = |level: usize| {
            Some(QueuePosition::in_level(level, self.level_at(level).first_from(start)?))
        };
        levels_in(self.used_levels).filter_map(first_of).min_by_key(|position| position.seq())
    }

    /// Returns the first position from `position` on, at the same priority, that holds a compact
    /// paged-out entry.
    pub(super) fn paged_after(&self, position: QueuePosition) -> Option<QueuePosition> {
        let seq = self.level(position).first_paged_from(position.seq())?;
        Some(QueuePosition::in_level(position.level(), seq))
    }

    pub(super) fn remove(&mut self, position: QueuePosition) -> Option<Entry> {
        let entry = self.level_mut(position).remove(position.seq(), position.priority())?;
        self.subtract_from_totals(&entry);
        Some(entry)
    }

    /// Removes the [first](Self::first) message if it is in memory, has no group, has not expired
    /// and is of a size that `fits`. This is the fast path of dispatch.
    #[inline]
    pub(super) fn pop_fast_path(
        &mut self,
        now: Timestamp,
        fits: impl FnOnce(usize) -> bool,
    ) -> Option<(Seq, Entry)> {
        let level =
            levels_in(self.used_levels).find(|level| !self.level_at(*level).offers_nothing())?;
        let is_eligible = |entry: &Entry| {
            entry.message.is_some()
                && entry.group.is_none()
                && !entry.is_expired(now)
                && fits(entry.size())
        };
        (self.levels[level].as_mut()?)
            .pop_resident_if(is_eligible)
            .inspect(|(_, entry)| self.subtract_from_totals(entry))
    }

    /// Hides a message from dispatch while it waits for its group.
    pub(super) fn park(&mut self, position: QueuePosition) {
        self.level_mut(position).park(position.seq());
        self.has_news = true;
    }

    /// Offers a parked message again, and returns whether it was still there.
    pub(super) fn unpark(&mut self, position: QueuePosition) -> bool {
        let parked = self.level_mut(position).remove_parked(position.seq());
        parked.map(|entry| self.offer_again(position, entry)).is_some()
    }

    /// Returns whether, since the last call, the backlog may have gained a message for a consumer
    /// that had found none.
    #[inline]
    pub(super) fn take_has_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    pub(super) fn next_expiry(&self) -> Option<Timestamp> {
        Timestamp::from_millis((self.expiries.first()? >> u64::BITS) as i64)
    }

    /// Returns the position of a message whose expiry time has passed. The message may already have
    /// left the backlog.
    pub(super) fn pop_expired(&mut self, now: Timestamp) -> Option<QueuePosition> {
        self.next_expiry().filter(|due| *due <= now)?;
        let first = self.expiries.first()?;
        self.expiries.remove(first).then_some(QueuePosition(first as u64))
    }

    /// Returns the next message for a consumer that has no filter.
    pub(super) fn first(&self) -> Option<QueuePosition> {
        levels_in(self.used_levels)
            .find_map(|level| Some(QueuePosition::in_level(level, self.level_at(level).first()?)))
    }

    /// Returns the next message that a consumer `wants`, or that must be paged in to find out. Each
    /// skipped message costs one unit of `steps_left`, and the result is meaningless once that reaches
    /// zero.
    pub(super) fn search(
        &mut self,
        consumer: ConsumerId,
        steps_left: &mut usize,
        wants: impl Fn(Seq, &Entry) -> bool,
    ) -> Option<QueuePosition> {
        let cursors = self.cursors.entry(consumer).or_default();
        levels_in(self.used_levels).find_map(|level| {
            Some(QueuePosition::in_level(
                level,
                self.levels[level].as_ref()?.search(&mut cursors[level], steps_left, &wants)?,
            ))
        })
    }

    /// Returns the next message that a browser has not seen. If that message is in memory, the
    /// browser's cursor moves past it.
    pub(super) fn browse(&mut self, browser: ConsumerId) -> Option<QueuePosition> {
        let cursors =
            self.cursors.entry(browser).or_default().each_ref().map(LevelCursor::next_seq);
        let position = levels_in(self.used_levels).find_map(|level| {
            Some(QueuePosition::in_level(level, self.level_at(level).first_from(cursors[level])?))
        })?;
        if self.resident(position).is_some() {
            self.cursors.entry(browser).or_default()[position.level()].move_to(position.seq() + 1);
        }
        Some(position)
    }

    /// Moves a browser's cursor back, so that it sees the message at `position` and all later ones
    /// again.
    pub(super) fn rewind_browser(&mut self, browser: ConsumerId, position: QueuePosition) {
        let cursor = &mut self.cursors.entry(browser).or_default()[position.level()];
        cursor.move_to(cursor.next_seq().min(position.seq()));
        self.has_news = true;
    }

    pub(super) fn forget_cursor(&mut self, consumer: ConsumerId) {
        if self.cursors.remove(&consumer).is_some() && self.cursors.is_empty() {
            self.cursors.shrink_to_fit();
        }
    }

    /// Returns how many different positions consumers may be reading at.
    pub(super) fn readers(&self) -> usize {
        self.cursors.len() + 1
    }

    /// Returns the lowest sequence number from `seq` on that has a full entry.
    pub(super) fn first_entry_from(&self, seq: Seq) -> Option<Seq> {
        self.entries_from(seq).filter_map(|mut run| run.next()).map(QueuePosition::seq).min()
    }

    /// Returns the positions of the full entries whose sequence numbers are in `seqs`.
    pub(super) fn entries_in(&self, seqs: Range<Seq>) -> Vec<QueuePosition> {
        let runs = self.entries_from(seqs.start);
        runs.flat_map(|run| run.take_while(|position| position.seq() < seqs.end)).collect()
    }

    /// Returns the positions of the full entries from `seq` on, as several sorted runs.
    fn entries_from(&self, seq: Seq) -> impl Iterator<Item = impl Iterator<Item = QueuePosition>> {
        levels_in(self.used_levels).flat_map(move |level| {
            let parts = self.level_at(level).entries_from(seq);
            parts.map(move |part| part.map(move |seq| QueuePosition::in_level(level, seq)))
        })
    }

    /// Returns the messages from `position` on that one fetch could read: the sequence number and
    /// size of each, and its log if it is paged out.
    pub(super) fn run_from(
        &self,
        position: QueuePosition,
    ) -> impl Iterator<Item = (Seq, usize, Option<Log>)> {
        self.level(position).run_from(position.seq())
    }

    /// Puts a message that was read from disk back into its entry, if the entry is still here.
    pub(super) fn page_in(&mut self, position: QueuePosition, message: Message) {
        self.level_mut(position).page_in(position.seq(), message);
        self.has_news = true;
    }

    /// Calls `change` on the full entry at `position`, if there is one. `change` may page it out.
    pub(super) fn modify(&mut self, position: QueuePosition, change: impl FnOnce(&mut Entry)) {
        self.level_mut(position).modify(position.seq(), change);
    }

    fn count(&mut self, seq: Seq, entry: &Entry) -> QueuePosition {
        let position = QueuePosition::new(entry.priority, seq);
        self.used_levels |= 1 << position.level();
        self.len += 1;
        self.bytes += entry.size();
        self.has_news = true;
        if let Some(expiry) = entry.expires {
            self.expiries.insert(
                u128::from(expiry.millis().unsigned_abs()) << u64::BITS | u128::from(position.0),
            );
        }
        position
    }

    #[inline]
    fn subtract_from_totals(&mut self, entry: &Entry) {
        self.len -= 1;
        self.bytes -= entry.size();
        if self.expiries.len() > 2 * self.len {
            self.prune_expiries();
        }
    }

    fn prune_expiries(&mut self) {
        for expiry in self.expiries.drain() {
            if self.contains(QueuePosition(expiry as u64)) {
                self.expiries.insert(expiry);
            }
        }
    }

    fn offer_again(&mut self, position: QueuePosition, entry: Entry) {
        self.level_mut(position).insert_returned(position.seq(), entry);
        self.cursors
            .values_mut()
            .for_each(|cursors| cursors[position.level()].record_requeue(position.seq()));
        self.has_news = true;
    }
}

fn levels_in(used_levels: u16) -> impl Iterator<Item = usize> {
    (used_levels.trailing_zeros() as usize..LEVELS)
        .filter(move |level| used_levels & (1 << level) != 0)
}
