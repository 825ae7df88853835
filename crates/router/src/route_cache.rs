//! The routes that one sender has used.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;

use super::destinations::Route;

/// A sender to ever new names starts afresh at this size.
const CAPACITY: usize = 16 << 10;

/// Holds routes of one generation only. An older one is of no use, and would keep its queues in
/// memory after they are deleted, as it would each temporary queue that a responder has answered.
pub(super) struct RouteCache<K> {
    generation: u64,
    routes: HashMap<K, Arc<Route>>,
}

impl<K> Default for RouteCache<K> {
    fn default() -> Self {
        Self { generation: 0, routes: HashMap::default() }
    }
}

impl<K: Hash + Eq> RouteCache<K> {
    #[inline]
    pub(super) fn get(&self, key: &K, generation: u64) -> Option<Arc<Route>> {
        self.routes.get(key).filter(|route| route.generation == generation).cloned()
    }

    pub(super) fn insert(&mut self, key: K, route: Route) -> Arc<Route> {
        if route.generation != self.generation || self.routes.len() >= CAPACITY {
            *self = Self { generation: route.generation, ..Self::default() };
        }
        Arc::clone(self.routes.entry(key).insert_entry(route.into()).get())
    }
}
