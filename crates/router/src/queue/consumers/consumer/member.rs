//! Flow control for a member: a consumer that stands for a multi-queue consumer in one queue.

use ferrymq_jms::{ConsumerId, Flow, Tag};

use crate::effects::Effects;
use crate::queue::consumers::Consumers;
use crate::queue::messages::Messages;

/// How much a member may be given in addition to the deliveries that it has.
#[derive(Clone, Copy, Default)]
pub(crate) struct Allowance {
    pub(crate) messages: usize,
    /// The last message may exceed this size.
    pub(crate) bytes: usize,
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
