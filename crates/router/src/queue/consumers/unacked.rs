//! The deliveries that one consumer has not yet settled, or has settled in an open transaction.

use std::ops::Range;

use ferrymq_jms::{MessageId, Outcome, Tag};
use ferrymq_store::{Seq, SeqMap};
use foldhash::HashMap;

use crate::queue::entry::Entry;
use crate::queue::table_size;

/// The memory for a requeued message in the backlog's tree, whose nodes may be half empty. A consumer
/// that leaves cannot wait for it, so each delivery reserves it.
const REQUEUED_SIZE: usize = 2 * size_of::<(Seq, Entry)>();

/// A delivered message whose outcome has not yet been applied.
pub(super) struct Unacked {
    pub(super) seq: Seq,
    /// The message's id, which the entry no longer has if the message is paged out.
    pub(super) id: MessageId,
    pub(super) entry: Entry,
}

/// A consumer's unsettled deliveries, by tag.
#[derive(Default)]
pub(super) struct UnackedSet {
    by_tag: SeqMap<Unacked>,
    bytes: usize,
    /// Built only when, and only as far as, [`Self::find`] needs it.
    index: Option<Box<IdIndex>>,
    /// The deliveries below this tag have been shrunk by a sweep.
    swept_to: Tag,
}

#[derive(Default)]
struct IdIndex {
    tags: HashMap<MessageId, Tag>,
    /// The deliveries below this tag are in `tags`.
    end: Tag,
}

/// The deliveries that a consumer has settled in one transaction. Their outcomes apply at commit.
#[derive(Default)]
pub(super) struct TransactionAcks {
    deliveries: Vec<(Tag, Unacked)>,
    /// One item for each run of `deliveries` that were settled in the same way.
    runs: Vec<AckRun>,
    /// Whether a delivery that was settled in the transaction has timed out.
    pub(super) has_timed_out: bool,
    /// Whether the transaction is a prepared XA branch, whose deliveries never time out.
    pub(super) is_prepared: bool,
}

/// How consecutive deliveries were settled in a transaction.
pub(super) struct AckRun {
    len: usize,
    pub(super) outcome: Outcome,
    /// Whether a rollback counts as a failed delivery, because the client no longer tracks these
    /// deliveries.
    pub(super) fail_on_rollback: bool,
}

impl UnackedSet {
    /// The metadata that one delivery takes.
    pub(super) const DELIVERY_SIZE: usize = size_of::<Unacked>() + REQUEUED_SIZE;

    pub(super) fn len(&self) -> usize {
        self.by_tag.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_tag.is_empty()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the memory to count, which includes what requeuing all the deliveries would take.
    #[inline]
    pub(super) fn heap_size(&self) -> usize {
        self.by_tag.heap_size()
            + self.len() * REQUEUED_SIZE
            + self.index.as_ref().map_or(0, |index| table_size(&index.tags))
    }

    pub(super) fn first_tag(&self) -> Option<Tag> {
        self.by_tag.first_key()
    }

    pub(super) fn iter_from(&self, tag: Tag) -> impl Iterator<Item = (Tag, &Unacked)> {
        self.by_tag.iter_from(tag)
    }

    /// Adds a new delivery.
    #[inline]
    pub(super) fn insert(&mut self, tag: Tag, unacked: Unacked) {
        self.bytes += unacked.entry.size();
        self.by_tag.insert(tag, unacked);
    }

    /// Puts back a delivery whose transaction was rolled back.
    pub(super) fn reinsert(&mut self, tag: Tag, unacked: Unacked) {
        self.insert(tag, unacked);
        self.index = None;
    }

    /// Removes the deliveries in `tags`, and passes them to `visit` in order.
    #[inline]
    pub(super) fn drain(&mut self, tags: Range<Tag>, mut visit: impl FnMut(Tag, Unacked)) {
        self.by_tag.drain(tags, |tag, unacked| {
            self.bytes -= unacked.entry.size();
            visit(tag, unacked);
        });
        self.index.take_if(|_| self.by_tag.is_empty());
    }

    /// Returns the tag under which a message was delivered, for protocols that acknowledge by id.
    /// `next_tag` is the tag of the consumer's next delivery.
    pub(super) fn find(&mut self, id: MessageId, next_tag: Tag) -> Option<Tag> {
        let (oldest_tag, oldest) = self.by_tag.iter_from(0).next()?;
        if oldest.id == id {
            return Some(oldest_tag);
        }
        let index = self.index.get_or_insert_default();
        if index.tags.len() > 2 * self.by_tag.len() {
            index.tags.clear();
            index.end = 0;
        }
        index.tags.extend(self.by_tag.iter_from(index.end).map(|(tag, unacked)| (unacked.id, tag)));
        index.end = next_tag;
        index.tags.get(&id).copied().filter(|tag| self.by_tag.get(*tag).is_some())
    }

    pub(super) fn restart_sweep(&mut self) {
        self.swept_to = 0;
    }

    /// Calls `shrink` on the deliveries that no sweep has reached yet, as far as the first whose
    /// sequence number is `end` or more.
    pub(super) fn sweep(&mut self, end: Seq, mut shrink: impl FnMut(Seq, &mut Entry)) {
        let unswept = self.by_tag.iter_mut_from(self.swept_to);
        for (tag, unacked) in unswept.take_while(|(_, unacked)| unacked.seq < end) {
            shrink(unacked.seq, &mut unacked.entry);
            self.swept_to = tag + 1;
        }
    }
}

impl TransactionAcks {
    pub(super) fn len(&self) -> usize {
        self.deliveries.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Tag, &Unacked)> {
        self.deliveries.iter().map(|(tag, unacked)| (*tag, unacked))
    }

    pub(super) fn push(
        &mut self,
        tag: Tag,
        unacked: Unacked,
        outcome: &Outcome,
        fail_on_rollback: bool,
    ) {
        self.deliveries.push((tag, unacked));
        match self.runs.last_mut() {
            Some(run) if run.outcome == *outcome && run.fail_on_rollback == fail_on_rollback => {
                run.len += 1
            }
            _ => self.runs.push(AckRun { len: 1, outcome: outcome.clone(), fail_on_rollback }),
        }
    }

    /// Marks the transaction as prepared, and passes each delivery to `visit` with its outcome.
    pub(super) fn prepare(&mut self, mut visit: impl FnMut(&mut Unacked, &Outcome)) {
        self.is_prepared = true;
        let mut deliveries = self.deliveries.iter_mut();
        for run in &self.runs {
            deliveries.by_ref().take(run.len).for_each(|(_, unacked)| visit(unacked, &run.outcome));
        }
    }

    /// Moves the deliveries below the tag `end`, which have timed out, to `overdue`.
    pub(super) fn take_overdue(&mut self, end: Tag, overdue: &mut Vec<(Tag, Unacked)>) {
        if !self.is_prepared && self.iter().any(|(tag, _)| tag < end) {
            let all = std::mem::replace(self, Self { has_timed_out: true, ..Self::default() });
            all.for_each(|tag, unacked, run| match tag < end {
                true => overdue.push((tag, unacked)),
                false => self.push(tag, unacked, &run.outcome, run.fail_on_rollback),
            });
        }
    }

    /// Passes each delivery to `visit`, in the order in which they were settled.
    pub(super) fn for_each(self, mut visit: impl FnMut(Tag, Unacked, &AckRun)) {
        let mut deliveries = self.deliveries.into_iter();
        for run in &self.runs {
            deliveries.by_ref().take(run.len).for_each(|(tag, unacked)| visit(tag, unacked, run));
        }
    }
}
