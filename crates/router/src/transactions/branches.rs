//! The table of XA branches, which belong to the broker and to no connection.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrymq_auth::User;
use ferrymq_jms::{Condition, Refusal, Xid};
use ferrymq_store::Position;
use ferrymq_system::{Budget, Permit};
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::branch::{Branch, State};
use crate::connections::UserName;
use crate::disk::Log;
use crate::effects::Effects;
use crate::queue::Queue;
use crate::recent_keys::RecentKeys;
use crate::subscriptions::Publisher;
use crate::{Router, quotas};

/// Prepared branches may keep this fraction of the memory for their messages. Others are paged out.
const MEMORY_DIVISOR: usize = 64;

pub(crate) struct Branches {
    table: Mutex<Table>,
    /// Keeps one connection from closing a branch while another applies settlements that are in it.
    gate: RwLock<()>,
    memory: Arc<Budget>,
}

#[derive(Default)]
struct Table {
    by_xid: BTreeMap<Xid, Arc<Branch>>,
    /// How many of each user's branches the journal has.
    stored: HashMap<UserName, usize>,
    /// The branches that were rolled back because a connection closed. A connection whose id is below
    /// the value might join one without knowing that, and could then commit only a part of it.
    abandoned: RecentKeys<u64>,
    /// The journal position at which every step so far is durable.
    position: Position,
}

pub(crate) fn unknown_branch(xid: &Xid) -> Refusal {
    Condition::UnknownTransaction.because(format!("there is no XA branch {xid}"))
}

impl Branches {
    pub(crate) fn new(memory_limit: usize) -> Self {
        let (table, gate) = Default::default();
        Self { table, gate, memory: Budget::new(memory_limit / MEMORY_DIVISOR) }
    }

    pub(crate) fn set_memory_limit(&self, memory_limit: usize) {
        self.memory.set_limit(memory_limit / MEMORY_DIVISOR);
    }

    /// Returns the branch `xid`. If it does not exist, it is begun by `connection`, which has the
    /// identities `from`.
    pub(crate) fn find_or_begin(
        &self,
        router: &Router,
        xid: &Xid,
        connection: u64,
        from: &[Publisher],
    ) -> Arc<Branch> {
        let Table { by_xid, abandoned, .. } = &mut *self.table.lock();
        let begin = || {
            let transaction = router.transactions.begin(&router.resources);
            if abandoned.get(&xid.to_string()).is_some_and(|first_safe| connection < *first_safe) {
                let reason = "a connection that had joined the branch has closed";
                router.transactions.fail(transaction, &Condition::RolledBack.because(reason));
            }
            Branch::new(router, xid.clone(), transaction, from.to_vec()).into()
        };
        Arc::clone(by_xid.entry(xid.clone()).or_insert_with(begin))
    }

    /// Remembers that a branch is rolled back because a connection closed. If that connection was the
    /// only one in it, its client can begin the branch again by repeating all of it.
    pub(super) fn record_abandoned(&self, router: &Router, xid: &Xid, was_shared: bool) {
        let first_safe = if was_shared { u64::MAX } else { router.ids.next_transient() };
        self.table.lock().abandoned.insert(&xid.to_string(), first_safe);
    }

    /// Returns a branch. Whatever the caller answers then waits until earlier steps are durable,
    /// because a crash could still bring back a branch that has just ended.
    pub(crate) fn find(&self, xid: &Xid, effects: &mut Effects) -> Option<Arc<Branch>> {
        let table = self.table.lock();
        effects.depend_on(table.position);
        table.by_xid.get(xid).cloned()
    }

    /// Returns the branches that are no longer open and that `user` may see, in order of id.
    pub(crate) fn closed(&self, user: Option<&User>) -> Vec<Arc<Branch>> {
        let table = self.table.lock();
        let closed = table.by_xid.values().filter(|branch| !branch.is_open());
        closed.filter(|branch| branch.is_for(user)).cloned().collect()
    }

    /// Returns whether a prepared branch has a message for `queue`.
    pub(crate) fn send_to(&self, queue: &Queue) -> bool {
        self.closed(None).iter().any(|branch| branch.sends_to(queue))
    }

    /// Keeps all open branches open until the result is dropped.
    pub(crate) fn keep_open(&self) -> RwLockReadGuard<'_, ()> {
        self.gate.read()
    }

    pub(super) fn exclude_settlements(&self) -> RwLockWriteGuard<'_, ()> {
        self.gate.write()
    }

    /// Checks that `branch` may be prepared, after which no disconnection frees what it holds.
    pub(super) fn check_room(&self, router: &Router, branch: &Branch) -> Result<(), Refusal> {
        let count = self.table.lock().stored.get(&branch.user).copied().unwrap_or(0);
        let (limit, what) =
            (router.settings.limits().transactions, "prepared XA branches of a user");
        quotas::check_quota(count, limit, what, "transactions")?;
        let size = branch.metadata.bytes();
        router.resources.check_metadata(count * size, size)
    }

    /// Returns the permit with which a prepared branch may keep `bytes` of messages in memory.
    pub(super) fn try_keep_in_memory(&self, bytes: usize) -> Option<Permit> {
        self.memory.try_acquire(bytes..=bytes, 0)
    }

    pub(super) fn insert_restored(&self, branch: Branch) {
        let mut table = self.table.lock();
        *table.stored.entry(branch.user.clone()).or_default() += 1;
        table.by_xid.insert(branch.xid.clone(), branch.into());
    }

    /// Follows a step that has been staged, and has left `branch` in `state`.
    pub(super) fn record_step(
        &self,
        branch: &Branch,
        was_stored: bool,
        state: &State,
        effects: &mut Effects,
    ) {
        let table = &mut *self.table.lock();
        effects.depend_on(table.position);
        table.position = effects.position(Log::Journal);
        let stored = table.stored.entry(branch.user.clone()).or_default();
        *stored = *stored + usize::from(state.is_stored()) - usize::from(was_stored);
        // The id of a branch that had already ended may belong to a new one.
        let is_listed = |found: &Arc<Branch>| std::ptr::eq(&**found, branch);
        if matches!(state, State::Ended) && table.by_xid.get(&branch.xid).is_some_and(is_listed) {
            table.by_xid.remove(&branch.xid);
        }
    }
}
