//! The list of open connections, and the client ids that they hold.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use dashmap::DashMap;
use ferrymq_auth::User;
use ferrymq_jms::{Condition, Refusal, Timestamp};
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

/// The open connections by id, which is also the order in which they were opened.
#[derive(Default)]
pub(crate) struct Connections(Mutex<BTreeMap<u64, Arc<ConnectionInfo>>>);

/// The sessions that have consumers but are not among the [`Connections`], by id.
#[derive(Default)]
pub(crate) struct InternalClients(DashMap<u64, (ClientKind, Option<Arc<str>>)>);

/// What a consumer belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientKind {
    /// A connection to a messaging port.
    Connection,
    /// A receive through the HTTP API, or its lease.
    Http,
    /// One of the broker's bridges.
    Bridge,
    /// A link that this node has dialled.
    Node,
    /// The program that embeds the broker.
    Embedded,
    /// A client that has disconnected.
    Closed,
}

impl ClientKind {
    /// Returns the kind as the API spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Connection => "connection",
            Self::Http => "http",
            Self::Bridge => "bridge",
            Self::Node => "node",
            Self::Embedded => "embedded",
            Self::Closed => "closed",
        }
    }
}

impl InternalClients {
    pub(crate) fn register(&self, id: u64, kind: ClientKind, name: Option<Arc<str>>) {
        self.0.insert(id, (kind, name));
    }

    pub(crate) fn unregister(&self, id: u64) {
        self.0.remove(&id);
    }

    pub(crate) fn get(&self, id: u64) -> Option<(ClientKind, Option<Arc<str>>)> {
        self.0.get(&id).map(|found| found.clone())
    }
}

/// Where a connection comes from.
#[derive(Clone, Copy)]
pub struct Origin {
    /// The client's address.
    pub peer: SocketAddr,
    /// The name of the messaging protocol, for operators.
    pub protocol: &'static str,
    /// The name of the transport, for operators.
    pub transport: &'static str,
}

/// The part of a connection that other threads can see, and through which they can close it.
pub(crate) struct ConnectionInfo {
    pub(crate) id: u64,
    pub(crate) origin: Origin,
    pub(crate) since: Timestamp,
    pub(crate) profile: Mutex<Profile>,
    close_request: OnceLock<Refusal>,
    waker: AtomicWaker,
}

/// What a client has said about itself.
#[derive(Clone, Default)]
pub(crate) struct Profile {
    pub(crate) user: Option<Arc<User>>,
    pub(crate) client_id: Option<Arc<str>>,
    /// The name of the client library.
    pub(crate) product: Option<Arc<str>>,
}

/// The client ids that are in use. Each user has its own ids, so no user can take another's.
#[derive(Default)]
pub(crate) struct ClientIds(DashMap<(UserName, Arc<str>), ClientIdUse>);

/// The name of a user. There is none on a broker without users.
pub(crate) type UserName = Option<Arc<str>>;

struct ClientIdUse {
    connections: usize,
    is_exclusive: bool,
}

impl Connections {
    pub(crate) fn register(
        &self,
        id: u64,
        origin: Origin,
        since: Timestamp,
    ) -> Arc<ConnectionInfo> {
        let (profile, close_request, waker) = Default::default();
        let info = Arc::new(ConnectionInfo { id, origin, since, profile, close_request, waker });
        self.0.lock().insert(id, Arc::clone(&info));
        info
    }

    pub(crate) fn unregister(&self, id: u64) {
        self.0.lock().remove(&id);
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub(crate) fn get(&self, id: u64) -> Option<Arc<ConnectionInfo>> {
        self.0.lock().get(&id).cloned()
    }

    /// Returns all connections, the oldest first.
    pub(crate) fn all(&self) -> Vec<Arc<ConnectionInfo>> {
        self.0.lock().values().cloned().collect()
    }

    /// Asks each connection whose user has been revoked to close.
    pub(crate) fn close_revoked(&self) {
        self.0.lock().values().for_each(|connection| connection.close_if_revoked());
    }
}

impl ConnectionInfo {
    /// Asks the connection to close, and to tell its client the reason.
    pub(crate) fn request_close(&self, reason: Refusal) {
        let _ = self.close_request.set(reason);
        self.waker.wake();
    }

    #[inline]
    pub(crate) fn close_request(&self) -> Option<&Refusal> {
        self.close_request.get()
    }

    pub(crate) fn poll_close_request(&self, waker: &Waker) -> Poll<()> {
        self.waker.register(waker);
        self.close_request().map_or(Poll::Pending, |_| Poll::Ready(()))
    }

    pub(crate) fn close_if_revoked(&self) {
        let user = self.profile.lock().user.clone();
        if let Some(reason) = user.and_then(|user| user.revocation()) {
            self.request_close(reason);
        }
    }
}

impl ClientIds {
    /// Claims a client id. Two connections can share an id only if neither claims it exclusively.
    pub(crate) fn claim(
        &self,
        user: UserName,
        id: &Arc<str>,
        is_exclusive: bool,
    ) -> Result<(), Refusal> {
        let entry = self.0.entry((user, Arc::clone(id)));
        let mut usage = entry.or_insert(ClientIdUse { connections: 0, is_exclusive });
        if usage.connections > 0 && (is_exclusive || usage.is_exclusive) {
            let reason = format!("the client id {id:?} is in use by another connection");
            return Err(Condition::ClientIdInUse.because(reason));
        }
        usage.connections += 1;
        Ok(())
    }

    pub(crate) fn release(&self, user: UserName, id: Arc<str>) {
        self.0.remove_if_mut(&(user, id), |_, usage| {
            usage.connections -= 1;
            usage.connections == 0
        });
    }
}
