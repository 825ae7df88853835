//! What the API, the metrics and the console show of bridges and nodes.

use ferrymq_jms::Refusal;
use serde::Serialize;
use utoipa::ToSchema;

use super::Context;
use ferrymq_router::NodeReport;
use ferrymq_router::manage::Manager;

/// Reports on the connections that the server makes to other brokers.
pub trait LinkStatus: Send + Sync {
    /// Returns every bridge, in the order of the settings.
    fn bridges(&self) -> Vec<BridgeView>;

    /// Returns the peers and nodes that the last dial did not reach.
    fn dial_failures(&self) -> Vec<DialFailure>;
}

/// Every bridge, in the order of the settings.
#[derive(Serialize, ToSchema)]
pub(crate) struct BridgeList {
    pub items: Vec<BridgeView>,
}

/// A bridge. Its counts are since the broker started.
#[derive(Debug, Serialize, ToSchema)]
pub struct BridgeView {
    pub name: String,
    /// `out` or `in`.
    pub direction: &'static str,
    pub local: String,
    /// Without its login.
    pub url: String,
    pub remote: String,
    pub selector: Option<String>,
    pub connected: bool,
    /// Messages that the target has confirmed.
    pub moved: u64,
    /// Messages that the target refused.
    pub dead_lettered: u64,
    /// Messages that were not moved, because they had crossed before.
    pub looped: u64,
    /// Connections that ended, or could not be made.
    pub outages: u64,
    pub last_error: Option<String>,
    pub last_error_at: Option<i64>,
}

/// This node's view of its network.
#[derive(Debug, Serialize, ToSchema)]
pub struct NetworkView {
    /// Its own name, if it is a node.
    pub node: Option<String>,
    pub nodes: Vec<NodeView>,
    /// Those that it dials in vain.
    pub failures: Vec<DialFailure>,
}

/// Another node. Its counts are since this broker started.
#[derive(Debug, Serialize, ToSchema)]
pub struct NodeView {
    pub name: String,
    pub linked: bool,
    /// Whether this node dialled the link.
    pub dialled: bool,
    /// When the link came up or went down, or else when this broker started.
    pub since: i64,
    /// Where it may be dialled, as far as is known.
    pub address: Option<String>,
    /// Messages that are on their way to it.
    pub waiting_messages: usize,
    pub(crate) waiting_bytes: usize,
    /// Messages that it has confirmed.
    pub sent: u64,
    pub received: u64,
    /// How many different subscriptions it has.
    pub subscriptions: usize,
}

/// A peer or node that cannot be linked to.
#[derive(Debug, Serialize, ToSchema)]
pub struct DialFailure {
    pub peer: String,
    pub error: String,
}

/// What came of forgetting a node.
#[derive(Serialize, ToSchema)]
pub(crate) struct Forgotten {
    /// The messages that were waiting for it.
    pub dead_lettered: usize,
}

impl Context {
    pub fn bridges(&self, manager: &Manager) -> Result<Vec<BridgeView>, Refusal> {
        manager.require_admin()?;
        Ok(self.links.bridges())
    }

    pub fn network(&self, manager: &Manager) -> Result<NetworkView, Refusal> {
        manager.require_admin()?;
        Ok(NetworkView {
            node: manager.router().node_name().map(ToString::to_string),
            nodes: manager.router().nodes().into_iter().map(NodeView::from).collect(),
            failures: self.links.dial_failures(),
        })
    }
}

impl From<NodeReport> for NodeView {
    fn from(node: NodeReport) -> Self {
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
        }
    }
}
