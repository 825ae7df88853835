//! Paging: which of a queue's messages are in memory.
//!
//! Once memory is crowded, messages that join a backlog go straight to disk, because the newest
//! messages are the last to be needed. When consumers reach them, they are read back one page at a
//! time. A page is the run of messages that one fetch reads.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrymq_jms::ConsumerId;
use ferrymq_store::Seq;
use ferrymq_system::clock::MonotonicTime;

use super::backlog::{Backlog, QueuePosition};
use super::dead_letters::OutgoingDeadLetters;
use super::earlier;
use super::entry::Entry;
use crate::disk::{Fetch, Log};
use crate::effects::{Effects, Source};
use crate::memory::{Memory, MemoryPermit, Pressure};
use crate::queue_store::QueueStore;

/// The largest size of a page, and its size when memory is tight.
const PAGE_BYTES: usize = 2 << 20;
const SMALL_PAGE_BYTES: usize = 48 << 10;

/// Messages that were paged in and not dispatched within this time are paged out again.
const PAGE_LIFETIME: Duration = Duration::from_secs(2);

/// How soon a queue that got no memory permit for a fetch tries again.
const PERMIT_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The messages to read from one log, and the memory that they need.
type Selection = (Log, Vec<Seq>, usize);

/// Moves a queue's messages between memory and disk.
pub(super) struct Paging {
    store: QueueStore,
    memory: Arc<Memory>,
    fetch_state: FetchState,
    /// Counts fetches, so that waiting consumers take turns.
    fetches: usize,
    /// The permit of the last huge message that was read. A queue with one consumer reads the next
    /// huge message only when this one has been written to the socket.
    last_huge: Weak<MemoryPermit>,
    /// The pages that were read, oldest first.
    pages: VecDeque<Vec<QueuePosition>>,
    pages_expire_at: Option<MonotonicTime>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FetchState {
    Idle,
    /// The queue has been waiting for a memory permit since this time.
    AwaitingMemory(MonotonicTime),
    Reading,
}

/// What paging needs to know about a queue's consumers to choose a fetch.
#[derive(Clone, Copy)]
pub(super) struct Readers<'a> {
    /// The consumers whose next message is paged out, each with the position of that message.
    pub(super) waiting: &'a [(ConsumerId, QueuePosition)],
    pub(super) has_any: bool,
    pub(super) has_several: bool,
}

impl Paging {
    pub(super) fn new(store: QueueStore, memory: Arc<Memory>) -> Self {
        Self {
            store,
            memory,
            fetch_state: FetchState::Idle,
            fetches: 0,
            last_huge: Weak::new(),
            pages: VecDeque::new(),
            pages_expire_at: None,
        }
    }

    /// Returns the queue's messages on disk.
    pub(super) fn store_mut(&mut self) -> &mut QueueStore {
        &mut self.store
    }

    pub(super) fn is_disk_low(&self) -> bool {
        self.memory.is_disk_low()
    }

    /// Returns when to retry a fetch or to drop unused pages.
    pub(super) fn deadline(&self, now: MonotonicTime) -> Option<MonotonicTime> {
        let awaits_memory = matches!(self.fetch_state, FetchState::AwaitingMemory(_));
        earlier(awaits_memory.then(|| now + PERMIT_RETRY_INTERVAL), self.pages_expire_at)
    }

    /// Returns whether a new message of `size` bytes goes straight to disk. `is_needed_soon` is
    /// false if the message is deferred or the queue has no consumer.
    pub(super) fn should_page_out(
        &self,
        size: usize,
        is_needed_soon: bool,
        backlog: &Backlog,
    ) -> bool {
        let allowance = match self.memory.pressure() {
            Pressure::Low => return false,
            _ if !is_needed_soon => 0,
            pressure => self.memory.allowance(pressure),
        };
        backlog.memory_size() + size > allowance && self.memory.may_spill()
    }

    /// Shrinks a message that will stay for a while. It is paged out if memory is tight, and is
    /// otherwise copied out of its read buffer.
    pub(super) fn shrink(&mut self, seq: Seq, entry: &mut Entry, effects: &mut Effects) {
        self.evict_if_tight(seq, entry, effects);
        self.unpin(entry);
    }

    pub(super) fn unpin(&self, entry: &mut Entry) {
        entry.unpin(&self.memory);
    }

    /// Pages out a delivered message that is on disk already, if it is huge or memory is tight.
    /// That needs no write, and a consumer's unacked messages may exceed all of the memory.
    pub(super) fn evict_delivered(&self, entry: &mut Entry) {
        if entry.log.is_some()
            && (self.is_huge(entry.size()) || self.memory.pressure() >= Pressure::Elevated)
        {
            entry.message = None;
        }
    }

    /// Returns whether [`Self::evict_if_tight`] would page the message out.
    pub(super) fn would_evict(&self, entry: &Entry) -> bool {
        self.memory.pressure() >= Pressure::Elevated
            && (entry.log.is_some() || self.memory.may_spill())
    }

    /// Pages a message out if memory is tight, spilling it to the scratch log if no log has it.
    pub(super) fn evict_if_tight(&mut self, seq: Seq, entry: &mut Entry, effects: &mut Effects) {
        if self.memory.pressure() < Pressure::Elevated {
            return;
        }
        if let (None, Some(message)) = (entry.log, &entry.message)
            && self.memory.may_spill()
        {
            self.store.put(Log::Scratch, Source::Memory(message), seq, effects);
            entry.log = Some(Log::Scratch);
        }
        entry.message.take_if(|_| entry.log.is_some());
    }

    /// Returns the page to read now, if one is needed and there is memory for it. No other fetch
    /// begins until [`Self::end_fetch`].
    pub(super) fn next_fetch(
        &mut self,
        readers: Readers<'_>,
        backlog: &Backlog,
        dead_letters: &OutgoingDeadLetters,
        now: MonotonicTime,
    ) -> Option<Fetch> {
        let since = match self.fetch_state {
            FetchState::Reading => return None,
            FetchState::AwaitingMemory(since) => since,
            FetchState::Idle => now,
        };
        self.fetch_state = FetchState::Idle;
        let (log, seqs, bytes) = (self.select_awaited(readers, backlog, dead_letters))
            .or_else(|| self.select_read_ahead(readers, backlog))?;
        self.fetch_state = FetchState::AwaitingMemory(since);
        let (is_huge, waited) = (self.is_huge(bytes), now.since(since));
        if is_huge
            && !readers.has_several
            && self.last_huge.strong_count() > 0
            && waited < PAGE_LIFETIME
        {
            return None;
        }
        let permit =
            self.memory.reserve_to_deliver(bytes, self.memory.counted_wait(waited, now))?;
        if is_huge {
            self.memory.record_huge_read(now);
            self.last_huge = Arc::downgrade(&permit);
        }
        self.fetch_state = FetchState::Reading;
        self.fetches += 1;
        Some(Fetch { log, seqs, permit })
    }

    pub(super) fn end_fetch(&mut self) {
        self.fetch_state = FetchState::Idle;
    }

    /// Pages out the oldest pages before a new one is added.
    pub(super) fn make_room_for_page(&mut self, backlog: &mut Backlog) {
        // Each reader may use a page in each log, and one page is read ahead. Older pages hold only
        // messages that selectors have skipped.
        self.drop_pages(2 * backlog.readers() + 1, backlog);
    }

    /// Remembers the positions that a fetch has paged in, so that they can be paged out again.
    pub(super) fn add_page(&mut self, page: Vec<QueuePosition>, now: MonotonicTime) {
        self.pages.push_back(page);
        self.pages_expire_at = Some(now + PAGE_LIFETIME);
    }

    pub(super) fn drop_expired_pages(&mut self, backlog: &mut Backlog, now: MonotonicTime) {
        if self.pages_expire_at.take_if(|due| *due <= now).is_some() {
            self.drop_pages(0, backlog);
        }
    }

    /// Pages out all but the newest `keep` pages.
    fn drop_pages(&mut self, keep: usize, backlog: &mut Backlog) {
        let old = self.pages.len().saturating_sub(keep);
        for position in self.pages.drain(..old).flatten() {
            backlog.modify(position, |entry| entry.message = None);
        }
    }

    /// Selects a page that a consumer or the dead letters wait for. They take turns.
    fn select_awaited(
        &self,
        Readers { waiting, .. }: Readers<'_>,
        backlog: &Backlog,
        dead_letters: &OutgoingDeadLetters,
    ) -> Option<Selection> {
        match waiting.get(self.fetches % (waiting.len() + 1)) {
            None if !dead_letters.is_empty() => select(dead_letters.run(), self.page_bytes()),
            turn => select(backlog.run_from(turn.or(waiting.first())?.1), self.page_bytes()),
        }
    }

    /// Selects the next page once consumers have begun on the last, so that they need not wait.
    fn select_read_ahead(&self, readers: Readers<'_>, backlog: &Backlog) -> Option<Selection> {
        let page = self.pages.back()?;
        let (first, last) = (*page.first()?, *page.last()?);
        let has_begun = readers.has_any && !backlog.contains(first);
        let next = backlog
            .paged_after(last)
            .filter(|_| has_begun && self.page_bytes() > SMALL_PAGE_BYTES)?;
        select(backlog.run_from(next), self.page_bytes())
            .filter(|(.., bytes)| *bytes <= self.page_bytes())
    }

    fn page_bytes(&self) -> usize {
        let is_elevated = self.memory.pressure() >= Pressure::Elevated;
        if is_elevated { SMALL_PAGE_BYTES } else { PAGE_BYTES.min(self.memory.limit() / 64) }
    }

    fn is_huge(&self, size: usize) -> bool {
        size > self.memory.limit() / 8
    }
}

/// Selects the messages that are within `page_bytes` of the first and are paged out to the same
/// log. Each item is a sequence number, a size, and the log to read the message from.
fn select(
    messages: impl Iterator<Item = (Seq, usize, Option<Log>)>,
    page_bytes: usize,
) -> Option<Selection> {
    let mut messages = messages.peekable();
    let log = messages.peek()?.2?;
    let (mut seqs, mut spanned, mut needed) = (Vec::new(), 0, 0);
    for (seq, size, paged_out_to) in messages {
        let memory_size = size + Memory::overhead(1);
        if spanned > 0 && spanned + memory_size > page_bytes {
            break;
        } else if paged_out_to == Some(log) {
            seqs.push(seq);
            needed += memory_size;
        }
        spanned += memory_size;
    }
    Some((log, seqs, needed))
}
