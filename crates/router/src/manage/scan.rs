//! Finds the selected messages in a queue of any size, one batch at a time.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Condition, Message, MessageId, Refusal, Selector, SelectorInput};
use ferrymq_store::Seq;
use ferrymq_system::Permit;
use foldhash::{HashMap, HashSet};
use tokio::task::yield_now;
use tokio::time::{Instant, timeout};

use super::body_search::BodySearch;
use super::reasons::ReasonGroupId;
use crate::disk::Log;
use crate::queue::{Cursor, Queue, ScanLimit, ScannedMessage, Stage};
use crate::reads::{Fetch, Reads};
use crate::resources::Shortage;
use crate::router::Router;

/// The largest number of messages that are examined while the queue's lock is held.
const BATCH_MESSAGES: usize = 2048;
/// The largest number of bytes that are read from disk for one batch.
const BATCH_BYTES: usize = 2 << 20;
/// How long a scan examines messages before other tasks get a turn. A selector can be very slow.
const TIME_SLICE: Duration = Duration::from_millis(2);
/// Batches shrink while a selector takes longer than this for one, so that progress stays visible.
const SLOW_BATCH: Duration = Duration::from_millis(200);
/// The size of the first batch for a selector, whose speed is not yet known.
const FIRST_SELECTOR_BATCH: usize = 64;

/// Selects messages of a queue. The default selects all, and each field narrows the selection.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Selects the first message with each of these ids.
    pub ids: Option<Vec<MessageId>>,
    /// Selects the messages that match this selector.
    pub selector: Option<Selector>,
    /// Selects the messages whose body contains this text.
    pub text: Option<BodySearch>,
    /// Selects the dead letters of this group.
    pub group: Option<ReasonGroupId>,
    /// Selects the messages in this state.
    pub stage: Option<Stage>,
    /// The cursor at which to start. With `ids` it is only a hint: the messages before it are
    /// searched last.
    pub from: Option<Cursor>,
}

impl Selection {
    /// Returns whether a message must be read to learn if it is selected.
    pub fn depends_on_content(&self) -> bool {
        self.ids.is_some() || self.selector.is_some() || self.text.is_some() || self.group.is_some()
    }

    /// Returns about how much memory the selection and a scan for it take.
    pub(super) fn memory_size(&self) -> usize {
        // A parsed selector takes many times the size of its text.
        let selector = self.selector.as_ref().map_or(0, |selector| 16 * selector.text().len());
        selector + self.ids.as_deref().map_or(0, |ids| 3 * size_of_val(ids))
    }
}

/// An iteration over the messages that a queue had when the scan started.
pub(super) struct Scan<'a> {
    router: &'a Router,
    queue: &'a Arc<Queue>,
    selection: &'a Selection,
    /// The ids that have not been found yet.
    missing: Option<HashSet<MessageId>>,
    /// Without this, the scan finds a message again if it is requeued meanwhile.
    seen: Option<SeenMessages>,
    limit: ScanLimit,
    /// Messages with a lower sequence number are left out.
    first_seq: Seq,
    pub(super) next: Option<Cursor>,
    /// The cursor to which a search for ids wraps around at the end of the queue. After wrapping,
    /// the scan ends at `stop_at`.
    wrap_to: Option<Cursor>,
    stop_at: Option<Cursor>,
    /// The number of messages that the scan has examined.
    pub(super) examined: usize,
    /// The total size of those messages.
    pub(super) examined_bytes: usize,
}

/// The unacknowledged and delayed messages that a scan has passed. Only those can move ahead of its
/// cursor, because a ready message always returns to the same position.
struct SeenMessages {
    /// A sparse bitmap of sequence numbers, with one word for each 64 of them.
    words: HashMap<Seq, u64>,
    metadata: Permit,
}

impl SeenMessages {
    /// Removes the messages that have been seen before from `found`, and records the others.
    fn remove_repeats(&mut self, found: &mut Vec<ScannedMessage>) {
        found.retain(|scanned| {
            let (index, bit) = (scanned.seq / 64, 1 << (scanned.seq % 64));
            let is_new = self.words.get(&index).is_none_or(|word| word & bit == 0);
            if scanned.at.stage() != Stage::Ready {
                *self.words.entry(index).or_default() |= bit;
            }
            is_new
        });
        self.metadata.resize(self.words.capacity() * size_of::<(Seq, u64)>());
    }
}

impl<'a> Scan<'a> {
    /// Starts a scan. The first batch has up to `expected` messages, and each later batch is twice
    /// as large, up to [`BATCH_MESSAGES`].
    pub(super) fn new(
        router: &'a Router,
        queue: &'a Arc<Queue>,
        selection: &'a Selection,
        expected: usize,
    ) -> Self {
        let start = selection.stage.map(Cursor::start_of).unwrap_or_default();
        let from = selection.from.map_or(start, |from| from.max(start));
        let expected = selection.ids.as_ref().map_or(expected, Vec::len);
        let most = if selection.selector.is_some() { FIRST_SELECTOR_BATCH } else { BATCH_MESSAGES };
        let limit = ScanLimit {
            messages: expected.clamp(1, most),
            bytes: BATCH_BYTES.min(router.memory().limit() / 64),
            end: queue.lock().next_seq(),
            last_stage: selection.stage.unwrap_or(Stage::Ready),
        };
        Self {
            router,
            queue,
            selection,
            missing: selection.ids.as_ref().map(|ids| ids.iter().copied().collect()),
            seen: Some(SeenMessages {
                words: HashMap::default(),
                metadata: router.resources.metadata().charge(0),
            }),
            limit,
            first_seq: 0,
            next: Some(from),
            wrap_to: (selection.ids.is_some() && from > start).then_some(start),
            stop_at: None,
            examined: 0,
            examined_bytes: 0,
        }
    }

    /// Limits the scan to the messages whose sequence numbers are in `seqs`.
    pub(super) fn within(self, seqs: Range<Seq>) -> Self {
        Self { first_seq: seqs.start, limit: ScanLimit { end: seqs.end, ..self.limit }, ..self }
    }

    /// Makes the scan return a message again if it is requeued meanwhile. An action that removes
    /// messages thus gets another chance at one that a consumer held.
    pub(super) fn allow_repeats(&mut self) {
        self.seen = None;
    }

    /// Returns the number of ids that have not been found.
    pub(super) fn missing(&self) -> usize {
        self.missing.as_ref().map_or(0, HashSet::len)
    }

    /// Returns the selected messages of the next batch, which may be none. Returns `None` when the
    /// scan has ended.
    ///
    /// Paged-out messages are read from disk if `needs_messages` is set, or if the selection
    /// depends on their content.
    pub(super) async fn next_batch(
        &mut self,
        needs_messages: bool,
    ) -> Result<Option<Vec<ScannedMessage>>, Refusal> {
        let Some(from) = self.next.map(|next| next.skip_to(self.first_seq)) else {
            return Ok(None);
        };
        yield_now().await;
        let is_selective = self.selection.depends_on_content();
        let bytes = if needs_messages || is_selective { self.limit.bytes } else { usize::MAX };
        let (mut found, next) = self.queue.lock().scan(from, ScanLimit { bytes, ..self.limit });
        found.retain(|scanned| scanned.seq >= self.first_seq);
        if let Some(seen) = &mut self.seen {
            seen.remove_repeats(&mut found);
        }
        self.limit.messages = BATCH_MESSAGES.min(2 * self.limit.messages);
        self.examined += found.len();
        self.examined_bytes += found.iter().map(|scanned| scanned.size).sum::<usize>();
        self.next =
            next.filter(|next| self.stop_at.is_none_or(|stop_at| *next < stop_at)).or_else(|| {
                self.stop_at = self.selection.from;
                self.wrap_to.take()
            });
        if needs_messages || is_selective {
            let loaded = load_messages(self.router, self.queue, found).await?;
            found = if is_selective { self.select(loaded).await } else { loaded };
        }
        self.next.take_if(|_| self.missing.as_ref().is_some_and(HashSet::is_empty));
        Ok(Some(found))
    }

    /// Returns those of the messages that the selection selects.
    async fn select(&mut self, messages: Vec<ScannedMessage>) -> Vec<ScannedMessage> {
        let (began, batch_size) = (Instant::now(), messages.len());
        let (mut selected, mut slice_start) = (Vec::new(), began);
        for scanned in messages {
            selected.extend(self.selects(&scanned).then_some(scanned));
            if slice_start.elapsed() > TIME_SLICE {
                yield_now().await;
                slice_start = Instant::now();
            }
        }
        if self.selection.selector.is_some() && began.elapsed() > SLOW_BATCH {
            self.limit.messages = batch_size.div_ceil(2).max(1);
        }
        selected
    }

    fn selects(&mut self, ScannedMessage { message, attempts, .. }: &ScannedMessage) -> bool {
        let Some(message) = message else { return false };
        let candidate = SelectorInput::new(message, attempts.redeliveries.into());
        let Selection { selector, text, group, .. } = self.selection;
        self.missing.as_mut().is_none_or(|missing| missing.remove(&message.metadata().id))
            && selector.as_ref().is_none_or(|selector| selector.matches(&candidate))
            && group.is_none_or(|group| group == ReasonGroupId::of(message))
            && text.as_ref().is_none_or(|text| text.matches(message))
    }
}

/// Reads the paged-out messages among `scanned_messages` from disk. Messages that have been removed
/// from the disk since the scan are left out.
pub(super) async fn load_messages(
    router: &Router,
    queue: &Arc<Queue>,
    mut scanned_messages: Vec<ScannedMessage>,
) -> Result<Vec<ScannedMessage>, Refusal> {
    let mut read = HashMap::<Seq, Message>::default();
    for log in Log::BOTH {
        let paged_out = scanned_messages
            .iter()
            .filter(|scanned| scanned.message.is_none() && scanned.log == Some(log));
        let bytes = paged_out.clone().map(|scanned| scanned.size + Message::OVERHEAD).sum();
        let seqs: Vec<_> = paged_out.map(|scanned| scanned.seq).collect();
        if !seqs.is_empty() {
            let permit = reserve_memory(router, bytes).await?;
            read.extend(Reads::peek(router, queue, Fetch { log, seqs, bytes }, permit).await);
        }
    }
    scanned_messages.retain_mut(|scanned| {
        scanned.message = scanned.message.take().or_else(|| read.remove(&scanned.seq));
        scanned.message.is_some()
    });
    Ok(scanned_messages)
}

/// Waits for a memory permit of `bytes`, for at most the `send_wait` setting.
async fn reserve_memory(router: &Router, bytes: usize) -> Result<Permit, Refusal> {
    timeout(router.resources.send_wait(), router.memory().acquire(bytes)).await.map_err(|_| {
        let cause = router.resources.describe(Shortage::Memory);
        Condition::LimitExceeded.because(format!("there is no room to read messages into: {cause}"))
    })
}
