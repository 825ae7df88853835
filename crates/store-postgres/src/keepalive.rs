//! Traffic on sessions that may have nothing to send for a long time.
//!
//! A proxy closes a connection on which no data has passed for its idle time-out. TCP keepalives do
//! not count as data, so each session sends a protocol message instead.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::session::Session;

const INTERVAL: Duration = Duration::from_secs(1);

/// Starts a thread that pings the server until the session is dropped, abandoned or broken. The
/// session's owner learns of a broken connection from its next request.
///
/// Pings go on while an earlier request is unanswered, because a long statement such as a vacuum
/// also looks idle to a proxy.
pub(super) fn keep_alive(session: Session) -> Arc<Session> {
    let session = Arc::new(session);
    let weak = Arc::downgrade(&session);
    thread::spawn(move || {
        loop {
            thread::sleep(INTERVAL);
            if weak.upgrade().is_none_or(|session| session.ping().is_err()) {
                return;
            }
        }
    });
    session
}
