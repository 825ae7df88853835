//! Pings for connections that may have nothing to send for a long time.
//!
//! A proxy closes a connection on which no data has passed for its idle time-out. TCP keepalives do
//! not count as data, so each connection sends a protocol message instead.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::connection::Connection;

const INTERVAL: Duration = Duration::from_secs(1);

/// Starts a thread that pings the server until the connection is dropped, cancelled or broken. The
/// connection's owner learns that it is broken from its next request.
///
/// Pings go on while an earlier request is unanswered, because a long statement such as a vacuum
/// also looks idle to a proxy.
pub(super) fn keep_alive(connection: Connection) -> Arc<Connection> {
    let connection = Arc::new(connection);
    let weak = Arc::downgrade(&connection);
    thread::spawn(move || {
        loop {
            thread::sleep(INTERVAL);
            if weak.upgrade().is_none_or(|connection| connection.ping().is_err()) {
                return;
            }
        }
    });
    connection
}
