//! A session whose peer is another node.

use std::net::IpAddr;

use ferrymq_jms::{CloseReason, Condition, Refusal};

use super::ClientSession;
use crate::network::{DialledNodeName, PeerLink};

impl ClientSession {
    /// Makes the session a link to another node, whose connection comes from `peer_address`. If this
    /// node dialled, `dialled` receives the other node's name.
    pub fn link_to_node(
        &mut self,
        peer_address: Option<IpAddr>,
        dialled: Option<DialledNodeName>,
    ) -> Result<(), Refusal> {
        let (router, now) = (&self.context.router, self.now().wall);
        let host = peer_address.map(|ip| ip.to_canonical().to_string()).unwrap_or_default();
        // A node sends and receives every user's messages, under those users' names.
        if self.context.identity.user()?.is_some_and(|user| !(user.is_trusted() && user.is_admin()))
        {
            let reason = "a node's user needs the permissions trusted and admin";
            router.network.record_refused_link(&host, reason, now);
            return Err(Condition::Forbidden.because(reason));
        }
        let link = PeerLink::new(router, self.consumers.mailbox(), host, dialled)?;
        self.peer_link = Some(link.into());
        Ok(())
    }

    /// Records for operators why the connection has ended, if it was a link to another node.
    pub fn record_link_end(&self, reason: &CloseReason) {
        let text = match reason {
            // Another link serves the two nodes.
            CloseReason::Refused(why) if why.condition == Condition::TakenOver => return,
            _ if self.context.router.node_name().is_none() => return,
            other => other.to_string().replace("the client", "the other node"),
        };
        self.context.router.network.record_link_end(self.id(), &text, self.now().wall);
    }
}
