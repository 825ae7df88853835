//! The index of a route's selectors, which is built once the route has shown that it is reused.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use ferrymq_jms::SelectorIndex;
use ferrymq_jms::heap::HeapSize;
use ferrymq_system::Permit;

use crate::queue::Queue;

/// Building an index takes about as long as evaluating every selector for this many messages. Many
/// routes carry fewer, as when each topic's name has an order number in it.
const MESSAGES_BEFORE_INDEX: u32 = 16;

/// A route with fewer selectors than this evaluates them all.
const MIN_SELECTORS: usize = 4;

#[derive(Default)]
pub(super) struct LazyIndex {
    messages: AtomicU32,
    /// This holds `None` if an index would rule no queue out.
    index: OnceLock<Option<Box<SelectorIndex>>>,
}

impl LazyIndex {
    /// Returns the index, if it has been built.
    #[inline]
    pub(super) fn get(&self) -> Option<&SelectorIndex> {
        self.index.get()?.as_deref()
    }

    /// Counts a message to `queues`, and returns their index if there is one by now. A new index is
    /// added to `memory`.
    #[inline]
    pub(super) fn for_message(
        &self,
        queues: &[Arc<Queue>],
        memory: &Permit,
    ) -> Option<&SelectorIndex> {
        if self.index.get().is_none()
            && self.messages.fetch_add(1, Ordering::Relaxed) >= MESSAGES_BEFORE_INDEX
        {
            self.index.get_or_init(|| build(queues).inspect(|index| memory.add(index.heap_size())));
        }
        self.get()
    }
}

#[cold]
fn build(queues: &[Arc<Queue>]) -> Option<Box<SelectorIndex>> {
    let selectors = || queues.iter().map(|queue| queue.filter()?.selector.as_ref());
    let index =
        selectors().flatten().nth(MIN_SELECTORS - 1).map(|_| SelectorIndex::new(selectors()));
    index.filter(|index| index.max_candidates() < queues.len()).map(Box::new)
}
