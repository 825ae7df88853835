//! The state of bridges and nodes, as the API, the metrics and the console show it.

use ferrymq_router::{LinkError, NodeReport, Router};
use serde::Serialize;
use utoipa::ToSchema;

/// Reports on the connections that the server makes to other brokers.
pub trait LinkStatus: Send + Sync {
    /// Returns every bridge, in the order of the settings, with its backlog in `router`.
    fn bridges(&self, router: &Router) -> Vec<BridgeView>;

    /// Returns the peers and nodes that the last dial did not reach.
    fn dial_failures(&self) -> Vec<DialFailure>;
}

/// All bridges, in the order of the settings.
#[derive(Serialize, ToSchema)]
pub(crate) struct BridgeList {
    pub items: Vec<BridgeView>,
}

/// A bridge. Its counters start at zero when the broker starts.
#[derive(Debug, Serialize, ToSchema)]
pub struct BridgeView {
    /// The name of the bridge.
    pub name: String,
    /// `out` if the bridge moves messages to the remote broker, or `in` if it moves them here.
    pub direction: &'static str,
    /// The address on this broker.
    pub local: String,
    /// The URL of the remote broker, without its credentials.
    pub url: String,
    /// The address on the remote broker.
    pub remote: String,
    /// The selector that a message must match to be moved.
    pub selector: Option<String>,
    /// Whether the bridge is connected to the remote broker.
    pub connected: bool,
    /// For an outbound bridge, the number of messages in its local queue or subscription. The backlog
    /// of an inbound bridge is on the remote broker, and is null.
    pub waiting_messages: Option<usize>,
    /// The total size of those messages.
    pub waiting_bytes: Option<usize>,
    /// The number of messages that the target has confirmed.
    pub moved: u64,
    /// The number of messages that were dead-lettered because the target refused them.
    pub dead_lettered: u64,
    /// The number of messages that were not moved because they had already crossed, and would have
    /// looped.
    pub looped: u64,
    /// The number of connections that ended or could not be established.
    pub outages: u64,
    /// The number of times that the bridge has gone down, however often it then had to dial.
    pub interruptions: u64,
    /// The time at which the bridge went down, or null if it is connected or has not failed yet.
    pub down_since: Option<i64>,
    /// The most recent error.
    pub last_error: Option<String>,
    /// The time of the most recent error.
    pub last_error_at: Option<i64>,
}

/// The network of brokers, as this node sees it.
#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct NetworkView {
    /// The name of this node, or null if the broker is not part of a network.
    pub node: Option<String>,
    pub nodes: Vec<NodeView>,
    /// The peers and nodes that this node dials but cannot reach.
    pub failures: Vec<DialFailure>,
    /// The last link that another broker dialled and this node refused.
    pub last_refused: Option<RefusedLink>,
}

/// A link that this node has refused.
#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct RefusedLink {
    /// The time of the refusal.
    pub at: i64,
    /// The host that dialled, and the reason.
    pub error: String,
}

/// Another node of the network. Its counters start at zero when this broker starts.
#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct NodeView {
    pub name: String,
    /// Whether a link to the node is up.
    pub linked: bool,
    /// Whether this node dialled the link.
    pub dialled: bool,
    /// The time at which the link last came up or went down. If it has done neither, this is the
    /// time at which this broker started.
    pub since: i64,
    /// The address at which the node can be dialled, if it is known.
    pub address: Option<String>,
    /// The number of messages in the store-and-forward queue for the node.
    pub waiting_messages: usize,
    /// The total size of the messages in the store-and-forward queue.
    pub waiting_bytes: usize,
    /// The number of messages that the node has confirmed.
    pub sent: u64,
    /// The number of messages that were received from the node.
    pub received: u64,
    /// The number of distinct subscriptions that the node has.
    pub subscriptions: usize,
    /// Why a link to the node last ended, whichever node had dialled it.
    pub last_error: Option<String>,
    /// The time of that error.
    pub last_error_at: Option<i64>,
}

/// A peer or node to which no link could be established.
#[derive(Debug, Serialize, ToSchema)]
pub struct DialFailure {
    /// The peer or node that was dialled.
    pub peer: String,
    /// The reason why the last attempt failed.
    pub error: String,
}

/// The result of forgetting a node.
#[derive(Serialize, ToSchema)]
pub(crate) struct Forgotten {
    /// The number of messages that were waiting for the node, and are now dead-lettered.
    pub dead_lettered: usize,
}

impl From<LinkError> for RefusedLink {
    fn from(LinkError { at, reason }: LinkError) -> Self {
        Self { at: at.millis(), error: reason }
    }
}

impl From<NodeReport> for NodeView {
    fn from(node: NodeReport) -> Self {
        let (last_error, last_error_at) =
            node.last_error.map(|error| (error.reason, error.at.millis())).unzip();
        Self {
            name: node.name.to_string(),
            linked: node.link.is_some(),
            dialled: node.link == Some(true),
            since: node.since.millis(),
            address: node.contact.map(|contact| contact.to_string()),
            waiting_messages: node.waiting.0,
            waiting_bytes: node.waiting.1,
            sent: node.sent,
            received: node.received,
            subscriptions: node.subscriptions,
            last_error,
            last_error_at,
        }
    }
}
