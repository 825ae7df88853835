//! Applies a consumer's disposition frame to the router.

use ferrymq_jms::{Context, Refusal, RequestId};

use super::consumer::Consumer;
use super::outcome::router_outcome;
use super::pending::PendingOutcomes;
use super::reply::Reply;
use super::transactions::Transactions;
use crate::codec::{DeliveryState, Outcome};
use crate::transport::SentDeliveries;

/// The result of a disposition that was not refused.
pub(super) enum Applied {
    Done,
    /// The consumer has left the delivery unsettled (receiver settle mode `second`), so the broker
    /// settles it once the outcome is on disk.
    AwaitingDisk,
}

/// Passes the outcome of `sent` to the router, or to its transaction. `consumer` is `None` if the
/// link has been detached. `queue_reply` is given each settlement that has to wait for the disk.
#[inline]
pub(super) fn apply(
    context: &mut Context<'_>,
    consumer: Option<&Consumer>,
    transactions: &mut Transactions,
    pending: &mut PendingOutcomes,
    (sent, state, settled): (SentDeliveries, Option<DeliveryState>, bool),
    mut queue_reply: impl FnMut(RequestId, Reply),
) -> Result<Applied, Refusal> {
    let (transaction, outcome) = match state {
        Some(DeliveryState::Outcome(outcome)) => (None, Some(outcome)),
        Some(DeliveryState::Transactional(id, outcome)) => (Some(id), outcome),
        Some(DeliveryState::Received(..)) | None => (None, None),
    };
    let outcome = match outcome {
        Some(outcome) => outcome,
        None if settled => consumer
            .and_then(|consumer| consumer.default_outcome.as_deref().cloned())
            .unwrap_or(Outcome::Released),
        None => return Ok(Applied::Done),
    };
    match (transaction, consumer.map(|consumer| consumer.id)) {
        (Some(transaction), id) => {
            transactions.enlist(context, pending, transaction, (id, sent), outcome, settled)?;
        }
        (None, Some(id)) if settled => {
            context.broker.settle(id, sent.tags, router_outcome(&outcome), None)?
        }
        (None, Some(id)) => {
            for run in pending.compare(&sent, None).new {
                context.broker.settle(id, run.tags.clone(), router_outcome(&outcome), None)?;
                pending.insert(&run, None);
                let reply = Reply::Settle(Box::new((run, outcome.clone())));
                queue_reply(context.broker.barrier(), reply);
            }
            return Ok(Applied::AwaitingDisk);
        }
        (None, None) => {}
    }
    Ok(Applied::Done)
}
