//! The other nodes that this node knows, whether or not they are linked now.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Condition, ConsumerId, Refusal, Timestamp};
use ferrymq_store::{Definition, QueueOp, StoredQueue, Writer};
use ferrymq_system::clock::Now;
use parking_lot::Mutex;
use tracing::warn;

use super::interests::record;
use super::receiver::InboundStream;
use super::{LinkNotifier, Mesh, NodeAddress, NodeName};
use crate::change::Change;
use crate::counters::Counter;
use crate::queue::{Queue, Role};

/// How long published messages are kept for the non-durable subscribers of a disconnected node.
const ABSENCE_TIMEOUT: Duration = Duration::from_secs(60);

/// A peer. It outlives its links.
pub(super) struct Node {
    pub(super) name: NodeName,
    /// The store-and-forward queue of the messages for this peer.
    pub(super) forward_queue: Arc<Queue>,
    /// The stream id, which identifies the sequence numbers of `forward_queue`.
    pub(super) stream: u64,
    pub(super) inbound: Mutex<InboundStream>,
    pub(super) link_state: Mutex<LinkState>,
    pub(super) sent: Counter,
    pub(super) received: Counter,
}

/// Whether a peer is linked, and where it can be dialled.
pub(super) struct LinkState {
    pub(super) link: Option<ActiveLink>,
    /// When the link last came up or went down, or else when this broker started.
    pub(super) since: Now,
    pub(super) contact: Option<NodeAddress>,
    /// The id of the connection that has, or last had, the link.
    pub(super) connection: Option<u64>,
    last_error: Option<LinkError>,
    is_forgotten: bool,
}

/// Why a link ended or was refused.
#[derive(Clone, Debug)]
pub struct LinkError {
    /// When it happened.
    pub at: Timestamp,
    /// The cause, which may include text from the other broker.
    pub reason: String,
}

impl LinkError {
    /// A longer reason is cut to this many characters.
    const MAX_LENGTH: usize = 500;

    pub(super) fn new(reason: &str, at: Timestamp) -> Self {
        let mut characters = reason.chars();
        let mut reason: String = characters.by_ref().take(Self::MAX_LENGTH).collect();
        reason.extend(characters.next().map(|_| '…'));
        Self { at, reason }
    }
}

/// The link that currently serves a peer.
pub(super) struct ActiveLink {
    pub(super) notifier: Arc<LinkNotifier>,
    pub(super) consumer: ConsumerId,
    pub(super) instance: u64,
    pub(super) is_dialled: bool,
}

/// The state of another node, as an operator is shown it.
pub struct NodeReport {
    /// The node's name.
    pub name: NodeName,
    /// Whether this node dialled the link, or `None` if there is no link.
    pub link: Option<bool>,
    /// When the link last came up or went down, or else when this broker started.
    pub since: Timestamp,
    /// Where the node can be dialled, if that is known.
    pub contact: Option<NodeAddress>,
    /// The number and total size of the messages in the node's store-and-forward queue.
    pub waiting: (usize, usize),
    /// How many messages the node has acknowledged since this broker started.
    pub sent: u64,
    /// How many messages the node has sent here since this broker started.
    pub received: u64,
    /// How many distinct topic subscriptions the node has.
    pub subscriptions: usize,
    /// Why a link to the node last ended, whichever node had dialled it.
    pub last_error: Option<LinkError>,
}

impl LinkState {
    pub(super) fn check_known(&self) -> Result<(), Refusal> {
        (!self.is_forgotten).then_some(()).ok_or_else(|| {
            Condition::Gone.because("an operator has made this node forget the other")
        })
    }
}

pub(super) fn unknown_node(name: &str) -> Refusal {
    Condition::NotFound.because(format!("no node named {name:?} is known"))
}

impl Node {
    fn new(
        change: &mut Change<'_>,
        name: NodeName,
        stream: u64,
        stored: Option<&StoredQueue<'_>>,
    ) -> Arc<Self> {
        let ids = &change.router.ids;
        let id = stored.map_or_else(|| ids.next(), |stored| stored.id);
        let role = Role::Internal {
            description: format!("the store-and-forward queue for the node {name}"),
            definition: Definition::Outbox(name.to_string(), stream).into(),
        };
        let forward_queue = change.new_queue(id, role);
        change.update(&forward_queue, |state, effects| {
            state.open_strictly_ordered(stored, ids.epoch(), effects)
        });
        let link_state = Mutex::new(LinkState {
            link: None,
            since: change.effects.now,
            contact: None,
            connection: None,
            last_error: None,
            is_forgotten: false,
        });
        let (inbound, sent, received) =
            (InboundStream::new(ids.next()).into(), Counter::default(), Counter::default());
        Arc::new(Self { name, forward_queue, stream, inbound, link_state, sent, received })
    }
}

impl Mesh {
    /// Returns the node with this name, adding it if it is not yet known.
    pub(super) fn node(&self, change: &mut Change<'_>, name: &NodeName) -> Arc<Node> {
        let mut nodes = self.nodes.write();
        let node = nodes.entry(name.clone()).or_insert_with(|| {
            self.changes.send_replace(());
            Node::new(change, name.clone(), rand::random(), None)
        });
        Arc::clone(node)
    }

    /// Records this node's name in the journal. Peers recognise duplicates by the sender's name, so
    /// a new name is refused while messages wait to be forwarded: they could arrive twice.
    pub(super) fn record_node_name(
        &self,
        change: &mut Change<'_>,
        journal: &Writer,
    ) -> Result<(), Refusal> {
        let ours = &self.settings.name;
        let (mut recorded, mut waiting) = (None, 0);
        for stored in journal.queues() {
            match stored.definition() {
                Definition::Node(name) => recorded = Some((stored.id, name.clone())),
                Definition::Outbox(..) => waiting += stored.len(),
                _ => {}
            }
        }
        let id = match recorded {
            None => change.router.ids.next(),
            Some((_, name)) if name == ours.as_str() => return Ok(()),
            Some((_, name)) if waiting > 0 => {
                return Err(Condition::Locked.because(format!(
                    "the journal belongs to the node {name} and has messages for other nodes, which \
                     could arrive twice from {ours}; keep --node {name} until they have left"
                )));
            }
            Some((id, name)) => {
                warn!("this node was {name} before; tell the other nodes to forget that name");
                id
            }
        };
        record(
            change.router,
            QueueOp::Define(id, Definition::Node(ours.to_string()).into()),
            change.effects,
        );
        Ok(())
    }

    /// Restores one of the network's definitions from the journal, which lists a node's
    /// store-and-forward queue before that node's other definitions.
    pub(super) fn restore(&self, change: &mut Change<'_>, stored: &StoredQueue<'_>) {
        let known = |name: &str| self.nodes.read().get(name).cloned();
        match stored.definition() {
            Definition::Outbox(name, stream) => {
                if let Ok(name) = name.parse::<NodeName>() {
                    let node = Node::new(change, name.clone(), *stream, Some(stored));
                    self.nodes.write().insert(name, node);
                }
            }
            Definition::Inbox(name, stream) => {
                if let Some(node) = known(name) {
                    *node.inbound.lock() = InboundStream::restored(stored, *stream);
                }
            }
            Definition::Interest(name, interest) => {
                if let Some(node) = known(name) {
                    self.interests.write().insert(
                        change.router,
                        &node,
                        interest.clone(),
                        stored.id,
                    );
                }
            }
            _ => {}
        }
    }

    pub(super) fn add_expected_nodes(&self, change: &mut Change<'_>) {
        for name in self.settings.expected.iter().filter(|name| **name != self.settings.name) {
            self.node(change, name);
        }
    }

    pub(super) fn expire_absent_nodes(&self, change: &mut Change<'_>) {
        let now = change.effects.now;
        for node in self.all() {
            let mut interests = self.interests.write();
            let link_state = node.link_state.lock();
            if link_state.link.is_none()
                && now.monotonic.since(link_state.since.monotonic) >= ABSENCE_TIMEOUT
            {
                interests.retain(change.router, &node, change.effects, |interest| interest.durable);
            }
        }
    }

    pub(super) fn forget_node(
        &self,
        change: &mut Change<'_>,
        name: &str,
    ) -> Result<usize, Refusal> {
        let router = change.router;
        let node = self.nodes.read().get(name).cloned().ok_or_else(|| unknown_node(name))?;
        // This lock must not be taken under the locks below, because a closing link takes those
        // while it holds this one.
        let mut inbound = node.inbound.lock().store();
        let (mut interests, mut nodes) = (self.interests.write(), self.nodes.write());
        nodes
            .get(name)
            .filter(|known| Arc::ptr_eq(known, &node))
            .ok_or_else(|| unknown_node(name))?;
        let mut link_state = node.link_state.lock();
        if link_state.link.is_some() {
            return Err(Condition::Locked.because(format!("the node {name:?} is linked")));
        }
        link_state.is_forgotten = true;
        nodes.remove(name);
        interests.retain(router, &node, change.effects, |_| false);
        inbound.delete(change.effects);
        let reason = format!("the node {name:?} was forgotten");
        let messages = change.update(&node.forward_queue, |state, effects| {
            let messages = state.depth();
            state.dead_letter_all(&reason, effects);
            state.close(Condition::Gone.because(reason), effects);
            router.route_changes.record_general();
            messages
        });
        self.changes.send_replace(());
        Ok(messages)
    }

    /// Records why a connection ended, if it was the last to have the link to some node.
    pub(super) fn record_link_end(&self, connection: u64, reason: &str, now: Timestamp) {
        for node in self.all() {
            let mut link_state = node.link_state.lock();
            if link_state.connection == Some(connection) {
                link_state.last_error = Some(LinkError::new(reason, now));
            }
        }
    }

    pub(super) fn reports(&self) -> Vec<NodeReport> {
        let report = |node: Arc<Node>| {
            let subscriptions = self.interests.read().count(&node);
            let (link_state, forward_queue) = (node.link_state.lock(), node.forward_queue.lock());
            NodeReport {
                name: node.name.clone(),
                link: link_state.link.as_ref().map(|link| link.is_dialled),
                since: link_state.since.wall,
                contact: link_state.contact.clone(),
                waiting: (forward_queue.depth(), forward_queue.bytes()),
                sent: node.sent.get(),
                received: node.received.get(),
                subscriptions,
                last_error: link_state.last_error.clone(),
            }
        };
        self.all().into_iter().map(report).collect()
    }

    pub(super) fn all(&self) -> Vec<Arc<Node>> {
        self.nodes.read().values().cloned().collect()
    }
}
