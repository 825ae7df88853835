//! The unsettled deliveries of a multi-queue consumer, by the tags that its protocol knows.

use std::collections::BTreeSet;
use std::ops::Range;

use ferrymq_jms::{ConsumerId, Enlistment, MessageId, Tag, TransactionId};
use ferrymq_store::SeqMap;
use foldhash::HashMap;

/// The memory for a delivery in the index by message id, or in a transaction's list.
const INDEXED_SIZE: usize = 2 * size_of::<(Tag, Delivered)>();

/// Where a delivery came from.
#[derive(Clone, Copy)]
pub(super) struct Delivered {
    pub(super) member: ConsumerId,
    /// The tag by which the member's queue knows the delivery.
    pub(super) tag: Tag,
    pub(super) message: MessageId,
    pub(super) size: usize,
}

#[derive(Default)]
pub(super) struct Deliveries {
    unacked: SeqMap<Delivered>,
    bytes: usize,
    /// Built when [`Self::find`] first needs it. Two subscriptions may deliver the same message id.
    by_message: Option<BTreeSet<((u64, u64), Tag)>>,
    /// The deliveries that become unsettled again if their transaction is rolled back.
    transacted: HashMap<TransactionId, Vec<(Tag, Delivered)>>,
    transacted_len: usize,
}

impl Deliveries {
    pub(super) fn len(&self) -> usize {
        self.unacked.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn heap_size(&self) -> usize {
        let indexed = self.by_message.as_ref().map_or(0, BTreeSet::len) + self.transacted_len;
        self.unacked.heap_size() + indexed * INDEXED_SIZE
    }

    pub(super) fn oldest(&self) -> Option<&Delivered> {
        self.unacked.iter_from(0).next().map(|(_, delivered)| delivered)
    }

    pub(super) fn insert(&mut self, tag: Tag, delivered: Delivered) {
        self.bytes += delivered.size;
        self.by_message.as_mut().map(|index| index.insert((key(delivered.message), tag)));
        self.unacked.insert(tag, delivered);
    }

    /// Removes the deliveries in `tags`, and passes them to `visit` in order.
    pub(super) fn settle(
        &mut self,
        tags: Range<Tag>,
        enlistment: Option<Enlistment>,
        mut visit: impl FnMut(Delivered),
    ) {
        let returning = enlistment.filter(|enlistment| !enlistment.fail_on_rollback);
        self.unacked.drain(tags, |tag, delivered| {
            self.bytes -= delivered.size;
            self.by_message.as_mut().map(|index| index.remove(&(key(delivered.message), tag)));
            if let Some(Enlistment { transaction, .. }) = returning {
                self.transacted.entry(transaction).or_default().push((tag, delivered));
                self.transacted_len += 1;
            }
            visit(delivered);
        });
        self.by_message.take_if(|index| index.is_empty());
    }

    /// Forgets the deliveries that their queues no longer count as unsettled.
    pub(super) fn remove_where(&mut self, is_gone: impl Fn(&Delivered) -> bool) {
        let gone = self.unacked.iter_from(0).filter(|(_, delivered)| is_gone(delivered));
        for tag in gone.map(|(tag, _)| tag).collect::<Vec<_>>() {
            self.settle(tag..tag + 1, None, drop);
        }
    }

    /// Removes and returns the deliveries that a rollback of `transaction` makes unsettled again.
    pub(super) fn end_transaction(&mut self, transaction: TransactionId) -> Vec<(Tag, Delivered)> {
        let ended = self.transacted.remove(&transaction).unwrap_or_default();
        self.transacted_len -= ended.len();
        ended
    }

    /// Returns the tag of the oldest unsettled delivery of a message.
    pub(super) fn find(&mut self, message: MessageId) -> Option<Tag> {
        let (oldest_tag, oldest) = self.unacked.iter_from(0).next()?;
        if oldest.message == message {
            return Some(oldest_tag);
        }
        let index = self.by_message.get_or_insert_with(|| {
            self.unacked.iter_from(0).map(|(tag, found)| (key(found.message), tag)).collect()
        });
        index.range((key(message), 0)..=(key(message), Tag::MAX)).next().map(|(_, tag)| *tag)
    }
}

fn key(message: MessageId) -> (u64, u64) {
    (message.epoch, message.serial)
}
