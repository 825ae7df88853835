//! A blocking connection to PostgreSQL, whose I/O is driven by the thread that waits for a reply.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferrymq_store::Error;
use tokio::runtime::{self, Runtime};
use tokio::time::{sleep, timeout};
use tokio_postgres::config::TargetSessionAttrs;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, Row};
use tokio_util::sync::CancellationToken;

use super::settings::PoolerCheck;
use super::{Database, DatabaseError};

/// The default time limit for a request.
const REQUEST_TIME_LIMIT: Duration = Duration::from_secs(30);

/// How long a ping waits for its answer, which may be queued behind a long statement.
const PING_WAIT: Duration = Duration::from_millis(100);

pub(super) type Argument<'a> = (&'a (dyn ToSql + Sync), Type);

/// A connection with its own async runtime, so that a commit needs no thread switch and never waits
/// behind the tasks of clients.
pub(super) struct Connection {
    pub(super) client: Client,
    /// The database's settings, reduced to the one server that accepted this connection.
    database: Database,
    pub(super) waiter: Waiter,
    /// Whether [`Self::begin`] has opened a transaction that covers all further work.
    in_transaction: AtomicBool,
}

/// Blocks on requests to the database, with a time limit and cancellation.
pub(super) struct Waiter {
    runtime: Option<Runtime>,
    name: Arc<str>,
    pub(super) time_limit: Duration,
    /// Cancelling this token interrupts every wait.
    pub(super) cancel: CancellationToken,
}

impl Connection {
    /// Connects to the first server that accepts writes.
    pub(super) fn to_primary(
        database: &Database,
        cancel: CancellationToken,
    ) -> Result<Self, Error> {
        let mut database = database.clone();
        for server in &mut database.servers {
            server.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        Self::open(&database, cancel)
    }

    /// Connects to the first server that answers.
    pub(super) fn open(database: &Database, cancel: CancellationToken) -> Result<Self, Error> {
        let (last, others) = database.servers.split_last().expect("a database has a host");
        let connect = |server| Self::connect(database, server, cancel.clone());
        for server in others {
            match connect(server) {
                Err(error)
                    if DatabaseError::of(&error)
                        .is_some_and(|cause| !cause.is_misconfiguration()) => {}
                outcome => return outcome,
            }
        }
        connect(last)
    }

    /// Opens another connection to the same server.
    pub(super) fn connect_to_same_server(&self, cancel: CancellationToken) -> Result<Self, Error> {
        Self::open(&self.database, cancel)
    }

    fn connect(
        database: &Database,
        server: &Config,
        cancel: CancellationToken,
    ) -> Result<Self, Error> {
        let time_limit = server.get_connect_timeout().copied().unwrap_or(REQUEST_TIME_LIMIT);
        let mut waiter = Waiter { runtime: None, name: database.name.clone(), time_limit, cancel };
        let runtime = runtime::Builder::new_current_thread().enable_all().build();
        waiter.runtime = Some(runtime.map_err(|error| waiter.error(error))?);
        let mut login = server.clone();
        let pooler_check = PoolerCheck::prepare(&mut login);
        let client = waiter.wait(async {
            let connected = login.connect(database.tls.clone()).await;
            let (client, driver) = connected.map_err(DatabaseError::from_login)?;
            // If the driver's task fails, the next request reports the error.
            tokio::spawn(driver);
            pooler_check.set_up(&client).await.map(|()| client)
        })?;
        waiter.time_limit = REQUEST_TIME_LIMIT;
        let database = Database { servers: vec![server.clone()], ..database.clone() };
        Ok(Self { client, database, waiter, in_transaction: false.into() })
    }

    pub(super) fn name(&self) -> &str {
        &self.database.name
    }

    pub(super) fn error(&self, cause: DatabaseError) -> Error {
        self.waiter.error(cause)
    }

    /// Runs statements that have no arguments, as one transaction unless they say otherwise.
    pub(super) fn execute(&self, statements: &str) -> Result<(), Error> {
        self.waiter.wait(self.client.batch_execute(statements))
    }

    /// Opens a transaction that covers all further work on this connection.
    pub(super) fn begin(&self, modes: &str) -> Result<(), Error> {
        self.in_transaction.store(true, Ordering::Relaxed);
        self.execute(&format!("BEGIN {modes}"))
    }

    /// Runs `work` in a transaction. If `work` fails, the connection must be discarded, and closing
    /// it rolls the transaction back.
    pub(super) fn atomically(&self, work: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        if self.in_transaction.load(Ordering::Relaxed) {
            return work();
        }
        self.execute("BEGIN")?;
        work()?;
        self.execute("COMMIT")
    }

    /// Runs a query in one round trip, and returns its rows.
    pub(super) fn query(&self, query: &str, arguments: &[Argument<'_>]) -> Result<Vec<Row>, Error> {
        self.waiter.wait(self.client.query_typed(query, arguments))
    }

    /// Returns whether a query has any rows.
    pub(super) fn has_rows(&self, query: &str) -> Result<bool, Error> {
        Ok(!self.query(query, &[])?.is_empty())
    }

    /// Sends a `Sync` message, which has no effect, even within a transaction. Fails if the
    /// connection is broken or cancelled, but not if the reply is late.
    pub(super) fn ping(&self) -> Result<(), Error> {
        let ping = async { timeout(PING_WAIT, self.client.check_connection()).await };
        self.waiter.wait(async { ping.await.unwrap_or(Ok(())) })
    }

    /// Sleeps for `length`. Fails early if the connection is cancelled.
    pub(super) fn sleep(&self, length: Duration) -> Result<(), Error> {
        self.waiter.until_cancelled(async { sleep(length).await })
    }
}

impl Waiter {
    pub(super) fn wait<T>(
        &self,
        request: impl Future<Output = Result<T, impl Into<DatabaseError>>>,
    ) -> Result<T, Error> {
        let reply = self.until_cancelled(async { timeout(self.time_limit, request).await })?;
        let reply = reply.map_err(|_| self.error(DatabaseError::Timeout(self.time_limit)))?;
        reply.map_err(|error| self.error(error))
    }

    fn until_cancelled<T>(&self, future: impl Future<Output = T>) -> Result<T, Error> {
        let runtime = self.runtime.as_ref().expect("a waiter has its runtime until it is dropped");
        let output = runtime.block_on(self.cancel.run_until_cancelled(future));
        output.ok_or_else(|| self.error(DatabaseError::Cancelled))
    }

    fn error(&self, cause: impl Into<DatabaseError>) -> Error {
        Error::Shared {
            location: self.name.clone(),
            cause: Box::<DatabaseError>::new(cause.into()),
        }
    }
}

impl Drop for Waiter {
    // A plain drop of the runtime would wait for any DNS lookup, and would panic in an async task.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
