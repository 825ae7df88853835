//! Serves one accepted connection, from its first bytes to the log line that says why it closed.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use ferrymq_auth::SaslExchange;
use ferrymq_jms::{CloseReason, Condition, Connection};
use ferrymq_net::{Protocol, Stream};
use ferrymq_router::spool::Spool;
use ferrymq_router::{ClientSession, Origin, Principal};
use ferrymq_stomp::Dialect;
use ferrymq_store::LeaderLease;
use ferrymq_system::clock;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::acceptor::{AcceptedConnection, Incoming, Transport};
use super::driver::{Driver, login_timeout, shutting_down};
use super::login::LoginHandler;
use super::{Shared, negotiate};

/// How long the broker keeps reading after its last frame. Closing a socket that has unread input
/// resets it, and the peer might then never see the error frame.
const LINGER: Duration = Duration::from_secs(2);

// State that only the start or the end of a connection needs is boxed, which keeps the future of an
// idle connection small.
pub(super) async fn serve(
    incoming: Incoming,
    mut accepted: AcceptedConnection,
    dialect: Dialect,
    shared: Arc<Shared>,
    stopping: CancellationToken,
) {
    let peer = accepted.peer;
    let mut transport = None;
    let negotiation = async {
        let Some(socket) = shared.acceptor.open(incoming, peer).await? else { return Ok(None) };
        negotiate::read(
            &mut transport.insert(socket).stream,
            &shared.acceptor,
            shared.router.limits().login_size,
        )
        .await
    };
    let negotiated =
        Box::pin(stopping.run_until_cancelled(timeout_at(accepted.login_deadline, negotiation)))
            .await;
    match (negotiated, &mut transport) {
        (Some(Ok(Ok(Some((Ok(protocol), input))))), Some(transport)) => {
            // A refused client may disconnect before it is told why, but the log should still give
            // the reason.
            let refusal = accepted.limit_refusal().or(transport.needs_tls.clone()).map(Box::new);
            let (mut driver, login_handler) =
                begin(transport, protocol, dialect, input, &mut accepted, &shared);
            let id = driver.id();
            let close_reason = driver.run(Some(login_handler), &stopping).await;
            match refusal.map_or(close_reason, |why| CloseReason::Refused(*why)) {
                CloseReason::Refused(why) if why.condition != Condition::ShuttingDown => {
                    warn!(id, %peer, ?protocol, "closed: {why}");
                }
                close_reason => info!(id, %peer, ?protocol, "closed: {close_reason}"),
            }
        }
        (Some(Ok(Ok(Some((Err(protocol), input))))), Some(Transport { stream, .. })) => {
            warn!(%peer, "closed: {}", protocol.advice());
            let refusal = timeout_at(accepted.login_deadline, protocol.refuse(stream, &input));
            let _ = Box::pin(stopping.run_until_cancelled(refusal)).await;
        }
        (Some(Ok(Ok(_))), _) => debug!(%peer, "closed: the peer left before it spoke"),
        (Some(Ok(Err(close_reason))), _) => warn!(%peer, "closed: {close_reason}"),
        (Some(Err(_)), _) => {
            let why = accepted
                .limit_refusal()
                .unwrap_or_else(|| login_timeout(shared.acceptor.login_time()));
            return warn!(%peer, "closed: {why}");
        }
        (None, _) => return info!(%peer, "closed: {}", shutting_down()),
    }
    // A broker that has been replaced must not flush what the stream still buffers.
    let is_replaced = shared.router.lease().is_some_and(LeaderLease::is_revoked);
    if let Some(Transport { stream, .. }) = transport.filter(|_| !is_replaced) {
        let until =
            if accepted.permit.is_ok() { Instant::now() + LINGER } else { accepted.login_deadline };
        let _ = Box::pin(stopping.run_until_cancelled(timeout_at(until, linger(stream)))).await;
    }
}

/// Creates the client session, the protocol connection and their driver.
fn begin<'a>(
    transport: &'a mut Transport,
    protocol: Protocol,
    dialect: Dialect,
    input: BytesMut,
    accepted: &'a mut AcceptedConnection,
    shared: &Shared,
) -> (Driver<'a>, Box<LoginHandler<'a>>) {
    let Transport { stream, is_tls, peer_info, needs_tls } = transport;
    let mut session = ClientSession::new(
        Arc::clone(&shared.router),
        Principal::Unauthenticated,
        clock::Now::read(),
    );
    let (id, peer, transport) = (session.id(), accepted.peer, stream.name(*is_tls));
    // A client that must use TLS and does not is never asked for a password.
    let sasl = needs_tls
        .is_none()
        .then(|| SaslExchange::new(shared.acceptor.authenticator.clone(), peer_info.clone()));
    if let Some(why) = accepted.limit_refusal().or(needs_tls.take()) {
        session.refuse_at_greeting(why);
    }
    let login_handler = Box::new(LoginHandler { sasl, permit: accepted.permit.as_mut().ok() });
    let limits = shared.router.limits();
    let (connection, name): (Box<dyn Connection>, _) = match protocol {
        Protocol::Amqp => {
            let amqp = ferrymq_amqp::Connection::new(limits, "FerryMQ", login_handler.mechanisms());
            (Box::new(amqp.with_standbys(&shared.registry.read())), "amqp")
        }
        Protocol::Stomp => (Box::new(ferrymq_stomp::Connection::new(limits, dialect, id)), "stomp"),
        Protocol::OpenWire => {
            let broker_id = Arc::clone(&shared.broker_id);
            (Box::new(ferrymq_openwire::Connection::new(limits, broker_id, id)), "openwire")
        }
    };
    debug!(id, %peer, ?protocol, transport, "connected");
    session.register_connection(Origin { peer, protocol: name, transport });
    let spool = Spool::new(Arc::clone(&shared.spool_manager));
    let login_time = shared.acceptor.login_time();
    (
        Driver::new(stream, connection, session, spool, input, accepted.login_deadline, login_time),
        login_handler,
    )
}

async fn linger(mut stream: Stream) -> std::io::Result<u64> {
    stream.shutdown().await?;
    tokio::io::copy(&mut stream.into_socket(), &mut tokio::io::sink()).await
}
