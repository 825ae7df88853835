//! What a queue counts against the metadata budget, its user's quotas and its subscriber's lag.

use std::fmt;
use std::sync::Arc;

use bytesize::ByteSize;
use ferrymq_system::{Budget, Permit};

use super::{Queue, Role};
use crate::resources::Resources;
use crate::tenants::Tenant;

/// The memory for a queue's entries in the registries and the timers.
const REGISTRATION_SIZE: usize = 200;

/// The memory for one word of a subscription's topic in the trie.
const TOPIC_WORD_SIZE: usize = 200;

/// The permits of one queue.
pub(super) struct Account {
    metadata: Permit,
    /// The memory that the queue takes while it is empty, and its reserve.
    base_size: usize,
    _reserve: Permit,
    quotas: Option<Box<Quotas>>,
    /// For a non-durable subscription, counts its index against the connection of a consumer.
    index_lag: Option<Permit>,
}

/// What a queue counts against users' quotas.
#[derive(Default)]
struct Quotas {
    /// Counts the queue among its own user's destinations.
    _destination: Option<Permit>,
    /// Counts the messages' bytes against that user, if those are limited.
    stored: Option<Permit>,
    /// For each other user whose dead letters have come here, the most that may be left of them.
    others: Vec<Permit>,
}

/// The limit that a non-durable subscriber has passed, in bytes.
#[derive(Clone, Copy)]
pub(crate) enum Lag {
    Messages(usize),
    Index(usize),
    Quota(usize),
}

impl Account {
    pub(super) fn new(role: &Role, tenant: Option<&Tenant>, resources: &Resources) -> Self {
        // A name is also in the journal's definition and in the statistics.
        let names = match role {
            Role::Queue(name) => 3 * name.name().len(),
            Role::Internal { .. } => 0,
            Role::Subscription(subscription) => {
                let topics =
                    subscription.topics.targets().iter().map(|topic| topic.destination.name());
                let selector = subscription.filter.selector.as_ref();
                topics
                    .map(|name| 3 * name.len() + name.split('.').count() * TOPIC_WORD_SIZE)
                    .sum::<usize>()
                    + subscription.named.as_ref().map_or(0, |named| 3 * named.name.name.len())
                    + selector.map_or(0, |selector| selector.memory_size())
            }
        };
        let reserve = resources.reserve_for_queue();
        let base_size = size_of::<Queue>() + REGISTRATION_SIZE + names + reserve.bytes();
        let quotas = tenant.map(|tenant| {
            let (_destination, stored) = (Some(tenant.add_destination()), tenant.stored_permit());
            Box::new(Quotas { _destination, stored, others: Vec::new() })
        });
        Self {
            metadata: resources.metadata().charge(base_size),
            base_size,
            _reserve: reserve,
            quotas,
            index_lag: None,
        }
    }

    /// Counts the queue's indexes.
    #[inline]
    pub(super) fn set_heap_size(&mut self, bytes: usize) {
        self.metadata.track(self.base_size + bytes);
    }

    /// Returns whether the queue's user has a quota on stored bytes.
    #[inline]
    pub(super) fn limits_stored(&self) -> bool {
        self.quotas.as_ref().is_some_and(|quotas| quotas.stored.is_some())
    }

    /// Counts the queue's messages against its users' quotas.
    #[inline]
    pub(super) fn set_stored(&mut self, bytes: usize) {
        let Some(Quotas { stored, others, .. }) = self.quotas.as_deref_mut() else { return };
        others.iter_mut().for_each(|other| other.resize(other.bytes().min(bytes)));
        others.retain(|other| other.bytes() > 0);
        let of_others = others.iter().map(Permit::bytes).sum();
        stored.iter_mut().for_each(|stored| stored.resize(bytes.saturating_sub(of_others)));
    }

    /// Counts `bytes` that have joined the queue against `user`, even if the queue is not that user's.
    pub(super) fn charge_to(&mut self, user: &Tenant, bytes: usize) {
        let Some(permit) = user.stored_permit() else { return };
        let Quotas { stored, others, .. } = &mut **self.quotas.get_or_insert_default();
        let is_users = |known: &&Permit| Arc::ptr_eq(known.budget(), permit.budget());
        match stored.iter().chain(&*others).find(is_users) {
            Some(known) => known.add(bytes),
            None => others.push_mut(permit).add(bytes),
        }
    }

    /// Counts the queue's index against the lag of a connection, and returns the limit that the
    /// subscriber has passed, if any. `has_backlog` tells whether it is behind at all.
    pub(super) fn check_lag(
        &mut self,
        lag: &Arc<Budget>,
        index_size: usize,
        has_backlog: bool,
    ) -> Option<Lag> {
        self.index_lag.take_if(|permit| !Arc::ptr_eq(permit.budget(), lag));
        self.index_lag.get_or_insert_with(|| lag.charge(0)).resize(index_size);
        // Each subscription holds one reference. Those with far less than the average are spared.
        let is_large = 2 * index_size * Arc::strong_count(lag) >= lag.used();
        let stored =
            self.quotas.as_ref().and_then(|quotas| quotas.stored.as_ref()).map(Permit::budget);
        match stored.filter(|stored| has_backlog && stored.used() > stored.limit()) {
            Some(stored) => Some(Lag::Quota(stored.limit())),
            None => (lag.used() > lag.limit() && is_large).then(|| Lag::Index(lag.limit())),
        }
    }

    /// Lowers the queue's part of its connection's lag as its messages are consumed.
    #[inline]
    pub(super) fn limit_lag(&mut self, index_size: impl FnOnce() -> usize) {
        if let Some(permit) = &mut self.index_lag {
            permit.resize(index_size().min(permit.bytes()));
        }
    }

    /// Releases all but the memory, which a closed queue takes for as long as it is referred to.
    pub(super) fn close(&mut self) {
        (self.quotas, self.index_lag) = (None, None);
    }
}

impl fmt::Display for Lag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Messages(limit) | Self::Index(limit) | Self::Quota(limit)) = *self;
        let limit = ByteSize(limit as u64);
        match self {
            Self::Messages(_) => write!(f, "more than {limit} behind"),
            Self::Index(_) => {
                write!(f, "and its connection is behind by more than {limit} of index entries")
            }
            Self::Quota(_) => {
                write!(f, "and its user has reached the quota on stored messages ({limit})")
            }
        }
    }
}
