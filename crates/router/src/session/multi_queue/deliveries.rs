//! The unsettled deliveries of a multi-queue consumer, by the tags that its protocol knows.

use std::collections::BTreeSet;
use std::ops::Range;

use ferrymq_jms::{ConsumerId, Enlistment, MessageId, Tag, TransactionId};
use ferrymq_store::SeqMap;
use foldhash::HashMap;

/// The memory for a delivery in the index by message id, or in a transaction's list.
const INDEXED_SIZE: usize = 2 * size_of::<(Tag, Delivered)>();

/// How many of the deliveries that timed out are remembered. The oldest are forgotten first.
const MAX_TIMED_OUT: usize = 1 << 16;

/// Where a delivery came from.
#[derive(Clone, Copy)]
pub(super) struct Delivered {
    pub(super) member: ConsumerId,
    /// The tag by which the member's queue knows the delivery.
    pub(super) tag: Tag,
    pub(super) message: MessageId,
    pub(super) size: u32,
    /// Whether the queue has taken the message back. The delivery then counts against no prefetch,
    /// but the queue must still learn of its settlement, which may make a commit fail.
    pub(super) has_timed_out: bool,
}

#[derive(Default)]
pub(super) struct Deliveries {
    unsettled: SeqMap<Delivered>,
    /// The tags of those that have timed out, and the size of the others.
    timed_out: BTreeSet<Tag>,
    bytes: usize,
    /// Built when [`Self::find`] first needs it. Two subscriptions may deliver the same message id.
    by_message: Option<BTreeSet<((u64, u64), Tag)>>,
    /// A delivery that was just found by its message id, when the consumer may have meant an earlier
    /// delivery of that message.
    ambiguous: Option<Tag>,
    /// The deliveries that become unsettled again if their transaction is rolled back.
    transacted: HashMap<TransactionId, Vec<(Tag, Delivered)>>,
    transacted_len: usize,
}

impl Deliveries {
    /// Returns the number of deliveries that count against the prefetch.
    pub(super) fn len(&self) -> usize {
        self.unsettled.len() - self.timed_out.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn heap_size(&self) -> usize {
        let indexed = self.by_message.as_ref().map_or(0, BTreeSet::len) + self.transacted_len;
        let timed_out = self.timed_out.len() * 2 * size_of::<Tag>();
        self.unsettled.heap_size() + indexed * INDEXED_SIZE + timed_out
    }

    /// Returns the oldest delivery that has not timed out.
    pub(super) fn oldest(&self) -> Option<&Delivered> {
        self.unsettled.iter_from(0).map(|(_, found)| found).find(|found| !found.has_timed_out)
    }

    pub(super) fn insert(&mut self, tag: Tag, delivered: Delivered) {
        self.by_message.as_mut().map(|index| index.insert((key(delivered.message), tag)));
        self.unsettled.insert(tag, delivered);
        if !delivered.has_timed_out {
            self.bytes += delivered.size as usize;
        } else if self.timed_out.insert(tag)
            && self.timed_out.len() > MAX_TIMED_OUT
            && let Some(&oldest) = self.timed_out.first()
        {
            self.remove(oldest..oldest + 1, |_, _| ());
        }
    }

    /// Removes the deliveries in `tags`, and passes them to `visit` in order.
    ///
    /// A cumulative acknowledgement by message id may have been meant for a delivery that timed out.
    /// It then settles the message's new delivery, but none of the others that came before that one.
    pub(super) fn settle(
        &mut self,
        mut tags: Range<Tag>,
        enlistment: Option<Enlistment>,
        mut visit: impl FnMut(Delivered),
    ) {
        tags.start = self.ambiguous.take_if(|tag| *tag + 1 == tags.end).unwrap_or(tags.start);
        let returning = enlistment.filter(|enlistment| !enlistment.fail_on_rollback);
        let mut settled = Vec::new();
        self.remove(tags, |tag, delivered| {
            settled.extend(returning.map(|_| (tag, delivered)));
            visit(delivered);
        });
        if let Some(Enlistment { transaction, .. }) = returning.filter(|_| !settled.is_empty()) {
            self.transacted_len += settled.len();
            self.transacted.entry(transaction).or_default().append(&mut settled);
        }
    }

    /// Forgets the deliveries of members that have been removed.
    pub(super) fn remove_where(&mut self, is_gone: impl Fn(&Delivered) -> bool) {
        for (tag, _) in self.select(is_gone) {
            self.remove(tag..tag + 1, |_, _| ());
        }
    }

    /// Marks the deliveries that their queue has taken back.
    pub(super) fn time_out_where(&mut self, is_taken_back: impl Fn(&Delivered) -> bool) {
        for (tag, delivered) in self.select(|found| !found.has_timed_out && is_taken_back(found)) {
            self.remove(tag..tag + 1, |_, _| ());
            self.insert(tag, Delivered { has_timed_out: true, ..delivered });
        }
    }

    /// Removes and returns the deliveries that a rollback of `transaction` makes unsettled again.
    pub(super) fn end_transaction(&mut self, transaction: TransactionId) -> Vec<(Tag, Delivered)> {
        let ended = self.transacted.remove(&transaction).unwrap_or_default();
        self.transacted_len -= ended.len();
        ended
    }

    /// Returns the tag of the oldest unsettled delivery of a message. One that has timed out is found
    /// only if there is no other.
    pub(super) fn find(&mut self, message: MessageId) -> Option<Tag> {
        let (oldest_tag, oldest) = self.unsettled.iter_from(0).next()?;
        if oldest.message == message && !oldest.has_timed_out {
            return Some(oldest_tag);
        }
        let index = self.by_message.get_or_insert_with(|| {
            self.unsettled.iter_from(0).map(|(tag, found)| (key(found.message), tag)).collect()
        });
        let mut tags =
            index.range((key(message), 0)..=(key(message), Tag::MAX)).map(|(_, tag)| *tag);
        let first = tags.next()?;
        if !self.timed_out.contains(&first) {
            return Some(first);
        }
        self.ambiguous = tags.find(|tag| !self.timed_out.contains(tag));
        self.ambiguous.or(Some(first))
    }

    fn select(&self, is_selected: impl Fn(&Delivered) -> bool) -> Vec<(Tag, Delivered)> {
        let selected = self.unsettled.iter_from(0).filter(|(_, found)| is_selected(found));
        selected.map(|(tag, found)| (tag, *found)).collect()
    }

    fn remove(&mut self, tags: Range<Tag>, mut visit: impl FnMut(Tag, Delivered)) {
        self.unsettled.drain(tags, |tag, delivered| {
            match delivered.has_timed_out {
                true => _ = self.timed_out.remove(&tag),
                false => self.bytes -= delivered.size as usize,
            }
            self.by_message.as_mut().map(|index| index.remove(&(key(delivered.message), tag)));
            visit(tag, delivered);
        });
        self.by_message.take_if(|index| index.is_empty());
    }
}

fn key(message: MessageId) -> (u64, u64) {
    (message.epoch, message.serial)
}
