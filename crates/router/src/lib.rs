//! Every rule of messaging, once, for all protocols.
//!
//! Each connection has a [`ClientSession`], which gathers its commands. A name resolves to a `Route`: the
//! queues that a message sent there joins, since a topic subscription is a queue too. A `Queue` is
//! a plain state machine behind a mutex, and what it asks of the world it leaves in `Effects`.
//!
//! Locks are taken in this order, and never held over I/O: the maps of names, windows of duplicate
//! ids by id, queues by id, and last any of a mailbox, the timers or the journal's staging.

mod client;
mod client_ids;
mod connections;
mod dead_letters;
mod destinations;
mod disk;
mod duplicates;
mod effects;
#[cfg(any(test, feature = "testing"))]
mod machine;
mod mailbox;
pub mod manage;
mod memory;
mod network;
#[cfg(test)]
mod ordering_tests;
mod policy;
mod post;
mod queue;
mod quotas;
mod restore;
mod route_cache;
mod shortage;
#[cfg(test)]
mod simulation;
pub mod spool;
mod stash;
mod subscriptions;
#[cfg(test)]
mod tests;
mod timers;
mod trie;
mod users_marker;

use ferrymq_jms::Formats;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use client::ClientSession;
use client_ids::ClientIds;
pub use connections::{ConnectionInfo, Origin};
use dashmap::DashMap;
use disk::Disk;
pub use disk::Log;
use duplicates::DuplicateWindow;
use ferrymq_jms::{Destination, Limits, Refusal};
#[cfg(any(test, feature = "testing"))]
pub use machine::SimulatedBroker;
use manage::StatsCache;
pub use memory::{Memory, MemoryPermit, Pressure};
use network::Network;
pub use network::{DialledNodeName, NodeAddress, NodeName, NodeReport, NodeSettings};
use parking_lot::{Mutex, RwLock};
use policy::Policies;
pub use policy::{PolicyRule, TopicPattern};
use queue::{Changes, Queue};
pub use shortage::ResourceAlarm;
use subscriptions::Subscriptions;
use timers::Timers;
use users_marker::UsersMarker;

use ferrymq_store::{LeaderLease, Writer};
use ferrymq_system::clock::{MonotonicTime, Now};

/// What the operator decides about routing.
pub struct Settings {
    /// The formats that messages from other nodes may be in.
    pub formats: Formats,
    pub limits: Limits,
    pub memory: usize,
    /// With less than this free on disk, persistent sends wait.
    pub disk_free: u64,
    /// How far a non-durable subscriber may fall behind.
    pub subscriber_lag: usize,
    /// How long a send may wait for memory or disk space.
    pub send_wait: Duration,
    /// The bare names that mean a topic.
    pub topics: Vec<TopicPattern>,
    pub rules: Vec<PolicyRule>,
    /// Set if it is a node of a network.
    pub membership: Option<NodeSettings>,
}

/// All destinations and their messages.
pub struct Router {
    settings: Settings,
    policies: Policies,
    memory: Arc<Memory>,
    /// Without one, nothing survives a restart.
    disk: Option<Disk>,
    /// There is one if another broker could take the journal over.
    lease: Option<Arc<LeaderLease>>,
    /// When the log may next be told of a shortage.
    quiet_until: Mutex<MonotonicTime>,
    epoch: u64,
    /// Numbers queues, consumers and connections.
    ids: Counter,
    serials: Counter,
    queues: DashMap<Destination, Arc<Queue>>,
    /// The temporary destinations, each with the connection that owns it.
    temporaries: DashMap<Destination, u64>,
    subscriptions: RwLock<Subscriptions>,
    /// Rises whenever a route may have changed.
    generation: Counter,
    duplicates: DashMap<Destination, Arc<DuplicateWindow>>,
    client_ids: ClientIds,
    /// By id, which is the order of their arrival.
    connections: Mutex<BTreeMap<u64, Arc<ConnectionInfo>>>,
    timers: Timers,
    network: Option<Network>,
    users_marker: UsersMarker,
    counts: Counts,
    changes: Changes,
    /// Held over awaits, and never by a client.
    census: tokio::sync::Mutex<StatsCache>,
}

/// Messages that did not go the usual way, since the broker started.
#[derive(Default)]
pub struct Counts {
    pub expired: Counter,
    pub duplicates: Counter,
    /// Sent to a temporary destination that was gone, or failed on one.
    pub dropped: Counter,
}

/// A number that any thread may raise.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    /// Returns the value from before.
    fn add(&self, count: u64) -> u64 {
        self.0.fetch_add(count, Ordering::AcqRel)
    }
}

impl Router {
    /// A router that keeps everything in memory.
    pub fn in_memory(settings: Settings, now: Now) -> Self {
        let router = Self::new(settings, None, now.wall.millis().unsigned_abs(), 0);
        router.expect_nodes(now);
        router
    }

    /// A router with all that the journal has, which is to be [run](Self::run_log) with that writer.
    pub fn recovered(
        settings: Settings,
        journal: &Writer,
        is_disk_short: impl Fn(u64) -> bool + Send + Sync + 'static,
        now: Now,
    ) -> Result<Self, Refusal> {
        let disk = Some(Disk::new(Box::new(is_disk_short)));
        let router = Self::new(settings, disk, journal.epoch(), journal.next_queue());
        router.check_disk(now.monotonic);
        router.restore(journal, now)?;
        router.expect_nodes(now);
        Ok(router)
    }

    pub fn with_lease(self, lease: Option<Arc<LeaderLease>>) -> Self {
        Self { lease, ..self }
    }

    /// Unless it holds, nothing may be said to a client.
    pub fn lease(&self) -> Option<&LeaderLease> {
        self.lease.as_deref()
    }

    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    fn new(settings: Settings, disk: Option<Disk>, epoch: u64, first_id: u64) -> Self {
        let network = settings.membership.clone().map(Network::new);
        let first_serial = network.as_ref().map_or(0, |network| network.home().first_serial());
        Self {
            policies: Policies::new(&settings.rules, &settings.topics),
            memory: Memory::new(settings.memory),
            settings,
            disk,
            lease: None,
            quiet_until: Mutex::new(MonotonicTime::MIN),
            epoch,
            ids: Counter(first_id.into()),
            serials: Counter(first_serial.into()),
            queues: DashMap::new(),
            temporaries: DashMap::new(),
            subscriptions: RwLock::default(),
            generation: Counter::default(),
            duplicates: DashMap::new(),
            client_ids: ClientIds::default(),
            connections: Mutex::default(),
            timers: Timers::default(),
            network,
            users_marker: UsersMarker::default(),
            counts: Counts::default(),
            changes: Changes::default(),
            census: StatsCache::new(Now::read()).into(),
        }
    }
}
