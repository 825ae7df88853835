//! Why a message has not left its queue: the rules of dispatch, asked about one message.

use ferrymq_jms::{Access, Message, Timestamp};

use super::State;
use super::consumer::Consumer;
use super::entry::{Entry, NewEntry};
use super::survey::Cursor;
use ferrymq_store::{DeliveryCounts, Seq};

/// What a message is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockedReason {
    /// A consumer has it, and has not acknowledged it.
    Held(BlockingConsumer),
    /// Its sender, or a policy, delayed it until then.
    Scheduled(Timestamp),
    /// It failed. The `last` failure makes a dead letter of it.
    Retry {
        due: Timestamp,
        failures: u16,
        last: u16,
    },
    /// Consumers have released it this many times in a row, so it waits before its next delivery.
    Released {
        due: Timestamp,
        releases: u16,
    },
    /// It will never be delivered, and is about to be cleared away.
    Expired,
    Paused,
    NoConsumer,
    /// It matches no consumer's selector.
    Unselected,
    /// Each consumer whose selector it matches has called it undeliverable.
    UndeliverableHere,
    /// The only consumer that is served will not take it, or has no room.
    Exclusive(BlockingConsumer),
    /// Another message of its group awaits a retry.
    GroupRetry,
    /// Its group is with a consumer that will not take it, or has no room.
    GroupOwner(BlockingConsumer),
    /// No consumer that would take it has room. This is the oldest of them.
    Full(BlockingConsumer),
    /// Only its turn.
    Turn,
}

/// A consumer that stands in a message's way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockingConsumer {
    pub consumer: u64,
    pub connection: u64,
}

impl State {
    /// For the message that was seen `at` that place. Without the `message`, its group, expiry and
    /// selectors go unexamined.
    pub(crate) fn blocked_reason(
        &self,
        at: Cursor,
        attempts: DeliveryCounts,
        message: Option<&Message>,
        now: Timestamp,
    ) -> BlockedReason {
        let Some(seq) = at.waiting() else {
            let holder = at.consumer().and_then(|id| self.consumers.get(&id));
            let releases = at.deferred().map_or(0, |(_, seq)| self.releases.count(seq));
            return match (at.due(), attempts.failures) {
                (Some(due), _) if releases > 0 => BlockedReason::Released { due, releases },
                (Some(due), 0) => BlockedReason::Scheduled(due),
                (Some(due), failures) => {
                    BlockedReason::Retry { due, failures, last: self.policy.max_failures }
                }
                (None, _) => {
                    holder.map_or(BlockedReason::Turn, |it| BlockedReason::Held(it.holder()))
                }
            };
        };
        let entry = message.map(|it| Entry { attempts, ..NewEntry::new(it.clone()).entry });
        if entry.as_ref().is_some_and(|entry| entry.is_expired(now)) {
            BlockedReason::Expired
        } else if self.orders.paused {
            BlockedReason::Paused
        } else {
            self.obstacle_among_consumers(seq, entry.as_ref())
        }
    }

    fn obstacle_among_consumers(&self, seq: Seq, entry: Option<&Entry>) -> BlockedReason {
        let takers = self.consumers.values().filter(|it| !it.parted && it.access != Access::Browse);
        let wants = |consumer: &&Consumer| entry.is_none_or(|entry| consumer.wants(seq, entry));
        let declines = |consumer: &&Consumer| !consumer.has_room() || !wants(consumer);
        let Some(oldest) = takers.clone().filter(wants).min_by_key(|it| it.id) else {
            return match takers.clone().next() {
                None => BlockedReason::NoConsumer,
                _ if takers.clone().any(|it| it.undeliverable_here.contains(&seq)) => {
                    BlockedReason::UndeliverableHere
                }
                _ => BlockedReason::Unselected,
            };
        };
        let group = entry.and_then(|entry| entry.group);
        let (is_retrying, owner) = group.map(|it| self.groups.standing(it)).unwrap_or_default();
        let owner = owner.and_then(|(id, is_bound)| {
            self.consumers.get(&id).filter(|it| is_bound || (!it.parted && wants(it)))
        });
        let exclusive = self.exclusive.front().and_then(|id| self.consumers.get(id));
        if is_retrying {
            BlockedReason::GroupRetry
        } else if let Some(exclusive) = exclusive.filter(declines) {
            BlockedReason::Exclusive(exclusive.holder())
        } else if let Some(owner) = owner.filter(declines) {
            BlockedReason::GroupOwner(owner.holder())
        } else if takers.clone().all(|it| declines(&it)) {
            BlockedReason::Full(oldest.holder())
        } else {
            BlockedReason::Turn
        }
    }
}

impl Consumer {
    fn holder(&self) -> BlockingConsumer {
        BlockingConsumer { consumer: self.id.0, connection: self.mailbox.connection }
    }
}
