//! The three ways to take a consumer's assigned messages: as deliveries, in strict order, or for a
//! transfer to another queue.

use ferrymq_jms::{Delivery, Event, Message, Timestamp};
use ferrymq_store::{DeliveryCounts, Position, Seq};

use super::{Consumer, Liveness, MAX_ASSIGNED_BYTES};
use crate::effects::Effects;
use crate::queue::consumers::unacked::Unacked;
use crate::queue::entry::Entry;
use crate::queue::messages::Messages;

/// A consumer may take this many bytes at a time, however little memory is free.
const MIN_TAKE: usize = 4 << 10;

/// Only compressed messages can make a consumer's assigned messages larger than this.
const MAX_TAKE: usize = 2 * MAX_ASSIGNED_BYTES;

/// The list of events is given room for up to this many deliveries at once.
const MAX_RESERVED_EVENTS: usize = 1024;

/// Entries with their sequence numbers.
type Entries = Vec<(Seq, Entry)>;

/// The result of [`State::take`](crate::queue::State::take).
#[derive(Default)]
pub(crate) struct Taken {
    /// The total size of the delivered messages.
    pub bytes: usize,
    /// More can be taken once this position is durable. Until then, the consumer is not signalled.
    pub(crate) held_back: Option<Position>,
    /// Whether more can be taken at once. The consumer is not signalled for that either.
    pub(crate) has_more: bool,
}

impl Consumer {
    /// Adds a delivery to `events` for each assigned message that the barrier does not hold, as far
    /// as there is memory for the output.
    pub(in crate::queue::consumers) fn take(
        &mut self,
        messages: &mut Messages,
        events: &mut Vec<Event>,
        effects: &mut Effects,
    ) -> Taken {
        let (mut taken, mut expired) = (Taken::default(), Vec::new());
        let room = match self.assigned_bytes {
            ..MIN_TAKE => MIN_TAKE,
            _ => messages.paging().resources().memory().allowance(0).clamp(MIN_TAKE, MAX_TAKE),
        };
        events.reserve(self.assigned.len().min(MAX_RESERVED_EVENTS));
        while taken.bytes < room
            && let Some((seq, entry)) = self.pop_assigned(messages, &mut taken.held_back)
        {
            if !entry.is_expired(effects.now.wall) {
                let delivery = self.deliver(seq, entry, messages);
                taken.bytes += delivery.message.decoded_size();
                events.push(Event::Delivery(delivery));
            } else if !self.is_browser() {
                expired.push((seq, entry));
            }
        }
        self.is_signalled = self.has_assigned();
        taken.has_more = self.is_signalled && taken.held_back.is_none();
        expired.into_iter().for_each(|(seq, entry)| messages.expire_claimed(seq, entry, effects));
        taken
    }

    /// Passes `send` each assigned message that the barrier does not hold, and makes its sequence
    /// number its tag. Returns the position that the rest wait for.
    pub(in crate::queue::consumers) fn take_in_order(
        &mut self,
        messages: &mut Messages,
        mut send: impl FnMut(Seq, DeliveryCounts, &Message),
    ) -> Option<Position> {
        let mut held_back = None;
        while let Some((seq, mut entry)) = self.pop_assigned(messages, &mut held_back) {
            let message = entry.message.as_ref().expect("an assigned message is in memory");
            send(seq, entry.counts, message);
            let id = message.metadata().id;
            messages.paging().evict_delivered(&mut entry);
            self.unacked.insert(seq, Unacked { seq, id, entry });
        }
        (self.liveness, self.is_signalled) = (Liveness::Active, held_back.is_some());
        held_back
    }

    /// Removes all assigned messages. Returns those to transfer, which count as delivered and
    /// settled, and those that have expired.
    pub(in crate::queue::consumers) fn take_for_transfer(
        &mut self,
        now: Timestamp,
    ) -> (Entries, Entries) {
        let (mut live, mut expired) = (Vec::with_capacity(self.assigned.len()), Vec::new());
        for (seq, entry) in self.assigned.drain(..) {
            if entry.is_expired(now) { &mut expired } else { &mut live }.push((seq, entry));
        }
        self.credit = self.credit.saturating_sub(live.len());
        self.next_tag += live.len() as u64;
        (self.assigned_bytes, self.is_signalled, self.liveness) = (0, false, Liveness::Active);
        (live, expired)
    }

    /// Removes the first assigned message. If the barrier holds it, sets `held_back` instead.
    #[inline]
    fn pop_assigned(
        &mut self,
        messages: &Messages,
        held_back: &mut Option<Position>,
    ) -> Option<(Seq, Entry)> {
        let (seq, entry) = self.assigned.pop_front_if(|(seq, _)| {
            *held_back = messages.barrier().awaited_by(*seq);
            held_back.is_none()
        })?;
        self.assigned_bytes -= entry.size();
        Some((seq, entry))
    }

    #[inline]
    fn deliver(&mut self, seq: Seq, mut entry: Entry, messages: &mut Messages) -> Delivery {
        let message = entry.message.clone().expect("an assigned message is in memory");
        let (tag, redeliveries) = (self.next_tag, entry.counts.redeliveries.into());
        self.next_tag += 1;
        self.credit = self.credit.saturating_sub(1);
        if !self.is_browser() {
            messages.count_delivery(&entry);
            messages.paging().evict_delivered(&mut entry);
            self.unacked.insert(tag, Unacked { seq, id: message.metadata().id, entry });
        }
        Delivery { consumer: self.id, tag, redeliveries, message }
    }
}
