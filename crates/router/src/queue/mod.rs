//! A queue: the one place where messages wait, for queues and topic subscriptions alike.
//!
//! ```text
//!   push ──> backlog ──dispatch──> assigned ──take──> unacked ──settle──> removed or dead-lettered
//!    │        ^   ^                                     │
//!    └─> deferred └────────────── requeued ─────────────┤
//!           ^──────────────────── to be retried ────────┘
//! ```
//!
//! A [`Queue`] is a [`State`] behind a mutex. The state coordinates two main parts:
//!
//! - `Messages` numbers and counts the messages. It owns the backlog, the deferred messages, the
//!   outgoing dead letters, the groups, the last-value index, paging and the durability barrier.
//! - `Consumers` owns the consumers, their ready lists and the messages that they have. It
//!   dispatches from the backlog, and hands settled messages back to `Messages`.
//!
//! Other parts of the broker build on four further features: [strictly ordered
//! queues](State::open_strictly_ordered), [fallback consumers](Consumer::into_fallback), [transfers
//! to another queue](State::transfer) and the [demand query](State::demand).

mod backlog;
mod barrier;
mod blocked;
mod consumers;
mod dead_letters;
mod deferred;
mod demand;
mod entry;
mod groups;
mod housekeeping;
mod last_values;
mod messages;
mod paging;
mod releases;
mod scan;
mod state;
mod stats;

use std::fmt;
use std::sync::Arc;

use ferrymq_jms::{Destination, SelectorInput};
use ferrymq_store::{Definition, QueueId};
use ferrymq_system::clock::Now;
use parking_lot::{Mutex, MutexGuard};

pub use self::blocked::{BlockedReason, BlockingConsumer};
pub(crate) use self::consumers::Consumer;
pub(crate) use self::demand::{Demand, SelectorKey, selector_key};
pub(crate) use self::entry::NewEntry;
pub(crate) use self::housekeeping::DeadlineChange;
pub use self::scan::{Cursor, Stage};
pub(crate) use self::scan::{ScanLimit, ScannedMessage};
pub(crate) use self::state::State;
pub(crate) use self::stats::{ChangedQueues, ConsumerFigures, QueueChanges, QueueSnapshot, Tally};
use crate::memory::Memory;
use crate::policy::Policy;
use crate::queue_store::QueueStore;
use crate::subscriptions::{Filter, Publisher, Subscription};

/// How many messages a dispatch skips, or a tick handles, before it gives up the queue's lock.
const MAX_STEPS_PER_LOCK: usize = 8192;

/// A queue, a topic subscription, or an internal queue of the broker.
pub(crate) struct Queue {
    pub(crate) id: QueueId,
    pub(crate) role: Role,
    /// Whether the queue's persistent messages survive a restart.
    pub(crate) durable: bool,
    state: Mutex<State>,
}

/// What a queue is used for.
pub(crate) enum Role {
    Queue(Destination),
    Subscription(Subscription),
    /// A queue that belongs to another part of the broker. It appears in no list and no total.
    Internal {
        /// What messages to an operator call the queue.
        description: String,
        definition: Box<Definition>,
    },
}

impl Queue {
    /// Creates an empty queue. It is durable if the broker `has_journal` and the role allows it.
    pub(crate) fn new(
        id: QueueId,
        role: Role,
        policy: Policy,
        memory: &Arc<Memory>,
        has_journal: bool,
        now: Now,
    ) -> Arc<Self> {
        let definition = role.definition().filter(|_| has_journal);
        let (durable, store) = (definition.is_some(), QueueStore::new(id, definition));
        let state = State::new(id, &role, policy, durable, store, memory, now.monotonic);
        Arc::new(Self { id, role, durable, state: Mutex::new(state) })
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(crate) fn subscription(&self) -> Option<&Subscription> {
        if let Role::Subscription(subscription) = &self.role { Some(subscription) } else { None }
    }

    /// Returns the filter of a subscription that does not take every message of its topics.
    pub(crate) fn filter(&self) -> Option<&Filter> {
        let filter = &self.subscription()?.filter;
        (filter.selector.is_some() || filter.local.is_some()).then_some(filter)
    }

    /// Returns whether a message from these publishers passes the queue's filter, if it has one.
    pub(crate) fn takes(&self, message: &SelectorInput<'_>, from: &[Publisher]) -> bool {
        self.subscription().is_none_or(|subscription| subscription.takes(message, from))
    }

    /// Returns whether this is a subscription that ends with its last consumer.
    pub(crate) fn is_transient(&self) -> bool {
        self.subscription().is_some_and(|subscription| !subscription.is_durable())
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.role {
            Role::Queue(name) => name.fmt(f),
            Role::Internal { description, .. } => f.write_str(description),
            Role::Subscription(Subscription { topics, named: Some(named), .. }) => {
                write!(f, "the subscription {:?} on {topics}", named.name.name)
            }
            Role::Subscription(Subscription { topics, .. }) => {
                write!(f, "a subscription on {topics}")
            }
        }
    }
}

/// Returns the lower of two values, either of which may be missing.
fn earlier<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        (a, b) => a.or(b),
    }
}
