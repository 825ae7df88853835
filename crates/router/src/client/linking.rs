//! A connection that leads to another broker: a bridge, or a link between nodes.

use std::net::IpAddr;

use ferrymq_jms::{Condition, Refusal};

use super::ClientSession;
use crate::network::{DialledNodeName, Link};

impl ClientSession {
    /// Its sends wait for room as long as it takes, since a refusal would dead-letter them. Its
    /// subscription belongs to no user.
    pub fn act_as_bridge(&mut self) {
        self.is_bridge = true;
    }

    /// Makes it a link to the node at `seen_at`. It has a `meeting` if this node dialled.
    pub fn link_to_node(
        &mut self,
        seen_at: Option<IpAddr>,
        meeting: Option<DialledNodeName>,
    ) -> Result<(), Refusal> {
        // A node sends and takes every user's messages, under their names.
        if self.user().is_some_and(|user| !(user.is_trusted() && user.is_admin())) {
            let reason = "a node's user needs the permissions trusted and admin";
            return Err(Condition::Forbidden.because(reason));
        }
        let seen_at = seen_at.map(|ip| ip.to_canonical().to_string()).unwrap_or_default();
        self.link = Some(Link::new(&self.router, &self.mailbox, seen_at, meeting)?.into());
        Ok(())
    }
}
