//! A running replica, as the broker uses it.
//!
//! Raft has a thread of its own, so that busy clients cannot delay its heartbeats.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferrymq_net::{Dialer, HostPort, SharedSecretTls, Stream};
use ferrymq_store::{Candidate, Files, REPLICATION_DIRECTORY};
use ferrymq_system::tasks;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime;
use tokio::sync::{oneshot, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{debug, warn};

use crate::copy::DataDirectory;
use crate::election::RaftCandidate;
use crate::host::{Sizes, stopped};
use crate::node::{Node, Parts};
use crate::status::{GroupStatus, Leadership};
use crate::transport::{Channel, Transport};
use crate::types::GroupId;
use crate::wire::{self, DISK_TIME, within};
use crate::{Error, membership, server, session};

/// How many connections may be waiting to authenticate. A further one closes the oldest, so that
/// strangers can neither use up memory nor keep a replica out by saying nothing.
const MAX_HANDSHAKES: usize = 1024;

/// A leader gets this long to recover the journal before a forwarded client is given up.
const TUNNEL_TIME: Duration = Duration::from_secs(60);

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
}

/// One replica of a group. Dropping it stops it without handing over.
pub struct Replica {
    node: Arc<Node>,
    transport: Arc<Transport>,
    candidate: Arc<RaftCandidate>,
    refusals: AtomicU64,
    /// Raft's runtime runs until this is dropped.
    _runtime: DropGuard,
}

/// A connection on which another replica offers to forward a client.
pub struct Tunnel(Stream);

impl Replica {
    /// Reads the Raft log, which blocks, and starts the replica. The future completes if it fails.
    pub fn start(settings: Settings) -> Result<(Self, BoxFuture<'static, Error>), Error> {
        let Settings { address, listed, directory, disk_free, tls } = settings;
        let log_directory = directory.join(REPLICATION_DIRECTORY);
        let log_storage = Box::new(Files::open(&log_directory, 0)?);
        let files = Arc::new(DataDirectory(directory.clone()));
        let transport =
            Arc::new(Transport { tls, dialer: Dialer::default(), directory, disk_free });
        let (host, sizes) = (Arc::clone(&transport) as _, Sizes::default());
        let (node, run) = Node::open(Parts { address, listed, host, log_storage, files, sizes })?;

        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let (handle, (report, failure)) = (runtime.handle().clone(), oneshot::channel());
        let (dropped, stopping) = (CancellationToken::new(), node.local.stopping.clone());
        let guard = dropped.clone().drop_guard();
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
        let candidate = RaftCandidate {
            node: Arc::clone(&node),
            runtime: handle,
            resignation: Default::default(),
        };
        Ok((
            Self {
                node,
                transport,
                candidate: candidate.into(),
                refusals: 0.into(),
                _runtime: guard,
            },
            Box::pin(failure),
        ))
    }

    /// Returns this replica's part in the election.
    pub fn candidate(&self) -> Arc<dyn Candidate> {
        Arc::clone(&self.candidate) as _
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

    /// Accepts the other replicas' connections, and passes each forwarded client to `on_tunnel`
    /// with the description that its replica gave. This never returns.
    pub async fn accept<T: DeserializeOwned + Send>(
        self: Arc<Self>,
        listener: TcpListener,
        on_tunnel: impl Fn(T, Tunnel) + Clone + Send + 'static,
    ) {
        let mut handshakes = VecDeque::<CancellationToken>::new();
        loop {
            let Ok((socket, peer)) = listener.accept().await else {
                // The likely cause is a lack of file descriptors, so retrying at once would spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            handshakes.retain(|handshake| !handshake.is_cancelled());
            if handshakes.len() >= MAX_HANDSHAKES {
                handshakes.pop_front().inspect(CancellationToken::cancel);
            }
            let handshake = handshakes.push_back_mut(CancellationToken::new()).clone();
            let (replica, on_tunnel) = (Arc::clone(&self), on_tunnel.clone());
            tasks::spawn(async move {
                let _finished = handshake.clone().drop_guard();
                let open = within(DISK_TIME, replica.open_accepted(socket, peer));
                match handshake.run_until_cancelled(open).await {
                    Some(Ok(Some((client, tunnel)))) => on_tunnel(client, tunnel),
                    Some(Err(error)) => replica.note_refusal(peer, &error),
                    Some(Ok(None)) | None => {}
                }
            });
        }
    }

    /// Opens a connection on which `leader` serves the client that `client` describes.
    pub async fn open_tunnel(
        &self,
        leader: &HostPort,
        client: &impl Serialize,
    ) -> io::Result<Stream> {
        let mut stream = within(DISK_TIME, self.transport.dial(leader, Channel::Tunnel)).await?;
        within(TUNNEL_TIME, wire::greet(&mut stream, &(self.node.local.group(), client))).await?;
        Ok(stream)
    }

    /// Authenticates a connection. Raft's own connections are then served on Raft's runtime.
    async fn open_accepted<T: DeserializeOwned>(
        &self,
        mut socket: TcpStream,
        peer: SocketAddr,
    ) -> io::Result<Option<(T, Tunnel)>> {
        if self.transport.read_channel(&mut socket).await? == Channel::Tunnel {
            let mut stream = self.transport.authenticate(socket).await?;
            let ((group, client), _) = wire::receive::<(Option<GroupId>, T)>(&mut stream).await?;
            let is_member = group.is_some() && group == self.node.local.group();
            let tunnel = is_member.then_some(Some((client, Tunnel(stream))));
            return tunnel.ok_or_else(|| io::Error::other("it belongs to another group"));
        }
        let (socket, node, transport) =
            (socket.into_std()?, Arc::clone(&self.node), Arc::clone(&self.transport));
        let authenticate = async move {
            let stream = transport.authenticate(TcpStream::from_std(socket)?).await?;
            let stopping = node.local.stopping.clone();
            tasks::spawn(stopping.run_until_cancelled_owned(async move {
                if let Err(error) = server::serve(node, Box::new(stream)).await {
                    debug!(%peer, %error, "closed a replica's connection");
                }
            }));
            Ok(None::<()>)
        };
        self.on_runtime(authenticate).await?.map(|_| None)
    }

    fn note_refusal(&self, peer: SocketAddr, error: &io::Error) {
        // A replica with the wrong secret tries several times a second.
        let refusals = self.refusals.fetch_add(1, Ordering::Relaxed) + 1;
        if refusals.is_power_of_two() {
            warn!(%peer, refusals, "closed a connection to the replica port: {error}");
        }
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

impl Tunnel {
    /// Tells the other replica to go ahead, and returns the stream of the client's bytes.
    pub async fn accept(mut self) -> io::Result<Stream> {
        wire::send(&mut self.0, &Ok::<(), String>(()), &[]).await.map(|()| self.0)
    }
}
