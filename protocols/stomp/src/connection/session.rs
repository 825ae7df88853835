//! From the frames of a connected client to commands for the router.

use std::borrow::Cow;
use std::sync::Arc;

use ferrymq_jms::{
    Access, Address, Broker, Condition, Context, Destination, DetachReason, Enlistment, Kind,
    Limits, Outcome, Refusal, RequestId, Subscribe, Timestamp, TransactionId,
};
use foldhash::HashMap;

use super::addresses::Addresses;
use super::request::{self, AckMode};
use super::subscriptions::{Label, Subscriptions};
use crate::Dialect;
use crate::frame::{Command, Frame, Version};
use crate::message::{Arrival, Known, Recipient, Wishes};
use crate::values::{self, flag, missing, required, routing_type};

/// What holds for a whole connection.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub(super) version: Version,
    pub(super) dialect: Dialect,
    pub(super) limits: Limits,
    pub(super) session: u64,
}

pub(super) struct Session {
    terms: Terms,
    client_id: Option<Arc<str>>,
    addresses: Addresses,
    transactions: HashMap<Box<str>, TransactionId>,
    pub(super) subscriptions: Subscriptions,
}

impl Session {
    pub(super) fn new(terms: Terms, client_id: Option<Arc<str>>, now: Timestamp) -> Self {
        Self {
            terms,
            client_id,
            addresses: Addresses::default(),
            transactions: HashMap::default(),
            subscriptions: Subscriptions::new(terms.version, terms.session, now),
        }
    }

    /// Handles a `SEND`, and returns its `receipt` too, to spare a second search for it.
    #[inline]
    pub(super) fn send<'f>(
        &mut self,
        context: &mut Context<'_>,
        frame: &Frame<'f>,
    ) -> Result<(RequestId, Option<Cow<'f, str>>), Refusal> {
        let Terms { version, dialect, ref limits, .. } = self.terms;
        let (mut incoming, envelope) =
            Arrival { version, dialect, limits, now: context.now }.read(frame)?;
        let to = envelope.get(Known::Destination).ok_or_else(|| missing(frame, "destination"))?;
        let given = envelope.parse(Known::DestinationType, routing_type)?;
        let (hint, may_be_queue) = (self.hint(given), self.may_name_queue(&to, given));
        let transaction = self.transaction(envelope.get(Known::Transaction))?;
        if let Some(reply_to) = envelope.get(Known::ReplyTo)
            && let Some(meaning) = self.local_meaning(context.broker, &reply_to)?
        {
            incoming.annotate().reply_to = Some(meaning);
        }
        let address = match self.addresses.cache.get(&to, hint) {
            Some(address) => address,
            None => self.resolve(context.broker, &to, hint)?,
        };
        let queues = may_be_queue.then(|| context.broker.prefer_existing_queues(address)).flatten();
        let address = queues.as_ref().unwrap_or(address);
        Ok((context.broker.send(address, incoming, transaction), envelope.get(Known::Receipt)))
    }

    /// Handles any other frame. Without a ticket, a barrier shows when it has taken effect.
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

    #[inline]
    fn hint(&self, given: Option<Kind>) -> Option<Kind> {
        given.or((self.terms.dialect == Dialect::Artemis).then_some(Kind::Topic))
    }

    /// Returns whether `text` is read as a topic only for lack of any other sign, in which case a
    /// queue of that name takes precedence, as it does on Artemis.
    #[inline]
    fn may_name_queue(&self, text: &str, given: Option<Kind>) -> bool {
        self.terms.dialect == Dialect::Artemis
            && given.is_none()
            && text.split(',').all(|name| Address::is_bare(name.trim()))
    }

    fn resolve(
        &mut self,
        broker: &mut dyn Broker,
        text: &str,
        hint: Option<Kind>,
    ) -> Result<&Address, Refusal> {
        self.addresses.resolve(broker, text, hint, self.terms.limits.name_size)
    }

    /// What a `reply-to` means here, if it would not mean that on another connection.
    fn local_meaning(
        &mut self,
        broker: &mut dyn Broker,
        reply_to: &str,
    ) -> Result<Option<Destination>, Refusal> {
        let Terms { version, dialect, limits, .. } = self.terms;
        let Some(temporary) = self.addresses.temporary(broker, reply_to, limits.name_size)? else {
            if dialect != Dialect::Artemis || !Address::is_bare(reply_to) {
                return Ok(None);
            }
            // A reply-to may be any text.
            let Ok(topic) = self.resolve(broker, reply_to, Some(Kind::Topic)) else {
                return Ok(None);
            };
            return Ok(match topic.targets() {
                [only] if only.subscription.is_none() => {
                    let queue = broker.prefer_existing_queues(topic);
                    Some(queue.as_ref().unwrap_or(topic).destination().clone())
                }
                _ => None,
            });
        };
        if dialect == Dialect::RabbitMq && !std::mem::replace(&mut temporary.claimed, true) {
            let address = &temporary.address;
            let recipient = Recipient::new(version, dialect, Some(reply_to), reply_to, address);
            let request = Subscribe {
                settle_on_write: true,
                ..Subscribe::new(address.clone(), request::UNWRITTEN)
            };
            let (id, destination) = (reply_to.into(), reply_to.into());
            let label = Label { id, destination, ack_mode: AckMode::Auto, implicit: true };
            self.subscriptions.add(broker, request, label, recipient)?;
        }
        Ok(Some(temporary.address.destination().clone()))
    }

    fn subscribed_address(
        &mut self,
        broker: &mut dyn Broker,
        frame: &Frame<'_>,
        destination: &str,
    ) -> Result<Address, Refusal> {
        let hint = frame.header("subscription-type");
        let hint = hint.map(|value| routing_type("subscription-type", &value)).transpose()?;
        let may_be_queue = self.may_name_queue(destination, hint) && !request::needs_topic(frame)?;
        let address = self.resolve(broker, destination, self.hint(hint))?;
        let is_single = may_be_queue && address.targets().len() == 1;
        Ok(match is_single.then(|| broker.prefer_existing_queues(address)).flatten() {
            Some(existing) => existing.destination().clone().into(),
            None => address.clone(),
        })
    }

    fn subscribe(
        &mut self,
        broker: &mut dyn Broker,
        frame: &Frame<'_>,
    ) -> Result<RequestId, Refusal> {
        let Terms { version, dialect, limits, .. } = self.terms;
        let destination = required(frame, "destination")?;
        let id = frame.header("id");
        let address = self.subscribed_address(broker, frame, &destination)?;
        let label = Label {
            id: match &id {
                Some(id) => values::name("id", id, limits.name_size)?,
                None if version == Version::V1_0 => (*destination).into(),
                None => return Err(missing(frame, "id")),
            },
            destination: (*destination).into(),
            ack_mode: AckMode::of(frame)?,
            implicit: false,
        };
        let recipient = Recipient::new(version, dialect, id.as_deref(), &destination, &address)
            .with_wishes(Wishes::of_subscriber(frame)?);
        let request =
            request::read(frame, address, label.ack_mode, self.client_id.as_ref(), &limits)?;
        if let Some(temporary) = self.addresses.temporary(broker, &destination, limits.name_size)? {
            temporary.claimed = true;
            if self.subscriptions.get(&destination).is_some_and(|other| other.label.implicit) {
                self.subscriptions.remove(broker, &destination);
            }
        }
        let browsing = request.access == Access::Browse;
        let consumer = self.subscriptions.add(broker, request, label, recipient)?;
        let request_id = broker.barrier();
        if browsing {
            broker.grant(consumer, u32::MAX, true);
        }
        Ok(request_id)
    }

    /// An unknown subscription is no fault, unless it is a durable one that is to be deleted.
    fn unsubscribe(&mut self, broker: &mut dyn Broker, frame: &Frame<'_>) -> Result<(), Refusal> {
        let named = request::durable_name(frame, self.client_id.as_ref())?;
        let says_durable = request::says_durable(frame)?;
        let removed = match (frame.header("id"), frame.header("destination")) {
            (Some(id), _) => self.subscriptions.remove(broker, &id),
            (None, _) if named.is_some() => None,
            (None, Some(destination)) if self.terms.version == Version::V1_0 => {
                self.subscriptions.remove_where(broker, DetachReason::Unsure, |s| {
                    *s.label.destination == *destination
                });
                None
            }
            (None, _) => return Err(missing(frame, "id")),
        };
        let doomed = match (named, removed) {
            (Some(name), _) => Some(name),
            (None, _) if !says_durable => None,
            (None, Some(removed)) => removed.durable,
            (None, None) => {
                let destination = required(frame, "destination")?;
                let address = self.subscribed_address(broker, frame, &destination)?;
                request::inactive_durable(frame, &address)?
            }
        };
        let Some(name) = doomed else { return Ok(()) };
        self.subscriptions
            .remove_where(broker, DetachReason::Unsure, |s| s.durable.as_ref() == Some(&name));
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
            transaction.map(|transaction| Enlistment { transaction, forgotten: false });
        match self.subscriptions.acknowledged(broker, frame)? {
            Some((consumer, tags)) => broker.settle(consumer, tags, outcome, enlistment),
            None => Ok(()),
        }
    }

    fn begin(&mut self, broker: &mut dyn Broker, frame: &Frame<'_>) -> Result<(), Refusal> {
        let name = required(frame, "transaction")?;
        let name = values::name("transaction", &name, self.terms.limits.name_size)?;
        if self.transactions.contains_key(&name) {
            return Err(
                Condition::Invalid.because(format!("the transaction {name:?} is open already"))
            );
        }
        self.transactions.insert(name, broker.begin()?);
        Ok(())
    }

    /// The open transaction that a frame joins, if it names one.
    #[inline]
    fn transaction(&self, name: Option<Cow<'_, str>>) -> Result<Option<TransactionId>, Refusal> {
        name.map(|name| self.transactions.get(&*name).copied().ok_or_else(|| not_open(&name)))
            .transpose()
    }

    fn end_transaction(&mut self, frame: &Frame<'_>) -> Result<TransactionId, Refusal> {
        let name = required(frame, "transaction")?;
        self.transactions.remove(&*name).ok_or_else(|| not_open(&name))
    }

    /// Lets go of all that the client held, so that its receipt vouches for that too.
    fn disconnect(&mut self, broker: &mut dyn Broker) -> Result<RequestId, Refusal> {
        self.transactions.drain().try_for_each(|(_, transaction)| broker.rollback(transaction))?;
        self.subscriptions.remove_all(broker, DetachReason::Unsure);
        Ok(broker.barrier())
    }
}

fn not_open(name: &str) -> Refusal {
    let name = values::quoted(name);
    Condition::UnknownTransaction.because(format!("the transaction {name:?} is not open"))
}
