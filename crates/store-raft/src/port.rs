//! The replica port, which carries Raft's connections and the tunnels of forwarded clients.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferrymq_net::{HostPort, Stream};
use ferrymq_system::{descriptors, tasks};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use crate::node::Node;
use crate::server;
use crate::transport::{Channel, Transport};
use crate::types::GroupId;
use crate::wire::{self, DISK_TIME, within};

/// How many connections may be waiting to authenticate. A further one closes the oldest, so that
/// strangers can neither use up memory nor keep a replica out by saying nothing.
const MAX_HANDSHAKES: usize = 256;

/// The same, while clients have all the file descriptors that connections may have.
const MAX_HANDSHAKES_FROM_RESERVE: usize = 8;

/// A leader gets this long to recover the journal before a forwarded client is given up.
const TUNNEL_TIME: Duration = Duration::from_secs(60);

/// Accepts connections from the other replicas, and opens tunnels to the leader.
pub struct ReplicaPort {
    node: Arc<Node>,
    transport: Arc<Transport>,
    raft_runtime: Handle,
    refusals: AtomicU64,
}

/// A connection on which another replica offers to forward a client.
pub struct Tunnel {
    stream: Stream,
    lost: CancellationToken,
}

impl ReplicaPort {
    pub(crate) fn new(node: Arc<Node>, transport: Arc<Transport>, raft_runtime: Handle) -> Self {
        Self { node, transport, raft_runtime, refusals: AtomicU64::new(0) }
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
            let descriptor = descriptors::for_connection();
            let limit =
                if descriptor.is_ok() { MAX_HANDSHAKES } else { MAX_HANDSHAKES_FROM_RESERVE };
            while handshakes.len() >= limit {
                handshakes.pop_front().inspect(CancellationToken::cancel);
            }
            let handshake = handshakes.push_back_mut(CancellationToken::new()).clone();
            let (port, on_tunnel) = (Arc::clone(&self), on_tunnel.clone());
            tasks::spawn(async move {
                let _finished = (handshake.clone().drop_guard(), descriptor);
                let open = within(DISK_TIME, port.open_accepted(socket, peer));
                match handshake.run_until_cancelled(open).await {
                    Some(Ok(Some((client, tunnel)))) => on_tunnel(client, tunnel),
                    Some(Err(error)) => port.note_refusal(peer, &error),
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
        let offer = (self.node.local.group(), &self.node.local.address, client);
        within(TUNNEL_TIME, wire::greet(&mut stream, &offer)).await?;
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
            let ((group, from, client), _) =
                wire::receive::<(Option<GroupId>, _, T)>(&mut stream).await?;
            let is_in_group = group.is_some() && group == self.node.local.group();
            let lost = self.node.peers.lost(&from).filter(|_| is_in_group);
            // The other replica tries again, and may have been reached by then.
            return Ok(lost.map(|lost| (client, Tunnel { stream, lost })));
        }
        // The socket moves to Raft's runtime first, but a stranger's handshake must not run there.
        let (runtime, node) = (&self.raft_runtime, Arc::clone(&self.node));
        let socket = socket.into_std().and_then(|socket| {
            let _runtime = runtime.enter();
            TcpStream::from_std(socket)
        });
        let stream = self.transport.authenticate(socket?).await?;
        let stopping = node.local.stopping.clone();
        let serve = async move {
            if let Err(error) = server::serve(node, Box::new(stream)).await {
                debug!(%peer, %error, "closed a replica's connection");
            }
        };
        tasks::spawn_on(runtime, stopping.run_until_cancelled_owned(serve));
        Ok(None)
    }

    fn note_refusal(&self, peer: SocketAddr, error: &io::Error) {
        // A replica with the wrong secret tries several times a second.
        let refusals = self.refusals.fetch_add(1, Ordering::Relaxed) + 1;
        if refusals.is_power_of_two() {
            warn!(%peer, refusals, "closed a connection to the replica port: {error}");
        }
    }
}

impl Tunnel {
    /// Returns a token that is cancelled when the other replica stops answering. The client must
    /// then be disconnected, because a frozen or lost machine does not close its connections.
    pub fn lost(&self) -> CancellationToken {
        self.lost.clone()
    }

    /// Tells the other replica to go ahead, and returns the stream of the client's bytes.
    pub async fn accept(mut self) -> io::Result<Stream> {
        wire::send(&mut self.stream, &Ok::<(), String>(()), &[]).await.map(|()| self.stream)
    }
}
