//! The cache of the routes that one sender has used.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;

use super::Route;
use crate::Router;

/// A route cache is emptied when it holds this many routes.
const CACHE_CAPACITY: usize = 16 << 10;

/// The same, while less than an eighth of the metadata budget is in use. Such large caches therefore
/// never take more than that together.
const LARGE_CACHE: usize = 256 << 10;

/// A cache of this size is neither searched for outdated routes nor emptied to save metadata.
pub(crate) const SMALL_CACHE: usize = 16;

/// The routes that one sender has used.
///
/// Outdated routes are dropped whenever the cache has doubled. They would keep deleted queues in
/// memory, such as every temporary queue that a responder has ever answered.
pub(crate) struct RouteCache<K> {
    prune_at: usize,
    routes: HashMap<K, Arc<Route>>,
}

impl<K> Default for RouteCache<K> {
    fn default() -> Self {
        Self { prune_at: SMALL_CACHE, routes: HashMap::default() }
    }
}

impl<K: Hash + Eq> RouteCache<K> {
    #[inline]
    pub(crate) fn get(&self, key: &K, router: &Router) -> Option<Arc<Route>> {
        self.routes.get(key).filter(|route| route.is_current(router)).cloned()
    }

    pub(crate) fn insert(&mut self, key: K, route: Route, router: &Router) -> Arc<Route> {
        let capacity = match route.memory.budget() {
            budget if budget.available() == 0 => SMALL_CACHE,
            budget if budget.used() < budget.limit() / 8 => LARGE_CACHE,
            _ => CACHE_CAPACITY,
        };
        if self.routes.len() >= capacity {
            *self = Self::default();
        } else if self.routes.len() >= self.prune_at {
            self.routes.retain(|_, route| route.is_current(router));
            self.prune_at = SMALL_CACHE.max(2 * self.routes.len());
        }
        Arc::clone(self.routes.entry(key).insert_entry(route.into()).get())
    }
}
