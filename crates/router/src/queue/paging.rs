//! Paging: which of a queue's messages are in memory.
//!
//! Once memory is crowded, messages that join a backlog go straight to disk, because the newest
//! messages are the last to be needed. When consumers reach them, they are read back one page at a
//! time. A page is the run of messages that one fetch reads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{ConsumerId, Message};
use ferrymq_store::Seq;
use ferrymq_system::clock::MonotonicTime;

use super::backlog::{Backlog, QueuePosition};
use super::dead_letters::OutgoingDeadLetters;
use super::earlier;
use super::entry::Entry;
use super::read_throttle::ReadThrottle;
use crate::disk::Log;
use crate::effects::{Effects, Source};
use crate::queue_store::QueueStore;
use crate::reads::Fetch;
use crate::resources::Resources;

/// The largest size of a page, and its size when memory is scarce.
const PAGE_BYTES: usize = 2 << 20;
const SMALL_PAGE_BYTES: usize = 16 << 10;

/// Messages that were paged in and not dispatched within this time are paged out again.
const PAGE_LIFETIME: Duration = Duration::from_secs(2);

/// In crowded memory, a queue with consumers may keep a backlog of the free memory divided by this.
/// A short burst is then not paged out.
const BURST_DIVISOR: usize = 16;

/// Moves a queue's messages between memory and disk.
pub(super) struct Paging {
    store: QueueStore,
    resources: Arc<Resources>,
    is_fetching: bool,
    /// Counts fetches, so that waiting consumers take turns.
    fetches: usize,
    /// The number of messages in the last page. Each page may have twice as many, so a queue reads
    /// little more than its consumers turn out to take.
    page_len: usize,
    /// The pages that were read, oldest first.
    pages: VecDeque<Vec<QueuePosition>>,
    pages_expire_at: Option<MonotonicTime>,
    /// The size of the smallest message that stayed in crowded memory for lack of scratch space.
    smallest_unspilled: Option<u32>,
    throttle: ReadThrottle,
}

/// What paging needs to know about a queue's consumers to choose a fetch.
#[derive(Clone, Copy)]
pub(super) struct Readers<'a> {
    /// The consumers whose next message is paged out, each with the position of that message.
    pub(super) waiting: &'a [(ConsumerId, QueuePosition)],
    /// How many messages those consumers can take now.
    pub(super) room: usize,
    pub(super) has_any: bool,
}

impl Paging {
    pub(super) fn new(store: QueueStore, resources: Arc<Resources>) -> Self {
        let (is_fetching, fetches, page_len, pages, pages_expire_at) = Default::default();
        Self {
            store,
            resources,
            is_fetching,
            fetches,
            page_len,
            pages,
            pages_expire_at,
            smallest_unspilled: None,
            throttle: ReadThrottle::default(),
        }
    }

    /// Returns the queue's messages on disk.
    pub(super) fn store_mut(&mut self) -> &mut QueueStore {
        &mut self.store
    }

    #[inline]
    pub(super) fn resources(&self) -> &Resources {
        &self.resources
    }

    /// Returns when to drop unused pages.
    pub(super) fn deadline(&self) -> Option<MonotonicTime> {
        self.pages_expire_at
    }

    /// Returns whether a new message of `size` bytes goes straight to `log`. `is_needed_soon` is
    /// false if the message is deferred or the queue has no consumer.
    #[inline]
    pub(super) fn should_page_out(
        &self,
        (size, log): (usize, Log),
        is_needed_soon: bool,
        backlog: &Backlog,
        effects: &Effects,
    ) -> bool {
        let memory = self.resources.memory();
        let is_short_burst = || {
            let waiting = if backlog.is_empty() { 0 } else { backlog.memory_size() + size };
            waiting < memory.free() / BURST_DIVISOR
        };
        memory.is_crowded_for(size)
            && !(is_needed_soon && is_short_burst())
            && (log == Log::Journal || self.may_spill(size, effects))
    }

    /// Shrinks a message that will stay for a while. It is paged out if memory is crowded, and is
    /// otherwise copied out of its read buffer.
    pub(super) fn shrink(&mut self, seq: Seq, entry: &mut Entry, effects: &mut Effects) {
        self.evict_if_crowded(seq, entry, effects);
        entry.unpin();
    }

    /// Pages out a delivered message that is on disk already, if memory is crowded. That needs no
    /// write, and a consumer's unacked messages may exceed all of the memory.
    #[inline]
    pub(super) fn evict_delivered(&self, entry: &mut Entry) {
        if entry.log.is_some() && self.resources.memory().is_crowded_for(entry.size()) {
            entry.message = None;
        }
    }

    /// Returns whether a message is to be paged out now. If only scratch space is lacking, the queue
    /// then [waits for it](Self::awaits_scratch).
    pub(super) fn should_evict(&mut self, entry: &Entry, effects: &Effects) -> bool {
        if !self.resources.memory().is_crowded_for(entry.size()) || self.resources.disks().is_none()
        {
            return false;
        }
        let has_space = entry.log.is_some() || self.may_spill(entry.size(), effects);
        if !has_space {
            self.smallest_unspilled = earlier(self.smallest_unspilled, Some(entry.size));
        }
        has_space
    }

    /// Pages a message out if memory is crowded, spilling it to the scratch log if no log has it.
    pub(super) fn evict_if_crowded(&mut self, seq: Seq, entry: &mut Entry, effects: &mut Effects) {
        if self.should_evict(entry, effects)
            && let (Some(message), None) = (entry.message.take(), entry.log)
        {
            self.store.put(Log::Scratch, Source::Memory(&message), seq, effects);
            entry.log = Some(Log::Scratch);
        }
    }

    /// Returns whether a message could not be paged out, because the scratch log had no space.
    #[inline]
    pub(super) fn awaits_scratch(&self) -> bool {
        self.smallest_unspilled.is_some()
    }

    /// Ends the wait for scratch space if there is enough now, and returns whether it did.
    pub(super) fn end_wait_for_scratch(&mut self) -> bool {
        self.smallest_unspilled.take_if(|size| self.resources.may_spill(*size as usize)).is_some()
    }

    /// Returns whether a consumer's read has to wait because metadata is scarce.
    #[inline]
    pub(super) fn awaits_metadata(&self) -> bool {
        self.throttle.is_paused()
    }

    /// Returns the page to read now, if one is needed. No other fetch begins until
    /// [`Self::end_fetch`]. `full_entries_size` is what the [`ReadThrottle`] limits.
    #[inline]
    pub(super) fn next_fetch(
        &mut self,
        readers: Readers<'_>,
        backlog: &Backlog,
        dead_letters: &OutgoingDeadLetters,
        full_entries_size: impl FnOnce() -> usize,
        now: MonotonicTime,
    ) -> Option<Fetch> {
        if readers.waiting.is_empty() {
            self.throttle.end_pause();
            if self.pages.is_empty() && dead_letters.is_empty() {
                return None;
            }
        }
        if self.is_fetching {
            return None;
        }
        let most_compact = self.throttle.limit(full_entries_size(), self.resources.metadata(), now);
        let may_read_ahead = most_compact == usize::MAX;
        let fetch = (self.select_awaited(readers, backlog, dead_letters, most_compact))
            .or_else(|| may_read_ahead.then(|| self.select_read_ahead(readers, backlog))?)?;
        (self.is_fetching, self.fetches, self.page_len) =
            (true, self.fetches + 1, fetch.seqs.len());
        Some(fetch)
    }

    pub(super) fn end_fetch(&mut self) {
        self.is_fetching = false;
    }

    /// Pages out the oldest pages before a new one is added.
    pub(super) fn make_room_for_page(&mut self, backlog: &mut Backlog) {
        // Each reader may use a page in each log, and one page is read ahead. Older pages hold only
        // messages that selectors have skipped.
        let readers = if self.resources.memory().available() == 0 { 1 } else { backlog.readers() };
        self.drop_pages(2 * readers + 1, backlog);
    }

    /// Remembers the positions that a fetch has paged in, so that they can be paged out again.
    pub(super) fn add_page(&mut self, page: Vec<QueuePosition>, now: MonotonicTime) {
        self.pages.push_back(page);
        self.pages_expire_at = Some(now + PAGE_LIFETIME);
    }

    /// Pages out what is left of the pages if their time is up, and returns whether it was.
    pub(super) fn drop_expired_pages(&mut self, backlog: &mut Backlog, now: MonotonicTime) -> bool {
        let have_expired = self.pages_expire_at.take_if(|due| *due <= now).is_some();
        if have_expired {
            self.drop_pages(0, backlog);
            (self.pages, self.page_len) = Default::default();
        }
        have_expired
    }

    fn may_spill(&self, size: usize, effects: &Effects) -> bool {
        effects.has_reserved_scratch
            || self.resources.may_spill(size + effects.unstaged_size(Log::Scratch))
    }

    /// Pages out all but the newest `keep` pages.
    fn drop_pages(&mut self, keep: usize, backlog: &mut Backlog) {
        let old = self.pages.len().saturating_sub(keep);
        for position in self.pages.drain(..old).flatten() {
            backlog.modify(position, |entry| entry.message = None);
        }
    }

    /// Selects a page that a consumer or the dead letters wait for. They take turns. The page has
    /// at most `most_compact` messages whose entries are compact.
    #[inline]
    fn select_awaited(
        &self,
        Readers { waiting, room, .. }: Readers<'_>,
        backlog: &Backlog,
        dead_letters: &OutgoingDeadLetters,
        most_compact: usize,
    ) -> Option<Fetch> {
        let select_for = |&(_, position): &(ConsumerId, QueuePosition)| {
            let most = if backlog.is_compact(position) { most_compact } else { usize::MAX };
            self.select(backlog.run_from(position).take(most), room)
        };
        match waiting.get(self.fetches % (waiting.len() + 1)) {
            None if !dead_letters.is_empty() && !dead_letters.is_blocked() => {
                self.select(dead_letters.run(), usize::MAX)
            }
            turn => turn.into_iter().chain(waiting).find_map(select_for),
        }
    }

    /// Selects the next page once consumers have begun on the last, so that they need not wait.
    #[inline]
    fn select_read_ahead(&self, readers: Readers<'_>, backlog: &Backlog) -> Option<Fetch> {
        let page = self.pages.back()?;
        let (first, last) = (*page.first()?, *page.last()?);
        let has_begun = readers.has_any && !backlog.contains(first);
        let next = backlog.paged_after(last).filter(|_| has_begun)?;
        let spare = self.resources.memory().available().min(self.page_bytes());
        (spare > SMALL_PAGE_BYTES)
            .then(|| self.select(backlog.run_from(next), 0))?
            .filter(|fetch| fetch.bytes <= spare)
    }

    fn page_bytes(&self) -> usize {
        let memory = self.resources.memory();
        PAGE_BYTES.min(memory.limit() / 64).min(memory.allowance(0)).max(SMALL_PAGE_BYTES)
    }

    /// Selects the messages of one page that are paged out to the same log as the first, for readers
    /// that can take `room` messages. Each item is a sequence number, a size, and the log to read the
    /// message from.
    fn select(
        &self,
        messages: impl Iterator<Item = (Seq, usize, Option<Log>)>,
        room: usize,
    ) -> Option<Fetch> {
        let (mut messages, page_bytes) = (messages.peekable(), self.page_bytes());
        let (log, most) = (messages.peek()?.2?, room.max(2 * self.page_len).max(1));
        let (mut seqs, mut spanned, mut bytes) = (Vec::new(), 0, 0);
        for (seq, size, paged_out_to) in messages {
            let memory_size = size + Message::OVERHEAD;
            if spanned > 0 && (spanned + memory_size > page_bytes || seqs.len() == most) {
                break;
            } else if paged_out_to == Some(log) {
                seqs.push(seq);
                bytes += memory_size;
            }
            spanned += memory_size;
        }
        Some(Fetch { log, seqs, bytes })
    }
}
