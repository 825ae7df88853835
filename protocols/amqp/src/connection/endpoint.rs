//! The broker's state for each link of a client, and the table of those links.

use std::sync::Arc;

use ferrymq_jms::{Condition, Destination, Output, Refusal};
use foldhash::HashMap;
use tracing::warn;

use super::client::ClientInfo;
use super::producer::Producer;
use super::recovery::Lookup;
use super::transactions::COORDINATOR_CREDIT;
use crate::codec::{Error, Outcome, Role, condition};
use crate::transport::{LinkId, Transport};

/// What identifies a link on its connection: its name, and the client's role.
pub(super) type LinkName = (Arc<str>, Role);

/// The broker's endpoint of a link. It exists until our last frame for the link is written.
#[derive(Debug, Default)]
pub(super) struct Endpoint {
    pub(super) kind: LinkKind,
    /// How many requests on this link have a reply in the connection's reply queue.
    pub(super) pending_replies: u32,
    /// How many sends on this link have been rejected.
    pub(super) rejections: u64,
    /// False if the link's source lists its supported outcomes, and `rejected` is not among them.
    pub(super) supports_rejected: bool,
    pub(super) name: Option<LinkName>,
    /// The destination of a dynamic terminus, which is deleted with the link.
    pub(super) temporary: Option<Destination>,
    /// Whether our detach, or the end of the link's session, is waiting to be written.
    pub(super) detaching: bool,
    /// An error that occurred while `detaching`, which the detach or end frame will report.
    pub(super) late_error: Option<Error>,
}

/// What the client uses a link for.
#[derive(Debug, Default)]
pub(super) enum LinkKind {
    Producer(Producer),
    /// The consumer's state is in `Consumers`.
    Consumer,
    Coordinator,
    /// The link attached with no source, and has had no credit yet.
    Lookup(Lookup),
    /// The link was refused, or is detaching.
    #[default]
    Inactive,
}

/// The endpoints of a connection, by link id and by link name.
#[derive(Debug, Default)]
pub(super) struct Endpoints {
    by_link: HashMap<LinkId, Endpoint>,
    /// The link that most recently attached with each name.
    names: HashMap<LinkName, LinkId>,
}

impl Endpoints {
    #[inline]
    pub(super) fn get(&self, link: LinkId) -> Option<&Endpoint> {
        self.by_link.get(&link)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, link: LinkId) -> Option<&mut Endpoint> {
        self.by_link.get_mut(&link)
    }

    pub(super) fn insert(&mut self, link: LinkId, endpoint: Endpoint) {
        self.by_link.insert(link, endpoint);
    }

    /// Gives a name to `link`, and returns the link that had the name before.
    pub(super) fn claim_name(&mut self, name: LinkName, link: LinkId) -> Option<LinkId> {
        self.names.insert(name, link)
    }

    /// Removes an endpoint, and returns the error that it has not yet reported.
    pub(super) fn remove(&mut self, link: LinkId) -> Option<Error> {
        let endpoint = self.by_link.remove(&link)?;
        if let Some(name) = endpoint.name.filter(|name| self.names.get(name) == Some(&link)) {
            self.names.remove(&name);
        }
        endpoint.late_error
    }

    /// Returns whether a link exists and is not detaching.
    pub(super) fn is_active(&self, link: LinkId) -> bool {
        self.get(link).is_some_and(|endpoint| !endpoint.detaching)
    }

    pub(super) fn has_pending_replies(&self, link: LinkId) -> bool {
        self.get(link).is_some_and(|endpoint| endpoint.pending_replies > 0)
    }

    pub(super) fn supports_rejected(&self, link: LinkId) -> bool {
        self.get(link).is_none_or(|endpoint| endpoint.supports_rejected)
    }

    /// Counts and logs a refused send, and returns its `rejected` outcome.
    #[cold]
    pub(super) fn reject(&mut self, client: &ClientInfo, link: LinkId, why: Refusal) -> Outcome {
        if let Some(Endpoint { rejections, .. }) = self.get_mut(link) {
            *rejections += 1;
            // Logging only at powers of two keeps a producer from flooding the log.
            if rejections.is_power_of_two() {
                warn!(client = ?client.id, rejections, "rejected a message: {why}");
            }
        }
        // Qpid JMS reports a commit that fails with the standard's own condition for a rollback as
        // in doubt, and one that fails with any other as rolled back.
        if client.is_qpid_jms && why.condition == Condition::RolledBack {
            return Outcome::rejected(Error::new(condition::PRECONDITION_FAILED, why.reason));
        }
        Outcome::rejected(why)
    }

    /// Tops up a sending client's credit once half of its credit limit is free. Credit is never
    /// lowered, because not every client copes with that.
    #[inline]
    pub(super) fn replenish_credit(
        &self,
        transport: &mut Transport,
        link: LinkId,
        output: &mut Output,
    ) {
        let Some(endpoint) = self.get(link) else { return };
        let limit = match &endpoint.kind {
            LinkKind::Producer(producer) => producer.credit_limit(),
            LinkKind::Coordinator => COORDINATOR_CREDIT,
            _ => return,
        };
        if transport.credit(link).saturating_add(endpoint.pending_replies) <= limit / 2 {
            transport.grant(link, limit - endpoint.pending_replies, false, output);
        }
    }
}
