//! A client session: everything that one connection has in the router.
//!
//! [`ClientSession`] coordinates parts that each own their data. A protocol gives it commands through
//! the [`Broker`](ferrymq_jms::Broker) trait, and [`poll_turns`] drives it.

mod attachments;
mod backpressure;
mod batch;
mod claim;
mod commands;
mod consumers;
mod context;
mod declared;
mod identity;
mod multi_queue;
mod peer;
mod producer;
mod requests;
mod routes;
mod send_memory;
mod settlements;
mod temporaries;
mod transactions;
mod turn;
mod user_id;
mod wakeups;
mod xa;

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use backpressure::JournalBackpressure;
use claim::Claim;
use consumers::Consumers;
use context::SessionContext;
use declared::Declared;
use ferrymq_auth::User;
use ferrymq_jms::{
    ConnectionClaim, ConsumerId, DetachReason, Enlistment, Event, MessageId, Refusal, RequestId,
    Tag, TransactionId,
};
use ferrymq_store::LeaderLease;
use ferrymq_system::clock::Now;
pub use identity::Principal;
use producer::{Commit, Producer, SendAdmission};
use settlements::{Settlement, Settlements};
use temporaries::SessionTemporaries;
use transactions::SessionTransactions;
pub use turn::{Frontend, TurnResult, poll_turns, run_turn};
use wakeups::Wakeups;

use crate::Router;
use crate::connections::{ClientKind, Origin};
use crate::disk::Log;
use crate::network::PeerLink;
use crate::resources::{Admission, Memory, MemoryPermit};
use crate::spool::Reserved;

/// Gathers one connection's commands, and carries them out in batches.
///
/// A turn is [`Self::begin_turn`], any number of commands, [`Self::flush`] and [`Self::collect`].
pub struct ClientSession {
    context: SessionContext,
    producer: Producer,
    consumers: Consumers,
    settlements: Settlements,
    transactions: SessionTransactions,
    temporaries: SessionTemporaries,
    claim: Option<Box<Claim>>,
    declared: Option<Box<Declared>>,
    /// The link to another node, if the peer is one. Such a peer gives no other commands.
    peer_link: Option<Box<PeerLink>>,
    backpressure: JournalBackpressure,
    wakeups: Wakeups,
}

impl ClientSession {
    /// Creates a session whose commands have the permissions of `principal`.
    pub fn new(router: Arc<Router>, principal: Principal, now: Now) -> Self {
        let context = SessionContext::new(router, principal, now);
        Self {
            producer: Producer::default(),
            consumers: Consumers::new(&context),
            settlements: Settlements::default(),
            transactions: SessionTransactions::default(),
            temporaries: SessionTemporaries::default(),
            claim: None,
            declared: None,
            peer_link: None,
            backpressure: JournalBackpressure::default(),
            wakeups: Wakeups::default(),
            context,
        }
    }

    /// Returns the connection's id, which no other connection has, even after a restart.
    pub fn id(&self) -> u64 {
        self.context.identity.connection()
    }

    /// Returns the time of the current turn.
    #[inline]
    pub fn now(&self) -> Now {
        self.context.effects.now
    }

    /// Returns the broker's memory budget.
    pub fn memory(&self) -> &Memory {
        self.context.router.memory()
    }

    /// Returns the router's [leader lease](Router::lease).
    pub fn lease(&self) -> Option<&LeaderLease> {
        self.context.router.lease()
    }

    /// Lists the session among the broker's connections until it is dropped.
    pub fn register_connection(&mut self, origin: Origin) {
        let SessionContext { router, effects, identity, .. } = &mut self.context;
        identity.register(&router.connections, origin, effects.now.wall);
    }

    /// Tells operators what a session is that is not listed among the connections.
    pub fn register_internal(&mut self, kind: ClientKind, name: Option<Arc<str>>) {
        self.context.identity.register_internal(&self.context.router, kind, name);
    }

    /// Replaces [`Principal::Unauthenticated`] with the user who has logged in.
    pub fn log_in(&mut self, user: Arc<User>) {
        self.context.identity.log_in(user);
        self.context.find_tenant();
        let SessionContext { effects, identity, .. } = &mut self.context;
        effects.tenant.iter().for_each(|tenant| identity.count_connection(tenant));
    }

    /// Claims the id that the client has chosen for its connection. This waits until any earlier
    /// connection of the client has closed. A client that has not logged in claims nothing.
    pub async fn claim(&mut self, claim: ConnectionClaim<'_>) -> Result<(), Refusal> {
        if self.context.identity.user().is_ok() {
            self.claim = Some(Claim::new(&mut self.context, claim).await?.into());
        }
        Ok(())
    }

    /// Refuses the client at its greeting, which is where every protocol can report a reason.
    pub fn refuse_at_greeting(&mut self, reason: Refusal) {
        self.context.identity.refuse_at_greeting(reason);
    }

    /// Returns why the connection must close, if an operator or a revoked login requires that.
    #[inline]
    pub fn close_request(&self) -> Option<&Refusal> {
        self.context.identity.connection_info()?.close_request()
    }

    /// Returns `Ready` once there is a [`Self::close_request`].
    pub fn poll_close_request(&self, waker: &Waker) -> Poll<()> {
        let info = self.context.identity.connection_info();
        info.map_or(Poll::Pending, |info| info.poll_close_request(waker))
    }

    /// Sets the time for the next commands.
    #[inline]
    pub fn begin_turn(&mut self, now: Now) {
        self.context.effects.now = now;
    }

    /// Says that the next messages may be slices of `input`, whose buffer `permit` counts. The caller
    /// passes no permit once that input is handled.
    #[inline]
    pub fn set_input(&mut self, input: &[u8], permit: Option<&Arc<MemoryPermit>>) {
        self.producer.set_input(input, permit);
    }

    /// Gives the next send what the spool has reserved for it, so that it does not wait for more.
    pub fn set_reserved(&mut self, reserved: Option<Reserved>) {
        self.producer.set_reserved(reserved);
    }

    /// Returns the size of the sends that wait.
    #[inline]
    pub fn waiting_size(&self) -> usize {
        self.producer.waiting_size()
    }

    /// Returns the id of the last message that the session accepted. There must have been one.
    pub fn last_message_id(&self) -> MessageId {
        self.producer.last_message_id(&self.context.router)
    }

    /// Makes the session note what becomes of its later sends.
    pub fn start_send_report(&mut self) {
        self.context.effects.send_report = Some(Box::default());
    }

    /// Returns what has become of the sends since [`Self::start_send_report`].
    pub fn send_report(&self) -> crate::SendReport {
        self.context.effects.send_report.as_deref().copied().unwrap_or_default()
    }

    /// Acknowledges deliveries that count as consumed once they are written to the socket.
    pub fn settle_written(&mut self, consumer: ConsumerId, tags: Range<Tag>) {
        self.settlements.add_written(consumer, tags);
    }

    /// Carries out the gathered commands, as far as memory and disk space allow.
    pub fn flush(&mut self) {
        // Sends go first, because a client that forwards a message acknowledges it after the send.
        self.run_pending(SendAdmission::IfRoom);
        self.producer.finish_read(&mut self.context);
        self.hold_settlements_behind_waiting_send();
        if let Some(link) = &mut self.peer_link {
            link.flush(&mut self.context.effects);
        }
        self.apply_settlements(self.context.requests.next_id());
        self.context.change().commit();
        let SessionContext { router, effects, requests, .. } = &mut self.context;
        self.backpressure.update(&router.disk, effects);
        let position = effects.position(Log::Journal);
        if requests.refusal_count() > 0 {
            router.counts.refused.add(requests.refusal_count() as u64);
        }
        requests.answer_up_to(self.producer.first_waiting(), position);
        self.consumers.hold_new_until(position);
    }

    /// Carries out the waiting sends although they exceed the budget, because the broker is stopping.
    pub fn admit_pending_sends(&mut self) {
        self.run_pending(SendAdmission::Forced);
        self.producer.finish_read(&mut self.context);
    }

    /// Adds the answers that are due to `events`, and then deliveries until they fill `room` bytes.
    pub fn collect(&mut self, room: usize, events: &mut Vec<Event>) {
        let durable = self.context.router.disk.durable(Log::Journal);
        if let Some(watch) = self.temporaries.watch().filter(|watch| watch.has_changes()) {
            watch.collect(room, events);
        }
        self.context.requests.take_answers(durable, events);
        match &mut self.peer_link {
            Some(link) => link.collect(room > 0, events, &mut self.context.effects),
            None => self.consumers.collect(&mut self.context, durable, room, events),
        }
    }

    /// Returns whether every command has been carried out and answered.
    pub fn has_answered_all(&self) -> bool {
        self.producer.first_waiting().is_none() && self.context.requests.next_answer_at().is_none()
    }

    /// Returns whether the connection should stop reading, because too many of its sends wait for
    /// memory, for disk space or for the journal.
    pub fn is_congested(&self) -> bool {
        self.producer.is_congested(!self.consumers.is_empty(), &self.context.router.resources)
            || self.backpressure.is_active()
            || self.peer_link.as_ref().is_some_and(|link| link.is_congested())
    }

    /// Returns when to retry the sends that wait for memory or disk space, if any do. The interval
    /// grows with the time that they have waited. A send that waits in line is also woken in its turn.
    pub fn retry_in(&self) -> Option<Duration> {
        let relayed = || self.peer_link.as_ref()?.waiting_since();
        let since = self.producer.waiting_since().or_else(relayed)?;
        let waited = self.now().monotonic.since(since);
        let interval = if self.admission().is_in_line() { Duration::MAX } else { waited / 8 };
        Some(interval.clamp(Duration::from_millis(2), Duration::from_millis(100)))
    }

    /// Returns the admission of the client's sends, or of the messages that a node relays.
    fn admission(&self) -> &Admission {
        self.peer_link
            .as_ref()
            .and_then(|link| link.admission())
            .unwrap_or(self.producer.admission())
    }

    /// Gives up the session's consumers, open transactions, temporary destinations and client id, so
    /// that the client can reconnect as soon as it has read the last frame. While the connection
    /// `is_writing`, the deliveries that are settled by being written stay with it.
    pub fn close(&mut self, reason: DetachReason, is_writing: bool) {
        self.give_up_all(reason, is_writing);
        self.context.identity.release_quota();
        if let Some(claim) = self.claim.take() {
            claim.release(&self.context.router, &self.context.effects);
        }
    }

    fn give_up_all(&mut self, reason: DetachReason, is_writing: bool) {
        self.flush();
        if let Some(link) = self.peer_link.take() {
            link.close(&mut self.context.effects);
            self.consumers.mailbox().clear();
        }
        self.transactions.roll_back_open(&mut self.context);
        self.consumers.detach_all(&mut self.context, reason, is_writing);
        self.temporaries.close(&mut self.context);
        self.context.identity.release_client_id(&self.context.router.client_ids);
    }

    /// Returns `Ready` when another turn has something to do. Deliveries count only if `has_room`
    /// is true. `recheck` is an interval after which the caller needs a turn in any case.
    fn poll_ready(
        &mut self,
        has_room: bool,
        recheck: Option<Duration>,
        task: &mut Context<'_>,
    ) -> Poll<()> {
        let journal = [
            self.context.requests.next_answer_at(),
            self.consumers.held_back_until().filter(|_| has_room),
            self.peer_link.as_ref().and_then(|link| link.awaited(has_room)),
            self.backpressure.awaited(Log::Journal),
        ];
        let positions =
            [journal.into_iter().flatten().min(), self.backpressure.awaited(Log::Scratch)];
        let retry_in = self.retry_in();
        if retry_in.is_some() && self.admission().poll_granted(task.waker()).is_ready() {
            return Poll::Ready(());
        }
        let interval = retry_in.into_iter().chain(recheck).chain(self.consumers.retry_in()).min();
        if self.wakeups.poll(&self.context.router.disk, positions, interval, task).is_ready() {
            return Poll::Ready(());
        }
        if has_room && self.temporaries.watch().is_some_and(|watch| watch.has_changes()) {
            return Poll::Ready(());
        }
        self.consumers.poll_ready(has_room, task.waker())
    }

    /// Encodes what the session has staged, if a log's thread is busy with an earlier batch.
    #[inline]
    fn encode_ahead(&self) {
        let SessionContext { router, effects, .. } = &self.context;
        for log in
            Log::BOTH.into_iter().filter(|log| effects.position(*log) > router.disk.durable(*log))
        {
            router.disk.encode_ahead(log);
        }
    }

    /// Frees the memory that a burst has left in the session's buffers.
    pub(crate) fn shrink_buffers(&mut self) {
        self.producer.shrink_buffers();
        self.settlements.shrink_buffers();
    }

    /// Carries out the pending sends and commits in order, up to the first send that must wait.
    fn run_pending(&mut self, admission: SendAdmission) {
        while let Some((request_id, commit)) =
            self.producer.run_until_commit(&mut self.context, admission)
        {
            self.apply_settlements(request_id);
            let result = match commit {
                Commit::Local(transaction) => self.commit_transaction(transaction, request_id),
                Commit::Branch(step) => {
                    xa::advance(&mut self.context, self.claim.as_deref_mut(), &step.0, step.1)
                }
            };
            if let Err(refusal) = result {
                self.context.requests.refuse(request_id, refusal);
            }
        }
    }

    fn commit_transaction(
        &mut self,
        transaction: TransactionId,
        request_id: RequestId,
    ) -> Result<(), Refusal> {
        let committed = self.transactions.commit(&mut self.context, transaction, request_id);
        self.consumers.end_transaction(transaction, committed.is_ok());
        committed
    }

    fn roll_back_transaction(&mut self, transaction: TransactionId) {
        self.transactions.roll_back(&mut self.context, transaction);
        self.consumers.end_transaction(transaction, false);
    }

    /// Applies the settlements that were made before the request `end`.
    #[inline]
    fn apply_settlements(&mut self, end: RequestId) {
        if self.settlements.is_empty() {
            return;
        }
        let mut due = self.settlements.take_before(end, self.context.requests.fatal_refusal());
        let branch_of = |settlement: &Settlement| {
            let transaction = settlement.enlistment?.transaction;
            self.transactions.is_branch(transaction).then_some(transaction)
        };
        let has_branch = due.iter().any(|settlement| branch_of(settlement).is_some());
        let router = has_branch.then(|| Arc::clone(&self.context.router));
        let _gate = router.as_ref().map(|router| router.branches.keep_open());
        if has_branch {
            // Another connection may have ended a branch since the client settled in it.
            due.retain(|one| {
                branch_of(one).is_none_or(|id| self.transactions.check_open(id).is_ok())
            });
        }
        self.consumers.settle(&mut self.context, due);
    }

    /// Protects a client that forwards a message and then acknowledges it.
    ///
    /// If the send is waiting for room and is refused in the end, the acknowledgement must not have
    /// taken effect. Each settlement behind a waiting send therefore gets a transaction of its own,
    /// whose commit waits behind that send.
    fn hold_settlements_behind_waiting_send(&mut self) {
        let waiting = self.producer.first_waiting();
        let Some(waiting) = waiting.filter(|_| self.context.requests.are_refusals_fatal()) else {
            return;
        };
        for settlement in self.settlements.unenlisted_after(waiting) {
            let transaction = self.transactions.begin_ended(&self.context.router);
            settlement.enlistment = Some(Enlistment { transaction, fail_on_rollback: false });
            self.producer.insert_commit(transaction, settlement.next_request);
        }
    }
}

impl Drop for ClientSession {
    fn drop(&mut self) {
        self.temporaries.unwatch(&self.context);
        let SessionContext { router, identity, effects, .. } = &self.context;
        self.claim.take().into_iter().for_each(|claim| claim.release(router, effects));
        self.transactions.forget_all(&router.transactions);
        identity.unregister(router);
    }
}
