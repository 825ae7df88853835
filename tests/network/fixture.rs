//! The fixture for network tests: nodes behind proxies, which can be partitioned.

use std::ops::Deref;

use serde_json::Value;

use crate::common::*;

/// A broker that the other nodes reach only through its proxy.
pub(crate) struct Node {
    pub(crate) name: &'static str,
    pub(crate) broker: Broker,
    pub(crate) proxy: Proxy,
}

impl Node {
    pub(crate) fn start(name: &'static str, peer: Option<&Self>, settings: &str) -> Self {
        let proxy = Proxy::new();
        let peer = peer.map(|peer| format!("'amqp://{}'", peer.proxy.address)).unwrap_or_default();
        let (address, network) = (proxy.address, format!("node = '{name}'\npeers = [{peer}]"));
        let settings = format!("advertise = '{address}'\n[network]\n{network}\n{settings}");
        let broker = Broker::with_settings(&settings);
        proxy.set_target(broker.address);
        Self { name, broker, proxy }
    }

    pub(crate) fn kill(&mut self) {
        self.proxy.stop_target(|| self.broker.kill());
    }

    pub(crate) fn restart(&mut self) {
        self.broker.restart();
        self.proxy.set_target(self.broker.address);
    }

    pub(crate) fn crash_and_restart(&mut self) {
        self.kill();
        self.restart();
    }

    /// Returns this node's status entry for the node `other`, or null if it has none.
    pub(crate) fn peer_status(&self, other: &str) -> Value {
        let nodes = self.json("/api/network")["nodes"].take();
        nodes
            .as_array()
            .unwrap()
            .iter()
            .find(|node| node["name"] == other)
            .cloned()
            .unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn await_peer_status(&self, other: &str, field: &str, value: impl Into<Value>) {
        let value = value.into();
        let what = format!("{} sees {other} with {field} = {value}", self.name);
        eventually(&what, || self.peer_status(other)[field] == value);
    }

    /// Waits until a queue has `count` consumers. Each selector of another node counts as one.
    #[track_caller]
    pub(crate) fn await_consumers(&self, queue: &str, count: usize) {
        let path = format!("/api/queues/{queue}");
        eventually("the demand is known", || self.json(&path)["consumers"] == count);
    }
}

impl Deref for Node {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

/// Starts nodes named a, b and so on, each with only the previous one as its configured peer, and
/// waits until all are linked.
pub(crate) fn chain<const N: usize>() -> [Node; N] {
    let mut nodes = Vec::new();
    for name in &["a", "b", "c", "d"][..N] {
        nodes.push(Node::start(name, nodes.last(), ""));
    }
    await_mesh(&nodes.iter().collect::<Vec<_>>());
    nodes.try_into().ok().unwrap()
}

pub(crate) fn await_mesh(nodes: &[&Node]) {
    for node in nodes {
        let others = nodes.iter().filter(|other| other.name != node.name);
        others.for_each(|other| node.await_peer_status(other.name, "linked", true));
    }
}

/// Partitions two nodes from each other, until [`heal`] is called.
pub(crate) fn partition(one: &Node, other: &Node) {
    for (caller, called) in [(one, other), (other, one)] {
        called.proxy.block(&format!("ferrymq-node-{}", caller.name));
    }
    one.await_peer_status(other.name, "linked", false);
    other.await_peer_status(one.name, "linked", false);
}

/// Ends every partition, and waits until all nodes are linked again.
pub(crate) fn heal(nodes: &[&Node]) {
    nodes.iter().for_each(|node| node.proxy.unblock());
    await_mesh(nodes);
}
