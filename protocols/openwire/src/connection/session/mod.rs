//! The state of a connection whose client has logged in, and its commands. The JMS sessions within the
//! connection need no state of their own.

mod events;
mod sends;

use std::time::{Duration, Instant};

use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{Condition, Context, DetachReason, Limits, Timestamp};

use super::consumers::{ConsumerKey, Consumers, Dispatcher, consumes, subscription_name};
use super::failure::{Class, Failure};
use super::handshake::Login;
use super::producers::Producers;
use super::replies::{Answer, Replies};
use super::transactions::{Part, Transactions};
use crate::codec::command::{
    ConnectionInfo, ConsumerControl, ConsumerInfo, DestinationInfo, MessageAck, RemoveInfo,
    RemoveSubscriptionInfo, TransactionInfo,
};
use crate::codec::{self, ObjectId, Structure, Version, type_code};

/// A client that has reconnected repeats its state at once, so that is over after this long at most.
const REPLAY_TIME: Duration = Duration::from_secs(10);

/// The sequence number in `RemoveInfo` by which every dispatch may have been seen.
const DELIVERED_UNKNOWN: i64 = -2;

pub(super) struct Session {
    user: String,
    product: Option<String>,
    client_id: Option<String>,
    is_fault_tolerant: bool,
    /// Whether a `ConnectionInfo` is in force. A pool may end one and send another on the same socket.
    is_open: bool,
    /// Until when the commands may be those that a reconnected client repeats.
    replay_ends: Option<Timestamp>,
    version: Version,
    limits: Limits,
    producers: Producers,
    consumers: Consumers,
    dispatcher: Dispatcher,
    transactions: Transactions,
}

impl HeapSize for Session {
    fn heap_size(&self) -> usize {
        self.user.heap_size()
            + self.product.heap_size()
            + self.client_id.heap_size()
            + self.producers.heap_size()
            + self.consumers.heap_size()
            + self.dispatcher.heap_size()
            + self.transactions.heap_size()
    }
}

impl Session {
    /// Creates a session that is not [open](Self::open) yet. `number` identifies the connection.
    pub(super) fn new(
        login: Login,
        product: Option<String>,
        version: Version,
        limits: Limits,
        number: u64,
        now: Timestamp,
    ) -> Self {
        let Login { connection_id, user, is_fault_tolerant, is_reconnect, .. } = login;
        Self {
            user,
            product,
            client_id: None,
            is_fault_tolerant,
            is_open: false,
            replay_ends: is_reconnect.then(|| now + REPLAY_TIME),
            version,
            limits,
            producers: Producers::new(version, limits),
            consumers: Consumers::default(),
            dispatcher: Dispatcher::new(version, &connection_id, number, is_reconnect, now),
            transactions: Transactions::default(),
        }
    }

    pub(super) fn is_fault_tolerant(&self) -> bool {
        self.is_fault_tolerant
    }

    /// Announces the client to the router. If its client id is refused, it may try another.
    pub(super) fn open(
        &mut self,
        context: &mut Context<'_>,
        client_id: Option<&str>,
    ) -> Result<(), Failure> {
        context.broker.greet(self.product.as_deref()).map_err(Failure::fatal)?;
        if let Some(Err(refusal)) = client_id.map(|id| context.broker.identify(id, true)) {
            context.broker.release();
            return Err(refusal.into());
        }
        (self.client_id, self.is_open) = (client_id.map(String::from), true);
        Ok(())
    }

    /// Carries out a command that is not a message.
    #[inline]
    pub(super) fn handle(
        &mut self,
        context: &mut Context<'_>,
        replies: &mut Replies,
        code: u8,
        fields: &[u8],
    ) -> Result<Answer, Failure> {
        let (broker, version) = (&mut *context.broker, self.version);
        match code {
            type_code::CONNECTION_INFO => return self.reopen(context, &parse(fields, version)?),
            type_code::REMOVE_INFO => return self.remove(context, &parse(fields, version)?),
            _ if !self.is_open => return Err(not_open()),
            type_code::MESSAGE_ACK => return self.acknowledge(context, &parse(fields, version)?),
            type_code::MESSAGE_PULL => self.consumers.pull(broker, &parse(fields, version)?),
            type_code::TRANSACTION_INFO => return self.transact(context, &parse(fields, version)?),
            type_code::PRODUCER_INFO => self.producers.add(broker, &parse(fields, version)?)?,
            type_code::CONSUMER_INFO => {
                let subscribed = self.subscribe(context, &parse(fields, version)?);
                // The client ignores the response to a command that it has repeated.
                if let (Err(failure), true) = (&subscribed, self.is_replaying(context)) {
                    replies.report(context.output, failure.refusal.clone());
                }
                return subscribed;
            }
            type_code::CONSUMER_CONTROL => {
                let ConsumerControl { consumer_id, prefetch, .. } = parse(fields, version)?;
                self.consumers.set_prefetch(broker, consumer_id.into(), prefetch);
                self.replay_ends = None;
            }
            type_code::DESTINATION_INFO => {
                self.change_temporary(context, &parse(fields, version)?)?
            }
            type_code::REMOVE_SUBSCRIPTION_INFO => {
                return self.delete_durable(context, &parse(fields, version)?);
            }
            type_code::SESSION_INFO | type_code::FLUSH_COMMAND | type_code::CONTROL_COMMAND => {}
            other => {
                let reason =
                    format!("the OpenWire command with the type code {other} is not supported");
                return Err(Condition::Unsupported.because(reason).into());
            }
        }
        Ok(Answer::Now)
    }

    /// Handles a `ConnectionInfo` after the first. The login of the socket still applies.
    fn reopen(
        &mut self,
        context: &mut Context<'_>,
        info: &ConnectionInfo<'_>,
    ) -> Result<Answer, Failure> {
        if info.user_name.as_deref().unwrap_or_default() != self.user
            || info.connection_id.value != self.dispatcher.connection()
        {
            let reason = "another user or connection id needs a socket of its own";
            return Err(
                Failure::fatal(Condition::Forbidden.because(reason)).with_class(Class::Login)
            );
        }
        if !self.is_open {
            self.open(context, info.client_id.as_deref())?;
        }
        Ok(Answer::Now)
    }

    fn subscribe(
        &mut self,
        context: &mut Context<'_>,
        info: &ConsumerInfo<'_>,
    ) -> Result<Answer, Failure> {
        let (key, advisories) = (info.consumer_id.into(), &mut self.dispatcher.advisories);
        if advisories.subscribe(context, key, &info.destination)? {
            return Ok(Answer::Now);
        }
        self.consumers.add(context.broker, info, self.client_id.as_deref(), &self.limits)
    }

    #[inline]
    fn acknowledge(
        &mut self,
        context: &mut Context<'_>,
        ack: &MessageAck<'_>,
    ) -> Result<Answer, Failure> {
        let Self { consumers, dispatcher, transactions, .. } = self;
        let (broker, named) = (&mut *context.broker, ack.transaction_id.filter(|_| consumes(ack)));
        self.replay_ends = None;
        match named.map(|id| transactions.find(&id)).transpose()? {
            None => consumers.acknowledge(broker, dispatcher, ack, None)?,
            Some(Part::Dropped) => {}
            Some(Part::Of(id)) => {
                let acknowledge =
                    |open: &mut _| consumers.acknowledge(broker, dispatcher, ack, Some(open));
                // The commit reports the failure.
                if let Some(Err(refusal)) = transactions.update(id, acknowledge) {
                    broker.fail(id, &refusal);
                }
            }
        }
        Ok(Answer::AfterBarrier)
    }

    fn transact(
        &mut self,
        context: &mut Context<'_>,
        info: &TransactionInfo<'_>,
    ) -> Result<Answer, Failure> {
        let is_replay = self.is_replaying(context);
        // A transaction manager rolls back only once the replay is over.
        if info.operation == TransactionInfo::ROLLBACK
            && matches!(info.transaction_id, Some(codec::TransactionId::Xa(_)))
        {
            self.replay_ends = None;
        }
        self.transactions.handle(context.broker, &mut self.consumers, info, is_replay)
    }

    fn change_temporary(
        &mut self,
        context: &mut Context<'_>,
        info: &DestinationInfo<'_>,
    ) -> Result<(), Failure> {
        let address = self.producers.destinations.resolve(context.broker, &info.destination);
        let address = address.map_err(|refusal| Class::Destination.of(refusal))?;
        match (info.destination.kind.is_temporary(), address.targets(), info.is_removal) {
            (true, [one], false) => context.broker.create_named_temporary(&one.destination)?,
            (true, [one], true) => context.broker.delete_temporary(&one.destination),
            // A queue or topic exists as soon as it is used.
            (false, _, false) => context.broker.check_target(address)?,
            _ => {
                let reason = "a client can delete only a temporary destination; use the HTTP API";
                return Err(Condition::Unsupported.because(reason).into());
            }
        }
        Ok(())
    }

    fn delete_durable(
        &mut self,
        context: &mut Context<'_>,
        info: &RemoveSubscriptionInfo<'_>,
    ) -> Result<Answer, Failure> {
        let client_id = self.client_id.as_deref();
        if info.client_id.is_some() && info.client_id.as_deref() != client_id {
            let reason = "a client can delete only the subscriptions of its own client id";
            return Err(Condition::Forbidden.because(reason).into());
        }
        context.broker.delete_durable(&subscription_name(client_id, &info.subscription_name)?)?;
        Ok(Answer::AfterBarrier)
    }

    fn remove(
        &mut self,
        context: &mut Context<'_>,
        info: &RemoveInfo<'_>,
    ) -> Result<Answer, Failure> {
        let (min, max) = (i64::MIN, i64::MAX);
        let consumers = match info.object_id {
            ObjectId::Producer(id) => {
                self.producers.remove((id.session, id.value)..=(id.session, id.value));
                return Ok(Answer::Now);
            }
            ObjectId::Consumer(id) => id.into()..=id.into(),
            ObjectId::Session(id) => {
                self.producers.remove((id.value, min)..=(id.value, max));
                ConsumerKey::of_session(id.value)
            }
            ObjectId::Connection(_) => {
                self.producers.remove((min, min)..=(max, max));
                ConsumerKey::ALL
            }
        };
        self.dispatcher.advisories.remove(|key| consumers.contains(&key));
        let last_delivered = info.last_delivered_sequence_id;
        self.consumers.close(context.broker, consumers, last_delivered, DetachReason::Unsure);
        if matches!(info.object_id, ObjectId::Connection(_)) && self.is_open {
            context.broker.release();
            self.transactions.clear();
            (self.is_open, self.client_id) = (false, None);
        }
        Ok(Answer::AfterBarrier)
    }

    /// Removes every consumer, because the broker is closing the connection.
    pub(super) fn remove_consumers(&mut self, context: &mut Context<'_>, reason: DetachReason) {
        self.dispatcher.advisories.remove(|_| true);
        self.consumers.close(context.broker, ConsumerKey::ALL, DELIVERED_UNKNOWN, reason);
    }

    #[inline]
    pub(super) fn begin_input(&mut self, context: &mut Context<'_>) {
        (self.producers.inflated, self.consumers.cost) = (0, 0);
        self.transactions.end_branches(context.broker, &mut self.consumers);
    }

    /// Returns how many bytes have been decompressed or searched since [`Self::begin_input`].
    #[inline]
    pub(super) fn cost(&self) -> usize {
        self.producers.inflated + self.consumers.cost
    }

    #[inline]
    pub(super) fn end_input(&mut self, context: &mut Context<'_>) {
        self.consumers.grant_credit(context.broker);
    }

    #[inline]
    pub(super) fn handle_timers(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
    ) -> Option<Instant> {
        self.consumers.end_pulls(context.broker, now)
    }

    pub(super) fn drop_caches(&mut self) {
        self.producers.destinations = Default::default();
    }

    fn is_replaying(&self, context: &Context<'_>) -> bool {
        Some(context.now) < self.replay_ends
    }
}

#[inline(always)]
fn parse<'a, T: Structure<'a>>(fields: &'a [u8], version: Version) -> Result<T, Failure> {
    Ok(T::parse_all(fields, version)?)
}

fn not_open() -> Failure {
    Condition::Malformed.because("the connection has no ConnectionInfo in force").into()
}
