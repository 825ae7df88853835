//! What the journal still needs, and where it is.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use ferrymq_jms::Timestamp;
use foldhash::HashMap;

use super::record::{
    AdminFlags, Definition, DeliveryCounts, KeyHash, MessageSummary, QueueId, QueueOp, Seq,
};
use super::seq_map::SeqMap;
use super::storage::SegmentId;

/// About what these add to a checkpoint.
const EXPIRY_BYTES: u64 = 10;
const RARITIES_BYTES: u64 = 20;

/// The frame that holds a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Location {
    pub(super) segment: SegmentId,
    pub(super) offset: u64,
    pub(super) size: u32,
}

/// All that is known of a message without reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Item {
    pub(super) location: Location,
    pub(super) summary: MessageSummary,
}

/// The outcome of all records so far. Writing and replaying go through the same methods, so they
/// cannot disagree.
#[derive(Default)]
pub(super) struct Ledger {
    pub(super) next_queue: QueueId,
    pub(super) accounts: BTreeMap<QueueId, QueueIndex>,
    usage: Usage,
    /// The id of the account that is a [`Definition::HasUsers`], if there has been one.
    users_marker: Option<QueueId>,
    /// What the next [`QueueOp::Enqueue`] refers to, which is in the same batch.
    pub(super) last_message: Item,
}

/// The live part of one queue. What few messages have is kept apart, so the rest cost 16 bytes.
pub(super) struct QueueIndex {
    pub(super) definition: Definition,
    pub(super) mark: Seq,
    pub(super) orders: AdminFlags,
    pub(super) duplicates: VecDeque<KeyHash>,
    definition_bytes: u64,
    slots: SeqMap<Slot>,
    expiries: SeqMap<Timestamp>,
    rarities: SeqMap<Rarities>,
}

#[derive(Clone, Copy)]
struct Slot {
    segment: SegmentId,
    size: u32,
    /// The priority is its lowest byte.
    offset_and_priority: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Rarities {
    deliver_at: Option<Timestamp>,
    last_value: Option<KeyHash>,
    attempts: DeliveryCounts,
}

/// How much is live. A message counts once for each queue that has it.
#[derive(Default)]
struct Usage {
    bytes_by_segment: HashMap<SegmentId, u64>,
    bytes: u64,
    /// Messages and duplicate ids.
    entries: u64,
    /// What a checkpoint spends beside: on definitions, expiries and rarities.
    extra_bytes: u64,
    /// Whether a segment has lost its last live message.
    has_emptied: bool,
}

impl Ledger {
    /// A note on what the ledger lacks is skipped. A commit may acknowledge messages of a deleted
    /// subscription, and replay meets notes on messages that the checkpoint has yet to reach.
    pub(super) fn apply(&mut self, note: &QueueOp) {
        let (QueueOp::Define(queue, _)
        | QueueOp::Delete(queue)
        | QueueOp::Enqueue(queue, _)
        | QueueOp::Remove(queue, _)
        | QueueOp::Attempt(queue, ..)
        | QueueOp::Mark(queue, _)
        | QueueOp::Order(queue, _)
        | QueueOp::Due(queue, _)
        | QueueOp::Remember(queue, ..)) = *note;
        match (note, self.accounts.get_mut(&queue)) {
            (QueueOp::Define(_, definition), None) => {
                self.next_queue = self.next_queue.max(queue + 1);
                if **definition == Definition::HasUsers {
                    self.users_marker = Some(queue);
                }
                let account = QueueIndex::new(definition);
                self.usage.extra_bytes += account.definition_bytes;
                self.accounts.insert(queue, account);
            }
            (QueueOp::Define(_, definition), Some(account)) => {
                account.definition = *definition.clone()
            }
            (_, None) => {}
            (QueueOp::Delete(_), Some(account)) => {
                account.remove(0..Seq::MAX, &mut self.usage);
                self.usage.entries -= account.duplicates.len() as u64;
                self.usage.extra_bytes -= account.definition_bytes;
                self.accounts.remove(&queue);
            }
            (QueueOp::Enqueue(_, seq), Some(account)) => {
                account.put([(*seq, self.last_message)].into_iter(), &mut self.usage);
            }
            (QueueOp::Remove(_, seqs), Some(account)) => {
                account.remove(seqs.clone(), &mut self.usage)
            }
            (QueueOp::Attempt(_, seq, attempts), Some(account)) => {
                if let Some(mut item) = account.get(*seq) {
                    item.summary.attempts = *attempts;
                    account.put([(*seq, item)].into_iter(), &mut self.usage);
                }
            }
            (QueueOp::Mark(_, seq), Some(account)) => account.mark = *seq,
            (QueueOp::Order(_, orders), Some(account)) => account.orders = *orders,
            (QueueOp::Due(_, seqs), Some(account)) => account.end_delays(seqs, &mut self.usage),
            (QueueOp::Remember(_, id, window), Some(account)) => {
                account.duplicates.push_back(*id);
                let excess = account.duplicates.len().saturating_sub(*window);
                account.duplicates.drain(..excess);
                self.usage.entries = self.usage.entries + 1 - excess as u64;
            }
        }
    }

    pub(super) fn get(&self, queue: QueueId, seq: Seq) -> Option<Item> {
        self.accounts.get(&queue)?.get(seq)
    }

    /// Sets what is known of some messages of a queue, whether or not they were known before.
    pub(super) fn put(&mut self, queue: QueueId, items: impl Iterator<Item = (Seq, Item)>) {
        if let Some(account) = self.accounts.get_mut(&queue) {
            account.put(items, &mut self.usage);
        }
    }

    pub(super) fn set_duplicates(&mut self, queue: QueueId, ids: VecDeque<KeyHash>) {
        if let Some(account) = self.accounts.get_mut(&queue) {
            self.usage.entries += ids.len() as u64;
            self.usage.entries -= std::mem::replace(&mut account.duplicates, ids).len() as u64;
        }
    }

    pub(super) fn has_users(&self) -> bool {
        self.users_marker.is_some_and(|id| self.accounts.contains_key(&id))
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

    /// Whether a segment has lost its last live message since this was last asked.
    pub(super) fn take_emptied(&mut self) -> bool {
        std::mem::take(&mut self.usage.has_emptied)
    }

    /// About how many bytes a checkpoint would take.
    pub(super) fn checkpoint_size(&self) -> u64 {
        8 * self.usage.entries + self.usage.extra_bytes
    }
}

impl QueueIndex {
    fn new(definition: &Definition) -> Self {
        Self {
            definition: definition.clone(),
            definition_bytes: 32 + postcard::to_stdvec(definition).map_or(0, |it| it.len() as u64),
            mark: 0,
            orders: AdminFlags::default(),
            duplicates: VecDeque::new(),
            slots: SeqMap::default(),
            expiries: SeqMap::default(),
            rarities: SeqMap::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    /// Above the numbers of all its messages.
    pub(super) fn end(&self) -> Seq {
        self.slots.last_key().map_or(0, |last| last + 1)
    }

    pub(super) fn items_from(&self, seq: Seq) -> impl Iterator<Item = (Seq, Item)> {
        self.slots.iter_from(seq).map(|(seq, slot)| (seq, self.item(seq, slot)))
    }

    fn get(&self, seq: Seq) -> Option<Item> {
        Some(self.item(seq, self.slots.get(seq)?))
    }

    #[inline]
    fn item(&self, seq: Seq, &Slot { segment, size, offset_and_priority }: &Slot) -> Item {
        let Rarities { deliver_at, last_value, attempts } =
            self.rarities.get(seq).copied().unwrap_or_default();
        let (priority, expires) = (offset_and_priority as u8, self.expiries.get(seq).copied());
        Item {
            location: Location { segment, offset: offset_and_priority >> 8, size },
            summary: MessageSummary { priority, expires, deliver_at, last_value, attempts },
        }
    }

    fn put(&mut self, items: impl Iterator<Item = (Seq, Item)>, usage: &mut Usage) {
        let slots = items.map(|(seq, Item { location, summary })| {
            // Usage knows a live segment by its bytes, and only a damaged record has none.
            let (Location { segment, offset, .. }, size) = (location, location.size.max(1));
            let MessageSummary { priority, expires, deliver_at, last_value, attempts } = summary;
            if expires.is_some_and(|expiry| self.expiries.insert(seq, expiry).is_none()) {
                usage.extra_bytes += EXPIRY_BYTES;
            }
            let rarities = Rarities { deliver_at, last_value, attempts };
            if rarities != Rarities::default() && self.rarities.insert(seq, rarities).is_none() {
                usage.extra_bytes += RARITIES_BYTES;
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
        self.rarities.drain(seqs.clone(), |seq, rarities| {
            match (Rarities { deliver_at: None, ..rarities }) {
                rest if rest == Rarities::default() => usage.extra_bytes -= RARITIES_BYTES,
                rest => remaining.push((seq, rest)),
            }
        });
        self.rarities.insert_all(remaining.into_iter());
    }

    fn remove(&mut self, seqs: Range<Seq>, usage: &mut Usage) {
        self.slots.drain(seqs.clone(), |_, slot| usage.release(slot));
        self.expiries.drain(seqs.clone(), |_, _| usage.extra_bytes -= EXPIRY_BYTES);
        self.rarities.drain(seqs, |_, _| usage.extra_bytes -= RARITIES_BYTES);
    }
}

impl Usage {
    fn hold(&mut self, slot: Slot) {
        *self.bytes_by_segment.entry(slot.segment).or_default() += u64::from(slot.size);
        self.bytes += u64::from(slot.size);
        self.entries += 1;
    }

    fn release(&mut self, slot: Slot) {
        let live = self.bytes_by_segment.get_mut(&slot.segment).expect("it was held");
        *live -= u64::from(slot.size);
        if *live == 0 {
            self.bytes_by_segment.remove(&slot.segment);
            self.has_emptied = true;
        }
        self.bytes -= u64::from(slot.size);
        self.entries -= 1;
    }
}
