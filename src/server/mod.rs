//! Sockets, tasks and time: all that the protocols and the router leave out.

mod detect;
mod dialling;
mod door;
mod driver;
mod failover;
mod greeting;
mod http;
mod input;
mod listeners;
mod login;
mod origins;
mod seats;
mod service;
mod session;
mod users;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use door::Acceptor;
use failover::Failover;
use ferrymq_jms::Refusal;
use listeners::{HttpListeners, Listeners};
use origins::Origins;
use service::{Core, Service, Shared};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{debug, info};

use crate::config::{self, Config};
use crate::links::{self, Links};
use ferrymq_admin::{self as admin, BrokerState};
use ferrymq_store::{self as store, Files};
use ferrymq_system::descriptors;

/// Why the broker could not start, or had to stop.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The settings, or the files that they name, cannot be used.
    #[error(transparent)]
    Config(#[from] config::Error),
    /// Nor can those of a bridge or of the network.
    #[error(transparent)]
    Links(#[from] links::Error),
    /// A port cannot be had.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// The journal cannot be opened or written.
    #[error(transparent)]
    Store(#[from] store::Error),
    /// Its time as the active broker is over, for this reason.
    #[error("{0}")]
    Deposed(String),
    /// The journal is whole, and the router cannot take it.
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

/// What outlasts any one router.
#[derive(Clone)]
struct ServerContext {
    config: Arc<Config>,
    door: Arc<Acceptor>,
    links: Arc<Links>,
    standing: watch::Sender<BrokerState>,
}

enum HaMode {
    /// The journal is ours alone, or there is none.
    Sole(Service),
    Failover(Box<Failover>),
}

/// A broker that has its ports.
pub(crate) struct Server {
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) http_addresses: Vec<SocketAddr>,
    pub(crate) standing: watch::Receiver<BrokerState>,
    duty: HaMode,
    /// The HTTP port answers until this is dropped.
    http: DropGuard,
}

impl Server {
    /// Returns once recovery is done and every port accepts. With a database it returns at once,
    /// and only the HTTP port accepts until the broker is elected.
    pub(crate) async fn start(mut config: Config) -> Result<Self, Error> {
        let open_files = descriptors::limit();
        debug!(open_files, "starting");
        let ((gate, tls), database) = (config.load_security()?, config.database()?);
        let links = Arc::new(Links::new(&config)?);
        // The lock comes first: to a second broker, that is a better answer than a busy port.
        let files = (!config.in_memory)
            .then(|| Files::open(config.data_dir(), config.limits.disk_free.0))
            .transpose()?;
        let (mut listeners, http) = (Listeners::bind(&config)?, HttpListeners::bind(&config)?);
        let (addresses, http_addresses) = (listeners.addresses(), http.addresses());
        config.listening.clone_from(&addresses);
        let origins = Origins::new(&config, http_addresses.iter().map(SocketAddr::port).collect());
        let door = Arc::new(Acceptor::new(&config, gate, tls, origins));
        let gate = Arc::clone(&door.gate);
        let (sender, standing) = watch::channel(BrokerState::NotReady("starting".into()));
        let context = admin::Context::new(standing.clone(), gate, links.clone());
        let site = ServerContext {
            config: config.into(),
            door: Arc::clone(&door),
            links,
            standing: sender,
        };
        let duty = match (files, database) {
            (Some(files), Some(database)) => {
                HaMode::Failover(Failover::new(site, &*database, files, listeners).into())
            }
            (files, _) => {
                let (listening, core) = (listeners.open()?, Core::local(&site.config, files)?);
                let mut service = Service::start(&site, core, Default::default());
                service.open(&site, listening, site.config.forget_users).await?;
                HaMode::Sole(service)
            }
        };
        let routes = admin::routes(context);
        let http = http.serve(&http::Port { door, routes, standing: standing.clone() });
        Ok(Self { addresses, http_addresses, standing, duty, http })
    }

    /// Whether clients can connect by now.
    pub(crate) fn is_ready(&self) -> bool {
        matches!(self.duty, HaMode::Sole(_))
    }

    /// Serves until `stop`, then closes every connection and makes all that they sent durable.
    /// A journal on local files that fails ends it at once.
    pub(crate) async fn run_until(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let (Self { duty, http, .. }, stopping) = (self, CancellationToken::new());
        let signal = async {
            stop.await;
            info!("stopping");
            drop(http);
            stopping.cancel();
            std::future::pending().await
        };
        let serve = async {
            match duty {
                HaMode::Sole(mut service) => service.run_until(stopping.cancelled()).await,
                HaMode::Failover(failover) => failover.run(stopping.clone()).await,
            }
        };
        tokio::select! { served = serve => served, never = signal => never }
    }
}
