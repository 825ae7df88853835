//! Runs one router from recovery to shutdown, with its log writers, background tasks and
//! connections.

use std::sync::Arc;

use ferrymq_admin::BrokerState;
use ferrymq_jms::PeerBatch;
use ferrymq_router::spool::SpoolManager;
use ferrymq_router::{Disks, Log, Router, Settings};
use ferrymq_store::{
    self as store, BrokerRegistry, Candidate, Files, LeaderLease, Storage, Writer,
};
use ferrymq_system::tasks::{self, TaskGroup};
use ferrymq_system::{DiskSpace, clock};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use uuid::Uuid;

use super::acceptor::Acceptor;
use super::listeners::Listening;
use super::{Error, ServerContext, outbound, users};
use crate::config::Config;
use crate::formats::FORMATS;

/// How many threads read messages back from each log.
const READERS_PER_LOG: usize = 2;

/// The threads that write and read the journal and the scratch log. One ends early only if it fails.
type Writers = FuturesUnordered<JoinHandle<Result<(), store::Error>>>;

/// A router that is not serving yet, and the writers of its logs.
pub(super) struct RecoveredRouter {
    router: Router,
    /// The settings that the router was created with.
    settings: Arc<Settings>,
    writers: Vec<(Log, Writer)>,
}

/// What all connections of one service share.
pub(super) struct Shared {
    pub(super) router: Arc<Router>,
    pub(super) spool_manager: Arc<SpoolManager>,
    /// Tells an OpenWire client whether two of its connections lead to the same router.
    pub(super) broker_id: Arc<str>,
    pub(super) acceptor: Arc<Acceptor>,
    pub(super) registry: BrokerRegistry,
    pub(super) stopping: CancellationToken,
    pub(super) tasks: TaskGroup,
}

/// A router that is being served.
pub(super) struct Service {
    shared: Arc<Shared>,
    /// The settings that the router was created with. A reload may have replaced them since.
    initial_settings: Arc<Settings>,
    writers: Writers,
}

impl RecoveredRouter {
    /// Recovers a router from the journal in `files`, or creates an in-memory router if there are
    /// none.
    pub(super) fn local(context: &ServerContext, files: Option<Files>) -> Result<Self, Error> {
        let settings = context.current.get();
        let Some(files) = files else {
            let router = Router::in_memory(Settings::clone(&settings), clock::Now::read());
            return Ok(Self { router, settings, writers: Vec::new() });
        };
        Self::recover(&context.config, settings, files.scratch()?, Box::new(files), None)
    }

    /// Recovers a router from `journal`. This blocks while the journal is replayed.
    pub(super) fn recover(
        config: &Config,
        settings: Arc<Settings>,
        scratch: Files,
        journal: Box<dyn Storage>,
        elected: Option<(Arc<dyn Candidate>, Arc<LeaderLease>)>,
    ) -> Result<Self, Error> {
        let (candidate, lease) = elected.unzip();
        let now = clock::Now::read();
        let options =
            store::Options { batch_size: settings.batch_size(), ..store::Options::new(FORMATS) };
        let journal = store::recover(journal, options.clone(), now.wall)?;
        let scratch = Writer::scratch(Box::new(scratch), options)?;

        let disks = disks(config, candidate);
        let router =
            Router::recovered(Settings::clone(&settings), &journal, disks, now)?.with_lease(lease);
        let messages: usize = journal.queues().map(|queue| queue.len()).sum();
        info!(messages, took = ?clock::Now::read().monotonic.since(now.monotonic), "recovered the journal");
        let writers = vec![(Log::Journal, journal), (Log::Scratch, scratch)];
        Ok(Self { router, settings, writers })
    }
}

impl Service {
    /// Starts the writers. No client is served until [`Self::open`].
    pub(super) fn start(
        context: &ServerContext,
        recovered: RecoveredRouter,
        registry: BrokerRegistry,
    ) -> Self {
        let router = Arc::new(recovered.router);
        let writers = FuturesUnordered::new();
        for (log, writer) in recovered.writers {
            for router in [(); READERS_PER_LOG].map(|()| Arc::clone(&router)) {
                writers.push(tasks::spawn_blocking(move || router.run_reader(log)));
            }
            let router = Arc::clone(&router);
            writers.push(tasks::spawn_blocking(move || router.run_log(log, writer)));
        }
        let shared = Arc::new(Shared {
            spool_manager: SpoolManager::new(&router, largest_input(&recovered.settings)),
            router,
            broker_id: Uuid::new_v4().to_string().into(),
            acceptor: Arc::clone(&context.acceptor),
            registry,
            stopping: CancellationToken::new(),
            tasks: TaskGroup::default(),
        });
        Self { shared, initial_settings: recovered.settings, writers }
    }

    pub(super) fn shared(&self) -> Arc<Shared> {
        Arc::clone(&self.shared)
    }

    /// Checks the journal against the users, and then accepts clients on `listening`. With
    /// `may_forget_users`, a journal that has had users is served even if there are none now.
    pub(super) async fn open(
        &mut self,
        context: &ServerContext,
        listening: Listening,
        may_forget_users: bool,
    ) -> Result<(), Error> {
        let (shared, authenticator, router) =
            (&self.shared, &context.acceptor.authenticator, &self.shared.router);
        tokio::select! {
            checked = users::reconcile(&context.config, authenticator, router, may_forget_users) => checked?,
            Err(error) = join_writers(&mut self.writers) => return Err(error.into()),
        }
        let [for_timers, for_page_ins, for_schedules, for_history] =
            [(); 4].map(|()| Arc::clone(router));
        let users = Arc::clone(authenticator);
        shared.spawn_until_stopped(async move {
            for_schedules.run_schedules(|name| users.current_user(name)).await;
        });
        shared.spawn_until_stopped(async move { for_page_ins.run_page_ins().await });
        shared.spawn_until_stopped(async move { for_timers.run_timers().await });
        shared.spawn_until_stopped(async move { for_history.run_history().await });
        shared.spawn_until_stopped(users::mark_when_added(
            Arc::clone(authenticator),
            Arc::clone(router),
        ));
        shared.spawn_until_stopped(users::disconnect_revoked(
            Arc::clone(authenticator),
            Arc::clone(router),
        ));
        context.current.attach(shared, Arc::clone(&self.initial_settings)).await;
        outbound::start(context, shared);
        listening.serve(shared);
        context.state.send_replace(BrokerState::Active(
            Arc::clone(router),
            Arc::clone(&shared.spool_manager),
        ));
        context.has_been_ready.cancel();
        Ok(())
    }

    /// Serves until `stop` completes, then closes every connection and makes everything that they
    /// sent durable. If the journal fails, this returns at once.
    pub(super) async fn run_until(&mut self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let serve = async {
            stop.await;
            // The first user may have been added since the users file was last checked.
            let Shared { acceptor, router, .. } = &*self.shared;
            users::mark_if_added(&acceptor.authenticator, router).await;
            self.shared.stop().await;
            Ok::<_, store::Error>(())
        };
        Ok(tokio::try_join!(serve, join_writers(&mut self.writers)).map(drop)?)
    }

    /// Stops the service and waits for all of its tasks and writers, for a process that keeps
    /// running afterwards.
    pub(super) async fn shut_down(mut self) {
        self.shared.stop().await;
        while self.writers.next().await.is_some() {}
    }
}

impl Drop for Service {
    /// After a failed write or a panic, the remaining writers must not keep the runtime alive.
    fn drop(&mut self) {
        self.shared.router.close_logs();
    }
}

impl Shared {
    pub(super) fn spawn_until_stopped(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopping.child_token().run_until_cancelled_owned(task));
    }

    /// Gives the router reloaded settings. This blocks while every queue takes its new policy.
    pub(super) fn reconfigure(&self, settings: &Settings) {
        // The spools must have room for a larger message before any connection may send one.
        self.spool_manager.allow_message_size(largest_input(settings));
        self.router.reconfigure(settings, clock::Now::read());
    }

    async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.join().await;
        self.router.close_logs();
    }
}

/// Returns the size of the largest message, or of the largest batch from another node.
fn largest_input(settings: &Settings) -> usize {
    settings.limits.message_size + settings.node.as_ref().map_or(0, |_| PeerBatch::OVERHEAD)
}

/// Returns the space that clients may fill. A replicated journal must fit on the other replicas'
/// disks too. A database does not report its free space, so a journal there has a limit on its size.
fn disks(config: &Config, candidate: Option<Arc<dyn Candidate>>) -> Disks {
    let (directory, disk_free) = (config.data_dir().to_owned(), config.limits.disk_free.0);
    let (measured, journal_size) = (directory.clone(), config.limits.journal_size.0);
    let is_in_database = config.store.is_some();
    if config.limits.has_own_journal_size() && !is_in_database {
        warn!("limits.journal_size applies only to PostgreSQL; disk_free limits this journal");
    }
    let local = DiskSpace::new(move |_| {
        let elsewhere = candidate.as_ref().and_then(|candidate| candidate.headroom());
        store::headroom(&measured, disk_free).min(elsewhere.unwrap_or(u64::MAX))
    });
    let journal = match is_in_database {
        true => DiskSpace::new(move |size| journal_size.saturating_sub(size)),
        false => Arc::clone(&local),
    };
    Disks { directory, local, journal }
}

/// Returns when all writers have ended, or as soon as one fails.
async fn join_writers(writers: &mut Writers) -> Result<(), store::Error> {
    while let Some(written) = writers.next().await {
        written.expect("a log writer does not panic")?;
    }
    Ok(())
}
