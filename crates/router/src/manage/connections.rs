//! Who is connected. All of this is for administrators.

use std::sync::Arc;

use ferrymq_jms::{Condition, Refusal};
use serde::{Deserialize, Serialize};
use tracing::info;
use utoipa::ToSchema;

use super::{Listing, Manager, Page, Sort};
use crate::connections::ConnectionInfo;

/// A client that is connected to a messaging port, or a bridge's connection.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ConnectionView {
    pub id: u64,
    /// Its address and port.
    pub peer: String,
    pub protocol: String,
    pub transport: String,
    /// Milliseconds since 1970.
    pub since: i64,
    pub user: Option<String>,
    pub client_id: Option<String>,
    /// The client library, in its own words.
    pub product: Option<String>,
}

impl Manager {
    /// The oldest first. A search is for any of a connection's words.
    pub fn connections(&self, listing: &Listing) -> Result<Page<ConnectionView>, Refusal> {
        self.require_admin()?;
        if listing.sort != Sort::default() {
            return Err(Condition::Unsupported.because("connections are in order of arrival"));
        }
        let mut all: Vec<_> = self.router.connections.all();
        if listing.reverse {
            all.reverse();
        }
        let search = listing.search.to_lowercase();
        let total = search.is_empty().then_some(all.len());
        let matching = all.iter().filter(|it| search.is_empty() || view(it).mentions(&search));
        Ok(listing.page(matching, total).filter_map(|presence| Some(view(presence))))
    }

    pub fn connection(&self, id: u64) -> Result<ConnectionView, Refusal> {
        self.presence(id).map(|presence| view(&presence))
    }

    /// Its client is told why, and its unacknowledged messages come back with no failure counted.
    pub fn close_connection(&self, id: u64) -> Result<(), Refusal> {
        let presence = self.presence(id)?;
        presence
            .request_close(Condition::ShuttingDown.because("an operator closed the connection"));
        let (user, peer) = (self.user.name().map(|name| &**name), presence.origin.peer);
        info!(user, %peer, "an operator closed a connection");
        Ok(())
    }

    fn presence(&self, id: u64) -> Result<Arc<ConnectionInfo>, Refusal> {
        self.require_admin()?;
        let unknown = || Condition::NotFound.because(format!("there is no connection {id}"));
        self.router.connections.get(id).ok_or_else(unknown)
    }
}

impl ConnectionView {
    fn mentions(&self, lower_case: &str) -> bool {
        let optional = [&self.user, &self.client_id, &self.product].into_iter().flatten();
        let mut words = [&self.peer, &self.protocol, &self.transport].into_iter().chain(optional);
        words.any(|word| word.to_lowercase().contains(lower_case))
    }
}

fn view(presence: &ConnectionInfo) -> ConnectionView {
    let (origin, profile) = (presence.origin, presence.profile.lock().clone());
    ConnectionView {
        id: presence.id,
        peer: origin.peer.to_string(),
        protocol: origin.protocol.into(),
        transport: origin.transport.into(),
        since: presence.since.millis(),
        user: profile.user.and_then(|user| user.name().map(|name| name.to_string())),
        client_id: profile.client_id.as_deref().map(Into::into),
        product: profile.product.as_deref().map(Into::into),
    }
}
