//! The consumers of the load generator's OpenWire client.

use std::borrow::Cow;

use ferrymq_jms::{Limits, Output, Value};
use ferrymq_openwire::codec::command::{ConsumerInfo, MessageAck};
use ferrymq_openwire::codec::primitive::read_map;
use ferrymq_openwire::codec::{
    Command, CommandHeader, ConsumerId, Dispatch, MessageId, ProducerId, Text, WireDestination,
    WireMessage, type_code,
};

use super::{SESSION, SET_UP, VERSION, destination, request};
use crate::Error;
use crate::client::Subscription;
use crate::options::Ack;
use crate::payload::Stamp;
use crate::properties::PropertyCheck;
use crate::shared::Shared;
use crate::verifier::ReceivedMessage;

pub(super) struct Receiver<'a> {
    shared: &'a Shared,
    connection_id: Vec<u8>,
    subscriptions: Vec<Subscription>,
    /// For each subscription, the messages that it has not acknowledged yet.
    batches: Vec<Batch>,
    /// The indexes of the batches that have any.
    pending: Vec<usize>,
    properties: PropertyCheck,
}

#[derive(Clone, Default)]
struct Batch {
    count: i32,
    destination: WireDestination<'static>,
    first: OwnedId,
    last: OwnedId,
}

/// A message id that outlives its frame.
#[derive(Clone, Default)]
struct OwnedId {
    connection: Vec<u8>,
    /// The producer's two numbers, the sequence number and the broker's.
    numbers: [i64; 4],
}

impl OwnedId {
    #[inline]
    fn set(&mut self, MessageId { producer, sequence, broker_sequence, .. }: MessageId<'_>) {
        producer.connection.0.clone_into(&mut self.connection);
        self.numbers = [producer.session, producer.value, sequence, broker_sequence];
    }

    fn get(&self) -> MessageId<'_> {
        let [session, value, sequence, broker_sequence] = self.numbers;
        let producer = ProducerId { connection: Text(&self.connection), session, value };
        MessageId { text: None, producer, sequence, broker_sequence }
    }
}

impl<'a> Receiver<'a> {
    pub(super) fn new(shared: &'a Shared, subscriptions: Vec<Subscription>) -> Self {
        let (batches, pending) = (vec![Batch::default(); subscriptions.len()], Vec::new());
        let properties = PropertyCheck::new(shared.options.properties);
        Self { shared, connection_id: Vec::new(), subscriptions, batches, pending, properties }
    }

    /// Creates the consumers, and returns their number.
    pub(super) fn subscribe(
        &mut self,
        connection: Text<'_>,
        output: &mut Output,
    ) -> Result<usize, Error> {
        let options = &self.shared.options;
        self.connection_id = connection.0.to_vec();
        for (index, subscription) in self.subscriptions.iter().enumerate() {
            let priority = i8::try_from(if options.priorities { subscription.number } else { 0 });
            let info = ConsumerInfo {
                consumer_id: ConsumerId { connection, session: SESSION, value: index as i64 },
                destination: destination(&subscription.address),
                prefetch_size: options.prefetch.cast_signed(),
                dispatch_async: true,
                selector: subscription.selector.as_deref().map(Cow::from),
                retroactive: options.replay,
                priority: priority.or(Err(Error::Usage("OpenWire has only 128 priorities")))?,
                ..ConsumerInfo::default()
            };
            request(SET_UP, &info, output);
        }
        Ok(self.subscriptions.len())
    }

    /// Checks a dispatched message, and acknowledges it now or with its batch.
    #[inline]
    pub(super) fn accept(
        &mut self,
        dispatch: &Dispatch<'_>,
        output: &mut Output,
    ) -> Result<Option<ReceivedMessage>, Error> {
        let Some(message) = &dispatch.message else { return Ok(None) };
        let index = dispatch.consumer_id.value as usize;
        let stamp = self.read(message).ok_or(Error::Altered)?;
        let unknown = || Error::protocol("a dispatch is for no consumer");
        let batch = self.batches.get_mut(index).ok_or_else(unknown)?;
        if batch.count == 0 {
            batch.first.set(message.head.message_id);
            if batch.destination != message.head.destination {
                batch.destination = message.head.destination.clone().into_owned();
            }
            self.pending.push(index);
        }
        batch.last.set(message.head.message_id);
        batch.count += 1;
        // OpenWire has no deliveries that settle themselves, so those are acknowledged in batches too.
        if self.shared.options.ack == Ack::Each {
            self.acknowledge_batches(output);
        }
        Ok(Some(ReceivedMessage { subscription: self.subscriptions[index].number, stamp }))
    }

    #[inline]
    pub(super) fn acknowledge_batches(&mut self, output: &mut Output) {
        for index in self.pending.drain(..) {
            let (batch, connection) = (&mut self.batches[index], Text(&self.connection_id));
            let message_count = std::mem::take(&mut batch.count);
            let ack = MessageAck {
                destination: Some(batch.destination.borrowed()),
                consumer_id: ConsumerId { connection, session: SESSION, value: index as i64 },
                ack_type: MessageAck::STANDARD,
                first_message_id: Some(batch.first.get()),
                last_message_id: Some(batch.last.get()),
                message_count,
                ..MessageAck::default()
            };
            ack.write_frame(CommandHeader::default(), VERSION, output.frames());
        }
    }

    /// Returns the stamp of a message, or `None` if its body or properties were altered.
    #[inline]
    fn read(&mut self, message: &WireMessage<'_>) -> Option<Stamp> {
        let (payload, content) = (&self.shared.payload, message.content?);
        let stamp = match message.type_code {
            type_code::TEXT_MESSAGE => payload.decode(content.get(size_of::<u32>()..)?)?,
            type_code::MAP_MESSAGE => payload.decode_map(strings(content)?.into_iter())?,
            _ => payload.decode(content)?,
        };
        let properties = message.tail.properties.unwrap_or_default();
        let is_intact = self.properties.recognizes(properties)
            || self.properties.learn(properties, strings(properties)?.into_iter());
        is_intact.then_some(stamp)
    }
}

/// Returns the entries of a primitive map that are strings.
fn strings(map: &[u8]) -> Option<Vec<(&[u8], &[u8])>> {
    let entries =
        read_map(map, &Limits::default()).ok()?.into_iter().filter_map(|entry| match entry {
            (Value::String(Cow::Borrowed(name)), Value::String(Cow::Borrowed(value))) => {
                Some((name.as_bytes(), value.as_bytes()))
            }
            _ => None,
        });
    Some(entries.collect())
}
