//! Deletes dropped segments, and has their pages used again, without holding up a commit.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use tokio_postgres::types::Type;

use super::keepalive::keep_alive;
use super::session::Session;
use ferrymq_store::SegmentId;
use ferrymq_store::{Error, LeaderLease};

const DELETE: &str = "
    WITH fence AS (SELECT FROM ferrymq_store WHERE epoch = $2),
    forgotten AS (DELETE FROM ferrymq_segments WHERE segment = $1 AND EXISTS (SELECT FROM fence))
    DELETE FROM ferrymq_journal WHERE segment = $1 AND EXISTS (SELECT FROM fence)";

/// Autovacuum comes by once a minute, in which a busy broker drops gigabytes.
const VACUUM: &str = "VACUUM (SKIP_LOCKED) ferrymq_journal, ferrymq_segments";

/// A vacuum reads the whole index, so beside a large backlog it must come more seldom.
const REST_PER_WORK: u32 = 4;
const LEAST_REST: Duration = Duration::from_secs(1);

/// Its thread ends with the term.
#[derive(Clone)]
pub(super) struct Sweeper(Sender<SegmentId>);

impl Sweeper {
    pub(super) fn start(mut session: Session, epoch: i64, lease: Arc<LeaderLease>) -> Self {
        let (sender, dropped) = mpsc::channel();
        session.waiter.patience = Duration::from_secs(3600);
        let session = keep_alive(session);
        thread::spawn(move || sweep(&session, epoch, &dropped).map_err(|it| lease.revoke(it)));
        Self(sender)
    }

    /// A segment that is left when the term ends is dropped again by the next recovery.
    pub(super) fn remove(&self, segment: SegmentId) {
        let _ = self.0.send(segment);
    }
}

fn sweep(session: &Session, epoch: i64, dropped: &Receiver<SegmentId>) -> Result<(), Error> {
    session.run("SET synchronous_commit = local")?;
    while let Ok(first) = dropped.recv() {
        for segment in [first].into_iter().chain(dropped.try_iter()).collect::<Vec<_>>() {
            session.ask(DELETE, &[(&i64::from(segment), Type::INT8), (&epoch, Type::INT8)])?;
        }
        let began = Instant::now();
        session.run(VACUUM)?;
        session.rest(LEAST_REST.max(began.elapsed() * REST_PER_WORK))?;
    }
    Ok(())
}
