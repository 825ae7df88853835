//! One queue's part of the ledger, and the totals over all queues.

use std::ops::Range;

use ferrymq_jms::Timestamp;
use foldhash::HashMap;

use super::enqueue_times::EnqueueTimes;
use super::id_history::IdHistory;
use super::ledger::{Location, MessageRef};
use super::record::{
    AdminFlags, Definition, DeliveryCounts, KeyHash, MessageSummary, QueueId, QueueOp, Seq,
};
use super::seq_map::SeqMap;
use super::settings_record::SettingsRecord;
use super::storage::SegmentId;

/// The approximate bytes in a checkpoint for a message or a reference to a body, for each of a
/// message's rare fields, and for a duplicate id.
const ROW_BYTES: u64 = 8;
const RARE_FIELD_BYTES: u64 = 16;
const ID_BYTES: u64 = size_of::<KeyHash>() as u64;

/// The index of one queue's live messages. An ordinary message costs 16 bytes.
pub(super) struct QueueIndex {
    pub(super) definition: Definition,
    pub(super) mark: Seq,
    pub(super) admin_flags: AdminFlags,
    pub(super) creator: Option<Box<str>>,
    pub(super) duplicates: IdHistory,
    definition_bytes: u64,
    slots: SeqMap<Slot>,
    rare: Option<Box<RareFields>>,
    settings: Option<Box<SettingsState>>,
}

/// What only a queue with settings of its own or with a time to live has.
#[derive(Default)]
struct SettingsState {
    record: Option<SettingsRecord>,
    enqueue_times: EnqueueTimes,
}

#[derive(Clone, Copy)]
struct Slot {
    segment: SegmentId,
    size: u32,
    /// From the highest bits down, the offset in 40 bits, the overhead in 16 and the priority in 8.
    packed: u64,
}

/// The fields that few messages have, each in a map of its own.
#[derive(Default)]
struct RareFields {
    bodies: SeqMap<Slot>,
    expiries: SeqMap<Timestamp>,
    delivery_times: SeqMap<ShortTime>,
    last_values: SeqMap<KeyHash>,
    attempts: SeqMap<DeliveryCounts>,
    arrivals: SeqMap<ShortTime>,
}

/// A time in six bytes, which reach beyond the year 10,000. A later time is stored as that limit.
#[derive(Clone, Copy)]
struct ShortTime([u8; 6]);

/// Totals of the live data. A message is counted once for each queue that holds it.
#[derive(Default)]
pub(super) struct Usage {
    pub(super) bytes_by_segment: HashMap<SegmentId, u64>,
    pub(super) bytes: u64,
    /// The approximate size of a checkpoint.
    pub(super) checkpoint_bytes: u64,
    /// Whether a segment has lost its last live message.
    pub(super) has_emptied: bool,
}

impl QueueIndex {
    pub(super) fn new(definition: &Definition, usage: &mut Usage) -> Self {
        let definition_bytes = definition_size(definition);
        usage.checkpoint_bytes += definition_bytes;
        Self {
            definition: definition.clone(),
            definition_bytes,
            mark: 0,
            admin_flags: AdminFlags::default(),
            creator: None,
            duplicates: IdHistory::default(),
            slots: SeqMap::default(),
            rare: None,
            settings: None,
        }
    }

    pub(super) fn settings(&self) -> Option<&SettingsRecord> {
        self.settings.as_ref()?.record.as_ref()
    }

    pub(super) fn enqueue_times(&self) -> Option<&EnqueueTimes> {
        self.settings.as_ref().map(|settings| &settings.enqueue_times)
    }

    /// Returns the operations that give the queue `id` these settings and enqueue times.
    pub(super) fn settings_ops(&self, id: QueueId) -> impl Iterator<Item = QueueOp> {
        let times = self.enqueue_times().into_iter().flat_map(EnqueueTimes::iter);
        QueueOp::for_settings(id, self.settings().cloned(), times)
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    /// Returns one more than the highest sequence number in the queue, or zero if it is empty.
    pub(super) fn end(&self) -> Seq {
        self.slots.last_key().map_or(0, |last| last + 1)
    }

    /// Returns the approximate size of the checkpoint record that describes the queue.
    pub(super) fn record_size(&self) -> u64 {
        let settings_size = self.settings.as_ref().map_or(0, |settings| settings.size());
        self.definition_bytes + ID_BYTES * self.duplicates.len() as u64 + settings_size as u64
    }

    /// Returns the memory that the index takes in the ledger's half-filled tree.
    #[inline]
    pub(super) fn memory_size(&self) -> usize {
        2 * size_of::<Self>()
            + self.definition_bytes as usize
            + self.duplicates.own_size()
            + self.slots.heap_size()
            + self.rare.as_ref().map_or(0, |rare| rare.memory_size())
            + self.settings.as_ref().map_or(0, |settings| settings.size())
    }

    pub(super) fn refs_from(&self, seq: Seq) -> impl Iterator<Item = (Seq, MessageRef)> {
        self.slots.iter_from(seq).map(|(seq, slot)| (seq, self.message_ref(seq, *slot)))
    }

    pub(super) fn get(&self, seq: Seq) -> Option<MessageRef> {
        Some(self.message_ref(seq, *self.slots.get(seq)?))
    }

    /// Applies an operation other than the queue's deletion. `last` is the message to enqueue.
    #[inline]
    pub(super) fn apply(&mut self, op: &QueueOp, last: MessageRef, usage: &mut Usage) {
        match op {
            QueueOp::Define(_, definition) => {
                usage.checkpoint_bytes -= self.record_size();
                self.definition_bytes = definition_size(definition);
                self.definition = *definition.clone();
                usage.checkpoint_bytes += self.record_size();
            }
            QueueOp::Delete(_) => unreachable!("the ledger deletes an index itself"),
            QueueOp::Enqueue(_, seq) => self.put([(*seq, last)].into_iter(), usage),
            QueueOp::Remove(_, seqs) => self.remove(seqs.clone(), usage),
            QueueOp::SetDeliveryCounts(_, seq, attempts) => {
                if let Some(mut message_ref) = self.get(*seq) {
                    message_ref.summary.attempts = *attempts;
                    self.put([(*seq, message_ref)].into_iter(), usage);
                }
            }
            QueueOp::Mark(_, seq) => self.mark = *seq,
            QueueOp::SetAdminFlags(_, admin_flags) => self.admin_flags = *admin_flags,
            QueueOp::SetCreator(_, user) => self.creator = Some(user.clone()),
            QueueOp::SetSettings(_, record) => {
                self.update_settings(usage, |settings| settings.record = Some(*record.clone()));
            }
            QueueOp::SetEnqueueTime(_, first, time) => self.update_settings(usage, |settings| {
                settings.enqueue_times.set(*first, Timestamp::from_millis(*time));
            }),
            QueueOp::Due(_, seqs) => {
                if let Some(rare) = &mut self.rare {
                    remove_field(&mut rare.delivery_times, seqs, usage);
                }
            }
            QueueOp::AddDuplicateId(_, id, window) => {
                usage.checkpoint_bytes -= self.record_size();
                self.duplicates.push(*id, *window);
                usage.checkpoint_bytes += self.record_size();
            }
        }
    }

    pub(super) fn put(&mut self, refs: impl Iterator<Item = (Seq, MessageRef)>, usage: &mut Usage) {
        let keeps_arrivals = self.definition.keeps_arrivals();
        let slots = refs.map(|(seq, MessageRef { location, body, overhead, mut summary })| {
            summary.arrived = summary.arrived.filter(|_| keeps_arrivals);
            if body.is_some() || !summary.is_plain() || keeps_arrivals || self.rare.is_some() {
                self.rare.get_or_insert_default().put(seq, body, summary, usage);
            }
            (seq, usage.hold(location, summary.priority).with_overhead(overhead))
        });
        self.slots.insert_all(slots).into_iter().for_each(|replaced| usage.release(replaced));
    }

    pub(super) fn set_overheads(&mut self, first: Seq, overheads: impl Iterator<Item = u16>) {
        for ((_, slot), overhead) in self.slots.iter_mut_from(first).zip(overheads) {
            *slot = slot.with_overhead(overhead);
        }
    }

    pub(super) fn set_duplicates(&mut self, ids: IdHistory, usage: &mut Usage) {
        usage.checkpoint_bytes -= self.record_size();
        self.duplicates = ids;
        usage.checkpoint_bytes += self.record_size();
    }

    /// Removes up to `most` messages, and returns how many.
    pub(super) fn remove_oldest(&mut self, most: usize, usage: &mut Usage) -> usize {
        let (len, end) = (self.len(), self.slots.iter_from(0).nth(most).map(|(seq, _)| seq));
        self.remove(0..end.unwrap_or(Seq::MAX), usage);
        len - self.len()
    }

    /// Takes an index without messages out of the totals.
    pub(super) fn release(self, usage: &mut Usage) {
        usage.checkpoint_bytes -= self.record_size();
    }

    fn update_settings(&mut self, usage: &mut Usage, update: impl FnOnce(&mut SettingsState)) {
        usage.checkpoint_bytes -= self.record_size();
        update(self.settings.get_or_insert_default());
        usage.checkpoint_bytes += self.record_size();
    }

    #[inline]
    fn message_ref(&self, seq: Seq, slot: Slot) -> MessageRef {
        let (location, priority) = (slot.location(), slot.packed as u8);
        let overhead = (slot.packed >> 8) as u16;
        let Some(rare) = &self.rare else {
            let summary = MessageSummary { priority, ..MessageSummary::default() };
            return MessageRef { location, body: None, overhead, summary };
        };
        let summary = MessageSummary {
            priority,
            expires: rare.expiries.get(seq).copied(),
            deliver_at: rare.delivery_times.get(seq).and_then(|time| time.expand()),
            last_value: rare.last_values.get(seq).copied(),
            attempts: rare.attempts.get(seq).copied().unwrap_or_default(),
            arrived: rare.arrivals.get(seq).and_then(|time| time.expand()),
        };
        MessageRef {
            location,
            body: rare.bodies.get(seq).map(|slot| slot.location()),
            overhead,
            summary,
        }
    }

    fn remove(&mut self, seqs: Range<Seq>, usage: &mut Usage) {
        self.slots.drain(seqs.clone(), |_, slot| usage.release(slot));
        if let Some(rare) = &mut self.rare {
            rare.bodies.drain(seqs.clone(), |_, slot| usage.release(slot));
            remove_field(&mut rare.expiries, &seqs, usage);
            remove_field(&mut rare.delivery_times, &seqs, usage);
            remove_field(&mut rare.last_values, &seqs, usage);
            remove_field(&mut rare.attempts, &seqs, usage);
            remove_field(&mut rare.arrivals, &seqs, usage);
        }
        self.rare.take_if(|_| self.slots.is_empty());
    }
}

impl SettingsState {
    /// Returns the size in memory, which is also about the size in a checkpoint.
    fn size(&self) -> usize {
        let record_size = self.record.as_ref().map(SettingsRecord::memory_size);
        record_size.unwrap_or(size_of::<SettingsRecord>()) + self.enqueue_times.memory_size()
    }
}

impl RareFields {
    fn put(
        &mut self,
        seq: Seq,
        body: Option<Location>,
        summary: MessageSummary,
        usage: &mut Usage,
    ) {
        let replaced = match body {
            Some(body) => self.bodies.insert(seq, usage.hold(body, 0)),
            None => self.bodies.remove(seq),
        };
        replaced.into_iter().for_each(|replaced| usage.release(replaced));
        let attempts = Some(summary.attempts).filter(|counts| *counts != DeliveryCounts::default());
        put_field(&mut self.expiries, seq, summary.expires, usage);
        put_field(&mut self.delivery_times, seq, summary.deliver_at.map(ShortTime::of), usage);
        put_field(&mut self.last_values, seq, summary.last_value, usage);
        put_field(&mut self.attempts, seq, attempts, usage);
        put_field(&mut self.arrivals, seq, summary.arrived.map(ShortTime::of), usage);
    }

    fn memory_size(&self) -> usize {
        size_of::<Self>()
            + self.bodies.heap_size()
            + self.expiries.heap_size()
            + self.delivery_times.heap_size()
            + self.last_values.heap_size()
            + self.attempts.heap_size()
            + self.arrivals.heap_size()
    }
}

fn definition_size(definition: &Definition) -> u64 {
    32 + postcard::to_stdvec(definition).map_or(0, |bytes| bytes.len() as u64)
}

#[inline]
fn put_field<T>(field: &mut SeqMap<T>, seq: Seq, value: Option<T>, usage: &mut Usage) {
    if value.is_some_and(|value| field.insert(seq, value).is_none()) {
        usage.checkpoint_bytes += RARE_FIELD_BYTES;
    }
}

fn remove_field<T>(field: &mut SeqMap<T>, seqs: &Range<Seq>, usage: &mut Usage) {
    field.drain(seqs.clone(), |_, _| usage.checkpoint_bytes -= RARE_FIELD_BYTES);
}

impl Slot {
    #[inline]
    fn location(self) -> Location {
        Location { segment: self.segment, offset: self.packed >> 24, size: self.size }
    }

    #[inline]
    fn with_overhead(self, overhead: u16) -> Self {
        Self { packed: self.packed & !(0xffff << 8) | u64::from(overhead) << 8, ..self }
    }
}

impl ShortTime {
    fn of(time: Timestamp) -> Self {
        let [bytes @ .., _, _] = time.millis().min((1 << 48) - 1).to_le_bytes();
        Self(bytes)
    }

    fn expand(self) -> Option<Timestamp> {
        let mut bytes = [0; 8];
        bytes[..6].copy_from_slice(&self.0);
        Timestamp::from_millis(i64::from_le_bytes(bytes))
    }
}

impl Usage {
    /// Counts a frame as live, and returns its slot.
    #[inline]
    fn hold(&mut self, Location { segment, offset, size }: Location, priority: u8) -> Slot {
        // A segment with zero live bytes counts as empty, so the size must be at least one. Only a
        // damaged record has a size of zero.
        let size = size.max(1);
        *self.bytes_by_segment.entry(segment).or_default() += u64::from(size);
        self.bytes += u64::from(size);
        self.checkpoint_bytes += ROW_BYTES;
        Slot { segment, size, packed: offset << 24 | u64::from(priority) }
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
        self.checkpoint_bytes -= ROW_BYTES;
    }
}
