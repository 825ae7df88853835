//! Lists and closes connections. Only an administrator may do so.

use std::sync::Arc;

use ferrymq_jms::{Condition, Refusal};
use tracing::info;

use super::index::{ListQuery, Page, Sort};
use super::manager::Manager;
use crate::connections::{ClientKind, ConnectionInfo};

/// A client's connection to a messaging port.
#[derive(Clone, Debug)]
pub struct ConnectionSnapshot {
    /// The id of the connection.
    pub id: u64,
    /// The IP address and port of the other end.
    pub peer: String,
    /// The name of the messaging protocol.
    pub protocol: String,
    /// The name of the transport that carries the protocol.
    pub transport: String,
    /// The time at which the connection was opened, in milliseconds since 1970.
    pub since: i64,
    /// The name of the user, if the client has logged in with one.
    pub user: Option<String>,
    /// The client id, if the client has set one.
    pub client_id: Option<String>,
    /// The client library, as the client reported it.
    pub product: Option<String>,
}

/// Whatever a consumer belongs to.
#[derive(Clone, Debug)]
pub struct ClientSnapshot {
    /// What the client is.
    pub kind: ClientKind,
    /// A connection's client id or address, a bridge's name, the user of an HTTP receive or the
    /// address of a node. Only an administrator is told.
    pub name: Option<String>,
}

impl Manager {
    /// Describes the client whose consumers have the connection id `id`.
    pub fn client(&self, id: u64) -> ClientSnapshot {
        let router = self.router();
        let (kind, name) = match (router.connections.get(id), router.internal_clients.get(id)) {
            (Some(found), _) => (ClientKind::Connection, Some(snapshot_of(&found).name().into())),
            (None, Some((kind, name))) => (kind, name.as_deref().map(String::from)),
            (None, None) => (ClientKind::Closed, None),
        };
        ClientSnapshot { kind, name: name.filter(|_| self.user().is_admin()) }
    }

    /// Returns whether the user may see the name of a client, and that name or any other text about
    /// its connection contains `lower_case`.
    pub(super) fn client_matches(&self, id: u64, lower_case: &str) -> bool {
        match self.connection(id) {
            Ok(connection) => connection.matches(lower_case),
            Err(_) => {
                self.client(id).name.is_some_and(|name| name.to_lowercase().contains(lower_case))
            }
        }
    }

    /// Lists the connections, oldest first. A search matches any text field of a connection.
    pub fn connections(&self, query: &ListQuery) -> Result<Page<ConnectionSnapshot>, Refusal> {
        self.require_admin()?;
        if query.sort != Sort::default() {
            return Err(Condition::Unsupported.because("connections are in order of arrival"));
        }
        let mut all: Vec<_> = self.router().connections.all();
        if query.reverse {
            all.reverse();
        }
        let search = query.search_text();
        let total = search.is_empty().then_some(all.len());
        let matching = all
            .iter()
            .filter(|connection| search.is_empty() || snapshot_of(connection).matches(&search));
        Ok(query.page(matching, total).filter_map(|connection| Some(snapshot_of(connection))))
    }

    /// Returns one connection.
    pub fn connection(&self, id: u64) -> Result<ConnectionSnapshot, Refusal> {
        self.find_connection(id).map(|connection| snapshot_of(&connection))
    }

    /// Closes a connection and tells its client why. Its unacknowledged messages are requeued
    /// without counting as failures.
    pub fn close_connection(&self, id: u64) -> Result<(), Refusal> {
        let connection = self.find_connection(id)?;
        connection
            .request_close(Condition::ShuttingDown.because("an operator closed the connection"));
        let (user, peer) = (self.user().name().map(|name| &**name), connection.origin.peer);
        info!(user, %peer, "an operator closed a connection");
        Ok(())
    }

    fn find_connection(&self, id: u64) -> Result<Arc<ConnectionInfo>, Refusal> {
        self.require_admin()?;
        let unknown = || Condition::NotFound.because(format!("there is no connection {id}"));
        self.router().connections.get(id).ok_or_else(unknown)
    }
}

impl ConnectionSnapshot {
    /// Returns the client id, or the address if there is no client id.
    pub fn name(&self) -> &str {
        self.client_id.as_ref().filter(|id| !id.is_empty()).unwrap_or(&self.peer)
    }

    fn matches(&self, lower_case: &str) -> bool {
        let optional = [&self.user, &self.client_id, &self.product].into_iter().flatten();
        let mut words = [&self.peer, &self.protocol, &self.transport].into_iter().chain(optional);
        words.any(|word| word.to_lowercase().contains(lower_case))
    }
}

fn snapshot_of(connection: &ConnectionInfo) -> ConnectionSnapshot {
    let (origin, profile) = (connection.origin, connection.profile.lock().clone());
    ConnectionSnapshot {
        id: connection.id,
        peer: origin.peer.to_string(),
        protocol: origin.protocol.into(),
        transport: origin.transport.into(),
        since: connection.since.millis(),
        user: profile.user.and_then(|user| user.name().map(|name| name.to_string())),
        client_id: profile.client_id.as_deref().map(Into::into),
        product: profile.product.as_deref().map(Into::into),
    }
}
