//! One multi-queue consumer: its members, and the settlements that it passes on to them.

use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{
    Address, ConsumerId, Destination, DetachReason, Flow, Outcome, Refusal, Selector, Subscribe,
    Tag, TransactionId,
};
use ferrymq_store::{Position, QueueId};
use ferrymq_system::Permit;
use foldhash::{HashMap, HashSet};

use super::deliveries::{Delivered, Deliveries};
use super::turns::{Phase, Turns};
use super::{Ready, is_plain_topic, is_queue_wildcard};
use crate::mailbox::Mailbox;
use crate::queue::{Consumer, Queue};
use crate::queue_watch::QueueWatch;
use crate::session::attachments;
use crate::session::context::SessionContext;
use crate::session::settlements::Settlement;

/// The memory for a member's entries in the session's tables, which may be half empty.
const MEMBER_SIZE: usize = 2 * size_of::<(ConsumerId, Member)>() + 96;

/// How many new queues are joined after one check of the metadata budget.
const JOINS_PER_CHECK: usize = 4;

/// The consumer that each member belongs to.
pub(super) type Owners = HashMap<ConsumerId, ConsumerId>;

pub(super) struct MultiQueueConsumer {
    pub(super) id: ConsumerId,
    mailbox: Arc<Mailbox>,
    pub(super) request: Subscribe,
    watches: Vec<Arc<QueueWatch>>,
    pub(super) members: HashMap<ConsumerId, Member>,
    /// The queues that have a member, so that a queue which matches twice gets only one.
    queues: HashSet<QueueId>,
    /// The announced queues that may be waiting for this consumer, each with the watch that it matched.
    joined: Vec<(u64, Arc<Queue>)>,
    pub(super) deliveries: Deliveries,
    pub(super) turns: Turns,
    /// Deliveries wait for this journal position, so none precedes the subscription's confirmation.
    pub(super) held_until: Position,
    /// Whether the consumer is in its session's list of consumers to serve.
    pub(super) is_ready: bool,
    /// A detached consumer remains only for deliveries that are being written.
    pub(super) is_detached: bool,
    pub(super) metadata: Permit,
}

pub(super) struct Member {
    pub(super) queue: Arc<Queue>,
    /// Whether the queue has only matched a wildcard, and the address does not name it.
    is_wildcard: bool,
    pub(super) phase: Phase,
    /// How many of the consumer's unsettled deliveries are this member's, and have not timed out.
    pub(super) unacked: usize,
}

impl MultiQueueConsumer {
    pub(super) fn new(id: ConsumerId, mailbox: &Arc<Mailbox>, request: Subscribe) -> Self {
        Self {
            id,
            mailbox: Arc::clone(mailbox),
            turns: Turns::new(request.flow),
            request,
            watches: Vec::new(),
            members: HashMap::default(),
            queues: HashSet::default(),
            joined: Vec::new(),
            deliveries: Deliveries::default(),
            held_until: Position::MAX,
            is_ready: false,
            is_detached: false,
            metadata: mailbox.metadata.charge(0),
        }
    }

    /// Adds the first members. After an error, the caller must [detach](Self::detach) the consumer.
    pub(super) fn attach(
        &mut self,
        context: &mut SessionContext,
        owners: &mut Owners,
    ) -> Result<(), Refusal> {
        let (address, router) = (self.request.address.clone(), Arc::clone(&context.router));
        let (mut named, mut topics, mut matching) = (Vec::new(), Vec::new(), Vec::new());
        for target in address.targets() {
            let name = target.destination.clone();
            if is_queue_wildcard(target) {
                let size = QueueWatch::size_for(&name);
                router.resources.check_connection_metadata(self.watches.len() * size, size)?;
                let watch = QueueWatch::new(router.ids.next(), name, true, &self.mailbox, self.id);
                let watch = self.watches.push_mut(router.queues.watches.add(watch));
                matching.extend(router.queues.matching(&watch.pattern));
            } else if is_plain_topic(target) {
                topics.push(name);
            } else {
                named.push(Address::from(target.clone()));
            }
        }
        // All the topics share one subscription, so that a message which matches two arrives once.
        named.extend(Address::composite(topics.into_iter()).ok());
        self.check_metadata(context, owners, named.len() + matching.len())?;
        for address in named {
            let (id, queue) =
                attachments::attach(context, &self.mailbox, self.request_for(address))?;
            self.add_member(owners, id, queue, false);
        }
        matching.into_iter().for_each(|(name, queue)| self.join(context, owners, name, queue));
        if !self.watches.is_empty() {
            router.network.queue_patterns_changed(context.change().effects);
        }
        Ok(())
    }

    /// Joins the new queues that match a wildcard. Returns false if some of them must wait until the
    /// metadata budget has room.
    pub(super) fn join_announced(
        &mut self,
        context: &mut SessionContext,
        owners: &mut Owners,
    ) -> bool {
        for watch in self.watches.clone() {
            while watch.has_announced() {
                if self.check_metadata(context, owners, JOINS_PER_CHECK).is_err() {
                    return false;
                }
                for name in watch.take_announced(JOINS_PER_CHECK) {
                    if let Some(queue) = context.router.queues.get(&name) {
                        if queue.lock().awaits_joins() {
                            self.joined.push((watch.id, Arc::clone(&queue)));
                        }
                        self.join(context, owners, name, queue);
                    }
                }
            }
        }
        true
    }

    /// Lets the new queues deliver, now that their members have had their first turn or the consumer
    /// has no room for one.
    pub(super) fn confirm_joins(
        &mut self,
        SessionContext { router, effects, .. }: &mut SessionContext,
    ) {
        for (watch, queue) in std::mem::take(&mut self.joined) {
            router.update(&queue, effects, |state, _| state.record_join(watch));
        }
    }

    pub(super) fn become_ready(&mut self, ready: &mut Ready) {
        if !std::mem::replace(&mut self.is_ready, true) {
            ready.push_back(self.id);
        }
    }

    /// Returns whether the consumer has detached and has no delivery left.
    pub(super) fn is_finished(&self) -> bool {
        self.is_detached && self.deliveries.len() == 0
    }

    /// Removes a member whose queue has been deleted. Returns the reason if that ends the consumer.
    pub(super) fn cancel_member(&mut self, owners: &mut Owners, id: ConsumerId) -> Option<Refusal> {
        let member = self.remove_member(owners, id)?;
        if member.unacked > 0 {
            self.deliveries.remove_where(|delivered| delivered.member == id);
        }
        self.update_permit();
        let ends_consumer = !member.is_wildcard && !self.is_detached;
        ends_consumer.then(|| member.queue.lock().cancellation(id)).flatten()
    }

    /// Applies settlements, with one update for each queue that they concern.
    pub(super) fn settle(&mut self, context: &mut SessionContext, settlements: &[Settlement]) {
        let mut runs = Vec::<(ConsumerId, Range<Tag>, &Settlement)>::new();
        for settlement in settlements {
            let first_run = runs.len();
            self.deliveries.settle(settlement.tags.clone(), settlement.enlistment, |delivered| {
                if let Some(member) = self.members.get_mut(&delivered.member) {
                    member.unacked -= usize::from(!delivered.has_timed_out);
                }
                match runs[first_run..].last_mut() {
                    Some((id, tags, _)) if (*id, tags.end) == (delivered.member, delivered.tag) => {
                        tags.end += 1;
                    }
                    _ => {
                        runs.push((delivered.member, delivered.tag..delivered.tag + 1, settlement))
                    }
                }
            });
        }
        runs.sort_by_key(|(id, ..)| *id);
        let SessionContext { router, effects, .. } = context;
        for runs in runs.chunk_by(|a, b| a.0 == b.0) {
            let id = runs[0].0;
            let Some(member) = self.members.get_mut(&id) else { continue };
            for (_, _, Settlement { enlistment, outcome, .. }) in runs {
                if let Some(enlistment) = enlistment {
                    router.transactions.enlist(enlistment.transaction, id, &member.queue);
                } else if *outcome != Outcome::Accepted {
                    // A drain must wait for the returned message, even if it has been paged out.
                    self.turns.wake(id, &mut member.phase);
                }
            }
            router.update(&member.queue, effects, |state, effects| {
                for (_, tags, Settlement { outcome, enlistment, .. }) in runs {
                    state.settle(id, tags.clone(), outcome, *enlistment, effects);
                }
            });
        }
        self.update_permit();
    }

    /// Forgets the deliveries that a transaction has settled, or counts them as unsettled again.
    pub(super) fn end_transaction(&mut self, transaction: TransactionId, is_committed: bool) {
        let ended = self.deliveries.end_transaction(transaction);
        for (tag, delivered) in ended.into_iter().filter(|_| !is_committed && !self.is_detached) {
            if let Some(member) = self.members.get_mut(&delivered.member) {
                let is_unacked = member.queue.lock().is_unacked(delivered.member, delivered.tag);
                member.unacked += usize::from(is_unacked);
                self.deliveries.insert(tag, Delivered { has_timed_out: !is_unacked, ..delivered });
            }
        }
        self.update_permit();
    }

    /// Detaches all members. Those whose deliveries are being written remain.
    pub(super) fn detach(
        &mut self,
        context: &mut SessionContext,
        owners: &mut Owners,
        reason: DetachReason,
        is_writing: bool,
    ) {
        self.is_detached = true;
        if !self.watches.is_empty() {
            self.watches.drain(..).for_each(|watch| context.router.queues.watches.remove(&watch));
            let change = context.change();
            change.router.network.queue_patterns_changed(change.effects);
        }
        let oldest = self.deliveries.oldest().map(|delivered| delivered.member);
        for id in self.members.keys().copied().collect::<Vec<_>>() {
            // Only the oldest of all the deliveries can have crashed the consumer.
            let is_spared = reason == DetachReason::Lost && oldest != Some(id);
            let reason = if is_spared { DetachReason::Unsure } else { reason };
            let Member { queue, is_wildcard, .. } = &self.members[&id];
            if !attachments::detach(context, (id, queue), reason, is_writing, *is_wildcard) {
                self.remove_member(owners, id);
            }
        }
        self.confirm_joins(context);
        self.deliveries.remove_where(|delivered| !self.members.contains_key(&delivered.member));
        self.update_permit();
    }

    pub(super) fn update_permit(&mut self) {
        let members = self.members.len().max(self.members.capacity() / 2) * MEMBER_SIZE;
        let joined = size_of_val(&*self.joined);
        self.metadata.track(2 * size_of::<Self>() + members + joined + self.deliveries.heap_size());
    }

    /// Checks that the metadata budget has room for `count` more members.
    fn check_metadata(
        &self,
        context: &SessionContext,
        owners: &Owners,
        count: usize,
    ) -> Result<(), Refusal> {
        let selector = self.request.selector.as_ref().map_or(0, Selector::memory_size);
        let size = Consumer::BASE_SIZE + MEMBER_SIZE + selector;
        context.router.resources.check_connection_metadata(owners.len() * size, count * size)
    }

    /// Returns the request for a member, which starts with no credit.
    fn request_for(&self, address: Address) -> Subscribe {
        Subscribe { address, flow: Flow::Credit, ..self.request.clone() }
    }

    /// Adds a member to a queue that matches a wildcard. If a private consumer has the queue, it is
    /// announced again when that consumer leaves.
    fn join(
        &mut self,
        SessionContext { router, effects, .. }: &mut SessionContext,
        owners: &mut Owners,
        name: Destination,
        queue: Arc<Queue>,
    ) {
        if self.queues.contains(&queue.id) {
            return;
        }
        let id = ConsumerId(router.ids.next());
        let member = Consumer::new(id, Arc::clone(&self.mailbox), self.request_for(name.into()));
        if router.update(&queue, effects, |state, _| state.attach_wildcard(member)).is_ok() {
            self.add_member(owners, id, queue, true);
        }
    }

    fn add_member(
        &mut self,
        owners: &mut Owners,
        id: ConsumerId,
        queue: Arc<Queue>,
        is_wildcard: bool,
    ) {
        owners.insert(id, self.id);
        self.queues.insert(queue.id);
        let phase = self.turns.add(id);
        self.members.insert(id, Member { queue, is_wildcard, phase, unacked: 0 });
        self.update_permit();
    }

    fn remove_member(&mut self, owners: &mut Owners, id: ConsumerId) -> Option<Member> {
        let member = self.members.remove(&id)?;
        owners.remove(&id);
        self.queues.remove(&member.queue.id);
        self.turns.remove(member.phase, &self.members);
        Some(member)
    }
}
