//! The network of brokers: this broker as one node of several, each of which has a link to every
//! other. See `docs/network.md`.
//!
//! ```text
//!   queue ──proxy──┐                                               ┌──> queue
//!   topic ─interest┼──> store-and-forward ──link──> receiver ──────┼──> subscriptions
//!   name@node ─────┘    queue                       (on the peer)  └──> temporary destination
//! ```
//!
//! A node has a strictly ordered store-and-forward queue for each peer. A message moves into that
//! queue in one journal record, and from then on belongs to the peer. The peer journals the last
//! sequence number together with the messages, so it recognises a message that is sent again.
//!
//! A *proxy* is a fallback consumer that stands for the peer's consumers of a queue. An *interest*
//! stands for the peer's subscriptions to a topic.

mod demand;
mod forwarder;
mod interests;
mod interface;
mod link;
mod names;
mod nodes;
mod receiver;
#[cfg(test)]
mod tests;
mod wildcards;
mod wire;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ferrymq_jms::{ConsumerId, Conversion, Limits, MessageId, Refusal, Selector};
use ferrymq_store::QueueId;
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use self::interests::Interests;
pub(crate) use self::interface::Network;
pub use self::link::DialledNodeName;
pub(crate) use self::link::PeerLink;
pub use self::names::NodeName;
use self::nodes::Node;
pub use self::nodes::{LinkError, NodeReport};
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::queue::Queue;

/// The settings of this broker as a node.
#[derive(Clone)]
pub struct NodeSettings {
    /// This node's name, which must be unique in the network.
    pub name: NodeName,
    /// The nodes that clients may address before those nodes have ever connected.
    pub expected: Vec<NodeName>,
    /// The host at which other nodes dial this one. Without it, they use the address that this
    /// node's links come from.
    pub host: Option<String>,
    /// The port at which other nodes dial this one.
    pub port: u16,
}

/// The address at which a node can be dialled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeAddress {
    /// A host name or IP address.
    pub host: String,
    /// A TCP port.
    pub port: u16,
}

/// The high bits of the serials in one node's message ids. They keep the ids of different nodes
/// apart.
#[derive(Clone, Copy)]
struct NodeIdPrefix(u64);

/// The state of a broker that is a node. Its locks are taken after those of the queue and
/// subscription registries, and before those of queues.
pub(crate) struct Mesh {
    settings: NodeSettings,
    /// A random number that distinguishes this process from another with the same node name.
    instance: u64,
    nodes: RwLock<BTreeMap<NodeName, Arc<Node>>>,
    interests: RwLock<Interests>,
    /// One notifier for each established link. This lock is taken last.
    notifiers: Mutex<Vec<Arc<LinkNotifier>>>,
    /// Why this node last refused a link that another broker had dialled. This lock is taken last.
    last_refusal: Mutex<Option<LinkError>>,
    /// Marked whenever a node or a link is added or removed.
    changes: watch::Sender<()>,
}

/// Passes notifications to a link, and wakes its connection.
struct LinkNotifier {
    mailbox: Arc<Mailbox>,
    pending: Mutex<Notifications>,
}

/// What a link has yet to act on.
#[derive(Default)]
struct Notifications {
    /// Queues whose demand may have changed, and subscriptions that were created or deleted.
    queues: HashMap<QueueId, Arc<Queue>>,
    /// Whether a link to any node has been established.
    has_new_link: bool,
    /// Whether a consumer of a queue wildcard has come or gone, or the policies have changed.
    have_patterns_changed: bool,
    /// Whether another link to the same node has replaced this one.
    is_replaced: bool,
}

impl NodeIdPrefix {
    fn of(name: &NodeName) -> Self {
        Self((xxhash_rust::xxh3::xxh3_64(name.as_str().as_bytes()) >> 42) + 1)
    }

    fn first_serial(self) -> u64 {
        self.0 << MessageId::NODE_SHIFT
    }

    /// Returns whether a message was first sent to another node. A message from before this broker
    /// became a node counts as local.
    fn is_foreign(self, id: MessageId) -> bool {
        ![0, self.0].contains(&id.node())
    }
}

impl Mesh {
    fn new(settings: NodeSettings) -> Self {
        let (nodes, interests, notifiers, last_refusal) = Default::default();
        let changes = watch::Sender::new(());
        Self {
            settings,
            instance: rand::random(),
            nodes,
            interests,
            notifiers,
            last_refusal,
            changes,
        }
    }

    fn id_prefix(&self) -> NodeIdPrefix {
        NodeIdPrefix::of(&self.settings.name)
    }

    /// Tells every link to advertise the demand of a queue again.
    fn notify_queue_changed(&self, queue: &Arc<Queue>, effects: &mut Effects) {
        self.notify_all(effects, |pending| _ = pending.queues.insert(queue.id, Arc::clone(queue)));
    }

    fn notify_all(&self, effects: &mut Effects, update: impl Fn(&mut Notifications)) {
        self.notifiers.lock().iter().for_each(|notifier| notifier.notify(effects, &update));
    }
}

impl LinkNotifier {
    /// No consumer has this id, so posting it to a mailbox only wakes the connection.
    const WAKE_UP_ID: ConsumerId = ConsumerId(u64::MAX);

    fn notify(&self, effects: &mut Effects, update: impl FnOnce(&mut Notifications)) {
        let mut pending = self.pending.lock();
        let was_empty = pending.queues.is_empty() && !pending.has_new_link;
        update(&mut pending);
        if was_empty || pending.is_replaced {
            effects.wakers.extend(self.mailbox.post(Self::WAKE_UP_ID));
        }
    }
}

impl fmt::Display for NodeAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Parses the selector that a peer sent as a [`SelectorKey`](crate::queue::SelectorKey).
fn parse_selector(
    key: Option<&(Box<str>, bool)>,
    limits: &Limits,
) -> Result<Option<Selector>, Refusal> {
    let Some((text, converts)) = key else { return Ok(None) };
    let conversion = if *converts { Conversion::AllStrings } else { Conversion::Untyped };
    Selector::parse(text, conversion, limits)
}
