//! Accepts sockets on every port, applies the connection limits, and performs the TLS handshake.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_auth::{Authenticator, PeerInfo};
use ferrymq_jms::{CloseReason, Condition, Refusal};
use ferrymq_net::{self as net, Stream, TlsListener};
use ferrymq_system::descriptors::{self, Descriptor};
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tracing::warn;

use super::connection_limits::{ConnectionLimiter, ConnectionPermit};
use super::origins::Origins;
use crate::config::{Config, Plaintext};

const TLS_HANDSHAKE: u8 = 0x16;

/// How long a client that exceeds a connection limit has to get far enough to be told why.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

/// The checks that every new connection passes, on the messaging ports and on the HTTP port.
pub(super) struct Acceptor {
    pub(super) authenticator: Arc<Authenticator>,
    origins: RwLock<Origins>,
    pub(super) tls: Option<Arc<TlsListener>>,
    plaintext: Plaintext,
    limiter: Arc<ConnectionLimiter>,
}

/// An accepted connection, with its login deadline and its permit.
pub(super) struct AcceptedConnection {
    pub(super) peer: SocketAddr,
    pub(super) login_deadline: Instant,
    /// The connection's permit. If a limit is exceeded, this is the refusal to send and a file
    /// descriptor for sending it.
    pub(super) permit: Result<ConnectionPermit, (Refusal, Descriptor)>,
}

/// A connection on its way to being served.
pub(super) enum Incoming {
    Socket(TcpStream),
    /// A replica opens a connection before it knows who will serve it.
    #[cfg(feature = "replication")]
    Open(Box<Transport>),
}

/// A connection whose TLS handshake, if it has one, is complete.
pub(super) struct Transport {
    pub(super) stream: Stream,
    /// Whether the client uses TLS. The stream of a forwarded client does not tell.
    pub(super) is_tls: bool,
    pub(super) peer_info: PeerInfo,
    /// The refusal to send if the client was required to use TLS and did not.
    pub(super) needs_tls: Option<Refusal>,
}

impl Acceptor {
    pub(super) fn new(
        config: &Config,
        authenticator: Authenticator,
        tls: Option<TlsListener>,
        origins: Origins,
    ) -> Self {
        let (origins, limiter) = (origins.into(), ConnectionLimiter::new(config.limits.clone()));
        let plaintext = config.tls.plaintext();
        authenticator.set_session_limits(config.console.session_limits());
        Self {
            authenticator: authenticator.into(),
            origins,
            tls: tls.map(Arc::new),
            plaintext,
            limiter,
        }
    }

    /// Takes the limits, the allowed origins and hosts, and the session limits of reloaded settings.
    pub(super) fn follow(&self, config: &Config) {
        self.authenticator.set_session_limits(config.console.session_limits());
        self.limiter.set_limits(config.limits.clone());
        let mut origins = self.origins.write();
        *origins = origins.allowing(config);
    }

    pub(super) fn origins(&self) -> RwLockReadGuard<'_, Origins> {
        self.origins.read()
    }

    pub(super) fn login_time(&self) -> Duration {
        self.limiter.login_time()
    }

    /// Takes the result of accepting a socket. A connection that exceeds a limit is returned too, so
    /// that the client can be told why it is refused.
    pub(super) async fn accept(
        &self,
        result: io::Result<(TcpStream, SocketAddr)>,
    ) -> Option<(TcpStream, AcceptedConnection)> {
        match result {
            Ok((socket, peer)) => {
                let accepted = self.admit(peer, None)?;
                net::set_socket_options(&socket);
                Some((socket, accepted))
            }
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                // The likely cause is a lack of file descriptors, so retrying at once would spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
                None
            }
        }
    }

    /// Applies the connection limits, unless another replica already has a `refusal` for the
    /// client. Returns `None` if the client cannot even be told that it is refused.
    pub(super) fn admit(
        &self,
        peer: SocketAddr,
        refusal: Option<Refusal>,
    ) -> Option<AcceptedConnection> {
        let (permit, time) = match refusal.map_or_else(|| self.limiter.take(peer.ip()), Err) {
            Ok(permit) => (Ok(permit), self.login_time()),
            Err(why) => {
                let Some(descriptor) = descriptors::for_refusal() else {
                    warn!(%peer, "closed: {why}");
                    return None;
                };
                (Err((why, descriptor)), self.login_time().min(REFUSAL_TIME))
            }
        };
        Some(AcceptedConnection { peer, login_deadline: Instant::now() + time, permit })
    }

    /// Peeks at the first byte, and performs the TLS handshake if the client starts one. Returns
    /// `None` if the peer disconnects first.
    pub(super) async fn open(
        &self,
        incoming: Incoming,
        peer: SocketAddr,
    ) -> Result<Option<Transport>, CloseReason> {
        match incoming {
            Incoming::Socket(socket) => self.open_socket(socket, peer).await,
            #[cfg(feature = "replication")]
            Incoming::Open(transport) => Ok(Some(*transport)),
        }
    }

    async fn open_socket(
        &self,
        socket: TcpStream,
        peer: SocketAddr,
    ) -> Result<Option<Transport>, CloseReason> {
        let (mut first, address) = ([0], peer.ip().to_canonical());
        if socket.peek(&mut first).await.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let refused =
            |condition: Condition, why: String| CloseReason::Refused(condition.because(why));
        let ((stream, certificate_name), is_secure_enough) = match (first, &self.tls) {
            ([TLS_HANDSHAKE], Some(tls)) => {
                let failed = |error| refused(Condition::Forbidden, format!("TLS failed: {error}"));
                (Box::pin(tls.accept(socket)).await.map_err(failed)?, true)
            }
            ([TLS_HANDSHAKE], None) => {
                let why = "the client speaks TLS, and the broker has no certificate (--tls-cert)";
                return Err(refused(Condition::Unsupported, why.into()));
            }
            _ => ((Stream::plain(socket), None), self.plaintext.is_allowed_from(address)),
        };
        let peer_info = PeerInfo { address, certificate_name, lacks_tls: !is_secure_enough };
        Ok(Some(self.transport(stream.is_tls(), stream, peer_info).await))
    }

    /// Decides whether a client that has connected in this way must be told to use TLS.
    pub(super) async fn transport(
        &self,
        is_tls: bool,
        stream: Stream,
        peer_info: PeerInfo,
    ) -> Transport {
        // The rules for plain text, `Host` and `Origin` depend on whether there are users.
        self.authenticator.refresh_if_stale().await;
        let needs_tls = match self.tls {
            Some(_) => peer_info.lacks_tls.then(|| Condition::Forbidden.because("TLS is needed")),
            // With no users there is no password to protect.
            None => peer_info.check_tls().err().filter(|_| self.authenticator.has_users()),
        };
        Transport { stream, is_tls, peer_info, needs_tls }
    }
}

impl AcceptedConnection {
    /// Returns the refusal if the connection exceeds a limit.
    pub(super) fn limit_refusal(&self) -> Option<Refusal> {
        self.permit.as_ref().err().map(|(why, _)| why.clone())
    }
}
