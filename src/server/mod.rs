//! The server: the sockets, tasks and timers around the protocols and the router, which do no
//! network I/O themselves.
//!
//! An accepted socket passes through `acceptor` (limits and TLS), `negotiate` (WebSocket and
//! protocol detection) and `connection`, which hands it to the `driver`. `service` owns one router
//! and its tasks, and `failover` starts a new service for each term as the active broker. On a
//! replica, `replication` accepts the sockets, and forwards them while another replica leads.
//! `reload` applies changes of the settings file to all of these.

mod acceptor;
mod connection;
mod connection_limits;
mod detect;
mod driver;
mod failover;
mod http;
mod input;
mod listeners;
mod login;
mod negotiate;
mod origins;
mod outbound;
mod reload;
#[cfg(feature = "replication")]
mod replication;
mod service;
mod slow_peer;
mod unsupported;
mod users;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use ferrymq_admin::BrokerState;
use ferrymq_jms::Refusal;
use ferrymq_store::{self as store, Files, REPLICATION_DIRECTORY, Storage};
use ferrymq_system::{descriptors, tasks};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info, warn};

use crate::config::{self, Config};
use crate::links::{self, Links};
use acceptor::Acceptor;
use failover::Failover;
use listeners::{HttpListeners, Listeners};
use origins::Origins;
pub(crate) use reload::SettingsSource;
use reload::{CurrentSettings, Reloader, Reloads};
use service::{RecoveredRouter, Service, Shared};

/// Why the broker could not start, or had to stop.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The settings, or the files that they name, cannot be used.
    #[error(transparent)]
    Config(#[from] config::Error),
    /// The settings of a bridge, of the network or of a declared destination cannot be used.
    #[error(transparent)]
    Links(#[from] links::Error),
    /// A port cannot be bound.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// The journal cannot be opened or written.
    #[error(transparent)]
    Store(#[from] store::Error),
    /// This replica cannot take part in its group.
    #[cfg(feature = "replication")]
    #[error(transparent)]
    Replication(#[from] ferrymq_store_raft::Error),
    /// A single broker was given a replica's data directory.
    #[error(
        "{0} belongs to a replica, and may lack what its group has confirmed; start it with \
         --replicas, or make it a single broker's with `ferrymq store recover`"
    )]
    ReplicaDirectory(PathBuf),
    /// This broker is no longer the active one, for this reason.
    #[error("{0}")]
    LeadershipLost(String),
    /// The running router cannot take reloaded settings.
    #[error(transparent)]
    Reconfigure(Refusal),
    /// The journal is undamaged, but the router refuses its contents.
    #[error("cannot start on this journal: {0}")]
    Restore(#[from] Refusal),
    /// The journal has been served with users, and their file is not at this path.
    #[error(
        "this data has been protected by users, and there is no file of users at {0}; restore that \
         file, name it with --users, or make a new one with `ferrymq user add NAME --admin --users \
         {0}`; to serve the data with no logins instead, start once with --forget-users"
    )]
    UsersMissing(PathBuf),
}

/// The state that outlives any one router, and so survives a failover.
#[derive(Clone)]
struct ServerContext {
    /// The settings with which the broker started. Only those that need a restart may be read here.
    config: Arc<Config>,
    current: Arc<CurrentSettings>,
    reloads: Arc<Reloads>,
    acceptor: Arc<Acceptor>,
    links: Arc<Links>,
    state: watch::Sender<BrokerState>,
    has_been_ready: CancellationToken,
}

/// Whether the broker runs alone or takes part in failover.
enum HaMode {
    /// The broker has its own journal, or none.
    Standalone(Service),
    Failover(Box<Failover>),
    #[cfg(feature = "replication")]
    Replica(Box<replication::Member>),
}

/// A broker whose ports are bound.
pub(crate) struct Server {
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) http_addresses: Vec<SocketAddr>,
    pub(crate) state: watch::Receiver<BrokerState>,
    /// This is cancelled when the broker first serves clients, or forwards them.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the binary reports this"))]
    pub(crate) has_been_ready: CancellationToken,
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the binary has signals"))]
    pub(crate) reloads: Arc<Reloads>,
    reloader: Option<AbortOnDropHandle<()>>,
    mode: HaMode,
    /// The HTTP port is served until this guard is dropped.
    http: DropGuard,
}

impl Server {
    /// Starts the broker, and returns once recovery is done and every port accepts. With a shared
    /// or replicated store it returns at once, and only the HTTP port accepts until an election.
    /// The settings file is reloaded only if there is a `source`.
    pub(crate) async fn start(
        mut config: Config,
        source: Option<Arc<dyn SettingsSource>>,
    ) -> Result<Self, Error> {
        let open_files = descriptors::limit();
        debug!(open_files, "starting");
        let ((authenticator, tls), database) = (config.load_security()?, config.database()?);
        let (links, replication) = (Arc::new(Links::new(&config)?), config.replication()?);
        if replication.is_none() {
            refuse_replica_directory(&config)?;
        }
        // The data directory is locked first, because that gives a second broker a clearer error
        // than a port that is in use.
        let files = (!config.in_memory)
            .then(|| Files::open(config.data_dir(), config.limits.disk_free.0))
            .transpose()?;
        let listeners = Listeners::default();
        listeners.update(&config.listeners, config.tls.certificate.is_some())?;
        let http = HttpListeners::bind(&config)?;
        let (addresses, http_addresses) = (listeners.addresses(), http.addresses());
        config.listening.clone_from(&addresses);
        let origins = Origins::new(&config, http_addresses.iter().map(SocketAddr::port).collect());
        let acceptor = Arc::new(Acceptor::new(&config, authenticator, tls, origins));
        let (sender, state) = watch::channel(BrokerState::NotReady("starting".into()));
        let has_been_ready = CancellationToken::new();
        config.limits.warn_if_lowered();
        let (reloads, requests) = Reloads::new(&config);
        let context = ServerContext {
            current: CurrentSettings::new(config.for_router(), Arc::clone(&links)).into(),
            config: config.into(),
            reloads: Arc::clone(&reloads),
            acceptor,
            links,
            state: sender,
            has_been_ready: has_been_ready.clone(),
        };
        let reloader = source.and_then(|source| Reloader::new(&context, &listeners, source));
        let (mode, port) = match (files, database, replication) {
            #[cfg(feature = "replication")]
            (Some(files), _, Some(settings)) => {
                let (member, port) =
                    replication::Member::start(context, settings, files, listeners)?;
                (HaMode::Replica(member.into()), port)
            }
            (Some(files), Some(database), _) => {
                if files.segments().is_ok_and(|segments| !segments.is_empty()) {
                    let directory = context.config.data_dir().display();
                    warn!(
                        "the journal in {directory} is not used; `ferrymq store export` can move it"
                    );
                }
                let candidate =
                    database.candidate(failover::announced_address(&context.config, &addresses));
                let port = http::Port::new(&context, None);
                (HaMode::Failover(Failover::new(context, candidate, files, listeners).into()), port)
            }
            (files, ..) => {
                let (listening, recovered) =
                    (listeners.open()?, RecoveredRouter::local(&context, files)?);
                let mut service = Service::start(&context, recovered, Default::default());
                service.open(&context, listening, context.config.forget_users).await?;
                (HaMode::Standalone(service), http::Port::new(&context, None))
            }
        };
        let reloader =
            reloader.map(|reloader| AbortOnDropHandle::new(tasks::spawn(reloader.run(requests))));
        let http = http.serve(&port);
        Ok(Self { addresses, http_addresses, state, has_been_ready, reloads, reloader, mode, http })
    }

    /// Returns what the messaging ports wait for, unless [`Self::start`] has opened them.
    #[cfg(feature = "cli")]
    pub(crate) fn waits_for(&self) -> Option<&'static str> {
        match self.mode {
            HaMode::Standalone(_) => None,
            HaMode::Failover(_) => Some("waiting to be elected to serve clients"),
            #[cfg(feature = "replication")]
            HaMode::Replica(_) => Some("waiting for the group of replicas to have a leader"),
        }
    }

    /// Serves until `stop` completes, then closes every connection and makes everything that they
    /// sent durable. If a journal in local files fails, this returns at once.
    pub(crate) async fn run_until(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let (Self { mode, http, reloader, .. }, stopping) = (self, CancellationToken::new());
        let signal = async {
            stop.await;
            info!("stopping");
            drop((http, reloader));
            stopping.cancel();
            std::future::pending().await
        };
        let serve = async {
            match mode {
                HaMode::Standalone(mut service) => service.run_until(stopping.cancelled()).await,
                HaMode::Failover(failover) => failover.run(stopping.clone()).await,
                #[cfg(feature = "replication")]
                HaMode::Replica(member) => member.run(stopping.clone()).await,
            }
        };
        tokio::select! { served = serve => served, never = signal => never }
    }
}

/// Refuses to use a replica's copy of the journal as a single broker's journal.
pub(crate) fn refuse_replica_directory(config: &Config) -> Result<(), Error> {
    let has_local_journal = !config.in_memory && config.store.is_none();
    if has_local_journal && config.data_dir().join(REPLICATION_DIRECTORY).exists() {
        return Err(Error::ReplicaDirectory(config.data_dir().into()));
    }
    Ok(())
}

/// Runs a step of failover or of a reload on the blocking pool.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tasks::spawn_blocking(work).await.expect("a blocking step does not panic")
}
