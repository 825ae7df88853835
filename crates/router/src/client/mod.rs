//! One connection's dealings with the router.

mod bridging;
mod commands;
mod consuming;
mod forwarding;
mod identity;
mod linking;
mod loading;
mod pace;
mod routes;
mod sending;
mod transactions;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, Waker};

use consuming::{Handle, Settlement};
use ferrymq_jms::{
    Condition, ConsumerId, Destination, DetachReason, Event, Refusal, RequestId, TransactionId,
};
use foldhash::{HashMap, HashSet};
use loading::SendBatch;
use pace::JournalBackpressure;
use routes::Routes;
use sending::Pending;
use transactions::Transaction;

use super::Router;
use super::connections::ConnectionInfo;
use super::disk::Log;
use super::effects::Effects;
use super::mailbox::Mailbox;
use super::memory::MemoryPermit;
use super::network::Link;
use super::subscriptions::Publisher;
use ferrymq_store::{LeaderLease, Position};
use ferrymq_system::clock::Now;

/// Takes a connection's commands as a [`Broker`](ferrymq_jms::Broker), and carries them out in
/// batches.
///
/// A turn is [`Self::begin_turn`], any commands, [`Self::flush`], then [`Self::collect`]. When a
/// turn does nothing, the connection sleeps on [`Self::poll_ready`] and [`Self::retry_in`].
pub struct ClientSession {
    router: Arc<Router>,
    connection: u64,
    /// The connection, then its user and its client id, if it has them.
    identities: Vec<Publisher>,
    presence: Option<Arc<ConnectionInfo>>,
    barred: Option<Box<Refusal>>,
    is_bridge: bool,
    /// Set if the peer is another node, which gives no other commands.
    link: Option<Box<Link>>,
    effects: Effects,

    next_request_id: u64,
    /// All tickets below this have their answers.
    answered: u64,
    refusals: Vec<(RequestId, Refusal)>,
    refusals_are_fatal: bool,
    /// The refusal behind which nothing takes effect.
    fatal: Option<RequestId>,
    /// All tickets below this have a settlement behind them.
    settled_behind: u64,
    /// In order of ticket, each with the position that it waits for.
    answers: VecDeque<(Position, Event)>,
    /// The position at which each log has been asked to wake us.
    awaited: [Position; 2],

    /// The sends since the last flush.
    load: Option<Box<SendBatch>>,
    /// A send that waits for room, and the sends and commits behind it.
    pending: VecDeque<Pending>,
    pending_bytes: usize,
    /// The part of the read buffer that no message has been charged for.
    buffer_size: usize,
    /// The memory that the next send has already been given.
    prepaid: Option<Arc<MemoryPermit>>,
    pace: JournalBackpressure,
    routes: Routes,
    serials: Range<u64>,

    mailbox: Arc<Mailbox>,
    consumers: HashMap<ConsumerId, Handle>,
    /// Consumers added since the last flush.
    newcomers: Vec<ConsumerId>,
    /// Consumers with news.
    ready: VecDeque<ConsumerId>,
    /// Consumers whose news waits for a position.
    held_back: Vec<(Position, ConsumerId)>,
    settlements: Vec<Settlement>,

    transactions: HashMap<TransactionId, Transaction>,
    next_transaction: u64,
    temporaries: HashSet<Destination>,
}

impl ClientSession {
    pub fn new(router: Arc<Router>, now: Now) -> Self {
        let connection = router.ids.add(1);
        Self {
            router,
            connection,
            identities: vec![Publisher::Connection(connection)],
            presence: None,
            barred: None,
            is_bridge: false,
            link: None,
            effects: Effects::new(now),
            next_request_id: 0,
            answered: 0,
            refusals: Vec::new(),
            refusals_are_fatal: false,
            fatal: None,
            settled_behind: 0,
            answers: VecDeque::new(),
            awaited: [0; 2],
            load: None,
            pending: VecDeque::new(),
            pending_bytes: 0,
            buffer_size: 0,
            prepaid: None,
            pace: JournalBackpressure::default(),
            routes: Routes::default(),
            serials: 0..0,
            mailbox: Mailbox::new(connection).into(),
            consumers: HashMap::default(),
            newcomers: Vec::new(),
            ready: VecDeque::new(),
            held_back: Vec::new(),
            settlements: Vec::new(),
            transactions: HashMap::default(),
            next_transaction: 0,
            temporaries: HashSet::default(),
        }
    }

    /// Tells the connection from all others since the broker started.
    pub fn id(&self) -> u64 {
        self.connection
    }

    /// See [`Router::lease`].
    pub fn lease(&self) -> Option<&LeaderLease> {
        self.router.lease()
    }

    /// `buffer_size` is that of the read from which this turn's messages are sliced.
    pub fn begin_turn(&mut self, now: Now, buffer_size: usize) {
        self.effects.now = now;
        self.buffer_size = buffer_size;
    }

    /// Carries out the gathered commands, as far as memory allows.
    pub fn flush(&mut self) {
        // Sends go first: a client that forwards a message acknowledges it after sending it on.
        self.work_off(None);
        self.post_last();
        self.tie_settlements();
        self.link.iter_mut().for_each(|link| link.flush(&mut self.effects));
        self.apply_settlements(self.next_request_id);
        self.router.run_deferred(&mut self.effects);
        self.pace.update(&self.router, &self.effects);
        self.answer();
        self.admit_newcomers();
    }

    /// Adds the answers that are due to `events`, then deliveries until they fill `room` bytes.
    pub fn collect(&mut self, room: usize, events: &mut Vec<Event>) {
        let durable = self.router.durable(Log::Journal);
        while let Some((_, answer)) = self.answers.pop_front_if(|(at, _)| *at <= durable) {
            events.push(answer);
        }
        match &mut self.link {
            Some(link) => link.collect(room > 0, events, &mut self.effects),
            None => self.collect_deliveries(durable, room, events),
        }
    }

    /// Returns when there is news, or it is time to try the waiting sends again.
    pub async fn await_turn(&mut self, has_room: bool) {
        let retry = self.retry_in();
        let news = poll_fn(|task| self.poll_ready(has_room, task.waker()));
        match retry {
            Some(retry) => _ = tokio::time::timeout(retry, news).await,
            None => news.await,
        }
    }

    /// Ready when [`Self::collect`] has more. Deliveries count only if there is room for them.
    pub fn poll_ready(&mut self, has_room: bool, waker: &Waker) -> Poll<()> {
        let positions = self.held_back.iter().map(|(at, _)| at).filter(|_| has_room);
        let position = positions.chain(self.answers.front().map(|(at, _)| at)).min().copied();
        let linked = self.link.as_ref().and_then(|link| link.awaited(has_room));
        let awaited = [
            position.into_iter().chain(linked).chain(self.pace.awaited(Log::Journal)).min(),
            self.pace.awaited(Log::Scratch),
        ];
        for (log, position) in Log::BOTH.into_iter().zip(awaited) {
            let (Some(position), disk) = (position, &self.router.disk) else { continue };
            if position <= self.router.durable(log) {
                return Poll::Ready(());
            } else if let Some(disk) = disk
                && std::mem::replace(&mut self.awaited[log as usize], position) != position
            {
                disk.log(log).wake_at(position, waker);
            }
        }
        if has_room && !self.ready.is_empty() { Poll::Ready(()) } else { self.mailbox.poll(waker) }
    }

    /// Ready once there is a [`Self::close_request`].
    pub fn poll_close_request(&self, waker: &Waker) -> Poll<()> {
        self.presence.iter().for_each(|presence| presence.waker.register(waker));
        self.close_request().map_or(Poll::Pending, |_| Poll::Ready(()))
    }

    /// Whether every command has been carried out and answered.
    pub fn is_settled(&self) -> bool {
        self.pending.is_empty() && self.answers.is_empty()
    }

    /// Gives up all that the client has, except what its connection is still `writing`, so that it
    /// can reconnect as soon as it reads our last frame.
    pub fn close(&mut self, detach_reason: DetachReason, writing: bool) {
        self.flush();
        if let Some(link) = self.link.take() {
            link.close(&mut self.effects);
            self.mailbox.collect(&mut VecDeque::new());
        }
        self.roll_back_open();
        for consumer in self.consumers.keys().copied().collect::<Vec<_>>() {
            self.detach(consumer, detach_reason, writing);
        }
        for temporary in self.temporaries.drain() {
            self.router.delete_temporary(&temporary, &mut self.effects);
        }
        self.router.run_deferred(&mut self.effects);
        self.release_client_id();
    }

    /// Gives back the memory of a burst.
    pub fn rest(&mut self) {
        if self.pending.is_empty() {
            self.pending = VecDeque::new();
        }
        self.settlements = Vec::new();
    }

    fn issue_request_id(&mut self) -> RequestId {
        self.next_request_id += 1;
        RequestId(self.next_request_id - 1)
    }

    fn refuse(&mut self, request_id: RequestId, refusal: Refusal) {
        if self.refusals_are_fatal && refusal.condition != Condition::Gone {
            self.fatal.get_or_insert(request_id);
        }
        self.refusals.push((request_id, refusal));
    }

    /// Queues the answers to all tickets before the first that is still pending.
    fn answer(&mut self) {
        for (request_id, refusal) in std::mem::take(&mut self.refusals) {
            self.confirm_below(request_id.0);
            self.answers.push_back((
                self.effects.position(Log::Journal),
                Event::Refused(request_id, refusal),
            ));
        }
        self.confirm_below(
            self.pending.front().map_or(self.next_request_id, |first| first.request_id.0),
        );
    }

    fn confirm_below(&mut self, end: u64) {
        if self.answered < end {
            let position = self.effects.position(Log::Journal);
            self.answers
                .pop_back_if(|(at, it)| *at == position && matches!(it, Event::Confirmed(_)));
            self.answers.push_back((position, Event::Confirmed(RequestId(end - 1))));
            self.answered = end;
        }
    }
}
