//! Per-user quotas on connections, destinations and stored bytes.
//!
//! A destination belongs to the user whose client created it, and a dead-letter queue to the user of
//! the queue that first needed it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytesize::ByteSize;
use dashmap::DashMap;
use ferrymq_jms::{Condition, Refusal};
use ferrymq_system::{Budget, Permit};
use parking_lot::RwLock;
use serde::Deserialize;

use crate::queue::Queue;

/// One user's table under `[quotas]` in the settings file.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    connections: Option<usize>,
    destinations: Option<usize>,
    stored: Option<ByteSize>,
}

/// The users that have connections or destinations, or have had them.
pub(crate) struct Tenants {
    quotas: RwLock<BTreeMap<String, Quota>>,
    by_name: DashMap<Arc<str>, Arc<Tenant>>,
}

/// What one user has.
pub(crate) struct Tenant {
    name: Arc<str>,
    connections: Arc<Budget>,
    destinations: Arc<Budget>,
    /// The size of the messages in the user's destinations and open transactions. It is counted
    /// only if it is limited.
    stored: Option<Arc<Budget>>,
}

/// Checks the quotas on stored bytes for one send, which may join the queues of several users.
pub(crate) struct QuotaCheck<'a> {
    sender: Option<&'a Arc<Tenant>>,
    /// What the send adds for each user.
    added: Vec<(&'a Arc<Tenant>, usize)>,
}

impl Quota {
    /// The name under which the settings give the quota of every user who has none of their own.
    pub const EVERY_USER: &str = "*";

    /// Returns `wanted` as a broker that started with `initial` can apply it, and the names whose
    /// `stored` limit needs a restart. A user's bytes are counted only if they were limited from
    /// the start, and they stay counted when the limit is lifted.
    pub fn applicable(
        initial: &BTreeMap<String, Self>,
        wanted: &BTreeMap<String, Self>,
    ) -> (BTreeMap<String, Self>, Vec<String>) {
        let (mut quotas, mut uncounted) = (BTreeMap::new(), Vec::new());
        for name in initial.keys().chain(wanted.keys()) {
            let mut quota = Self::of(wanted, name);
            if Self::of(initial, name).stored.is_some() {
                quota.stored.get_or_insert(ByteSize(u64::MAX));
            } else if quota.stored.take().is_some() && !quotas.contains_key(name) {
                uncounted.push(name.clone());
            }
            quotas.insert(name.clone(), quota);
        }
        (quotas, uncounted)
    }

    fn of(quotas: &BTreeMap<String, Self>, user: &str) -> Self {
        quotas.get(user).or(quotas.get(Self::EVERY_USER)).copied().unwrap_or_default()
    }
}

impl<'a> QuotaCheck<'a> {
    pub(crate) fn new(sender: Option<&'a Arc<Tenant>>) -> Self {
        Self { sender, added: Vec::new() }
    }

    /// Checks that `bytes` may join a queue that has `stored` bytes now.
    pub(crate) fn add(
        &mut self,
        queue: &'a Queue,
        stored: usize,
        bytes: usize,
    ) -> Result<(), Refusal> {
        let is_senders =
            |owner: &Arc<Tenant>| self.sender.is_some_and(|sender| Arc::ptr_eq(sender, owner));
        // A non-durable subscriber that exceeds its quota is cancelled, and refuses no publisher.
        if queue.is_transient() {
            return Ok(());
        } else if let Some(sender) =
            self.sender.filter(|_| !queue.tenant.as_ref().is_some_and(is_senders))
        {
            // Another user's queue must not be a way around the sender's own quota.
            sender.check_stored(stored + bytes)?;
        }
        let Some(owner) = queue.tenant.as_ref().filter(|owner| owner.limits_stored()) else {
            return Ok(());
        };
        let index = self.added.iter().position(|(known, _)| Arc::ptr_eq(known, owner));
        let (_, added) = match index {
            Some(index) => &mut self.added[index],
            None => self.added.push_mut((owner, 0)),
        };
        *added += bytes;
        owner.check_stored(*added)
    }
}

impl Tenants {
    pub(crate) fn new(quotas: BTreeMap<String, Quota>) -> Self {
        Self { quotas: quotas.into(), by_name: DashMap::new() }
    }

    /// Replaces the quotas. A user keeps what already exceeds a new limit.
    pub(crate) fn set_quotas(&self, quotas: &BTreeMap<String, Quota>) {
        self.quotas.write().clone_from(quotas);
        self.by_name.iter().for_each(|tenant| tenant.follow(Quota::of(quotas, tenant.key())));
    }

    pub(crate) fn all(&self) -> Vec<Arc<Tenant>> {
        self.by_name.iter().map(|tenant| Arc::clone(&tenant)).collect()
    }

    pub(crate) fn get(&self, name: &str) -> Arc<Tenant> {
        let create = || {
            let quota = Quota::of(&self.quotas.read(), name);
            let [connections, destinations] = [0; 2].map(Budget::new);
            let stored = quota.stored.map(|_| Budget::new(0));
            let tenant = Tenant { name: name.into(), connections, destinations, stored };
            tenant.follow(quota);
            Arc::new(tenant)
        };
        Arc::clone(&self.by_name.entry(name.into()).or_insert_with(create))
    }
}

impl Tenant {
    fn follow(&self, Quota { connections, destinations, stored }: Quota) {
        self.connections.set_limit(connections.unwrap_or(usize::MAX));
        self.destinations.set_limit(destinations.unwrap_or(usize::MAX));
        let stored = stored.and_then(|limit| limit.0.try_into().ok()).unwrap_or(usize::MAX);
        self.stored.iter().for_each(|budget| budget.set_limit(stored));
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Returns the budgets for connections, destinations and stored bytes, each if it is limited.
    pub(crate) fn limited_budgets(&self) -> [Option<&Budget>; 3] {
        [Some(&*self.connections), Some(&*self.destinations), self.stored.as_deref()]
            .map(|budget| budget.filter(|budget| budget.limit() < usize::MAX))
    }

    /// Counts a connection for as long as the permit is kept, unless the user has too many.
    pub(crate) fn add_connection(&self) -> Result<Permit, Refusal> {
        let (permit, limit) = (self.connections.charge(1), self.connections.limit());
        let is_within = self.connections.used() <= limit;
        is_within.then_some(permit).ok_or_else(|| self.refusal(format!("connections ({limit})")))
    }

    /// Checks that the user may create one more destination.
    pub(crate) fn check_new_destination(&self) -> Result<(), Refusal> {
        let limit = self.destinations.limit();
        let is_within = self.destinations.used() < limit;
        is_within.then_some(()).ok_or_else(|| self.refusal(format!("destinations ({limit})")))
    }

    /// Counts a destination for as long as the permit is kept.
    pub(crate) fn add_destination(&self) -> Permit {
        self.destinations.charge(1)
    }

    /// Returns an empty permit for stored bytes, if those are limited.
    pub(crate) fn stored_permit(&self) -> Option<Permit> {
        self.stored.as_ref().map(|stored| stored.charge(0))
    }

    #[inline]
    pub(crate) fn limits_stored(&self) -> bool {
        self.stored.is_some()
    }

    /// Checks that the user may store `bytes` more.
    pub(crate) fn check_stored(&self, bytes: usize) -> Result<(), Refusal> {
        match &self.stored {
            Some(stored) if stored.used().saturating_add(bytes) > stored.limit() => {
                Err(self.refusal(format!("stored messages ({})", ByteSize(stored.limit() as u64))))
            }
            _ => Ok(()),
        }
    }

    fn refusal(&self, quota: String) -> Refusal {
        Condition::LimitExceeded
            .because(format!("the user {:?} has reached the quota on {quota}", self.name))
    }
}
