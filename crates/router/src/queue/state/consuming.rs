//! The operations that consumers perform on a queue.

use std::ops::Range;

use ferrymq_jms::{
    Condition, ConsumerId, DetachReason, Enlistment, Event, Message, MessageId, Outcome, Refusal,
    Tag, TransactionId,
};
use ferrymq_store::{DeliveryCounts, Position, Seq};

use super::State;
use crate::effects::Effects;
use crate::queue::consumers::{Consumer, Taken};

impl State {
    /// Adds a consumer, unless the queue is closed or another consumer has sole use of it.
    pub(crate) fn attach(&mut self, consumer: Consumer) -> Result<(), Refusal> {
        match &self.closed {
            Some(why) => Err(Refusal::clone(why)),
            None => self.consumers.attach(consumer, self.messages.policy()),
        }
    }

    /// Sets a consumer's credit. With `drain`, the consumer gets [`Event::Drained`] and loses its
    /// remaining credit once no more messages are available.
    pub(crate) fn grant(
        &mut self,
        id: ConsumerId,
        credit: u32,
        drain: bool,
        effects: &mut Effects,
    ) {
        self.consumers.grant(id, credit as usize, drain, &mut self.messages, effects);
    }

    /// Adds to `events` a delivery for each message that is assigned to a consumer, as far as the
    /// `durable` position of the journal and the memory budget allow.
    pub(crate) fn take(
        &mut self,
        id: ConsumerId,
        durable: Position,
        events: &mut Vec<Event>,
        effects: &mut Effects,
    ) -> Taken {
        self.consumers.take(id, durable, events, &mut self.messages, effects)
    }

    /// Does for a strictly ordered queue what [`Self::take`] does for others. Each message is passed
    /// to `send` with its sequence number, which is also the tag to settle it by. Returns the
    /// journal position that the remaining messages wait for, if any.
    pub(crate) fn take_in_order(
        &mut self,
        id: ConsumerId,
        durable: Position,
        send: impl FnMut(Seq, DeliveryCounts, &Message),
    ) -> Option<Position> {
        self.consumers.take_in_order(id, durable, &mut self.messages, send)
    }

    /// Moves the messages that are assigned to a consumer into the strictly ordered queue `target`,
    /// and returns their number. The caller stages the changes to both queues as one record.
    pub(crate) fn transfer(
        &mut self,
        id: ConsumerId,
        target: &mut Self,
        effects: &mut Effects,
    ) -> u64 {
        let (from, has_consumers) = (&mut self.messages, target.has_consumers());
        let moved = self.consumers.transfer(id, from, &mut target.messages, has_consumers, effects);
        if moved > 0 {
            target.housekeeping.schedule_sweep(effects.now.monotonic);
        }
        moved
    }

    /// Returns the tag of a consumer's unsettled delivery of the message with this id.
    pub(crate) fn find_delivery(&mut self, id: ConsumerId, message: MessageId) -> Option<Tag> {
        self.consumers.find_delivery(id, message)
    }

    /// Applies `outcome` to a consumer's deliveries in `tags`. With an `enlistment`, the outcome
    /// applies when that transaction commits.
    pub(crate) fn settle(
        &mut self,
        id: ConsumerId,
        tags: Range<Tag>,
        outcome: &Outcome,
        enlistment: Option<Enlistment>,
        effects: &mut Effects,
    ) {
        self.consumers.settle(id, tags, outcome, enlistment, &mut self.messages, effects);
    }

    /// Returns whether a consumer has settled, in this transaction, a delivery that timed out.
    #[inline]
    pub(crate) fn has_timed_out_in(&self, id: ConsumerId, transaction: TransactionId) -> bool {
        self.consumers.has_timed_out_in(id, transaction)
    }

    /// Applies the outcomes that a consumer gave in a transaction.
    pub(crate) fn commit(
        &mut self,
        id: ConsumerId,
        transaction: TransactionId,
        effects: &mut Effects,
    ) {
        self.consumers.commit(id, transaction, &mut self.messages, effects);
    }

    /// Keeps the deliveries that a consumer has settled in an XA branch until that branch ends, however
    /// long that takes. Returns the acknowledged ones that the journal has.
    pub(crate) fn prepare(
        &mut self,
        id: ConsumerId,
        transaction: TransactionId,
        effects: &mut Effects,
    ) -> Vec<Seq> {
        self.consumers.prepare(id, transaction, &mut self.messages, effects)
    }

    /// Takes the messages that a prepared branch had acknowledged out of a restored queue's backlog,
    /// and gives them to a detached consumer with the new id `id`.
    pub(crate) fn restore_prepared(
        &mut self,
        id: ConsumerId,
        transaction: TransactionId,
        seqs: impl Iterator<Item = Seq>,
    ) {
        self.consumers.restore_prepared(id, transaction, seqs, &mut self.messages);
    }

    /// Discards the outcomes that a consumer gave in a transaction. Each delivery becomes unsettled
    /// again. It returns to the queue instead if the consumer no longer tracks it or has detached, or
    /// if an operator has decided and so the client is not told.
    pub(crate) fn roll_back(
        &mut self,
        id: ConsumerId,
        transaction: TransactionId,
        is_client_told: bool,
        effects: &mut Effects,
    ) {
        self.consumers.roll_back(id, transaction, is_client_told, &mut self.messages, effects);
    }

    /// Stops dispatch to a consumer, and requeues its messages. A consumer that settles on write
    /// keeps its deliveries while its connection `is_writing` them.
    pub(crate) fn detach(
        &mut self,
        id: ConsumerId,
        reason: DetachReason,
        is_writing: bool,
        effects: &mut Effects,
    ) {
        self.consumers.detach(id, reason, is_writing, &mut self.messages, effects);
    }

    /// Cancels the queue's consumer, if it is on another connection than `successor`.
    pub(crate) fn take_over(&mut self, successor: &Consumer, effects: &mut Effects) {
        self.consumers.take_over(successor, &mut self.messages, effects);
    }

    /// Returns why a consumer was cancelled, if it was.
    pub(crate) fn cancellation(&mut self, id: ConsumerId) -> Option<Refusal> {
        let was_taken_over = self.consumers.remove_taken_over(id);
        let why = "another connection with this client id has taken the subscription over";
        self.closed
            .as_deref()
            .cloned()
            .or_else(|| was_taken_over.then(|| Condition::TakenOver.because(why)))
    }

    /// Returns whether the queue has this consumer, or has yet to tell it of its cancellation.
    pub(crate) fn knows(&self, id: ConsumerId) -> bool {
        self.consumers.knows(id) || self.is_closed()
    }

    /// Returns whether a consumer has deliveries that it has not settled.
    pub(crate) fn has_unacked(&self, id: ConsumerId) -> bool {
        self.consumers.has_unacked(id)
    }
}
