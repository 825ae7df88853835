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

mod account;
mod arrivals;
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
mod progress;
mod read_throttle;
mod releases;
mod scan;
mod sorted_set;
mod state;
mod stats;
pub(crate) mod traffic;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ferrymq_jms::{Destination, Scope, SelectorInput, Target};
use ferrymq_store::{Definition, QueueId};
use ferrymq_system::clock::Now;
use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};

pub(crate) use self::account::Lag;
pub use self::blocked::{BlockedReason, BlockingConsumer};
pub(crate) use self::consumers::{Allowance, Consumer, MemberStatus, SharedRoom, Taken};
pub(crate) use self::demand::{Demand, SelectorKey, selector_key};
pub(crate) use self::entry::NewEntry;
pub(crate) use self::housekeeping::DeadlineChange;
pub use self::scan::{Cursor, Stage};
pub(crate) use self::scan::{ScanLimit, ScannedMessage};
pub(crate) use self::state::State;
pub(crate) use self::stats::{
    ChangedQueues, ConsumerFigures, QueueChanges, QueueSnapshot, Symptoms, Tally,
};
use crate::policy::Policy;
use crate::queue_store::QueueStore;
use crate::resources::Resources;
use crate::subscriptions::{Filter, Publisher, Subscription};
use crate::tenants::Tenant;

/// How many messages a dispatch skips, or a tick handles, before it gives up the queue's lock.
const MAX_STEPS_PER_LOCK: usize = 8192;

/// A queue, a topic subscription, or an internal queue of the broker.
pub(crate) struct Queue {
    pub(crate) id: QueueId,
    pub(crate) role: Role,
    /// Whether the queue's persistent messages survive a restart.
    pub(crate) durable: bool,
    /// The user whose quotas the queue counts against.
    pub(crate) tenant: Option<Arc<Tenant>>,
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

impl Role {
    /// Returns the destination whose policy applies. An internal queue has none.
    pub(crate) fn policy_name(&self) -> Option<&Destination> {
        match self {
            Self::Queue(name) => Some(name),
            Self::Subscription(subscription) => Some(subscription.topics.destination()),
            Self::Internal { .. } => None,
        }
    }

    /// Returns the target that names exactly this queue or durable subscription, if one does.
    pub(crate) fn target(&self) -> Option<Target> {
        let subscription = match self {
            Self::Subscription(Subscription { named, .. }) => {
                let named = named.as_ref().filter(|named| named.durable && named.shared)?;
                Some(matches!(named.name.scope, Scope::Topic(_)).then(|| named.name.name.clone())?)
            }
            _ => None,
        };
        Some(Target { destination: self.policy_name()?.clone(), subscription })
    }
}

impl Queue {
    /// Creates an empty queue. It is durable if the broker has a journal and the role allows it.
    pub(crate) fn new(
        id: QueueId,
        role: Role,
        policy: Arc<Policy>,
        tenant: Option<Arc<Tenant>>,
        resources: &Arc<Resources>,
        now: Now,
    ) -> Arc<Self> {
        let definition = role.definition().filter(|_| resources.disks().is_some());
        let durable = definition.is_some();
        let store = QueueStore::new(id, definition).created_by(tenant.clone().filter(|_| durable));
        let state =
            State::new(&role, policy, durable, store, tenant.clone(), resources, now.monotonic);
        Arc::new(Self { id, role, durable, tenant, state: Mutex::new(state) })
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

    pub(crate) fn has_same_tenant_as(&self, other: &Self) -> bool {
        self.tenant.as_ref().map(Arc::as_ptr) == other.tenant.as_ref().map(Arc::as_ptr)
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

/// Returns the memory to count for a hash table. A full table needs three times its size while it
/// grows, and counting that entry by entry keeps the growth from overdrawing the budget at once.
#[inline]
fn table_size<K, V>(table: &HashMap<K, V>) -> usize {
    table.capacity().max(3 * table.len()) * (size_of::<(K, V)>() + 1) / 7 * 8
}

/// Returns about how much memory a B-tree takes, whose nodes are at least half full.
#[inline]
fn tree_size<K, V>(tree: &BTreeMap<K, V>) -> usize {
    const NODE_LEN: usize = 11;
    if tree.is_empty() {
        0
    } else {
        (2 * tree.len() + NODE_LEN) * (size_of::<K>() + size_of::<V>() + 2)
    }
}

/// Returns the lower of two values, either of which may be missing.
fn earlier<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        (a, b) => a.or(b),
    }
}
