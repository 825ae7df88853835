//! Connections that this broker dials: to the far ends of its bridges, and to other nodes.

mod bridges;
mod peers;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use ferrymq_jms::{CloseReason, Condition, Connection, Output, Refusal};
use tokio::time::{Instant, sleep, timeout_at};

use super::Shared;
use super::driver::Driver;
use crate::links::Links;
use ferrymq_net::Stream;
use ferrymq_router::spool::Spool;
use ferrymq_router::{ClientSession, Principal};
use ferrymq_system::clock;

/// How long the other broker may take to accept, and to log us in.
const CALL_TIME: Duration = Duration::from_secs(10);

/// A connection that lasts this long has worked, so the waits start afresh.
const STEADY: Duration = Duration::from_secs(1);

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// The waits between attempts.
struct BackOff(Duration);

impl BackOff {
    fn new() -> Self {
        Self(FIRST_WAIT)
    }

    /// Waits for up to a quarter less than it says, so that two brokers do not keep in step.
    async fn wait(&mut self) {
        let wait = self.0;
        self.0 = LONGEST_WAIT.min(2 * wait);
        sleep(rand::random_range(wait * 3 / 4..=wait)).await;
    }
}

/// Keeps them all connected until the broker stops.
pub(super) fn start(links: &Links, shared: &Arc<Shared>) {
    bridges::start(&links.bridges, shared);
    peers::start(&links.peers, shared);
}

/// Drives one connection to its end, and says why it ended. `None` if the broker is stopping.
async fn call(
    shared: &Shared,
    principal: Principal,
    dial: impl Future<Output = io::Result<Stream>>,
    begin: impl FnOnce(&mut ClientSession, &mut Output) -> Result<Box<dyn Connection>, Refusal>,
) -> Option<Refusal> {
    let (deadline, stopping) = (Instant::now() + CALL_TIME, shared.stopping.child_token());
    let dialled = stopping.run_until_cancelled(timeout_at(deadline, dial)).await?;
    let mut stream = match dialled.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(stream) => stream,
        Err(error) => return Some(Condition::Gone.because(format!("cannot connect: {error}"))),
    };
    let mut client = ClientSession::new(Arc::clone(&shared.router), principal, clock::Now::read());
    let (mut output, spool) =
        (stream.new_output(), Spool::new(Arc::clone(&shared.spools), client.id()));
    let connection = match begin(&mut client, &mut output) {
        Ok(connection) => connection,
        Err(why) => return Some(why),
    };
    let driver =
        Driver::new(&mut stream, connection, client, spool, BytesMut::new(), deadline, CALL_TIME);
    let why = match driver.with_output(output).run(None, &stopping).await {
        CloseReason::Refused(why) => why,
        CloseReason::ClientClosed(Some(error)) => Condition::Gone.because(error),
        other => {
            Condition::Gone.because(other.to_string().replace("the client", "the other broker"))
        }
    };
    // The other broker's words go into the log.
    let reason = why.reason.replace(char::is_control, " ");
    (!stopping.is_cancelled()).then_some(Refusal { reason, ..why })
}
