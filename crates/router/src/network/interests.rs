//! What the other nodes' subscribers want from topics. It is kept on disk, so that it holds while
//! those nodes are away, across a restart too.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrymq_jms::{Destination, Selector};
use foldhash::HashMap;

use super::nodes::Node;
use super::{Mesh, NodeName, selector_of};
use crate::Router;
use crate::disk::Log;
use crate::effects::Effects;
use crate::queue::Queue;
use crate::routing::RemoteFilter;
use crate::trie::Trie;
use ferrymq_store::{Definition, Interest, QueueId, QueueOp};

#[derive(Default)]
pub(super) struct Interests {
    /// Each interest's outbox and selector.
    topics: Trie<(Arc<Queue>, Option<Selector>)>,
    /// Each with the id that the trie and the journal know it by.
    by_node: HashMap<NodeName, HashMap<Interest, QueueId>>,
}

impl Interests {
    pub(super) fn count(&self, node: &Node) -> usize {
        self.by_node.get(&node.name).map_or(0, HashMap::len)
    }

    pub(super) fn add(
        &mut self,
        router: &Router,
        node: &Node,
        it: Interest,
        effects: &mut Effects,
    ) {
        if !self.by_node.get(&node.name).is_some_and(|known| known.contains_key(&it)) {
            let id = router.ids.next();
            let definition = Definition::Interest(node.name.to_string(), it.clone());
            record(router, QueueOp::Define(id, definition.into()), effects);
            self.insert(router, node, it, id);
        }
    }

    pub(super) fn insert(&mut self, router: &Router, node: &Node, it: Interest, id: QueueId) {
        // A selector that passes our limits is left to its own node.
        let selector = selector_of(it.selector.as_ref(), &router.settings.limits).ok().flatten();
        self.topics.insert(&it.topic, id, (Arc::clone(&node.outbox), selector));
        self.by_node.entry(node.name.clone()).or_default().insert(it, id);
        router.route_generation.add(1);
    }

    pub(super) fn remove(
        &mut self,
        router: &Router,
        node: &Node,
        it: &Interest,
        effects: &mut Effects,
    ) {
        if let Some(id) = self.by_node.get_mut(&node.name).and_then(|known| known.remove(it)) {
            self.topics.remove(&it.topic, id);
            record(router, QueueOp::Delete(id), effects);
            router.route_generation.add(1);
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
        for interest in known.filter(|it| !keep(it)).cloned().collect::<Vec<_>>() {
            self.remove(router, node, &interest, effects);
        }
    }
}

impl Mesh {
    /// Adds to a topic's `queues` the outboxes of the nodes that subscribe to it, each once, and
    /// returns the sieves of those that want only some messages.
    pub(super) fn add_outboxes(
        &self,
        topic: &Destination,
        queues: &mut Vec<Arc<Queue>>,
    ) -> Vec<RemoteFilter> {
        let mut wanted = BTreeMap::<QueueId, Option<Vec<Selector>>>::new();
        for (outbox, selector) in self.interests.read().topics.matches(topic) {
            let selectors = wanted.entry(outbox.id).or_insert_with(|| {
                queues.push(Arc::clone(outbox));
                Some(Vec::new())
            });
            match (selectors.as_mut(), selector) {
                (Some(selectors), Some(selector)) => selectors.push(selector.clone()),
                _ => *selectors = None,
            }
        }
        queues.sort_by_key(|queue| queue.id);
        wanted.into_iter().filter_map(|(outbox, selectors)| Some((outbox, selectors?))).collect()
    }
}

/// Records an operation in the journal, if there is one.
pub(super) fn record(router: &Router, op: QueueOp, effects: &mut Effects) {
    if router.disk.exists() {
        effects.note(Log::Journal, op);
    }
}
