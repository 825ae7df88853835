//! One connection, from its first bytes to the log line that says why it closed.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use ferrymq_jms::{CloseReason, Condition, Connection};
use ferrymq_stomp::Dialect;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tracing::{debug, info, warn};

use super::door::{Caller, Opened};
use super::driver::{Driver, login_timeout, shutting_down};
use super::login::Login;
use super::{Shared, greeting};
use ferrymq_auth::SaslExchange;
use ferrymq_net::{Protocol, Stream};
use ferrymq_router::spool::Spool;
use ferrymq_router::{ClientSession, Origin, Principal};
use ferrymq_system::clock;

/// How long we go on reading after our last frame. To close a socket with unread input resets it,
/// and the peer might then never see the error that we sent.
const LINGER: Duration = Duration::from_secs(2);

// What only the start or the end needs is boxed, so that an idle connection does not carry it.
pub(super) async fn serve(
    socket: TcpStream,
    mut caller: Caller,
    dialect: Dialect,
    shared: Arc<Shared>,
) {
    let (peer, stopping) = (caller.peer, shared.stopping.child_token());
    let mut opened = None;
    let greet = async {
        let Some(socket) = shared.door.open(socket, peer).await? else { return Ok(None) };
        greeting::read(&mut opened.insert(socket).stream, &shared.door, shared.limits.login_size)
            .await
    };
    let greeted = Box::pin(stopping.run_until_cancelled(timeout_at(caller.login_by, greet))).await;
    match (greeted, &mut opened) {
        (Some(Ok(Ok(Some((protocol, input))))), Some(opened)) => {
            // A barred client may well leave before it can be told, but the log should say why.
            let barred = caller.excess().or(opened.needs_tls.clone()).map(Box::new);
            let (mut driver, entrance) =
                begin(opened, protocol, dialect, input, &mut caller, &shared);
            let id = driver.id();
            let ending = driver.run(Some(entrance), &stopping).await;
            match barred.map_or(ending, |why| CloseReason::Refused(*why)) {
                CloseReason::Refused(why) if why.condition != Condition::ShuttingDown => {
                    warn!(id, %peer, ?protocol, "closed: {why}");
                }
                ending => info!(id, %peer, ?protocol, "closed: {ending}"),
            }
        }
        (Some(Ok(Ok(_))), _) => debug!(%peer, "closed: the peer left before it spoke"),
        (Some(Ok(Err(ending))), _) => warn!(%peer, "closed: {ending}"),
        (Some(Err(_)), _) => {
            let why = caller.excess().unwrap_or_else(|| login_timeout(shared.door.login_time));
            return warn!(%peer, "closed: {why}");
        }
        (None, _) => return info!(%peer, "closed: {}", shutting_down()),
    }
    if let Some(Opened { stream, .. }) = opened {
        let until = if caller.seat.is_ok() { Instant::now() + LINGER } else { caller.login_by };
        let _ = Box::pin(stopping.run_until_cancelled(timeout_at(until, linger(stream)))).await;
    }
}

fn begin<'a>(
    opened: &'a mut Opened,
    protocol: Protocol,
    dialect: Dialect,
    input: BytesMut,
    caller: &'a mut Caller,
    shared: &Shared,
) -> (Driver<'a>, Box<Login<'a>>) {
    let Opened { stream, visitor, needs_tls } = opened;
    let mut client = ClientSession::new(
        Arc::clone(&shared.router),
        Principal::Unauthenticated,
        clock::Now::read(),
    );
    let (id, peer, transport) = (client.id(), caller.peer, stream.name());
    // Without TLS where it is needed, no password is asked for.
    let interview =
        needs_tls.is_none().then(|| SaslExchange::new(shared.door.gate.clone(), visitor.clone()));
    if let Some(why) = caller.excess().or(needs_tls.take()) {
        client.refuse_at_greeting(why);
    }
    let entrance = Box::new(Login { interview, seat: caller.seat.as_mut().ok() });
    let (connection, name): (Box<dyn Connection>, _) = match protocol {
        Protocol::Amqp => {
            let amqp = ferrymq_amqp::Connection::new(shared.limits, "FerryMQ", entrance.offer());
            (Box::new(amqp.with_standbys(&shared.roster.read())), "amqp")
        }
        Protocol::Stomp => {
            (Box::new(ferrymq_stomp::Connection::new(shared.limits, dialect, id)), "stomp")
        }
    };
    debug!(id, %peer, ?protocol, transport, "connected");
    client.register_connection(Origin { peer, protocol: name, transport });
    let spool = Spool::new(Arc::clone(&shared.spools), id);
    let login_time = shared.door.login_time;
    (Driver::new(stream, connection, client, spool, input, caller.login_by, login_time), entrance)
}

async fn linger(mut stream: Stream) -> std::io::Result<u64> {
    stream.shutdown().await?;
    tokio::io::copy(&mut stream.into_socket(), &mut tokio::io::sink()).await
}
