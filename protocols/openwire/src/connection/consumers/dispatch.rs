//! Writes deliveries as dispatches, and records each one for its acknowledgement.

use std::collections::VecDeque;
use std::vec::Drain;

use ferrymq_jms::heap::{self, Buffer, HeapSize};
use ferrymq_jms::{Context, Delivery, Destination, Event, Outcome, Timestamp};

use super::Consumers;
use crate::codec::{ConsumerId, MessageId, Text, Version, WireDestination, text};
use crate::connection::advisories::Advisories;
use crate::connection::consumer::Consumer;
use crate::connection::destinations::wire_name;
use crate::connection::dispatches::{DispatchRecord, Identity, Status, identity};
use crate::message::{Addressing, Renderer, numbered};

/// A connection's first sequence number is its start time in milliseconds, shifted by this many bits.
/// The numbers thus also rise across a reconnection, and an old one never names a new dispatch.
const SEQUENCE_BITS_PER_MS: u32 = 20;

/// The number of suppressed messages that a connection remembers.
const MAX_SUPPRESSED: usize = 1 << 16;

/// What all of a connection's dispatches share.
pub(in crate::connection) struct Dispatcher {
    renderer: Renderer,
    pub(in crate::connection) advisories: Advisories,
    pub(super) ids: DispatchIds,
}

pub(super) struct DispatchIds {
    /// The client's connection id, as it is encoded.
    connection: Box<[u8]>,
    /// The broker's number for the connection.
    number: u64,
    last_sequence: i64,
    /// When the connection was made, if the client has reconnected.
    pub(super) reconnected_at: Option<Timestamp>,
    /// The messages that the client has hidden as duplicates, oldest first. Each gets a new
    /// identity when it is dispatched again.
    suppressed: VecDeque<Identity>,
    is_suppressed: foldhash::HashSet<Identity>,
}

impl HeapSize for Dispatcher {
    fn heap_size(&self) -> usize {
        self.renderer.heap_size()
            + self.advisories.heap_size()
            + heap::allocation(self.ids.connection.len())
            + self.ids.suppressed.buffer_size()
            + heap::hash_table::<Identity>(self.ids.is_suppressed.capacity())
    }
}

impl Dispatcher {
    pub(in crate::connection) fn new(
        version: Version,
        connection_id: &str,
        number: u64,
        is_reconnect: bool,
        now: Timestamp,
    ) -> Self {
        let ids = DispatchIds {
            connection: text::encode(connection_id).into(),
            number,
            last_sequence: now.millis() << SEQUENCE_BITS_PER_MS,
            reconnected_at: is_reconnect.then_some(now),
            suppressed: VecDeque::new(),
            is_suppressed: Default::default(),
        };
        Self { renderer: Renderer::new(version), advisories: Advisories::new(version), ids }
    }

    /// Returns the client's connection id.
    #[inline]
    pub(in crate::connection) fn connection(&self) -> Text<'_> {
        Text(&self.ids.connection)
    }

    /// Announces that a temporary destination exists, or no longer does.
    pub(in crate::connection) fn announce(
        &mut self,
        context: &mut Context<'_>,
        destination: &Destination,
        exists: bool,
    ) {
        self.advisories.announce(context, Text(&self.ids.connection), destination, exists);
    }
}

impl DispatchIds {
    pub(super) fn remember_suppressed(&mut self, identity: Identity) {
        if self.is_suppressed.insert(identity) {
            self.suppressed.push_back(identity);
        }
        if self.suppressed.len() > MAX_SUPPRESSED {
            self.suppressed.pop_front().map(|oldest| self.is_suppressed.remove(&oldest));
        }
    }
}

impl Consumers {
    /// Writes `first`, and the deliveries for the same consumer that directly follow it in `later`.
    #[inline]
    pub(in crate::connection) fn deliver(
        &mut self,
        context: &mut Context<'_>,
        Dispatcher { renderer, advisories, ids }: &mut Dispatcher,
        first: Delivery,
        later: &mut Drain<'_, Event>,
    ) {
        let id = first.consumer;
        let mut deliveries = first.with_consecutive(later);
        self.by_id.update(&id, |consumer| {
            let mut addressing = ToConsumer { consumer, advisories, ids };
            for delivery in deliveries.by_ref() {
                renderer.write(context, &delivery, &mut addressing);
            }
        });
        for Delivery { tag, .. } in deliveries {
            // The consumer is gone. A settlement outside a transaction cannot be refused.
            let _ = context.broker.settle(id, tag..tag + 1, Outcome::Requeued, None);
        }
    }
}

struct ToConsumer<'a> {
    consumer: &'a mut Consumer,
    advisories: &'a mut Advisories,
    ids: &'a mut DispatchIds,
}

impl Addressing for ToConsumer<'_> {
    #[inline]
    fn consumer<'a>(
        &'a self,
        context: &Context<'_>,
        destination: &'a Destination,
    ) -> (ConsumerId<'a>, WireDestination<'a>) {
        let own = self.consumer.destination.as_ref().map(WireDestination::borrowed);
        let destination = own.unwrap_or_else(|| wire_name(context.broker, destination));
        (self.consumer.key.id(Text(&self.ids.connection)), destination)
    }

    fn reply_to(
        &mut self,
        context: &mut Context<'_>,
        address: &WireDestination<'_>,
    ) -> WireDestination<'static> {
        if !address.kind.is_temporary() {
            return address.clone().into_owned();
        }
        let destination = Destination::new(address.kind, &*address.name);
        if context.broker.reveal_temporary(&destination) {
            self.advisories.announce(context, Text(&self.ids.connection), &destination, true);
        }
        wire_name(context.broker, &destination).into_owned()
    }

    #[inline]
    fn record(&mut self, delivery: &Delivery, id: &mut MessageId<'_>) -> Option<String> {
        let ids = &mut *self.ids;
        ids.last_sequence += 1;
        id.broker_sequence = ids.last_sequence;
        let mut former_text = None;
        if !ids.is_suppressed.is_empty() && ids.is_suppressed.contains(&identity(id)) {
            former_text = Some(id.to_string());
            let (connection, session) = (Text(b"ID:ferrymq"), ids.number.cast_signed());
            (id.producer, id.sequence) = numbered(connection, session, id.broker_sequence as u64);
        }
        let arrived = delivery.message.metadata().arrived;
        self.consumer.record_dispatch(delivery.tag);
        self.consumer.dispatches.push(DispatchRecord {
            sequence: id.broker_sequence,
            tag: delivery.tag,
            identity: identity(id),
            predates_connection: Some(arrived) <= ids.reconnected_at,
            is_redelivered: delivery.redeliveries > 0,
            status: Status::Unsettled,
        });
        former_text
    }
}
