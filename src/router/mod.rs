//! Every rule of messaging, once, for all protocols.
//!
//! Each connection has a [`Client`], which gathers its commands. A name resolves to a `Route`: the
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
#[cfg(any(test, fuzzing))]
mod machine;
mod mailbox;
pub(crate) mod manage;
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
mod stash;
mod subscriptions;
#[cfg(test)]
mod tests;
mod timers;
mod trie;
mod users_marker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub(crate) use client::Client;
use client_ids::ClientIds;
pub(crate) use connections::{Origin, Presence};
use dashmap::DashMap;
use disk::Disk;
pub(crate) use disk::Log;
use duplicates::Window;
use ferrymq_jms::{Destination, Limits, Refusal};
#[cfg(any(test, fuzzing))]
pub(crate) use machine::Machine;
use manage::Census;
pub(crate) use memory::{Charge, Memory, Pressure};
use network::Network;
pub(crate) use network::{Contact, Meeting, Membership, NodeName, NodeReport};
use parking_lot::{Mutex, RwLock};
use policy::Policies;
pub(crate) use policy::{Rule, TopicPattern};
use queue::{Changes, Queue};
pub(crate) use shortage::Shortage;
use subscriptions::Subscriptions;
use timers::Timers;
use users_marker::UsersMarker;

use crate::store::{Lease, Writer};
use crate::system::clock::{MonotonicTime, Now};

/// What the operator decides about routing.
pub(crate) struct Settings {
    pub(crate) limits: Limits,
    pub(crate) memory: usize,
    /// With less than this free on disk, persistent sends wait.
    pub(crate) disk_free: u64,
    /// How far a non-durable subscriber may fall behind.
    pub(crate) subscriber_lag: usize,
    /// How long a send may wait for memory or disk space.
    pub(crate) send_wait: Duration,
    /// The bare names that mean a topic.
    pub(crate) topics: Vec<TopicPattern>,
    pub(crate) rules: Vec<Rule>,
    /// Set if it is a node of a network.
    pub(crate) membership: Option<Membership>,
}

/// All destinations and their messages.
pub(crate) struct Router {
    settings: Settings,
    policies: Policies,
    memory: Arc<Memory>,
    /// Without one, nothing survives a restart.
    disk: Option<Disk>,
    /// There is one if another broker could take the journal over.
    lease: Option<Arc<Lease>>,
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
    duplicates: DashMap<Destination, Arc<Window>>,
    client_ids: ClientIds,
    /// By id, which is the order of their arrival.
    connections: Mutex<BTreeMap<u64, Arc<Presence>>>,
    timers: Timers,
    network: Option<Network>,
    users_marker: UsersMarker,
    counts: Counts,
    changes: Changes,
    /// Held over awaits, and never by a client.
    census: tokio::sync::Mutex<Census>,
}

/// Messages that did not go the usual way, since the broker started.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) expired: Counter,
    pub(crate) duplicates: Counter,
    /// Sent to a temporary destination that was gone, or failed on one.
    pub(crate) dropped: Counter,
}

/// A number that any thread may raise.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    /// Returns the value from before.
    fn add(&self, count: u64) -> u64 {
        self.0.fetch_add(count, Ordering::AcqRel)
    }
}

impl Router {
    /// A router that keeps everything in memory.
    pub(crate) fn in_memory(settings: Settings, now: Now) -> Self {
        let router = Self::new(settings, None, now.wall.millis().unsigned_abs(), 0);
        router.expect_nodes(now);
        router
    }

    /// A router with all that the journal has, which is to be [run](Self::run_log) with that writer.
    pub(crate) fn recovered(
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

    pub(crate) fn under(self, lease: Option<Arc<Lease>>) -> Self {
        Self { lease, ..self }
    }

    /// Unless it holds, nothing may be said to a client.
    pub(crate) fn lease(&self) -> Option<&Lease> {
        self.lease.as_deref()
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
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
            census: Census::new(Now::read()).into(),
        }
    }
}
