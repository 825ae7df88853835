//! The commands that protocols give a client session.

use std::ops::Range;

use bytes::Bytes;
use ferrymq_jms::{
    Address, Broker, ConsumerId, Destination, DetachReason, Enlistment, IncomingMessage, Kind,
    MessageId, Outcome, PeerChannel, QueueSettings, Refusal, RequestId, Subscribe,
    SubscriptionName, Tag, TransactionId,
};

use super::ClientSession;
use super::batch::Send;
use super::context::SessionContext;
use super::producer::{Command, SendAdmission};
use super::settlements::Settlement;
use crate::transactions::TRANSACTION_SIZE;
use crate::{names, quotas, schedules};

/// The memory for a temporary topic's name and its entries in the registry and the session.
const TEMPORARY_TOPIC_SIZE: usize = 256;

impl Broker for ClientSession {
    fn greet(&mut self, product: Option<&str>) -> Result<(), Refusal> {
        self.context.identity.greet(product)
    }

    fn identify(&mut self, client_id: &str, sole: bool) -> Result<(), Refusal> {
        let SessionContext { router, identity, .. } = &mut self.context;
        names::check_name(&router.settings.limits, "a client id", client_id)?;
        identity.claim_client_id(&router.client_ids, client_id.into(), sole)
    }

    fn make_refusals_fatal(&mut self) {
        self.context.requests.make_refusals_fatal();
    }

    fn resolve(&mut self, address: &str, hint: Option<Kind>) -> Result<Address, Refusal> {
        names::resolve_with_options(&self.context.router, address, hint)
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
        let SessionContext { router, effects, identity, .. } = &mut self.context;
        identity.user()?;
        let (limit, what) =
            (router.settings.limits.subscriptions, "temporary destinations on a connection");
        quotas::check_quota(self.temporaries.len(), limit, what, "subscriptions")?;
        quotas::check_new_destination(router, effects)?;
        let temporary = router.queues.create_temporary(
            &mut router.change(effects),
            kind,
            identity.connection(),
        );
        // A temporary queue holds its own permits.
        let permits = kind.is_topic().then(|| {
            let quota = effects.tenant.as_ref().map(|tenant| tenant.add_destination());
            effects.created += 1;
            (router.resources.metadata().charge(TEMPORARY_TOPIC_SIZE), quota)
        });
        self.temporaries.insert(temporary.clone(), permits);
        Ok(temporary)
    }

    fn delete_temporary(&mut self, destination: &Destination) {
        self.flush();
        if self.temporaries.remove(destination).is_some() {
            let mut change = self.context.change();
            change.router.queues.delete_temporary(&mut change, destination);
        }
    }

    fn send(
        &mut self,
        to: &Address,
        incoming: IncomingMessage,
        transaction: Option<TransactionId>,
    ) -> RequestId {
        let mut send = self.producer.new_send(incoming, transaction, &self.context.router);
        if let Some(Err(unknown)) = transaction.map(|id| self.transactions.check_open(id)) {
            return submit(self, Command::Refuse(unknown));
        }
        let mut prepared = names::declare_options(self, to);
        if send.incoming.headers.has_schedule {
            prepared = prepared.and_then(|()| prepare_schedule(&self.context, to, &mut send));
        }
        if let Err(refusal) = prepared {
            if let Some(transaction) = transaction {
                self.context.router.transactions.fail(transaction, &refusal);
            }
            return submit(self, Command::Refuse(refusal));
        }
        self.producer.send(&mut self.context, to, send)
    }

    fn barrier(&mut self) -> RequestId {
        self.context.requests.issue_id()
    }

    fn subscribe(&mut self, request: Subscribe) -> Result<ConsumerId, Refusal> {
        self.flush();
        let request = request.with_address_options(&self.context.router.settings.limits)?;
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
        self.context.identity.user()?;
        let limit = self.context.router.settings.limits.transactions;
        if self.transactions.len() >= limit {
            // Some of the transactions may only be waiting for a flush to commit.
            self.flush();
        }
        let what = "open transactions on a connection";
        quotas::check_quota(self.transactions.len(), limit, what, "transactions")?;
        let (router, held) = (&self.context.router, self.transactions.len() * TRANSACTION_SIZE);
        router.resources.check_connection_metadata(held, TRANSACTION_SIZE)?;
        Ok(self.transactions.begin(router))
    }

    fn commit(&mut self, transaction: TransactionId) -> RequestId {
        let ended = self.transactions.end(transaction);
        submit(self, ended.map_or_else(Command::Refuse, |()| Command::Commit(transaction)))
    }

    fn rollback(&mut self, transaction: TransactionId) -> Result<(), Refusal> {
        self.transactions.end(transaction)?;
        self.flush();
        self.roll_back_transaction(transaction);
        Ok(())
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
        link.receive(batch, memory, &mut self.context.effects)
    }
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
fn submit(session: &mut ClientSession, command: Command) -> RequestId {
    let is_first = session.producer.first_waiting().is_none();
    let request_id = session.producer.enqueue(&mut session.context, command);
    if is_first {
        session.run_pending(SendAdmission::IfRoom);
    }
    request_id
}
