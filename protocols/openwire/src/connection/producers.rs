//! A connection's producers, and their sends.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use bytes::Bytes;
use ferrymq_jms::heap::{self, HeapSize};
use ferrymq_jms::{Broker, Condition, Context, Limits, RequestId, SendId, TransactionId};

use super::destinations::Destinations;
use super::failure::{Class, Failure};
use super::replies::Awaited;
use crate::codec::command::ProducerInfo;
use crate::codec::{ProducerId, Version, WireMessage};
use crate::message::accept;

/// What the Java client counts against a producer's window for each message, besides its content and
/// its properties.
const MESSAGE_OVERHEAD: usize = 1024;

pub(super) struct Producers {
    /// The session and the number of each producer that has a window.
    windowed: BTreeSet<(i64, i64)>,
    pub(super) destinations: Destinations,
    /// How many bytes have been decompressed since the start of the input.
    pub(super) inflated: usize,
    version: Version,
    limits: Limits,
}

/// How a send takes effect.
#[derive(Clone, Copy)]
pub(super) enum SendMode {
    Plain,
    /// The client repeats the send after a reconnection. The number is [`SendId::unanswered`].
    Repeatable(usize),
    Transacted(TransactionId),
}

impl HeapSize for Producers {
    fn heap_size(&self) -> usize {
        heap::btree::<(i64, i64)>(self.windowed.len()) + self.destinations.heap_size()
    }
}

impl Producers {
    pub(super) fn new(version: Version, limits: Limits) -> Self {
        let (windowed, destinations) = Default::default();
        Self { windowed, destinations, inflated: 0, version, limits }
    }

    /// Checks a new producer's destination. Only a producer that has a window needs any state.
    pub(super) fn add(
        &mut self,
        broker: &mut dyn Broker,
        info: &ProducerInfo<'_>,
    ) -> Result<(), Failure> {
        if let Some(destination) = &info.destination {
            let to = self.destinations.resolve(broker, destination);
            match broker.check_target(to.map_err(|refusal| Class::Destination.of(refusal))?) {
                // A responder may create its producer after the requester has left.
                Err(refusal) if refusal.condition != Condition::Gone => return Err(refusal.into()),
                _ => {}
            }
        }
        if info.window_size > 0 {
            let limit = self.limits.links;
            if self.windowed.len() >= limit {
                let reason = format!("a connection may have {limit} producers with a window");
                return Err(Condition::LimitExceeded.because(reason).into());
            }
            self.windowed.insert((info.producer_id.session, info.producer_id.value));
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, producers: RangeInclusive<(i64, i64)>) {
        self.windowed.extract_if(producers, |_| true).for_each(drop);
    }

    /// Returns what an asynchronous send of `size` bytes takes of its producer's window, if it has one.
    #[inline]
    pub(super) fn window(&self, producer: Option<ProducerId<'_>>, size: usize) -> Option<Awaited> {
        let ProducerId { session, value, .. } = producer?;
        let size = (MESSAGE_OVERHEAD + size).try_into().unwrap_or(i32::MAX);
        self.windowed.contains(&(session, value)).then_some(Awaited::Window {
            session,
            producer: value,
            size,
        })
    }

    /// Validates a message that was decoded from `encoded`, and gives it to the router.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        context: &mut Context<'_>,
        encoded: &Bytes,
        message: &WireMessage<'_>,
        mode: SendMode,
    ) -> Result<RequestId, Failure> {
        let Context { broker, now, .. } = context;
        let accepted = accept(encoded, message, self.version, &self.limits, *now);
        if message.tail.compressed {
            let spent = accepted.as_ref().map_or(self.limits.message_size, |(_, size)| *size);
            self.inflated += spent;
        }
        let (mut incoming, head) = (accepted?.0, &message.head);
        if let Some(reply_to) = head.reply_to.as_ref().filter(|to| to.kind.is_temporary())
            && let Ok(address) = self.destinations.resolve(*broker, reply_to)
            && let [target] = address.targets()
            && target.destination.name() != reply_to.name
        {
            // In a network of brokers, the full name tells a responder which node to reply to.
            incoming.annotate().reply_to = Some(target.destination.clone());
        }
        let to = self.destinations.resolve(*broker, &head.destination);
        let to = to.map_err(|refusal| Class::Destination.of(refusal))?;
        Ok(match mode {
            SendMode::Plain => broker.send(to, incoming, None),
            SendMode::Transacted(transaction) => broker.send(to, incoming, Some(transaction)),
            SendMode::Repeatable(unanswered) => {
                let id = &head.message_id;
                let numbers = [id.producer.session, id.producer.value, id.sequence];
                broker.send_once(to, incoming, SendId { numbers, unanswered })
            }
        })
    }
}
