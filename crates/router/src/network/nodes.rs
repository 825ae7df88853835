//! The other nodes that this one knows, linked or not.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Condition, ConsumerId, Refusal, Timestamp};
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::warn;

use super::inbox::Inbox;
use super::{LinkNotifier, Network, NodeAddress, NodeName};
use crate::effects::Effects;
use crate::queue::{Queue, Role};
use crate::{Counter, Router};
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

impl Router {
    /// The node of that name, which from now on is known.
    pub(super) fn node(
        &self,
        network: &Network,
        name: &NodeName,
        effects: &mut Effects,
    ) -> Arc<Node> {
        let mut nodes = network.nodes.write();
        let node = nodes.entry(name.clone()).or_insert_with(|| {
            network.changes.send_replace(());
            self.new_node(name.clone(), rand::random(), None, effects)
        });
        Arc::clone(node)
    }

    fn new_node(
        &self,
        name: NodeName,
        stream: u64,
        stored: Option<&StoredQueue<'_>>,
        effects: &mut Effects,
    ) -> Arc<Node> {
        let id = stored.map_or_else(|| self.ids.add(1), |stored| stored.id);
        let outbox = self.new_queue(id, Role::Outbox(name.clone(), stream), effects.now);
        let mut state = outbox.lock();
        state.open_outbox(stored, self.epoch, effects);
        self.unlock(&[&outbox], [state], effects);
        let presence = Mutex::new(LinkState {
            link: None,
            since: effects.now,
            contact: None,
            is_forgotten: false,
        });
        let (inbox, sent, received) =
            (Inbox::new(self.ids.add(1)).into(), Counter::default(), Counter::default());
        Arc::new(Node { name, outbox, stream, inbox, presence, sent, received })
    }

    /// Notes this node's name in its journal. Other nodes tell repeats by their sender's name, so
    /// under a new one, what was on its way could arrive twice.
    pub(crate) fn sign_journal(
        &self,
        journal: &Writer,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let Some(ours) = self.node_name() else { return Ok(()) };
        let (mut signed, mut waiting) = (None, 0);
        for stored in journal.queues() {
            match stored.definition() {
                Definition::Node(name) => signed = Some((stored.id, name.clone())),
                Definition::Outbox(..) => waiting += stored.len(),
                _ => {}
            }
        }
        let id = match signed {
            None => self.ids.add(1),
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
        self.record(QueueOp::Define(id, Definition::Node(ours.to_string()).into()), effects);
        Ok(())
    }

    /// Takes back one of the network's accounts. A node's outbox comes before its others.
    pub(crate) fn restore_abroad(&self, stored: &StoredQueue<'_>, effects: &mut Effects) {
        let Some(network) = &self.network else {
            if let (Definition::Outbox(node, _), messages @ 1..) =
                (stored.definition(), stored.len())
            {
                warn!(node, messages, "messages for another node wait until this is one (--node)");
            }
            return;
        };
        let known = |name: &str| network.nodes.read().get(name).cloned();
        match stored.definition() {
            Definition::Outbox(name, stream) => {
                if let Ok(name) = name.parse::<NodeName>() {
                    let node = self.new_node(name.clone(), *stream, Some(stored), effects);
                    network.nodes.write().insert(name, node);
                }
            }
            Definition::Inbox(name, stream) => {
                if let Some(node) = known(name) {
                    *node.inbox.lock() = Inbox::restored(stored, *stream);
                }
            }
            Definition::Interest(name, interest) => {
                if let Some(node) = known(name) {
                    network.interests.write().insert(self, &node, interest.clone(), stored.id);
                }
            }
            _ => {}
        }
    }

    /// Makes the nodes known that the settings name.
    pub(crate) fn expect_nodes(&self, now: Now) {
        let (Some(network), effects) = (&self.network, &mut Effects::new(now)) else { return };
        for name in network.membership.expected.iter().filter(|it| Some(*it) != self.node_name()) {
            self.node(network, name, effects);
        }
    }

    /// Stops keeping messages for the non-durable subscribers of nodes that have long been away.
    pub fn expire_absent_nodes(&self, now: Now) {
        let (Some(network), effects) = (&self.network, &mut Effects::new(now)) else { return };
        for node in network.all() {
            let mut interests = network.interests.write();
            let presence = node.presence.lock();
            if presence.link.is_none() && now.monotonic.since(presence.since.monotonic) >= GRACE {
                interests.retain(self, &node, effects, |interest| interest.durable);
            }
        }
        self.run_deferred(effects);
    }

    /// Forgets a node that will not come back. What waited for it is dead-lettered, and counted.
    pub(crate) fn forget_node(&self, name: &str, effects: &mut Effects) -> Result<usize, Refusal> {
        let unknown = || Condition::NotFound.because(format!("no node named {name:?} is known"));
        let network = self.network.as_ref().ok_or_else(unknown)?;
        let node = network.nodes.read().get(name).cloned().ok_or_else(unknown)?;
        // Not under the locks below, which a link that is ending takes with its inbox held.
        let mut inbox = node.inbox.lock().stash();
        let (mut interests, mut nodes) = (network.interests.write(), network.nodes.write());
        nodes.get(name).filter(|known| Arc::ptr_eq(known, &node)).ok_or_else(unknown)?;
        let mut presence = node.presence.lock();
        if presence.link.is_some() {
            return Err(Condition::Locked.because(format!("the node {name:?} is linked")));
        }
        presence.is_forgotten = true;
        nodes.remove(name);
        interests.retain(self, &node, effects, |_| false);
        inbox.delete(effects);
        let (mut state, reason) = (node.outbox.lock(), format!("the node {name:?} was forgotten"));
        let (messages, _) = state.outbox_extent();
        state.empty_outbox(&reason, effects);
        self.close(&mut state, Condition::Gone.because(reason), effects);
        self.unlock(&[&node.outbox], [state], effects);
        drop((presence, nodes, interests));
        self.run_deferred(effects);
        network.changes.send_replace(());
        Ok(messages)
    }

    /// The other nodes, by name.
    pub fn nodes(&self) -> Vec<NodeReport> {
        let Some(network) = &self.network else { return Vec::new() };
        let report = |node: Arc<Node>| {
            let subscriptions = network.interests.read().count(&node);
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
        network.all().into_iter().map(report).collect()
    }

    /// Marked whenever a node or a link comes or goes.
    pub fn watch_nodes(&self) -> Option<watch::Receiver<()>> {
        self.network.as_ref().map(|network| network.changes.subscribe())
    }
}

impl Network {
    pub(super) fn all(&self) -> Vec<Arc<Node>> {
        self.nodes.read().values().cloned().collect()
    }
}
