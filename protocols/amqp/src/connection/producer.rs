//! Links on which the peer sends.

use ferrymq_jms::{Address, Condition, Context, Refusal, TransactionId};
use tracing::warn;

use super::Connection;
use super::address::resolve;
use super::attach::{Endpoint, Purpose};
use super::coordinator::{self, wire_id};
use super::reply::owe_outcome;
use crate::codec::{DeliveryState, Error, Outcome, condition};
use crate::message::Inspection;
use crate::transport::{Incoming, LinkId, Received};

/// A producer's credit covers about this many bytes of unconfirmed messages like its recent ones.
const WINDOW_BYTES: usize = 8 << 20;
/// The bounds on that credit, in messages.
const WINDOW: (usize, usize) = (2, 16_384);
/// The size that we expect of a new producer's messages.
const FIRST_GUESS: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Producer {
    /// With none, each message names its own.
    to: Option<Address>,
    /// The largest recent message. It rises at once, and falls slowly.
    message_size: usize,
}

impl Producer {
    pub(super) fn new(to: Option<Address>) -> Self {
        Self { to, message_size: FIRST_GUESS }
    }

    #[inline]
    fn window(&self) -> u32 {
        match self.message_size {
            size if size <= WINDOW_BYTES / WINDOW.1 => WINDOW.1 as u32,
            size => (WINDOW_BYTES / size).max(WINDOW.0) as u32,
        }
    }
}

impl Connection {
    /// Routes a message, unless the spool has `discarded` it.
    #[inline(always)]
    pub(super) fn on_message(
        &mut self,
        context: &mut Context<'_>,
        incoming: Incoming,
        discarded: Option<Box<Refusal>>,
    ) {
        let delivery = incoming.delivery;
        let transaction = match incoming.transaction.as_deref().map(|id| self.open_transaction(*id))
        {
            Some(Err(refusal)) => {
                return self.conclude_send(context, delivery, None, Some(refusal));
            }
            Some(Ok(transaction)) => Some(transaction),
            None => None,
        };
        let routed = match discarded {
            Some(why) => Err(*why),
            None => self.route(context, incoming, transaction),
        };
        if let Err(refusal) = routed {
            // As in the router, a reply to a requester that has left fails no transaction.
            if let Some(transaction) = transaction.filter(|_| refusal.condition != Condition::Gone)
            {
                self.doom(transaction, &format!("a send failed: {refusal}"));
            }
            self.conclude_send(context, delivery, transaction, Some(refusal));
        }
    }

    #[inline(always)]
    fn route(
        &mut self,
        context: &mut Context<'_>,
        Incoming { delivery, format, payload, .. }: Incoming,
        transaction: Option<TransactionId>,
    ) -> Result<(), Refusal> {
        if format != 0 {
            return Err(Condition::Unsupported.because(format!("unknown message-format {format}")));
        }
        let (producer, owed) = match self.endpoints.get_mut(&delivery.link) {
            Some(Endpoint { purpose: Purpose::Producer(producer), owed, .. }) => (producer, owed),
            Some(Endpoint { purpose: Purpose::Coordinator, .. }) => {
                return self.on_control(context, delivery, &payload);
            }
            _ => return Err(Condition::NotFound.because("the link is closing")),
        };
        let recent = producer.message_size;
        producer.message_size = payload.len().max(recent - recent / 8);
        let inspection = Inspection::of(&payload, &self.limits, context.now)?;
        inspection.check_new_send()?;
        let to = match &producer.to {
            Some(to) => to,
            None => {
                let nowhere = "neither the link nor the message's `to` names an address";
                let to = inspection.to().ok_or_else(|| Condition::Invalid.because(nowhere))?;
                let hint = inspection.to_kind;
                match self.addresses.get(to, hint) {
                    Some(known) => known,
                    None => self.addresses.insert(to, hint, resolve(context.broker, to, hint)?),
                }
            }
        };
        let request_id =
            context.broker.send(to, inspection.into_constructor()(payload), transaction);
        *owed += 1;
        owe_outcome(&mut self.replies, request_id, delivery, transaction);
        Ok(())
    }

    /// Tells a sender what became of its message.
    #[inline]
    pub(super) fn conclude_send(
        &mut self,
        context: &mut Context<'_>,
        delivery: Received,
        transaction: Option<TransactionId>,
        refusal: Option<Refusal>,
    ) {
        let outcome = match refusal {
            None => Outcome::Accepted,
            // No outcome can reach a sender that has settled, and silence would hide the loss.
            Some(why) if delivery.settled || !self.takes_rejections(delivery.link) => {
                return self.fail_link(context, delivery.link, why.into());
            }
            Some(why) => self.reject(delivery.link, why),
        };
        let state = match transaction {
            Some(id) => DeliveryState::Transactional(wire_id(id), Some(outcome)),
            None => outcome.into(),
        };
        self.transport.settle(delivery, state, context.output);
        self.replenish(context, delivery.link);
    }

    fn takes_rejections(&self, link: LinkId) -> bool {
        self.endpoints.get(&link).is_none_or(|endpoint| endpoint.takes_rejections)
    }

    #[cold]
    fn reject(&mut self, link: LinkId, why: Refusal) -> Outcome {
        if let Some(Endpoint { rejections, .. }) = self.endpoints.get_mut(&link) {
            *rejections += 1;
            // Ever more seldom, so that a sender cannot flood the log.
            if rejections.is_power_of_two() {
                warn!(client = ?self.client_id, rejections, "rejected a message: {why}");
            }
        }
        // Qpid JMS reports a commit that fails with the standard's own condition for a rollback as
        // in doubt, and one that fails with any other as rolled back.
        if self.is_qpid_jms && why.condition == Condition::RolledBack {
            return Outcome::rejected(Error::new(condition::PRECONDITION_FAILED, why.reason));
        }
        Outcome::rejected(why)
    }

    /// Tops up a sender's credit once half of its window is confirmed. Credit is never lowered,
    /// because not every client copes with that.
    #[inline]
    pub(super) fn replenish(&mut self, context: &mut Context<'_>, link: LinkId) {
        let Some(endpoint) = self.endpoints.get(&link) else { return };
        let window = match &endpoint.purpose {
            Purpose::Producer(producer) => producer.window(),
            Purpose::Coordinator => coordinator::WINDOW,
            _ => return,
        };
        if self.transport.credit(link).saturating_add(endpoint.owed) <= window / 2 {
            self.transport.grant(link, window - endpoint.owed, false, context.output);
        }
    }
}
