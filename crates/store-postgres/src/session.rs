//! One connection, driven by the thread that waits for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::runtime::{self, Runtime};
use tokio::time::{sleep, timeout};
use tokio_postgres::config::TargetSessionAttrs;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, Row};
use tokio_util::sync::CancellationToken;

use super::settings::PoolerCheck;
use super::{Database, Fault};
use ferrymq_store::Error;

/// How long a request may take, unless the session is told otherwise.
const PATIENCE: Duration = Duration::from_secs(30);

/// How long a ping waits for its answer, which may be queued behind a long statement.
const PING_WAIT: Duration = Duration::from_millis(100);

pub(super) type Argument<'a> = (&'a (dyn ToSql + Sync), Type);

/// It has a runtime of its own, so that a commit crosses no thread and waits behind no client.
pub(super) struct Session {
    pub(super) client: Client,
    /// With only the server that answered.
    database: Database,
    pub(super) waiter: Waiter,
    /// Whether all its work is one transaction.
    has_begun: AtomicBool,
}

/// Waits for the database, but not for ever.
pub(super) struct Waiter {
    runtime: Option<Runtime>,
    name: Arc<str>,
    pub(super) patience: Duration,
    /// Ends any wait.
    pub(super) abandoned: CancellationToken,
}

impl Session {
    /// Connects to the first server that takes writes.
    pub(super) fn to_primary(
        database: &Database,
        abandoned: CancellationToken,
    ) -> Result<Self, Error> {
        let mut database = database.clone();
        for server in &mut database.servers {
            server.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        Self::open(&database, abandoned)
    }

    /// Connects to the first server that answers.
    pub(super) fn open(database: &Database, abandoned: CancellationToken) -> Result<Self, Error> {
        let (last, others) = database.servers.split_last().expect("a database has a host");
        let connect = |server| Self::connect(database, server, abandoned.clone());
        for server in others {
            match connect(server) {
                Err(error) if Fault::of(&error).is_some_and(|fault| !fault.is_mistake()) => {}
                outcome => return outcome,
            }
        }
        connect(last)
    }

    /// Another session with the same server.
    pub(super) fn sibling(&self, abandoned: CancellationToken) -> Result<Self, Error> {
        Self::open(&self.database, abandoned)
    }

    fn connect(
        database: &Database,
        server: &Config,
        abandoned: CancellationToken,
    ) -> Result<Self, Error> {
        let patience = server.get_connect_timeout().copied().unwrap_or(PATIENCE);
        let mut waiter = Waiter { runtime: None, name: database.name.clone(), patience, abandoned };
        let runtime = runtime::Builder::new_current_thread().enable_all().build();
        waiter.runtime = Some(runtime.map_err(|error| waiter.error(error))?);
        let mut login = server.clone();
        let pooler_check = PoolerCheck::prepare(&mut login);
        let client = waiter.wait(async {
            let connected = login.connect(database.tls.clone()).await;
            let (client, connection) = connected.map_err(Fault::from_login)?;
            // If it fails, so does the next request.
            tokio::spawn(connection);
            pooler_check.set_up(&client).await.map(|()| client)
        })?;
        waiter.patience = PATIENCE;
        let database = Database { servers: vec![server.clone()], ..database.clone() };
        Ok(Self { client, database, waiter, has_begun: false.into() })
    }

    pub(super) fn name(&self) -> &str {
        &self.database.name
    }

    pub(super) fn error(&self, fault: Fault) -> Error {
        self.waiter.error(fault)
    }

    /// Runs statements that have no arguments, as one transaction unless they say otherwise.
    pub(super) fn run(&self, statements: &str) -> Result<(), Error> {
        self.waiter.wait(self.client.batch_execute(statements))
    }

    /// Makes all its work from now on one transaction.
    pub(super) fn begin(&self, modes: &str) -> Result<(), Error> {
        self.has_begun.store(true, Ordering::Relaxed);
        self.run(&format!("BEGIN {modes}"))
    }

    /// If `work` fails, the session is of no more use, and its end rolls the work back.
    pub(super) fn atomically(&self, work: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        if self.has_begun.load(Ordering::Relaxed) {
            return work();
        }
        self.run("BEGIN")?;
        work()?;
        self.run("COMMIT")
    }

    /// Asks in one round trip.
    pub(super) fn ask(&self, query: &str, arguments: &[Argument<'_>]) -> Result<Vec<Row>, Error> {
        self.waiter.wait(self.client.query_typed(query, arguments))
    }

    /// Whether a query has any rows.
    pub(super) fn finds(&self, query: &str) -> Result<bool, Error> {
        Ok(!self.ask(query, &[])?.is_empty())
    }

    /// Sends a `Sync` message, which has no effect, even within a transaction. Fails if the session
    /// is broken or abandoned, but not if the answer is late.
    pub(super) fn ping(&self) -> Result<(), Error> {
        let ping = async { timeout(PING_WAIT, self.client.check_connection()).await };
        self.waiter.wait(async { ping.await.unwrap_or(Ok(())) })
    }

    /// Lets time pass, unless the session is abandoned first.
    pub(super) fn rest(&self, length: Duration) -> Result<(), Error> {
        self.waiter.until_abandoned(async { sleep(length).await })
    }
}

impl Waiter {
    pub(super) fn wait<T>(
        &self,
        request: impl Future<Output = Result<T, impl Into<Fault>>>,
    ) -> Result<T, Error> {
        let answer = self.until_abandoned(async { timeout(self.patience, request).await })?;
        let answer = answer.map_err(|_| self.error(Fault::Silent(self.patience)))?;
        answer.map_err(|error| self.error(error))
    }

    fn until_abandoned<T>(&self, future: impl Future<Output = T>) -> Result<T, Error> {
        let runtime = self.runtime.as_ref().expect("it is there until the drop");
        let output = runtime.block_on(self.abandoned.run_until_cancelled(future));
        output.ok_or_else(|| self.error(Fault::Abandoned))
    }

    fn error(&self, fault: impl Into<Fault>) -> Error {
        Error::Shared { location: self.name.clone(), cause: Box::<Fault>::new(fault.into()) }
    }
}

impl Drop for Waiter {
    // A plain drop would wait for a name to be resolved, and is not allowed in a task.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
