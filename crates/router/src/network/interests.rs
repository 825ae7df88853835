//! The topic subscriptions of other nodes, called interests. They are journaled, so that they hold
//! while those nodes are disconnected and across a restart.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrymq_jms::{Destination, Selector};
use ferrymq_store::{Definition, Interest, QueueId, QueueOp};
use foldhash::HashMap;

use super::nodes::Node;
use super::{Mesh, NodeName, parse_selector};
use crate::Router;
use crate::disk::Log;
use crate::effects::Effects;
use crate::queue::Queue;
use crate::routing::RemoteFilter;
use crate::trie::Trie;

/// The interests of all peers.
#[derive(Default)]
pub(super) struct Interests {
    /// The store-and-forward queue and the selector of each interest, by topic pattern.
    topics: Trie<(Arc<Queue>, Option<Selector>)>,
    /// Each node's interests, with the id that the trie and the journal know each by.
    by_node: HashMap<NodeName, HashMap<Interest, QueueId>>,
}

impl Interests {
    pub(super) fn count(&self, node: &Node) -> usize {
        self.by_node.get(&node.name).map_or(0, HashMap::len)
    }

    /// Adds and journals an interest, unless the node has it already.
    pub(super) fn add(
        &mut self,
        router: &Router,
        node: &Node,
        interest: Interest,
        effects: &mut Effects,
    ) {
        if !self.by_node.get(&node.name).is_some_and(|known| known.contains_key(&interest)) {
            let id = router.ids.next();
            let definition = Definition::Interest(node.name.to_string(), interest.clone());
            record(router, QueueOp::Define(id, definition.into()), effects);
            self.insert(router, node, interest, id);
        }
    }

    /// Adds an interest that the journal already has under `id`.
    pub(super) fn insert(&mut self, router: &Router, node: &Node, interest: Interest, id: QueueId) {
        // If the selector exceeds this node's limits, all messages are forwarded and the peer
        // applies it.
        let selector =
            parse_selector(interest.selector.as_ref(), &router.settings.limits()).ok().flatten();
        self.topics.insert(&interest.topic, id, (Arc::clone(&node.forward_queue), selector));
        router.route_changes.record(&interest.topic);
        self.by_node.entry(node.name.clone()).or_default().insert(interest, id);
    }

    pub(super) fn remove(
        &mut self,
        router: &Router,
        node: &Node,
        interest: &Interest,
        effects: &mut Effects,
    ) {
        if let Some(id) = self.by_node.get_mut(&node.name).and_then(|known| known.remove(interest))
        {
            self.topics.remove(&interest.topic, id);
            record(router, QueueOp::Delete(id), effects);
            router.route_changes.record(&interest.topic);
        }
    }

    pub(super) fn retain(
        &mut self,
        router: &Router,
        node: &Node,
        effects: &mut Effects,
        keep: impl Fn(&Interest) -> bool,
    ) {
        let known = self.by_node.get(&node.name).into_iter().flat_map(HashMap::keys);
        for interest in known.filter(|interest| !keep(interest)).cloned().collect::<Vec<_>>() {
            self.remove(router, node, &interest, effects);
        }
    }
}

impl Mesh {
    /// Adds to a topic's `queues` the store-and-forward queue of each node that subscribes to it,
    /// and returns the filters of the nodes that want only some messages.
    pub(super) fn add_remote_subscribers(
        &self,
        topic: &Destination,
        queues: &mut Vec<Arc<Queue>>,
    ) -> Vec<RemoteFilter> {
        let mut wanted = BTreeMap::<QueueId, Option<Vec<Selector>>>::new();
        for (forward_queue, selector) in self.interests.read().topics.matches(topic) {
            let selectors = wanted.entry(forward_queue.id).or_insert_with(|| {
                queues.push(Arc::clone(forward_queue));
                Some(Vec::new())
            });
            match (selectors.as_mut(), selector) {
                (Some(selectors), Some(selector)) => selectors.push(selector.clone()),
                _ => *selectors = None,
            }
        }
        queues.sort_by_key(|queue| queue.id);
        wanted
            .into_iter()
            .filter_map(|(forward_queue, selectors)| Some((forward_queue, selectors?)))
            .collect()
    }
}

/// Records an operation in the journal, if there is one.
pub(super) fn record(router: &Router, op: QueueOp, effects: &mut Effects) {
    if router.disk.exists() {
        effects.record(Log::Journal, op);
    }
}
