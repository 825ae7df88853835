//! The temporary queues and topics, and the connections that are told when those come and go.

mod watch;

use std::sync::{Arc, Weak};

use dashmap::{DashMap, Entry};
use ferrymq_jms::{Condition, Destination, Kind, Refusal};
use foldhash::HashMap;
use parking_lot::RwLock;
use uuid::Uuid;

pub(crate) use self::watch::TemporaryWatch;
use crate::Router;
use crate::change::Change;
use crate::connections::UserName;
use crate::effects::Effects;
use crate::queue::Role;
use crate::queues::gone;

/// The registry of temporary destinations.
///
/// Whoever knows the name of one can send to it. A watch therefore learns only the names of its own
/// user, and those in the messages that its connection receives.
#[derive(Default)]
pub(crate) struct Temporaries {
    by_name: DashMap<Destination, Temporary>,
    /// The watches of each user, by connection.
    watches: RwLock<HashMap<UserName, HashMap<u64, Arc<TemporaryWatch>>>>,
}

/// The connection that has created a temporary destination, and alone may consume from it.
#[derive(Clone)]
pub(crate) struct Owner {
    pub(crate) connection: u64,
    pub(crate) user: UserName,
}

struct Temporary {
    owner: Owner,
    /// The watches that have learnt the name from a message.
    revealed_to: Vec<Weak<TemporaryWatch>>,
}

/// Returns a name for a temporary queue or topic that nobody can guess.
pub(crate) fn random_name(router: &Router, kind: Kind) -> Destination {
    let kind = if kind.is_topic() { Kind::TemporaryTopic } else { Kind::TemporaryQueue };
    let name = Destination::new(kind, Uuid::new_v4().simple().to_string());
    router.network.localize_address(name.into()).destination().clone()
}

impl Temporaries {
    pub(crate) fn create(
        &self,
        change: &mut Change<'_>,
        name: &Destination,
        owner: Owner,
    ) -> Result<(), Refusal> {
        let Entry::Vacant(entry) = self.by_name.entry(name.clone()) else {
            return Err(Condition::Locked.because(format!("{name} belongs to another connection")));
        };
        drop(entry.insert(Temporary { owner: owner.clone(), revealed_to: Vec::new() }));
        let router = change.router;
        if name.kind().is_topic() {
            router.subscriptions.add_temporary_topic();
        } else {
            let queue = change.new_queue(router.ids.next(), Role::Queue(name.clone()));
            router.queues.insert(name.clone(), Arc::clone(&queue));
            // The lists learn of a queue at the end of an update.
            change.update(&queue, |_, _| ());
        }
        self.notify(&owner, name, true, change.effects);
        Ok(())
    }

    /// Deletes a temporary destination with its messages, and cancels its consumers.
    pub(crate) fn delete(&self, change: &mut Change<'_>, name: &Destination) {
        let Some((_, Temporary { owner, revealed_to })) = self.by_name.remove(name) else { return };
        if name.kind().is_topic() {
            change.router.subscriptions.delete_temporary_topic(change, name, &gone(name));
        }
        change.router.queues.delete(change, name, gone(name));
        self.notify(&owner, name, false, change.effects);
        for watch in revealed_to.iter().filter_map(Weak::upgrade) {
            watch.post(name, false, change.effects);
        }
    }

    /// Returns the id of the connection that created a temporary destination.
    pub(crate) fn owner(&self, name: &Destination) -> Result<u64, Refusal> {
        self.by_name.get(name).map(|found| found.owner.connection).ok_or_else(|| gone(name))
    }

    /// Starts a watch for the connection `of`, and tells it of the destinations that exist.
    pub(crate) fn watch(&self, of: Owner, watch: &Arc<TemporaryWatch>, effects: &mut Effects) {
        let Owner { connection, user } = of;
        self.watches.write().entry(user.clone()).or_default().insert(connection, Arc::clone(watch));
        for found in &self.by_name {
            if found.owner.user == user && found.owner.connection != connection {
                watch.post(found.key(), true, effects);
            }
        }
    }

    pub(crate) fn unwatch(&self, Owner { connection, user }: Owner) {
        self.watches.write().entry(user).or_default().remove(&connection);
    }

    /// Implements [`ferrymq_jms::Broker::reveal_temporary`] for the connection `to`.
    pub(crate) fn reveal(
        &self,
        router: &Router,
        name: &Destination,
        to: u64,
        watch: &Arc<TemporaryWatch>,
    ) -> bool {
        if watch.has_told(name) {
            return false;
        }
        let Some(mut found) = self.by_name.get_mut(name) else {
            // Only its own node knows whether a destination there still exists.
            return router.network.check_is_local(router, name).is_err() && watch.reveal(name);
        };
        if found.owner.connection == to {
            return false;
        } else if found.revealed_to.len() == found.revealed_to.capacity() {
            found.revealed_to.retain(|watch| watch.strong_count() > 0);
            found.revealed_to.sort_unstable_by_key(Weak::as_ptr);
            found.revealed_to.dedup_by_key(|watch| watch.as_ptr());
        }
        found.revealed_to.push(Arc::downgrade(watch));
        watch.reveal(name)
    }

    /// Tells the other connections of a destination's user whether it exists.
    fn notify(&self, owner: &Owner, name: &Destination, exists: bool, effects: &mut Effects) {
        for (connection, watch) in self.watches.read().get(&owner.user).into_iter().flatten() {
            if *connection != owner.connection {
                watch.post(name, exists, effects);
            }
        }
    }
}
