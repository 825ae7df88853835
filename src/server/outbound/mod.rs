//! Connections that this broker opens, to the remote ends of its bridges and to other nodes, and its
//! multicast announcements.

mod announced_nodes;
mod bridges;
mod discovery;
mod peers;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use ferrymq_jms::{CloseReason, Condition, Connection, Output, Refusal};
use ferrymq_net::Stream;
use ferrymq_router::spool::Spool;
use ferrymq_router::{ClientSession, Principal};
use ferrymq_system::clock;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::driver::Driver;
use super::{ServerContext, Shared};
use announced_nodes::AnnouncedNodes;
pub(super) use bridges::RunningBridges;
use peers::PeerDialer;

/// How long the other broker may take to accept the connection and the login.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection that lasts this long counts as a success, which resets the back-off.
const STABLE_AFTER: Duration = Duration::from_secs(1);

const MIN_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(10);

/// An exponential back-off between connection attempts. It holds the next delay.
struct BackOff(Duration);

impl BackOff {
    fn new() -> Self {
        Self(MIN_DELAY)
    }

    /// Sleeps for the current delay and doubles it. A random jitter of up to a quarter keeps two
    /// brokers from retrying in step.
    async fn wait(&mut self) {
        let wait = self.0;
        self.0 = MAX_DELAY.min(2 * wait);
        sleep(rand::random_range(wait * 3 / 4..=wait)).await;
    }
}

/// Starts the tasks that keep all peers connected and announce the broker, until it stops.
pub(super) fn start(ServerContext { config, links, .. }: &ServerContext, shared: &Arc<Shared>) {
    let dialer = PeerDialer { peers: Arc::clone(&links.peers), shared: Arc::clone(shared) };
    dialer.start();
    if let Some(url) = &config.discovery {
        discovery::start(config, url, AnnouncedNodes::new(config, dialer), shared);
    }
}

/// Opens one connection, drives it until it closes, and returns why. Returns `None` once
/// `stopping` is cancelled.
async fn run_connection(
    shared: &Shared,
    stopping: &CancellationToken,
    principal: Principal,
    dial: impl Future<Output = io::Result<Stream>>,
    begin: impl FnOnce(&mut ClientSession, &mut Output) -> Result<Box<dyn Connection>, Refusal>,
) -> Option<Refusal> {
    let (deadline, stopping) = (Instant::now() + CONNECT_TIMEOUT, stopping.child_token());
    let dialled = stopping.run_until_cancelled(timeout_at(deadline, dial)).await?;
    let mut stream = match dialled.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(stream) => stream,
        Err(error) => return Some(Condition::Gone.because(format!("cannot connect: {error}"))),
    };
    let mut session = ClientSession::new(Arc::clone(&shared.router), principal, clock::Now::read());
    let (mut output, spool) = (stream.new_output(), Spool::new(Arc::clone(&shared.spool_manager)));
    let connection = match begin(&mut session, &mut output) {
        Ok(connection) => connection,
        Err(why) => return Some(why),
    };
    let driver = Driver::new(
        &mut stream,
        connection,
        session,
        spool,
        BytesMut::new(),
        deadline,
        CONNECT_TIMEOUT,
    );
    let why = match driver.with_output(output).run(None, &stopping).await {
        CloseReason::Refused(why) => why,
        CloseReason::ClientClosed(Some(error)) => Condition::Gone.because(error),
        other => {
            Condition::Gone.because(other.to_string().replace("the client", "the other broker"))
        }
    };
    // The reason may be the other broker's text, and it goes into the log.
    let reason = why.reason.replace(char::is_control, " ");
    (!stopping.is_cancelled()).then_some(Refusal { reason, ..why })
}
