//! What a link receives: each message once, however often it is sent.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use ferrymq_jms::{Condition, Destination, Message, Refusal, Target, Ticket};

use super::nodes::Node;
use super::wire::{self, Word};
use crate::router::destinations::Route;
use crate::router::disk::Log;
use crate::router::effects::Effects;
use crate::router::memory::{Charge, Memory};
use crate::router::post::{Mode, Parcel};
use crate::router::queue::Arrival;
use crate::router::route_cache::RouteCache;
use crate::router::stash::Stash;
use crate::router::{Router, Shortage};
use crate::store::{Attempts, Definition, Note, Position, QueueId, Seq, StoredQueue};
use crate::system::clock::MonotonicTime;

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
    pub(super) prepaid: Option<Arc<Charge>>,
    /// In order, each with the position that it waits for.
    pub(super) answers: VecDeque<(Position, Word)>,
    last_route: Option<(Destination, Arc<Route>)>,
    routes: RouteCache<Destination>,
}

pub(super) enum Item {
    Message(Seq, Attempts, Bytes),
    /// A [`Word::Sent`], which counts once the messages before it are in their queues.
    Tally(u64, u64),
}

/// The messages of one post.
#[derive(Default)]
struct Load {
    parcels: Vec<Parcel>,
    refusals: Vec<Word>,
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
    pub(super) fn stash(&self) -> Stash {
        Stash::restored(self.id)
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
            router.record(Note::Define(inbox.id, definition.into()), effects);
            router.record(Note::Mark(inbox.id, 0), effects);
            router.follow_up(effects);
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
            let (mut load, charge) = (Load::default(), router.memory.charge());
            let shortage =
                self.fill(router, &mut inbox, (&mut load, &charge), effects, &mut on_tally);
            charge.add(load.bytes);
            self.post(router, &mut inbox, load, effects);
            if let Some(shortage) = shortage {
                self.waiting_since = waiting_since.or(Some(effects.now.monotonic));
                return router.report(shortage, effects.now);
            }
        }
    }

    fn fill(
        &mut self,
        router: &Router,
        inbox: &mut Inbox,
        (load, charge): (&mut Load, &Arc<Charge>),
        effects: &mut Effects,
        on_tally: &mut impl FnMut(u64, u64),
    ) -> Option<Shortage> {
        let (supply, limits) = (router.supply(effects.now), &router.settings.limits);
        while router.may_add_to_post(load.entries, load.bytes) {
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
            let revived = wire::revive(stored.clone(), limits, effects.now.wall);
            let is_persistent = revived.as_ref().is_ok_and(|(draft, _)| draft.headers.persistent);
            let supply = if prepaid.is_some() { supply.prepaid() } else { supply };
            // It is let in until memory is quite full: to wait sooner could deadlock two outboxes.
            if let Some(shortage) = supply.lacks(is_persistent, || true) {
                let item = self.pending.push_front_mut(Item::Message(seq, attempts, stored));
                (self.pending_bytes, self.prepaid) = (self.pending_bytes + item.weight(), prepaid);
                return Some(shortage);
            }
            // A repeat is checked too, since its refusal may have been lost with the last link.
            let routed = revived.and_then(|(draft, mut stamp)| {
                let route;
                (stamp.destination, route) = self.route(router, stamp.destination, effects)?;
                Ok((Message::new(draft, stamp, prepaid.as_ref().unwrap_or(charge).clone()), route))
            });
            let is_new = seq >= inbox.next;
            (inbox.next, load.last) = (inbox.next.max(seq.saturating_add(1)), Some(seq));
            match routed {
                Ok((message, route)) if is_new => {
                    load.is_persistent |= is_persistent;
                    load.bytes += if prepaid.is_some() { 0 } else { stored.len() };
                    load.bytes += Memory::overhead(route.unfiltered.max(1));
                    load.entries += route.queues.len();
                    let arrival = Arrival::relayed(message, attempts);
                    load.parcels.push(Parcel { ticket: Ticket(seq), arrival, route });
                }
                Ok(_) => {}
                Err(gone) if gone.condition == Condition::Gone => router.count_drop(&gone),
                Err(why) => load.refusals.push(Word::Refuse(seq, why.reason)),
            }
        }
        None
    }

    /// The inbox's new number goes into the same journal record as the messages.
    fn post(&mut self, router: &Router, inbox: &mut Inbox, mut load: Load, effects: &mut Effects) {
        let Some(last) = load.last else { return };
        self.node.received.add(load.parcels.len() as u64);
        let mark = (load.is_persistent && router.disk.is_some()).then_some((inbox.id, inbox.next));
        let unroutable = router.post(&mut load.parcels, &[], Mode::Relay(mark), effects);
        let refusal = |(Ticket(seq), why): (_, Refusal)| Word::Refuse(seq, why.reason);
        load.refusals.extend(unroutable.into_iter().map(refusal));
        effects.depend_on(inbox.position);
        inbox.position = effects.position(Log::Journal);
        self.answers.pop_back_if(|(at, it)| *at == inbox.position && matches!(it, Word::Have(_)));
        let answers = load.refusals.into_iter().chain([Word::Have(last)]);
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
        let generation = router.generation.get();
        let is_current = |route: &Route| route.generation == generation;
        let route = match self.last_route.take().filter(|it| it.0 == to && is_current(&it.1)) {
            Some((_, route)) => route,
            None => match self.routes.get(&to, generation) {
                Some(route) => route,
                None => {
                    let destination = router.localized(&to);
                    router.check_relayed(&destination)?;
                    let route =
                        router.route(&Target { destination, subscription: None }, effects)?;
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
