//! Flow control for a member: a consumer that stands for a multi-queue consumer in one queue.

use std::sync::Arc;

use ferrymq_jms::{ConsumerId, Flow, Tag};
use parking_lot::Mutex;

use super::Consumer;
use crate::effects::Effects;
use crate::queue::consumers::Consumers;
use crate::queue::messages::Messages;

/// How much a member may be given in addition to the deliveries that it has.
#[derive(Clone, Default)]
pub(crate) struct Allowance {
    pub(crate) messages: usize,
    /// The last message may exceed this size.
    pub(crate) bytes: usize,
    /// For an idle member, the room in which each message must also fit.
    pub(crate) shared: Option<SharedRoom>,
}

/// What a multi-queue consumer can still take, for its idle members to claim.
///
/// A queue assigns an idle member a message only if it can claim room for it here. Otherwise the
/// consumer might have to hand the message back, after another consumer had got a later one.
#[derive(Clone, Default)]
pub(crate) struct SharedRoom(Arc<Mutex<Room>>);

#[derive(Default)]
struct Room {
    messages: usize,
    bytes: usize,
    is_untouched: bool,
    claimants: Vec<ConsumerId>,
}

/// An idle member's use of its consumer's room.
pub(super) struct Claims {
    room: SharedRoom,
    has_claimed: bool,
    was_refused: bool,
}

impl Allowance {
    pub(crate) fn new(messages: usize, bytes: usize) -> Self {
        Self { messages, bytes, shared: None }
    }
}

impl SharedRoom {
    /// Lets the idle members claim this many messages and bytes in all. Returns false, and changes
    /// nothing, if there are claims that the caller has yet to [take](Self::take_claimants).
    pub(crate) fn try_open(&self, messages: usize, bytes: usize) -> bool {
        let mut room = self.0.lock();
        if room.claimants.is_empty() {
            (room.messages, room.bytes, room.is_untouched) = (messages, bytes, true);
        }
        room.claimants.is_empty()
    }

    /// Returns the members that have claimed room. With `closes`, no more can be claimed.
    pub(crate) fn take_claimants(&self, closes: bool) -> Vec<ConsumerId> {
        let mut room = self.0.lock();
        if closes {
            room.messages = 0;
        }
        std::mem::take(&mut room.claimants)
    }
}

impl Consumer {
    /// Returns whether a message of `size` bytes may be assigned to the consumer. Only an idle member
    /// can be refused, and it is then signalled, so that it asks for a turn.
    #[inline]
    pub(in crate::queue::consumers) fn claim_room(
        &mut self,
        size: usize,
        effects: &mut Effects,
    ) -> bool {
        let Some(claims) = &mut self.claims else { return true };
        let mut room = claims.room.0.lock();
        // Only a sole message may exceed the size, because claims are not delivered in order.
        let fits = room.messages > 0 && (size <= room.bytes || room.is_untouched && room.bytes > 0);
        if fits {
            (room.messages, room.bytes) = (room.messages - 1, room.bytes.saturating_sub(size));
            room.is_untouched = false;
            if !std::mem::replace(&mut claims.has_claimed, true) {
                room.claimants.push(self.id);
            }
        }
        drop(room);
        if !fits {
            claims.was_refused = true;
            self.signal(effects);
        }
        fits
    }
}

/// What a member has in its queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct MemberStatus {
    /// Whether the queue has signalled the member since it last took messages or was inspected.
    pub(crate) was_signalled: bool,
    pub(crate) assigned: usize,
    pub(crate) unacked: usize,
    /// Whether dispatch is still reading or searching the backlog for the member.
    pub(crate) may_find_more: bool,
    pub(crate) has_backlog: bool,
}

impl Consumers {
    /// See [`State::allow`](crate::queue::State::allow).
    pub(in crate::queue) fn allow(
        &mut self,
        id: ConsumerId,
        allowance: Allowance,
        signals_when_done: bool,
        messages: &mut Messages,
        effects: &mut Effects,
    ) {
        let Some(member) = self.by_id.get_mut(&id) else { return };
        member.mark_active();
        if member.claims.take().is_some_and(|claims| claims.was_refused) {
            self.ready.wake_idle();
        }
        member.claims = (allowance.shared)
            .map(|room| Claims { room, has_claimed: false, was_refused: false }.into());
        let bytes = member.unacked.bytes().saturating_add(allowance.bytes);
        member.flow = Flow::Prefetch { messages: usize::MAX, bytes };
        let mut before = 0;
        let within_bytes = member.assigned.iter().take_while(|(_, entry)| {
            let fits = before < allowance.bytes;
            before += entry.size();
            fits
        });
        let keep = within_bytes.take(allowance.messages).count();
        member.is_signalled &= keep > 0;
        self.recall(id, keep, messages, effects);
        self.grant(id, allowance.messages, signals_when_done, messages, effects);
    }

    pub(in crate::queue) fn inspect_member(
        &mut self,
        id: ConsumerId,
        messages: &Messages,
    ) -> Option<MemberStatus> {
        self.by_id.get_mut(&id).map(|member| MemberStatus {
            was_signalled: std::mem::take(&mut member.is_signalled),
            assigned: member.assigned.len(),
            unacked: member.unacked.len(),
            may_find_more: self.last_dispatch.may_find_more(id),
            has_backlog: !messages.backlog().is_empty(),
        })
    }

    pub(in crate::queue) fn is_unacked(&self, id: ConsumerId, tag: Tag) -> bool {
        let first = self.get(id).and_then(|member| member.unacked.iter_from(tag).next());
        first.is_some_and(|(first, _)| first == tag)
    }
}
