//! Dials this node's configured peers, and the nodes that it discovers, whenever they are not
//! linked.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferrymq_jms::{Condition, Refusal};
use ferrymq_net::Url;
use ferrymq_router::{ClientKind, Principal};
use ferrymq_router::{DialledNodeName, NodeAddress, NodeName, NodeReport};
use ferrymq_system::clock;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::{BackOff, STABLE_AFTER, Shared, run_connection};
use crate::links::Peers;

const LOOKUP_INTERVAL: Duration = Duration::from_secs(5);

/// How long a discovered node whose name sorts first is given to dial this node, so that the two do
/// not dial each other at once.
const TIE_BREAK_DELAY: Duration = Duration::from_millis(300);

/// A peer or a node that this node keeps dialling.
#[derive(Clone, PartialEq, Eq, Hash)]
enum DialTarget {
    /// One address of the peer with this index.
    Peer(usize, SocketAddr),
    /// A discovered node, at the address that was last announced for it.
    Node(NodeName),
}

#[derive(Clone)]
pub(super) struct PeerDialer {
    pub(super) peers: Arc<Peers>,
    pub(super) shared: Arc<Shared>,
}

/// The targets that are being dialled. Dropping a target's guard stops its task, once its current
/// connection has closed.
type ActiveDials = HashMap<DialTarget, DropGuard>;

impl PeerDialer {
    pub(super) fn start(&self) {
        for index in 0..self.peers.urls.len() {
            self.shared.spawn_until_stopped(self.clone().follow_peer(index));
        }
        self.shared.spawn_until_stopped(self.clone().follow_nodes());
    }

    /// Resolves one peer's host name periodically, and dials each of its addresses.
    async fn follow_peer(self, index: usize) {
        let (url, mut active, mut back_off) =
            (&self.peers.urls[index], ActiveDials::new(), BackOff::new());
        loop {
            match self.peers.dialer.resolve(url).await {
                Ok(addresses) => {
                    self.report(url.to_string(), None);
                    self.set_targets(
                        addresses.into_iter().map(|address| DialTarget::Peer(index, address)),
                        &mut active,
                    );
                    sleep(LOOKUP_INTERVAL).await;
                }
                Err(error) => {
                    self.report(url.to_string(), Some(format!("cannot look it up: {error}")));
                    back_off.wait().await;
                }
            }
        }
    }

    /// Dials each discovered node that has an address.
    async fn follow_nodes(self) {
        let (router, mut active) = (&self.shared.router, ActiveDials::new());
        let Some(mut changes) = router.watch_nodes() else { return };
        loop {
            let nodes = router.nodes().into_iter().filter(|node| node.contact.is_some());
            // Discovered nodes are dialled with the first peer's scheme and login, so a peer is
            // required.
            let nodes = nodes.filter(|_| !self.peers.urls.is_empty());
            self.set_targets(nodes.map(|node| DialTarget::Node(node.name)), &mut active);
            router.expire_absent_nodes(clock::Now::read());
            let _ = timeout(LOOKUP_INTERVAL, changes.changed()).await;
        }
    }

    /// Starts dialling the targets that are new, and stops dialling those that are no longer
    /// listed.
    fn set_targets(&self, targets: impl Iterator<Item = DialTarget>, active: &mut ActiveDials) {
        let mut before = std::mem::take(active);
        for target in targets {
            active.entry(target).or_insert_with_key(|target| {
                before.remove(target).unwrap_or_else(|| {
                    let wanted = self.shared.stopping.child_token();
                    self.shared
                        .tasks
                        .spawn(self.clone().run_target(target.clone(), wanted.clone()));
                    wanted.drop_guard()
                })
            });
        }
    }

    /// Dials the target whenever its node is not linked, until `wanted` is cancelled.
    async fn run_target(self, target: DialTarget, wanted: CancellationToken) {
        let _ = self.keep_dialling(&target, &wanted).await;
        self.report(self.label(&target), None);
    }

    async fn keep_dialling(&self, target: &DialTarget, wanted: &CancellationToken) -> Option<()> {
        let (own_name, mut back_off) = (self.shared.router.node_name()?, BackOff::new());
        let mut reached =
            if let DialTarget::Node(name) = target { Some(name.clone()) } else { None };
        if let Some(name) = &reached {
            wanted.run_until_cancelled(self.break_tie(name)).await?;
        }
        loop {
            while reached.as_ref().is_some_and(|name| self.is_linked(name)) {
                self.report(self.label(target), None);
                back_off = BackOff::new();
                wanted.run_until_cancelled(self.await_link(reached.as_ref(), false)).await?;
            }
            let (dialled_name, began) = (DialledNodeName::default(), Instant::now());
            let connection = self.dial(target, &dialled_name);
            tokio::pin!(connection);
            let why = tokio::select! {
                why = &mut connection => why,
                () = self.await_dialled_link(&dialled_name) => {
                    self.report(self.label(target), None);
                    connection.await
                }
            }?;
            if let (DialTarget::Peer(..), Some(name)) = (target, dialled_name.get()) {
                // A peer that turns out to be this node itself is not dialled again.
                reached = Some(Some(name).filter(|name| *name != own_name)?.clone());
            }
            if dialled_name.get().is_some() && began.elapsed() >= STABLE_AFTER {
                back_off = BackOff::new();
            }
            if why.condition != Condition::TakenOver {
                self.report(self.label(target), Some(why.reason));
            }
            let pause = async {
                tokio::select! {
                    () = back_off.wait() => {}
                    () = self.await_link(reached.as_ref(), true) => {}
                }
            };
            wanted.run_until_cancelled(pause).await?;
        }
    }

    /// Gives a node whose name sorts first the time to dial this node.
    pub(super) async fn break_tie(&self, name: &NodeName) {
        if Some(name) < self.shared.router.node_name() {
            sleep(TIE_BREAK_DELAY).await;
        }
    }

    async fn dial(&self, target: &DialTarget, dialled_name: &DialledNodeName) -> Option<Refusal> {
        let (url, address) = match target {
            DialTarget::Peer(index, address) => (self.peers.urls[*index].clone(), Some(*address)),
            DialTarget::Node(name) => {
                let NodeAddress { host, port } = self.node(name)?.contact?;
                (Url { host, port, ..self.peers.urls.first()?.clone() }, None)
            }
        };
        self.dial_url(&url, address, dialled_name).await
    }

    /// Runs one link until it ends, and returns why. With an `address`, the URL's host is not looked
    /// up.
    pub(super) async fn dial_url(
        &self,
        url: &Url,
        address: Option<SocketAddr>,
        dialled_name: &DialledNodeName,
    ) -> Option<Refusal> {
        let (router, remote_ip) = (&self.shared.router, OnceLock::new());
        let dial = async {
            let socket = match address {
                Some(address) => TcpStream::connect(address).await?,
                None => TcpStream::connect(&*self.peers.dialer.resolve(url).await?).await?,
            };
            let _ = remote_ip.set(socket.peer_addr()?.ip());
            self.peers.dialer.dial_over(socket, url).await
        };
        let container = format!("ferrymq-node-{}", router.node_name()?);
        let login = url.user_and_password();
        let (shared, stopping) = (&self.shared, &self.shared.stopping);
        let why = run_connection(shared, stopping, Principal::Broker, dial, |session, output| {
            session.register_internal(ClientKind::Node, Some(url.authority().into()));
            session.link_to_node(
                remote_ip.get().copied(),
                Some(DialledNodeName::clone(dialled_name)),
            )?;
            let limits = shared.router.limits();
            Ok(Box::new(ferrymq_amqp::Connection::dial_node(
                limits,
                &container,
                login.into(),
                output,
            )))
        });
        why.await
    }

    fn node(&self, name: &NodeName) -> Option<NodeReport> {
        self.shared.router.nodes().into_iter().find(|node| node.name == *name)
    }

    pub(super) fn is_linked(&self, name: &NodeName) -> bool {
        self.node(name).is_some_and(|node| node.link.is_some())
    }

    /// Waits until the named node is linked, or until it is not if `linked` is false. Without a
    /// name, this waits forever.
    async fn await_link(&self, name: Option<&NodeName>, linked: bool) {
        self.await_change(|| name.is_some_and(|name| self.is_linked(name) == linked)).await;
    }

    async fn await_dialled_link(&self, dialled_name: &DialledNodeName) {
        self.await_change(|| dialled_name.get().is_some_and(|name| self.is_linked(name))).await;
    }

    async fn await_change(&self, condition: impl Fn() -> bool) {
        if let Some(mut changes) = self.shared.router.watch_nodes() {
            while !condition() && changes.changed().await.is_ok() {}
        }
    }

    fn label(&self, target: &DialTarget) -> String {
        match target {
            DialTarget::Peer(index, address) => match &self.peers.urls[*index] {
                url if url.authority() == address.to_string() => url.to_string(),
                url => format!("{url} at {address}"),
            },
            DialTarget::Node(name) => format!("the node {name}"),
        }
    }

    /// Records an error for the operator, or clears the last one. Each new error is logged.
    fn report(&self, label: String, error: Option<String>) {
        let mut errors = self.peers.errors.lock();
        let Some(error) = error else { return drop(errors.remove(&label)) };
        if errors.get(&label) != Some(&error) {
            warn!("no link to {label}: {error}");
            errors.insert(label, error);
        }
    }
}
