//! The receiving half of a link. It publishes each message once, however often the peer sends it.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use ferrymq_jms::{Condition, Destination, Message, Refusal, RequestId, Target};
use ferrymq_store::{Definition, DeliveryCounts, Position, QueueId, QueueOp, Seq, StoredQueue};
use ferrymq_system::clock::MonotonicTime;

use super::interests::record;
use super::names::check_relayed;
use super::nodes::Node;
use super::wire::{self, PeerFrame};
use crate::Router;
use crate::disk::Log;
use crate::effects::Effects;
use crate::memory::{Memory, MemoryPermit};
use crate::publish::{PublishMode, RoutedMessage, batch_has_room, publish};
use crate::queue::NewEntry;
use crate::queue_store::QueueStore;
use crate::resources::ResourceAlarm;
use crate::routing::{Route, RouteCache};

/// How much of a peer's stream of messages this node has received. It is journaled, and outlives
/// the link.
pub(super) struct InboundStream {
    id: QueueId,
    stream: Option<u64>,
    /// Every message below this sequence number has been published or refused.
    next: Seq,
    /// The journal position of the last received message. A duplicate is acknowledged only once
    /// this is durable, and so never before its original.
    position: Position,
}

/// The messages that one link has read and not yet published, and the replies that it has yet to
/// send.
pub(super) struct Receiver {
    node: Arc<Node>,
    stream: Option<u64>,
    pending: VecDeque<Item>,
    pub(super) pending_bytes: usize,
    /// Since when the pending messages have been waiting for memory or disk space.
    pub(super) waiting_since: Option<MonotonicTime>,
    /// The memory permit that was reserved for the next large message while it was read.
    pub(super) reserved_memory: Option<Arc<MemoryPermit>>,
    /// The replies in order, each with the journal position that it waits for.
    pub(super) replies: VecDeque<(Position, PeerFrame)>,
    last_route: Option<(Destination, Arc<Route>)>,
    routes: RouteCache<Destination>,
}

/// A received frame that must be processed in order with the messages.
pub(super) enum Item {
    Message(Seq, DeliveryCounts, Bytes),
    /// A [`PeerFrame::Forwarded`], which takes effect once the messages before it are in their
    /// queues.
    Forwarded(u64, u64),
}

/// The messages that are published together.
#[derive(Default)]
struct ReceivedBatch {
    messages: Vec<RoutedMessage>,
    refusals: Vec<PeerFrame>,
    last: Option<Seq>,
    is_persistent: bool,
    bytes: usize,
    entries: usize,
}

impl InboundStream {
    pub(super) fn new(id: QueueId) -> Self {
        Self { id, stream: None, next: 0, position: 0 }
    }

    pub(super) fn restored(stored: &StoredQueue<'_>, stream: u64) -> Self {
        Self { id: stored.id, stream: Some(stream), next: stored.mark(), position: 0 }
    }

    /// Returns the handle by which the stream's record is deleted from the journal.
    pub(super) fn store(&self) -> QueueStore {
        QueueStore::restored(self.id)
    }
}

impl Receiver {
    pub(super) fn new(node: &Arc<Node>) -> Self {
        let (pending, replies, routes) = Default::default();
        Self {
            node: Arc::clone(node),
            stream: None,
            pending,
            pending_bytes: 0,
            waiting_since: None,
            reserved_memory: None,
            replies,
            last_route: None,
            routes,
        }
    }

    /// Sets the peer's stream id. A new id, as after the peer has lost its data, restarts the
    /// sequence numbers.
    pub(super) fn set_stream(&mut self, router: &Router, stream: u64, effects: &mut Effects) {
        self.stream = Some(stream);
        let mut inbound = self.node.inbound.lock();
        if inbound.stream.replace(stream) != Some(stream) {
            inbound.next = 0;
            let definition = Definition::Inbox(self.node.name.to_string(), stream);
            record(router, QueueOp::Define(inbound.id, definition.into()), effects);
            record(router, QueueOp::Mark(inbound.id, 0), effects);
            router.disk.stage(effects);
        }
    }

    #[inline]
    pub(super) fn push(&mut self, item: Item) {
        self.pending_bytes += item.size();
        self.pending.push_back(item);
    }

    /// Publishes the pending messages as far as memory and disk space allow, and calls
    /// `on_forwarded` for each [`Item::Forwarded`] among them.
    pub(super) fn flush(
        &mut self,
        router: &Router,
        effects: &mut Effects,
        mut on_forwarded: impl FnMut(u64, u64),
    ) {
        let node = Arc::clone(&self.node);
        let waiting_since = self.waiting_since.take();
        while !self.pending.is_empty() {
            let mut inbound = node.inbound.lock();
            if inbound.stream != self.stream {
                // A newer link has begun another stream, in which these sequence numbers mean other
                // messages.
                return (self.pending, self.pending_bytes) = Default::default();
            }
            let (mut batch, permit) = (ReceivedBatch::default(), router.memory.empty_permit());
            let alarm = self.fill_batch(
                router,
                &mut inbound,
                (&mut batch, &permit),
                effects,
                &mut on_forwarded,
            );
            permit.add(batch.bytes);
            self.publish_batch(router, &mut inbound, batch, effects);
            if let Some(alarm) = alarm {
                self.waiting_since = waiting_since.or(Some(effects.now.monotonic));
                return router.resources.log_alarm(alarm, effects.now);
            }
        }
    }

    /// Moves pending messages into `batch` until it is full. Returns the alarm that stopped it, if
    /// one did.
    fn fill_batch(
        &mut self,
        router: &Router,
        inbound: &mut InboundStream,
        (batch, permit): (&mut ReceivedBatch, &Arc<MemoryPermit>),
        effects: &mut Effects,
        on_forwarded: &mut impl FnMut(u64, u64),
    ) -> Option<ResourceAlarm> {
        let (resources, limits) = (router.resources.state(effects.now), &router.settings.limits);
        while batch_has_room(&router.memory, batch.entries, batch.bytes) {
            let item = self.pending.pop_front()?;
            self.pending_bytes -= item.size();
            let (seq, counts, stored) = match item {
                Item::Message(seq, counts, stored) => (seq, counts, stored),
                Item::Forwarded(demand_id, count) => {
                    on_forwarded(demand_id, count);
                    continue;
                }
            };
            let reserved_memory =
                self.reserved_memory.take_if(|reserved| reserved.bytes() / 2 <= stored.len());
            let decoded = wire::decode_message(
                stored.clone(),
                router.settings.formats,
                limits,
                effects.now.wall,
            );
            let is_persistent =
                decoded.as_ref().is_ok_and(|(incoming, _)| incoming.headers.persistent);
            let resources = if reserved_memory.is_some() {
                resources.with_reserved_memory()
            } else {
                resources
            };
            // Messages are accepted until memory is completely full. Waiting any sooner could
            // deadlock two nodes that forward to each other.
            if let Some(alarm) = resources.alarm_for(is_persistent, || true) {
                let item = self.pending.push_front_mut(Item::Message(seq, counts, stored));
                (self.pending_bytes, self.reserved_memory) =
                    (self.pending_bytes + item.size(), reserved_memory);
                return Some(alarm);
            }
            // A duplicate is validated too, because its refusal may have been lost with the
            // previous link.
            let routed = decoded.and_then(|(incoming, mut metadata)| {
                let route;
                (metadata.destination, route) =
                    self.route(router, metadata.destination, effects)?;
                Ok((
                    Message::new(
                        incoming,
                        metadata,
                        reserved_memory.as_ref().unwrap_or(permit).clone(),
                    ),
                    route,
                ))
            });
            let is_new = seq >= inbound.next;
            (inbound.next, batch.last) = (inbound.next.max(seq.saturating_add(1)), Some(seq));
            match routed {
                Ok((message, route)) if is_new => {
                    batch.is_persistent |= is_persistent;
                    batch.bytes += if reserved_memory.is_some() { 0 } else { stored.len() };
                    batch.bytes += Memory::overhead(route.unfiltered.max(1));
                    batch.entries += route.queues.len();
                    let new_entry = NewEntry::relayed(message, counts);
                    batch.messages.push(RoutedMessage {
                        request_id: RequestId(seq),
                        entry: new_entry,
                        route,
                    });
                }
                Ok(_) => {}
                Err(gone) if gone.condition == Condition::Gone => router.counts.count_drop(&gone),
                Err(why) => batch.refusals.push(PeerFrame::Refuse(seq, why.reason)),
            }
        }
        None
    }

    /// Publishes a batch and queues the replies. The stream's new sequence number goes into the
    /// same journal record as the messages.
    fn publish_batch(
        &mut self,
        router: &Router,
        inbound: &mut InboundStream,
        mut batch: ReceivedBatch,
        effects: &mut Effects,
    ) {
        let Some(last) = batch.last else { return };
        self.node.received.add(batch.messages.len() as u64);
        let mark =
            (batch.is_persistent && router.disk.exists()).then_some((inbound.id, inbound.next));
        let unroutable = publish(
            &mut router.change(effects),
            &mut batch.messages,
            &[],
            PublishMode::Relayed(mark),
        );
        let refusal = |(RequestId(seq), why): (_, Refusal)| PeerFrame::Refuse(seq, why.reason);
        batch.refusals.extend(unroutable.into_iter().map(refusal));
        effects.depend_on(inbound.position);
        inbound.position = effects.position(Log::Journal);
        self.replies.pop_back_if(|(at, reply)| {
            *at == inbound.position && matches!(reply, PeerFrame::Ack(_))
        });
        let replies = batch.refusals.into_iter().chain([PeerFrame::Ack(last)]);
        self.replies.extend(replies.map(|reply| (inbound.position, reply)));
    }

    /// Returns the local name of a message's destination, and the route to it.
    #[inline]
    fn route(
        &mut self,
        router: &Router,
        to: Destination,
        effects: &mut Effects,
    ) -> Result<(Destination, Arc<Route>), Refusal> {
        let generation = router.route_generation.get();
        let is_current = |route: &Route| route.generation == generation;
        let route =
            match self.last_route.take().filter(|(last, route)| *last == to && is_current(route)) {
                Some((_, route)) => route,
                None => match self.routes.get(&to, generation) {
                    Some(route) => route,
                    None => {
                        let destination = router
                            .network
                            .mesh()
                            .map_or_else(|| to.clone(), |mesh| mesh.localized(&to));
                        check_relayed(router, &destination)?;
                        let route = Route::find(
                            &mut router.change(effects),
                            &Target { destination, subscription: None },
                        )?;
                        self.routes.insert(to.clone(), route)
                    }
                },
            };
        let (_, route) = self.last_route.insert((to, route));
        Ok((route.target.destination.clone(), Arc::clone(route)))
    }
}

impl Item {
    #[inline]
    fn size(&self) -> usize {
        match self {
            Self::Message(.., stored) => stored.len(),
            Self::Forwarded(..) => size_of::<Self>(),
        }
    }
}
