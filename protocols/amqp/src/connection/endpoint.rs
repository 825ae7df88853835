//! The broker's state for each link of a client, and the table of those links.

use std::sync::Arc;

use ferrymq_jms::heap::{CountedMap, HeapSize};
use ferrymq_jms::{Condition, Destination, Output, Refusal};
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
    pub(super) late_error: Option<Box<Error>>,
    /// The heap size of `kind` and `temporary` at the attach. They can only shrink afterwards.
    pub(super) attached_size: usize,
}

/// The name is counted as a key of [`Endpoints::names`].
impl HeapSize for Endpoint {
    fn heap_size(&self) -> usize {
        self.attached_size + self.late_error.heap_size()
    }
}

/// What the client uses a link for.
#[derive(Debug, Default)]
pub(super) enum LinkKind {
    Producer(Producer),
    /// The consumer's state is in `Consumers`.
    Consumer,
    Coordinator,
    /// The link attached with no source, and has had no credit yet.
    Lookup(Box<Lookup>),
    /// The link was refused, or is detaching.
    #[default]
    Inactive,
}

/// The endpoints of a connection, by link id and by link name.
#[derive(Debug, Default)]
pub(super) struct Endpoints {
    by_link: CountedMap<LinkId, Box<Endpoint>>,
    /// The link that most recently attached with each name.
    names: CountedMap<LinkName, LinkId>,
    /// The heap size of the names that endpoints still hold after another link has claimed them.
    stolen_names: usize,
}

impl HeapSize for Endpoints {
    #[inline]
    fn heap_size(&self) -> usize {
        self.by_link.heap_size() + self.names.heap_size() + self.stolen_names
    }
}

impl Endpoints {
    #[inline]
    pub(super) fn get(&self, link: LinkId) -> Option<&Endpoint> {
        Some(self.by_link.get(&link)?)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, link: LinkId) -> Option<&mut Endpoint> {
        Some(self.by_link.get_mut(&link)?)
    }

    pub(super) fn insert(&mut self, link: LinkId, endpoint: Endpoint) {
        let kind = match &endpoint.kind {
            LinkKind::Producer(producer) => producer.heap_size(),
            LinkKind::Lookup(lookup) => lookup.heap_size(),
            LinkKind::Consumer | LinkKind::Coordinator | LinkKind::Inactive => 0,
        };
        let attached_size = kind + endpoint.temporary.heap_size();
        self.by_link.insert(link, Box::new(Endpoint { attached_size, ..endpoint }));
    }

    /// Records an error for a link's waiting detach to report, unless it already has one.
    pub(super) fn set_late_error(&mut self, link: LinkId, error: Error) {
        self.by_link.update(&link, |endpoint| _ = endpoint.late_error.get_or_insert(error.into()));
    }

    /// Gives a name to `link`, and returns the link that had the name before.
    pub(super) fn claim_name(&mut self, name: LinkName, link: LinkId) -> Option<LinkId> {
        let size = name.heap_size();
        self.names.insert(name, link).inspect(|_| self.stolen_names += size)
    }

    /// Removes an endpoint, and returns the error that it has not yet reported.
    pub(super) fn remove(&mut self, link: LinkId) -> Option<Error> {
        let endpoint = self.by_link.remove(&link)?;
        match &endpoint.name {
            Some(name) if self.names.get(name) == Some(&link) => _ = self.names.remove(name),
            stolen => self.stolen_names -= stolen.heap_size(),
        }
        endpoint.late_error.map(|error| *error)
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
