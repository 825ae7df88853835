//! Who is connected.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use ferrymq_jms::{Condition, Refusal, Timestamp};
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use super::Router;
use ferrymq_auth::User;

/// Where a connection comes from.
#[derive(Clone, Copy)]
pub struct Origin {
    pub peer: SocketAddr,
    pub protocol: &'static str,
    pub transport: &'static str,
}

/// One connection, as others see it.
pub struct ConnectionInfo {
    pub id: u64,
    pub origin: Origin,
    pub since: Timestamp,
    pub profile: Mutex<Profile>,
    pub(super) close_request: OnceLock<Refusal>,
    pub(super) waker: AtomicWaker,
}

/// What a client has said of itself.
#[derive(Clone, Default)]
pub struct Profile {
    pub user: Option<Arc<User>>,
    pub client_id: Option<Arc<str>>,
    /// The client library.
    pub product: Option<Arc<str>>,
}

impl ConnectionInfo {
    /// Has the connection closed, and its client told why.
    pub(crate) fn request_close(&self, why: Refusal) {
        let _ = self.close_request.set(why);
        self.waker.wake();
    }

    pub(super) fn close_if_revoked(&self) {
        let user = self.profile.lock().user.clone();
        if let Some(user) = user.filter(|user| user.is_revoked()) {
            self.request_close(Condition::Forbidden.because(match user.name() {
                Some(name) => format!(
                    "the user {name:?} was removed, or has a new password or fewer permissions"
                ),
                None => "a login is needed from now on".into(),
            }));
        }
    }
}

impl Router {
    /// Closes the connections of users that have been revoked.
    pub fn close_revoked_connections(&self) {
        self.connections.lock().values().for_each(|presence| presence.close_if_revoked());
    }
}
