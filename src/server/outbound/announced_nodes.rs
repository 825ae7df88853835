//! Dials the nodes that announce themselves by multicast.
//!
//! Anyone can forge an announcement, and a link gives the other node this node's login and its
//! messages. An announcement therefore only suggests where to dial, and [`Trust`] decides who is
//! linked. Nothing is kept of it but one of a fixed number of attempts, and no name in it is looked
//! up.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::Condition;
use ferrymq_net::{Announcement, HostPort, Protocol, Url};
use ferrymq_router::{DialledNodeName, NodeName};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::peers::PeerDialer;
use crate::config::Config;

/// What a node puts before its name, to tell it apart from brokers that are not nodes.
pub(super) const NODE_PREFIX: &str = "ferrymq-node-";

/// The limits on attempts and the links that they have made, in all and for one machine.
const MAX_ATTEMPTS: usize = 128;
const MAX_ATTEMPTS_PER_MACHINE: usize = 16;
/// How long an attempt that has ended keeps its place, which limits the rate of attempts.
const RETRY_DELAY: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Why an announced node may be given this node's messages.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    /// It presents a certificate from the authority in the network's settings. The system's
    /// authorities would not do, because they certify anyone.
    Certificate,
    /// This node has no users, login or certificate, so whoever can connect to it can already link
    /// to it. If it listens only on loopback, that holds only for this machine.
    Open { is_loopback_only: bool },
}

#[derive(Clone)]
pub(super) struct AnnouncedNodes {
    dialer: PeerDialer,
    trust: Trust,
    attempts: Arc<Mutex<Attempts>>,
}

#[derive(Default)]
struct Attempts {
    addresses: HashSet<SocketAddr>,
    last_warning: Option<Instant>,
}

impl AnnouncedNodes {
    /// Returns `None` if the broker is not a node, or could not tell other nodes from strangers.
    pub(super) fn new(config: &Config, dialer: PeerDialer) -> Option<Self> {
        config.network.node.as_ref()?;
        let is_secured = dialer.shared.acceptor.authenticator.has_users()
            || dialer.peers.login.is_some()
            || dialer.peers.urls.iter().any(|url| url.tls)
            || config.tls.certificate.is_some();
        let trust = if config.network.tls.ca.is_some() {
            Trust::Certificate
        } else if is_secured {
            warn!(
                "this node announces itself, but does not dial the nodes that it hears, because it \
                 cannot tell them from strangers; name their authority in `tls.ca` of [network]"
            );
            return None;
        } else {
            let is_loopback_only = config.listening.iter().all(|at| at.ip().is_loopback());
            Trust::Open { is_loopback_only }
        };
        Some(Self { dialer, trust, attempts: Arc::default() })
    }

    /// Starts to dial the node that has sent `announcement` from `source`, if it is not linked.
    pub(super) fn consider(&self, announcement: Announcement, source: IpAddr, is_local: bool) {
        let Announcement { broker, address: HostPort { host, port }, .. } = announcement;
        let name = broker.strip_prefix(NODE_PREFIX).and_then(|name| name.parse().ok());
        let Some(name) = name.filter(|name| self.wants(name, is_local)) else { return };
        // Only the machine that has sent the datagram is dialled. The announced host is the name
        // that its certificate must have.
        let loopback = host.parse().ok().filter(|ip: &IpAddr| is_local && ip.is_loopback());
        let address = SocketAddr::new(loopback.unwrap_or(source), port);
        if self.attempts.lock().begin(address) {
            let (tls, login) = (self.trust == Trust::Certificate, self.dialer.peers.login.clone());
            let url = Url { protocol: Protocol::Amqp, tls, login, host, port, websocket: None };
            self.dialer.shared.tasks.spawn(self.clone().run_attempt(name, url, address));
        }
    }

    fn wants(&self, name: &NodeName, is_local: bool) -> bool {
        let shared = &self.dialer.shared;
        let may_trust = match self.trust {
            Trust::Certificate => true,
            Trust::Open { is_loopback_only } => {
                (is_local || !is_loopback_only) && !shared.acceptor.authenticator.has_users()
            }
        };
        may_trust && shared.router.node_name() != Some(name) && !self.dialer.is_linked(name)
    }

    async fn run_attempt(self, name: NodeName, url: Url, address: SocketAddr) {
        let label = format!("the announced node {name} at {address}");
        if let Some(error) = self.link(&name, &url, address).await {
            if self.attempts.lock().may_warn() {
                warn!("no link to {label}: {error}; such errors are logged once a minute");
            }
            self.dialer.peers.errors.lock().insert(label.clone(), error);
        }
        self.dialer.shared.stopping.run_until_cancelled(sleep(RETRY_DELAY)).await;
        self.dialer.peers.errors.lock().remove(&label);
        self.attempts.lock().addresses.remove(&address);
    }

    /// Dials the node and runs the link until it ends. Returns the error, if there was one.
    async fn link(&self, name: &NodeName, url: &Url, address: SocketAddr) -> Option<String> {
        let (dialer, shared) = (&self.dialer, &self.dialer.shared);
        shared.stopping.run_until_cancelled(dialer.break_tie(name)).await?;
        if dialer.is_linked(name) {
            return None;
        }
        let (dialled_name, users) = (DialledNodeName::default(), &shared.acceptor.authenticator);
        let why = tokio::select! {
            why = dialer.dial_url(url, Some(address), &dialled_name) => why?,
            () = users.wait_for_users(), if self.trust != Trust::Certificate => {
                return Some("this node now has users, and the other is not authenticated".into());
            }
        };
        (why.condition != Condition::TakenOver).then_some(why.reason)
    }
}

impl Attempts {
    /// Takes a place for an attempt, unless the address already has one or a limit is reached.
    fn begin(&mut self, address: SocketAddr) -> bool {
        let on_machine = self.addresses.iter().filter(|other| other.ip() == address.ip()).count();
        self.addresses.len() < MAX_ATTEMPTS
            && on_machine < MAX_ATTEMPTS_PER_MACHINE
            && self.addresses.insert(address)
    }

    fn may_warn(&mut self) -> bool {
        let is_due = self.last_warning.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL);
        if is_due {
            self.last_warning = Some(Instant::now());
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_are_limited_for_each_address_for_each_machine_and_in_all() {
        let mut attempts = Attempts::default();
        let mut begin = |machine, port| attempts.begin(([10, 0, 0, machine], port).into());
        assert!(begin(0, 0) && !begin(0, 0));
        assert_eq!((1..1000).filter(|&port| begin(0, port)).count(), MAX_ATTEMPTS_PER_MACHINE - 1);
        let others = (1..=255).filter(|&machine| begin(machine, 1)).count();
        assert_eq!(others, MAX_ATTEMPTS - MAX_ATTEMPTS_PER_MACHINE);
    }
}
