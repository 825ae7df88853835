//! The guard through which queues are changed.

use std::sync::Arc;
use std::task::Waker;

use ferrymq_store::QueueId;
use ferrymq_system::tasks::drop_in_background;
use parking_lot::MutexGuard;

use crate::disk::Log;
use crate::effects::Effects;
use crate::policy::Assigned;
use crate::queue::{Queue, Role, State};
use crate::{Router, dead_letters};

/// A series of queue updates, and the work that follows from them.
///
/// Each update locks its queues, dispatches their messages to consumers, and stages its journal
/// records before it unlocks them. The journal therefore has each queue's history in its true order.
///
/// Work that needs other locks is deferred until the change is committed: moving dead letters and
/// waking connections. Dropping the guard commits it, so no caller can forget that work. A guard must
/// be created before, and so outlive, any lock of the router other than those that come
/// before the retention gate in the lock order.
pub(crate) struct Change<'a> {
    pub(crate) router: &'a Router,
    pub(crate) effects: &'a mut Effects,
}

impl<'a> Change<'a> {
    #[inline]
    pub(crate) fn new(router: &'a Router, effects: &'a mut Effects) -> Self {
        Self { router, effects }
    }

    /// Creates a queue with the policy that applies to it. The caller registers the queue.
    pub(crate) fn new_queue(&mut self, id: QueueId, role: Role) -> Arc<Queue> {
        let Router { settings, resources, .. } = self.router;
        let Assigned { policy, retention, is_declared } = settings.policies().for_role(&role);
        self.effects.created += 1;
        let tenant = self.effects.tenant.clone().filter(|_| !matches!(role, Role::Internal { .. }));
        let queue = Queue::new(id, role, policy, tenant, resources, self.effects.now);
        if let Some(retention) = retention {
            queue.lock().open_retention(retention);
        } else if is_declared {
            queue.lock().mark_declared();
        }
        queue
    }

    /// Updates one queue.
    #[inline]
    pub(crate) fn update<R>(
        &mut self,
        queue: &Arc<Queue>,
        update: impl FnOnce(&mut State, &mut Effects) -> R,
    ) -> R {
        let mut states = [queue.lock()];
        let result = update(&mut states[0], self.effects);
        self.finish_update(&[queue], &mut states);
        result
    }

    /// Updates two different queues in one journal batch. `update` gets them in the order given.
    pub(crate) fn update_pair<R>(
        &mut self,
        first: &Arc<Queue>,
        second: &Arc<Queue>,
        update: impl FnOnce(&mut State, &mut State, &mut Effects) -> R,
    ) -> R {
        let is_in_lock_order = first.id < second.id;
        let queues = if is_in_lock_order { [first, second] } else { [second, first] };
        self.update_all(&queues, |states, effects| match states {
            [first, second] if is_in_lock_order => update(first, second, effects),
            [second, first] => update(first, second, effects),
            _ => unreachable!("two queues were locked"),
        })
    }

    /// Updates several queues in one journal batch. They must be distinct and in order of id.
    #[inline]
    pub(crate) fn update_all<R>(
        &mut self,
        queues: &[&Arc<Queue>],
        update: impl FnOnce(&mut [MutexGuard<'_, State>], &mut Effects) -> R,
    ) -> R {
        let mut states: Vec<_> = queues.iter().map(|queue| queue.lock()).collect();
        let result = update(&mut states, self.effects);
        self.finish_update(queues, &mut states);
        result
    }

    /// Stages the records made since the last update. A caller that holds a lock uses this to fix the
    /// order of its records in the journal.
    pub(crate) fn stage(&mut self) {
        self.router.disk.stage(self.effects);
    }

    /// Stages any remaining records and runs the deferred work.
    #[inline]
    pub(crate) fn commit(self) {}

    fn finish_update(&mut self, queues: &[&Arc<Queue>], states: &mut [MutexGuard<'_, State>]) {
        let (Router { disk, reads, queue_changes, network, timers, .. }, effects) =
            (self.router, &mut *self.effects);
        for state in states.iter_mut() {
            state.dispatch(effects);
        }
        disk.stage(effects);
        for (queue, state) in queues.iter().zip(states) {
            state.staged_at(effects.position(Log::Journal), disk.durable(Log::Journal));
            if disk.exists()
                && let Some(fetch) = state.next_fetch(effects.now.monotonic)
            {
                reads.page_in(self.router, queue, fetch);
            }
            state.update_permits();
            queue_changes.record(queue, state);
            network.queue_changed(queue, state, effects);
            if let Some(deadline) = state.update_deadline(effects.now) {
                timers.set_for_queue(queue, deadline);
            }
        }
    }

    fn run_deferred(&mut self) {
        while !self.effects.dead_letters.is_empty() {
            for pending in std::mem::take(&mut self.effects.dead_letters) {
                dead_letters::move_to_dlq(self, pending);
            }
        }
        self.stage();
        if self.effects.expired > 0 {
            self.router.counts.expired.add(std::mem::take(&mut self.effects.expired));
        }
        self.effects.wakers.drain(..).for_each(Waker::wake);
        if !self.effects.garbage.is_empty() {
            drop_in_background(std::mem::take(&mut self.effects.garbage));
        }
    }
}

impl Drop for Change<'_> {
    #[inline]
    fn drop(&mut self) {
        // The records of a change that panicked halfway must not reach the journal.
        if !std::thread::panicking() {
            self.run_deferred();
        }
    }
}
