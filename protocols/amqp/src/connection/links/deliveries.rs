//! Passes the router's deliveries to the client's consumers, and their outcomes back.

use std::vec::Drain;

use ferrymq_jms::{self as jms, Condition, ConsumerId, Context, Delivery, Refusal};

use super::Links;
use crate::codec::{DeliveryState, Error, condition};
use crate::connection::disposition::{self, Applied};
use crate::transport::{LinkId, SentDeliveries};

impl Links {
    #[inline]
    pub(crate) fn on_deliveries(
        &mut self,
        context: &mut Context<'_>,
        first: Delivery,
        later: &mut Drain<'_, jms::Event>,
    ) {
        if let Some(link) = self.consumers.deliver(context, &mut self.transport, first, later) {
            self.send_buffered(context, link);
        }
    }

    /// Sends a consumer's buffered deliveries, and updates its credit in the router.
    pub(super) fn send_buffered(&mut self, context: &mut Context<'_>, link: LinkId) {
        let paused = self.pending.is_full();
        if let Err(error) = self.consumers.send_buffered(context, &mut self.transport, link, paused)
        {
            self.fail_link(context, link, error);
        }
    }

    pub(crate) fn resume_stalled_consumers(&mut self, context: &mut Context<'_>) {
        for link in self.consumers.take_stalled() {
            self.send_buffered(context, link);
        }
    }

    pub(crate) fn on_drained(&mut self, context: &mut Context<'_>, consumer: ConsumerId) {
        let Some(link) = self.consumers.link_of(consumer) else { return };
        if self.consumers.has_sent_all(link) {
            self.transport.finish_drain(link, context.output);
        }
        // If the event answered an older drain, the router and the link now disagree on the credit.
        self.send_buffered(context, link);
    }

    pub(crate) fn on_cancelled(&mut self, context: &mut Context<'_>, id: ConsumerId, why: Refusal) {
        let Some(link) = self.consumers.link_of(id) else { return };
        let error = match why.condition {
            Condition::Gone => Error::new(condition::RESOURCE_DELETED, why.reason),
            _ => why.into(),
        };
        self.fail_link(context, link, error);
    }

    #[inline]
    pub(crate) fn on_disposition(
        &mut self,
        context: &mut Context<'_>,
        sent: SentDeliveries,
        state: Option<DeliveryState>,
        settled: bool,
    ) {
        let link = sent.link;
        let Self { consumers, transactions, pending, replies, endpoints, .. } = self;
        let consumer = consumers.get(link);
        let queue = |request_id, reply| replies.push(endpoints, request_id, reply);
        match disposition::apply(
            context,
            consumer,
            transactions,
            pending,
            (sent, state, settled),
            queue,
        ) {
            Ok(Applied::AwaitingDisk) if pending.is_full() => self.send_buffered(context, link),
            // A detached link cannot be sent the error, but the commit will report the same
            // refusal.
            Err(refusal) if consumer.is_some() => self.fail_link(context, link, refusal.into()),
            _ => {}
        }
    }
}
