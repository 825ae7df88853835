//! Turns a `MessageAck` into settlements.

use std::ops::Range;

use ferrymq_jms::{
    Broker, Condition, ConsumerId, Enlistment, Outcome, Refusal, Tag, TransactionId,
};

use super::dispatch::DispatchIds;
use super::{Consumers, Dispatcher};
use crate::codec::command::MessageAck;
use crate::connection::consumer::Consumer;
use crate::connection::dispatches::Status;
use crate::connection::transactions::Transaction;

/// How the Java client's poison cause begins when it has hidden a message that it had seen before.
const SUPPRESSED: [&str; 2] = ["Suppressing duplicate delivery", "Duplicate delivery to"];

impl Consumers {
    /// Applies an acknowledgement. `transaction` is given if it [`consumes`] messages in one.
    #[inline]
    pub(in crate::connection) fn acknowledge(
        &mut self,
        broker: &mut dyn Broker,
        Dispatcher { ids, .. }: &mut Dispatcher,
        ack: &MessageAck<'_>,
        transaction: Option<&mut Transaction>,
    ) -> Result<(), Refusal> {
        let Some(&id) = self.by_key.get(&ack.consumer_id.into()) else { return stale(transaction) };
        let applied = self.by_id.update(&id, |consumer| {
            let needed_credit = consumer.needs_credit();
            let applied = apply(consumer, broker, ids, ack, transaction);
            if consumer.needs_credit() && !needed_credit {
                self.short_of_credit.push(id);
            }
            self.cost += consumer.dispatches.take_cost();
            applied
        });
        applied.unwrap_or(Ok(()))
    }

    /// Applies the end of a transaction to the dispatches that it has acknowledged. After a rollback
    /// the client delivers them again from its own buffer.
    pub(in crate::connection) fn end_transaction(
        &mut self,
        transaction: TransactionId,
        acknowledged: Vec<(ConsumerId, Range<Tag>)>,
        is_committed: bool,
    ) {
        let status = if is_committed { Status::Settled } else { Status::Unsettled };
        for (id, tags) in acknowledged {
            self.by_id.update(&id, |consumer| {
                consumer.dispatches.change(tags, Status::Enlisted(transaction), status);
            });
        }
    }
}

#[inline(always)]
fn apply(
    consumer: &mut Consumer,
    broker: &mut dyn Broker,
    ids: &mut DispatchIds,
    ack: &MessageAck<'_>,
    mut transaction: Option<&mut Transaction>,
) -> Result<(), Refusal> {
    let Some((ranges, last)) = consumer.record_ack(ack, ids.reconnected_at.is_some()) else {
        return stale(transaction.filter(|_| !consumer.is_browser));
    };
    if consumer.is_browser {
        let seen = 0..ranges[0].end.max(ranges[1].end);
        consumer.dispatches.change(seen, Status::Unsettled, Status::Settled);
        return Ok(());
    }
    let record = consumer.dispatches.get(last);
    let cause = ack.poison_cause.as_ref().and_then(|cause| cause.message.as_deref());
    let is_suppressed = ack.ack_type == MessageAck::POISON && cause.is_some_and(is_suppression);
    let outcome = match ack.ack_type {
        MessageAck::STANDARD | MessageAck::INDIVIDUAL => Outcome::Accepted,
        MessageAck::EXPIRED => Outcome::Expired,
        // A reconnected subscriber has been given the retained messages once more.
        _ if is_suppressed
            && consumer.is_retroactive
            && record.predates_connection
            && !record.is_redelivered =>
        {
            Outcome::Accepted
        }
        // The client has seen the id, but its program may have failed to process the message.
        _ if is_suppressed => {
            ids.remember_suppressed(record.identity);
            Outcome::Requeued
        }
        MessageAck::POISON => Outcome::Rejected { reason: cause.map(Box::from) },
        // This is how the client hides a repeat of a message that its open transaction already has.
        MessageAck::DELIVERED if record.predates_connection && ack.first_message_id.is_none() => {
            consumer.resume_pull(broker);
            return Ok(());
        }
        _ => return Ok(()),
    };
    let enlistment = transaction
        .as_ref()
        .map(|open| Enlistment { transaction: open.id, fail_on_rollback: false });
    let status = enlistment.map_or(Status::Settled, |it| Status::Enlisted(it.transaction));
    for tags in ranges.into_iter().filter(|tags| !tags.is_empty()) {
        if consumer.dispatches.change(tags.clone(), Status::Unsettled, status) {
            transaction.iter_mut().for_each(|open| open.enlist(consumer.id, tags.clone()));
            broker.settle(consumer.id, tags, outcome.clone(), enlistment)?;
        }
    }
    if is_suppressed {
        consumer.resume_pull(broker);
    }
    Ok(())
}

/// Returns whether an acknowledgement consumes its messages. Only such a one is part of the
/// transaction that it names.
#[inline]
pub(in crate::connection) fn consumes(ack: &MessageAck<'_>) -> bool {
    matches!(ack.ack_type, MessageAck::STANDARD | MessageAck::INDIVIDUAL)
}

fn is_suppression(cause: &str) -> bool {
    SUPPRESSED.iter().any(|start| cause.starts_with(start))
}

/// Ignores an acknowledgement of a message that the consumer does not have, as after a reconnection.
/// A transaction must not commit without it, because the message is delivered again.
fn stale(transaction: Option<&mut Transaction>) -> Result<(), Refusal> {
    transaction.map_or(Ok(()), |_| {
        Err(Condition::RolledBack.because("a message that it acknowledged has been requeued"))
    })
}
