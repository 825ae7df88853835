//! The commands that protocols give a client session.

use std::ops::Range;

use bytes::Bytes;
use ferrymq_jms::{
    Address, Broker, Condition, ConsumerId, Destination, DetachReason, Enlistment, IncomingMessage,
    Kind, MessageId, Outcome, PeerChannel, QueueSettings, Refusal, RequestId, SendId, Subscribe,
    SubscriptionName, Tag, TransactionId, XaResource,
};

use super::ClientSession;
use super::batch::Send;
use super::context::SessionContext;
use super::producer::{Command, Commit, SendAdmission};
use super::settlements::Settlement;
use crate::transactions::TRANSACTION_SIZE;
use crate::{names, quotas, schedules, temporaries};

impl Broker for ClientSession {
    fn greet(&mut self, product: Option<&str>) -> Result<(), Refusal> {
        self.context.identity.greet(product)
    }

    fn identify(&mut self, client_id: &str, sole: bool) -> Result<(), Refusal> {
        let SessionContext { router, identity, .. } = &mut self.context;
        names::check_name(&router.settings.limits(), "a client id", client_id)?;
        identity.claim_client_id(&router.client_ids, client_id.into(), sole)
    }

    fn release(&mut self) {
        self.give_up_all(DetachReason::Unsure, true);
        self.claim.iter_mut().for_each(|claim| claim.forget_history(&self.context));
    }

    fn make_refusals_fatal(&mut self) {
        self.context.requests.make_refusals_fatal();
    }

    fn resolve(&mut self, address: &str, hint: Option<Kind>) -> Result<Address, Refusal> {
        names::resolve_with_options(&self.context.router, address, hint)
    }

    #[inline]
    fn naming_version(&self) -> u64 {
        self.context.router.settings.version()
    }

    fn prefer_existing_queues(&mut self, topics: &Address) -> Option<Address> {
        names::prefer_existing_queues(&self.context.router, topics)
    }

    fn check_target(&mut self, to: &Address) -> Result<(), Refusal> {
        names::declare_options(self, to)?;
        self.producer.check_target(&mut self.context, to)
    }

    fn declare(&mut self, to: &Address, settings: &QueueSettings) -> Result<(), Refusal> {
        self.declare_all(to.targets(), settings)
    }

    fn create_temporary(&mut self, kind: Kind) -> Result<Destination, Refusal> {
        let name = temporaries::random_name(&self.context.router, kind);
        self.temporaries.create(&mut self.context, &name).map(|()| name)
    }

    fn create_named_temporary(&mut self, name: &Destination) -> Result<(), Refusal> {
        let router = &self.context.router;
        let is_own = self.claim.as_ref().is_some_and(|claim| claim.covers(name.name()))
            && router.network.check_is_local(router, name).is_ok();
        if !is_own || !name.kind().is_temporary() || name.is_pattern() {
            let reason =
                format!("{name} is not a temporary destination named after this connection");
            return Err(Condition::Forbidden.because(reason));
        }
        self.claim.iter().for_each(|claim| claim.reserve(&self.context));
        self.temporaries.create(&mut self.context, name)
    }

    fn watch_temporaries(&mut self) {
        if self.context.identity.user().is_ok() {
            self.temporaries.start_watch(&mut self.context, self.consumers.mailbox());
        }
    }

    fn reveal_temporary(&mut self, name: &Destination) -> bool {
        let (router, watch) = (&self.context.router, self.temporaries.watch());
        watch.is_some_and(|watch| router.temporaries.reveal(router, name, self.id(), watch))
    }

    fn local_name<'a>(&self, destination: &'a Destination) -> &'a str {
        self.context.router.network.local_name(destination)
    }

    fn delete_temporary(&mut self, destination: &Destination) {
        self.flush();
        self.temporaries.delete(&mut self.context, destination);
    }

    fn send(
        &mut self,
        to: &Address,
        incoming: IncomingMessage,
        transaction: Option<TransactionId>,
    ) -> RequestId {
        let send = self.producer.new_send(incoming, transaction, &self.context.router);
        submit_send(self, to, send)
    }

    fn send_once(&mut self, to: &Address, incoming: IncomingMessage, id: SendId) -> RequestId {
        let mut send = self.producer.new_send(incoming, None, &self.context.router);
        send.id = self.claim.as_mut().map(|claim| claim.duplicate_id(&self.context, id).into());
        submit_send(self, to, send)
    }

    fn barrier(&mut self) -> RequestId {
        self.context.requests.issue_id()
    }

    fn subscribe(&mut self, request: Subscribe) -> Result<ConsumerId, Refusal> {
        self.flush();
        let request = request.with_address_options(&self.context.router.settings.limits())?;
        self.consumers.add(&mut self.context, request)
    }

    fn grant(&mut self, consumer: ConsumerId, credit: u32, drain: bool) {
        // A drain must see the messages that were sent or released before it.
        self.flush();
        self.consumers.grant(&mut self.context, consumer, credit, drain);
    }

    fn find_delivery(&mut self, consumer: ConsumerId, message: MessageId) -> Option<Tag> {
        self.flush();
        self.consumers.find_delivery(consumer, message)
    }

    fn settle(
        &mut self,
        consumer: ConsumerId,
        tags: Range<Tag>,
        outcome: Outcome,
        enlistment: Option<Enlistment>,
    ) -> Result<(), Refusal> {
        if let Some(Enlistment { transaction, .. }) = enlistment {
            self.transactions.check_open(transaction)?;
        }
        self.context.requests.record_ack();
        let next_request = self.context.requests.next_id();
        self.settlements.add(Settlement { consumer, tags, outcome, enlistment, next_request });
        Ok(())
    }

    fn unsubscribe(&mut self, consumer: ConsumerId, reason: DetachReason) {
        self.flush();
        self.consumers.detach(&mut self.context, consumer, reason, true);
    }

    fn find_durable(&mut self, name: &SubscriptionName) -> Result<Subscribe, Refusal> {
        self.context.router.subscriptions.find_durable(name, self.context.identity.user()?)
    }

    fn delete_durable(&mut self, name: &SubscriptionName) -> Result<(), Refusal> {
        self.flush();
        let SessionContext { router, effects, identity, .. } = &mut self.context;
        router.subscriptions.delete_durable(&mut router.change(effects), name, identity.user()?)
    }

    fn begin(&mut self) -> Result<TransactionId, Refusal> {
        check_new_transaction(self)?;
        Ok(self.transactions.begin(&self.context.router))
    }

    fn commit(&mut self, transaction: TransactionId) -> RequestId {
        let ended = self.transactions.end(transaction);
        submit(
            self,
            ended.map_or_else(Command::Refuse, |()| Command::Commit(Commit::Local(transaction))),
        )
    }

    fn rollback(&mut self, transaction: TransactionId) -> Result<(), Refusal> {
        self.transactions.end(transaction)?;
        self.flush();
        self.roll_back_transaction(transaction);
        Ok(())
    }

    fn fail(&mut self, transaction: TransactionId, cause: &Refusal) {
        if self.transactions.check_open(transaction).is_ok() {
            self.context.router.transactions.fail(transaction, cause);
        }
    }

    fn xa(&mut self) -> Result<&mut dyn XaResource, Refusal> {
        self.context.identity.user()?;
        Ok(self)
    }

    fn peer_channel(&mut self) -> Result<&mut dyn PeerChannel, Refusal> {
        Ok(self)
    }
}

impl PeerChannel for ClientSession {
    fn open(&mut self) -> Result<(), Refusal> {
        let info = self.context.identity.connection_info();
        self.link_to_node(info.map(|info| info.origin.peer.ip()), None)
    }

    fn receive(&mut self, batch: &Bytes) -> Result<(), Refusal> {
        let Some(link) = &mut self.peer_link else { return Ok(()) };
        let memory = self.producer.memory_for(batch, &self.context.router);
        let effects = &mut self.context.effects;
        link.receive(batch, memory, effects)
            .inspect_err(|why| link.record_refusal(why, effects.now.wall))
    }
}

/// Checks that the session may begin or join one more transaction.
pub(super) fn check_new_transaction(session: &mut ClientSession) -> Result<(), Refusal> {
    session.context.identity.user()?;
    let limit = session.context.router.settings.limits().transactions;
    if session.transactions.len() >= limit {
        // Some of the transactions may only be waiting for a flush to commit.
        session.flush();
    }
    let (count, what) = (session.transactions.len(), "open transactions on a connection");
    quotas::check_quota(count, limit, what, "transactions")?;
    let resources = &session.context.router.resources;
    resources.check_connection_metadata(count * TRANSACTION_SIZE, TRANSACTION_SIZE)
}

#[inline(always)]
fn submit_send(session: &mut ClientSession, to: &Address, mut send: Send) -> RequestId {
    let transaction = send.transaction;
    if let Some(Err(unknown)) = transaction.map(|id| session.transactions.check_open(id)) {
        return submit(session, Command::Refuse(unknown));
    }
    let mut prepared = names::declare_options(session, to);
    if send.incoming.headers.has_schedule {
        prepared = prepared.and_then(|()| prepare_schedule(&session.context, to, &mut send));
    }
    if let Err(refusal) = prepared {
        transaction.inspect(|transaction| session.fail(*transaction, &refusal));
        return submit(session, Command::Refuse(refusal));
    }
    session.producer.send(&mut session.context, to, send)
}

/// Makes a send start the schedule that it asks for. A message from a bridge starts none, because the
/// other broker has already decided when to deliver it.
#[cold]
fn prepare_schedule(
    SessionContext { router, effects, identity, .. }: &SessionContext,
    to: &Address,
    send: &mut Send,
) -> Result<(), Refusal> {
    send.incoming.headers.has_schedule =
        !identity.is_bridge() && schedules::prepare(router, effects, to, &mut send.incoming)?;
    if send.incoming.headers.has_schedule {
        // The bytes have been copied out of their buffer, and count as metadata now.
        send.memory = router.memory().permit(0);
    }
    Ok(())
}

/// Carries out a commit or a refusal at once, unless a send before it is waiting.
pub(super) fn submit(session: &mut ClientSession, command: Command) -> RequestId {
    let is_first = session.producer.first_waiting().is_none();
    let request_id = session.producer.enqueue(&mut session.context, command);
    if is_first {
        session.run_pending(SendAdmission::IfRoom);
    }
    request_id
}
