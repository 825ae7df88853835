//! Converts the frames of a logged-in client into commands for the router.

use std::borrow::Cow;
use std::sync::Arc;

use ferrymq_jms::heap::{CountedMap, HeapSize};
use ferrymq_jms::{
    Access, Address, Broker, Condition, Context, Destination, DetachReason, Enlistment, Kind,
    Limits, Outcome, Refusal, RequestId, Subscribe, Timestamp, TransactionId,
};

use super::addresses::Addresses;
use super::consumer_options::AUTO_ACK_PREFETCH;
use super::declarations::Declarations;
use super::request::{self, AckMode};
use super::subscriptions::{Group, SubscriptionInfo, Subscriptions};
use crate::Dialect;
use crate::frame::{Command, Frame, Version};
use crate::message::{BodyEncodings, MessageWriter, ReservedHeader, parse_send};
use crate::values::{self, flag, missing, parsed, required, routing_type};

/// The settings that apply to a whole connection.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub(super) version: Version,
    pub(super) dialect: Dialect,
    pub(super) limits: Limits,
    pub(super) session_id: u64,
}

/// The state of a connection whose client has logged in.
pub(super) struct StompSession {
    settings: Settings,
    client_id: Option<Arc<str>>,
    addresses: Addresses,
    declarations: Declarations,
    transactions: CountedMap<Box<str>, TransactionId>,
    pub(super) subscriptions: Subscriptions,
}

impl HeapSize for StompSession {
    fn heap_size(&self) -> usize {
        self.client_id.heap_size()
            + self.addresses.heap_size()
            + self.declarations.heap_size()
            + self.transactions.heap_size()
            + self.subscriptions.heap_size()
    }
}

impl StompSession {
    pub(super) fn new(settings: Settings, client_id: Option<Arc<str>>, now: Timestamp) -> Self {
        Self {
            settings,
            client_id,
            addresses: Addresses::default(),
            declarations: Declarations::default(),
            transactions: CountedMap::default(),
            subscriptions: Subscriptions::new(settings.version, settings.session_id, now),
        }
    }

    pub(super) fn drop_caches(&mut self) {
        (self.addresses.cache, self.declarations) = Default::default();
    }

    /// Handles a `SEND`. Returns its request id, and also its `receipt` header so that the caller
    /// need not search for it again.
    #[inline]
    pub(super) fn send<'f>(
        &mut self,
        context: &mut Context<'_>,
        frame: &Frame<'f>,
    ) -> Result<(RequestId, Option<Cow<'f, str>>), Refusal> {
        let Settings { version, dialect, ref limits, .. } = self.settings;
        let (mut incoming, index) = parse_send(frame, version, dialect, limits, context.now)?;
        let to =
            index.get(ReservedHeader::Destination).ok_or_else(|| missing(frame, "destination"))?;
        let given = index.parse(ReservedHeader::DestinationType, routing_type)?;
        let (hint, may_be_queue) = (self.hint(given), self.may_name_queue(&to, given));
        let transaction = self.transaction(index.get(ReservedHeader::Transaction))?;
        if let Some(reply_to) = index.get(ReservedHeader::ReplyTo)
            && let Some(destination) = self.resolve_reply_to(context.broker, &reply_to)?
        {
            incoming.annotate().reply_to = Some(destination);
        }
        let name_size = self.settings.limits.name_size;
        self.addresses.cache.revalidate(context.broker);
        let address = match self.addresses.cache.get(&to, hint) {
            Some(address) => address,
            None => self.addresses.resolve(context.broker, &to, hint, name_size)?,
        };
        let queues = may_be_queue.then(|| context.broker.prefer_existing_queues(address)).flatten();
        let address = queues.as_ref().unwrap_or(address);
        if let Some(lines) = index.queue_arguments.clone() {
            self.declarations.declare(context, address, frame, lines)?;
        }
        Ok((
            context.broker.send(address, incoming, transaction),
            index.get(ReservedHeader::Receipt),
        ))
    }

    /// Handles any frame other than `SEND`, and returns its request id if it has one. Otherwise the
    /// caller can use a barrier to learn when the frame has taken effect.
    #[inline]
    pub(super) fn handle(
        &mut self,
        broker: &mut dyn Broker,
        frame: &Frame<'_>,
    ) -> Result<Option<RequestId>, Refusal> {
        match frame.command() {
            Command::Ack => self.settle(broker, frame, Outcome::Accepted)?,
            Command::Nack => match flag(frame, "requeue")? {
                Some(false) => self.settle(broker, frame, Outcome::Rejected { reason: None })?,
                _ => self.settle(broker, frame, Outcome::Failed)?,
            },
            Command::Begin => self.begin(broker, frame)?,
            Command::Commit => return Ok(Some(broker.commit(self.end_transaction(frame)?))),
            Command::Abort => broker.rollback(self.end_transaction(frame)?)?,
            Command::Subscribe => return self.subscribe(broker, frame).map(Some),
            Command::Unsubscribe => self.unsubscribe(broker, frame)?,
            Command::Disconnect => return self.disconnect(broker).map(Some),
            other => {
                let reason = format!("a connected client may not send {}", other.name());
                return Err(Condition::Malformed.because(reason));
            }
        }
        Ok(None)
    }

    /// Returns the kind of destination for a name without a prefix: the one that the client gave,
    /// or else the dialect's default.
    #[inline]
    fn hint(&self, given: Option<Kind>) -> Option<Kind> {
        given.or((self.settings.dialect == Dialect::Artemis).then_some(Kind::Topic))
    }

    /// Returns whether `text` is read as a topic only for lack of any other sign, in which case a
    /// queue of that name takes precedence, as it does on Artemis.
    #[inline]
    fn may_name_queue(&self, text: &str, given: Option<Kind>) -> bool {
        self.settings.dialect == Dialect::Artemis
            && given.is_none()
            && !text.contains("routing-type=")
            && text.split(',').all(|name| Address::is_bare(name.trim()))
    }

    /// Returns the destination to put in place of a `reply-to` that would mean something else on
    /// another connection. In the RabbitMQ dialect, this also subscribes the client to a temporary
    /// reply destination.
    fn resolve_reply_to(
        &mut self,
        broker: &mut dyn Broker,
        reply_to: &str,
    ) -> Result<Option<Destination>, Refusal> {
        let Settings { version, dialect, limits, .. } = self.settings;
        let Some(temporary) = self.addresses.temporary(broker, reply_to, limits.name_size)? else {
            if dialect != Dialect::Artemis || !Address::is_bare(reply_to) {
                return Ok(None);
            }
            // A `reply-to` may be any text, so one that is not an address is left as it is.
            let topic =
                self.addresses.resolve(broker, reply_to, Some(Kind::Topic), limits.name_size);
            let Ok(topic) = topic else { return Ok(None) };
            return Ok(match topic.targets() {
                [only] if only.subscription.is_none() => {
                    let queue = broker.prefer_existing_queues(topic);
                    Some(queue.as_ref().unwrap_or(topic).destination().clone())
                }
                _ => None,
            });
        };
        if dialect == Dialect::RabbitMq && !std::mem::replace(&mut temporary.was_subscribed, true) {
            let address = &temporary.address;
            let writer = MessageWriter::new(version, dialect, Some(reply_to), reply_to, address);
            let request = Subscribe {
                settle_on_write: true,
                ..Subscribe::new(address.clone(), AUTO_ACK_PREFETCH)
            };
            let info = SubscriptionInfo {
                id: reply_to.into(),
                has_id: true,
                destination: reply_to.into(),
                ack_mode: AckMode::Auto,
                implicit: true,
                has_unused_name: false,
            };
            self.subscriptions.add(broker, request, info, writer)?;
        }
        Ok(Some(temporary.address.destination().clone()))
    }

    fn subscribed_address(
        &mut self,
        broker: &mut dyn Broker,
        frame: &Frame<'_>,
        destination: &str,
    ) -> Result<Address, Refusal> {
        let hint = parsed(frame, "subscription-type", routing_type)?;
        let may_be_queue = self.may_name_queue(destination, hint) && !request::needs_topic(frame)?;
        let (hint, name_size) = (self.hint(hint), self.settings.limits.name_size);
        let address = self.addresses.resolve_once(broker, destination, hint, name_size)?;
        let is_single = may_be_queue && address.targets().len() == 1;
        Ok(match is_single.then(|| broker.prefer_existing_queues(&address)).flatten() {
            Some(existing) => {
                Address::from(existing.destination().clone()).with_options_of(&address)
            }
            None => address,
        })
    }

    fn subscribe(
        &mut self,
        broker: &mut dyn Broker,
        frame: &Frame<'_>,
    ) -> Result<RequestId, Refusal> {
        let Settings { version, dialect, limits, .. } = self.settings;
        let destination = required(frame, "destination")?;
        let id = frame.header("id");
        let address = self.subscribed_address(broker, frame, &destination)?;
        let info = SubscriptionInfo {
            id: match &id {
                Some(id) => values::name("id", id, limits.name_size)?,
                None => (*destination).into(),
            },
            has_id: id.is_some(),
            destination: (*destination).into(),
            ack_mode: AckMode::of(frame)?,
            implicit: false,
            has_unused_name: request::has_durable_name(frame)
                && !address.targets().iter().any(request::is_plain_topic),
        };
        let writer = MessageWriter::new(version, dialect, id.as_deref(), &destination, &address)
            .with_encodings(BodyEncodings::of_subscriber(frame)?);
        let request =
            request::read(frame, address, info.ack_mode, self.client_id.as_ref(), &self.settings)?;
        if let Some(temporary) = self.addresses.temporary(broker, &destination, limits.name_size)? {
            temporary.was_subscribed = true;
            if self.subscriptions.get(&destination).is_some_and(|other| other.info.implicit) {
                self.subscriptions.remove(broker, &destination);
            }
        }
        let browsing = request.access == Access::Browse;
        let consumer = self.subscriptions.add(broker, request, info, writer)?;
        let request_id = broker.barrier();
        if browsing {
            broker.grant(consumer, u32::MAX, true);
        }
        Ok(request_id)
    }

    /// Handles an `UNSUBSCRIBE`. An unknown subscription is an error only if the frame asks to
    /// delete a durable one.
    fn unsubscribe(&mut self, broker: &mut dyn Broker, frame: &Frame<'_>) -> Result<(), Refusal> {
        let (id, destination) = (frame.header("id"), frame.header("destination"));
        let subscription = id.as_ref().or(destination.as_ref());
        let subscription = subscription.and_then(|id| self.subscriptions.get(id));
        let named = match subscription.is_some_and(|found| found.info.has_unused_name) {
            true => None,
            false => request::durable_name(frame, self.client_id.as_ref())?,
        };
        let has_durable_flag = request::has_durable_flag(frame)?;
        let removed = match (id, destination) {
            (Some(id), _) => self.subscriptions.remove(broker, &id),
            (None, _) if named.is_some() => None,
            (None, Some(destination)) => {
                let group = Group::Destination(&destination);
                let has_removed = self.subscriptions.remove_group(broker, group);
                if !has_removed && self.settings.version > Version::V1_0 {
                    return Err(missing(frame, "id"));
                }
                None
            }
            (None, None) => return Err(missing(frame, "id")),
        };
        let to_delete = match (named, removed) {
            (Some(name), _) => Some(name),
            (None, _) if !has_durable_flag => None,
            (None, Some(removed)) => removed.durable,
            (None, None) => {
                let destination = required(frame, "destination")?;
                let address = self.subscribed_address(broker, frame, &destination)?;
                request::inactive_durable(frame, &address)?
            }
        };
        let Some(name) = to_delete else { return Ok(()) };
        self.subscriptions.remove_group(broker, Group::Durable(&name));
        broker.delete_durable(&name)
    }

    #[inline]
    fn settle(
        &mut self,
        broker: &mut dyn Broker,
        frame: &Frame<'_>,
        outcome: Outcome,
    ) -> Result<(), Refusal> {
        let transaction = self.transaction(frame.header("transaction"))?;
        let enlistment =
            transaction.map(|transaction| Enlistment { transaction, fail_on_rollback: false });
        match self.subscriptions.acknowledged(broker, frame)? {
            Some((consumer, tags)) => broker.settle(consumer, tags, outcome, enlistment),
            None => Ok(()),
        }
    }

    fn begin(&mut self, broker: &mut dyn Broker, frame: &Frame<'_>) -> Result<(), Refusal> {
        let name = required(frame, "transaction")?;
        let name = values::name("transaction", &name, self.settings.limits.name_size)?;
        if self.transactions.contains_key(&name) {
            return Err(
                Condition::Invalid.because(format!("the transaction {name:?} is open already"))
            );
        }
        self.transactions.insert(name, broker.begin()?);
        Ok(())
    }

    /// Returns the open transaction that a frame's `transaction` header names, if it has that
    /// header.
    #[inline]
    fn transaction(&self, name: Option<Cow<'_, str>>) -> Result<Option<TransactionId>, Refusal> {
        name.map(|name| self.transactions.get(&*name).copied().ok_or_else(|| not_open(&name)))
            .transpose()
    }

    fn end_transaction(&mut self, frame: &Frame<'_>) -> Result<TransactionId, Refusal> {
        let name = required(frame, "transaction")?;
        self.transactions.remove(&*name).ok_or_else(|| not_open(&name))
    }

    /// Rolls back the client's transactions and removes its subscriptions, so that the receipt of
    /// its `DISCONNECT` confirms those steps too.
    fn disconnect(&mut self, broker: &mut dyn Broker) -> Result<RequestId, Refusal> {
        let mut open = std::mem::take(&mut self.transactions).into_entries();
        open.try_for_each(|(_, transaction)| broker.rollback(transaction))?;
        self.subscriptions.remove_all(broker, DetachReason::Unsure);
        Ok(broker.barrier())
    }
}

fn not_open(name: &str) -> Refusal {
    let name = values::quoted(name);
    Condition::UnknownTransaction.because(format!("the transaction {name:?} is not open"))
}
