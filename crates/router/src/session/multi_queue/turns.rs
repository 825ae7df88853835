//! Shares a multi-queue consumer's credit and prefetch among its members, round-robin.
//!
//! Members whose queues may have messages wait in a line, without credit. In its *turn*, a member
//! gets a part of the consumer's room and takes messages. A member that finds none becomes idle, and
//! gets standing credit, so that its queue assigns it the next messages and idle members cost no time.
//!
//! Between turns, the idle members share the consumer's room, and each message that is assigned to
//! one of them claims a part. Those messages are delivered first, so none has to be handed back.

use std::collections::VecDeque;

use ferrymq_jms::{Access, ConsumerId, Event, Flow};
use ferrymq_store::Position;
use foldhash::HashMap;

use super::consumer::{Member, MultiQueueConsumer};
use super::deliveries::Delivered;
use crate::queue::{Allowance, MemberStatus, SharedRoom, Taken};
use crate::resources::ENTRY_SIZE;
use crate::session::context::SessionContext;

/// A turn is for at least this many messages if the consumer has that much room, so that its cost is
/// shared, and for at most that many.
const MIN_TURN: usize = 32;
const MAX_TURN: usize = 4096;

/// The consumer lets the connection's other consumers go first after this many turns or bytes.
const MAX_TURNS_IN_A_ROW: usize = 256;
const MAX_BYTES_IN_A_ROW: usize = 512 << 10;

/// No turn begins while this many wait for the disk, because each of them holds messages in memory.
const MAX_WAITING_TURNS: usize = 16;

/// A consumer's deliveries may take this much metadata, even if the budget is exhausted.
const MIN_METADATA_SHARE: usize = 8 << 10;

/// Where a member is in the round.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// The member's last turn found no message. It has standing credit.
    Idle,
    /// The member was idle, and goes before the line to take what it has been assigned since.
    Woken,
    /// The member is in line, and has no credit.
    InLine,
    /// The member's turn waits for the disk. It keeps room for this many messages, or else the queues
    /// that are in memory would always take that room first.
    Waiting { reserved: usize, is_resumable: bool },
}

/// The consumer's flow control, and the order of its members' turns. The lists may still name
/// members that have been removed.
#[derive(Default)]
pub(super) struct Turns {
    credit: usize,
    /// The last credit above zero that the consumer was granted.
    window: usize,
    is_draining: bool,
    next_tag: u64,
    line: VecDeque<ConsumerId>,
    woken: VecDeque<ConsumerId>,
    shared: SharedRoom,
    /// The waiting members whose queues have signalled. They go before the line.
    resumable: VecDeque<ConsumerId>,
    /// How many members are waiting, and the total that they have reserved.
    waiting: usize,
    reserved: usize,
}

impl Turns {
    pub(super) fn new(flow: Flow) -> Self {
        let credit = if flow == Flow::Credit { 0 } else { usize::MAX };
        Self { credit, window: credit, ..Self::default() }
    }

    /// Puts a member that has no credit at the end of the line, and returns its phase.
    pub(super) fn add(&mut self, id: ConsumerId) -> Phase {
        self.line.push_back(id);
        Phase::InLine
    }

    /// Forgets a member in this `phase`, which is no longer among `members`.
    pub(super) fn remove(&mut self, phase: Phase, members: &HashMap<ConsumerId, Member>) {
        self.end_wait(phase);
        if self.line.len() > 2 * members.len() {
            self.line.retain(|id| members.contains_key(id));
        }
    }

    /// Gives a member another turn, because its queue may have messages.
    pub(super) fn wake(&mut self, id: ConsumerId, phase: &mut Phase) {
        match phase {
            Phase::Idle => {
                self.woken.push_back(id);
                *phase = Phase::Woken;
            }
            Phase::Waiting { is_resumable: is_resumable @ false, .. } => {
                self.resumable.push_back(id);
                *is_resumable = true;
            }
            Phase::Woken | Phase::InLine | Phase::Waiting { .. } => {}
        }
    }

    fn begin_wait(&mut self, reserved: usize) -> Phase {
        (self.waiting, self.reserved) = (self.waiting + 1, self.reserved + reserved);
        Phase::Waiting { reserved, is_resumable: false }
    }

    fn end_wait(&mut self, phase: Phase) {
        if let Phase::Waiting { reserved, .. } = phase {
            (self.waiting, self.reserved) = (self.waiting - 1, self.reserved - reserved);
        }
    }
}

impl MultiQueueConsumer {
    /// Replaces the consumer's credit.
    pub(super) fn grant(&mut self, context: &mut SessionContext, credit: usize, drain: bool) {
        if credit < self.turns.credit {
            self.wake_claimants(true);
        }
        (self.turns.credit, self.turns.is_draining) = (credit, drain);
        if credit > 0 {
            self.turns.window = credit;
        } else if context.identity.connection_info().is_none() {
            // A session without a connection, such as that of an HTTP lease, may now collect nothing
            // for long. Messages that standing credit had assigned to it would wait all that time.
            self.interrupt(context, |phase| phase != Phase::InLine);
        }
        if self.turns.reserved > credit {
            self.interrupt(context, |phase| matches!(phase, Phase::Waiting { .. }));
        }
    }

    /// Acts on a signal from a member's queue, or on the journal's reaching the position that the
    /// member waits for.
    pub(super) fn handle_signal(&mut self, id: ConsumerId) {
        let Some(member) = self.members.get_mut(&id) else { return };
        let mut state = member.queue.lock();
        let Some(status) = state.inspect_member(id) else { return };
        if status.unacked < member.unacked {
            // The queue has taken deliveries back, because they were not acknowledged in time.
            self.deliveries
                .time_out_where(|found| found.member == id && !state.is_unacked(id, found.tag));
            member.unacked = status.unacked;
        }
        drop(state);
        // A turn that assigns messages also posts a signal, which is stale by now.
        if status.was_signalled || member.phase != Phase::Idle {
            self.turns.wake(id, &mut member.phase);
        }
    }

    /// Wakes the idle members that have claimed room. With `closes`, no more can be claimed.
    fn wake_claimants(&mut self, closes: bool) {
        for id in self.turns.shared.take_claimants(closes) {
            if let Some(member) = self.members.get_mut(&id) {
                self.turns.wake(id, &mut member.phase);
            }
        }
    }

    /// Runs turns until the consumer or the connection has no room, or no member has a message.
    pub(super) fn take(
        &mut self,
        context: &mut SessionContext,
        (durable, room): (Position, usize),
        events: &mut Vec<Event>,
        held_back: &mut Vec<(Position, ConsumerId)>,
    ) -> Taken {
        let mut taken = Taken::default();
        self.is_ready = false;
        if self.is_detached {
            return taken;
        } else if self.held_until > durable {
            if !held_back.contains(&(self.held_until, self.id)) {
                held_back.push((self.held_until, self.id));
            }
            return taken;
        }
        for turn in 1.. {
            let Some((id, allowance)) = self.next_turn() else {
                self.complete_drain(context, events);
                let Allowance { messages, bytes, .. } = self.unreserved_room();
                if !self.turns.shared.try_open(messages, bytes) {
                    continue;
                }
                self.confirm_joins(context);
                break;
            };
            let in_turn = self.run_turn(context, (id, allowance), durable, events);
            held_back.extend(in_turn.held_back.map(|position| (position, id)));
            taken.bytes += in_turn.bytes;
            if turn >= MAX_TURNS_IN_A_ROW || taken.bytes >= room.min(MAX_BYTES_IN_A_ROW) {
                (taken.has_more, self.is_ready) = (true, true);
                break;
            }
        }
        self.update_permit();
        taken
    }

    /// Returns whether the consumer must settle some deliveries before it gets more, because metadata
    /// is scarce. Each member's own share would add up to too much.
    pub(super) fn exceeds_metadata_share(&self) -> bool {
        let size = self.deliveries.heap_size() + self.deliveries.len() * ENTRY_SIZE;
        size > MIN_METADATA_SHARE && self.metadata.budget().allowance(size) == 0
    }

    /// Returns how much more the consumer's credit and prefetch allow, if they allow anything.
    fn room(&self) -> Option<Allowance> {
        let (messages, bytes) = self.prefetch();
        let (messages, bytes) = match self.deliveries.len() {
            0 => (messages.max(1), bytes.max(1)),
            unacked => {
                (messages.saturating_sub(unacked), bytes.saturating_sub(self.deliveries.bytes()))
            }
        };
        let room = Allowance::new(messages.min(self.turns.credit), bytes);
        (room.messages > 0 && room.bytes > 0 && !self.exceeds_metadata_share()).then_some(room)
    }

    /// Returns the room that the waiting members have left.
    fn unreserved_room(&self) -> Allowance {
        let room = self.room().unwrap_or_default();
        Allowance::new(room.messages.saturating_sub(self.turns.reserved), room.bytes)
    }

    fn prefetch(&self) -> (usize, usize) {
        match self.request.flow {
            Flow::Prefetch { messages, bytes } => (messages, bytes),
            Flow::Credit => (usize::MAX, usize::MAX),
        }
    }

    /// Returns the member whose turn it is, and what it may take.
    fn next_turn(&mut self) -> Option<(ConsumerId, Allowance)> {
        // Only the turns of woken members stay within the room that they have claimed.
        let Turns { line, resumable, is_draining, .. } = &self.turns;
        self.wake_claimants(!line.is_empty() || !resumable.is_empty() || *is_draining);
        while let Some(id) = self.turns.woken.pop_front() {
            if self.members.get(&id).is_some_and(|member| member.phase == Phase::Woken) {
                return Some((id, self.unreserved_room()));
            }
        }
        let (room, turns) = (self.room()?, &mut self.turns);
        while let Some(id) = turns.resumable.pop_front() {
            let phase = self.members.get(&id).map(|member| member.phase);
            if let Some(phase @ Phase::Waiting { reserved, .. }) = phase {
                turns.end_wait(phase);
                return Some((id, Allowance { messages: reserved.min(room.messages), ..room }));
            }
        }
        let free = room.messages.saturating_sub(turns.reserved);
        if free == 0 || turns.waiting >= MAX_WAITING_TURNS {
            return None;
        }
        while turns.line.pop_front_if(|id| !self.members.contains_key(id)).is_some() {}
        let share = free.checked_div(turns.line.len())?.clamp(MIN_TURN, MAX_TURN);
        Some((turns.line.pop_front()?, Allowance { messages: share.min(free), ..room }))
    }

    /// Lets a member take what `allowance` permits, and gives it its next phase.
    fn run_turn(
        &mut self,
        SessionContext { router, effects, .. }: &mut SessionContext,
        (id, mut allowance): (ConsumerId, Allowance),
        durable: Position,
        events: &mut Vec<Event>,
    ) -> Taken {
        let (messages, bytes) = self.prefetch();
        let messages = messages.min(self.turns.window).clamp(1, MAX_TURN);
        let standing =
            Allowance { messages, bytes: bytes.max(1), shared: Some(self.turns.shared.clone()) };
        let member = self.members.get_mut(&id).expect("a turn is given only to a member");
        let (turns, first_event) = (&mut self.turns, events.len());
        // Messages are assigned at the end of an update, so they are taken in a second one.
        router.update(&member.queue, effects, |state, effects| {
            if member.phase == Phase::Woken {
                // The rest of the room may have been claimed by other members.
                let assigned = state.inspect_member(id).map_or(0, |status| status.assigned);
                allowance.messages = allowance.messages.min(assigned);
            }
            state.allow(id, allowance.clone(), false, effects);
        });
        let taken = router.update(&member.queue, effects, |state, effects| {
            let has_found = state.inspect_member(id).is_some_and(|status| status.assigned > 0);
            let taken = state.take(id, durable, events, effects);
            let MemberStatus { assigned, may_find_more, has_backlog, .. } =
                state.inspect_member(id).unwrap_or_default();
            let (next, signals_when_done);
            (member.phase, next, signals_when_done) = if taken.held_back.is_some() {
                (turns.begin_wait(assigned), Allowance { messages: assigned, ..allowance }, false)
            } else if allowance.messages == 0 || has_found && (has_backlog || assigned > 0) {
                (turns.add(id), Allowance::default(), false)
            } else if !has_found && may_find_more && (turns.is_draining || !state.awaits_joins()) {
                (turns.begin_wait(allowance.messages), allowance, true)
            } else {
                (Phase::Idle, standing, false)
            };
            state.allow(id, next, signals_when_done, effects);
            taken
        });
        for event in &mut events[first_event..] {
            let Event::Delivery(delivery) = event else { continue };
            if self.request.access != Access::Browse {
                let size = u32::try_from(delivery.message.encoded().len());
                let delivered = Delivered {
                    member: id,
                    tag: delivery.tag,
                    message: delivery.message.metadata().id,
                    size: size.expect("limits keep a message under 4 GiB"),
                    has_timed_out: false,
                };
                self.deliveries.insert(turns.next_tag, delivered);
                member.unacked += 1;
            }
            (delivery.consumer, delivery.tag) = (self.id, turns.next_tag);
            (turns.next_tag, turns.credit) = (turns.next_tag + 1, turns.credit - 1);
        }
        taken
    }

    /// Ends a drain if the consumer has no room left, or if no member may have a message.
    fn complete_drain(&mut self, context: &mut SessionContext, events: &mut Vec<Event>) {
        if self.turns.is_draining && (self.turns.waiting == 0 || self.room().is_none()) {
            if self.turns.waiting > 0 {
                self.interrupt(context, |phase| matches!(phase, Phase::Waiting { .. }));
            }
            (self.turns.credit, self.turns.is_draining) = (0, false);
            events.push(Event::Drained(self.id));
        }
    }

    /// Takes the credit from the members in some phases. Those that were waiting are next in line.
    fn interrupt(&mut self, context: &mut SessionContext, is_affected: impl Fn(Phase) -> bool) {
        for (id, member) in self.members.iter_mut().filter(|(_, member)| is_affected(member.phase))
        {
            match member.phase {
                Phase::Idle | Phase::Woken => self.turns.line.push_back(*id),
                Phase::Waiting { .. } => self.turns.line.push_front(*id),
                Phase::InLine => {}
            }
            self.turns.end_wait(member.phase);
            member.revoke(*id, context);
        }
        self.turns.resumable.clear();
    }
}

impl Member {
    /// Takes the credit from a member that is in line, and recalls the messages assigned to it.
    fn revoke(
        &mut self,
        id: ConsumerId,
        SessionContext { router, effects, .. }: &mut SessionContext,
    ) {
        self.phase = Phase::InLine;
        router.update(&self.queue, effects, |state, effects| {
            state.allow(id, Allowance::default(), false, effects);
        });
    }
}
