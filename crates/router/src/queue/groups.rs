//! Message groups: one consumer at a time, in order.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry::Occupied;

use ferrymq_jms::ConsumerId;
use foldhash::HashMap;

use super::State;
use super::backlog::QueuePosition;
use super::entry::GroupId;

/// A group with no messages keeps its consumer, until there are this many groups.
const REMEMBERED: usize = 250_000;

#[derive(Default)]
pub(super) struct Groups {
    /// Those with messages under way, which are few enough to stay in the processor's cache.
    busy: HashMap<GroupId, Group>,
    /// Whom each of the others last had.
    owners: HashMap<GroupId, ConsumerId>,
}

#[derive(Default)]
struct Group {
    owner: Option<ConsumerId>,
    /// Messages that the owner has or is owed. The group changes hands only at zero.
    claims: u32,
    /// Messages that await a retry, and hold back the others.
    retries: u32,
    /// The owner has had the group's last message.
    closing: bool,
    /// Messages that can go to nobody just now. Later ones join them, and they are offered again
    /// one by one, so that a long group is not gone through for each retry or hand-over.
    parked: BTreeSet<QueuePosition>,
}

impl Groups {
    /// Whether a retry holds a group back. And its owner, with whether that must remain so for now.
    pub(super) fn standing(&self, id: GroupId) -> (bool, Option<(ConsumerId, bool)>) {
        match self.busy.get(&id) {
            Some(group) => (group.retries > 0, group.owner.map(|owner| (owner, group.claims > 0))),
            None => (false, self.owners.get(&id).map(|owner| (*owner, false))),
        }
    }
}

impl State {
    /// Who is to have the message at `place`, which `finder` has come upon and would take. If it is
    /// nobody for now, the message is parked.
    pub(super) fn claim(
        &mut self,
        id: GroupId,
        place: QueuePosition,
        finder: ConsumerId,
    ) -> Option<ConsumerId> {
        let entry = self.backlog.resident(place).expect("it was just found");
        let Groups { busy, owners } = &mut self.groups;
        let awaken = || Group { owner: owners.get(&id).copied(), ..Group::default() };
        let group = busy.entry(id).or_insert_with(awaken);
        let would_take = |owner: &ConsumerId| {
            *owner == finder
                || self
                    .consumers
                    .get(owner)
                    .is_some_and(|it| !it.parted && it.wants(place.seq(), entry))
                    && self.exclusive.front().is_none_or(|exclusive| exclusive == owner)
        };
        let taker = group.owner.filter(would_take).or((group.claims == 0).then_some(finder));
        let is_next = group.retries == 0 && group.parked.first().is_none_or(|first| place < *first);
        let Some(taker) = taker.filter(|_| is_next) else {
            group.parked.insert(place);
            self.backlog.park(place);
            return None;
        };
        if group.owner.replace(taker) != Some(taker) {
            if owners.len() >= REMEMBERED {
                owners.clear();
            }
            owners.insert(id, taker);
        }
        group.claims += 1;
        group.closing |= entry.closes_group;
        if !group.parked.is_empty() {
            self.resume(Some(id));
        }
        Some(taker)
    }

    /// Notes that a group's owner no longer has, or is owed, one of its messages.
    pub(super) fn release_claim(&mut self, id: Option<GroupId>) {
        let Some(id) = id else { return };
        let group = self.groups.busy.get_mut(&id).expect("it was claimed");
        group.claims -= 1;
        if group.claims == 0 {
            if std::mem::take(&mut group.closing) {
                group.owner = None;
                self.groups.owners.remove(&id);
            }
            self.resume(Some(id));
        }
    }

    /// Called while the message's claim still stands.
    pub(super) fn begin_retry(&mut self, id: Option<GroupId>) {
        if let Some(id) = id {
            self.groups.busy.get_mut(&id).expect("it is claimed").retries += 1;
        }
    }

    pub(super) fn end_retry(&mut self, id: Option<GroupId>) {
        if let Some(id) = id {
            self.groups.busy.get_mut(&id).expect("it is retrying").retries -= 1;
            self.resume(Some(id));
        }
    }

    /// Offers the first of a group's parked messages again, unless a retry holds it back.
    pub(super) fn resume(&mut self, id: Option<GroupId>) {
        let Some(Occupied(mut busy)) = id.map(|id| self.groups.busy.entry(id)) else { return };
        let group = busy.get_mut();
        if group.retries == 0 {
            while group.parked.pop_first().is_some_and(|place| !self.backlog.unpark(place)) {}
            if group.claims == 0 && group.parked.is_empty() {
                busy.remove();
            }
        }
    }
}
