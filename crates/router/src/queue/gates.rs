//! Keeps messages from consumers until the journal knows enough to survive a crash.

use std::collections::VecDeque;
use std::ops::Range;

use super::State;
use crate::disk::Log;
use crate::effects::Effects;
use ferrymq_store::{Position, QueueOp, Seq};

/// How far the mark runs ahead of dispatch. It moves when half of that is used, so in a steady
/// flow it is durable long before a delivery depends on it.
const LEAD: Seq = 4096;

#[derive(Default)]
pub(super) struct DurabilityBarrier {
    /// After a crash, messages below this are marked as redelivered.
    mark: Seq,
    /// Above every message that came back marked as redelivered.
    seen: Seq,
    /// Messages from each number on wait until that position is durable.
    shut: VecDeque<(Seq, Position)>,
    /// A gate whose position is not yet known.
    unstaged: Option<Seq>,
    /// Delayed messages that wait until the record of their becoming due is durable. Each list is
    /// sorted. Only these messages wait, or a steady flow of them would hold back all later ones.
    newly_due: VecDeque<(Vec<Range<Seq>>, Position)>,
    /// Those whose record is not yet staged.
    unstaged_due: Vec<Range<Seq>>,
}

impl DurabilityBarrier {
    pub(super) fn restored(mark: Seq) -> Self {
        Self { mark, seen: mark, ..Self::default() }
    }

    pub(super) fn mark(&self) -> Seq {
        self.mark
    }

    pub(super) fn note_seen(&mut self, seq: Seq) {
        self.seen = self.seen.max(seq + 1);
    }

    pub(super) fn open(&mut self, durable: Position) {
        while self.shut.pop_front_if(|(_, position)| *position <= durable).is_some() {}
        while self.newly_due.pop_front_if(|(_, position)| *position <= durable).is_some() {}
    }

    /// The position that a message still waits for.
    pub(super) fn holding_back(&self, seq: Seq) -> Option<Position> {
        let contains = |ranges: &[Range<Seq>]| {
            let index = ranges.partition_point(|range| range.end <= seq);
            ranges.get(index).is_some_and(|range| range.contains(&seq))
        };
        let shut = self.shut.iter().find(|(from, _)| *from <= seq).map(|(_, position)| *position);
        shut.or_else(|| Some(self.newly_due.iter().find(|(ranges, _)| contains(ranges))?.1))
    }

    fn shut_from(&mut self, seq: Seq) {
        self.unstaged = Some(self.unstaged.map_or(seq, |earlier| earlier.min(seq)));
    }
}

impl State {
    /// Keeps the next message, and those after it, until this change is durable. A consumer must
    /// not see part of a transaction that a crash could still undo.
    pub(crate) fn hold_back_until_durable(&mut self) {
        self.gates.shut_from(self.next_seq);
    }

    /// Learns where the records of the current change went.
    pub(crate) fn staged_at(&mut self, position: Position, durable: Position) {
        if !self.gates.unstaged_due.is_empty() {
            let mut ranges = std::mem::take(&mut self.gates.unstaged_due);
            ranges.sort_unstable_by_key(|range| range.start);
            self.gates.newly_due.push_back((ranges, position));
            self.gates.open(durable);
        }
        let Some(from) = self.gates.unstaged.take() else { return };
        match self.gates.shut.back_mut() {
            Some((earlier, same)) if *same == position => *earlier = from.min(*earlier),
            _ => self.gates.shut.push_back((from, position)),
        }
        self.gates.open(durable);
    }

    /// Records that a stored message's delay is over, and delivers it only once that is durable.
    /// Otherwise a restart with an earlier wall clock would take it for one that was never delivered.
    pub(super) fn record_due(&mut self, seq: Seq, effects: &mut Effects) {
        effects.note_due(self.id, seq);
        match self.gates.unstaged_due.last_mut() {
            Some(range) if range.end == seq => range.end += 1,
            _ => self.gates.unstaged_due.push(seq..seq + 1),
        }
    }

    /// Called for each stored message that is dispatched.
    pub(super) fn advance_mark(&mut self, seq: Seq, effects: &mut Effects) {
        if seq + LEAD / 2 >= self.gates.mark {
            self.gates.shut_from(self.gates.mark);
            self.set_mark(seq + LEAD, effects);
        }
    }

    /// With no consumer left, we know just which messages were seen.
    pub(super) fn withdraw_mark(&mut self, effects: &mut Effects) {
        if self.gates.seen < self.gates.mark {
            self.set_mark(self.gates.seen, effects);
        }
    }

    pub(super) fn set_mark(&mut self, mark: Seq, effects: &mut Effects) {
        self.gates.mark = mark;
        effects.note(Log::Journal, QueueOp::Mark(self.id, mark));
    }
}
