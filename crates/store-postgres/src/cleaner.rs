//! Deletes removed segments and vacuums their pages in the background, so that no commit waits.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use ferrymq_store::{Error, LeaderLease, SegmentId};
use tokio_postgres::types::Type;

use super::connection::Connection;
use super::keepalive::keep_alive;

const DELETE: &str = "
    WITH fence AS (SELECT FROM ferrymq_store WHERE epoch = $2),
    forgotten AS (DELETE FROM ferrymq_segments WHERE segment = $1 AND EXISTS (SELECT FROM fence))
    DELETE FROM ferrymq_journal WHERE segment = $1 AND EXISTS (SELECT FROM fence)";

/// Autovacuum runs only once a minute, and a busy broker removes gigabytes in that time.
const VACUUM: &str = "VACUUM (SKIP_LOCKED) ferrymq_journal, ferrymq_segments";

/// The pause after a vacuum is this many times as long as the vacuum. A vacuum reads the whole
/// index, so it must run less often when the backlog is large.
const PAUSE_FACTOR: u32 = 4;
const MIN_PAUSE: Duration = Duration::from_secs(1);

/// A handle to the thread that deletes segments. The thread ends with the term.
#[derive(Clone)]
pub(super) struct SegmentCleaner(Sender<SegmentId>);

impl SegmentCleaner {
    pub(super) fn start(mut connection: Connection, epoch: i64, lease: Arc<LeaderLease>) -> Self {
        let (sender, removed) = mpsc::channel();
        connection.waiter.time_limit = Duration::from_secs(3600);
        let connection = keep_alive(connection);
        thread::spawn(move || {
            delete_segments(&connection, epoch, &removed).map_err(|error| lease.revoke(error))
        });
        Self(sender)
    }

    /// Queues a segment for deletion. If the term ends first, the next recovery removes it again.
    pub(super) fn remove(&self, segment: SegmentId) {
        let _ = self.0.send(segment);
    }
}

fn delete_segments(
    connection: &Connection,
    epoch: i64,
    removed: &Receiver<SegmentId>,
) -> Result<(), Error> {
    connection.execute("SET synchronous_commit = local")?;
    while let Ok(first) = removed.recv() {
        for segment in [first].into_iter().chain(removed.try_iter()).collect::<Vec<_>>() {
            connection.query(DELETE, &[(&i64::from(segment), Type::INT8), (&epoch, Type::INT8)])?;
        }
        let began = Instant::now();
        connection.execute(VACUUM)?;
        connection.sleep(MIN_PAUSE.max(began.elapsed() * PAUSE_FACTOR))?;
    }
    Ok(())
}
