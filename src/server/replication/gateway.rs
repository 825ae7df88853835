//! Accepts clients on a replica, and serves each one here or forwards it to the leader.
//!
//! TLS ends at the replica that the client chose, because only that one is sure to have a
//! certificate for the name that the client used. The leader is told who the client is, and then
//! gets its bytes through a tunnel.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_auth::PeerInfo;
use ferrymq_jms::Condition;
use ferrymq_net::Stream;
use ferrymq_stomp::Dialect;
use ferrymq_store_raft::{Leadership, Replica, Tunnel};
use ferrymq_system::{descriptors, tasks};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::pipe::Pipes;
use crate::server::acceptor::{AcceptedConnection, Incoming, Transport};
use crate::server::listeners::{Listeners, Listening};
use crate::server::{Error, ServerContext, Shared, connection, http};

/// Clients are held for this long during an election. After that the messaging ports close, which
/// makes every client try its next host at once.
const ELECTION_TIME: Duration = Duration::from_secs(2);

const USERS_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(20);

/// What a replica tells the leader about a client.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ForwardedClient {
    peer: SocketAddr,
    /// The dialect of the messaging port, or `None` for the HTTP port.
    dialect: Option<Dialect>,
    is_tls: bool,
    certificate_name: Option<String>,
    lacks_tls: bool,
    /// The limit that the client has exceeded on the forwarding replica.
    refusal: Option<String>,
}

/// Where a client is served.
pub(super) enum Route {
    Here(Arc<Shared>),
    /// The tunnel must be closed once the Raft term changes.
    Tunnel(Stream, ElectedIn),
}

/// The Raft term of the leader that a tunnel leads to.
#[derive(Clone, Copy)]
pub(super) struct ElectedIn(u64);

pub(super) struct Gateway {
    context: ServerContext,
    replica: Arc<Replica>,
    serving: watch::Receiver<Option<Arc<Shared>>>,
    /// Serves the HTTP connections that other replicas forward, and forwards none itself.
    http_port: http::Port,
    /// Whether the group has had a leader within the [`ELECTION_TIME`].
    is_open: watch::Sender<bool>,
    pipes: Pipes,
}

impl ForwardedClient {
    pub(super) fn new(
        accepted: &AcceptedConnection,
        transport: &Transport,
        dialect: Option<Dialect>,
    ) -> Self {
        let PeerInfo { certificate_name, lacks_tls, .. } = transport.peer_info.clone();
        let refusal = accepted.limit_refusal().map(|refusal| refusal.reason);
        Self {
            peer: accepted.peer,
            dialect,
            is_tls: transport.is_tls,
            certificate_name,
            lacks_tls,
            refusal,
        }
    }
}

impl Gateway {
    pub(super) fn new(
        context: ServerContext,
        replica: Arc<Replica>,
        serving: watch::Receiver<Option<Arc<Shared>>>,
        http_port: http::Port,
        is_open: watch::Sender<bool>,
    ) -> Arc<Self> {
        let pipes = Pipes::default();
        Arc::new(Self { context, replica, serving, http_port, is_open, pipes })
    }

    /// Keeps the messaging ports open while the group has a leader. Returns if one cannot be opened.
    pub(super) async fn accept_clients(self: &Arc<Self>, listeners: Listeners) -> Error {
        let (mut leadership, mut reported) = (self.replica.leadership(), None);
        loop {
            while let Err(why) = has_leader(&mut leadership, ELECTION_TIME).await {
                if reported.replace(why) != Some(why) {
                    warn!("not serving clients: {why}");
                }
            }
            let listening = match listeners.open() {
                Ok(listening) => listening,
                Err(error) => return error,
            };
            reported = None;
            self.is_open.send_replace(true);
            let accept = self.accept(listening);
            let watch_leadership = async {
                while has_leader(&mut leadership, ELECTION_TIME).await.is_ok() {
                    match *leadership.borrow() {
                        Leadership::Other { unfit: None, .. } => {
                            self.context.has_been_ready.cancel()
                        }
                        Leadership::Other { unfit: Some(why), .. }
                            if reported.replace(why) != Some(why) =>
                        {
                            warn!("not ready: {why}")
                        }
                        _ => {}
                    }
                    let _ = leadership.changed().await;
                }
            };
            tokio::select! { () = watch_leadership => {}, _ = accept => {} }
            self.is_open.send_replace(false);
        }
    }

    /// Keeps reading the users file, which a follower that no client connects to would not do. It
    /// can take over only if it has users whenever the leader does.
    pub(super) async fn watch_users(&self) -> Infallible {
        loop {
            sleep(USERS_INTERVAL).await;
            self.context.acceptor.authenticator.refresh_if_stale().await;
        }
    }

    /// Serves a client that another replica offers, if this one leads or is about to.
    pub(super) fn accept_tunnel(self: &Arc<Self>, client: ForwardedClient, tunnel: Tunnel) {
        let (gateway, acceptor) = (Arc::clone(self), Arc::clone(&self.context.acceptor));
        let ForwardedClient { peer, dialect, is_tls, certificate_name, lacks_tls, refusal } =
            client;
        let refusal = refusal.map(|reason| Condition::LimitExceeded.because(reason));
        let Some(accepted) = acceptor.admit(peer, refusal) else { return };
        tasks::spawn(async move {
            // The other replica may learn of an election before this one does.
            let shared = timeout(ELECTION_TIME, gateway.service()).await.ok()?;
            let peer_info =
                PeerInfo { address: peer.ip().to_canonical(), certificate_name, lacks_tls };
            let lost = tunnel.lost();
            let transport =
                acceptor.transport(is_tls, tunnel.accept().await.ok()?, peer_info).await;
            let incoming = Incoming::Open(transport.into());
            match dialect {
                Some(dialect) => serve_here(incoming, accepted, dialect, &shared, lost),
                None => {
                    drop(shared);
                    lost.run_until_cancelled(http::serve(
                        incoming,
                        accepted,
                        gateway.http_port.clone(),
                    ))
                    .await?;
                }
            }
            Some(())
        });
    }

    /// Waits until a client can be served. Returns `None` if the group has no leader.
    pub(super) async fn route(&self, client: &ForwardedClient) -> Option<Route> {
        let (mut is_open, mut leadership) = (self.is_open.subscribe(), self.replica.leadership());
        let open_tunnel = async {
            loop {
                let known = leadership.borrow_and_update().clone();
                if let Leadership::Other { leader, term, .. } = known {
                    tokio::select! {
                        () = self.ended(ElectedIn(term)) => continue,
                        opened = self.replica.port().open_tunnel(&leader, client) => match opened {
                            Ok(tunnel) => return Route::Tunnel(tunnel, ElectedIn(term)),
                            Err(error) => debug!(%leader, %error, "cannot forward a client"),
                        },
                    }
                    sleep(RETRY_AFTER).await;
                } else {
                    let _ = leadership.changed().await;
                }
            }
        };
        tokio::select! {
            biased;
            shared = self.service() => Some(Route::Here(shared)),
            _ = is_open.wait_for(|is_open| !is_open) => None,
            tunnel = open_tunnel => Some(tunnel),
        }
    }

    /// Returns when this replica no longer follows the leader of `term`.
    pub(super) async fn ended(&self, ElectedIn(term): ElectedIn) {
        let is_over = |now: &Leadership| !matches!(now, Leadership::Other { term: current, .. } if *current == term);
        let _ = self.replica.leadership().wait_for(is_over).await;
    }

    /// Waits until this replica serves clients itself.
    async fn service(&self) -> Arc<Shared> {
        let is_serving = |shared: &Option<Arc<Shared>>| {
            shared.as_ref().is_some_and(|shared| !shared.stopping.is_cancelled())
        };
        let shared =
            self.serving.clone().wait_for(is_serving).await.ok().and_then(|shared| shared.clone());
        match shared {
            Some(shared) => shared,
            None => std::future::pending().await,
        }
    }

    async fn accept(self: &Arc<Self>, listening: Listening) {
        loop {
            let (socket, accepted, dialect) = listening.accept(&self.context.acceptor).await;
            tasks::spawn(Arc::clone(self).serve(socket, accepted, dialect));
        }
    }

    async fn serve(
        self: Arc<Self>,
        socket: TcpStream,
        mut accepted: AcceptedConnection,
        dialect: Dialect,
    ) {
        let (peer, deadline) = (accepted.peer, accepted.login_deadline);
        let open = self.context.acceptor.open(Incoming::Socket(socket), peer);
        let transport = match Box::pin(timeout_at(deadline, open)).await {
            Ok(Ok(Some(transport))) => transport,
            Ok(Err(close_reason)) => return warn!(%peer, "closed: {close_reason}"),
            Ok(Ok(None)) | Err(_) => return debug!(%peer, "closed: the peer did not speak"),
        };
        let (mut client, descriptor) = (
            ForwardedClient::new(&accepted, &transport, Some(dialect)),
            descriptors::for_connection(),
        );
        client.refusal = client.refusal.or(descriptor.as_ref().err().cloned());
        match Box::pin(timeout_at(deadline, self.route(&client))).await {
            Ok(Some(Route::Here(shared))) => serve_here(
                Incoming::Open(transport.into()),
                accepted,
                dialect,
                &shared,
                CancellationToken::new(),
            ),
            Ok(Some(Route::Tunnel(tunnel, term))) => {
                // The leader sees the login, and applies the limits on connections before it.
                accepted.permit.iter_mut().for_each(|permit| permit.mark_logged_in());
                tokio::select! {
                    biased;
                    () = self.ended(term) => info!(%peer, "closed: the leader has changed or cannot be reached"),
                    () = self.pipes.join(transport.stream, tunnel) => {}
                }
            }
            Ok(None) | Err(_) => {
                warn!(%peer, "closed: the group has no leader that serves clients")
            }
        }
    }
}

/// Serves a client until the service stops or `lost` is cancelled.
fn serve_here(
    incoming: Incoming,
    accepted: AcceptedConnection,
    dialect: Dialect,
    shared: &Arc<Shared>,
    lost: CancellationToken,
) {
    let stopping = shared.stopping.child_token();
    let serve =
        connection::serve(incoming, accepted, dialect, Arc::clone(shared), stopping.clone());
    let stop_when_lost = async move {
        lost.cancelled().await;
        stopping.cancel();
        std::future::pending().await
    };
    shared.tasks.spawn(async {
        tokio::select! { () = serve => {}, () = stop_when_lost => {} }
    });
}

/// Waits for up to `limit` until there is a leader, and otherwise returns why there is none.
async fn has_leader(
    leadership: &mut watch::Receiver<Leadership>,
    limit: Duration,
) -> Result<(), &'static str> {
    let _ = timeout(limit, leadership.wait_for(|now| !matches!(now, Leadership::Unknown(_)))).await;
    if let Leadership::Unknown(why) = *leadership.borrow() { Err(why) } else { Ok(()) }
}
