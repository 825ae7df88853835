//! One consumer, as its queue sees it.
//!
//! Dispatch *assigns* a message to the consumer and signals its connection. The connection then
//! *takes* the message, which makes it an unacked delivery. Until then the queue may *recall* it.

mod ack_timer;
mod inspect;
mod member;
mod prepared;
mod take;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{
    Access, ConsumerId, Enlistment, Flow, Message, Outcome, Selector, SelectorInput, Subscribe,
    Tag, TransactionId,
};
use ferrymq_store::Seq;
use ferrymq_system::{Budget, Permit};
use foldhash::{HashMap, HashSet};

use self::ack_timer::AckTimer;
use self::member::Claims;
pub(crate) use self::member::{Allowance, MemberStatus, SharedRoom};
pub(crate) use self::take::Taken;
use super::fallback::Fallback;
use super::ready_list::Rank;
use super::unacked::{TransactionAcks, Unacked, UnackedSet};
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::queue::backlog::QueuePosition;
use crate::queue::entry::{Entry, GroupId};
use crate::queue::paging::Paging;
use crate::queue::{table_size, tree_size};

/// The limit on messages that are assigned to a consumer and not yet taken. It is enough for one
/// large write, and small enough that a stalled consumer keeps little from the others.
const MAX_ASSIGNED_BYTES: usize = 512 << 10;

/// A consumer's deliveries may take this much metadata, even if the budget is exhausted.
const MIN_METADATA_SHARE: usize = 4 << 10;

/// The memory for a delivery that is settled in an open transaction, in lists that double.
const TRANSACTED_SIZE: usize = 2 * size_of::<(Tag, Unacked)>();

/// A consumer's settings, its flow control, and the messages that it has.
pub(crate) struct Consumer {
    id: ConsumerId,
    mailbox: Arc<Mailbox>,
    access: Access,
    priority: i32,
    settle_on_write: bool,
    selector: Option<Selector>,
    fallback: Option<Box<Fallback>>,
    flow: Flow,
    credit: usize,
    ack_timer: Option<Box<AckTimer>>,
    claims: Option<Box<Claims>>,

    /// Whether the connection has been told that there is something to take.
    is_signalled: bool,
    /// Whether the consumer is in a ready list.
    is_ready: bool,
    /// A detached consumer remains only for deliveries that are being written or committed.
    is_detached: bool,
    liveness: Liveness,

    /// The messages that this consumer has declared undeliverable.
    undeliverable_here: HashSet<Seq>,
    /// Parked messages of this consumer's groups, which dispatch found for other consumers.
    reserved: BTreeMap<QueuePosition, GroupId>,
    assigned: VecDeque<(Seq, Entry)>,
    assigned_bytes: usize,
    unacked: UnackedSet,
    transactions: HashMap<TransactionId, TransactionAcks>,
    /// The number of deliveries in `transactions`.
    transacted: usize,
    next_tag: Tag,
    metadata: Permit,
}

/// Whether a consumer's connection takes the messages that are assigned to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Liveness {
    Active,
    /// The connection has taken nothing since the last sweep.
    Suspect,
    /// The messages were recalled to free memory. No more are assigned until the next take.
    Stalled,
}

impl Consumer {
    /// The memory for an idle consumer, with its entries in its queue and its session.
    pub(crate) const BASE_SIZE: usize = size_of::<Self>() + 160;

    pub(crate) fn new(id: ConsumerId, mailbox: Arc<Mailbox>, request: Subscribe) -> Self {
        Self {
            id,
            metadata: mailbox.metadata.charge(0),
            transacted: 0,
            mailbox,
            access: request.access,
            priority: request.priority,
            ack_timer: request.ack_timeout.map(AckTimer::with_own_timeout),
            settle_on_write: request.settle_on_write,
            selector: request.selector,
            fallback: None,
            claims: None,
            flow: request.flow,
            credit: if request.flow == Flow::Credit { 0 } else { usize::MAX },
            is_signalled: false,
            is_ready: false,
            is_detached: false,
            liveness: Liveness::Active,
            undeliverable_here: HashSet::default(),
            reserved: BTreeMap::new(),
            assigned: VecDeque::new(),
            assigned_bytes: 0,
            unacked: UnackedSet::default(),
            transactions: HashMap::default(),
            next_tag: 0,
        }
    }

    /// Makes this a fallback consumer, which gets only messages that no ordinary consumer takes
    /// now. If `defers` is true for a message, the consumer also leaves it for as long as any
    /// ordinary consumer's selector matches it, even if that consumer has no room.
    pub(crate) fn into_fallback(self, defers: impl Fn(&Message) -> bool + Send + 'static) -> Self {
        Self { fallback: Some(Box::new(Fallback::new(defers))), ..self }
    }

    pub(super) fn id(&self) -> ConsumerId {
        self.id
    }

    pub(super) fn access(&self) -> Access {
        self.access
    }

    /// Returns the consumer's rank in the ready list. A fallback is below every priority.
    #[inline]
    pub(super) fn rank(&self) -> Rank {
        if self.is_fallback() { Rank::MIN } else { self.priority.into() }
    }

    pub(super) fn selector(&self) -> Option<&Selector> {
        self.selector.as_ref()
    }

    pub(super) fn is_browser(&self) -> bool {
        self.access == Access::Browse
    }

    pub(super) fn is_fallback(&self) -> bool {
        self.fallback.is_some()
    }

    pub(super) fn fallback_mut(&mut self) -> Option<&mut Fallback> {
        self.fallback.as_deref_mut()
    }

    pub(super) fn is_attached(&self) -> bool {
        !self.is_detached
    }

    /// Returns whether the consumer is attached, and is neither a browser nor a fallback.
    pub(super) fn is_ordinary(&self) -> bool {
        self.is_attached() && !self.is_fallback() && !self.is_browser()
    }

    /// Returns whether the consumer has detached and has no delivery left.
    pub(super) fn is_finished(&self) -> bool {
        self.is_detached && self.unacked.is_empty() && self.transactions.is_empty()
    }

    pub(super) fn shares_connection_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.mailbox, &other.mailbox)
    }

    pub(super) fn index_lag(&self) -> &Arc<Budget> {
        self.mailbox.index_lag()
    }

    #[inline]
    pub(super) fn update_permit(&mut self) {
        let size = Self::BASE_SIZE
            + self.selector.as_ref().map_or(0, Selector::memory_size)
            + self.assigned.capacity() * size_of::<(Seq, Entry)>()
            + self.undeliverable_here.capacity() * (size_of::<Seq>() + 2)
            + tree_size(&self.reserved)
            + table_size(&self.transactions)
            + self.ack_timer.as_ref().map_or(0, |timer| timer.memory_size())
            + self.claims.as_deref().map_or(0, size_of_val)
            + self.deliveries_size();
        self.metadata.track(size);
    }

    /// Returns whether the consumer must settle some deliveries before it gets more, because
    /// metadata is scarce.
    #[inline]
    pub(super) fn exceeds_metadata_share(&self) -> bool {
        let size = self.deliveries_size() + self.assigned.len() * UnackedSet::DELIVERY_SIZE;
        size > MIN_METADATA_SHARE && self.metadata.budget().allowance(size) == 0
    }

    /// Returns whether [`Self::exceeds_metadata_share`] must be checked after every assignment.
    #[inline]
    pub(super) fn is_metadata_scarce(&self) -> bool {
        self.metadata.budget().available() == 0
    }

    #[inline]
    fn deliveries_size(&self) -> usize {
        self.unacked.heap_size() + self.transacted * TRANSACTED_SIZE
    }

    pub(super) fn set_credit(&mut self, credit: usize) {
        self.credit = credit;
    }

    /// Returns whether prefetch and credit allow another message to be assigned.
    pub(super) fn has_room(&self) -> bool {
        let unsettled = self.unacked.len() + self.assigned.len();
        let is_within_prefetch = match self.flow {
            Flow::Prefetch { messages, bytes } => {
                unsettled == 0
                    || (unsettled < messages && self.unacked.bytes() + self.assigned_bytes < bytes)
            }
            Flow::Credit => true,
        };
        is_within_prefetch
            && self.assigned.len() < self.credit
            && self.assigned_bytes < MAX_ASSIGNED_BYTES
            && !self.is_detached
            && self.liveness != Liveness::Stalled
            && self.ack_timer.as_ref().is_none_or(|timer| unsettled < timer.limit())
    }

    /// Returns how many more messages prefetch and credit allow.
    pub(super) fn room(&self) -> usize {
        let prefetch = match self.flow {
            Flow::Prefetch { messages, .. } => messages,
            Flow::Credit => usize::MAX,
        };
        let limit = self.ack_timer.as_ref().map_or(prefetch, |timer| timer.limit().min(prefetch));
        let within_prefetch = limit.saturating_sub(self.unacked.len() + self.assigned.len());
        within_prefetch.min(self.credit.saturating_sub(self.assigned.len()))
    }

    /// Returns whether the consumer has neither credit nor deliveries, as between two polls.
    pub(super) fn is_between_polls(&self) -> bool {
        self.credit == 0 && self.unacked.is_empty()
    }

    pub(super) fn settled_count(&self) -> u64 {
        self.next_tag - self.unacked.len() as u64
    }

    /// Returns whether the consumer must be added to a ready list, and records that it then is in one.
    pub(super) fn become_ready(&mut self) -> bool {
        let becomes_ready = !self.is_ready && self.has_room();
        self.is_ready |= becomes_ready;
        becomes_ready
    }

    pub(super) fn leave_ready_list(&mut self) {
        self.is_ready = false;
    }

    /// Returns whether the consumer may skip some messages.
    pub(super) fn has_filter(&self) -> bool {
        self.selector.is_some()
            || !self.undeliverable_here.is_empty()
            || self.fallback.as_ref().is_some_and(|fallback| fallback.may_leave_any())
    }

    /// Returns whether the consumer would take a message. For a message that is paged out, the
    /// result says only whether it is worth paging in.
    pub(super) fn wants(&self, seq: Seq, entry: &Entry) -> bool {
        let selects = |(selector, message): (&Selector, _)| {
            selector.matches(&SelectorInput::new(message, entry.counts.redeliveries.into()))
        };
        self.selector.as_ref().zip(entry.message.as_ref()).is_none_or(selects)
            && !self.is_undeliverable(seq)
            && !self.fallback.as_ref().is_some_and(|fallback| fallback.leaves(entry))
    }

    pub(super) fn is_undeliverable(&self, seq: Seq) -> bool {
        self.undeliverable_here.contains(&seq)
    }

    pub(super) fn mark_undeliverable(&mut self, seq: Seq) {
        self.undeliverable_here.insert(seq);
    }

    pub(super) fn reserve(&mut self, position: QueuePosition, group: GroupId) {
        self.reserved.insert(position, group);
    }

    pub(super) fn first_reserved(&self) -> Option<QueuePosition> {
        self.reserved.first_key_value().map(|(position, _)| *position)
    }

    /// Cancels the first reservation if it is for `position`, and returns its group.
    pub(super) fn unreserve(&mut self, position: QueuePosition) -> Option<GroupId> {
        Some(self.reserved.first_entry().filter(|first| *first.key() == position)?.remove())
    }

    pub(super) fn take_reserved(&mut self) -> BTreeMap<QueuePosition, GroupId> {
        mem::take(&mut self.reserved)
    }

    pub(super) fn has_assigned(&self) -> bool {
        !self.assigned.is_empty()
    }

    pub(super) fn assign(&mut self, seq: Seq, entry: Entry, effects: &mut Effects) {
        self.assigned_bytes += entry.size();
        let grows = self.assigned.len() == self.assigned.capacity();
        self.assigned.push_back((seq, entry));
        if grows {
            self.update_permit();
        }
        self.signal(effects);
    }

    /// Removes and returns all but the first `keep` assigned messages.
    pub(super) fn recall(&mut self, keep: usize) -> VecDeque<(Seq, Entry)> {
        let recalled = self.assigned.split_off(keep.min(self.assigned.len()));
        self.assigned_bytes -= recalled.iter().map(|(_, entry)| entry.size()).sum::<usize>();
        recalled
    }

    /// Tells the connection that there is something to take, unless it knows already.
    pub(super) fn signal(&mut self, effects: &mut Effects) {
        if !mem::replace(&mut self.is_signalled, true) {
            effects.wakers.extend(self.mailbox.post(self.id));
        }
    }

    pub(super) fn signal_cancellation(&self, effects: &mut Effects) {
        effects.wakers.extend(self.mailbox.post_cancellation(self.id));
    }

    /// Records that the connection is taking messages, and returns the previous liveness.
    pub(super) fn mark_active(&mut self) -> Liveness {
        mem::replace(&mut self.liveness, Liveness::Active)
    }

    /// Lowers the liveness by one step and returns it, if the assigned messages hold memory that
    /// paging would free.
    pub(super) fn check_liveness(
        &mut self,
        paging: &mut Paging,
        effects: &Effects,
    ) -> Option<Liveness> {
        self.assigned.back().filter(|(_, entry)| paging.should_evict(entry, effects))?;
        let was_active = self.liveness == Liveness::Active;
        self.liveness = if was_active { Liveness::Suspect } else { Liveness::Stalled };
        Some(self.liveness)
    }

    pub(super) fn has_unacked(&self) -> bool {
        !self.unacked.is_empty()
    }

    pub(super) fn unacked_mut(&mut self) -> &mut UnackedSet {
        &mut self.unacked
    }

    /// Returns whether any delivery is unsettled, or settled in a transaction that is still open.
    pub(super) fn has_deliveries(&self) -> bool {
        self.has_unacked() || self.transacted > 0
    }

    pub(super) fn has_timed_out_in(&self, transaction: TransactionId) -> bool {
        self.transactions.get(&transaction).is_some_and(|acks| acks.has_timed_out)
    }

    /// Moves the deliveries in `tags` into a transaction, where they wait for its end.
    pub(super) fn settle_in_transaction(
        &mut self,
        tags: Range<Tag>,
        outcome: &Outcome,
        enlistment: Enlistment,
        paging: &mut Paging,
        effects: &mut Effects,
    ) {
        let (tags, is_late) = self.check_settlement(tags);
        let acks = self.transactions.entry(enlistment.transaction).or_default();
        acks.has_timed_out |= is_late;
        self.unacked.drain(tags, |tag, mut unacked| {
            paging.evict_if_crowded(unacked.seq, &mut unacked.entry, effects);
            self.transacted += 1;
            acks.push(tag, unacked, outcome, enlistment.fail_on_rollback);
        });
    }

    pub(super) fn end_transaction(&mut self, transaction: TransactionId) -> TransactionAcks {
        let acks = self.transactions.remove(&transaction).unwrap_or_default();
        self.transacted -= acks.len();
        acks
    }

    /// Marks the consumer as detached, and returns the deliveries that it gives up. A consumer that
    /// settles on write keeps its deliveries while its connection `is_writing`.
    pub(super) fn detach(&mut self, is_writing: bool) -> UnackedSet {
        self.is_detached = true;
        let keeps_deliveries = is_writing && self.settle_on_write;
        if keeps_deliveries { UnackedSet::default() } else { mem::take(&mut self.unacked) }
    }

    /// Shrinks the consumer's messages below the sequence number `end`. Assigned messages must stay
    /// in memory, so they are only copied out of their read buffers.
    pub(super) fn shrink_below(&mut self, end: Seq, paging: &mut Paging, effects: &mut Effects) {
        self.unacked.sweep(end, |seq, entry| paging.shrink(seq, entry, effects));
        let assigned = self.assigned.iter_mut().filter(|(seq, _)| *seq < end);
        assigned.for_each(|(_, entry)| entry.unpin());
        if self.assigned.is_empty() {
            self.assigned = VecDeque::new();
            self.metadata.resize(0);
            self.update_permit();
        }
    }
}
