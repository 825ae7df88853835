//! The messages of a queue: those that wait, and the accounts of those that consumers have.
//!
//! `intake` adds messages. `lifecycle` moves them between the parts of the queue and removes them.
//! `limits` removes those that have waited too long or do not fit.

mod intake;
mod joins;
mod lifecycle;
mod limits;
mod retention;

use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{Condition, ConsumerId, Headers, Message, Refusal, Timestamp};
use ferrymq_store::{QueueId, Seq};
use ferrymq_system::clock::MonotonicTime;

use self::joins::AwaitedJoins;
pub(super) use self::lifecycle::Failure;
use self::limits::MessageAges;
use super::Queue;
use super::backlog::{Backlog, QueuePosition};
use super::barrier::DurabilityBarrier;
use super::blocked::BlockedReason;
use super::dead_letters::OutgoingDeadLetters;
use super::deferred::DeferredMessages;
use super::entry::{Entry, GroupId};
use super::groups::Groups;
use super::last_values::LastValues;
use super::paging::{Paging, Readers};
use super::releases::Releases;
use super::scan::{Location, ScannedMessage};
use super::stats::Tally;
use crate::disk::Log;
use crate::effects::Effects;
use crate::policy::Policy;
use crate::reads::Fetch;
use crate::tenants::Tenant;

/// Numbers and counts a queue's messages, and keeps those that no consumer has.
///
/// Dispatch takes entries out of the backlog. They stay counted here until they are handed back
/// through a method such as [`Self::acknowledge`], [`Self::requeue`] or [`Self::fail`].
pub(super) struct Messages {
    queue: QueueId,
    policy: Arc<Policy>,
    /// The user whom the queue, and so its dead-letter queue, belongs to.
    tenant: Option<Arc<Tenant>>,
    /// Whether persistent messages are written to the journal.
    is_durable: bool,
    /// See [`State::open_strictly_ordered`](super::State::open_strictly_ordered).
    is_strictly_ordered: bool,
    /// While a replay is filling the queue, no message is dispatched and no limit removes one.
    is_replaying: bool,
    /// Whether the persistent messages that are being added are only in the journal, so that even a
    /// queue which is not durable must refer to them there.
    refers_to_journal: bool,
    awaited_joins: Option<Box<AwaitedJoins>>,

    next_seq: Seq,
    /// The number and total size of all messages, including those that consumers have.
    count: usize,
    bytes: usize,
    /// When a message was last removed or a consumer last detached.
    last_activity: MonotonicTime,
    tally: Tally,

    backlog: Backlog,
    deferred: DeferredMessages,
    dead_letters: OutgoingDeadLetters,
    groups: Groups,
    last_values: LastValues,
    releases: Releases,
    /// This is set while the policy has a `message_ttl`.
    ages: Option<Box<MessageAges>>,
    paging: Paging,
    barrier: DurabilityBarrier,
}

impl Messages {
    pub(super) fn new(
        queue: QueueId,
        policy: Arc<Policy>,
        tenant: Option<Arc<Tenant>>,
        is_durable: bool,
        paging: Paging,
        now: MonotonicTime,
    ) -> Self {
        Self {
            queue,
            ages: policy.message_ttl.map(|_| Box::default()),
            policy,
            tenant,
            is_durable,
            is_strictly_ordered: false,
            is_replaying: false,
            refers_to_journal: false,
            awaited_joins: None,
            next_seq: 0,
            count: 0,
            bytes: 0,
            last_activity: now,
            tally: Tally::default(),
            backlog: Backlog::default(),
            deferred: DeferredMessages::default(),
            dead_letters: OutgoingDeadLetters::default(),
            groups: Groups::default(),
            last_values: LastValues::default(),
            releases: Releases::default(),
            paging,
            barrier: DurabilityBarrier::new(queue, 0),
        }
    }

    pub(super) fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    pub(super) fn next_seq(&self) -> Seq {
        self.next_seq
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns how many messages wait for a time, or to move to a dead-letter queue.
    pub(super) fn delayed_count(&self) -> usize {
        self.deferred.len() + self.dead_letters.len()
    }

    /// Returns the memory that the indexes of the waiting messages take.
    #[inline]
    pub(super) fn heap_size(&self) -> usize {
        let Self { backlog, deferred, dead_letters, groups, last_values, releases, .. } = self;
        (backlog.heap_size() + deferred.heap_size() + dead_letters.heap_size())
            + (groups.heap_size() + last_values.heap_size() + releases.heap_size())
            + self.ages.as_ref().map_or(0, |ages| ages.memory_size())
    }

    /// Returns how many messages consumers have.
    pub(super) fn unacked_count(&self) -> usize {
        self.count - self.backlog.len() - self.delayed_count()
    }

    pub(super) fn has_dead_letters(&self) -> bool {
        !self.dead_letters.is_empty()
    }

    pub(super) fn tally(&self) -> Tally {
        self.tally
    }

    pub(super) fn last_activity(&self) -> MonotonicTime {
        self.last_activity
    }

    pub(super) fn record_activity(&mut self, now: MonotonicTime) {
        self.last_activity = now;
    }

    pub(super) fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    pub(super) fn backlog_mut(&mut self) -> &mut Backlog {
        &mut self.backlog
    }

    pub(super) fn groups(&self) -> &Groups {
        &self.groups
    }

    pub(super) fn paging(&self) -> &Paging {
        &self.paging
    }

    pub(super) fn barrier(&self) -> &DurabilityBarrier {
        &self.barrier
    }

    pub(super) fn paging_mut(&mut self) -> &mut Paging {
        &mut self.paging
    }

    pub(super) fn barrier_mut(&mut self) -> &mut DurabilityBarrier {
        &mut self.barrier
    }

    /// Returns whether `size` bytes would fit if the queue were empty.
    pub(super) fn could_hold(&self, size: usize) -> bool {
        self.policy.max_bytes.is_none_or(|limit| size as u64 <= limit.0)
    }

    /// Refuses `count` more messages of `size` bytes in all if they would exceed a limit.
    pub(super) fn check_spare_room(
        &self,
        name: &Queue,
        count: usize,
        size: usize,
    ) -> Result<(), Refusal> {
        let limit = match (self.policy.max_messages, self.policy.max_bytes) {
            (_, Some(limit)) if !self.could_hold(size) => {
                let reason =
                    format!("{size} bytes can never fit in {name}: its limit is {} bytes", limit.0);
                return Err(Condition::LimitExceeded.because(reason));
            }
            (Some(limit), _) if self.count + count > limit => format!("{limit} messages"),
            (_, Some(limit)) if (self.bytes + size) as u64 > limit.0 => {
                format!("{} bytes", limit.0)
            }
            _ => return Ok(()),
        };
        Err(Condition::LimitExceeded.because(format!("{name} is full: its limit is {limit}")))
    }

    /// Records the queue in the journal if it is durable, so that it survives a restart while empty.
    pub(super) fn define(&mut self, effects: &mut Effects) {
        if self.is_durable {
            self.paging.store_mut().define(Log::Journal, effects);
        }
    }

    /// Claims a grouped message for a consumer. See [`Groups::claim`].
    pub(super) fn claim(
        &mut self,
        group: GroupId,
        position: QueuePosition,
        finder: ConsumerId,
        would_take: impl FnOnce(ConsumerId, &Entry) -> bool,
    ) -> Option<ConsumerId> {
        let metadata = self.paging.resources().metadata();
        self.groups.claim(group, position, finder, would_take, &mut self.backlog, metadata)
    }

    #[inline]
    pub(super) fn release_claim(&mut self, group: Option<GroupId>) {
        self.groups.release_claim(group, &mut self.backlog);
    }

    #[inline]
    pub(super) fn next_fetch(&mut self, readers: Readers<'_>, now: MonotonicTime) -> Option<Fetch> {
        let Self { paging, backlog, deferred, dead_letters, releases, .. } = self;
        let full_entries_size =
            || backlog.full_entries_size() + deferred.full_entries_size() + releases.heap_size();
        paging.next_fetch(readers, backlog, dead_letters, full_entries_size, now)
    }

    /// Puts the messages that a fetch has read back into their entries.
    pub(super) fn page_in(&mut self, fetched: Vec<(Seq, Message)>, effects: &mut Effects) {
        self.paging.make_room_for_page(&mut self.backlog);
        let mut page = Vec::with_capacity(fetched.len());
        for (seq, message) in fetched {
            if self.dead_letters.contains(seq) {
                self.dead_letters.page_in(seq, message);
            } else if self.is_strictly_ordered {
                let position = *page.push_mut(QueuePosition::new(Headers::DEFAULT_PRIORITY, seq));
                self.backlog.page_in(position, message);
                self.backlog.modify(position, Entry::clear_ordering);
            } else {
                let position = *page.push_mut(QueuePosition::new(message.headers().priority, seq));
                self.backlog.page_in(position, message);
            }
        }
        self.emit_dead_letters(effects);
        self.paging.add_page(page, effects.now.monotonic);
    }

    pub(super) fn drop_expired_pages(&mut self, now: MonotonicTime) -> bool {
        self.paging.drop_expired_pages(&mut self.backlog, now)
    }

    /// [Shrinks](Paging::shrink) the messages of the backlog whose sequence numbers are in `seqs`.
    pub(super) fn shrink_backlog(&mut self, seqs: Range<Seq>, effects: &mut Effects) {
        for position in self.backlog.entries_in(seqs) {
            self.backlog
                .modify(position, |entry| self.paging.shrink(position.seq(), entry, effects));
        }
    }

    /// [Shrinks](Paging::shrink) all dead letters that have yet to move.
    pub(super) fn shrink_dead_letters(&mut self, effects: &mut Effects) {
        self.dead_letters.restart_shrinking();
        self.emit_dead_letters(effects);
    }

    /// Returns the deferred messages, the outgoing dead letters and then the backlog, from `from` on.
    /// The backlog's messages from the sequence number `end` on are left out.
    pub(super) fn scan(&self, from: Location, end: Seq) -> impl Iterator<Item = ScannedMessage> {
        let (deferred_start, letters_start, backlog_start) = match from {
            Location::Unacked(..) => (Some((Timestamp::MIN, 0)), 0, QueuePosition(0)),
            Location::Deferred(due, seq) => (Some((due, seq)), 0, QueuePosition(0)),
            Location::DeadLetter(seq) => (None, seq, QueuePosition(0)),
            Location::Backlog(position) => (None, Seq::MAX, position),
        };
        let deferred = deferred_start.into_iter().flat_map(|start| self.deferred.iter_from(start));
        let deferred = deferred
            .map(|(due, seq, entry)| ScannedMessage::new(Location::Deferred(due, seq), seq, entry));
        let letters = (self.dead_letters.iter_from(letters_start))
            .map(|(seq, entry)| ScannedMessage::new(Location::DeadLetter(seq), seq, entry.clone()));
        deferred.chain(letters).chain(self.backlog.iter_from(backlog_start, end).map(
            |(position, entry)| {
                ScannedMessage::new(Location::Backlog(position), position.seq(), entry)
            },
        ))
    }

    /// Returns the message of the backlog with the lowest sequence number from `start` on.
    pub(super) fn first_ready_from(&self, start: Seq) -> Option<ScannedMessage> {
        self.scan(Location::Backlog(self.backlog.oldest_from(start)?), Seq::MAX).next()
    }

    /// Does the same for the messages that await a retry.
    pub(super) fn first_retry_from(&self, start: Seq) -> Option<ScannedMessage> {
        let (due, seq) = self.deferred.first_retry_from(start)?;
        self.scan(Location::Deferred(due, seq), Seq::MAX).next()
    }

    pub(super) fn has_blocked_dead_letters(&self) -> bool {
        self.dead_letters.is_blocked()
    }

    /// Returns why a message is deferred until `due`.
    pub(super) fn deferral_reason(&self, due: Timestamp, seq: Seq, failures: u16) -> BlockedReason {
        match (self.releases.count(seq), failures) {
            (0, 0) => BlockedReason::Scheduled(due),
            (0, _) => BlockedReason::Retry { due, failures, last: self.policy.max_failures },
            (releases, _) => BlockedReason::Released { due, releases },
        }
    }
}
