//! The commands, as protocols see them.

use std::ops::Range;

use bytes::Bytes;
use ferrymq_jms::{
    Address, Broker, ConsumerId, Destination, DetachReason, Enlistment, IncomingMessage, Kind,
    MessageId, Outcome, PeerChannel, Refusal, RequestId, Subscribe, SubscriptionName, Tag,
    TransactionId,
};

use super::ClientSession;
use super::consuming::Settlement;
use super::loading::Send;
use super::sending::Work;
use crate::quotas::check_quota;

impl Broker for ClientSession {
    fn greet(&mut self, product: Option<&str>) -> Result<(), Refusal> {
        self.introduce(product)
    }

    fn identify(&mut self, client_id: &str, sole: bool) -> Result<(), Refusal> {
        self.router.check_name("a client id", client_id)?;
        self.claim_client_id(client_id.into(), sole)
    }

    fn make_refusals_fatal(&mut self) {
        self.refusals_are_fatal = true;
    }

    fn resolve(&mut self, address: &str, hint: Option<Kind>) -> Result<Address, Refusal> {
        self.router.resolve(address, hint)
    }

    fn prefer_existing_queues(&mut self, topics: &Address) -> Option<Address> {
        self.router.prefer_existing_queues(topics)
    }

    fn check_target(&mut self, to: &Address) -> Result<(), Refusal> {
        let mut targets = to.targets().iter();
        targets.try_for_each(|it| self.routes.get(&self.router, it, &mut self.effects).map(drop))
    }

    fn create_temporary(&mut self, kind: Kind) -> Result<Destination, Refusal> {
        let limit = self.router.settings.limits.subscriptions;
        let what = "temporary destinations on a connection";
        check_quota(self.temporaries.len(), limit, what, "subscriptions")?;
        self.router.check_room_for_destination()?;
        let temporary = self.router.create_temporary(kind, self.connection, &self.effects);
        self.temporaries.insert(temporary.clone());
        Ok(temporary)
    }

    fn delete_temporary(&mut self, destination: &Destination) {
        self.flush();
        if self.temporaries.remove(destination) {
            self.router.delete_temporary(destination, &mut self.effects);
        }
    }

    fn send(
        &mut self,
        to: &Address,
        incoming: IncomingMessage,
        transaction: Option<TransactionId>,
    ) -> RequestId {
        // If the protocol refused the message that was paid for, this is another.
        let prepaid = self.prepaid.take_if(|permit| permit.bytes() == incoming.encoded.len());
        match transaction.map(|id| self.open_transaction(id)) {
            Some(Err(unknown)) => self.take_in_turn(Work::Refuse(unknown)),
            _ => self.take_in(to, Send { incoming, transaction, prepaid }),
        }
    }

    fn barrier(&mut self) -> RequestId {
        self.issue_request_id()
    }

    fn subscribe(&mut self, request: Subscribe) -> Result<ConsumerId, Refusal> {
        self.flush();
        self.add_consumer(request)
    }

    fn grant(&mut self, consumer: ConsumerId, credit: u32, drain: bool) {
        // A drain must see what was sent before it, and credit what was released.
        self.flush();
        self.update(consumer, |state, effects| state.grant(consumer, credit, drain, effects));
    }

    fn find_delivery(&mut self, consumer: ConsumerId, message: MessageId) -> Option<Tag> {
        self.flush();
        self.consumers.get(&consumer)?.queue.lock().find_delivery(consumer, message)
    }

    fn settle(
        &mut self,
        consumer: ConsumerId,
        tags: Range<Tag>,
        outcome: Outcome,
        enlistment: Option<Enlistment>,
    ) -> Result<(), Refusal> {
        if let Some(Enlistment { transaction, .. }) = enlistment {
            self.enlist(transaction, consumer)?;
        }
        self.settled_behind = self.next_request_id;
        self.gather(Settlement {
            consumer,
            tags,
            outcome,
            enlistment,
            before: self.next_request_id,
        });
        Ok(())
    }

    fn unsubscribe(&mut self, consumer: ConsumerId, detach_reason: DetachReason) {
        self.flush();
        self.detach(consumer, detach_reason, true);
    }

    fn find_durable(&mut self, name: &SubscriptionName) -> Result<Subscribe, Refusal> {
        self.router.find_durable(name, self.routes.sender.as_deref())
    }

    fn delete_durable(&mut self, name: &SubscriptionName) -> Result<(), Refusal> {
        self.flush();
        self.router.delete_durable(name, self.routes.sender.as_deref(), &mut self.effects)
    }

    fn begin(&mut self) -> Result<TransactionId, Refusal> {
        let limit = self.router.settings.limits.transactions;
        if self.transactions.len() >= limit {
            // Some may only be waiting for this.
            self.flush();
        }
        let what = "open transactions on a connection";
        check_quota(self.transactions.len(), limit, what, "transactions")?;
        Ok(self.new_transaction())
    }

    fn commit(&mut self, transaction: TransactionId) -> RequestId {
        let work = self.seal(transaction).map_or_else(Work::Refuse, |()| Work::Commit(transaction));
        self.take_in_turn(work)
    }

    fn rollback(&mut self, transaction: TransactionId) -> Result<(), Refusal> {
        self.seal(transaction)?;
        self.flush();
        self.roll_back(transaction);
        Ok(())
    }

    fn peer_channel(&mut self) -> Result<&mut dyn PeerChannel, Refusal> {
        Ok(self)
    }
}

impl PeerChannel for ClientSession {
    fn open(&mut self) -> Result<(), Refusal> {
        self.link_to_node(self.presence.as_ref().map(|it| it.origin.peer.ip()), None)
    }

    fn receive(&mut self, batch: &Bytes) -> Result<(), Refusal> {
        self.hear_node(batch)
    }
}

impl ClientSession {
    /// Applies a batch of frames from the peer node, if this session is linked to one.
    pub(crate) fn hear_node(&mut self, batch: &Bytes) -> Result<(), Refusal> {
        let Some(link) = &mut self.link else { return Ok(()) };
        link.hear(batch, self.prepaid.take(), &mut self.effects)
    }
}
