//! The server: the sockets, tasks and timers around the protocols and the router, which do no
//! network I/O themselves.
//!
//! An accepted socket passes through `acceptor` (limits and TLS), `negotiate` (WebSocket and
//! protocol detection) and `connection`, which hands it to the `driver`. `service` owns one router
//! and its tasks, and `failover` starts a new service for each term as the active broker.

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
mod service;
mod slow_peer;
mod unsupported;
mod users;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use ferrymq_admin::{self as admin, BrokerState};
use ferrymq_jms::Refusal;
use ferrymq_store::{self as store, Files};
use ferrymq_system::descriptors;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{debug, info};

use crate::config::{self, Config};
use crate::links::{self, Links};
use acceptor::Acceptor;
use failover::Failover;
use listeners::{HttpListeners, Listeners};
use origins::Origins;
use service::{RecoveredRouter, Service, Shared};

/// Why the broker could not start, or had to stop.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The settings, or the files that they name, cannot be used.
    #[error(transparent)]
    Config(#[from] config::Error),
    /// The settings of a bridge or of the network cannot be used.
    #[error(transparent)]
    Links(#[from] links::Error),
    /// A port cannot be bound.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// The journal cannot be opened or written.
    #[error(transparent)]
    Store(#[from] store::Error),
    /// This broker is no longer the active one, for this reason.
    #[error("{0}")]
    LeadershipLost(String),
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
    config: Arc<Config>,
    acceptor: Arc<Acceptor>,
    links: Arc<Links>,
    state: watch::Sender<BrokerState>,
}

/// Whether the broker runs alone or takes part in failover.
enum HaMode {
    /// The broker has its own journal, or none.
    Standalone(Service),
    Failover(Box<Failover>),
}

/// A broker whose ports are bound.
pub(crate) struct Server {
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) http_addresses: Vec<SocketAddr>,
    pub(crate) state: watch::Receiver<BrokerState>,
    mode: HaMode,
    /// The HTTP port is served until this guard is dropped.
    http: DropGuard,
}

impl Server {
    /// Starts the broker, and returns once recovery is done and every port accepts. With a shared
    /// store it returns at once, and only the HTTP port accepts until the broker is elected.
    pub(crate) async fn start(mut config: Config) -> Result<Self, Error> {
        let open_files = descriptors::limit();
        debug!(open_files, "starting");
        let ((authenticator, tls), database) = (config.load_security()?, config.database()?);
        let links = Arc::new(Links::new(&config)?);
        // The data directory is locked first, because that gives a second broker a clearer error
        // than a port that is in use.
        let files = (!config.in_memory)
            .then(|| Files::open(config.data_dir(), config.limits.disk_free.0))
            .transpose()?;
        let (mut listeners, http) = (Listeners::bind(&config)?, HttpListeners::bind(&config)?);
        let (addresses, http_addresses) = (listeners.addresses(), http.addresses());
        config.listening.clone_from(&addresses);
        let origins = Origins::new(&config, http_addresses.iter().map(SocketAddr::port).collect());
        let acceptor = Arc::new(Acceptor::new(&config, authenticator, tls, origins));
        let authenticator = Arc::clone(&acceptor.authenticator);
        let (sender, state) = watch::channel(BrokerState::NotReady("starting".into()));
        let admin_context = admin::Context::new(state.clone(), authenticator, links.clone());
        let context = ServerContext {
            config: config.into(),
            acceptor: Arc::clone(&acceptor),
            links,
            state: sender,
        };
        let mode = match (files, database) {
            (Some(files), Some(database)) => {
                HaMode::Failover(Failover::new(context, &*database, files, listeners).into())
            }
            (files, _) => {
                let (listening, recovered) =
                    (listeners.open()?, RecoveredRouter::local(&context.config, files)?);
                let mut service = Service::start(&context, recovered, Default::default());
                service.open(&context, listening, context.config.forget_users).await?;
                HaMode::Standalone(service)
            }
        };
        let routes = admin::routes(admin_context);
        let http = http.serve(&http::Port { acceptor, routes, state: state.clone() });
        Ok(Self { addresses, http_addresses, state, mode, http })
    }

    /// Returns whether [`Self::start`] opened the messaging ports. With failover they open later.
    #[cfg(feature = "cli")]
    pub(crate) fn is_ready(&self) -> bool {
        matches!(self.mode, HaMode::Standalone(_))
    }

    /// Serves until `stop` completes, then closes every connection and makes everything that they
    /// sent durable. If a journal in local files fails, this returns at once.
    pub(crate) async fn run_until(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let (Self { mode, http, .. }, stopping) = (self, CancellationToken::new());
        let signal = async {
            stop.await;
            info!("stopping");
            drop(http);
            stopping.cancel();
            std::future::pending().await
        };
        let serve = async {
            match mode {
                HaMode::Standalone(mut service) => service.run_until(stopping.cancelled()).await,
                HaMode::Failover(failover) => failover.run(stopping.clone()).await,
            }
        };
        tokio::select! { served = serve => served, never = signal => never }
    }
}
