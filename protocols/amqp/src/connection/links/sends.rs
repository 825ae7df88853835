//! Passes the client's messages to the router or the transaction coordinator, and reports their
//! outcomes.

use ferrymq_jms::{Condition, Context, Refusal, TransactionId};

use super::Links;
use crate::codec::{DeliveryState, Outcome, TxnId};
use crate::connection::endpoint::{Endpoint, LinkKind};
use crate::connection::reply::Reply;
use crate::connection::transactions::{ControlResult, wire_id};
use crate::transport::{IncomingDelivery, ReceivedDeliveries};

impl Links {
    /// Handles a message from the client. `discarded` says why the spool could not keep it.
    #[inline(always)]
    pub(crate) fn on_message(
        &mut self,
        context: &mut Context<'_>,
        incoming: IncomingDelivery,
        discarded: Option<Box<Refusal>>,
    ) {
        let delivery = incoming.delivery;
        let transaction =
            match incoming.transaction.as_deref().map(|id| self.transactions.find_open(*id)) {
                Some(Err(refusal)) => {
                    return self.finish_send(context, delivery, None, Some(refusal));
                }
                Some(Ok(transaction)) => Some(transaction),
                None => None,
            };
        let routed = match discarded {
            Some(why) => Err(*why),
            None => self.route(context, incoming, transaction),
        };
        if let Err(refusal) = routed {
            // As in the router, a reply to a requester that has left does not fail the transaction.
            if let Some(transaction) = transaction.filter(|_| refusal.condition != Condition::Gone)
            {
                self.transactions
                    .set_rollback_only(transaction, &format!("a send failed: {refusal}"));
            }
            self.finish_send(context, delivery, transaction, Some(refusal));
        }
    }

    /// Passes a message to its link's producer or to the transaction coordinator.
    #[inline(always)]
    fn route(
        &mut self,
        context: &mut Context<'_>,
        IncomingDelivery { delivery, format, payload, .. }: IncomingDelivery,
        transaction: Option<TransactionId>,
    ) -> Result<(), Refusal> {
        if format != 0 {
            return Err(Condition::Unsupported.because(format!("unknown message-format {format}")));
        }
        match self.endpoints.get_mut(delivery.link) {
            Some(Endpoint { kind: LinkKind::Producer(producer), pending_replies, .. }) => {
                let (limits, addresses) = (&self.client.limits, &mut self.addresses);
                let request_id = producer.send(context, limits, addresses, payload, transaction)?;
                *pending_replies += 1;
                self.replies.push_send(request_id, delivery, transaction);
            }
            Some(Endpoint { kind: LinkKind::Coordinator, .. }) => {
                let Self { transactions, transport, pending, .. } = self;
                match transactions.on_control(context, transport, pending, delivery, &payload)? {
                    ControlResult::Done(outcome) => {
                        transport.settle(delivery, outcome.into(), context.output);
                        self.endpoints.replenish_credit(transport, delivery.link, context.output);
                    }
                    ControlResult::Committing(request_id, id) => self.replies.push(
                        &mut self.endpoints,
                        request_id,
                        Reply::Commit(delivery, id),
                    ),
                }
            }
            _ => return Err(Condition::NotFound.because("the link is closing")),
        }
        Ok(())
    }

    /// Sends the outcome of the client's deliveries: accepted, unless there is a `refusal`.
    #[inline]
    pub(super) fn finish_send(
        &mut self,
        context: &mut Context<'_>,
        delivery: ReceivedDeliveries,
        transaction: Option<TransactionId>,
        refusal: Option<Refusal>,
    ) {
        let outcome = match refusal {
            None => Outcome::Accepted,
            // This producer cannot be sent a rejection, so only a link error reports the loss.
            Some(why) if delivery.settled || !self.endpoints.supports_rejected(delivery.link) => {
                return self.fail_link(context, delivery.link, why.into());
            }
            Some(why) => self.endpoints.reject(&self.client, delivery.link, why),
        };
        let state = match transaction {
            Some(id) => DeliveryState::Transactional(wire_id(id), Some(outcome)),
            None => outcome.into(),
        };
        self.transport.settle(delivery, state, context.output);
        self.endpoints.replenish_credit(&mut self.transport, delivery.link, context.output);
    }

    pub(crate) fn on_work_dropped(&mut self, transaction: TxnId) {
        self.transactions.on_work_dropped(transaction);
    }
}
