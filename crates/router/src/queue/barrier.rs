//! Holds messages back from consumers until the journal has synced the records that they depend on.

use std::collections::VecDeque;
use std::ops::Range;

use ferrymq_store::{Position, QueueId, QueueOp, Seq};

use crate::disk::Log;
use crate::effects::Effects;

/// How far the delivery mark runs ahead of dispatch. The mark moves when half of this is used, so
/// in a steady flow it is durable long before a delivery depends on it.
const MARK_LEAD: Seq = 4096;

/// How many sequence numbers a strictly ordered queue reserves in the journal at a time.
const RESERVED_SEQS: Seq = 1 << 32;

/// Knows which journal position each message waits for, and maintains the queue's delivery mark.
///
/// A change first asks for messages to be held. The position that they wait for becomes known when
/// the change's records are staged, and [`Self::staged_at`] is then called.
pub(super) struct DurabilityBarrier {
    queue: QueueId,
    /// The delivery mark. After a crash, messages below it are flagged as redelivered, and new
    /// messages are numbered from it on.
    mark: Seq,
    /// The lowest value that the mark may go back to. It is above every requeued message that was
    /// flagged as redelivered.
    min_mark: Seq,
    /// The messages from each sequence number on wait until the position beside it is durable.
    holds: VecDeque<(Seq, Position)>,
    /// The first message that the current change holds.
    unstaged_hold: Option<Seq>,
    /// Delayed messages that wait until the record of their becoming due is durable. Each list is
    /// sorted. Only these messages wait, or a steady flow of them would hold back all later ones.
    newly_due: VecDeque<(Vec<Range<Seq>>, Position)>,
    /// The delayed messages that became due in the current change.
    unstaged_due: Vec<Range<Seq>>,
}

impl DurabilityBarrier {
    /// Creates a barrier that holds nothing. `mark` is the delivery mark that the journal has.
    pub(super) fn new(queue: QueueId, mark: Seq) -> Self {
        let (holds, unstaged_hold, newly_due, unstaged_due) = Default::default();
        Self { queue, mark, min_mark: mark, holds, unstaged_hold, newly_due, unstaged_due }
    }

    /// Holds the messages from `seq` on until the current change is durable.
    pub(super) fn hold_from(&mut self, seq: Seq) {
        self.unstaged_hold = Some(self.unstaged_hold.map_or(seq, |earlier| earlier.min(seq)));
    }

    /// Records that a stored message's delay is over, and holds it until that record is durable.
    /// Otherwise a restart with an earlier wall clock would treat it as never delivered.
    pub(super) fn record_due(&mut self, seq: Seq, effects: &mut Effects) {
        effects.record_due(self.queue, seq);
        match self.unstaged_due.last_mut() {
            Some(range) if range.end == seq => range.end += 1,
            _ => self.unstaged_due.push(seq..seq + 1),
        }
    }

    /// Makes the messages that the current change holds wait for `position`.
    pub(super) fn staged_at(&mut self, position: Position, durable: Position) {
        if !self.unstaged_due.is_empty() {
            let mut ranges = std::mem::take(&mut self.unstaged_due);
            ranges.sort_unstable_by_key(|range| range.start);
            self.newly_due.push_back((ranges, position));
            self.release(durable);
        }
        let Some(from) = self.unstaged_hold.take() else { return };
        match self.holds.back_mut() {
            Some((earlier, same)) if *same == position => *earlier = from.min(*earlier),
            _ => self.holds.push_back((from, position)),
        }
        self.release(durable);
    }

    /// Releases the messages that wait for `durable` or an earlier position.
    pub(super) fn release(&mut self, durable: Position) {
        while self.holds.pop_front_if(|(_, position)| *position <= durable).is_some() {}
        while self.newly_due.pop_front_if(|(_, position)| *position <= durable).is_some() {}
    }

    /// Returns the journal position that a message still waits for, if any.
    pub(super) fn awaited_by(&self, seq: Seq) -> Option<Position> {
        let contains = |ranges: &[Range<Seq>]| {
            let index = ranges.partition_point(|range| range.end <= seq);
            ranges.get(index).is_some_and(|range| range.contains(&seq))
        };
        let hold = self.holds.iter().find(|(from, _)| *from <= seq).map(|(_, position)| *position);
        hold.or_else(|| Some(self.newly_due.iter().find(|(ranges, _)| contains(ranges))?.1))
    }

    /// Keeps the delivery mark ahead of a journaled message that is being dispatched.
    pub(super) fn advance_mark(&mut self, seq: Seq, effects: &mut Effects) {
        if seq + MARK_LEAD / 2 >= self.mark {
            self.hold_from(self.mark);
            self.set_mark(seq + MARK_LEAD, effects);
        }
    }

    /// Keeps the delivery mark above this message from now on.
    pub(super) fn keep_mark_above(&mut self, seq: Seq) {
        self.min_mark = self.min_mark.max(seq + 1);
    }

    /// Moves the delivery mark back when the last consumer has gone, because the queue then knows
    /// exactly which of its messages a consumer may have seen.
    pub(super) fn lower_mark(&mut self, effects: &mut Effects) {
        if self.min_mark < self.mark {
            self.set_mark(self.min_mark, effects);
        }
    }

    /// Keeps the mark far above `next_seq`, so that no sequence number is used again after a crash.
    #[inline]
    pub(super) fn reserve_seqs(&mut self, next_seq: Seq, effects: &mut Effects) {
        if next_seq + RESERVED_SEQS / 2 >= self.mark {
            self.hold_from(next_seq);
            self.keep_mark_above(next_seq + RESERVED_SEQS);
            self.set_mark(next_seq + RESERVED_SEQS, effects);
        }
    }

    fn set_mark(&mut self, mark: Seq, effects: &mut Effects) {
        self.mark = mark;
        effects.record(Log::Journal, QueueOp::Mark(self.queue, mark));
    }
}
