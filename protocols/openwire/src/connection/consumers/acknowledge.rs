//! Turns a `MessageAck` into settlements.

use std::ops::Range;

use ferrymq_jms::{
    Broker, Condition, ConsumerId, Enlistment, Outcome, Refusal, Tag, TransactionId,
};

use super::{Consumers, Dispatcher};
use crate::codec::command::MessageAck;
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
        mut transaction: Option<&mut Transaction>,
    ) -> Result<(), Refusal> {
        let Some(&id) = self.by_key.get(&ack.consumer_id.into()) else { return stale(transaction) };
        let Self { by_id, short_of_credit, .. } = self;
        let applied = by_id.update(&id, |consumer| {
            let needed_credit = consumer.needs_credit();
            let Some((ranges, last)) = consumer.acknowledged(ack, ids.reconnected_at.is_some())
            else {
                return stale(transaction.filter(|_| !consumer.is_browser));
            };
            if consumer.needs_credit() && (!needed_credit || consumer.is_browser) {
                short_of_credit.push(id);
            }
            if consumer.is_browser {
                let seen = 0..ranges[0].end.max(ranges[1].end);
                consumer.dispatches.change(seen, Status::Unsettled, Status::Settled);
                return Ok(());
            }
            let cause = ack.poison_cause.as_ref().and_then(|cause| cause.message.as_deref());
            let outcome = match ack.ack_type {
                MessageAck::STANDARD | MessageAck::INDIVIDUAL => Outcome::Accepted,
                MessageAck::EXPIRED => Outcome::Expired,
                MessageAck::POISON if cause.is_some_and(is_suppression) => {
                    // Only after a reconnection can the program have processed this very delivery.
                    // Otherwise it has seen another copy, or an operator has sent the message back.
                    let record = consumer.dispatches.get(last);
                    if record.may_be_repeat {
                        Outcome::Accepted
                    } else {
                        ids.remember_suppressed(record.identity);
                        Outcome::Requeued
                    }
                }
                MessageAck::POISON => Outcome::Rejected { reason: cause.map(Box::from) },
                _ => return Ok(()),
            };
            for tags in ranges.into_iter().filter(|tags| !tags.is_empty()) {
                let enlisted = transaction.as_mut().map(|open| open.enlist(id, tags.clone()));
                let enlistment =
                    enlisted.map(|transaction| Enlistment { transaction, fail_on_rollback: false });
                broker.settle(id, tags.clone(), outcome.clone(), enlistment)?;
                let status = enlisted.map_or(Status::Settled, Status::Enlisted);
                consumer.dispatches.change(tags, Status::Unsettled, status);
            }
            Ok(())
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
