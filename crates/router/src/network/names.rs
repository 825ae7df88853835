//! The names of nodes, and destinations of the form `queue@node`.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use ferrymq_jms::{Condition, Destination, Kind, Refusal};
use serde::Deserialize;

use super::Mesh;
use crate::Router;
use crate::queue::Queue;

const MAX_LENGTH: usize = 63;

/// The name of a node. It has no dot, so a queue that is named like a mail address is never
/// mistaken for a queue on a node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct NodeName(Arc<str>);

impl NodeName {
    /// Returns the name as text.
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

/// Splits `name@node` into its two parts, if a destination is on one particular node.
fn split_node(destination: &Destination) -> Option<(&str, &str)> {
    let (name, node) = destination.name().rsplit_once('@')?;
    let is_on_node =
        destination.kind() != Kind::Topic && !name.is_empty() && NodeName::is_valid(node);
    is_on_node.then_some((name, node))
}

impl Mesh {
    /// Returns the node that a destination names, unless that is this node.
    pub(super) fn other_node<'a>(&self, of: &'a Destination) -> Option<&'a str> {
        let (_, node) = split_node(of)?;
        Some(node).filter(|node| self.settings.name.as_str() != *node)
    }

    pub(super) fn without_node(destination: &Destination) -> Destination {
        match split_node(destination) {
            Some((name, _)) if destination.kind() == Kind::Queue => {
                Destination::new(Kind::Queue, name)
            }
            _ => destination.clone(),
        }
    }

    /// Returns the local name of a destination. Only a temporary destination has this node's name,
    /// which lets a reply find it from any other node.
    pub(super) fn localized(&self, destination: &Destination) -> Destination {
        let (kind, name) = (destination.kind(), destination.name());
        if kind.is_temporary() && split_node(destination).is_none() {
            return Destination::new(kind, format!("{name}@{}", self.settings.name));
        }
        let is_ours = self.other_node(destination).is_none();
        if is_ours { Self::without_node(destination) } else { destination.clone() }
    }

    /// Returns a destination's name without this node's.
    pub(super) fn local_name<'a>(&self, destination: &'a Destination) -> &'a str {
        match split_node(destination) {
            Some((name, node)) if node == self.settings.name.as_str() => name,
            _ => destination.name(),
        }
    }

    pub(super) fn queue_toward(
        &self,
        destination: &Destination,
    ) -> Result<Option<Arc<Queue>>, Refusal> {
        let Some(name) = self.other_node(destination) else { return Ok(None) };
        let is_temporary = destination.kind().is_temporary();
        let refuse = |why: &str| {
            let condition = if is_temporary { Condition::Gone } else { Condition::NotFound };
            Err(condition.because(format!("cannot send to {destination}: {why}")))
        };
        match self.nodes.read().get(name) {
            _ if split_node(&Self::without_node(destination)).is_some() && !is_temporary => {
                refuse("it names more than one node")
            }
            Some(node) => Ok(Some(Arc::clone(&node.forward_queue))),
            None => refuse(&format!("no node named {name:?} is known")),
        }
    }

    /// Refuses a queue that is on another node, unless a local queue had that name before this
    /// broker became a node.
    pub(super) fn check_is_local(
        &self,
        router: &Router,
        queue: &Destination,
    ) -> Result<(), Refusal> {
        match self.other_node(queue).filter(|_| !router.queues.contains(queue)) {
            Some(node) => Err(Condition::Unsupported.because(format!(
                "cannot consume from {queue}: connect to the node {node:?}, or leave out its name"
            ))),
            None => Ok(()),
        }
    }
}

/// Refuses a destination from a peer that a local client could not have sent to on this node.
pub(super) fn check_relayed(router: &Router, name: &Destination) -> Result<(), Refusal> {
    crate::names::check_destination_name(&router.settings.limits(), name.name())?;
    let is_invalid = name.name().is_empty() || name.name().contains(char::is_control);
    let is_elsewhere = router.network.mesh().is_some_and(|mesh| mesh.other_node(name).is_some());
    if is_invalid || name.is_pattern() || is_elsewhere {
        return Err(Condition::Invalid.because(format!("{:?} is not on this node", name.name())));
    }
    Ok(())
}
