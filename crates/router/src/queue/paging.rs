//! Which of a queue's messages are in memory.
//!
//! Once memory is crowded, what joins a backlog goes straight to disk: the newest messages are the
//! last to be needed. Consumers that reach them have them read back, a window at a time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrymq_jms::{ConsumerId, Headers, Message};

use super::State;
use super::backlog::{QueuePosition, earlier};
use super::entry::Entry;
use crate::dead_letters::Cause;
use crate::disk::{Fetch, Log};
use crate::effects::{Effects, Source};
use crate::memory::{Memory, MemoryPermit, Pressure};
use crate::stash::QueueStore;
use ferrymq_store::Seq;
use ferrymq_system::clock::MonotonicTime;

/// How much is read back at a time, and how much when memory is tight.
const WINDOW: usize = 2 << 20;
const SMALL_WINDOW: usize = 48 << 10;

/// What was read back and not taken within this time is dropped again.
const WINDOW_LIFE: Duration = Duration::from_secs(2);

/// How soon a queue asks again for the memory to read into.
const ASK_AGAIN: Duration = Duration::from_millis(20);

/// Messages of one log, and the memory that they need.
type Selection = (Log, Vec<Seq>, usize);

pub(super) struct Paging {
    pub(super) stash: QueueStore,
    memory: Arc<Memory>,
    /// Where the last dispatch found consumers waiting for the disk.
    pub(super) wanted: Vec<(ConsumerId, QueuePosition)>,
    /// Messages for another queue, of which the first must be read back before any can move.
    pub(super) exiling: BTreeMap<Seq, (Entry, Cause)>,
    fetching: Fetching,
    /// Counts fetches, so that consumers take turns.
    fetches: usize,
    /// A sole consumer's huge messages are read back one at a time, each when the last is written.
    last_huge: Weak<MemoryPermit>,
    windows: VecDeque<Vec<QueuePosition>>,
    windows_end: Option<MonotonicTime>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fetching {
    No,
    /// Waiting for memory since then.
    Starved(MonotonicTime),
    Yes,
}

impl Paging {
    pub(super) fn new(stash: QueueStore, memory: Arc<Memory>) -> Self {
        let (wanted, exiling, last_huge, windows) = Default::default();
        let fetching = Fetching::No;
        Self {
            stash,
            memory,
            wanted,
            exiling,
            fetching,
            fetches: 0,
            last_huge,
            windows,
            windows_end: None,
        }
    }

    pub(super) fn is_awaited_by(&self, consumer: ConsumerId) -> bool {
        self.wanted.iter().any(|(waiting, _)| *waiting == consumer)
    }

    pub(super) fn deadline(&self, now: MonotonicTime) -> Option<MonotonicTime> {
        let is_starved = matches!(self.fetching, Fetching::Starved(_));
        earlier(is_starved.then(|| now + ASK_AGAIN), self.windows_end)
    }

    /// Makes a message that is going to stay a while cost no more than it must. It lets go of its
    /// read buffer or, if memory is tight, of its bytes too.
    pub(super) fn relieve(&mut self, seq: Seq, entry: &mut Entry, effects: &mut Effects) {
        self.evict_if_tight(seq, entry, effects);
        self.unpin(entry);
    }

    pub(super) fn unpin(&self, entry: &mut Entry) {
        entry.unpin(&self.memory);
    }

    /// Drops the bytes of a delivered message that the disk has, if they are in the way. That costs
    /// nothing, and a consumer may hold more than all our memory.
    pub(super) fn evict_delivered(&self, entry: &mut Entry) {
        if entry.home.is_some()
            && (self.is_huge(entry.size()) || self.memory.pressure() >= Pressure::Tight)
        {
            entry.message = None;
        }
    }

    pub(super) fn is_disk_short(&self) -> bool {
        self.memory.is_disk_short()
    }

    fn window(&self) -> usize {
        let is_tight = self.memory.pressure() >= Pressure::Tight;
        if is_tight { SMALL_WINDOW } else { WINDOW.min(self.memory.limit() / 64) }
    }

    fn is_huge(&self, size: usize) -> bool {
        size > self.memory.limit() / 8
    }

    /// Whether [`Self::evict_if_tight`] would free its bytes.
    pub(super) fn would_evict(&self, entry: &Entry) -> bool {
        self.memory.pressure() >= Pressure::Tight
            && (entry.home.is_some() || self.memory.may_spill())
    }

    pub(super) fn evict_if_tight(&mut self, seq: Seq, entry: &mut Entry, effects: &mut Effects) {
        if self.memory.pressure() < Pressure::Tight {
            return;
        }
        if let (None, Some(message)) = (entry.home, &entry.message)
            && self.memory.may_spill()
        {
            self.stash.put(Log::Scratch, Source::Memory(message), seq, effects);
            entry.home = Some(Log::Scratch);
        }
        entry.message.take_if(|_| entry.home.is_some());
    }
}

impl State {
    /// Whether a new message of this size goes straight to disk.
    pub(super) fn is_for_disk(&self, size: usize, is_deferred: bool) -> bool {
        let memory = &self.paging.memory;
        let allowance = match memory.pressure() {
            Pressure::Low => return false,
            _ if is_deferred || !self.has_consumers() => 0,
            pressure => memory.allowance(pressure),
        };
        self.backlog.weight() + size > allowance && memory.may_spill()
    }

    /// What to read back now, if anything.
    pub(crate) fn next_fetch(&mut self, now: MonotonicTime) -> Option<Fetch> {
        let since = match self.paging.fetching {
            Fetching::Yes => return None,
            Fetching::Starved(since) => since,
            Fetching::No => now,
        };
        self.paging.fetching = Fetching::No;
        let (log, seqs, bytes) = self.awaited().or_else(|| self.ahead())?;
        let (is_shared, paging) = (self.consumers.len() > 1, &mut self.paging);
        paging.fetching = Fetching::Starved(since);
        let (is_huge, waited) = (paging.is_huge(bytes), now.since(since));
        if is_huge && !is_shared && paging.last_huge.strong_count() > 0 && waited < WINDOW_LIFE {
            return None;
        }
        let permit =
            paging.memory.reserve_to_deliver(bytes, paging.memory.stuck_for(waited, now))?;
        if is_huge {
            paging.memory.note_huge_read(now);
            paging.last_huge = Arc::downgrade(&permit);
        }
        paging.fetching = Fetching::Yes;
        paging.fetches += 1;
        Some(Fetch { log, seqs, permit })
    }

    /// What consumers or exiles wait for, of which each gets its turn.
    fn awaited(&self) -> Option<Selection> {
        let Paging { wanted, exiling, fetches, .. } = &self.paging;
        match wanted.get(fetches % (wanted.len() + 1)) {
            None if !exiling.is_empty() => {
                let dead_letters =
                    exiling.iter().map(|(seq, (it, _))| (*seq, it.size(), it.only_in()));
                choose(dead_letters, self.paging.window())
            }
            turn => self.window_from(turn.or(wanted.first())?.1),
        }
    }

    /// The next window, once consumers have begun on the last, so that they need not wait for it.
    fn ahead(&self) -> Option<Selection> {
        let last = self.paging.windows.back()?;
        let (first, last) = (*last.first()?, *last.last()?);
        let has_begun = self.has_consumers() && !self.backlog.contains(first);
        let next = self
            .backlog
            .paged_after(last)
            .filter(|_| has_begun && self.paging.window() > SMALL_WINDOW)?;
        self.window_from(next).filter(|(.., bytes)| *bytes <= self.paging.window())
    }

    fn window_from(&self, place: QueuePosition) -> Option<Selection> {
        choose(self.backlog.lane(place).run_from(place.seq()), self.paging.window())
    }

    pub(crate) fn page_in(&mut self, messages: Vec<(Seq, Message)>, effects: &mut Effects) {
        // Each reader may be in both logs, and a window ahead. Older ones hold what selectors passed.
        self.drop_windows(2 * self.backlog.readers() + 1);
        let mut window = Vec::with_capacity(messages.len());
        for (seq, message) in messages {
            if let Some((entry, _)) = self.paging.exiling.get_mut(&seq) {
                entry.fill(message);
            } else if self.abroad.is_outbox {
                let place = *window.push_mut(QueuePosition::new(Headers::DEFAULT_PRIORITY, seq));
                self.backlog.lane_mut(place).page_in(seq, message);
                self.backlog.lane_mut(place).relieve(seq, Entry::flatten);
            } else {
                let place = *window.push_mut(QueuePosition::new(message.headers().priority, seq));
                self.backlog.lane_mut(place).page_in(seq, message);
            }
        }
        self.hand_over_exiles(effects);
        self.paging.windows.push_back(window);
        self.paging.windows_end = Some(effects.now.monotonic + WINDOW_LIFE);
        self.upkeep.note_arrival(effects.now.monotonic);
    }

    pub(crate) fn end_fetch(&mut self, effects: &mut Effects) {
        self.paging.fetching = Fetching::No;
        if self.is_finished() {
            self.paging.stash.delete(effects);
        }
    }

    /// Whether it is closed, and its last dead letter has left.
    pub(super) fn is_finished(&self) -> bool {
        self.is_closed() && self.paging.exiling.is_empty()
    }

    pub(super) fn drop_stale_windows(&mut self, now: MonotonicTime) {
        if self.paging.windows_end.take_if(|end| *end <= now).is_some() {
            self.drop_windows(0);
        }
    }

    /// Drops the bytes of all but the `newest` windows.
    fn drop_windows(&mut self, newest: usize) {
        let old = self.paging.windows.len().saturating_sub(newest);
        for place in self.paging.windows.drain(..old).flatten() {
            self.backlog.lane_mut(place).relieve(place.seq(), |entry| entry.message = None);
        }
    }
}

/// Of messages in order, each with its size and the log that it must be read from, those that are
/// within `window` bytes of the first and in the same log.
fn choose(
    messages: impl Iterator<Item = (Seq, usize, Option<Log>)>,
    window: usize,
) -> Option<Selection> {
    let mut messages = messages.peekable();
    let log = messages.peek()?.2?;
    let (mut seqs, mut spanned, mut needed) = (Vec::new(), 0, 0);
    for (seq, size, home) in messages {
        let weight = size + Memory::overhead(1);
        if spanned > 0 && spanned + weight > window {
            break;
        } else if home == Some(log) {
            seqs.push(seq);
            needed += weight;
        }
        spanned += weight;
    }
    Some((log, seqs, needed))
}
