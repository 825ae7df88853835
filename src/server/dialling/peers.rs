//! Dials this node's peers, and the nodes that it learns of, whenever they are not linked.

use ferrymq_router::Principal;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferrymq_jms::{Condition, Refusal};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::{BackOff, STEADY, Shared, call};
use crate::links::Peers;
use ferrymq_net::Url;
use ferrymq_router::{DialledNodeName, NodeAddress, NodeName, NodeReport};
use ferrymq_system::clock;

const LOOK_UP_EVERY: Duration = Duration::from_secs(5);

/// A node that we have only heard of is left this long to dial us, if its name comes first.
const COURTESY: Duration = Duration::from_millis(300);

/// Someone to keep dialling.
#[derive(Clone, PartialEq, Eq, Hash)]
enum DialTarget {
    /// One address of the peer with this index.
    Peer(usize, SocketAddr),
    /// A node, wherever it was last said to be.
    Node(NodeName),
}

#[derive(Clone)]
struct Dialling {
    peers: Arc<Peers>,
    shared: Arc<Shared>,
}

/// Those being dialled. To drop one's guard ends that, once it has no connection.
type ActiveDials = HashMap<DialTarget, DropGuard>;

pub(super) fn start(peers: &Arc<Peers>, shared: &Arc<Shared>) {
    let dialling = Dialling { peers: Arc::clone(peers), shared: Arc::clone(shared) };
    for index in 0..peers.urls.len() {
        shared.spawn_until_stopped(dialling.clone().follow_peer(index));
    }
    shared.spawn_until_stopped(dialling.follow_nodes());
}

impl Dialling {
    async fn follow_peer(self, index: usize) {
        let (url, mut pursuits, mut back_off) =
            (&self.peers.urls[index], ActiveDials::new(), BackOff::new());
        loop {
            match lookup_host((url.host.as_str(), url.port)).await {
                Ok(addresses) => {
                    self.report(url.to_string(), None);
                    self.pursue_only(
                        addresses.map(|it| DialTarget::Peer(index, it)),
                        &mut pursuits,
                    );
                    sleep(LOOK_UP_EVERY).await;
                }
                Err(error) => {
                    self.report(url.to_string(), Some(format!("cannot look it up: {error}")));
                    back_off.wait().await;
                }
            }
        }
    }

    async fn follow_nodes(self) {
        let (router, mut pursuits) = (&self.shared.router, ActiveDials::new());
        let Some(mut changes) = router.watch_nodes() else { return };
        loop {
            let nodes = router.nodes().into_iter().filter(|node| node.contact.is_some());
            // Without a peer, there is no scheme or login to dial them with.
            let nodes = nodes.filter(|_| !self.peers.urls.is_empty());
            self.pursue_only(nodes.map(|node| DialTarget::Node(node.name)), &mut pursuits);
            router.expire_absent_nodes(clock::Now::read());
            let _ = timeout(LOOK_UP_EVERY, changes.changed()).await;
        }
    }

    fn pursue_only(&self, quarries: impl Iterator<Item = DialTarget>, pursuits: &mut ActiveDials) {
        let mut before = std::mem::take(pursuits);
        for quarry in quarries {
            pursuits.entry(quarry).or_insert_with_key(|quarry| {
                before.remove(quarry).unwrap_or_else(|| {
                    let wanted = self.shared.stopping.child_token();
                    self.shared.tasks.spawn(self.clone().pursue(quarry.clone(), wanted.clone()));
                    wanted.drop_guard()
                })
            });
        }
    }

    /// Dials whenever the node there is not linked, until it is no longer `wanted`.
    async fn pursue(self, quarry: DialTarget, wanted: CancellationToken) {
        let _ = self.keep_dialling(&quarry, &wanted).await;
        self.report(self.label(&quarry), None);
    }

    async fn keep_dialling(&self, quarry: &DialTarget, wanted: &CancellationToken) -> Option<()> {
        let (ours, mut back_off) = (self.shared.router.node_name()?, BackOff::new());
        let mut reached =
            if let DialTarget::Node(name) = quarry { Some(name.clone()) } else { None };
        if reached.as_ref().is_some_and(|name| name < ours) {
            wanted.run_until_cancelled(sleep(COURTESY)).await?;
        }
        loop {
            while reached.as_ref().is_some_and(|name| self.is_linked(name)) {
                self.report(self.label(quarry), None);
                back_off = BackOff::new();
                wanted.run_until_cancelled(self.await_link(reached.as_ref(), false)).await?;
            }
            let (meeting, began) = (DialledNodeName::default(), Instant::now());
            let called = self.dial(quarry, &meeting);
            tokio::pin!(called);
            let why = tokio::select! {
                why = &mut called => why,
                () = self.await_meeting(&meeting) => {
                    self.report(self.label(quarry), None);
                    called.await
                }
            }?;
            if let (DialTarget::Peer(..), Some(name)) = (quarry, meeting.get()) {
                // A peer that is this node itself needs no more dialling.
                reached = Some(Some(name).filter(|name| *name != ours)?.clone());
            }
            if meeting.get().is_some() && began.elapsed() >= STEADY {
                back_off = BackOff::new();
            }
            if why.condition != Condition::TakenOver {
                self.report(self.label(quarry), Some(why.reason));
            }
            let rest = async {
                tokio::select! {
                    () = back_off.wait() => {}
                    () = self.await_link(reached.as_ref(), true) => {}
                }
            };
            wanted.run_until_cancelled(rest).await?;
        }
    }

    async fn dial(&self, quarry: &DialTarget, meeting: &DialledNodeName) -> Option<Refusal> {
        let (router, seen_at) = (&self.shared.router, OnceLock::new());
        let (url, address) = match quarry {
            DialTarget::Peer(index, address) => (self.peers.urls[*index].clone(), Some(*address)),
            DialTarget::Node(name) => {
                let NodeAddress { host, port } = self.node(name)?.contact?;
                (Url { host, port, ..self.peers.urls.first()?.clone() }, None)
            }
        };
        let dial = async {
            let socket = match address {
                Some(address) => TcpStream::connect(address).await?,
                None => TcpStream::connect((url.host.as_str(), url.port)).await?,
            };
            let _ = seen_at.set(socket.peer_addr()?.ip());
            self.peers.dialer.dial_over(socket, &url).await
        };
        let container = format!("ferrymq-node-{}", router.node_name()?);
        let login = url.user_and_password();
        let why = call(&self.shared, Principal::Broker, dial, |client, output| {
            client.link_to_node(seen_at.get().copied(), Some(DialledNodeName::clone(meeting)))?;
            let limits = self.shared.limits;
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

    fn is_linked(&self, name: &NodeName) -> bool {
        self.node(name).is_some_and(|node| node.link.is_some())
    }

    /// Returns once a node is linked, or is not. Without a name, it never does.
    async fn await_link(&self, name: Option<&NodeName>, linked: bool) {
        self.await_change(|| name.is_some_and(|name| self.is_linked(name) == linked)).await;
    }

    async fn await_meeting(&self, meeting: &DialledNodeName) {
        self.await_change(|| meeting.get().is_some_and(|name| self.is_linked(name))).await;
    }

    async fn await_change(&self, holds: impl Fn() -> bool) {
        if let Some(mut changes) = self.shared.router.watch_nodes() {
            while !holds() && changes.changed().await.is_ok() {}
        }
    }

    fn label(&self, quarry: &DialTarget) -> String {
        match quarry {
            DialTarget::Peer(index, address) => match &self.peers.urls[*index] {
                url if url.authority() == address.to_string() => url.to_string(),
                url => format!("{url} at {address}"),
            },
            DialTarget::Node(name) => format!("the node {name}"),
        }
    }

    /// Keeps an error for the operator, or forgets the last. The log gets each new one.
    fn report(&self, whom: String, error: Option<String>) {
        let mut errors = self.peers.errors.lock();
        let Some(error) = error else { return drop(errors.remove(&whom)) };
        if errors.get(&whom) != Some(&error) {
            warn!("no link to {whom}: {error}");
            errors.insert(whom, error);
        }
    }
}
