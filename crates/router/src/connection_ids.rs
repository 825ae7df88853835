//! The ids that clients choose for their connections, and keep when they reconnect.
//!
//! One connection at a time has an id. The id also has the history of its client's latest sends,
//! which outlives a lost connection and a restart, because the client then repeats those sends.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Condition, ConnectionClaim, Refusal};
use ferrymq_store::{Definition, StoredQueue};
use ferrymq_system::clock::MonotonicTime;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Router;
use crate::change::Change;
use crate::connections::UserName;
use crate::duplicates::DuplicateWindow;
use crate::effects::Effects;
use crate::queue_store::QueueStore;
use crate::recent_keys::RecentKeys;

/// How long the history of a client that does not return is kept, unless metadata is scarce.
const HISTORY_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// One claim deletes at most this many histories, which is more than it can add.
const MAX_DELETED_PER_CLAIM: usize = 8;

/// The ids that are in use, or that have a history.
#[derive(Default)]
pub(crate) struct ConnectionIds(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_id: HashMap<Arc<str>, Entry>,
    /// The ids that no connection has, by when they were given up.
    absent: BTreeSet<(MonotonicTime, Arc<str>)>,
    /// The users of the ids after which temporary destinations have been named. Another user who took
    /// such an id could create the same destinations, and would get their late replies.
    reserved: RecentKeys<UserName>,
}

struct Entry {
    user: UserName,
    holder: Holder,
    history: Option<Arc<DuplicateWindow>>,
}

enum Holder {
    /// The router's id of the connection. Dropping the sender wakes those who wait for the id.
    Connection(u64, watch::Sender<()>),
    AbsentSince(MonotonicTime),
}

/// The result of [`ConnectionIds::claim`].
pub(crate) enum Claimed {
    /// The connection has the id, with this history.
    Yes(Option<Arc<DuplicateWindow>>),
    /// An earlier connection has been asked to close. The channel closes once it has.
    NotYet(watch::Receiver<()>),
}

impl ConnectionIds {
    pub(crate) fn claim(
        &self,
        change: &mut Change<'_>,
        ConnectionClaim { id, is_reconnect }: ConnectionClaim<'_>,
        user: UserName,
        connection: u64,
    ) -> Result<Claimed, Refusal> {
        let table = &mut *self.0.lock();
        table.delete_unneeded(change, id);
        let refuse = |condition: Condition, by| {
            Err(condition.because(format!("the connection id {id:?} is in use by {by}")))
        };
        // Temporary destinations are named after the id, which other users see in messages.
        let owner = table.by_id.get(id).map(|entry| &entry.user).or_else(|| table.reserved.get(id));
        if owner.is_some_and(|owner| owner.is_some() && user.is_some() && *owner != user) {
            return refuse(Condition::Forbidden, "another user");
        }
        match table.by_id.get(id) {
            Some(Entry { holder: Holder::Connection(earlier, released), .. }) if is_reconnect => {
                let reason = Condition::TakenOver.because("the client has connected again");
                change.router.connections.get(*earlier).inspect(|info| info.request_close(reason));
                return Ok(Claimed::NotYet(released.subscribe()));
            }
            Some(Entry { holder: Holder::Connection(..), .. }) => {
                return refuse(Condition::ClientIdInUse, "another connection");
            }
            _ => {}
        }
        let mut history = table.remove(id);
        delete(history.take_if(|_| !is_reconnect), change.effects);
        let holder = Holder::Connection(connection, watch::Sender::new(()));
        table.by_id.insert(id.into(), Entry { user, holder, history: history.clone() });
        Ok(Claimed::Yes(history))
    }

    /// Keeps other users from claiming an id for a while after it is given up.
    pub(crate) fn reserve(&self, id: &str, user: UserName) {
        self.0.lock().reserved.insert(id, user);
    }

    /// Gives up an id. Its `history` is kept for the client's return.
    pub(crate) fn release(
        &self,
        id: Arc<str>,
        history: Option<Arc<DuplicateWindow>>,
        now: MonotonicTime,
    ) {
        let table = &mut *self.0.lock();
        if let Some((entry, history)) = table.by_id.remove(&id).zip(history) {
            table.insert_absent(id, entry.user, history, now);
        }
    }

    pub(crate) fn restore(&self, change: &mut Change<'_>, id: &str, stored: &StoredQueue<'_>) {
        let history = DuplicateWindow::new(change.router, id, QueueStore::restored(stored.id), 0);
        history.ids.lock().restore(stored);
        let (user, now) = (stored.creator().map(Arc::from), change.effects.now.monotonic);
        let table = &mut *self.0.lock();
        // A crash can come between a new history and the deletion of the id's previous one.
        delete(table.remove(id), change.effects);
        table.insert_absent(id.into(), user, history, now);
    }
}

impl Table {
    fn insert_absent(
        &mut self,
        id: Arc<str>,
        user: UserName,
        history: Arc<DuplicateWindow>,
        since: MonotonicTime,
    ) {
        self.absent.insert((since, Arc::clone(&id)));
        let (holder, history) = (Holder::AbsentSince(since), Some(history));
        self.by_id.insert(id, Entry { user, holder, history });
    }

    /// Forgets an id, and returns its history.
    fn remove(&mut self, id: &str) -> Option<Arc<DuplicateWindow>> {
        let (id, entry) = self.by_id.remove_entry(id)?;
        if let Holder::AbsentSince(since) = entry.holder {
            self.absent.remove(&(since, id));
        }
        entry.history
    }

    /// Deletes the oldest histories of absent clients, other than that of the id `wanted`.
    fn delete_unneeded(&mut self, Change { router, effects }: &mut Change<'_>, wanted: &str) {
        for _ in 0..MAX_DELETED_PER_CLAIM {
            let is_scarce = router.resources.metadata().available() == 0
                || self.absent.len() > router.settings.limits().destinations;
            let is_unneeded = |(since, id): &&(MonotonicTime, Arc<str>)| {
                **id != *wanted
                    && (is_scarce || effects.now.monotonic.since(*since) > HISTORY_TIMEOUT)
            };
            let Some((_, id)) = self.absent.first().filter(is_unneeded).cloned() else { return };
            delete(self.remove(&id), effects);
        }
    }
}

/// Creates the history for the id of a connection that has these `effects`.
pub(crate) fn new_history(router: &Router, id: &str, effects: &Effects) -> Arc<DuplicateWindow> {
    let store = QueueStore::new(router.ids.next(), Some(Definition::SendHistory(id.into())));
    DuplicateWindow::new(router, id, store.created_by(effects.tenant.clone()), 0)
}

/// Deletes a history from the journal.
pub(crate) fn delete(history: Option<Arc<DuplicateWindow>>, effects: &mut Effects) {
    history.inspect(|history| history.ids.lock().delete(effects));
}
