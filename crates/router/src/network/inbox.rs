//! What a link receives: each message once, however often it is sent.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use ferrymq_jms::{Condition, Destination, Message, Refusal, RequestId, Target};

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
use crate::resources::ResourceAlarm;
use crate::routing::{Route, RouteCache};
use crate::stash::QueueStore;
use ferrymq_store::{Definition, DeliveryCounts, Position, QueueId, QueueOp, Seq, StoredQueue};
use ferrymq_system::clock::MonotonicTime;

/// How far one node's messages have come.
pub(super) struct Inbox {
    id: QueueId,
    stream: Option<u64>,
    /// Every message below this number has been taken in.
    next: Seq,
    /// A repeat is confirmed no sooner than its original, which is at this position or before.
    position: Position,
}

/// What one link has read, and has yet to take in or to answer.
pub(super) struct Intake {
    node: Arc<Node>,
    stream: Option<u64>,
    pending: VecDeque<Item>,
    pub(super) pending_bytes: usize,
    pub(super) waiting_since: Option<MonotonicTime>,
    /// Memory that the next large message has already been given.
    pub(super) prepaid: Option<Arc<MemoryPermit>>,
    /// In order, each with the position that it waits for.
    pub(super) answers: VecDeque<(Position, PeerFrame)>,
    last_route: Option<(Destination, Arc<Route>)>,
    routes: RouteCache<Destination>,
}

pub(super) enum Item {
    Message(Seq, DeliveryCounts, Bytes),
    /// A [`PeerFrame::Sent`], which counts once the messages before it are in their queues.
    Tally(u64, u64),
}

/// The messages of one post.
#[derive(Default)]
struct ReceivedBatch {
    batch_messages: Vec<RoutedMessage>,
    refusals: Vec<PeerFrame>,
    last: Option<Seq>,
    is_persistent: bool,
    bytes: usize,
    entries: usize,
}

impl Inbox {
    pub(super) fn new(id: QueueId) -> Self {
        Self { id, stream: None, next: 0, position: 0 }
    }

    pub(super) fn restored(stored: &StoredQueue<'_>, stream: u64) -> Self {
        Self { id: stored.id, stream: Some(stream), next: stored.mark(), position: 0 }
    }

    /// What stands for it in the journal.
    pub(super) fn stash(&self) -> QueueStore {
        QueueStore::restored(self.id)
    }
}

impl Intake {
    pub(super) fn new(node: &Arc<Node>) -> Self {
        let (pending, answers, routes) = Default::default();
        Self {
            node: Arc::clone(node),
            stream: None,
            pending,
            pending_bytes: 0,
            waiting_since: None,
            prepaid: None,
            answers,
            last_route: None,
            routes,
        }
    }

    /// Starts counting afresh if the node has, as it does when it has lost its data.
    pub(super) fn follow(&mut self, router: &Router, stream: u64, effects: &mut Effects) {
        self.stream = Some(stream);
        let mut inbox = self.node.inbox.lock();
        if inbox.stream.replace(stream) != Some(stream) {
            inbox.next = 0;
            let definition = Definition::Inbox(self.node.name.to_string(), stream);
            record(router, QueueOp::Define(inbox.id, definition.into()), effects);
            record(router, QueueOp::Mark(inbox.id, 0), effects);
            router.disk.stage(effects);
        }
    }

    #[inline]
    pub(super) fn push(&mut self, item: Item) {
        self.pending_bytes += item.weight();
        self.pending.push_back(item);
    }

    /// Takes in all that there is room for, and shows `on_tally` the tallies among it.
    pub(super) fn flush(
        &mut self,
        router: &Router,
        effects: &mut Effects,
        mut on_tally: impl FnMut(u64, u64),
    ) {
        let node = Arc::clone(&self.node);
        let waiting_since = self.waiting_since.take();
        while !self.pending.is_empty() {
            let mut inbox = node.inbox.lock();
            if inbox.stream != self.stream {
                // A later link has other messages under these numbers.
                return (self.pending, self.pending_bytes) = Default::default();
            }
            let (mut load, permit) = (ReceivedBatch::default(), router.memory.permit());
            let shortage =
                self.fill(router, &mut inbox, (&mut load, &permit), effects, &mut on_tally);
            permit.add(load.bytes);
            self.post(router, &mut inbox, load, effects);
            if let Some(shortage) = shortage {
                self.waiting_since = waiting_since.or(Some(effects.now.monotonic));
                return router.resources.log_alarm(shortage, effects.now);
            }
        }
    }

    fn fill(
        &mut self,
        router: &Router,
        inbox: &mut Inbox,
        (load, permit): (&mut ReceivedBatch, &Arc<MemoryPermit>),
        effects: &mut Effects,
        on_tally: &mut impl FnMut(u64, u64),
    ) -> Option<ResourceAlarm> {
        let (supply, limits) = (router.resources.state(effects.now), &router.settings.limits);
        while batch_has_room(&router.memory, load.entries, load.bytes) {
            let item = self.pending.pop_front()?;
            self.pending_bytes -= item.weight();
            let (seq, attempts, stored) = match item {
                Item::Message(seq, attempts, stored) => (seq, attempts, stored),
                Item::Tally(want, count) => {
                    on_tally(want, count);
                    continue;
                }
            };
            let prepaid = self.prepaid.take_if(|it| it.bytes() / 2 <= stored.len());
            let revived =
                wire::revive(stored.clone(), router.settings.formats, limits, effects.now.wall);
            let is_persistent =
                revived.as_ref().is_ok_and(|(incoming, _)| incoming.headers.persistent);
            let supply = if prepaid.is_some() { supply.with_reserved_memory() } else { supply };
            // It is let in until memory is quite full: to wait sooner could deadlock two outboxes.
            if let Some(shortage) = supply.alarm_for(is_persistent, || true) {
                let item = self.pending.push_front_mut(Item::Message(seq, attempts, stored));
                (self.pending_bytes, self.prepaid) = (self.pending_bytes + item.weight(), prepaid);
                return Some(shortage);
            }
            // A repeat is checked too, since its refusal may have been lost with the last link.
            let routed = revived.and_then(|(incoming, mut metadata)| {
                let route;
                (metadata.destination, route) =
                    self.route(router, metadata.destination, effects)?;
                Ok((
                    Message::new(incoming, metadata, prepaid.as_ref().unwrap_or(permit).clone()),
                    route,
                ))
            });
            let is_new = seq >= inbox.next;
            (inbox.next, load.last) = (inbox.next.max(seq.saturating_add(1)), Some(seq));
            match routed {
                Ok((message, route)) if is_new => {
                    load.is_persistent |= is_persistent;
                    load.bytes += if prepaid.is_some() { 0 } else { stored.len() };
                    load.bytes += Memory::overhead(route.unfiltered.max(1));
                    load.entries += route.queues.len();
                    let new_entry = NewEntry::relayed(message, attempts);
                    load.batch_messages.push(RoutedMessage {
                        request_id: RequestId(seq),
                        entry: new_entry,
                        route,
                    });
                }
                Ok(_) => {}
                Err(gone) if gone.condition == Condition::Gone => router.counts.count_drop(&gone),
                Err(why) => load.refusals.push(PeerFrame::Refuse(seq, why.reason)),
            }
        }
        None
    }

    /// The inbox's new number goes into the same journal record as the messages.
    fn post(
        &mut self,
        router: &Router,
        inbox: &mut Inbox,
        mut load: ReceivedBatch,
        effects: &mut Effects,
    ) {
        let Some(last) = load.last else { return };
        self.node.received.add(load.batch_messages.len() as u64);
        let mark = (load.is_persistent && router.disk.exists()).then_some((inbox.id, inbox.next));
        let unroutable = publish(
            &mut router.change(effects),
            &mut load.batch_messages,
            &[],
            PublishMode::Relayed(mark),
        );
        let refusal = |(RequestId(seq), why): (_, Refusal)| PeerFrame::Refuse(seq, why.reason);
        load.refusals.extend(unroutable.into_iter().map(refusal));
        effects.depend_on(inbox.position);
        inbox.position = effects.position(Log::Journal);
        self.answers
            .pop_back_if(|(at, it)| *at == inbox.position && matches!(it, PeerFrame::Have(_)));
        let answers = load.refusals.into_iter().chain([PeerFrame::Have(last)]);
        self.answers.extend(answers.map(|answer| (inbox.position, answer)));
    }

    /// What a message's destination is called here, and the route to it.
    #[inline]
    fn route(
        &mut self,
        router: &Router,
        to: Destination,
        effects: &mut Effects,
    ) -> Result<(Destination, Arc<Route>), Refusal> {
        let generation = router.route_generation.get();
        let is_current = |route: &Route| route.generation == generation;
        let route = match self.last_route.take().filter(|it| it.0 == to && is_current(&it.1)) {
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
    fn weight(&self) -> usize {
        match self {
            Self::Message(.., stored) => stored.len(),
            Self::Tally(..) => size_of::<Self>(),
        }
    }
}
