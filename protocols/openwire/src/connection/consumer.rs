//! One consumer: its prefetch window, its pulls, and what its acknowledgements settle.

use std::ops::Range;

use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{Broker, ConsumerId, DetachReason, Outcome, Tag};

use super::consumers::ConsumerKey;
use super::dispatches::Dispatches;
use crate::codec::WireDestination;
use crate::codec::command::{ConsumerInfo, MessageAck};

/// Credit is granted once this fraction of the prefetch is free. It must be below 35%, because a
/// client with `optimizeAcknowledge` waits for the other 65% before it acknowledges any.
const GRANT_DIVISOR: Tag = 4;

/// `RemoveInfo` has this sequence number if the program has seen no message.
const NONE_DELIVERED: i64 = -1;

pub(super) struct Consumer {
    pub(super) key: ConsumerKey,
    pub(super) id: ConsumerId,
    /// The client's name for the source, unless that is a wildcard or a composite.
    pub(super) destination: Option<WireDestination<'static>>,
    pub(super) dispatches: Dispatches,
    pub(super) is_browser: bool,
    pub(super) is_retroactive: bool,
    /// Whether the latest pull ends at once if there is no message.
    is_pull_over: bool,
    /// How many messages may wait in the client's buffer. With zero, the client pulls each one.
    prefetch: Tag,
    /// The tag of the next dispatch.
    next_tag: Tag,
    /// The client's program has been given every dispatch below this tag.
    seen: Tag,
    /// Credit has been granted for the tags below this one.
    limit: Tag,
    drain: Drain,
}

/// Whether the router has been asked to report that no message is left.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Drain {
    No,
    Requested,
    /// A browser has been told that it has had every message.
    Finished,
}

impl HeapSize for Consumer {
    #[inline]
    fn heap_size(&self) -> usize {
        self.destination.heap_size() + self.dispatches.heap_size()
    }
}

impl Consumer {
    /// Creates a consumer without any credit. `is_single` says whether its source is one destination.
    pub(super) fn new(id: ConsumerId, info: &ConsumerInfo<'_>, is_single: bool) -> Self {
        Self {
            key: info.consumer_id.into(),
            id,
            destination: is_single.then(|| info.destination.clone().into_owned()),
            dispatches: Dispatches::default(),
            is_browser: info.browser,
            is_retroactive: info.retroactive,
            is_pull_over: false,
            prefetch: 0,
            next_tag: 0,
            seen: 0,
            limit: 0,
            drain: Drain::No,
        }
    }

    pub(super) fn set_prefetch(&mut self, broker: &mut dyn Broker, prefetch: i32) {
        self.prefetch = prefetch.max(0).unsigned_abs().into();
        if self.prefetch > 0 || self.limit > self.next_tag {
            self.grant(broker);
        }
    }

    /// Returns whether enough of the window is free to grant credit again.
    #[inline]
    pub(super) fn needs_credit(&self) -> bool {
        let free = (self.seen + self.prefetch).saturating_sub(self.limit);
        self.prefetch > 0 && free >= (self.prefetch / GRANT_DIVISOR).max(1)
    }

    /// Grants credit for the free part of the window. A browser has one drain at a time, so that the
    /// end of each says whether its credit was used up.
    pub(super) fn grant(&mut self, broker: &mut dyn Broker) {
        let limit = (self.seen + self.prefetch).max(self.next_tag);
        if !self.is_browser || self.drain == Drain::No && limit > self.next_tag {
            self.request(broker, limit - self.next_tag, self.is_browser);
        }
    }

    /// Asks for one message, and returns whether the consumer is one that pulls. Unless the pull
    /// `waits`, it ends at once if there is none.
    pub(super) fn pull(&mut self, broker: &mut dyn Broker, waits: bool) -> bool {
        if self.prefetch == 0 {
            self.is_pull_over = !waits;
            self.request(broker, 1, !waits || self.is_browser);
        }
        self.prefetch == 0
    }

    /// Ends a pull whose time is over, unless it has had its message.
    pub(super) fn end_pull(&mut self, broker: &mut dyn Broker) {
        self.is_pull_over = true;
        if self.limit > self.next_tag {
            self.pull(broker, false);
        }
    }

    /// Goes on with a pull whose message the client has hidden from its program, which still waits.
    pub(super) fn resume_pull(&mut self, broker: &mut dyn Broker) {
        self.pull(broker, !self.is_pull_over);
    }

    fn request(&mut self, broker: &mut dyn Broker, credit: Tag, drain: bool) {
        self.limit = self.next_tag + credit;
        self.drain = if drain { Drain::Requested } else { Drain::No };
        broker.grant(self.id, credit as u32, drain);
    }

    #[inline]
    pub(super) fn record_dispatch(&mut self, tag: Tag) {
        self.next_tag = tag + 1;
    }

    /// Handles the end of a drain, and returns whether the client must be told that no message is left.
    pub(super) fn drained(&mut self, broker: &mut dyn Broker) -> bool {
        if self.drain != Drain::Requested {
            return false;
        }
        let has_unused_credit = std::mem::replace(&mut self.limit, self.next_tag) > self.next_tag;
        self.drain = if has_unused_credit && self.is_browser { Drain::Finished } else { Drain::No };
        if self.needs_credit() {
            self.grant(broker);
        }
        has_unused_credit
    }

    /// Records that the program has seen what an acknowledgement covers. Returns those deliveries, as at
    /// most two ranges, and the index of the last. Returns `None` if that one is unknown.
    #[inline]
    pub(super) fn record_ack(
        &mut self,
        ack: &MessageAck<'_>,
        is_reconnect: bool,
    ) -> Option<([Range<Tag>; 2], usize)> {
        let last_id = ack.last_message_id.as_ref()?;
        let last = self.dispatches.find(last_id, is_reconnect)?;
        let count = ack.message_count.max(1) as usize;
        let first = match &ack.first_message_id {
            _ if count == 1 || ack.ack_type == MessageAck::INDIVIDUAL => Some(last),
            Some(id) => self.dispatches.find(id, is_reconnect),
            None => None,
        };
        let start = first.unwrap_or(0);
        let range = start.min(last)..=start.max(last);
        let tags = self.dispatches.tags(&range);
        self.seen = self.seen.max(tags.end);
        // A client that orders its buffer by priority has not seen every message within the range. The
        // ones that it does not name stay unsettled, and are redelivered when the consumer closes.
        if self.dispatches.has_more_unsettled(range, count) {
            let one = |index| self.dispatches.tags(&(index..=index));
            return Some(([first.map_or(0..0, one), one(last)], last));
        }
        Some(([tags, 0..0], last))
    }

    /// Removes the consumer from the router. The messages up to the broker sequence number
    /// `last_delivered` are marked as redelivered, and those that were only prefetched are not.
    pub(super) fn close(&self, broker: &mut dyn Broker, last_delivered: i64, reason: DetachReason) {
        if (last_delivered > 0 || last_delivered == NONE_DELIVERED)
            && let Some(unseen) = self.dispatches.first_tag_after(last_delivered)
            && !self.is_browser
        {
            // A settlement outside a transaction cannot be refused.
            let _ =
                broker.settle(self.id, unseen.max(self.seen)..Tag::MAX, Outcome::Requeued, None);
        }
        broker.unsubscribe(self.id, reason);
    }
}
