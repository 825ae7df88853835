//! Finds chosen messages in a queue of any size, a window at a time.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Condition, Message, MessageId, Refusal, Selector, SelectorInput};
use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use crate::Router;
use crate::disk::{Fetch, Log};
use crate::memory::{Memory, MemoryPermit};
use crate::queue::{Cursor, Queue, ScanLimit, ScannedMessage, Stage};
use crate::resources::ResourceAlarm;
use ferrymq_store::Seq;

/// The most that is looked at under one lock, and the most that is read from disk at once.
const WINDOW_MESSAGES: usize = 2048;
const WINDOW_BYTES: usize = 2 << 20;

const ASK_AGAIN: Duration = Duration::from_millis(20);

/// Which of a queue's messages are meant. By default all are, and each field narrows that.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// The first message with each of these ids.
    pub ids: Option<Vec<MessageId>>,
    pub selector: Option<Selector>,
    pub stage: Option<Stage>,
    /// Where to begin. With `ids` it is only a hint, and what comes before is searched last.
    pub from: Option<Cursor>,
}

/// Goes through the messages that a queue had when it began.
pub(super) struct Scan<'a> {
    router: &'a Router,
    queue: &'a Queue,
    selection: &'a Selection,
    /// The ids that are yet to be found.
    missing: Option<HashSet<MessageId>>,
    reach: ScanLimit,
    pub(super) next: Option<Cursor>,
    /// Where to begin again at the end, and once it has, where to stop.
    again_from: Option<Cursor>,
    until: Option<Cursor>,
    /// How many messages it has looked at, and their size.
    pub(super) examined: (usize, usize),
}

impl<'a> Scan<'a> {
    /// The first window has the messages that are `expected` to be enough, and later ones double.
    pub(super) fn new(
        router: &'a Router,
        queue: &'a Queue,
        selection: &'a Selection,
        expected: usize,
    ) -> Self {
        let start = selection.stage.map(Cursor::start_of).unwrap_or_default();
        let from = selection.from.map_or(start, |from| from.max(start));
        let expected = selection.ids.as_ref().map_or(expected, Vec::len);
        let reach = ScanLimit {
            messages: expected.clamp(1, WINDOW_MESSAGES),
            bytes: WINDOW_BYTES.min(router.memory.limit() / 64),
            end: queue.lock().end(),
            last_stage: selection.stage.unwrap_or(Stage::Ready),
        };
        Self {
            router,
            queue,
            selection,
            missing: selection.ids.as_ref().map(|ids| ids.iter().copied().collect()),
            reach,
            next: Some(from),
            again_from: (selection.ids.is_some() && from > start).then_some(start),
            until: None,
            examined: (0, 0),
        }
    }

    /// How many of the ids it has not found.
    pub(super) fn missing(&self) -> usize {
        self.missing.as_ref().map_or(0, HashSet::len)
    }

    /// The chosen messages of the next window, which may be none, unless the scan has ended. Those
    /// on disk are read if `whole` ones are wanted, or if nothing else tells which are chosen.
    pub(super) async fn step(
        &mut self,
        whole: bool,
    ) -> Result<Option<Vec<ScannedMessage>>, Refusal> {
        let Some(from) = self.next else { return Ok(None) };
        tokio::task::yield_now().await;
        let is_selective = self.missing.is_some() || self.selection.selector.is_some();
        let bytes = if whole || is_selective { self.reach.bytes } else { usize::MAX };
        let (mut found, next) = self.queue.lock().scan(from, ScanLimit { bytes, ..self.reach });
        self.reach.messages = WINDOW_MESSAGES.min(2 * self.reach.messages);
        self.examined.0 += found.len();
        self.examined.1 += found.iter().map(|scanned| scanned.size).sum::<usize>();
        self.next =
            next.filter(|next| self.until.is_none_or(|until| *next < until)).or_else(|| {
                self.until = self.selection.from;
                self.again_from.take()
            });
        if whole || is_selective {
            found = read_back(self.router, self.queue, found).await?;
            found.retain(|scanned| self.chooses(scanned));
        }
        self.next.take_if(|_| self.missing.as_ref().is_some_and(HashSet::is_empty));
        Ok(Some(found))
    }

    fn chooses(&mut self, ScannedMessage { message, attempts, .. }: &ScannedMessage) -> bool {
        let Some(message) = message else { return false };
        let candidate = SelectorInput::new(message, attempts.redeliveries.into());
        self.missing.as_mut().is_none_or(|missing| missing.remove(&message.metadata().id))
            && self.selection.selector.as_ref().is_none_or(|selector| selector.matches(&candidate))
    }
}

/// Gives each sighting its message, and leaves out those that have since left the disk.
pub(super) async fn read_back(
    router: &Router,
    queue: &Queue,
    mut scanned_messages: Vec<ScannedMessage>,
) -> Result<Vec<ScannedMessage>, Refusal> {
    let disk = &router.disk;
    let mut read = HashMap::<Seq, Message>::default();
    for log in Log::BOTH {
        let wanted =
            scanned_messages.iter().filter(|it| it.message.is_none() && it.home == Some(log));
        let bytes = wanted.clone().map(|it| it.size + Memory::overhead(1)).sum();
        let seqs: Vec<_> = wanted.map(|scanned| scanned.seq).collect();
        if !seqs.is_empty() {
            let permit = room_to_read(router, bytes).await?;
            read.extend(disk.peek(queue.id, Fetch { log, seqs, permit }).await);
        }
    }
    scanned_messages.retain_mut(|scanned| {
        scanned.message = scanned.message.take().or_else(|| read.remove(&scanned.seq));
        scanned.message.is_some()
    });
    Ok(scanned_messages)
}

async fn room_to_read(router: &Router, bytes: usize) -> Result<Arc<MemoryPermit>, Refusal> {
    let began = Instant::now();
    loop {
        if let Some(permit) = router.memory.reserve_to_deliver(bytes, began.elapsed()) {
            return Ok(permit);
        } else if began.elapsed() >= router.settings.send_wait {
            let cause = router.resources.describe(ResourceAlarm::Memory);
            let reason = format!("there is no room to read messages into: {cause}");
            return Err(Condition::LimitExceeded.because(reason));
        }
        tokio::time::sleep(ASK_AGAIN).await;
    }
}
