//! The messages that wait for a consumer, in the order of delivery.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ferrymq_jms::{ConsumerId, Headers, Timestamp};
use foldhash::HashMap;

use super::entry::Entry;
use super::lane::{Cursor, PriorityLevel};
use crate::memory::Memory;
use ferrymq_store::{DeliveryCounts, Seq};

const LANES: usize = Headers::MAX_PRIORITY as usize + 1;

/// Where a message stands: its lane, then its number. The lower place goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueuePosition(pub(super) u64);

#[derive(Default)]
pub(super) struct Backlog {
    /// From the highest priority down.
    lanes: [PriorityLevel; LANES],
    /// One bit for each lane that has ever had a message, which is seldom more than one.
    used: u16,
    len: usize,
    bytes: usize,
    /// Those of messages that have left stay, until they are due or outnumber the others.
    expiries: BinaryHeap<Reverse<(Timestamp, QueuePosition)>>,
    /// How far each consumer that passes over messages has looked, so that it looks at each once.
    cursors: HashMap<ConsumerId, [Cursor; LANES]>,
    /// Whether a message came back since [`Self::take_stirred`].
    stirred: bool,
}

impl QueuePosition {
    const SEQ_BITS: u32 = 60;

    pub(super) fn new(priority: u8, seq: Seq) -> Self {
        Self::in_lane(Headers::MAX_PRIORITY.saturating_sub(priority).into(), seq)
    }

    pub(super) fn seq(self) -> Seq {
        self.0 % (1 << Self::SEQ_BITS)
    }

    fn in_lane(lane: usize, seq: Seq) -> Self {
        Self((lane as u64) << Self::SEQ_BITS | seq)
    }

    fn lane(self) -> usize {
        (self.0 >> Self::SEQ_BITS) as usize
    }

    fn priority(self) -> u8 {
        Headers::MAX_PRIORITY - self.lane() as u8
    }
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// What it would take in memory.
    pub(super) fn weight(&self) -> usize {
        self.bytes + self.len * Memory::overhead(1)
    }

    pub(super) fn lane(&self, of: QueuePosition) -> &PriorityLevel {
        &self.lanes[of.lane()]
    }

    pub(super) fn lane_mut(&mut self, of: QueuePosition) -> &mut PriorityLevel {
        &mut self.lanes[of.lane()]
    }

    /// Adds a message that no cursor has passed.
    pub(super) fn push(&mut self, seq: Seq, entry: Entry) {
        let place = self.count(seq, &entry);
        match entry.stub() {
            _ if entry.message.is_some() => _ = self.lane_mut(place).fresh.insert(seq, entry),
            Some(stub) => _ = self.lane_mut(place).paged.insert(seq, stub),
            None => self.offer_again(place, entry),
        }
    }

    /// Adds an older message, in its place.
    pub(super) fn restore(&mut self, seq: Seq, entry: Entry) {
        if self.cursors.is_empty()
            && entry.group.is_none()
            && entry.attempts == DeliveryCounts::default()
        {
            // It is as good as new, and there is no cursor to rewind.
            return self.push(seq, entry);
        }
        let place = self.count(seq, &entry);
        self.offer_again(place, entry);
    }

    pub(super) fn contains(&self, place: QueuePosition) -> bool {
        self.lane(place).contains(place.seq())
    }

    /// The message at `place`, if it is there and in memory.
    pub(super) fn resident(&self, place: QueuePosition) -> Option<&Entry> {
        self.lane(place).get(place.seq()).filter(|entry| entry.message.is_some())
    }

    /// Copies of the messages from `from` on that are numbered below `end`, in order of delivery.
    pub(super) fn walk(
        &self,
        from: QueuePosition,
        end: Seq,
    ) -> impl Iterator<Item = (QueuePosition, Entry)> {
        lanes_in(self.used).filter(move |lane| *lane >= from.lane()).flat_map(move |index| {
            let (lane, start) =
                (&self.lanes[index], from.max(QueuePosition::in_lane(index, 0)).seq());
            let seqs = std::iter::successors(lane.first_from(start), |it| lane.first_from(it + 1));
            seqs.take_while(move |seq| *seq < end).filter_map(move |seq| {
                let place = QueuePosition::in_lane(index, seq);
                Some((place, lane.describe(seq, place.priority())?))
            })
        })
    }

    /// The place of the message that came first.
    pub(super) fn oldest(&self) -> Option<QueuePosition> {
        let first_of =
            |lane: usize| Some(QueuePosition::in_lane(lane, self.lanes[lane].first_from(0)?));
        lanes_in(self.used).filter_map(first_of).min_by_key(|place| place.seq())
    }

    /// The next message of the same priority that is a stub.
    pub(super) fn paged_after(&self, place: QueuePosition) -> Option<QueuePosition> {
        let (seq, _) = self.lane(place).paged.iter_from(place.seq()).next()?;
        Some(QueuePosition::in_lane(place.lane(), seq))
    }

    pub(super) fn remove(&mut self, place: QueuePosition) -> Option<Entry> {
        let (lane, seq) = (self.lane_mut(place), place.seq());
        let entry = (lane.remove_offered(seq))
            .or_else(|| lane.parked.remove(&seq))
            .or_else(|| Some(lane.paged.remove(seq)?.entry(place.priority())))?;
        self.uncount(&entry);
        Some(entry)
    }

    /// Takes out the [first](Self::first) message, if it needs nothing but to be handed over.
    #[inline]
    pub(super) fn pop_plain(&mut self, now: Timestamp) -> Option<(Seq, Entry)> {
        let lane = lanes_in(self.used).find(|lane| !self.lanes[*lane].offers_nothing())?;
        let is_plain =
            |it: &Entry| it.message.is_some() && it.group.is_none() && !it.is_expired(now);
        self.lanes[lane].pop_fresh_if(is_plain).inspect(|(_, entry)| self.uncount(entry))
    }

    /// Stops offering a message to consumers.
    pub(super) fn park(&mut self, place: QueuePosition) {
        let lane = self.lane_mut(place);
        if let Some(entry) = lane.remove_offered(place.seq()) {
            lane.parked.insert(place.seq(), entry);
        }
    }

    /// Tells whether the message was still there.
    pub(super) fn unpark(&mut self, place: QueuePosition) -> bool {
        let parked = self.lane_mut(place).parked.remove(&place.seq());
        parked.map(|entry| self.offer_again(place, entry)).is_some()
    }

    pub(super) fn take_stirred(&mut self) -> bool {
        std::mem::take(&mut self.stirred)
    }

    pub(super) fn next_expiry(&self) -> Option<Timestamp> {
        self.expiries.peek().map(|Reverse((due, _))| *due)
    }

    /// The place of a message that has expired, and may well have left.
    pub(super) fn pop_expired(&mut self, now: Timestamp) -> Option<QueuePosition> {
        self.next_expiry().filter(|due| *due <= now)?;
        self.expiries.pop().map(|Reverse((_, place))| place)
    }

    /// The next message for a consumer that takes any.
    pub(super) fn first(&self) -> Option<QueuePosition> {
        lanes_in(self.used)
            .find_map(|lane| Some(QueuePosition::in_lane(lane, self.lanes[lane].first()?)))
    }

    /// The next message that a consumer `wants`, or that is on disk. Each one passed over costs
    /// `effort`, and the result means nothing once that is spent.
    pub(super) fn search(
        &mut self,
        consumer: ConsumerId,
        effort: &mut usize,
        wants: impl Fn(Seq, &Entry) -> bool,
    ) -> Option<QueuePosition> {
        let cursors = self.cursors.entry(consumer).or_default();
        lanes_in(self.used).find_map(|lane| {
            Some(QueuePosition::in_lane(
                lane,
                self.lanes[lane].search(&mut cursors[lane], effort, &wants)?,
            ))
        })
    }

    /// The next message that a browser has not seen. If that is in memory, it now has.
    pub(super) fn browse(&mut self, browser: ConsumerId) -> Option<QueuePosition> {
        let cursors = self.cursors.entry(browser).or_default().each_ref().map(|it| it.bulk);
        let place = lanes_in(self.used).find_map(|lane| {
            Some(QueuePosition::in_lane(lane, self.lanes[lane].first_from(cursors[lane])?))
        })?;
        if self.resident(place).is_some() {
            self.cursors.entry(browser).or_default()[place.lane()].bulk = place.seq() + 1;
        }
        Some(place)
    }

    /// Has a browser see a message again, and those after it.
    pub(super) fn unsee(&mut self, browser: ConsumerId, place: QueuePosition) {
        let cursor = &mut self.cursors.entry(browser).or_default()[place.lane()];
        cursor.bulk = cursor.bulk.min(place.seq());
    }

    pub(super) fn forget(&mut self, consumer: ConsumerId) {
        self.cursors.remove(&consumer);
    }

    /// How many consumers may each be at a place of their own.
    pub(super) fn readers(&self) -> usize {
        self.cursors.len() + 1
    }

    /// The places of the messages from `seq` on that are more than stubs, in several ordered runs.
    pub(super) fn entries_from(
        &self,
        seq: Seq,
    ) -> impl Iterator<Item = impl Iterator<Item = QueuePosition>> {
        lanes_in(self.used).flat_map(move |lane| {
            let parts = self.lanes[lane].entries_from(seq);
            parts.map(move |part| part.map(move |seq| QueuePosition::in_lane(lane, seq)))
        })
    }

    fn count(&mut self, seq: Seq, entry: &Entry) -> QueuePosition {
        let place = QueuePosition::new(entry.priority, seq);
        self.used |= 1 << place.lane();
        self.len += 1;
        self.bytes += entry.size();
        self.expiries.extend(entry.expires.map(|expiry| Reverse((expiry, place))));
        place
    }

    #[inline]
    fn uncount(&mut self, entry: &Entry) {
        self.len -= 1;
        self.bytes -= entry.size();
        if self.expiries.len() > 2 * self.len {
            self.prune_expiries();
        }
    }

    fn prune_expiries(&mut self) {
        let mut expiries = std::mem::take(&mut self.expiries).into_vec();
        expiries.retain(|Reverse((_, place))| self.contains(*place));
        // A message that came back is there twice.
        expiries.sort_unstable_by_key(|Reverse(expiry)| *expiry);
        expiries.dedup();
        expiries.shrink_to(2 * expiries.len() + 64);
        self.expiries = expiries.into();
    }

    fn offer_again(&mut self, place: QueuePosition, entry: Entry) {
        self.lane_mut(place).returned.insert(place.seq(), entry);
        self.cursors.values_mut().for_each(|it| it[place.lane()].note_return(place.seq()));
        self.stirred = true;
    }
}

fn lanes_in(used: u16) -> impl Iterator<Item = usize> {
    (used.trailing_zeros() as usize..LANES).filter(move |lane| used & (1 << lane) != 0)
}

/// The lower of two, either of which may be missing.
pub(super) fn earlier<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        (a, b) => a.or(b),
    }
}
