//! Duplicate detection by `_AMQ_DUPL_ID`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Destination, Kind, Target};
use foldhash::HashSet;
use parking_lot::Mutex;

use super::Router;
use super::disk::Log;
use super::effects::Effects;
use super::queue::{DeadlineChange, Queue};
use super::stash::QueueStore;
use ferrymq_store::{Definition, KeyHash, Position, QueueId, QueueOp, StoredQueue, key_hash};
use ferrymq_system::clock::MonotonicTime;

/// Whatever `duplicate_timeout` says, a window that is in use is not looked at more often.
const LEAST_TIMEOUT: Duration = Duration::from_millis(100);

/// What stands for a duplicate id in the window of `target`'s destination. A subscription that is
/// addressed by name shares its topic's window, and none of its ids.
pub(super) fn scoped(id: KeyHash, target: &Target) -> KeyHash {
    let scope = target.subscription.as_deref().map(key_hash).unwrap_or_default();
    std::array::from_fn(|index| id[index] ^ scope[index])
}

/// The last duplicate ids of one destination. It outlives an idle queue, by `duplicate_timeout`.
pub(super) struct DuplicateWindow {
    pub(super) id: QueueId,
    pub(super) seen: Mutex<DuplicateIds>,
}

pub(super) struct DuplicateIds {
    stash: QueueStore,
    capacity: usize,
    in_order: VecDeque<KeyHash>,
    all: HashSet<KeyHash>,
    durable: bool,
    /// When the router will next see whether it is still needed.
    alarm: Option<MonotonicTime>,
    /// Whether it was needed at any time since the router last looked.
    was_needed: bool,
    /// A duplicate is confirmed no sooner than its original, which is at this position or before.
    pub(super) position: Position,
}

impl DuplicateIds {
    pub(super) fn contains(&self, id: &KeyHash) -> bool {
        self.all.contains(id)
    }

    /// Tells whether `id` is new. It survives a restart only if its message does, or else a second
    /// try after a crash would be dropped with no first one to show for it.
    pub(super) fn insert(&mut self, id: KeyHash, persistent: bool, effects: &mut Effects) -> bool {
        self.was_needed = true;
        if !self.remember(id) {
            return false;
        }
        if persistent && self.durable {
            self.stash.define(Log::Journal, effects);
            effects.note(Log::Journal, QueueOp::Remember(self.stash.id, id, self.capacity));
        }
        true
    }

    fn remember(&mut self, id: KeyHash) -> bool {
        if !self.all.insert(id) {
            return false;
        }
        self.in_order.push_back(id);
        if self.in_order.len() > self.capacity
            && let Some(oldest) = self.in_order.pop_front()
        {
            self.all.remove(&oldest);
        }
        true
    }
}

impl Router {
    pub(super) fn window(&self, destination: &Destination) -> Arc<DuplicateWindow> {
        let create = || {
            let name = destination.name().to_owned();
            let definition = match destination.kind() {
                Kind::Topic => Definition::TopicDuplicates(name),
                _ => Definition::QueueDuplicates(name),
            };
            self.new_window(destination, QueueStore::new(self.ids.add(1), Some(definition)))
        };
        Arc::clone(&self.duplicates.entry(destination.clone()).or_insert_with(create))
    }

    pub(super) fn restore_window(&self, of: Destination, stored: &StoredQueue<'_>) {
        let window = self.new_window(&of, QueueStore::restored(stored.id));
        for id in stored.duplicates() {
            window.seen.lock().remember(*id);
        }
        self.duplicates.insert(of, window);
    }

    /// Forgets a destination's ids once it has been gone, and has had none, from one call to the next.
    pub(super) fn review_duplicates(&self, of: &Destination, effects: &mut Effects) {
        let exists = self.exists(of);
        let timeout = self.policies.of(&self.without_node(of)).duplicate_timeout;
        self.duplicates.remove_if(of, |_, window| {
            let mut seen = window.seen.lock();
            // A sender that has found it may be about to add to it.
            let is_needed = exists || Arc::strong_count(window) > 1;
            let stays = std::mem::replace(&mut seen.was_needed, is_needed) || is_needed;
            let next = stays.then(|| effects.now.monotonic + timeout.max(LEAST_TIMEOUT));
            self.keep_until(of, &mut seen, next, effects);
            !stays
        });
    }

    pub(super) fn forget_duplicates(&self, of: &Destination, effects: &mut Effects) {
        self.duplicates.remove_if(of, |_, window| {
            self.keep_until(of, &mut window.seen.lock(), None, effects);
            true
        });
    }

    /// Sets a window's next review, or without one deletes it. That is staged while its entry is
    /// held, so the journal never has two windows of one name.
    fn keep_until(
        &self,
        of: &Destination,
        seen: &mut DuplicateIds,
        to: Option<MonotonicTime>,
        effects: &mut Effects,
    ) {
        let from = std::mem::replace(&mut seen.alarm, to);
        self.timers.set_for_window(seen.stash.id, of, DeadlineChange { from, to });
        if to.is_none() {
            seen.durable = false;
            seen.stash.delete(effects);
            self.stage(effects);
        }
    }

    /// A topic exists while a subscription names it. A wildcard would keep every name for ever.
    fn exists(&self, destination: &Destination) -> bool {
        let names_it = |queue: &Arc<Queue>| {
            let mut topics = queue.subscription().into_iter().flat_map(|it| it.topics.targets());
            topics.any(|topic| topic.destination == *destination)
        };
        match destination.kind().is_topic() {
            true => self.subscriptions.read().on(destination).iter().any(names_it),
            false => self.queues.contains_key(destination),
        }
    }

    fn new_window(&self, destination: &Destination, stash: QueueStore) -> Arc<DuplicateWindow> {
        let (id, alarm) = (stash.id, Some(MonotonicTime::MIN));
        self.timers.set_for_window(id, destination, DeadlineChange { from: None, to: alarm });
        let seen = DuplicateIds {
            stash,
            capacity: self.policies.of(destination).duplicate_window,
            in_order: VecDeque::new(),
            all: HashSet::default(),
            durable: self.disk.is_some() && !destination.kind().is_temporary(),
            alarm,
            was_needed: true,
            position: 0,
        };
        Arc::new(DuplicateWindow { id, seen: Mutex::new(seen) })
    }
}
