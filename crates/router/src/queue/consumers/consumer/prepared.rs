//! The deliveries that a consumer has settled in a prepared XA branch. They stay with it, even after
//! it has detached, until the branch ends.

use std::sync::Arc;

use ferrymq_jms::{
    ConsumerId, Destination, Flow, Kind, MessageId, Outcome, Subscribe, Tag, TransactionId,
};
use ferrymq_store::Seq;
use ferrymq_system::Budget;

use super::Consumer;
use crate::disk::Log;
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::queue::consumers::unacked::{TransactionAcks, Unacked};
use crate::queue::entry::Entry;
use crate::queue::paging::Paging;

impl Consumer {
    /// Creates a detached consumer that has acknowledged `entries` in a prepared branch. It stands in
    /// for the consumer that did so before a restart.
    pub(in crate::queue::consumers) fn for_restored_branch(
        id: ConsumerId,
        transaction: TransactionId,
        entries: impl Iterator<Item = (Seq, Entry)>,
        metadata: Arc<Budget>,
    ) -> Self {
        let mut acks = TransactionAcks::default();
        for (tag, (seq, entry)) in (0..).zip(entries) {
            let id = MessageId { epoch: 0, serial: 0 };
            acks.push(tag, Unacked { seq, id, entry }, &Outcome::Accepted, false);
        }
        acks.is_prepared = true;
        let request = Subscribe::new(Destination::new(Kind::Queue, "").into(), Flow::Credit);
        let mut consumer = Self::new(id, Mailbox::new(id.0, metadata).into(), request);
        (consumer.is_detached, consumer.transacted) = (true, acks.len());
        consumer.transactions.insert(transaction, acks);
        consumer
    }

    /// Prepares a transaction's deliveries for a long wait. Returns the acknowledged ones that the
    /// journal has.
    pub(in crate::queue::consumers) fn prepare(
        &mut self,
        transaction: TransactionId,
        paging: &mut Paging,
        effects: &mut Effects,
    ) -> Vec<Seq> {
        let mut acknowledged = Vec::new();
        let Some(acks) = self.transactions.get_mut(&transaction) else { return acknowledged };
        acks.prepare(|Unacked { seq, entry, .. }, outcome| {
            match entry.log {
                Some(_) => entry.message = None,
                None => paging.shrink(*seq, entry, effects),
            }
            let is_recorded = entry.log == Some(Log::Journal) && *outcome == Outcome::Accepted;
            acknowledged.extend(is_recorded.then_some(*seq));
        });
        acknowledged
    }

    /// Returns whether a delivery has been settled in a prepared branch.
    pub(in crate::queue::consumers) fn has_prepared(&self, tag: Tag) -> bool {
        let prepared = self.transactions.values().filter(|acks| acks.is_prepared);
        prepared.flat_map(TransactionAcks::iter).any(|(other, _)| other == tag)
    }
}
