//! A database as a location for the offline tools, which read a snapshot or fill a new journal.

use std::sync::Arc;

use ferrymq_store::{Error, JournalLocation, NewJournal, PendingJournal, Storage, Term};
use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use super::keepalive::keep_alive;
use super::leader_lock::LeaderLock;
use super::storage::PostgresStorage;
use super::{Database, DatabaseError, PostgresTerm, schema};

impl JournalLocation for Database {
    fn snapshot(&self) -> Result<Option<Box<dyn Storage>>, Error> {
        let connection = keep_alive(Connection::open(self, CancellationToken::new())?);
        connection.begin("ISOLATION LEVEL REPEATABLE READ, READ ONLY")?;
        Ok(schema::version(&connection)?
            .map(|_| Box::new(PostgresStorage::read_only(connection)) as _))
    }

    fn begin_new(&self) -> Result<NewJournal, Error> {
        let mut lock = LeaderLock::new(Connection::to_primary(self, Default::default())?, None)?;
        if !lock.try_lock()? {
            return Err(lock.connection.error(DatabaseError::InUse));
        }
        let term = PostgresTerm::begin(lock)?;
        // This comes before the migration, so that a refused import leaves older tables as they are.
        let existing = PostgresStorage::read_only(Arc::clone(&term.connection));
        if !existing.segments()?.is_empty() || existing.synced_offset()?.is_some() {
            return Err(term.connection.error(DatabaseError::NotEmpty));
        }
        let storage = term.storage()?;
        term.connection.begin("")?;
        Ok((Box::new(Import(term)), storage))
    }
}

/// A term whose writes are all one transaction. Until that commits, the database has no journal.
struct Import(PostgresTerm);

impl PendingJournal for Import {
    fn commit(self: Box<Self>) -> Result<(), Error> {
        self.0.connection.execute("COMMIT")
    }
}
