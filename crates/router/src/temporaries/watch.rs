//! What one connection has been told, and has yet to be told, about temporary destinations.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferrymq_jms::{ConsumerId, Destination, Event};
use ferrymq_system::Permit;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use crate::effects::Effects;
use crate::mailbox::Mailbox;

/// How many of the names that it has learnt from messages a watch keeps, and how many while metadata
/// is scarce. The oldest is then reported as deleted.
const MAX_REVEALED: usize = 16 << 10;
const MIN_REVEALED: usize = 32;

/// About how much metadata a name takes in one of a watch's tables, and how much output its event
/// takes, besides its text.
const NAME_SIZE: usize = 96;
const EVENT_SIZE: usize = 400;

/// The signal with which a watch wakes its connection. No consumer has this id.
const SIGNAL: ConsumerId = ConsumerId(u64::MAX);

pub(crate) struct TemporaryWatch {
    mailbox: Arc<Mailbox>,
    has_changes: AtomicBool,
    names: Mutex<Names>,
}

struct Names {
    /// The destinations that exist as far as the client knows.
    told: HashSet<Destination>,
    /// The destinations about which the client is wrong, each with whether it exists.
    changes: HashMap<Destination, bool>,
    /// The names that came from messages, oldest first. Some may have been deleted since.
    revealed: VecDeque<Destination>,
    /// The length of the longest name so far, which is counted for every name.
    longest: usize,
    metadata: Permit,
}

impl TemporaryWatch {
    pub(crate) fn new(mailbox: Arc<Mailbox>) -> Arc<Self> {
        let (told, changes, revealed, has_changes) = Default::default();
        let names =
            Names { told, changes, revealed, longest: 0, metadata: mailbox.metadata.charge(0) };
        Arc::new(Self { mailbox, has_changes, names: Mutex::new(names) })
    }

    #[inline]
    pub(crate) fn has_changes(&self) -> bool {
        self.has_changes.load(Ordering::SeqCst)
    }

    /// Adds changes to `events` until they fill `room` bytes.
    pub(crate) fn collect(&self, mut room: usize, events: &mut Vec<Event>) {
        let names = &mut *self.names.lock();
        let mut changes = names.changes.extract_if(|_, _| true);
        while room > 0
            && let Some((name, exists)) = changes.next()
        {
            room = room.saturating_sub(EVENT_SIZE + name.name().len());
            let _ = if exists { names.told.insert(name.clone()) } else { names.told.remove(&name) };
            events.push(Event::TemporaryChanged(name, exists));
        }
        self.has_changes.store(!names.changes.is_empty(), Ordering::SeqCst);
        names.update_permit();
    }

    /// Records whether a destination exists. While metadata is scarce a new one is left out, and the
    /// client learns of it only from a message.
    pub(super) fn post(&self, name: &Destination, exists: bool, effects: &mut Effects) {
        let mut names = self.names.lock();
        if names.told.contains(name) == exists {
            names.changes.remove(name);
        } else if !exists || names.may_grow() {
            names.longest = names.longest.max(name.name().len());
            names.changes.insert(name.clone(), exists);
            if !self.has_changes.swap(true, Ordering::SeqCst) {
                effects.wakers.extend(self.mailbox.post(SIGNAL));
            }
        }
        names.update_permit();
    }

    pub(super) fn has_told(&self, name: &Destination) -> bool {
        self.names.lock().told.contains(name)
    }

    /// Records that the client is told of a destination now, and returns whether that is news.
    pub(super) fn reveal(&self, name: &Destination) -> bool {
        let names = &mut *self.names.lock();
        names.changes.remove(name);
        if names.revealed.len() > 2 * names.told.len() {
            names.revealed.retain(|name| names.told.contains(name));
        }
        let limit = if names.may_grow() { MAX_REVEALED } else { MIN_REVEALED };
        if names.revealed.len() >= limit
            && let Some(oldest) =
                names.revealed.pop_front().filter(|name| names.told.contains(name))
        {
            names.changes.insert(oldest, false);
            self.has_changes.store(true, Ordering::SeqCst);
        }
        names.longest = names.longest.max(name.name().len());
        names.revealed.push_back(name.clone());
        let is_news = names.told.insert(name.clone());
        names.update_permit();
        is_news
    }
}

impl Names {
    fn may_grow(&self) -> bool {
        self.metadata.budget().allowance(self.metadata.bytes()) > 0
    }

    fn update_permit(&mut self) {
        if self.told.capacity() + self.changes.capacity() > 8 * (self.len() + 8) {
            self.told.shrink_to_fit();
            self.changes.shrink_to_fit();
        }
        self.metadata.track(self.len() * (NAME_SIZE + self.longest));
    }

    fn len(&self) -> usize {
        self.told.len() + self.changes.len() + self.revealed.len()
    }
}
