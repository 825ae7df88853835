//! A queue: the one place where messages wait, for queues and topic subscriptions alike.
//!
//! ```text
//!   push ──> backlog ──dispatch──> outbox ──take──> held ──settle──> gone, or exiled
//!    │        ^   ^                                  │
//!    └─> deferred └───────────── returned ───────────┤
//!           ^─────────────────── to be retried ──────┘
//! ```

mod abroad;
mod backlog;
mod consumer;
mod deferred;
mod dispatch;
mod entry;
mod figures;
mod gates;
mod groups;
mod lane;
mod last_values;
mod life;
mod obstacles;
mod orders;
mod outbox;
mod paging;
mod releases;
mod settle;
mod survey;
mod upkeep;

use std::collections::VecDeque;
use std::fmt;

use abroad::FederationState;
pub(super) use abroad::{RemoteDemand, SelectorKey};
use backlog::Backlog;
pub(super) use consumer::Consumer;
use deferred::{Deferral, DeferredMessages};
use entry::Entry;
pub(super) use entry::NewEntry;
use ferrymq_jms::{Condition, ConsumerId, Destination, Refusal, SelectorInput, Timestamp};
use figures::QueueStats;
pub(super) use figures::{Changes, News, Reading};
pub(crate) use figures::{ConsumerFigures, Tally};
use foldhash::HashMap;
use gates::DurabilityBarrier;
use groups::Groups;
use last_values::LastValues;
pub use obstacles::{BlockedReason, BlockingConsumer};
use paging::Paging;
use parking_lot::{Mutex, MutexGuard};
use releases::Releases;
pub use survey::{Cursor, Stage};
pub(super) use survey::{ScanLimit, ScannedMessage};
pub(super) use upkeep::DeadlineChange;
use upkeep::Housekeeping;

use super::dead_letters::{Cause, PendingDeadLetter};
use super::disk::Log;
use super::effects::Effects;
use super::network::NodeName;
use super::policy::Policy;
use super::subscriptions::{Filter, Publisher, Subscription};
use ferrymq_store::{AdminFlags, DeliveryCounts, KeyHash, QueueId, QueueOp, Seq};
use ferrymq_system::clock::MonotonicTime;

pub(super) struct Queue {
    pub(super) id: QueueId,
    pub(super) role: Role,
    /// Whether its persistent messages survive a restart.
    pub(super) durable: bool,
    state: Mutex<State>,
}

pub(super) enum Role {
    Queue(Destination),
    Subscription(Subscription),
    /// What is on its way to this node, and what names its numbering.
    Outbox(NodeName, u64),
}

/// All that changes in a queue. It does no I/O and reads no clock.
pub(super) struct State {
    id: QueueId,
    policy: Policy,
    durable: bool,
    /// Whether it may ever have two consumers.
    shared: bool,
    /// Why it was deleted.
    closed: Option<Refusal>,
    orders: AdminFlags,

    next_seq: Seq,
    /// Counts all its messages, wherever they are.
    messages: usize,
    bytes: usize,
    backlog: Backlog,
    deferred: DeferredMessages,
    releases: Releases,
    groups: Groups,
    last_values: LastValues,
    paging: Paging,

    consumers: HashMap<ConsumerId, Consumer>,
    /// How many of them have not left.
    attached: usize,
    /// The consumers that have room, in the order of their turns.
    hungry: VecDeque<ConsumerId>,
    /// The exclusive consumers, of which the first is served.
    exclusive: VecDeque<ConsumerId>,
    draining: Vec<ConsumerId>,
    /// Consumers that were taken over, and are yet to be told.
    ousted: Vec<ConsumerId>,
    /// The last dispatch stopped early, so as not to hold the lock for long.
    unfinished: bool,

    gates: DurabilityBarrier,
    upkeep: Housekeeping,
    books: QueueStats,
    abroad: FederationState,
}

impl Queue {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(super) fn subscription(&self) -> Option<&Subscription> {
        match &self.role {
            Role::Subscription(subscription) => Some(subscription),
            Role::Queue(_) | Role::Outbox(..) => None,
        }
    }

    /// What keeps some of its topics' messages out, if anything does.
    pub(super) fn filter(&self) -> Option<&Filter> {
        let filter = &self.subscription()?.filter;
        (filter.selector.is_some() || filter.local.is_some()).then_some(filter)
    }

    pub(super) fn takes(&self, message: &SelectorInput<'_>, from: &[Publisher]) -> bool {
        self.subscription().is_none_or(|subscription| subscription.takes(message, from))
    }

    /// Whether it is a subscription that ends with its last consumer.
    pub(super) fn is_transient(&self) -> bool {
        self.subscription().is_some_and(|subscription| !subscription.is_durable())
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.role {
            Role::Queue(name) => name.fmt(f),
            Role::Outbox(node, _) => write!(f, "the outbox for the node {node}"),
            Role::Subscription(Subscription { topics, named: Some(named), .. }) => {
                write!(f, "the subscription {:?} on {topics}", named.name.name)
            }
            Role::Subscription(Subscription { topics, .. }) => {
                write!(f, "a subscription on {topics}")
            }
        }
    }
}

impl State {
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    pub(crate) fn is_bounded(&self) -> bool {
        self.policy.is_bounded()
    }

    pub(crate) fn has_consumers(&self) -> bool {
        self.attached > 0
    }

    /// Whether its consumers have been handed all that it has.
    pub(crate) fn keeps_up(&self) -> bool {
        self.backlog.is_empty() && self.deferred.is_empty()
    }

    /// The number of its messages.
    pub(crate) fn depth(&self) -> usize {
        self.messages
    }

    /// The size of all its messages.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether so many bytes would fit if the queue were empty.
    pub(crate) fn could_hold(&self, size: usize) -> bool {
        self.policy.max_bytes.is_none_or(|limit| size as u64 <= limit.0)
    }

    pub(crate) fn check_room(
        &self,
        name: &Queue,
        count: usize,
        size: usize,
    ) -> Result<(), Refusal> {
        let limit = match (self.policy.max_messages, self.policy.max_bytes) {
            (_, Some(limit)) if !self.could_hold(size) => {
                let reason =
                    format!("{size} bytes can never fit in {name}: its limit is {} bytes", limit.0);
                return Err(Condition::LimitExceeded.because(reason));
            }
            (Some(limit), _) if self.messages + count > limit => format!("{limit} messages"),
            (_, Some(limit)) if (self.bytes + size) as u64 > limit.0 => {
                format!("{} bytes", limit.0)
            }
            _ => return Ok(()),
        };
        Err(Condition::LimitExceeded.because(format!("{name} is full: its limit is {limit}")))
    }

    pub(crate) fn push(&mut self, new_entry: &NewEntry, effects: &mut Effects) {
        if self.abroad.is_outbox {
            return self.post_arrival(new_entry, effects);
        }
        let deferral =
            if new_entry.is_delay_relative { Deferral::Delayed } else { Deferral::Scheduled };
        let due =
            new_entry.deliver_at.filter(|due| *due > effects.now.wall).map(|due| (due, deferral));
        let log = Log::of(self.durable, new_entry.persistent);
        self.upkeep.note_arrival(effects.now.monotonic);
        new_entry.for_each(|mut entry, source| {
            let (seq, size) = (self.next_seq, entry.size());
            entry.message.take_if(|_| self.is_for_disk(size, due.is_some()));
            if log == Log::Journal || entry.message.is_none() {
                self.paging.stash.put(log, source, seq, effects);
                entry.home = Some(log);
            }
            if log == Log::Journal && new_entry.deliver_at.is_some() && due.is_none() {
                effects.note_due(self.id, seq);
            }
            self.books.tally.enqueued += 1;
            self.admit(seq, entry, due, new_entry.last_value.as_deref(), effects);
        });
    }

    fn admit(
        &mut self,
        seq: Seq,
        entry: Entry,
        due: Option<(Timestamp, Deferral)>,
        last_value: Option<&KeyHash>,
        effects: &mut Effects,
    ) {
        self.count(seq, &entry);
        if let Some(name) = last_value {
            self.last_values.name(seq, *name);
            if self.rival(seq).is_some() {
                // Only a message that has to wait is replaced.
                self.dispatch(effects);
            }
        }
        if let Some((due, deferral)) = due {
            self.defer(due, deferral, seq, entry, effects);
        } else if last_value.is_none() || self.outranks_rival(seq, &entry, effects) {
            self.backlog.push(seq, entry);
        }
    }

    fn defer(
        &mut self,
        due: Timestamp,
        deferral: Deferral,
        seq: Seq,
        mut entry: Entry,
        effects: &mut Effects,
    ) {
        self.paging.relieve(seq, &mut entry, effects);
        self.deferred.insert((due, seq), deferral, entry, effects.now);
    }

    /// Gives a message its place in the backlog again.
    fn requeue(&mut self, seq: Seq, mut entry: Entry, effects: &mut Effects) {
        if self.outranks_rival(seq, &entry, effects) {
            self.paging.relieve(seq, &mut entry, effects);
            self.backlog.restore(seq, entry);
        }
    }

    /// Forgets a message that is done with.
    fn discard(&mut self, seq: Seq, entry: &Entry, effects: &mut Effects) {
        self.uncount(seq, entry, effects.now.monotonic);
        if let Some(log) = entry.home {
            effects.note_removal(log, self.id, seq);
        }
    }

    fn exile(&mut self, seq: Seq, entry: Entry, cause: Cause, effects: &mut Effects) {
        if let (Cause::Failed(_), Some(Log::Journal)) = (&cause, entry.home) {
            // The move may come some batches after the verdict has been confirmed.
            effects.note(
                Log::Journal,
                QueueOp::Attempt(self.id, seq, DeliveryCounts::DEAD_LETTER_PENDING),
            );
        }
        self.paging.exiling.insert(seq, (entry, cause));
        self.hand_over_exiles(effects);
    }

    /// Gives the router, in order, those that are in memory. It removes each from the journal as it
    /// moves it.
    fn hand_over_exiles(&mut self, effects: &mut Effects) {
        while let Some(mut first) = self.paging.exiling.first_entry()
            && let Some(message) = first.get_mut().0.message.take()
        {
            let (seq, (entry, cause)) = first.remove_entry();
            self.uncount(seq, &entry, effects.now.monotonic);
            let is_dropped = message.metadata().destination.kind().is_temporary();
            self.books.tally.dead_lettered +=
                u64::from(matches!(cause, Cause::Failed(_)) && !is_dropped);
            let (from, stored) = (self.id, entry.home.map(|log| (log, seq)));
            let is_from_journal = self.paging.stash.is_in(Log::Journal);
            effects.dead_letters.push(PendingDeadLetter {
                message,
                from,
                is_from_journal,
                stored,
                cause,
            });
        }
    }

    fn expire(&mut self, seq: Seq, entry: Entry, effects: &mut Effects) {
        effects.expired += 1;
        self.books.tally.expired += 1;
        match self.policy.expiry_queue.clone() {
            Some(queue) => self.exile(seq, entry, Cause::Expired(queue), effects),
            None => self.discard(seq, &entry, effects),
        }
    }

    fn count(&mut self, seq: Seq, entry: &Entry) {
        self.next_seq = seq + 1;
        self.messages += 1;
        self.bytes += entry.size();
    }

    fn uncount(&mut self, seq: Seq, entry: &Entry, now: MonotonicTime) {
        self.messages -= 1;
        self.bytes -= entry.size();
        self.upkeep.note_departure(now);
        self.last_values.forget(seq);
        self.releases.forget(seq);
        // It may have been the one that the rest of its group waited behind.
        self.resume(entry.group);
    }
}
