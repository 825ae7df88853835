//! Retention: a topic keeps its last messages, and a new subscription can begin with them.
//!
//! Each such topic has a durable subscription without consumers, which trims itself to the
//! policy's limits. A replay copies entries from there, so both refer to one stored message.

mod late_subscribers;
mod replay;

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use bytesize::ByteSize;
use ferrymq_jms::Timestamp;
use ferrymq_store::Seq;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

pub(crate) use self::late_subscribers::add_late_subscribers;
pub(crate) use self::replay::{Replay, Replays, Reservation, Sources};
use crate::policy::PolicyRule;
use crate::publish::RoutedMessage;

/// Keeps sends to retaining topics from overlapping with the moment at which a replay begins.
///
/// A send checks its route before it locks the route's queues. A subscription that began in between
/// would get the message neither from its replay nor from the send. The gate is absent until a
/// policy retains messages.
pub(crate) struct RetentionGate(OnceLock<RwLock<()>>);

impl RetentionGate {
    pub(crate) fn new(rules: &[PolicyRule]) -> Self {
        let gate = Self(OnceLock::new());
        gate.follow(rules);
        gate
    }

    /// Creates the gate if `rules` need it. It must be called before they apply.
    pub(crate) fn follow(&self, rules: &[PolicyRule]) {
        if rules.iter().any(PolicyRule::retains) {
            self.0.get_or_init(RwLock::default);
        }
    }

    /// Waits for any replay that is beginning, if one of `messages` will be retained. No replay begins until the
    /// result is dropped.
    #[inline]
    pub(crate) fn enter(&self, messages: &[RoutedMessage]) -> Option<RwLockReadGuard<'_, ()>> {
        let is_retained = |message: &RoutedMessage| message.route.policy.retention.is_on();
        self.0.get().filter(|_| messages.iter().any(is_retained)).map(RwLock::read)
    }

    /// Holds up the sends to retaining topics until the result is dropped.
    pub(crate) fn close(&self) -> Option<RwLockWriteGuard<'_, ()>> {
        self.0.get().map(RwLock::write)
    }
}

/// Orders the messages of different topics.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Arrival {
    /// It is not before that of the topic's previous message, unless the clock was set back.
    pub(crate) time: Timestamp,
    /// The serial number of the message's id, which orders what one connection sends within a
    /// millisecond. It is zero if the message has not been in memory since it was retained.
    pub(crate) serial: u64,
}

/// How far one replay has copied one topic's retained messages.
pub(crate) struct ReplayCursor {
    pub(crate) replay: u64,
    /// The sequence numbers that are left.
    pub(crate) seqs: Range<Seq>,
}

/// A policy's limits on retained messages. A topic keeps its newest messages within all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Retention {
    pub(crate) messages: Option<usize>,
    pub(crate) bytes: Option<ByteSize>,
    pub(crate) age: Option<Duration>,
}

impl Retention {
    /// Returns whether the topic retains messages: it has a limit, and no limit is zero.
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        *self != Self::default()
            && self.messages != Some(0)
            && self.bytes != Some(ByteSize(0))
            && self.age != Some(Duration::ZERO)
    }

    /// Returns these limits, with those that are not set taken from `inherited`.
    pub(crate) fn or(self, inherited: Self) -> Self {
        Self {
            messages: self.messages.or(inherited.messages),
            bytes: self.bytes.or(inherited.bytes),
            age: self.age.or(inherited.age),
        }
    }

    /// Returns whether `count` messages with a total size of `bytes` exceed a limit.
    pub(crate) fn is_exceeded_by(&self, (count, bytes): (usize, usize)) -> bool {
        self.messages.is_some_and(|limit| count > limit)
            || self.bytes.is_some_and(|limit| bytes as u64 > limit.0)
    }
}
