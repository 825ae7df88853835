//! The registry of queues.

use std::sync::Arc;

use dashmap::DashMap;
use ferrymq_jms::{Condition, Destination, Refusal};
use tracing::debug;

use crate::change::Change;
use crate::effects::Effects;
use crate::pattern::Pattern;
use crate::queue::{Queue, Role, State};
use crate::queue_watch::QueueWatches;

/// Finds, creates and deletes queues by name.
///
/// A queue is closed while its entry is locked, and the change is recorded for routes at the same
/// time. A sender that finds its queue closed therefore looks the name up again.
#[derive(Default)]
pub(crate) struct QueueRegistry {
    queues: DashMap<Destination, Arc<Queue>>,
    pub(crate) watches: QueueWatches,
}

impl QueueRegistry {
    pub(crate) fn len(&self) -> usize {
        self.queues.len()
    }

    pub(crate) fn contains(&self, name: &Destination) -> bool {
        self.queues.contains_key(name)
    }

    pub(crate) fn get(&self, name: &Destination) -> Option<Arc<Queue>> {
        self.queues.get(name).map(|queue| Arc::clone(&queue))
    }

    pub(crate) fn all(&self) -> Vec<Arc<Queue>> {
        self.queues.iter().map(|queue| Arc::clone(&queue)).collect()
    }

    /// Returns the queues that a wildcard matches, oldest first. A watch that was added before this
    /// call learns of all others.
    pub(crate) fn matching(&self, pattern: &Pattern) -> Vec<(Destination, Arc<Queue>)> {
        let matching = self.queues.iter().filter(|queue| pattern.matches(queue.key()));
        let mut queues: Vec<_> =
            matching.map(|queue| (queue.key().clone(), Arc::clone(&queue))).collect();
        queues.sort_unstable_by_key(|(_, queue)| queue.id);
        queues
    }

    /// Registers a temporary queue, or one that was restored from the journal.
    pub(crate) fn insert(&self, name: Destination, queue: Arc<Queue>) {
        self.queues.insert(name, queue);
    }

    pub(crate) fn get_or_create(&self, change: &mut Change<'_>, name: &Destination) -> Arc<Queue> {
        self.get(name).unwrap_or_else(|| self.update_or_create(change, name, |_, _| ()).0)
    }

    /// Updates the queue with this name, which is created if necessary, and returns it.
    pub(crate) fn update_or_create<R>(
        &self,
        change: &mut Change<'_>,
        name: &Destination,
        update: impl FnOnce(&mut State, &mut Effects) -> R,
    ) -> (Arc<Queue>, R) {
        // While the entry is locked, the queue cannot be removed for being idle.
        let queue = (self.queues.entry(name.clone())).or_insert_with(|| {
            let awaited = self.watches.local_matches(name);
            self.watches.announce(name, change.effects);
            let queue = change.new_queue(change.router.ids.next(), Role::Queue(name.clone()));
            if !awaited.is_empty() {
                queue.lock().await_joins(awaited, change.effects.now);
            }
            queue
        });
        let result = change.update(&queue, update);
        (Arc::clone(&queue), result)
    }

    /// Deletes the queue with this name if it has been idle for its policy's time-out.
    pub(crate) fn remove_if_idle(&self, change: &mut Change<'_>, name: &Destination) {
        self.remove_if(change, name, gone(name), |state, effects| {
            let is_idle = state.is_idle(effects.now.monotonic);
            if is_idle {
                debug!(%name, "removed an idle queue");
            }
            is_idle
        });
    }

    /// Deletes the queue with this name if nobody has used it since it was created.
    pub(crate) fn remove_if_untouched(&self, change: &mut Change<'_>, name: &Destination) {
        self.remove_if(change, name, gone(name), |state, _| state.is_untouched());
    }

    /// Deletes the queue with this name, if there is one, and the duplicate ids of the name. The
    /// queue's consumers are cancelled with `reason`.
    pub(crate) fn delete(&self, change: &mut Change<'_>, name: &Destination, reason: Refusal) {
        change.router.duplicates.forget(change, name);
        self.remove_if(change, name, reason, |_, _| true);
    }

    pub(crate) fn temporary_queue(&self, name: &Destination) -> Result<Arc<Queue>, Refusal> {
        self.get(name).ok_or_else(|| gone(name))
    }

    fn remove_if(
        &self,
        change: &mut Change<'_>,
        name: &Destination,
        reason: Refusal,
        should_remove: impl FnOnce(&State, &Effects) -> bool,
    ) {
        let route_changes = &change.router.route_changes;
        self.queues.remove_if(name, |_, queue| {
            change.update(queue, |state, effects| {
                let is_removed = should_remove(state, effects);
                if is_removed {
                    state.close(reason, effects);
                    route_changes.record(name.name());
                }
                is_removed
            })
        });
    }
}

pub(crate) fn gone(name: &Destination) -> Refusal {
    Condition::Gone.because(format!("{name} no longer exists"))
}
