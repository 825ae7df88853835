//! Read-only questions about a queue's consumers: their messages, statistics and demand, and why
//! none of them takes a message.

use ferrymq_jms::{ConsumerId, Tag};
use ferrymq_store::Seq;
use foldhash::HashMap;

use super::{Consumer, Consumers};
use crate::queue::arrivals::Arrivals;
use crate::queue::backlog::Backlog;
use crate::queue::demand::{Demand, SelectorKey, selector_key};
use crate::queue::entry::Entry;
use crate::queue::groups::Groups;
use crate::queue::scan::{Location, ScannedMessage};
use crate::queue::{BlockedReason, ConsumerFigures};

impl Consumers {
    /// Returns the messages that consumers have from `from` on, up to `most` for each consumer.
    pub(in crate::queue) fn scan(
        &self,
        from: Location,
        most: usize,
    ) -> impl Iterator<Item = ScannedMessage> {
        let mut starts: Vec<_> = match from {
            Location::Unacked(first, tag) => (self.non_browsers())
                .filter(|consumer| consumer.id() >= first)
                .map(|consumer| (consumer, if consumer.id() == first { tag } else { 0 }))
                .collect(),
            _ => Vec::new(),
        };
        starts.sort_unstable_by_key(|(consumer, _)| consumer.id());
        starts.into_iter().flat_map(move |(consumer, tag)| consumer.scan(tag, most))
    }

    /// Returns the first unacknowledged message of each consumer in each of these `runs`.
    pub(in crate::queue) fn first_unacked(
        &self,
        runs: &Arrivals,
    ) -> impl Iterator<Item = ScannedMessage> {
        self.non_browsers().flat_map(|consumer| consumer.first_unacked(runs))
    }

    /// Returns the statistics of the attached consumers, oldest first.
    pub(in crate::queue) fn stats(&self) -> Vec<ConsumerFigures> {
        let attached = self.all().filter(|consumer| consumer.is_attached());
        let mut stats: Vec<_> = attached.map(Consumer::stats).collect();
        stats.sort_unstable_by_key(|consumer| consumer.id);
        stats
    }

    /// Returns the demand of the ordinary consumers that dispatch would serve, by selector.
    pub(in crate::queue) fn demand(&self, backlog: &Backlog) -> HashMap<SelectorKey, Demand> {
        let mut by_selector = HashMap::<_, Demand>::default();
        let is_served =
            |consumer: &&Consumer| consumer.is_ordinary() && !self.is_excluded(consumer.id());
        for consumer in self.all().filter(is_served) {
            let demand = by_selector.entry(selector_key(consumer.selector())).or_default();
            demand.settled += consumer.settled_count();
            let room = if consumer.has_room() && !self.last_dispatch.may_find_more(consumer.id()) {
                consumer.room()
            } else {
                // A polling consumer has credit too briefly for a message to be fetched from
                // elsewhere, so it counts as wanting one message between its polls.
                usize::from(consumer.is_between_polls() && backlog.is_empty())
            };
            demand.room = demand.room.saturating_add(room);
            demand.waiting = if demand.room > 0 { 0 } else { backlog.len() };
        }
        by_selector
    }

    /// Returns why a message that was dispatched to the consumer `id` is still in the queue.
    pub(in crate::queue) fn unacked_reason(&self, id: ConsumerId, tag: Tag) -> BlockedReason {
        match self.get(id) {
            Some(consumer) if consumer.has_prepared(tag) => BlockedReason::InDoubt,
            Some(consumer) => BlockedReason::Held(consumer.as_blocking()),
            None => BlockedReason::Turn,
        }
    }

    /// Returns why no consumer has been given a message of the backlog, by the rules of dispatch.
    /// Without its `entry`, only the reasons that hold for any message are found.
    pub(in crate::queue) fn backlog_reason(
        &self,
        seq: Seq,
        entry: Option<&Entry>,
        groups: &Groups,
    ) -> BlockedReason {
        let mut candidates = self.non_browsers().filter(|consumer| consumer.is_attached());
        let wants = |consumer: &&Consumer| entry.is_none_or(|entry| consumer.wants(seq, entry));
        let declines = |consumer: &&Consumer| !consumer.has_room() || !wants(consumer);
        let oldest = candidates.clone().filter(wants).min_by_key(|consumer| consumer.id());
        let Some(oldest) = oldest else {
            return match candidates.clone().next() {
                None => BlockedReason::NoConsumer,
                _ if candidates.any(|consumer| consumer.is_undeliverable(seq)) => {
                    BlockedReason::UndeliverableHere
                }
                _ => BlockedReason::Unselected,
            };
        };
        if entry.is_none() && candidates.clone().any(|consumer| consumer.selector().is_some()) {
            return BlockedReason::Unexamined;
        }
        let group = entry.and_then(|entry| entry.group).map(|id| groups.status(id));
        let group = group.unwrap_or_default();
        let owner = group.owner.and_then(|id| self.get(id));
        let owner = owner.filter(|owner| group.is_claimed || (owner.is_attached() && wants(owner)));
        let exclusive = self.exclusive.active().and_then(|id| self.get(id));
        if group.is_retrying {
            BlockedReason::GroupRetry
        } else if let Some(exclusive) =
            exclusive.filter(|active| declines(active) || self.exclusive.is_handing_over())
        {
            BlockedReason::Exclusive(exclusive.as_blocking())
        } else if let Some(owner) = owner.filter(declines) {
            BlockedReason::GroupOwner(owner.as_blocking())
        } else if candidates.all(|consumer| declines(&consumer)) {
            BlockedReason::Full(oldest.as_blocking())
        } else if entry.is_none() {
            BlockedReason::Unexamined
        } else {
            BlockedReason::Turn
        }
    }
}
