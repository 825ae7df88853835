//! A connection's consumers: creates and closes them, writes their dispatches, and applies their
//! acknowledgements.

mod acknowledge;
mod dispatch;
mod pulls;
mod request;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::RangeInclusive;
use std::time::Instant;

use ferrymq_jms::heap::{self, Buffer, CountedMap, HeapSize};
use ferrymq_jms::{Broker, ConsumerId, DetachReason, Limits};

pub(super) use self::acknowledge::consumes;
pub(super) use self::dispatch::Dispatcher;
use self::pulls::PullTimers;
pub(super) use self::request::subscription_name;
use super::consumer::Consumer;
use super::failure::Failure;
use super::replies::Answer;
use crate::codec::command::{ConsumerInfo, MessagePull};
use crate::codec::{self, Text};

/// The numbers by which a client knows a consumer within its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ConsumerKey {
    session: i64,
    value: i64,
}

impl ConsumerKey {
    pub(super) const ALL: RangeInclusive<Self> =
        Self { session: i64::MIN, value: i64::MIN }..=Self { session: i64::MAX, value: i64::MAX };

    pub(super) fn of_session(session: i64) -> RangeInclusive<Self> {
        Self { session, value: i64::MIN }..=Self { session, value: i64::MAX }
    }

    #[inline]
    pub(super) fn id(self, connection: Text<'_>) -> codec::ConsumerId<'_> {
        codec::ConsumerId { connection, session: self.session, value: self.value }
    }
}

impl From<codec::ConsumerId<'_>> for ConsumerKey {
    #[inline]
    fn from(codec::ConsumerId { session, value, .. }: codec::ConsumerId<'_>) -> Self {
        Self { session, value }
    }
}

#[derive(Default)]
pub(super) struct Consumers {
    by_id: CountedMap<ConsumerId, Box<Consumer>>,
    by_key: BTreeMap<ConsumerKey, ConsumerId>,
    /// The consumers that are granted credit once all input has been handled.
    short_of_credit: Vec<ConsumerId>,
    pull_timers: PullTimers,
    /// How many bytes of dispatch records have been examined since the start of the input.
    pub(super) cost: usize,
}

impl HeapSize for Consumers {
    fn heap_size(&self) -> usize {
        self.by_id.heap_size()
            + heap::btree::<(ConsumerKey, ConsumerId)>(self.by_key.len())
            + self.short_of_credit.buffer_size()
            + self.pull_timers.heap_size()
    }
}

impl Consumers {
    pub(super) fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    /// Creates a consumer, unless it exists. A client that has reconnected may ask for it twice. Only
    /// the answer for a durable subscription waits for the disk, and so for any earlier sends.
    pub(super) fn add(
        &mut self,
        broker: &mut dyn Broker,
        info: &ConsumerInfo<'_>,
        client_id: Option<&str>,
        limits: &Limits,
    ) -> Result<Answer, Failure> {
        let (key, request) =
            (info.consumer_id.into(), request::of(broker, info, client_id, limits)?);
        let targets = request.address.targets();
        let is_durable =
            request.named.is_some() || targets.iter().any(|one| one.subscription.is_some());
        let is_single = matches!(targets, [one] if !one.destination.is_pattern());
        if let Entry::Vacant(vacant) = self.by_key.entry(key) {
            let id = *vacant.insert(broker.subscribe(request)?);
            self.by_id.insert(id, Consumer::new(id, info, is_single).into());
        }
        self.set_prefetch(broker, key, info.prefetch_size);
        Ok(if is_durable { Answer::AfterBarrier } else { Answer::Now })
    }

    pub(super) fn set_prefetch(
        &mut self,
        broker: &mut dyn Broker,
        key: ConsumerKey,
        prefetch: i32,
    ) {
        self.get_mut(key).into_iter().for_each(|consumer| consumer.set_prefetch(broker, prefetch));
    }

    /// Closes the consumers that have these keys. See [`Consumer::close`].
    pub(super) fn close(
        &mut self,
        broker: &mut dyn Broker,
        keys: RangeInclusive<ConsumerKey>,
        last_delivered: i64,
        reason: DetachReason,
    ) {
        while let Some((_, &id)) = self.by_key.range(keys.clone()).next() {
            self.forget(id).inspect(|consumer| consumer.close(broker, last_delivered, reason));
        }
    }

    /// Removes a consumer without telling the router.
    pub(super) fn forget(&mut self, id: ConsumerId) -> Option<Box<Consumer>> {
        let consumer = self.by_id.remove(&id)?;
        self.by_key.remove(&consumer.key);
        self.pull_timers.cancel(id);
        Some(consumer)
    }

    pub(super) fn pull(&mut self, broker: &mut dyn Broker, pull: &MessagePull<'_>) {
        if let Some(consumer) = self.get_mut(pull.consumer_id.into())
            && consumer.pull(broker, pull.timeout >= 0)
        {
            let id = consumer.id;
            self.pull_timers.restart(id, pull.timeout);
        }
    }

    /// Ends the pulls whose time is over, and returns when the next one is.
    #[inline]
    pub(super) fn end_pulls(&mut self, broker: &mut dyn Broker, now: Instant) -> Option<Instant> {
        self.pull_timers.run(now, |id| {
            self.by_id.get_mut(&id).into_iter().for_each(|consumer| consumer.end_pull(broker));
        })
    }

    /// Handles the end of a drain, and returns the consumer's key if it must get an empty dispatch.
    pub(super) fn drained(
        &mut self,
        broker: &mut dyn Broker,
        id: ConsumerId,
    ) -> Option<ConsumerKey> {
        let consumer = self.by_id.get_mut(&id)?;
        consumer.drained(broker).then_some(consumer.key)
    }

    /// Grants the credit that the last input has freed.
    #[inline]
    pub(super) fn grant_credit(&mut self, broker: &mut dyn Broker) {
        for id in self.short_of_credit.drain(..) {
            self.by_id.get_mut(&id).into_iter().for_each(|consumer| consumer.grant(broker));
        }
    }

    fn get_mut(&mut self, key: ConsumerKey) -> Option<&mut Consumer> {
        Some(self.by_id.get_mut(self.by_key.get(&key)?)?)
    }
}
