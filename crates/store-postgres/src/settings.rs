//! The PostgreSQL session settings that the store depends on, and the check for a connection
//! pooler.

use ferrymq_store::Error;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Config};

use super::DatabaseError;
use super::connection::Connection;

/// A value that a session has set overrides those of the server, the database and the role, and a
/// reload of the server's configuration does not change it. So `search_path` is set to the value
/// that it already has: another one could lead to the tables of another journal.
///
/// The journal's size changes too fast for the planner's statistics, so it is told to use the index.
const PIN: &str = "
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN (
        'statement_timeout', 'lock_timeout', 'transaction_timeout',
        'idle_session_timeout', 'idle_in_transaction_session_timeout');
    SELECT set_config('search_path', current_setting('search_path'), false);
    SET default_transaction_isolation = 'read committed';
    SET tcp_keepalives_idle = 30;
    SET enable_seqscan = off;
    SET enable_indexscan = on;
    SET jit = off";

/// `reset_val` is the value that the server process was started with, whatever was set since.
const CLAIM_SESSION: &str = "
    SELECT set_config(name, $2, false) FROM pg_settings
    WHERE name = 'application_name' AND reset_val = $1";

/// The values of `synchronous_commit` that wait for a disk, from the weakest to the strongest.
const DURABLE_COMMIT_LEVELS: [&str; 4] = ["local", "remote_write", "on", "remote_apply"];

/// Detects a connection pooler, which shares server processes among its clients. Behind one, locks
/// and settings would outlive the broker that made them, or pass to another broker.
///
/// The session logs in with an application name that nobody has used before. Only a server process
/// that was started for this connection has that name from its start, since a pooler logs in by
/// itself and applies each client's name with `SET`.
pub(super) struct PoolerCheck {
    unique_name: String,
    configured_name: String,
}

impl PoolerCheck {
    /// Puts the unique name into `server`, with which the caller then connects.
    pub(super) fn prepare(server: &mut Config) -> Self {
        let configured_name = server.get_application_name().unwrap_or_default().to_owned();
        let unique_name = format!("ferrymq-{:016x}", rand::random::<u64>());
        server.application_name(&unique_name);
        Self { unique_name, configured_name }
    }

    /// Restores the configured name and pins the settings. Changes nothing in a pooled session.
    pub(super) async fn set_up(&self, client: &Client) -> Result<(), DatabaseError> {
        let names = [&self.unique_name, &self.configured_name].map(|name| (name as _, Type::TEXT));
        if client.query_typed(CLAIM_SESSION, &names).await?.is_empty() {
            return Err(DatabaseError::Pooler);
        }
        Ok(client.batch_execute(PIN).await?)
    }
}

/// Returns the values of `synchronous_commit` that the journal's commits may use from now on: the
/// session's present one, or `on` if that is `off`, and then all that are stronger.
pub(super) fn allowed_commit_levels(
    connection: &Connection,
) -> Result<&'static [&'static str], Error> {
    let rows = connection.query("SELECT current_setting('synchronous_commit')", &[])?;
    let position = |level: &str| DURABLE_COMMIT_LEVELS.iter().position(|known| *known == level);
    let weakest = rows.first().and_then(|row| position(row.get(0))).or(position("on"));
    Ok(&DURABLE_COMMIT_LEVELS[weakest.expect("`on` is a durable level")..])
}
