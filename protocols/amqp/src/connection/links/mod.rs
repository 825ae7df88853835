//! Coordinates the links of a connection. Each method handles one frame from the client or one
//! event from the router, and replies in the order that the client expects.
//!
//! This module attaches and detaches links. `sends` handles the client's messages, `deliveries`
//! handles its consumers' messages, and `replies` writes the answers that wait for the router.

mod deliveries;
mod replies;
mod sends;

use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{AddressCache, CloseReason, Context, DetachReason, Limits};
use tracing::warn;

use super::attach::{self, AttachResult};
use super::client::ClientInfo;
use super::consumer::Consumers;
use super::endpoint::{Endpoint, Endpoints, LinkKind};
use super::pending::PendingOutcomes;
use super::reply::{Reply, ReplyQueue};
use super::stage::Stage;
use super::transactions::Transactions;
use crate::codec::{Attach, Error, condition};
use crate::message::Renderer;
use crate::transport::{LinkId, SessionId, Transport};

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
    /// The addresses that were resolved for single messages.
    pub(super) addresses: AddressCache,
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
            self.consumers.renderer = Renderer::for_qpid_jms();
        }
    }

    pub(super) fn on_attach(&mut self, context: &mut Context<'_>, link: LinkId, attach: Attach) {
        let name = attach::link_name(&self.client, &attach);
        let previous = name.clone().ok().and_then(|name| self.endpoints.claim_name(name, link));
        // Clients find links by name, so the old link's detach must come before this answer.
        let wait = previous.is_some_and(|previous| self.steal(context, previous));
        let AttachResult { endpoint, consumer, answer, durable } =
            attach::decide(&self.client, context, &self.transport, name, attach);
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
}
