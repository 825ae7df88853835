//! The other nodes that this one knows, linked or not.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Condition, ConsumerId, Refusal, Timestamp};
use parking_lot::Mutex;
use tracing::warn;

use super::inbox::Inbox;
use super::interests::record;
use super::{LinkNotifier, Mesh, NodeAddress, NodeName};
use crate::change::Change;
use crate::counters::Counter;
use crate::queue::{Queue, Role};
use ferrymq_store::{Definition, QueueOp, StoredQueue, Writer};
use ferrymq_system::clock::Now;

/// How long what is published is kept for the non-durable subscribers of a node that is away.
const GRACE: Duration = Duration::from_secs(60);

pub(super) struct Node {
    pub(super) name: NodeName,
    pub(super) outbox: Arc<Queue>,
    /// Names the numbering of the outbox.
    pub(super) stream: u64,
    pub(super) inbox: Mutex<Inbox>,
    pub(super) presence: Mutex<LinkState>,
    pub(super) sent: Counter,
    pub(super) received: Counter,
}

pub(super) struct LinkState {
    pub(super) link: Option<Attachment>,
    /// When its link came up or went down, or else when this broker started.
    pub(super) since: Now,
    pub(super) contact: Option<NodeAddress>,
    is_forgotten: bool,
}

/// The link that serves a node.
pub(super) struct Attachment {
    pub(super) bell: Arc<LinkNotifier>,
    pub(super) consumer: ConsumerId,
    pub(super) instance: u64,
    pub(super) is_dialled: bool,
}

/// Another node, as the operator sees it.
pub struct NodeReport {
    pub name: NodeName,
    /// Whether this node dialled the link, if there is one.
    pub link: Option<bool>,
    pub since: Timestamp,
    pub contact: Option<NodeAddress>,
    /// Messages in its outbox, and their size.
    pub waiting: (usize, usize),
    /// Messages that it has confirmed, and that it has sent here, since this broker started.
    pub sent: u64,
    pub received: u64,
    /// How many different subscriptions it has.
    pub subscriptions: usize,
}

impl LinkState {
    pub(super) fn check_known(&self) -> Result<(), Refusal> {
        (!self.is_forgotten)
            .then_some(())
            .ok_or_else(|| Condition::Gone.because("it was forgotten"))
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
        let outbox = change.new_queue(id, Role::Outbox(name.clone(), stream));
        change.update(&outbox, |state, effects| state.open_outbox(stored, ids.epoch(), effects));
        let presence = Mutex::new(LinkState {
            link: None,
            since: change.effects.now,
            contact: None,
            is_forgotten: false,
        });
        let (inbox, sent, received) =
            (Inbox::new(ids.next()).into(), Counter::default(), Counter::default());
        Arc::new(Self { name, outbox, stream, inbox, presence, sent, received })
    }
}

impl Mesh {
    /// The node of that name, which from now on is known.
    pub(super) fn node(&self, change: &mut Change<'_>, name: &NodeName) -> Arc<Node> {
        let mut nodes = self.nodes.write();
        let node = nodes.entry(name.clone()).or_insert_with(|| {
            self.changes.send_replace(());
            Node::new(change, name.clone(), rand::random(), None)
        });
        Arc::clone(node)
    }

    /// Notes this node's name in its journal. Other nodes tell repeats by their sender's name, so
    /// under a new one, what was on its way could arrive twice.
    pub(super) fn sign_journal(
        &self,
        change: &mut Change<'_>,
        journal: &Writer,
    ) -> Result<(), Refusal> {
        let ours = &self.membership.name;
        let (mut signed, mut waiting) = (None, 0);
        for stored in journal.queues() {
            match stored.definition() {
                Definition::Node(name) => signed = Some((stored.id, name.clone())),
                Definition::Outbox(..) => waiting += stored.len(),
                _ => {}
            }
        }
        let id = match signed {
            None => change.router.ids.next(),
            Some((_, name)) if name == ours.as_str() => return Ok(()),
            Some((_, name)) if waiting > 0 => {
                return Err(Condition::Locked.because(format!(
                    "it is that of the node {name}, and has messages for other nodes, which could \
                     arrive twice from {ours}; keep --node {name} until they have left"
                )));
            }
            Some((id, name)) => {
                warn!("this node was {name}, which the others should now be told to forget");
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

    /// Takes back one of the network's accounts. A node's outbox comes before its others.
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
                    *node.inbox.lock() = Inbox::restored(stored, *stream);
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

    pub(super) fn expect_nodes(&self, change: &mut Change<'_>) {
        for name in self.membership.expected.iter().filter(|name| **name != self.membership.name) {
            self.node(change, name);
        }
    }

    pub(super) fn expire_absent_nodes(&self, change: &mut Change<'_>) {
        let now = change.effects.now;
        for node in self.all() {
            let mut interests = self.interests.write();
            let presence = node.presence.lock();
            if presence.link.is_none() && now.monotonic.since(presence.since.monotonic) >= GRACE {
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
        // Not under the locks below, which a link that is ending takes with its inbox held.
        let mut inbox = node.inbox.lock().stash();
        let (mut interests, mut nodes) = (self.interests.write(), self.nodes.write());
        nodes
            .get(name)
            .filter(|known| Arc::ptr_eq(known, &node))
            .ok_or_else(|| unknown_node(name))?;
        let mut presence = node.presence.lock();
        if presence.link.is_some() {
            return Err(Condition::Locked.because(format!("the node {name:?} is linked")));
        }
        presence.is_forgotten = true;
        nodes.remove(name);
        interests.retain(router, &node, change.effects, |_| false);
        inbox.delete(change.effects);
        let reason = format!("the node {name:?} was forgotten");
        let messages = change.update(&node.outbox, |state, effects| {
            let (messages, _) = state.outbox_extent();
            state.empty_outbox(&reason, effects);
            state.close(Condition::Gone.because(reason), effects);
            router.route_generation.add(1);
            messages
        });
        self.changes.send_replace(());
        Ok(messages)
    }

    pub(super) fn reports(&self) -> Vec<NodeReport> {
        let report = |node: Arc<Node>| {
            let subscriptions = self.interests.read().count(&node);
            let (presence, outbox) = (node.presence.lock(), node.outbox.lock());
            NodeReport {
                name: node.name.clone(),
                link: presence.link.as_ref().map(|link| link.is_dialled),
                since: presence.since.wall,
                contact: presence.contact.clone(),
                waiting: (outbox.outbox_extent().0, outbox.bytes()),
                sent: node.sent.get(),
                received: node.received.get(),
                subscriptions,
            }
        };
        self.all().into_iter().map(report).collect()
    }

    pub(super) fn all(&self) -> Vec<Arc<Node>> {
        self.nodes.read().values().cloned().collect()
    }
}
