//! Creates and migrates the tables, which `docs/formats.md` describes.

use ferrymq_store::Error;

use super::DatabaseError;
use super::connection::Connection;

const VERSION: i32 = 2;

/// The first version that has the table `ferrymq_segments`.
pub(super) const WITH_SEGMENT_SIZES: i32 = 2;

/// Creates version 1, from which new and old tables alike are migrated.
///
/// Brokers that start together queue for the lock, whose number spells "FerryMQ".
///
/// `PLAIN` keeps each row whole in its page: not compressed, and not cut up again by TOAST.
const CREATE: &str = "
    SELECT pg_advisory_xact_lock(x'46657272794D51'::bigint);
    CREATE TABLE IF NOT EXISTS ferrymq_journal (
        segment bigint, start bigint, size integer NOT NULL, bytes bytea NOT NULL,
        PRIMARY KEY (segment, start));
    CREATE TABLE IF NOT EXISTS ferrymq_brokers (
        host text, port integer, seen timestamptz NOT NULL,
        PRIMARY KEY (host, port));
    CREATE TABLE IF NOT EXISTS ferrymq_store (
        version integer PRIMARY KEY, epoch bigint NOT NULL, resigned boolean NOT NULL);
    DO $$ BEGIN IF NOT EXISTS (SELECT FROM ferrymq_store) THEN
        ALTER TABLE ferrymq_journal ALTER bytes SET STORAGE PLAIN;
        INSERT INTO ferrymq_store VALUES (1, 0, true);
    END IF; END $$";

/// Adds the record of each segment's size, in the schema that has the other tables. It starts empty,
/// and gets its first row when the broker starts a segment, before any client is served.
const MIGRATE_TO_2: &str = "
    SELECT set_config('search_path', relnamespace::regnamespace::text, true)
        FROM pg_class WHERE oid = 'ferrymq_store'::regclass;
    CREATE TABLE ferrymq_segments (segment bigint PRIMARY KEY, size bigint NOT NULL);
    UPDATE ferrymq_store SET version = 2";

/// Creates the tables if they do not exist. Only then is the privilege to create tables needed.
pub(super) fn create(connection: &Connection) -> Result<(), Error> {
    if connection
        .has_rows("SELECT WHERE current_setting('server_version_num')::integer < 140000")?
    {
        return Err(connection.error(DatabaseError::OldServer));
    }
    if version(connection)?.is_some() { Ok(()) } else { connection.execute(CREATE) }
}

/// Brings the tables to the current version, in one transaction. Only the broker that holds the
/// lock may call this, so that a standby never changes the tables under an older active broker.
pub(super) fn migrate(connection: &Connection) -> Result<(), Error> {
    if version(connection)? == Some(VERSION) {
        return Ok(());
    }
    connection.execute(MIGRATE_TO_2).map_err(|error| match error {
        Error::Shared { cause, .. }
            if cause.downcast_ref().is_some_and(DatabaseError::is_misconfiguration) =>
        {
            connection.error(DatabaseError::Migration(cause))
        }
        error => error,
    })
}

/// Returns the version of the tables, if they exist. Fails if a later release has written them.
pub(super) fn version(connection: &Connection) -> Result<Option<i32>, Error> {
    if connection.has_rows("SELECT WHERE to_regclass('ferrymq_store') IS NULL")? {
        return Ok(None);
    }
    match connection.query("SELECT version FROM ferrymq_store", &[])?.first().map(|row| row.get(0))
    {
        Some(version) if version > VERSION => {
            Err(connection.error(DatabaseError::NewerFormat(version)))
        }
        version => Ok(version),
    }
}
