//! A running replica, as the broker uses it.
//!
//! Raft has a thread of its own, so that busy clients cannot delay its heartbeats.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use ferrymq_net::{Dialer, HostPort, SharedSecretTls};
use ferrymq_store::{Candidate, Files, REPLICATION_DIRECTORY};
use ferrymq_system::tasks;
use futures_util::future::BoxFuture;
use tokio::runtime;
use tokio::sync::{oneshot, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::copy::DataDirectory;
use crate::election::RaftCandidate;
use crate::host::{Sizes, stopped};
use crate::local::Parts;
use crate::node::Node;
use crate::port::ReplicaPort;
use crate::status::{GroupStatus, Leadership};
use crate::transport::Transport;
use crate::{Error, freshness, membership, session};

/// The settings of a replica.
pub struct Settings {
    /// The address at which the others reach this replica.
    pub address: HostPort,
    /// The replicas that form the group, including this one.
    pub listed: BTreeSet<HostPort>,
    /// The data directory, which the caller has locked.
    pub directory: PathBuf,
    /// How much of its disk must stay free.
    pub disk_free: u64,
    /// Without this, the replica connects only to loopback addresses.
    pub tls: Option<SharedSecretTls>,
    /// Returns whether the broker has users at present.
    pub has_users: Box<dyn Fn() -> bool + Send + Sync>,
}

/// One replica of a group. Dropping it stops it without handing over.
pub struct Replica {
    node: Arc<Node>,
    port: Arc<ReplicaPort>,
    candidate: Arc<RaftCandidate>,
    /// Raft's runtime runs until this is dropped.
    _runtime: DropGuard,
}

impl Replica {
    /// Reads the Raft log, which blocks, and starts the replica. The future completes if it fails.
    pub fn start(settings: Settings) -> Result<(Self, BoxFuture<'static, Error>), Error> {
        let Settings { address, listed, directory, disk_free, tls, has_users } = settings;
        let log_directory = directory.join(REPLICATION_DIRECTORY);
        let log_storage = Box::new(Files::open(&log_directory, 0)?);
        let files = Arc::new(DataDirectory(directory.clone()));
        let transport =
            Arc::new(Transport { tls, dialer: Dialer::default(), directory, disk_free, has_users });
        let (host, sizes) = (Arc::clone(&transport) as _, Sizes::default());
        let (node, run) = Node::open(Parts { address, listed, host, log_storage, files, sizes })?;

        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let (handle, (report, failure)) = (runtime.handle().clone(), oneshot::channel());
        let (dropped, stopping) = (CancellationToken::new(), node.local.stopping.clone());
        let guard = dropped.clone().drop_guard();
        let mark = freshness::mark(log_directory.clone(), node.leadership.subscribe());
        tasks::spawn_on(&handle, mark);
        let thread = move || {
            let run = async {
                let Err(error) = run.await else { return };
                // A single broker's directory that is refused must still serve that broker.
                if matches!(error, Error::OwnJournal(_)) {
                    let _ = std::fs::remove_dir_all(log_directory);
                }
                let _ = report.send(error);
            };
            let stop = async {
                dropped.cancelled().await;
                stopping.cancel();
            };
            tasks::run_monitored(|| runtime.block_on(futures_util::future::join(run, stop)));
        };
        std::thread::Builder::new().name("raft".into()).spawn(thread)?;
        let failure = async { failure.await.unwrap_or_else(|_| stopped().into()) };
        let port = ReplicaPort::new(Arc::clone(&node), transport, handle.clone()).into();
        let candidate = RaftCandidate {
            node: Arc::clone(&node),
            runtime: handle,
            resignation: Default::default(),
        };
        Ok((Self { node, port, candidate: candidate.into(), _runtime: guard }, Box::pin(failure)))
    }

    /// Returns this replica's part in the election.
    pub fn candidate(&self) -> Arc<dyn Candidate> {
        Arc::clone(&self.candidate) as _
    }

    /// Returns the connections to and from the other replicas.
    pub fn port(&self) -> &Arc<ReplicaPort> {
        &self.port
    }

    /// Returns a receiver that tells which replica serves clients.
    pub fn leadership(&self) -> watch::Receiver<Leadership> {
        self.node.leadership.subscribe()
    }

    /// Returns the group's state, as this replica knows it.
    pub fn status(&self) -> GroupStatus {
        GroupStatus::of(&self.node)
    }

    /// Adds the replica that runs at `address` to the group. It has a vote once it has caught up.
    pub async fn add(&self, address: HostPort) -> Result<(), Error> {
        let node = Arc::clone(&self.node);
        self.on_runtime(async move { membership::add(&node, address).await }).await?
    }

    /// Removes a replica from the group.
    pub async fn remove(&self, address: HostPort) -> Result<(), Error> {
        let node = Arc::clone(&self.node);
        self.on_runtime(async move { membership::remove(&node, address).await }).await?
    }

    /// Asks the broker to end its term, so that the replica at `address` takes over.
    pub fn move_leader(&self, address: HostPort) -> Result<(), Error> {
        let successor = membership::successor_at(&self.node, address)?;
        if successor != self.node.local.id {
            self.candidate.resignation.lock().request(successor);
        }
        Ok(())
    }

    /// Lets another replica take over if this one leads. The broker must have ended its term.
    pub async fn hand_over(&self) {
        let node = Arc::clone(&self.node);
        let _ = self.on_runtime(async move { session::hand_over(&node, None).await }).await;
    }

    /// Runs `work` on Raft's runtime, and cancels it if the result is no longer awaited.
    async fn on_runtime<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> io::Result<T> {
        let task = tasks::spawn_on(&self.candidate.runtime, work);
        tokio_util::task::AbortOnDropHandle::new(task).await.map_err(|_| stopped())
    }
}
