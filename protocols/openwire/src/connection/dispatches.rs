//! One consumer's dispatches that have not been settled, and how an acknowledgement selects them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::ops::{Range, RangeInclusive};

use ferrymq_jms::heap::{Buffer, HeapSize};
use ferrymq_jms::{Tag, TransactionId};
use foldhash::quality::FixedState;

use crate::codec::MessageId;

/// An id from before a reconnection is looked for among this many of the oldest dispatches.
const MAX_IDENTITY_SEARCH: usize = 4096;

/// A digest of the parts of a message id that clients compare.
pub(super) type Identity = u64;

#[inline]
pub(super) fn identity(id: &MessageId<'_>) -> Identity {
    FixedState::default().hash_one((id.producer, id.sequence))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Unsettled,
    /// The dispatch is settled if this transaction commits.
    Enlisted(TransactionId),
    Settled,
}

pub(super) struct DispatchRecord {
    /// The broker sequence number, which rises with every dispatch of the connection.
    pub(super) sequence: i64,
    pub(super) tag: Tag,
    pub(super) identity: Identity,
    /// Whether the message arrived before the client reconnected, so the client may have had it.
    pub(super) predates_connection: bool,
    pub(super) is_redelivered: bool,
    pub(super) status: Status,
}

/// The records are in the order of dispatch. A settled one stays until it is cheap to remove.
#[derive(Default)]
pub(super) struct Dispatches {
    records: VecDeque<DispatchRecord>,
    settled: usize,
    /// How many records have been examined since [`Self::take_cost`].
    examined: Cell<usize>,
}

impl HeapSize for Dispatches {
    #[inline]
    fn heap_size(&self) -> usize {
        self.records.buffer_size()
    }
}

impl Dispatches {
    #[inline]
    pub(super) fn push(&mut self, record: DispatchRecord) {
        self.records.push_back(record);
    }

    /// Returns how many bytes of records have been examined since the last call.
    #[inline]
    pub(super) fn take_cost(&self) -> usize {
        self.examined.take() * size_of::<DispatchRecord>()
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> &DispatchRecord {
        &self.records[index]
    }

    /// Returns the index of the dispatch that an acknowledgement names. After a reconnection, a client
    /// names a message that was dispatched again by the id of its earlier dispatch.
    #[inline]
    pub(super) fn find(&self, id: &MessageId<'_>, is_reconnect: bool) -> Option<usize> {
        let (sequence, wanted) = (id.broker_sequence, identity(id));
        let index = match self.records.front()?.sequence == sequence {
            true => Ok(0),
            false => self.records.binary_search_by_key(&sequence, |record| record.sequence),
        };
        index.ok().filter(|index| self.records[*index].identity == wanted).or_else(|| {
            let searched = if is_reconnect { MAX_IDENTITY_SEARCH } else { 0 };
            self.examined.update(|examined| examined + searched.min(self.records.len()));
            self.records.iter().take(searched).position(|record| {
                record.predates_connection
                    && record.identity == wanted
                    && record.status != Status::Settled
            })
        })
    }

    /// Returns whether more than `count` of these dispatches are unsettled.
    #[inline]
    pub(super) fn has_more_unsettled(&self, indexes: RangeInclusive<usize>, count: usize) -> bool {
        self.examined.update(|examined| examined + indexes.end() - indexes.start());
        indexes.end() - indexes.start() >= count
            && self
                .records
                .range(indexes)
                .filter(|one| one.status == Status::Unsettled)
                .nth(count)
                .is_some()
    }

    /// Returns the tags of these dispatches.
    #[inline]
    pub(super) fn tags(&self, indexes: &RangeInclusive<usize>) -> Range<Tag> {
        self.records[*indexes.start()].tag..self.records[*indexes.end()].tag + 1
    }

    /// Returns the tag of the first dispatch whose sequence number is above `sequence`.
    pub(super) fn first_tag_after(&self, sequence: i64) -> Option<Tag> {
        let index = self.records.partition_point(|record| record.sequence <= sequence);
        self.records.get(index).map(|record| record.tag)
    }

    /// Gives the status `to` to the dispatches among `tags` that have the status `from`, and returns
    /// whether there was any.
    #[inline]
    pub(super) fn change(&mut self, tags: Range<Tag>, from: Status, to: Status) -> bool {
        let mut has_changed = false;
        let start = match self.records.front() {
            Some(oldest) if oldest.tag >= tags.start => 0,
            _ => self.records.partition_point(|record| record.tag < tags.start),
        };
        let selected = self.records.range_mut(start..).take_while(|record| record.tag < tags.end);
        for record in selected.filter(|record| record.status == from) {
            (record.status, has_changed) = (to, true);
            self.settled += usize::from(to == Status::Settled);
        }
        while self.records.pop_front_if(|record| record.status == Status::Settled).is_some() {
            self.settled -= 1;
        }
        if self.settled > self.records.len() / 2 {
            self.records.retain(|record| record.status != Status::Settled);
            self.settled = 0;
        }
        self.records.trim();
        has_changed
    }
}
