//! The router: its parts, its settings, and the calls that the server makes on it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_auth::User;
use ferrymq_jms::{Destination, Formats, Limits, Refusal, Target};
use ferrymq_store::{self as store, LeaderLease, Writer};
use ferrymq_system::clock::Now;
use tokio::sync::{mpsc, watch};

use crate::change::Change;
use crate::connection_ids::ConnectionIds;
use crate::connections::{ClientIds, Connections, InternalClients};
use crate::counters::{Ids, MessageCounts};
use crate::disk::{Disk, Log};
use crate::duplicates::DuplicateDetector;
use crate::effects::Effects;
use crate::live_settings::LiveSettings;
use crate::manage::{self, HourHistory, Jobs, ReasonCache, StatsCache};
use crate::network::{LinkError, Network, NodeName, NodeReport, NodeSettings};
use crate::policy::{DeclaredQueue, DeclaredSubscription, PolicyRule, TopicPattern};
use crate::queue::{Queue, QueueChanges, State};
use crate::queues::QueueRegistry;
use crate::reads::Reads;
use crate::resources::{Disks, Memory, Resources};
use crate::retention::RetentionGate;
use crate::route_changes::RouteChanges;
use crate::schedules::{self, Scheduler};
use crate::subscriptions::SubscriptionRegistry;
use crate::temporaries::Temporaries;
use crate::tenants::{Quota, Tenants};
use crate::timers::Timers;
use crate::transactions::{Branches, TransactionManager};
use crate::users_marker::UsersMarker;
use crate::{dead_letters, restore};

/// The settings that affect routing.
#[derive(Clone)]
pub struct Settings {
    /// The formats that messages from other nodes may be in.
    pub formats: Formats,
    /// The limits on what one client may send or create.
    pub limits: Limits,
    /// The memory limit for messages, in bytes.
    pub memory: usize,
    /// The memory limit for queues, indexes and other state, in bytes.
    pub metadata: usize,
    /// The bytes that writes leave free on the data directory's disk.
    pub disk_free: u64,
    /// The size that writes let a journal in a database reach.
    pub journal_size: u64,
    /// The quota of each user, by name.
    pub quotas: BTreeMap<String, Quota>,
    /// How many bytes a non-durable subscriber may fall behind before it is cancelled.
    pub subscriber_lag: usize,
    /// How long a send may wait for memory or disk space before it is refused.
    pub send_wait: Duration,
    /// The bare names that mean a topic.
    pub topics: Vec<TopicPattern>,
    /// The destination policies, in the order of the settings file.
    pub rules: Vec<PolicyRule>,
    /// The queues that exist even while they are idle. [`Router::create_declared`] creates them.
    pub queues: Vec<DeclaredQueue>,
    /// The subscriptions that exist in the same way.
    pub subscriptions: Vec<DeclaredSubscription>,
    /// The settings of this node, if the broker is part of a network.
    pub node: Option<NodeSettings>,
}

impl Settings {
    /// Returns the size at which a log's batch takes no more records.
    pub fn batch_size(&self) -> usize {
        (self.memory / 32).clamp(256 << 10, 4 << 20)
    }

    pub(crate) fn declared_targets(&self) -> impl Iterator<Item = Target> {
        let queues = self.queues.iter().map(DeclaredQueue::target);
        queues.chain(self.subscriptions.iter().map(DeclaredSubscription::target))
    }
}

/// All destinations of a broker, with their messages.
///
/// The router only puts its parts together. Each part owns its data and keeps its fields private.
pub struct Router {
    pub(crate) settings: LiveSettings,
    pub(crate) ids: Ids,
    pub(crate) resources: Arc<Resources>,
    pub(crate) tenants: Tenants,
    pub(crate) disk: Disk,
    pub(crate) reads: Reads,
    pub(crate) queues: QueueRegistry,
    pub(crate) subscriptions: SubscriptionRegistry,
    pub(crate) retention_gate: RetentionGate,
    pub(crate) route_changes: RouteChanges,
    pub(crate) duplicates: DuplicateDetector,
    pub(crate) transactions: TransactionManager,
    pub(crate) branches: Branches,
    pub(crate) temporaries: Temporaries,
    pub(crate) timers: Timers,
    pub(crate) scheduler: Scheduler,
    pub(crate) network: Network,
    pub(crate) connections: Connections,
    pub(crate) internal_clients: InternalClients,
    pub(crate) client_ids: ClientIds,
    pub(crate) connection_ids: ConnectionIds,
    pub(crate) users_marker: UsersMarker,
    pub(crate) counts: MessageCounts,
    pub(crate) queue_changes: QueueChanges,
    /// Operators' requests hold this lock across awaits. No client session takes it.
    pub(crate) stats_cache: tokio::sync::Mutex<StatsCache>,
    pub(crate) jobs: Jobs,
    pub(crate) reason_cache: ReasonCache,
    pub(crate) hour_history: parking_lot::Mutex<HourHistory>,
    /// The leader lease, if another broker could take the journal over.
    lease: Option<Arc<LeaderLease>>,
}

impl Router {
    /// Creates a router that keeps everything in memory.
    pub fn in_memory(settings: Settings, now: Now) -> Self {
        let router = Self::new(settings, None, now.wall.millis().unsigned_abs(), None, now);
        router.network.add_expected_nodes(&mut router.change(&mut Effects::new(now)));
        router
    }

    /// Creates a router with the contents of a recovered journal. The caller must then give that
    /// writer to [`Self::run_log`].
    pub fn recovered(
        settings: Settings,
        journal: &Writer,
        disks: Disks,
        now: Now,
    ) -> Result<Self, Refusal> {
        let router =
            Self::new(settings, Some(disks), journal.epoch(), Some(journal.next_queue()), now);
        let effects = &mut Effects::new(now);
        restore::restore(&mut router.change(effects), journal)?;
        router.subscriptions.warn_of_unused_retention(&router.settings.policies());
        router.network.add_expected_nodes(&mut router.change(effects));
        Ok(router)
    }

    /// Makes the router serve clients only while it holds this leader lease.
    pub fn with_lease(self, lease: Option<Arc<LeaderLease>>) -> Self {
        Self { lease, ..self }
    }

    /// Returns the leader lease, if the journal is shared. Nothing may be sent to a client unless
    /// the lease holds.
    pub fn lease(&self) -> Option<&LeaderLease> {
        self.lease.as_deref()
    }

    /// Returns the current limits on what one client may send or create.
    pub fn limits(&self) -> Limits {
        self.settings.limits()
    }

    /// Returns the broker's budgets.
    #[inline]
    pub fn resources(&self) -> &Arc<Resources> {
        &self.resources
    }

    /// Returns the memory budget for messages.
    #[inline]
    pub fn memory(&self) -> &Memory {
        self.resources.memory()
    }

    /// Describes the shortage that makes producers wait, if there is one.
    pub fn shortage(&self) -> Option<String> {
        self.resources.shortage().map(|shortage| self.resources.describe(shortage))
    }

    /// Describes the damaged messages that an operator has yet to deal with, if there are any.
    pub fn damage(&self) -> Option<String> {
        let quarantine = self.disk.quarantine().filter(|quarantine| quarantine.count() > 0)?;
        let (count, directory) =
            (quarantine.count(), quarantine.directory().file_name()?.display());
        let subject = if count == 1 { "message is" } else { "messages are" };
        Some(format!("{count} damaged {subject} set aside in {directory}/ in the data directory"))
    }

    /// Writes one log on the calling thread, until [`Self::close_logs`] or an error.
    pub fn run_log(&self, log: Log, writer: Writer) -> Result<(), store::Error> {
        self.disk.log(log).map_or(Ok(()), |journal| journal.start(writer)?.run(journal))
    }

    /// Reads messages back from one log on the calling thread, until [`Self::close_logs`] or an
    /// error. Several threads may do so.
    pub fn run_reader(&self, log: Log) -> Result<(), store::Error> {
        self.disk.log(log).map_or(Ok(()), |journal| journal.run_reader())
    }

    /// Gives the messages that the readers have read to their queues. It never returns.
    pub async fn run_page_ins(&self) {
        self.reads.run(self).await;
    }

    /// Makes [`Self::run_log`] return once everything that is staged has been written.
    pub fn close_logs(&self) {
        self.disk.close();
    }

    /// Runs expiry, retries, delays and the removal of idle queues. It never returns.
    pub async fn run_timers(&self) {
        self.timers.run(self).await;
    }

    /// Records the last hour's depths and rates. It never returns.
    pub async fn run_history(&self) {
        manage::record_history(self).await;
    }

    /// Fires the repeating and cron schedules. `find_user` returns the current permissions of the
    /// user with a name. It never returns.
    pub async fn run_schedules(&self, find_user: impl Fn(&str) -> Option<Arc<User>>) {
        schedules::run(self, find_user).await;
    }

    /// Returns whether the journal says that a broker with users has served it.
    pub fn has_had_users(&self) -> bool {
        self.users_marker.is_set()
    }

    /// Records whether the broker has users, and returns once that record is durable.
    pub async fn record_users(&self, has_users: bool) {
        self.users_marker.set(has_users, &self.ids, &self.disk).await;
    }

    /// Closes the connections of users whose login or permissions have been revoked.
    pub fn close_revoked_connections(&self) {
        self.connections.close_revoked();
    }

    /// Returns the name of a destination's dead-letter queue.
    pub fn dead_letters_of(&self, destination: &Destination) -> Destination {
        dead_letters::dlq_name(self, destination)
    }

    /// Returns the name of this node, if the broker is part of a network.
    pub fn node_name(&self) -> Option<&NodeName> {
        self.network.node_name()
    }

    /// Describes the other nodes of the network, in order of name.
    pub fn nodes(&self) -> Vec<NodeReport> {
        self.network.node_reports()
    }

    /// Returns why this node last refused a link that another broker had dialled.
    pub fn last_refused_link(&self) -> Option<LinkError> {
        self.network.last_refused_link()
    }

    /// Returns a channel that is marked whenever a node or a link between nodes comes or goes.
    pub fn watch_nodes(&self) -> Option<watch::Receiver<()>> {
        self.network.watch()
    }

    /// Stops keeping messages for the non-durable subscribers of nodes that have long been away.
    pub fn expire_absent_nodes(&self, now: Now) {
        self.network.expire_absent_nodes(&mut self.change(&mut Effects::new(now)));
    }

    /// Begins a change. The caller must hold none of the locks that [`Change`] must outlive.
    #[inline]
    pub(crate) fn change<'a>(&'a self, effects: &'a mut Effects) -> Change<'a> {
        Change::new(self, effects)
    }

    /// Makes a change that consists of one update of one queue.
    #[inline]
    pub(crate) fn update<R>(
        &self,
        queue: &Arc<Queue>,
        effects: &mut Effects,
        update: impl FnOnce(&mut State, &mut Effects) -> R,
    ) -> R {
        self.change(effects).update(queue, update)
    }

    fn new(
        settings: Settings,
        disks: Option<Disks>,
        epoch: u64,
        first_id: Option<u64>,
        now: Now,
    ) -> Self {
        let network = Network::new(settings.node.clone());
        let (resources, (sender, completions)) =
            (Resources::new(&settings, disks), mpsc::unbounded_channel());
        Self {
            retention_gate: RetentionGate::new(&settings.rules),
            ids: Ids::new(epoch, first_id, network.first_serial(), now.wall),
            disk: Disk::new(&resources, &sender),
            reads: Reads::new(completions),
            stats_cache: StatsCache::new(Now::read(), resources.metadata().charge(0)).into(),
            resources,
            tenants: Tenants::new(settings.quotas.clone()),
            scheduler: Scheduler::new(settings.metadata),
            branches: Branches::new(settings.memory),
            settings: LiveSettings::new(&settings),
            temporaries: Temporaries::default(),
            connection_ids: ConnectionIds::default(),
            queues: QueueRegistry::default(),
            subscriptions: SubscriptionRegistry::default(),
            route_changes: RouteChanges::default(),
            duplicates: DuplicateDetector::default(),
            transactions: TransactionManager::default(),
            timers: Timers::default(),
            network,
            connections: Connections::default(),
            internal_clients: InternalClients::default(),
            client_ids: ClientIds::default(),
            users_marker: UsersMarker::default(),
            counts: MessageCounts::default(),
            queue_changes: QueueChanges::default(),
            jobs: Jobs::default(),
            reason_cache: ReasonCache::default(),
            hour_history: HourHistory::default().into(),
            lease: None,
        }
    }
}
