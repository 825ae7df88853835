//! Watches, which tell a connection about the queues that match a wildcard as they are created.

use std::sync::Arc;

use ferrymq_jms::{ConsumerId, Destination};
use ferrymq_system::Permit;
use foldhash::HashSet;
use parking_lot::{Mutex, RwLock};

use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::pattern::Pattern;
use crate::trie::Trie;

/// The memory for one word of a wildcard, in its own trie and in that of all watches.
const WORD_SIZE: usize = 400;

/// All watches. No lock is held with this one, except a watch's own and a mailbox.
#[derive(Default)]
pub(crate) struct QueueWatches(RwLock<Trie<Arc<QueueWatch>>>);

/// One connection's interest in the queues that match one wildcard.
pub(crate) struct QueueWatch {
    pub(crate) id: u64,
    pub(crate) pattern: Pattern,
    /// Whether the watch is for a consumer on this broker, and not for another node.
    is_local: bool,
    mailbox: Arc<Mailbox>,
    /// The id that is posted to the mailbox when there are new names.
    listener: ConsumerId,
    announced: Mutex<Announced>,
}

/// The names that the connection has yet to act on, and the permit for them and for the watch.
struct Announced {
    names: Vec<Destination>,
    metadata: Permit,
}

impl QueueWatches {
    pub(crate) fn add(&self, watch: QueueWatch) -> Arc<QueueWatch> {
        let watch = Arc::new(watch);
        self.0.write().insert(watch.pattern.name().name(), watch.id, Arc::clone(&watch));
        watch
    }

    pub(crate) fn remove(&self, watch: &QueueWatch) {
        self.0.write().remove(watch.pattern.name().name(), watch.id);
    }

    /// Tells the matching watches that a queue has been created, or has become free to consume from.
    pub(crate) fn announce(&self, name: &Destination, effects: &mut Effects) {
        let watches = self.0.read();
        if !watches.is_empty() {
            watches.matches(name).for_each(|watch| watch.announce(name, effects));
        }
    }

    /// Returns the ids of the watches of this broker's own consumers that match a queue.
    pub(crate) fn local_matches(&self, name: &Destination) -> HashSet<u64> {
        let watches = self.0.read();
        let matches = |watch: &&Arc<QueueWatch>| watch.is_local && watch.pattern.matches(name);
        watches.matches(name).filter(matches).map(|watch| watch.id).collect()
    }

    /// Returns the wildcards that this broker's own consumers use.
    pub(crate) fn local_patterns(&self) -> HashSet<Destination> {
        let watches = self.0.read();
        let local = watches.values().into_iter().filter(|watch| watch.is_local);
        local.map(|watch| watch.pattern.name().clone()).collect()
    }
}

impl QueueWatch {
    pub(crate) fn new(
        id: u64,
        pattern: Destination,
        is_local: bool,
        mailbox: &Arc<Mailbox>,
        listener: ConsumerId,
    ) -> Self {
        let metadata = mailbox.metadata.charge(Self::size_for(&pattern));
        let announced = Announced { names: Vec::new(), metadata }.into();
        let (pattern, mailbox) = (Pattern::new(pattern), Arc::clone(mailbox));
        Self { id, pattern, is_local, mailbox, listener, announced }
    }

    /// Returns the memory that a watch of `pattern` takes.
    pub(crate) fn size_for(pattern: &Destination) -> usize {
        let name = pattern.name();
        size_of::<Self>() + 3 * name.len() + name.split('.').count() * WORD_SIZE
    }

    /// Passes a queue's name to the connection, if the wildcard matches it.
    pub(crate) fn announce(&self, name: &Destination, effects: &mut Effects) {
        if !self.pattern.matches(name) {
            return;
        }
        let mut announced = self.announced.lock();
        announced.metadata.add(2 * size_of::<Destination>() + name.name().len());
        announced.names.push(name.clone());
        if announced.names.len() == 1 {
            effects.wakers.extend(self.mailbox.post(self.listener));
        }
    }

    /// Returns whether there are names to take.
    pub(crate) fn has_announced(&self) -> bool {
        !self.announced.lock().names.is_empty()
    }

    /// Removes and returns up to `most` of the names that were announced. The connection is not
    /// notified again until it has taken them all.
    pub(crate) fn take_announced(&self, most: usize) -> Vec<Destination> {
        let Announced { names, metadata } = &mut *self.announced.lock();
        let taken: Vec<_> = names.drain(..most.min(names.len())).collect();
        if names.is_empty() {
            *names = Vec::new();
            metadata.resize(Self::size_for(self.pattern.name()));
        }
        taken
    }
}
