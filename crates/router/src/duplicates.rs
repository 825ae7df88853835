//! Duplicate detection, by the property `_AMQ_DUPL_ID` or by the id of a send.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use ferrymq_jms::{Destination, Kind, Target};
use ferrymq_store::{Definition, KeyHash, Position, QueueId, QueueOp, StoredQueue, key_hash};
use ferrymq_system::Permit;
use ferrymq_system::clock::MonotonicTime;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::Router;
use crate::change::Change;
use crate::disk::Log;
use crate::effects::Effects;
use crate::id_set::IdSet;
use crate::policy::Policies;
use crate::queue::{DeadlineChange, Queue};
use crate::queue_store::QueueStore;

/// A window that is in use is checked at most this often, whatever `duplicate_timeout` says.
const MIN_TIMEOUT: Duration = Duration::from_millis(100);

/// The memory for an empty window, with its entries in the detector and among the timers.
const WINDOW_SIZE: usize = size_of::<DuplicateWindow>() + 256;

/// Keeps a window of duplicate ids for each destination that has been sent one.
#[derive(Default)]
pub(crate) struct DuplicateDetector {
    windows: DashMap<Destination, Arc<DuplicateWindow>>,
}

/// The most recent duplicate ids of one destination. A window outlives an idle queue by the policy's
/// `duplicate_timeout`.
pub(crate) struct DuplicateWindow {
    pub(crate) id: QueueId,
    pub(crate) ids: Mutex<DuplicateIds>,
}

/// The contents of a [`DuplicateWindow`].
pub(crate) struct DuplicateIds {
    store: QueueStore,
    capacity: usize,
    /// The ids that the journal has, and those of messages that do not survive a restart. Each set
    /// has up to `capacity` ids.
    journaled: IdSet,
    transient: IdSet,
    memory: Permit,
    base_size: usize,
    /// Counts the window among its creator's destinations.
    quota: Option<Permit>,
    is_durable: bool,
    /// When the detector will next check whether the window is still needed.
    next_check: Option<MonotonicTime>,
    /// Whether the window was needed at any time since the last check.
    was_needed: bool,
    /// The journal position at which every message in the window is durable.
    position: Position,
}

/// What shows that a message repeats an earlier one.
#[derive(Clone)]
pub(crate) struct DuplicateId {
    pub(crate) hash: KeyHash,
    /// The sender's history, if the id is that of a send. Otherwise the destination keeps the id.
    pub(crate) history: Option<Arc<DuplicateWindow>>,
}

impl DuplicateId {
    /// Returns the window that keeps the id of a message for `target`, and its key in that window.
    /// The key differs for each of the targets that share the window.
    pub(crate) fn locate(
        &self,
        router: &Router,
        target: &Target,
    ) -> (Arc<DuplicateWindow>, KeyHash) {
        let Target { destination, subscription } = target;
        let mut key = u128::from_le_bytes(self.hash)
            ^ subscription.as_deref().map_or(0, |name| u128::from_le_bytes(key_hash(name)));
        let window = match &self.history {
            Some(history) => {
                key ^= xxh3_128_with_seed(
                    destination.name().as_bytes(),
                    1 + destination.kind() as u64,
                );
                Arc::clone(history)
            }
            None => router.duplicates.window(router, destination),
        };
        (window, key.to_le_bytes())
    }
}

impl DuplicateWindow {
    /// Creates an empty window for `capacity` ids. `name` is what it belongs to.
    pub(crate) fn new(
        router: &Router,
        name: &str,
        store: QueueStore,
        capacity: usize,
    ) -> Arc<Self> {
        let (id, base_size) = (store.id, WINDOW_SIZE + 2 * name.len());
        let ids = DuplicateIds {
            store,
            capacity,
            journaled: IdSet::default(),
            transient: IdSet::default(),
            memory: router.resources.metadata().charge(base_size),
            base_size,
            quota: None,
            is_durable: router.disk.exists(),
            next_check: None,
            was_needed: true,
            position: 0,
        };
        Arc::new(Self { id, ids: Mutex::new(ids) })
    }
}

impl DuplicateIds {
    /// Fills a new window with the ids that the journal has.
    pub(crate) fn restore(&mut self, stored: &StoredQueue<'_>) {
        self.journaled = IdSet::of(stored.duplicates().clone());
        self.update_permit();
    }

    /// Returns how many ids the journal has.
    pub(crate) fn len(&self) -> usize {
        self.journaled.len()
    }

    pub(crate) fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity;
    }

    /// Deletes the window from the journal. Later ids are kept only in memory.
    pub(crate) fn delete(&mut self, effects: &mut Effects) {
        self.is_durable = false;
        self.store.delete(effects);
    }

    pub(crate) fn contains(&self, id: &KeyHash) -> bool {
        self.journaled.contains(id) || self.transient.contains(id)
    }

    pub(crate) fn count_for(&mut self, quota: Option<Permit>) {
        self.quota = quota;
    }

    /// Adds an id, and returns whether it is new.
    ///
    /// An id survives a restart only if its message does. Otherwise a send that is repeated after a
    /// crash would be dropped although the first one was lost.
    pub(crate) fn insert(&mut self, id: KeyHash, persistent: bool, effects: &mut Effects) -> bool {
        self.was_needed = true;
        if self.contains(&id) {
            return false;
        } else if persistent && self.is_durable {
            self.store.define(Log::Journal, effects);
            effects.record(Log::Journal, QueueOp::AddDuplicateId(self.store.id, id, self.capacity));
            if let Some(chunk) = self.journaled.push(id, self.capacity) {
                effects.share_ids(self.store.id, chunk);
            }
        } else {
            self.transient.push(id, self.capacity);
        }
        self.update_permit();
        true
    }

    /// Ensures that a duplicate is confirmed no sooner than its original. It is called after the
    /// records of a batch have been staged.
    pub(crate) fn order_confirmations(&mut self, effects: &mut Effects) {
        effects.depend_on(self.position);
        self.position = effects.position(Log::Journal);
    }

    fn update_permit(&mut self) {
        self.memory
            .track(self.base_size + self.journaled.memory_size() + self.transient.memory_size());
    }

    /// Sets the next check or, without one, deletes the window from the journal. The caller holds
    /// the window's map entry, so the journal never has two windows for one destination.
    fn keep_until(
        &mut self,
        change: &mut Change<'_>,
        destination: &Destination,
        to: Option<MonotonicTime>,
    ) {
        let from = std::mem::replace(&mut self.next_check, to);
        change.router.timers.set_for_window(
            self.store.id,
            destination,
            DeadlineChange { from, to },
        );
        if to.is_none() {
            self.delete(change.effects);
            change.stage();
        }
    }
}

impl DuplicateDetector {
    /// Returns the number of windows.
    pub(crate) fn len(&self) -> usize {
        self.windows.len()
    }

    /// Gives each window the capacity that `policies` set. A smaller one applies from its next id.
    pub(crate) fn follow(&self, policies: &Policies) {
        for window in &self.windows {
            let capacity = policies.for_destination(window.key()).duplicate_window;
            window.ids.lock().set_capacity(capacity);
        }
    }

    pub(crate) fn has_window(&self, destination: &Destination) -> bool {
        self.windows.contains_key(destination)
    }

    /// Returns how many ids a destination's window has, unless it is full and cannot grow.
    pub(crate) fn growing_len(&self, destination: &Destination) -> Option<usize> {
        let window = Arc::clone(&*self.windows.get(destination)?);
        let ids = window.ids.lock();
        Some(ids.journaled.len() + ids.transient.len()).filter(|len| *len != ids.capacity)
    }

    /// Returns the window of a destination, which is created if necessary.
    pub(crate) fn window(
        &self,
        router: &Router,
        destination: &Destination,
    ) -> Arc<DuplicateWindow> {
        let create = || {
            let name = destination.name().to_owned();
            let definition = match destination.kind() {
                Kind::Topic => Definition::TopicDuplicates(name),
                _ => Definition::QueueDuplicates(name),
            };
            new_window(router, destination, QueueStore::new(router.ids.next(), Some(definition)))
        };
        Arc::clone(&self.windows.entry(destination.clone()).or_insert_with(create))
    }

    pub(crate) fn restore(
        &self,
        router: &Router,
        destination: Destination,
        stored: &StoredQueue<'_>,
    ) {
        let window = new_window(router, &destination, QueueStore::restored(stored.id));
        window.ids.lock().restore(stored);
        self.windows.insert(destination, window);
    }

    /// Deletes a window if, since the previous check, its destination has not existed and no id has
    /// been added. Otherwise it sets the next check.
    pub(crate) fn expire_if_unused(&self, change: &mut Change<'_>, destination: &Destination) {
        let router = change.router;
        let exists = destination_exists(router, destination);
        let timeout = router
            .settings
            .policies()
            .for_destination(&router.network.without_node(destination))
            .duplicate_timeout;
        self.windows.remove_if(destination, |_, window| {
            let mut ids = window.ids.lock();
            // A sender that holds a reference to the window may be about to add to it.
            let is_needed = exists || Arc::strong_count(window) > 1;
            let stays = std::mem::replace(&mut ids.was_needed, is_needed) || is_needed;
            let next = stays.then(|| change.effects.now.monotonic + timeout.max(MIN_TIMEOUT));
            ids.keep_until(change, destination, next);
            !stays
        });
    }

    /// Deletes the window of a destination.
    pub(crate) fn forget(&self, change: &mut Change<'_>, destination: &Destination) {
        self.windows.remove_if(destination, |_, window| {
            window.ids.lock().keep_until(change, destination, None);
            true
        });
    }
}

/// A topic counts as existing while a subscription names it exactly. Counting wildcards would keep
/// the window of every matching topic for ever.
fn destination_exists(router: &Router, destination: &Destination) -> bool {
    let names_topic = |queue: &Arc<Queue>| {
        let mut topics = queue.subscription().into_iter().flat_map(|found| found.topics.targets());
        topics.any(|topic| topic.destination == *destination)
    };
    match destination.kind().is_topic() {
        true => router.subscriptions.matching(destination).iter().any(names_topic),
        false => router.queues.contains(destination),
    }
}

fn new_window(
    router: &Router,
    destination: &Destination,
    store: QueueStore,
) -> Arc<DuplicateWindow> {
    let capacity = router.settings.policies().for_destination(destination).duplicate_window;
    let window = DuplicateWindow::new(router, destination.name(), store, capacity);
    let to = Some(MonotonicTime::MIN);
    let mut ids = window.ids.lock();
    ids.is_durable &= !destination.kind().is_temporary();
    ids.next_check = to;
    drop(ids);
    router.timers.set_for_window(window.id, destination, DeadlineChange { from: None, to });
    window
}
