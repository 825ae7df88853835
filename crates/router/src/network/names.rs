//! The names of nodes, and `queue@node`.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use ferrymq_jms::{Condition, Destination, Kind, Refusal};
use serde::Deserialize;

use crate::Router;
use crate::queue::Queue;

const MAX_LENGTH: usize = 63;

/// It has no dot, so a queue named like a mail address is never taken for one on a node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct NodeName(Arc<str>);

impl NodeName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn is_valid(text: &str) -> bool {
        (1..=MAX_LENGTH).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    }
}

impl FromStr for NodeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::is_valid(text).then(|| Self(text.into())).ok_or_else(|| {
            format!("expected a node's name: 1 to {MAX_LENGTH} letters, digits, - and _")
        })
    }
}

impl TryFrom<String> for NodeName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Borrow<str> for NodeName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Router {
    /// The name before the `@` and the node after it, if a destination is on one node of a network.
    fn split_node<'a>(&self, destination: &'a Destination) -> Option<(&'a str, &'a str)> {
        self.network.as_ref().filter(|_| destination.kind() != Kind::Topic)?;
        let (name, node) = destination.name().rsplit_once('@')?;
        (!name.is_empty() && NodeName::is_valid(node)).then_some((name, node))
    }

    /// The other node that a destination is on, if it names one.
    pub(crate) fn other_node<'a>(&self, of: &'a Destination) -> Option<&'a str> {
        let (_, node) = self.split_node(of)?;
        Some(node).filter(|node| self.node_name().is_some_and(|ours| ours.as_str() != *node))
    }

    /// The queue that `queue@node` is on that node, which is what permissions and policies name.
    pub(crate) fn without_node(&self, destination: &Destination) -> Destination {
        match self.split_node(destination) {
            Some((name, _)) if destination.kind() == Kind::Queue => {
                Destination::new(Kind::Queue, name)
            }
            _ => destination.clone(),
        }
    }

    /// What a destination is called here. Only a temporary one keeps this node's name.
    pub(crate) fn localized(&self, destination: &Destination) -> Destination {
        let is_ours = self.other_node(destination).is_none();
        if is_ours { self.without_node(destination) } else { destination.clone() }
    }

    /// The outbox that leads to a destination, if that is on another node.
    pub(crate) fn outbox_to(
        &self,
        destination: &Destination,
    ) -> Result<Option<Arc<Queue>>, Refusal> {
        let (Some(network), Some(name)) = (&self.network, self.other_node(destination)) else {
            return Ok(None);
        };
        let is_temporary = destination.kind().is_temporary();
        let refuse = |why: &str| {
            let condition = if is_temporary { Condition::Gone } else { Condition::NotFound };
            Err(condition.because(format!("cannot send to {destination}: {why}")))
        };
        match network.nodes.read().get(name) {
            _ if self.split_node(&self.without_node(destination)).is_some() && !is_temporary => {
                refuse("it names more than one node")
            }
            Some(node) => Ok(Some(Arc::clone(&node.outbox))),
            None => refuse(&format!("no node named {name:?} is known")),
        }
    }

    /// Refuses a queue that is on another node, unless one here had that name before the network.
    pub(crate) fn check_is_here(&self, queue: &Destination) -> Result<(), Refusal> {
        match self.other_node(queue).filter(|_| !self.queues.contains_key(queue)) {
            Some(node) => Err(Condition::Unsupported.because(format!(
                "cannot consume from {queue}: connect to the node {node:?}, or leave out its name"
            ))),
            None => Ok(()),
        }
    }

    /// This node's name, if it is one.
    pub fn node_name(&self) -> Option<&NodeName> {
        self.network.as_ref().map(|network| &network.membership.name)
    }
}
