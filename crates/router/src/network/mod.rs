//! This broker as one node of several, each linked to every other. See `docs/network.md`.
//!
//! ```text
//!   queue ──proxy──┐                                         ┌──> queue
//!   topic ─interest┼──> outbox ──link, by number──> inbox ───┼──> the subscriptions there
//!   name@node ─────┘                                         └──> temporary destination
//! ```
//!
//! A message leaves its queue for the other node's outbox in one journal record, and from then on
//! belongs to that node. The inbox records the last number with the messages, so a repeat is known.

mod demand;
mod inbox;
mod interests;
mod interface;
mod link;
mod names;
mod nodes;
mod supply;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ferrymq_jms::{ConsumerId, Conversion, Limits, MessageId, Refusal, Selector};
use foldhash::HashMap;
use interests::Interests;
pub(crate) use interface::Network;
pub use link::DialledNodeName;
pub(super) use link::Link;
pub use names::NodeName;
use nodes::Node;
pub use nodes::NodeReport;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::effects::Effects;
use super::mailbox::Mailbox;
use super::queue::Queue;
use ferrymq_store::QueueId;

/// What the operator decides about this node.
#[derive(Clone)]
pub struct NodeSettings {
    pub name: NodeName,
    /// Nodes that may be addressed before they were ever met.
    pub expected: Vec<NodeName>,
    /// Where others may dial it. Without a host, that is wherever they see it.
    pub host: Option<String>,
    pub port: u16,
}

/// Where a node may be dialled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeAddress {
    pub host: String,
    pub port: u16,
}

/// The high bits of the serials that one node gives its messages, which keep ids apart.
#[derive(Clone, Copy)]
pub(super) struct NodeIdPrefix(u64);

/// Its locks come after those of the maps of names, and before those of queues.
pub(crate) struct Mesh {
    membership: NodeSettings,
    instance: u64,
    nodes: RwLock<BTreeMap<NodeName, Arc<Node>>>,
    interests: RwLock<Interests>,
    /// One for each link. This lock comes last.
    bells: Mutex<Vec<Arc<LinkNotifier>>>,
    /// Marked when a node or a link comes or goes.
    changes: watch::Sender<()>,
}

/// How the router reaches a link.
struct LinkNotifier {
    mailbox: Arc<Mailbox>,
    news: Mutex<News>,
}

#[derive(Default)]
struct News {
    /// Queues whose consumers may want more or less, and subscriptions that came or went.
    queues: HashMap<QueueId, Arc<Queue>>,
    /// Another link came up.
    has_company: bool,
    /// Another link to the same node has taken its place.
    is_replaced: bool,
}

impl NodeIdPrefix {
    fn of(name: &NodeName) -> Self {
        Self((xxhash_rust::xxh3::xxh3_64(name.as_str().as_bytes()) >> 42) + 1)
    }

    pub(super) fn first_serial(self) -> u64 {
        self.0 << MessageId::NODE_SHIFT
    }

    /// Whether another node took the message in. One from before there was a network is ours.
    pub(super) fn is_foreign(self, id: MessageId) -> bool {
        ![0, self.0].contains(&id.node())
    }
}

impl Mesh {
    fn new(membership: NodeSettings) -> Self {
        let (nodes, interests, bells) = Default::default();
        let changes = watch::Sender::new(());
        Self { membership, instance: rand::random(), nodes, interests, bells, changes }
    }

    fn home(&self) -> NodeIdPrefix {
        NodeIdPrefix::of(&self.membership.name)
    }

    /// Has every link look at a queue.
    fn stir(&self, queue: &Arc<Queue>, effects: &mut Effects) {
        self.ring_all(effects, |news| _ = news.queues.insert(queue.id, Arc::clone(queue)));
    }

    fn ring_all(&self, effects: &mut Effects, tell: impl Fn(&mut News)) {
        self.bells.lock().iter().for_each(|bell| bell.ring(effects, &tell));
    }
}

impl LinkNotifier {
    /// No consumer has this id, so it only wakes the link.
    const NOBODY: ConsumerId = ConsumerId(u64::MAX);

    fn ring(&self, effects: &mut Effects, tell: impl FnOnce(&mut News)) {
        let mut news = self.news.lock();
        let was_quiet = news.queues.is_empty() && !news.has_company;
        tell(&mut news);
        if was_quiet || news.is_replaced {
            effects.wakers.extend(self.mailbox.post(Self::NOBODY));
        }
    }
}

impl fmt::Display for NodeAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// A selector's text, and whether it converts all strings.
pub(super) fn selector_key(selector: &Selector) -> (Box<str>, bool) {
    (selector.text().into(), selector.conversion() == Conversion::AllStrings)
}

fn selector_of(
    key: Option<&(Box<str>, bool)>,
    limits: &Limits,
) -> Result<Option<Selector>, Refusal> {
    let Some((text, converts)) = key else { return Ok(None) };
    let conversion = if *converts { Conversion::AllStrings } else { Conversion::Untyped };
    Selector::parse(text, conversion, limits)
}
