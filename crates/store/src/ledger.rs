//! The ledger: the in-memory index of the journal's live queues and messages.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use ferrymq_jms::Timestamp;
use foldhash::HashMap;

use super::record::{
    AdminFlags, Definition, DeliveryCounts, KeyHash, MessageSummary, QueueId, QueueOp, Seq,
};
use super::seq_map::SeqMap;
use super::storage::SegmentId;

/// The approximate bytes that a message's expiry, or its rare fields, add to a checkpoint.
const EXPIRY_BYTES: u64 = 10;
const RARE_FIELDS_BYTES: u64 = 20;

/// The location of the frame that holds a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Location {
    pub(super) segment: SegmentId,
    pub(super) offset: u64,
    pub(super) size: u32,
}

/// A reference to a stored message: everything that is known without reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct MessageRef {
    pub(super) location: Location,
    pub(super) summary: MessageSummary,
}

/// The state that results from all records so far. Writing and replay update it through the same
/// methods, so they cannot disagree.
#[derive(Default)]
pub(super) struct Ledger {
    pub(super) next_queue: QueueId,
    pub(super) indexes: BTreeMap<QueueId, QueueIndex>,
    usage: Usage,
    /// The id of the [`Definition::HasUsers`] marker, if one has been defined.
    users_marker: Option<QueueId>,
    /// The message that the next [`QueueOp::Enqueue`] refers to. Both are always in one batch.
    pub(super) last_message: MessageRef,
}

/// The index of one queue's live messages. Fields that few messages have are in separate maps, so
/// that an ordinary message costs 16 bytes.
pub(super) struct QueueIndex {
    pub(super) definition: Definition,
    pub(super) mark: Seq,
    pub(super) admin_flags: AdminFlags,
    pub(super) duplicates: VecDeque<KeyHash>,
    definition_bytes: u64,
    slots: SeqMap<Slot>,
    expiries: SeqMap<Timestamp>,
    rare_fields: SeqMap<RareFields>,
}

#[derive(Clone, Copy)]
struct Slot {
    segment: SegmentId,
    size: u32,
    /// The offset shifted left by eight bits, with the priority in the lowest byte.
    offset_and_priority: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct RareFields {
    deliver_at: Option<Timestamp>,
    last_value: Option<KeyHash>,
    attempts: DeliveryCounts,
}

/// Totals of the live data. A message is counted once for each queue that holds it.
#[derive(Default)]
struct Usage {
    bytes_by_segment: HashMap<SegmentId, u64>,
    bytes: u64,
    /// The number of messages and duplicate ids.
    entries: u64,
    /// The further bytes that a checkpoint needs for definitions, expiries and rare fields.
    extra_bytes: u64,
    /// Whether a segment has lost its last live message.
    has_emptied: bool,
}

impl Ledger {
    /// Applies an operation, or skips it if its queue or message is unknown. That happens when a
    /// commit acknowledges messages of a deleted subscription, and when replay meets an operation
    /// on a message that the checkpoint has not listed yet.
    pub(super) fn apply(&mut self, op: &QueueOp) {
        let (QueueOp::Define(queue, _)
        | QueueOp::Delete(queue)
        | QueueOp::Enqueue(queue, _)
        | QueueOp::Remove(queue, _)
        | QueueOp::SetDeliveryCounts(queue, ..)
        | QueueOp::Mark(queue, _)
        | QueueOp::SetAdminFlags(queue, _)
        | QueueOp::Due(queue, _)
        | QueueOp::AddDuplicateId(queue, ..)) = *op;
        match (op, self.indexes.get_mut(&queue)) {
            (QueueOp::Define(_, definition), None) => {
                self.next_queue = self.next_queue.max(queue + 1);
                if **definition == Definition::HasUsers {
                    self.users_marker = Some(queue);
                }
                let index = QueueIndex::new(definition);
                self.usage.extra_bytes += index.definition_bytes;
                self.indexes.insert(queue, index);
            }
            (QueueOp::Define(_, definition), Some(index)) => index.definition = *definition.clone(),
            (_, None) => {}
            (QueueOp::Delete(_), Some(index)) => {
                index.remove(0..Seq::MAX, &mut self.usage);
                self.usage.entries -= index.duplicates.len() as u64;
                self.usage.extra_bytes -= index.definition_bytes;
                self.indexes.remove(&queue);
            }
            (QueueOp::Enqueue(_, seq), Some(index)) => {
                index.put([(*seq, self.last_message)].into_iter(), &mut self.usage);
            }
            (QueueOp::Remove(_, seqs), Some(index)) => index.remove(seqs.clone(), &mut self.usage),
            (QueueOp::SetDeliveryCounts(_, seq, attempts), Some(index)) => {
                if let Some(mut message_ref) = index.get(*seq) {
                    message_ref.summary.attempts = *attempts;
                    index.put([(*seq, message_ref)].into_iter(), &mut self.usage);
                }
            }
            (QueueOp::Mark(_, seq), Some(index)) => index.mark = *seq,
            (QueueOp::SetAdminFlags(_, admin_flags), Some(index)) => {
                index.admin_flags = *admin_flags
            }
            (QueueOp::Due(_, seqs), Some(index)) => index.end_delays(seqs, &mut self.usage),
            (QueueOp::AddDuplicateId(_, id, window), Some(index)) => {
                index.duplicates.push_back(*id);
                let excess = index.duplicates.len().saturating_sub(*window);
                index.duplicates.drain(..excess);
                self.usage.entries = self.usage.entries + 1 - excess as u64;
            }
        }
    }

    pub(super) fn get(&self, queue: QueueId, seq: Seq) -> Option<MessageRef> {
        self.indexes.get(&queue)?.get(seq)
    }

    /// Inserts or replaces messages in a queue's index.
    pub(super) fn put(&mut self, queue: QueueId, refs: impl Iterator<Item = (Seq, MessageRef)>) {
        if let Some(index) = self.indexes.get_mut(&queue) {
            index.put(refs, &mut self.usage);
        }
    }

    pub(super) fn set_duplicates(&mut self, queue: QueueId, ids: VecDeque<KeyHash>) {
        if let Some(index) = self.indexes.get_mut(&queue) {
            self.usage.entries += ids.len() as u64;
            self.usage.entries -= std::mem::replace(&mut index.duplicates, ids).len() as u64;
        }
    }

    pub(super) fn has_users(&self) -> bool {
        self.users_marker.is_some_and(|id| self.indexes.contains_key(&id))
    }

    pub(super) fn live_segments(&self) -> impl Iterator<Item = SegmentId> {
        self.usage.bytes_by_segment.keys().copied()
    }

    pub(super) fn live_bytes(&self) -> u64 {
        self.usage.bytes
    }

    pub(super) fn live_bytes_in(&self, segment: SegmentId) -> u64 {
        self.usage.bytes_by_segment.get(&segment).copied().unwrap_or(0)
    }

    /// Returns whether a segment has lost its last live message since the previous call.
    pub(super) fn take_emptied(&mut self) -> bool {
        std::mem::take(&mut self.usage.has_emptied)
    }

    /// Returns the approximate size of a checkpoint, in bytes.
    pub(super) fn checkpoint_size(&self) -> u64 {
        8 * self.usage.entries + self.usage.extra_bytes
    }
}

impl QueueIndex {
    fn new(definition: &Definition) -> Self {
        Self {
            definition: definition.clone(),
            definition_bytes: 32
                + postcard::to_stdvec(definition).map_or(0, |bytes| bytes.len() as u64),
            mark: 0,
            admin_flags: AdminFlags::default(),
            duplicates: VecDeque::new(),
            slots: SeqMap::default(),
            expiries: SeqMap::default(),
            rare_fields: SeqMap::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    /// Returns one more than the highest sequence number in the queue, or zero if it is empty.
    pub(super) fn end(&self) -> Seq {
        self.slots.last_key().map_or(0, |last| last + 1)
    }

    pub(super) fn refs_from(&self, seq: Seq) -> impl Iterator<Item = (Seq, MessageRef)> {
        self.slots.iter_from(seq).map(|(seq, slot)| (seq, self.message_ref(seq, slot)))
    }

    fn get(&self, seq: Seq) -> Option<MessageRef> {
        Some(self.message_ref(seq, self.slots.get(seq)?))
    }

    #[inline]
    fn message_ref(
        &self,
        seq: Seq,
        &Slot { segment, size, offset_and_priority }: &Slot,
    ) -> MessageRef {
        let RareFields { deliver_at, last_value, attempts } =
            self.rare_fields.get(seq).copied().unwrap_or_default();
        let (priority, expires) = (offset_and_priority as u8, self.expiries.get(seq).copied());
        MessageRef {
            location: Location { segment, offset: offset_and_priority >> 8, size },
            summary: MessageSummary { priority, expires, deliver_at, last_value, attempts },
        }
    }

    fn put(&mut self, refs: impl Iterator<Item = (Seq, MessageRef)>, usage: &mut Usage) {
        let slots = refs.map(|(seq, MessageRef { location, summary })| {
            // `Usage` treats a segment with zero live bytes as empty, so the size must be at least
            // one. Only a damaged record has a size of zero.
            let (Location { segment, offset, .. }, size) = (location, location.size.max(1));
            let MessageSummary { priority, expires, deliver_at, last_value, attempts } = summary;
            if expires.is_some_and(|expiry| self.expiries.insert(seq, expiry).is_none()) {
                usage.extra_bytes += EXPIRY_BYTES;
            }
            let rare_fields = RareFields { deliver_at, last_value, attempts };
            if rare_fields != RareFields::default()
                && self.rare_fields.insert(seq, rare_fields).is_none()
            {
                usage.extra_bytes += RARE_FIELDS_BYTES;
            }
            let slot =
                Slot { segment, size, offset_and_priority: offset << 8 | u64::from(priority) };
            usage.hold(slot);
            (seq, slot)
        });
        self.slots.insert_all(slots).into_iter().for_each(|replaced| usage.release(replaced));
    }

    fn end_delays(&mut self, seqs: &Range<Seq>, usage: &mut Usage) {
        let mut remaining = Vec::new();
        self.rare_fields.drain(seqs.clone(), |seq, rare_fields| {
            match (RareFields { deliver_at: None, ..rare_fields }) {
                rest if rest == RareFields::default() => usage.extra_bytes -= RARE_FIELDS_BYTES,
                rest => remaining.push((seq, rest)),
            }
        });
        self.rare_fields.insert_all(remaining.into_iter());
    }

    fn remove(&mut self, seqs: Range<Seq>, usage: &mut Usage) {
        self.slots.drain(seqs.clone(), |_, slot| usage.release(slot));
        self.expiries.drain(seqs.clone(), |_, _| usage.extra_bytes -= EXPIRY_BYTES);
        self.rare_fields.drain(seqs, |_, _| usage.extra_bytes -= RARE_FIELDS_BYTES);
    }
}

impl Usage {
    fn hold(&mut self, slot: Slot) {
        *self.bytes_by_segment.entry(slot.segment).or_default() += u64::from(slot.size);
        self.bytes += u64::from(slot.size);
        self.entries += 1;
    }

    fn release(&mut self, slot: Slot) {
        let live = self
            .bytes_by_segment
            .get_mut(&slot.segment)
            .expect("a live message's segment has a usage count");
        *live -= u64::from(slot.size);
        if *live == 0 {
            self.bytes_by_segment.remove(&slot.segment);
            self.has_emptied = true;
        }
        self.bytes -= u64::from(slot.size);
        self.entries -= 1;
    }
}
