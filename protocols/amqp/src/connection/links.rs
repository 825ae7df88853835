//! Coordinates the links of a connection. Each method handles one frame from the client or one
//! event from the router, and replies in the order that the client expects.

use std::vec::Drain;

use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{
    self as jms, AddressCache, CloseReason, Condition, ConsumerId, Context, Delivery, DetachReason,
    Limits, Refusal, RequestId, TransactionId,
};
use tracing::warn;

use super::attach::{self, AttachResult};
use super::client::ClientInfo;
use super::consumer::Consumers;
use super::disposition::{self, Applied};
use super::endpoint::{Endpoint, Endpoints, LinkKind};
use super::pending::PendingOutcomes;
use super::reply::{Reply, ReplyQueue};
use super::stage::Stage;
use super::transactions::{ControlResult, Transactions, wire_id};
use crate::codec::{Attach, DeliveryState, Error, Outcome, TxnId, condition};
use crate::message::Renderer;
use crate::transport::{
    IncomingDelivery, LinkId, ReceivedDeliveries, SentDeliveries, SessionId, Transport,
};

/// The links of one connection, with the transport that carries them.
#[derive(Debug)]
pub(super) struct Links {
    pub(super) transport: Transport,
    pub(super) stage: Stage,
    client: ClientInfo,
    endpoints: Endpoints,
    consumers: Consumers,
    transactions: Transactions,
    pending: PendingOutcomes,
    replies: ReplyQueue,
    /// The resolved addresses of anonymous producers.
    addresses: AddressCache,
}

impl HeapSize for Links {
    fn heap_size(&self) -> usize {
        let stage = match &self.stage {
            Stage::Handshake(None) | Stage::Open => 0,
            Stage::Handshake(Some(_)) => self.client.limits.login_size,
            Stage::Closing(reason, error) => reason.heap_size() + error.heap_size(),
            Stage::Closed(reason) => reason.heap_size(),
        };
        stage
            + self.transport.heap_size()
            + self.client.id.heap_size()
            + self.endpoints.heap_size()
            + self.consumers.heap_size()
            + self.transactions.heap_size()
            + self.pending.heap_size()
            + self.replies.heap_size()
            + self.addresses.heap_size()
    }
}

impl Links {
    pub(super) fn new(transport: Transport, limits: Limits) -> Self {
        Self {
            transport,
            stage: Stage::Handshake(None),
            client: ClientInfo { id: Box::default(), is_qpid_jms: false, limits },
            endpoints: Endpoints::default(),
            consumers: Consumers::default(),
            transactions: Transactions::default(),
            pending: PendingOutcomes::default(),
            replies: ReplyQueue::default(),
            addresses: AddressCache::default(),
        }
    }

    pub(super) fn limits(&self) -> Limits {
        self.client.limits
    }

    pub(super) fn withholds_messages(&self) -> bool {
        self.consumers.withholds_messages()
    }

    /// Records the identity from the client's open frame.
    pub(super) fn set_client(&mut self, id: &str, is_qpid_jms: bool) {
        (self.client.id, self.client.is_qpid_jms) = (id.into(), is_qpid_jms);
        if is_qpid_jms {
            self.consumers.renderer = Renderer::joining_bodies();
        }
    }

    pub(super) fn on_attach(&mut self, context: &mut Context<'_>, link: LinkId, attach: Attach) {
        let name = attach::link_name(&self.client, &attach);
        let previous = name.clone().ok().and_then(|name| self.endpoints.claim_name(name, link));
        // Clients find links by name, so the old link's detach must come before this answer.
        let wait = previous.is_some_and(|previous| self.steal(context, previous));
        let AttachResult { endpoint, consumer, answer, durable } =
            attach::decide(&self.client, context.broker, &self.transport, name, attach);
        self.endpoints.insert(link, endpoint);
        if let Some(consumer) = consumer {
            self.consumers.insert(link, consumer);
        }
        self.reply(context, wait || durable, Reply::Attach(link, Box::new(answer)));
    }

    /// Closes a link whose name a new link has taken (section 2.6.1). Returns whether its detach is
    /// still waiting to be written.
    fn steal(&mut self, context: &mut Context<'_>, link: LinkId) -> bool {
        if self.endpoints.is_active(link) {
            let error = Error::new(condition::STOLEN, "another link of the same name has attached");
            self.fail_link(context, link, error);
        }
        self.endpoints.get(link).is_some()
    }

    /// Handles a change in a link's credit.
    pub(super) fn on_flow(&mut self, context: &mut Context<'_>, link: LinkId) {
        match self.endpoints.get_mut(link).map(|endpoint| &mut endpoint.kind) {
            Some(LinkKind::Consumer) => self.send_buffered(context, link),
            Some(LinkKind::Producer(_) | LinkKind::Coordinator) => {
                self.endpoints.replenish_credit(&mut self.transport, link, context.output);
            }
            Some(LinkKind::Lookup(_)) if self.transport.credit(link) > 0 => {
                self.recover(context, link)
            }
            _ => self.transport.finish_drain(link, context.output),
        }
    }

    /// Turns a link that has looked up its durable subscription into a consumer.
    fn recover(&mut self, context: &mut Context<'_>, link: LinkId) {
        let Some(Endpoint { kind, .. }) = self.endpoints.get_mut(link) else { return };
        let LinkKind::Lookup(lookup) = kind else { return };
        match lookup.subscribe(context.broker) {
            Ok(consumer) => {
                *kind = LinkKind::Consumer;
                self.consumers.insert(link, consumer);
                self.send_buffered(context, link);
            }
            Err(refusal) => self.fail_link(context, link, refusal.into()),
        }
    }

    pub(super) fn on_detach(
        &mut self,
        context: &mut Context<'_>,
        link: LinkId,
        closed: bool,
        reason: DetachReason,
    ) {
        if !self.endpoints.is_active(link) {
            return;
        }
        // Closing a link deletes its durable subscription, unless other links still share it. A
        // link that is closed with an error, such as an unreadable message, keeps its subscription.
        let unsubscribes = closed && reason == DetachReason::Clean;
        let durable = self.consumers.get(link).and_then(|consumer| consumer.durable.clone());
        let (deleted, error) = match (self.deactivate(context, link, reason), durable) {
            (LinkKind::Lookup(lookup), _) if unsubscribes => {
                (true, context.broker.delete_durable(&lookup.name).err())
            }
            (_, Some(name)) if unsubscribes => (context.broker.delete_durable(&name).is_ok(), None),
            _ => (false, None),
        };
        let wait = deleted || self.endpoints.has_pending_replies(link);
        let error = error.map(|refusal| Box::new(refusal.into()));
        self.reply(context, wait, Reply::Detach { link, closed, error });
    }

    /// Closes a link with an error. If a detach, end or close is already waiting, it gets the
    /// error.
    pub(super) fn fail_link(&mut self, context: &mut Context<'_>, link: LinkId, error: Error) {
        let Some(endpoint) = self.endpoints.get_mut(link) else { return };
        if let Stage::Closing(_, close_error) = &mut self.stage {
            close_error.get_or_insert(error);
        } else if endpoint.detaching {
            self.endpoints.set_late_error(link, error);
        } else {
            warn!(client = ?self.client.id, "closed a link: {error}");
            if let LinkKind::Producer(_) = self.deactivate(context, link, DetachReason::Unsure) {
                self.transactions.on_producer_failed(link, &error);
            }
            let detach = Reply::Detach { link, closed: true, error: Some(Box::new(error)) };
            self.reply(context, self.endpoints.has_pending_replies(link), detach);
        }
    }

    pub(super) fn on_end(
        &mut self,
        context: &mut Context<'_>,
        session: SessionId,
        links: &[LinkId],
        reason: DetachReason,
    ) {
        let mut wait = false;
        for link in links {
            self.deactivate(context, *link, reason);
            wait |= self.endpoints.has_pending_replies(*link);
        }
        self.reply(context, wait, Reply::End(session, links.into()));
    }

    /// Unsubscribes all consumers, and sends our close frame after all pending replies.
    pub(super) fn start_closing(
        &mut self,
        context: &mut Context<'_>,
        reason: CloseReason,
        error: Option<Error>,
        detach_reason: DetachReason,
    ) {
        // The answer to a client's close confirms all that it sent, acknowledgements included.
        let wait = !self.replies.is_empty() || matches!(reason, CloseReason::ClientClosed(_));
        self.stage = Stage::Closing(reason, error);
        for link in self.consumers.links() {
            self.deactivate(context, link, detach_reason);
        }
        self.reply(context, wait, Reply::Close);
    }

    /// Releases what a link holds in the router, and returns the kind that the link had.
    fn deactivate(
        &mut self,
        context: &mut Context<'_>,
        link: LinkId,
        reason: DetachReason,
    ) -> LinkKind {
        let Some(endpoint) = self.endpoints.get_mut(link) else { return LinkKind::Inactive };
        endpoint.detaching = true;
        match endpoint.kind {
            LinkKind::Consumer => self.consumers.remove(context, link, reason),
            LinkKind::Coordinator => {
                self.transactions.roll_back_all_of(
                    context,
                    &mut self.transport,
                    &mut self.pending,
                    link,
                );
            }
            LinkKind::Producer(_) | LinkKind::Lookup(_) | LinkKind::Inactive => {}
        }
        if let Some(temporary) = endpoint.temporary.take() {
            context.broker.delete_temporary(&temporary);
        }
        std::mem::take(&mut endpoint.kind)
    }

    /// Handles a message from the client. `discarded` says why the spool could not keep it.
    #[inline(always)]
    pub(super) fn on_message(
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
    fn finish_send(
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

    pub(super) fn on_work_dropped(&mut self, transaction: TxnId) {
        self.transactions.on_work_dropped(transaction);
    }

    #[inline]
    pub(super) fn on_deliveries(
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
    fn send_buffered(&mut self, context: &mut Context<'_>, link: LinkId) {
        let paused = self.pending.is_full();
        if let Err(error) = self.consumers.send_buffered(context, &mut self.transport, link, paused)
        {
            self.fail_link(context, link, error);
        }
    }

    pub(super) fn resume_stalled_consumers(&mut self, context: &mut Context<'_>) {
        for link in self.consumers.take_stalled() {
            self.send_buffered(context, link);
        }
    }

    pub(super) fn on_drained(&mut self, context: &mut Context<'_>, consumer: ConsumerId) {
        let Some(link) = self.consumers.link_of(consumer) else { return };
        if self.consumers.has_sent_all(link) {
            self.transport.finish_drain(link, context.output);
        }
        // If the event answered an older drain, the router and the link now disagree on the credit.
        self.send_buffered(context, link);
    }

    pub(super) fn on_cancelled(&mut self, context: &mut Context<'_>, id: ConsumerId, why: Refusal) {
        let Some(link) = self.consumers.link_of(id) else { return };
        let error = match why.condition {
            Condition::Gone => Error::new(condition::RESOURCE_DELETED, why.reason),
            _ => why.into(),
        };
        self.fail_link(context, link, error);
    }

    #[inline]
    pub(super) fn on_disposition(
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

    /// Sends a reply now or, with `wait`, once all earlier requests have taken effect and are on
    /// disk.
    fn reply(&mut self, context: &mut Context<'_>, wait: bool, reply: Reply) {
        if wait {
            self.replies.push(&mut self.endpoints, context.broker.barrier(), reply);
        } else {
            self.send_reply(context, reply, None);
        }
    }

    pub(super) fn on_confirmed(&mut self, context: &mut Context<'_>, request_id: RequestId) {
        while let Some(reply) = self.replies.pop(&mut self.endpoints, request_id) {
            self.send_reply(context, reply, None);
        }
        self.replies.trim();
    }

    /// Reports a refused request. All earlier ones are confirmed, so its reply is first in the
    /// queue.
    pub(super) fn on_refused(
        &mut self,
        context: &mut Context<'_>,
        request_id: RequestId,
        why: Refusal,
    ) {
        if let Some(reply) = self.replies.pop(&mut self.endpoints, request_id) {
            self.send_reply(context, reply, Some(why));
        }
    }

    #[inline]
    fn send_reply(&mut self, context: &mut Context<'_>, reply: Reply, refusal: Option<Refusal>) {
        match reply {
            Reply::Send(delivery, transaction) => {
                self.finish_send(context, delivery, transaction, refusal);
            }
            Reply::Commit(delivery, transaction) => {
                let Self { transactions, transport, pending, .. } = self;
                transactions.finish_commit(
                    context,
                    transport,
                    pending,
                    transaction,
                    refusal.is_none(),
                );
                // Whatever the cause, the client must learn that nothing took effect.
                let refusal = refusal.map(|why| Condition::RolledBack.because(why.reason));
                self.finish_send(context, delivery, None, refusal);
            }
            Reply::Settle(settle) => {
                let (sent, outcome) = *settle;
                let was_full = self.pending.is_full();
                self.pending.remove(&sent);
                self.transport.settle_sent(&sent, &outcome.into(), context.output);
                if was_full && !self.pending.is_full() {
                    self.resume_stalled_consumers(context);
                }
            }
            Reply::Attach(link, answer) => {
                let (attach, error) = *answer;
                self.transport.answer_attach(link, attach, context.output);
                if error.is_some() {
                    self.endpoints.remove(link);
                    self.transport.detach(link, true, error, context.output);
                } else {
                    self.on_flow(context, link);
                }
            }
            Reply::Detach { link, closed, error } => {
                let error = error.map(|error| *error).or(self.endpoints.remove(link));
                self.transport.detach(link, closed || error.is_some(), error, context.output);
            }
            Reply::End(session, links) => {
                let error = links.iter().filter_map(|link| self.endpoints.remove(*link)).last();
                self.transport.end(session, error, context.output);
            }
            Reply::Close => {
                if let Stage::Closing(reason, error) = &mut self.stage {
                    self.transport.close(error.take(), context.output);
                    self.stage = Stage::Closed(reason.clone());
                }
            }
        }
    }
}
