//! The one interface between the network of brokers and the rest of the router.

use std::sync::Arc;

use ferrymq_jms::{Address, Destination, Refusal, Timestamp};
use ferrymq_store::{Definition, StoredQueue, Writer};
use tokio::sync::watch;
use tracing::warn;

use super::nodes::unknown_node;
use super::{LinkError, Mesh, NodeName, NodeReport, NodeSettings};
use crate::Router;
use crate::change::Change;
use crate::effects::Effects;
use crate::queue::{Queue, State};
use crate::routing::RemoteFilter;

/// This broker's part in a network of brokers. In a broker that is not a node, every method gives
/// the answer for a network in which everything is local, so no caller has to ask.
pub(crate) struct Network(Option<Mesh>);

impl Network {
    pub(crate) fn new(settings: Option<NodeSettings>) -> Self {
        Self(settings.map(Mesh::new))
    }

    /// Returns the name of this node.
    pub(crate) fn node_name(&self) -> Option<&NodeName> {
        self.mesh().map(|mesh| &mesh.settings.name)
    }

    /// Returns the first serial of this broker's message ids, which no other node uses.
    pub(crate) fn first_serial(&self) -> u64 {
        self.mesh().map_or(0, |mesh| mesh.id_prefix().first_serial())
    }

    /// Returns the name of a temporary destination without the `@node` that a node adds to it.
    pub(crate) fn strip_node_suffix<'a>(&self, name: &'a str) -> &'a str {
        self.mesh().and(name.split_once('@')).map_or(name, |(id, _)| id)
    }

    /// Returns the name that `queue@node` has on that node, which permissions and policies refer to.
    pub(crate) fn without_node(&self, destination: &Destination) -> Destination {
        self.mesh().map_or_else(|| destination.clone(), |_| Mesh::without_node(destination))
    }

    /// Implements [`ferrymq_jms::Broker::local_name`].
    pub(crate) fn local_name<'a>(&self, destination: &'a Destination) -> &'a str {
        self.mesh().map_or(destination.name(), |mesh| mesh.local_name(destination))
    }

    /// Removes this node's own name from the queues of an address, and adds it to the temporary
    /// destinations that name no node.
    pub(crate) fn localize_address(&self, address: Address) -> Address {
        match self.mesh() {
            Some(mesh) => address.renamed(|destination| mesh.localized(destination)),
            None => address,
        }
    }

    /// Refuses a consumer of a queue that is on another node.
    pub(crate) fn check_is_local(
        &self,
        router: &Router,
        queue: &Destination,
    ) -> Result<(), Refusal> {
        self.mesh().map_or(Ok(()), |mesh| mesh.check_is_local(router, queue))
    }

    /// Returns the store-and-forward queue that leads to a destination on another node.
    pub(crate) fn queue_toward(
        &self,
        destination: &Destination,
    ) -> Result<Option<Arc<Queue>>, Refusal> {
        self.mesh().map_or(Ok(None), |mesh| mesh.queue_toward(destination))
    }

    /// Adds to a topic's `queues` the store-and-forward queue of each node that subscribes to it, and
    /// returns the filters of those that want only some messages.
    pub(crate) fn add_remote_subscribers(
        &self,
        topic: &Destination,
        queues: &mut Vec<Arc<Queue>>,
    ) -> Vec<RemoteFilter> {
        self.mesh().map(|mesh| mesh.add_remote_subscribers(topic, queues)).unwrap_or_default()
    }

    /// Is called at the end of each update of a queue, while the queue is still locked.
    #[inline]
    pub(crate) fn queue_changed(
        &self,
        queue: &Arc<Queue>,
        state: &mut State,
        effects: &mut Effects,
    ) {
        if let Some(mesh) = self.mesh()
            && state.take_demand_change(queue.subscription().is_some())
        {
            mesh.notify_queue_changed(queue, effects);
        }
    }

    /// Is called when a consumer of a queue wildcard has come or gone, or the policies have changed.
    pub(crate) fn queue_patterns_changed(&self, effects: &mut Effects) {
        if let Some(mesh) = self.mesh() {
            mesh.notify_all(effects, |pending| pending.have_patterns_changed = true);
        }
    }

    /// Records this node's name in the journal, or refuses a journal that belongs to another node.
    pub(crate) fn record_node_name(
        &self,
        change: &mut Change<'_>,
        journal: &Writer,
    ) -> Result<(), Refusal> {
        self.mesh().map_or(Ok(()), |mesh| mesh.record_node_name(change, journal))
    }

    /// Restores one of the network's own definitions from the journal.
    pub(crate) fn restore(&self, change: &mut Change<'_>, stored: &StoredQueue<'_>) {
        if let Some(mesh) = self.mesh() {
            mesh.restore(change, stored);
        } else if let (Definition::Outbox(node, _), messages @ 1..) =
            (stored.definition(), stored.len())
        {
            warn!(
                node,
                messages,
                "messages for another node cannot be forwarded until this broker runs with --node"
            );
        }
    }

    /// Adds the nodes that the settings name, so that they can be addressed before they connect.
    pub(crate) fn add_expected_nodes(&self, change: &mut Change<'_>) {
        self.mesh().inspect(|mesh| mesh.add_expected_nodes(change));
    }

    /// Stops keeping messages for the non-durable subscribers of nodes that have long been away.
    pub(crate) fn expire_absent_nodes(&self, change: &mut Change<'_>) {
        self.mesh().inspect(|mesh| mesh.expire_absent_nodes(change));
    }

    /// Forgets a node that will not return. Its waiting messages are dead-lettered and counted.
    pub(crate) fn forget_node(
        &self,
        change: &mut Change<'_>,
        name: &str,
    ) -> Result<usize, Refusal> {
        self.mesh().ok_or_else(|| unknown_node(name))?.forget_node(change, name)
    }

    /// Describes the other nodes, in order of name.
    pub(crate) fn node_reports(&self) -> Vec<NodeReport> {
        self.mesh().map(Mesh::reports).unwrap_or_default()
    }

    /// Records why a connection ended, if it had the link to a node.
    pub(crate) fn record_link_end(&self, connection: u64, reason: &str, now: Timestamp) {
        self.mesh().inspect(|mesh| mesh.record_link_end(connection, reason, now));
    }

    /// Records why a link that a broker on `host` had dialled was refused.
    pub(crate) fn record_refused_link(&self, host: &str, reason: &str, now: Timestamp) {
        let error = LinkError::new(&format!("{host}: {reason}"), now);
        self.mesh().inspect(|mesh| *mesh.last_refusal.lock() = Some(error));
    }

    pub(crate) fn last_refused_link(&self) -> Option<LinkError> {
        self.mesh()?.last_refusal.lock().clone()
    }

    /// Returns a channel that is marked whenever a node or a link comes or goes.
    pub(crate) fn watch(&self) -> Option<watch::Receiver<()>> {
        self.mesh().map(|mesh| mesh.changes.subscribe())
    }

    #[inline]
    pub(super) fn mesh(&self) -> Option<&Mesh> {
        self.0.as_ref()
    }
}
