//! Message groups: the messages of a group go to one consumer at a time, in order.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry::Occupied;

use ferrymq_jms::ConsumerId;
use ferrymq_system::Budget;
use foldhash::HashMap;

use super::backlog::{Backlog, QueuePosition};
use super::entry::{Entry, GroupId};
use super::table_size;

/// A group with no messages keeps its owner until the queue knows this many groups.
const MAX_REMEMBERED_OWNERS: usize = 250_000;

/// This many owners are kept even while metadata is scarce.
const MIN_REMEMBERED_OWNERS: usize = 16;

/// Which consumer owns each group, and which messages wait for their group.
///
/// Most methods take a message's optional group, and do nothing for a message that has none.
#[derive(Default)]
pub(super) struct Groups {
    /// The groups with messages in flight, which are few enough to stay in the processor's cache.
    active: HashMap<GroupId, Group>,
    /// The last owner of each group.
    owners: HashMap<GroupId, ConsumerId>,
}

#[derive(Default)]
struct Group {
    owner: Option<ConsumerId>,
    /// How many messages the owner has, or has reserved. The owner can change only at zero.
    claims: u32,
    /// How many messages wait for a retry. They hold back the rest of the group.
    retries: u32,
    /// Whether the owner has been given the message that closes the group.
    is_closing: bool,
    /// Messages that no consumer may have now. Later messages join them, and they are offered again
    /// one by one, so that a long group is not searched for each retry or change of owner.
    parked: BTreeSet<QueuePosition>,
}

/// The state of one group, for explaining why its messages wait.
#[derive(Default)]
pub(super) struct GroupStatus {
    pub(super) owner: Option<ConsumerId>,
    /// Whether the owner has messages of the group, so that the group cannot change owners.
    pub(super) is_claimed: bool,
    pub(super) is_retrying: bool,
}

impl Groups {
    #[inline]
    pub(super) fn heap_size(&self) -> usize {
        table_size(&self.active) + table_size(&self.owners)
    }

    pub(super) fn status(&self, id: GroupId) -> GroupStatus {
        match self.active.get(&id) {
            Some(group) => GroupStatus {
                owner: group.owner,
                is_claimed: group.claims > 0,
                is_retrying: group.retries > 0,
            },
            None => GroupStatus { owner: self.owners.get(&id).copied(), ..GroupStatus::default() },
        }
    }

    /// Claims the message at `position` for a consumer, and returns that consumer.
    ///
    /// The group's owner gets the message if it `would_take` it. Otherwise `finder`, which wants
    /// the message, becomes the owner if the group has no claims. If no consumer may have the
    /// message now, it is parked.
    pub(super) fn claim(
        &mut self,
        id: GroupId,
        position: QueuePosition,
        finder: ConsumerId,
        would_take: impl FnOnce(ConsumerId, &Entry) -> bool,
        backlog: &mut Backlog,
        metadata: &Budget,
    ) -> Option<ConsumerId> {
        let entry = backlog.resident(position).expect("a message being claimed is in memory");
        let Self { active, owners } = self;
        let activate = || Group { owner: owners.get(&id).copied(), ..Group::default() };
        let group = active.entry(id).or_insert_with(activate);
        let owner = group.owner.filter(|owner| *owner == finder || would_take(*owner, entry));
        let taker = owner.or((group.claims == 0).then_some(finder));
        let is_next =
            group.retries == 0 && group.parked.first().is_none_or(|first| position < *first);
        let Some(taker) = taker.filter(|_| is_next) else {
            group.parked.insert(position);
            backlog.park(position);
            return None;
        };
        if group.owner.replace(taker) != Some(taker) {
            let is_scarce = || metadata.allowance(table_size(owners)) == 0;
            if owners.len() >= MAX_REMEMBERED_OWNERS
                || (owners.len() >= MIN_REMEMBERED_OWNERS && is_scarce())
            {
                *owners = HashMap::default();
            }
            owners.insert(id, taker);
        }
        group.claims += 1;
        group.is_closing |= entry.closes_group;
        if !group.parked.is_empty() {
            self.resume(Some(id), backlog);
        }
        Some(taker)
    }

    /// Records that a group's owner no longer has, or has reserved, one of its messages.
    pub(super) fn release_claim(&mut self, id: Option<GroupId>, backlog: &mut Backlog) {
        let Some(id) = id else { return };
        let group = self.active.get_mut(&id).expect("a group with a claim is active");
        group.claims -= 1;
        if group.claims == 0 {
            if std::mem::take(&mut group.is_closing) {
                group.owner = None;
                self.owners.remove(&id);
            }
            self.resume(Some(id), backlog);
        }
    }

    /// Holds a group back for a retry. The message's claim must not have been released yet.
    pub(super) fn begin_retry(&mut self, id: Option<GroupId>) {
        if let Some(id) = id {
            self.active.get_mut(&id).expect("a group with a claim is active").retries += 1;
        }
    }

    pub(super) fn end_retry(&mut self, id: Option<GroupId>, backlog: &mut Backlog) {
        if let Some(id) = id {
            self.active.get_mut(&id).expect("a group with a pending retry is active").retries -= 1;
            self.resume(Some(id), backlog);
        }
    }

    /// Offers the first of a group's parked messages again, unless a retry holds the group back.
    pub(super) fn resume(&mut self, id: Option<GroupId>, backlog: &mut Backlog) {
        let Some(Occupied(mut active)) = id.map(|id| self.active.entry(id)) else { return };
        let group = active.get_mut();
        if group.retries == 0 {
            while group.parked.pop_first().is_some_and(|position| !backlog.unpark(position)) {}
            if group.claims == 0 && group.parked.is_empty() {
                active.remove();
                if self.active.capacity() > 8 * self.active.len().max(256) {
                    self.active.shrink_to(2 * self.active.len());
                }
            }
        }
    }
}
