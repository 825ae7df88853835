//! The receiving half of a link. It publishes each message once, however often the peer sends it.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use ferrymq_jms::{Condition, Destination, Message, Refusal, RequestId, Target};
use ferrymq_store::{Definition, DeliveryCounts, Position, QueueId, QueueOp, Seq, StoredQueue};
use ferrymq_system::Permit;
use ferrymq_system::clock::MonotonicTime;

use super::interests::record;
use super::names::check_relayed;
use super::nodes::Node;
use super::wire::{self, PeerFrame};
use crate::Router;
use crate::disk::Log;
use crate::effects::Effects;
use crate::publish::{PublishMode, RoutedMessage, batch_has_room, publish};
use crate::queue::NewEntry;
use crate::queue_store::QueueStore;
use crate::resources::{Admission, Demand, Holding, MemoryPermit, Shortage};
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
    /// The room that was reserved for a large message while it was read.
    pub(super) reserved: Option<Box<Permit>>,
    pub(super) admission: Admission,
    /// The replies in order, each with the journal position that it waits for.
    pub(super) replies: VecDeque<(Position, PeerFrame)>,
    last_route: Option<(Destination, Arc<Route>)>,
    routes: RouteCache<Destination>,
}

/// A received frame that must be processed in order with the messages.
pub(super) enum Item {
    /// A message, with the permit that counts its bytes.
    Message(Seq, DeliveryCounts, Bytes, Arc<MemoryPermit>),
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
            reserved: None,
            admission: Admission::default(),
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
                return (self.pending, self.pending_bytes, self.admission) = Default::default();
            }
            let mut batch = ReceivedBatch::default();
            let shortage =
                self.fill_batch(router, &mut inbound, &mut batch, effects, &mut on_forwarded);
            effects.has_reserved_scratch = self.admission.has_reserved_scratch();
            self.publish_batch(router, &mut inbound, batch, effects);
            effects.has_reserved_scratch = false;
            self.admission.end_batch();
            if let Some(shortage) = shortage {
                let (now, since) =
                    (effects.now.monotonic, waiting_since.unwrap_or(effects.now.monotonic));
                self.waiting_since = Some(since);
                return router.resources.note_wait(shortage, since, now);
            }
        }
        self.reserved = None;
    }

    /// Moves pending messages into `batch` until it is full. Returns the shortage that stopped it, if
    /// one did.
    fn fill_batch(
        &mut self,
        router: &Router,
        inbound: &mut InboundStream,
        batch: &mut ReceivedBatch,
        effects: &mut Effects,
        on_forwarded: &mut impl FnMut(u64, u64),
    ) -> Option<Shortage> {
        let (formats, limits) = (&router.settings.formats, &router.settings.limits());
        while batch_has_room(router.memory(), batch.entries, batch.bytes) {
            let item = self.pending.pop_front()?;
            self.pending_bytes -= item.size();
            let (seq, counts, stored, memory) = match item {
                Item::Message(seq, counts, stored, memory) => (seq, counts, stored, memory),
                Item::Forwarded(demand_id, count) => {
                    on_forwarded(demand_id, count);
                    continue;
                }
            };
            // A duplicate is validated too, because its refusal may have been lost with the
            // previous link.
            let decoded = wire::decode_message(stored.clone(), *formats, limits, effects.now.wall);
            let routed = decoded.and_then(|(incoming, mut metadata)| {
                let route;
                (metadata.destination, route) =
                    self.route(router, metadata.destination, effects)?;
                Ok((Message::new(incoming, metadata, memory.clone()), route))
            });
            match &routed {
                Ok((message, route)) if seq >= inbound.next => {
                    if let Err(shortage) = self.admit(router, message, route) {
                        let item =
                            self.pending.push_front_mut(Item::Message(seq, counts, stored, memory));
                        self.pending_bytes += item.size();
                        return Some(shortage);
                    }
                }
                _ => self.admission.leave_lines(),
            }
            let is_new = seq >= inbound.next;
            (inbound.next, batch.last) = (inbound.next.max(seq.saturating_add(1)), Some(seq));
            match routed {
                Ok((message, route)) if is_new => {
                    batch.is_persistent |= message.headers().persistent;
                    batch.bytes += stored.len() + Message::OVERHEAD;
                    batch.entries += route.max_copies();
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

    /// A relayed message may draw on the reserves. Waiting any sooner could deadlock two nodes that
    /// forward to each other.
    #[inline]
    fn admit(&mut self, router: &Router, message: &Message, route: &Route) -> Result<(), Shortage> {
        let mut demand = Demand::new(true, self.pending_bytes);
        demand.add(route, message.incoming());
        demand.reserved = self.reserved.as_deref();
        self.admission.admit(&router.resources, &demand, || Holding::of(&route.queues))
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
        let route = match self
            .last_route
            .take()
            .filter(|(last, route)| *last == to && route.is_current(router))
        {
            Some((_, route)) => route,
            None => match self.routes.get(&to, router) {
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
                    self.routes.insert(to.clone(), route, router)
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
            Self::Message(_, _, stored, _) => stored.len(),
            Self::Forwarded(..) => size_of::<Self>(),
        }
    }
}
