//! A checkpoint restates the whole ledger, so that replay need not start any earlier.
//!
//! It is written a slice at a time between ordinary batches, so that ten million waiting messages
//! hold up no confirmation. That is sound because each slice is true where it stands: replay skips
//! the notes on messages that are not restated yet, whose effect their slice then includes.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Error;
use super::batch::Batch;
use super::ledger::{Item, Ledger, Location};
use super::record::{QueueId, QueueOp, Seq};
use super::segment::Content;
use super::shelf::SegmentSet;
use super::statement::CheckpointRecord;
use super::storage::SegmentId;

/// The size of a slice goes with that of a segment: at 32 MiB, 16,384 messages or 2 MiB of copies.
const SEGMENT_BYTES_PER_ROW: u64 = 2048;
const SEGMENT_BYTES_PER_COPIED_BYTE: u64 = 16;

/// A checkpoint that is being written.
pub(super) struct Checkpoint {
    /// The segment that it begins.
    pub(super) start: SegmentId,
    /// The messages that are yet to be restated.
    remaining: Vec<(QueueId, Range<Seq>)>,
    /// The segments whose messages are copied forward as they are restated, in order.
    victims: Vec<SegmentId>,
    /// Where those went, so that a message in several queues is copied once.
    copies: BTreeMap<Location, Location>,
    segment_size: u64,
}

impl Checkpoint {
    /// Restates all but the messages.
    pub(super) fn begin(
        ledger: &Ledger,
        victims: Vec<SegmentId>,
        segment_size: u64,
        batch: &mut Batch,
    ) -> Self {
        batch.state(&CheckpointRecord::NextQueue(ledger.next_queue));
        let mut remaining = Vec::new();
        for (&id, account) in &ledger.accounts {
            let (definition, duplicates) = (account.definition.clone(), account.duplicates.clone());
            batch.state(&CheckpointRecord::QueueIndex(id, definition, account.mark, duplicates));
            if !account.orders.are_none() {
                batch.note(&QueueOp::Order(id, account.orders));
            }
            remaining.extend((account.len() > 0).then(|| (id, 0..account.end())));
        }
        Self { start: batch.segment(), remaining, victims, copies: BTreeMap::new(), segment_size }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.remaining.is_empty()
    }

    /// Adds the next slice to `batch`.
    pub(super) fn advance(
        &mut self,
        ledger: &mut Ledger,
        shelf: &SegmentSet,
        batch: &mut Batch,
    ) -> Result<(), Error> {
        let to_copy: u64 = self.victims.iter().map(|id| ledger.live_bytes_in(*id)).sum();
        if to_copy > 0 && to_copy > shelf.storage.free_space() {
            // Something else has filled the disk since they were chosen.
            self.victims.clear();
        }
        let mut rows = self.segment_size / SEGMENT_BYTES_PER_ROW;
        let mut bytes = self.segment_size / SEGMENT_BYTES_PER_COPIED_BYTE;
        while rows > 0
            && bytes > 0
            && let Some((queue, seqs)) = self.remaining.pop()
        {
            let Some(account) = ledger.accounts.get(&queue) else { continue };
            let mut items = Vec::with_capacity(account.len().min(rows as usize));
            for (seq, item) in account.items_from(seqs.start).take_while(|(seq, _)| *seq < seqs.end)
            {
                if rows == 0 || bytes == 0 {
                    self.remaining.push((queue, seq..seqs.end));
                    break;
                } else if self.must_copy(&item) {
                    bytes = bytes.saturating_sub(item.location.size.into());
                }
                rows -= 1;
                items.push((seq, item));
            }
            if self.copy_forward(&mut items, shelf, batch)? {
                ledger.put(queue, items.iter().copied());
            }
            batch.state(&CheckpointRecord::messages(queue, &items));
        }
        Ok(())
    }

    fn must_copy(&self, item: &Item) -> bool {
        self.victims.binary_search(&item.location.segment).is_ok()
            && !self.copies.contains_key(&item.location)
    }

    /// Points `items` at copies of those that lie in a victim, and tells whether there were any.
    fn copy_forward(
        &mut self,
        items: &mut [(Seq, Item)],
        shelf: &SegmentSet,
        batch: &mut Batch,
    ) -> Result<bool, Error> {
        if self.victims.is_empty() && self.copies.is_empty() {
            return Ok(false);
        }
        let stragglers = items.iter().filter(|(_, item)| self.must_copy(item));
        let stragglers = stragglers.map(|(_, item)| (item.location, ())).collect();
        shelf.read(stragglers, |at, _, payload| {
            self.copies.insert(at, batch.add(Content::Message, |_| (), &payload));
            Ok(())
        })?;
        let mut moved = false;
        for (_, Item { location, .. }) in items {
            if let Some(copy) = self.copies.get(location) {
                (*location, moved) = (*copy, true);
            }
        }
        Ok(moved)
    }
}
