//! The leader lock: a PostgreSQL advisory lock, and the connection that takes and holds it.
//!
//! This connection sends only short requests with short replies. However its broker stops, the
//! connection is therefore left idle, which is the only state in which the server can time it out.
//!
//! The advisory locks are keyed by the table's oid, so each schema has its own election.

use std::time::{Duration, Instant};

use ferrymq_store::{BrokerAddress, Error};
use tokio_postgres::types::Type;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::connection::Connection;
use super::{DatabaseError, schema};

/// The broker and the server each give up on the connection after this much silence.
const IDLE_TIMEOUT: Duration = Duration::from_secs(8);

const REGISTER_EVERY: Duration = Duration::from_secs(60);

/// The longest that a stopping broker waits for a database that does not reply.
const RESIGN_WAIT: Duration = Duration::from_secs(1);

const TRY_LOCK: &str = "SELECT FROM ferrymq_store WHERE pg_try_advisory_lock(tableoid::int4, 1)";

/// Marks a connection as one that the next leader must terminate.
const MARK_AS_WORKER: &str = "SELECT pg_advisory_lock_shared(tableoid::int4, 2) FROM ferrymq_store";

/// Terminates the previous leader's connections. A broker that froze in the middle of a write would
/// otherwise lock the epoch's row for ever.
const TERMINATE_PREVIOUS_LEADER: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE (locktype, classid, objid, objsubid) = ('advisory', 'ferrymq_store'::regclass, 2, 2)
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// Increments the epoch. This waits for any write that has passed the check of the old epoch, so
/// that recovery sees the outcome of that write.
const NEXT_EPOCH: &str = "
    UPDATE ferrymq_store SET epoch = before.epoch + 1, resigned = false FROM ferrymq_store before
    RETURNING ferrymq_store.epoch, before.resigned";

const REGISTER: &str = "
    WITH forgotten AS (
        DELETE FROM ferrymq_brokers WHERE seen < now() - interval '1 day' AND (host, port) <> ($1, $2))
    INSERT INTO ferrymq_brokers VALUES ($1, $2, now())
    ON CONFLICT (host, port) DO UPDATE SET seen = now()";

/// Checks the epoch and lists the registered brokers. Brokers that are down are listed too: Qpid
/// JMS forgets any that the list leaves out, and one of them may be the next to take over.
const VERIFY_LEADER: &str = "
    SELECT host, port, current_setting('fsync')::bool
    FROM ferrymq_store LEFT JOIN ferrymq_brokers ON seen > now() - interval '1 day'
    WHERE epoch = $1 ORDER BY seen DESC LIMIT 16";

pub(super) struct LeaderLock {
    pub(super) connection: Connection,
    address: Option<BrokerAddress>,
    registered: Option<Instant>,
    /// Whether the server had `fsync` on at the last check. A connection cannot pin that setting.
    had_fsync: bool,
}

impl LeaderLock {
    pub(super) fn new(
        mut connection: Connection,
        address: Option<BrokerAddress>,
    ) -> Result<Self, Error> {
        schema::create(&connection)?;
        // This connection's commits need not be synchronous. A term's first write is durable before
        // any client is served, and it makes all earlier commits durable too.
        let millis = IDLE_TIMEOUT.as_millis();
        connection.execute(&format!(
            "SET idle_session_timeout = {millis}; SET statement_timeout = {millis};
             SET synchronous_commit = off"
        ))?;
        connection.waiter.time_limit = IDLE_TIMEOUT;
        Ok(Self { connection, address, registered: None, had_fsync: true })
    }

    pub(super) fn try_lock(&mut self) -> Result<bool, Error> {
        self.register()?;
        self.connection.has_rows(TRY_LOCK)
    }

    /// Fences the previous leader. The lock must be held. Returns the new epoch, and whether the
    /// previous leader had resigned.
    pub(super) fn fence(&self) -> Result<(i64, bool), Error> {
        self.connection.execute(TERMINATE_PREVIOUS_LEADER)?;
        let rows = self.connection.query(NEXT_EPOCH, &[])?;
        let row = rows.first().ok_or_else(|| self.connection.error(DatabaseError::Fenced))?;
        Ok((row.get(0), row.get(1)))
    }

    /// Opens a connection for the leader's other work, which the next leader will terminate.
    pub(super) fn open_worker_connection(
        &self,
        cancel: CancellationToken,
    ) -> Result<Connection, Error> {
        let connection = self.connection.connect_to_same_server(cancel)?;
        connection.execute(MARK_AS_WORKER)?;
        Ok(connection)
    }

    /// Verifies that this broker is still the leader, and returns the addresses of the other
    /// brokers.
    pub(super) fn verify(&mut self, epoch: i64) -> Result<Vec<BrokerAddress>, Error> {
        self.register()?;
        let rows = self.connection.query(VERIFY_LEADER, &[(&epoch, Type::INT8)])?;
        let has_fsync =
            rows.first().ok_or_else(|| self.connection.error(DatabaseError::Fenced))?.get(2);
        if std::mem::replace(&mut self.had_fsync, has_fsync) && !has_fsync {
            warn!(
                "{} has fsync off, so a power cut there can lose messages",
                self.connection.name()
            );
        }
        let addresses = rows.iter().filter_map(|row| {
            Some((row.get::<_, Option<String>>(0)?, row.get::<_, i32>(1).try_into().ok()?))
        });
        Ok(addresses.filter(|address| Some(address) != self.address.as_ref()).collect())
    }

    /// Tells the next leader that it need not wait for this broker's lease to expire.
    pub(super) fn resign(mut self, epoch: i64) {
        self.connection.waiter.cancel = CancellationToken::new();
        self.connection.waiter.time_limit = RESIGN_WAIT;
        // If this update fails, the next leader simply waits for the lease to expire.
        let resign = "UPDATE ferrymq_store SET resigned = true WHERE epoch = $1";
        let _ = self.connection.query(resign, &[(&epoch, Type::INT8)]);
    }

    fn register(&mut self) -> Result<(), Error> {
        if let Some((host, port)) = &self.address
            && self.registered.is_none_or(|at| at.elapsed() >= REGISTER_EVERY)
        {
            self.connection
                .query(REGISTER, &[(host, Type::TEXT), (&i32::from(*port), Type::INT4)])?;
            self.registered = Some(Instant::now());
        }
        Ok(())
    }
}
