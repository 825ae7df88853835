//! Replays: copying the entries of retained messages to a new subscription, in bounded steps.
//!
//! A replay begins by noting which messages each topic has retained. From then on the subscription
//! collects live messages, but delivers nothing until the retained ones are in front of them. The
//! topics keep those messages for as long as the replay runs, even beyond their limits.
//!
//! The journal has a record of each unfinished replay to a durable subscription. Nothing has been
//! delivered while that record exists, so after a restart the replay simply begins again.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Message, Refusal};
use ferrymq_store::{Definition, Position, QueueId, Seq};
use ferrymq_system::Permit;
use parking_lot::Mutex;

use super::{Arrival, ReplayCursor};
use crate::change::Change;
use crate::disk::Log;
use crate::effects::Effects;
use crate::queue::{Queue, State};
use crate::queue_store::QueueStore;
use crate::resources::{Resources, Shortage};

/// How many messages all replays together copy before they wait for the logs to write them.
const STEP_SIZE: usize = 4096;

/// How many messages the subscriber's own connection copies. Most replays need no more.
const FIRST_STEP_SIZE: usize = 256;

/// The most topics that one update locks.
const MAX_LOCKED_SOURCES: usize = 128;

/// How soon the replays look again whether the logs have written their last step.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The most bytes that a log takes to refer to one replayed message.
const REFERENCE_SIZE: usize = 64;

/// The memory for a message in a log's ledger, with a reference to its body or an expiry time.
const LEDGER_ENTRY_SIZE: usize = 40;

/// The most memory for a message in a queue's indexes. A topic with few messages takes more for each,
/// but that part is not copied.
const MAX_INDEX_SIZE: usize = 160;

/// The memory for one topic of a replay: here, in the topic's queue and in the journal's record.
const SOURCE_SIZE: usize = 160;

/// The queues that hold retained messages, in order of id, each with the messages to copy.
pub(crate) type Sources = Vec<(Arc<Queue>, Range<Seq>)>;

/// The unfinished replays, which take turns on the task that runs the timers.
#[derive(Default)]
pub(crate) struct Replays(Mutex<Line>);

#[derive(Default)]
struct Line {
    replays: VecDeque<Replay>,
    /// The position of the last step in each log.
    awaited: [Position; 2],
}

/// The room that a replay needs for the messages that it has yet to copy.
pub(crate) struct Reservation {
    /// At most how many messages are left, and their total size at the start.
    amount: (usize, usize),
    /// The metadata that each of them will take.
    entry_size: usize,
    metadata: Permit,
    space: Option<Permit>,
}

pub(crate) struct Replay {
    subscription: Arc<Queue>,
    sources: Vec<(Arc<Queue>, ReplayCursor)>,
    /// The next message of each source that has one, with the source's index.
    heads: BinaryHeap<Reverse<(Arrival, usize)>>,
    is_copied: bool,
    /// The record in the journal, if the subscription is durable.
    record: Option<QueueStore>,
    reservation: Reservation,
}

impl Replays {
    /// Lets the replays copy one step's worth of messages, once the logs have written the last step.
    pub(crate) fn run_step(&self, change: &mut Change<'_>) {
        let (router, awaited) = (change.router, self.0.lock().awaited);
        let is_written = |log: Log| awaited[log as usize] <= router.disk.durable(log);
        let mut delay = POLL_INTERVAL;
        if Log::BOTH.into_iter().all(is_written) {
            let mut budget = STEP_SIZE;
            while budget > 0 {
                let Some(mut replay) = self.0.lock().replays.pop_front() else { break };
                if !replay.advance(change, &mut budget) {
                    self.0.lock().replays.push_back(replay);
                }
            }
            self.0.lock().awaited = Log::BOTH.map(|log| change.effects.position(log));
            delay = Duration::ZERO;
        }
        if !self.0.lock().replays.is_empty() {
            router.timers.set_for_replays(change.effects.now.monotonic + delay);
        }
    }
}

impl Reservation {
    /// Reserves what a replay from `sources` needs, or refuses it. The caller holds the registry's
    /// lock, so no other replay takes the same room.
    pub(crate) fn acquire(resources: &Resources, sources: &Sources) -> Result<Self, Refusal> {
        let mut reservation = Self::measure(resources, sources);
        resources.check_metadata(0, reservation.metadata_size(sources.len()))?;
        if let Some(space) = resources.space(Log::Journal) {
            let size = reservation.amount.0 * REFERENCE_SIZE;
            let is_full = || resources.refusal(Shortage::Space(Log::Journal));
            reservation.space =
                Some(space.budget().try_acquire(size..=size, 0).ok_or_else(is_full)?);
        }
        reservation.update_permits(sources.len());
        Ok(reservation)
    }

    /// Returns what a replay from `sources` needs. It is counted from the replay's first step on.
    pub(crate) fn measure(resources: &Resources, sources: &Sources) -> Self {
        let (mut count, mut bytes, mut indexes) = (0, 0, 0);
        for (queue, seqs) in sources {
            let state = queue.lock();
            let amount = state.retained_amount(seqs);
            (count, bytes) = (count + amount.0, bytes + amount.1);
            indexes += amount.0 * state.index_size_per_message().min(MAX_INDEX_SIZE);
        }
        let entry_size = indexes.div_ceil(count.max(1)) + LEDGER_ENTRY_SIZE;
        let metadata = resources.metadata().charge(0);
        Self { amount: (count, bytes), entry_size, metadata, space: None }
    }

    /// Returns at most how many messages the replay copies, and their total size.
    pub(crate) fn amount(&self) -> (usize, usize) {
        self.amount
    }

    fn metadata_size(&self, sources: usize) -> usize {
        self.amount.0 * self.entry_size + sources * SOURCE_SIZE
    }

    /// Covers the messages that are left. Their queue and its log count those that were copied.
    fn update_permits(&mut self, sources: usize) {
        self.metadata.resize(self.metadata_size(sources));
        self.space.iter_mut().for_each(|space| space.resize(self.amount.0 * REFERENCE_SIZE));
    }
}

impl Replay {
    /// Makes the sources keep their messages for a replay. The caller must then
    /// [begin](Self::begin) and [run](Self::run) it.
    pub(crate) fn new(subscription: &Arc<Queue>, from: Sources, reservation: Reservation) -> Self {
        let (mut sources, mut heads) = (Vec::with_capacity(from.len()), Vec::new());
        for (queue, seqs) in from {
            let mut state = queue.lock();
            let Some(cursor) = state.open_cursor(seqs) else { continue };
            heads.extend(state.next_arrival(&cursor).map(|next| Reverse((next, sources.len()))));
            drop(state);
            sources.push((queue, cursor));
        }
        let (subscription, heads) = (Arc::clone(subscription), heads.into());
        Self { subscription, sources, heads, is_copied: false, record: None, reservation }
    }

    /// Returns the journal's record of a replay, under the new id `id`.
    pub(crate) fn record(id: QueueId, subscription: &Queue, sources: &Sources) -> QueueStore {
        let sources = sources.iter().map(|(queue, seqs)| (queue.id, seqs.clone())).collect();
        QueueStore::new(id, Some(Definition::Replay(subscription.id, sources)))
    }

    /// Prepares the subscription's `state`. The `record` is written in one batch with its definition.
    pub(crate) fn begin(
        &mut self,
        state: &mut State,
        record: Option<QueueStore>,
        effects: &mut Effects,
    ) {
        let (queue, amount @ (_, bytes)) = (&self.subscription, self.reservation.amount);
        let quota = queue.tenant.as_ref().and_then(|tenant| tenant.stored_permit());
        quota.iter().for_each(|quota| quota.add(bytes));
        state.begin_replay(queue.filter().is_some(), amount, quota, effects);
        state.define(effects);
        self.record = record;
        self.record.iter_mut().for_each(|record| record.define(Log::Journal, effects));
    }

    /// Copies the first messages, and leaves any others to the timers. The caller must hold no lock.
    pub(crate) fn run(mut self, change: &mut Change<'_>) {
        if self.advance(change, &mut { FIRST_STEP_SIZE }) {
            return;
        }
        let mut line = change.router.timers.replays.0.lock();
        line.replays.push_back(self);
        let is_first = line.replays.len() == 1;
        drop(line);
        if is_first {
            change.router.timers.set_for_replays(change.effects.now.monotonic);
        }
    }

    /// Does about `budget` units of work, and subtracts them. Returns whether the replay has ended.
    fn advance(&mut self, change: &mut Change<'_>, budget: &mut usize) -> bool {
        while *budget > 0 && !self.is_copied {
            self.copy(change, budget);
            self.reservation.update_permits(self.sources.len());
        }
        while *budget > 0
            && let Some((source, cursor)) = self.sources.pop()
        {
            change.update(&source, |state, _| state.close_cursor(&cursor));
            *budget -= 1;
        }
        self.is_copied && self.sources.is_empty()
    }

    /// Locks the sources whose next messages are the oldest, and copies messages in order of arrival
    /// for as long as no other source has an older one.
    fn copy(&mut self, change: &mut Change<'_>, budget: &mut usize) {
        let Self { subscription, sources, heads, is_copied, record, reservation } = self;
        let mut locked: Vec<_> =
            std::iter::from_fn(|| Some(heads.pop()?.0)).take(MAX_LOCKED_SOURCES).collect();
        locked.sort_unstable_by_key(|(_, index)| *index);
        let bound = heads.peek().map(|Reverse(head)| *head);
        let queues: Vec<_> =
            locked.iter().map(|(_, index)| Arc::clone(&sources[*index].0)).collect();
        // The subscription is newer than its sources, so it comes last in the order of locks.
        let queues: Vec<_> = queues.iter().chain([&*subscription]).collect();
        let durable = change.router.disk.durable(Log::Journal);
        let selects = |message: &Message| subscription.selects(message);
        change.update_all(&queues, |states, effects| {
            let (state, states) = states.split_last_mut().expect("the subscription is locked");
            let mut next: BinaryHeap<_> = locked.into_iter().zip(0..).map(Reverse).collect();
            while *budget > 0
                && !state.is_closed()
                && let Some(&Reverse((head @ (_, index), slot))) = next.peek()
                && bound.is_none_or(|bound| head < bound)
            {
                let (source, cursor): (&mut State, _) = (&mut states[slot], &mut sources[index].1);
                state.replay_next((source, cursor), selects, durable, effects);
                next.pop();
                next.extend(source.next_arrival(cursor).map(|at| Reverse(((at, index), slot))));
                *budget -= 1;
            }
            heads.extend(next.into_iter().map(|Reverse((head, _))| Reverse(head)));
            state.end_replay_step();
            *is_copied = heads.is_empty() || state.is_closed();
            if *is_copied {
                record.iter_mut().for_each(|record| record.delete(effects));
                state.end_replay(effects);
            }
            (reservation.amount.0, _) = state.pending_replay();
        });
    }
}
