//! The router's side of the store: the journal, the scratch log beside it, and the free space.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use ferrymq_jms::Message;
use tokio::sync::oneshot;

use super::Router;
use super::effects::Effects;
use super::memory::MemoryPermit;
use super::queue::Queue;
use ferrymq_store::{self as store, Fetched, Journal, Position, QueueId, Seq, Writer};
use ferrymq_system::clock::{AtomicTime, MonotonicTime, Now};

/// How old our knowledge of the free space may be.
const SPACE_CHECK_EVERY: Duration = Duration::from_millis(10);

/// Where a message is on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Log {
    /// What must survive a restart.
    Journal,
    /// What is only too much for memory. It is never synced, so it delays no confirmation.
    Scratch,
}

pub(super) struct Disk {
    logs: [Journal<Reader>; 2],
    is_short: Box<dyn Fn(u64) -> bool + Send + Sync>,
    checked_at: AtomicTime,
}

/// Messages that a queue wants back, and the memory for them.
pub(super) struct Fetch {
    pub(super) log: Log,
    pub(super) seqs: Vec<Seq>,
    pub(super) permit: Arc<MemoryPermit>,
}

pub(super) struct Reader {
    recipient: Recipient,
    permit: Arc<MemoryPermit>,
}

enum Recipient {
    Queue(Arc<Queue>),
    /// Someone who only looks, so the queue goes on paging as its consumers need.
    Onlooker(oneshot::Sender<Vec<(Seq, Message)>>),
}

impl Log {
    pub(crate) const BOTH: [Self; 2] = [Self::Journal, Self::Scratch];

    /// Where a message goes when it goes to disk.
    pub(super) fn of(queue_is_durable: bool, persistent: bool) -> Self {
        if queue_is_durable && persistent { Self::Journal } else { Self::Scratch }
    }
}

impl Disk {
    pub(super) fn new(is_short: Box<dyn Fn(u64) -> bool + Send + Sync>) -> Self {
        Self { logs: [Journal::new(), Journal::new()], is_short, checked_at: AtomicTime::default() }
    }

    pub(super) fn has_less_than(&self, free_bytes: u64) -> bool {
        (self.is_short)(free_bytes)
    }

    pub(super) fn log(&self, log: Log) -> &Journal<Reader> {
        &self.logs[log as usize]
    }

    pub(super) fn fetch(&self, queue: &Arc<Queue>, Fetch { log, seqs, permit }: Fetch) {
        let recipient = Recipient::Queue(Arc::clone(queue));
        self.log(log).fetch(queue.id, seqs, Reader { recipient, permit });
    }

    /// Reads those of a queue's messages that are still there, without giving them to the queue.
    pub(super) async fn peek(&self, queue: QueueId, fetch: Fetch) -> Vec<(Seq, Message)> {
        let (Fetch { log, seqs, permit }, (sender, messages)) = (fetch, oneshot::channel());
        self.log(log).fetch(queue, seqs, Reader { recipient: Recipient::Onlooker(sender), permit });
        messages.await.unwrap_or_default()
    }
}

impl Router {
    /// Writes and reads one log on this thread, until [`Self::close_logs`] or a failure.
    pub fn run_log(&self, log: Log, writer: Writer) -> Result<(), store::Error> {
        let deliver = |reader, fetched| self.page_in(reader, fetched, Now::read());
        self.disk.as_ref().map_or(Ok(()), |disk| disk.log(log).run(writer, deliver))
    }

    pub fn close_logs(&self) {
        self.disk.iter().flat_map(|disk| &disk.logs).for_each(Journal::close);
    }

    /// Whether there is a disk, with space for more messages.
    pub(crate) fn has_disk_room(&self) -> bool {
        self.check_disk(Now::read().monotonic)
    }

    /// Whether `bytes` would leave twice the free space that persistent sends need.
    pub(crate) fn has_disk_to_spare(&self, bytes: u64) -> bool {
        let needed = self.settings.disk_free.saturating_mul(2).saturating_add(bytes);
        self.disk.as_ref().is_some_and(|disk| !disk.has_less_than(needed))
    }

    pub(super) fn check_disk(&self, now: MonotonicTime) -> bool {
        if let Some(disk) = &self.disk
            && now.since(disk.checked_at.get()) >= SPACE_CHECK_EVERY
        {
            disk.checked_at.set(now);
            self.memory.note_disk(disk.has_less_than(self.settings.disk_free));
        }
        self.memory.may_spill()
    }

    pub(super) fn durable(&self, log: Log) -> Position {
        self.disk.as_ref().map_or(0, |disk| disk.log(log).durable())
    }

    /// Returns once all that `effects` has staged is written, and durable if it is to be.
    pub(super) async fn written(&self, effects: &Effects) {
        let Some(disk) = &self.disk else { return };
        for log in Log::BOTH {
            let (journal, position) = (disk.log(log), effects.position(log));
            poll_fn(|context| {
                if position <= journal.durable() {
                    return Poll::Ready(());
                }
                journal.wake_at(position, context.waker());
                Poll::Pending
            })
            .await;
        }
    }

    pub(super) fn page_in(&self, Reader { recipient, permit }: Reader, fetched: Fetched, now: Now) {
        let revive = move |(seq, incoming, metadata)| {
            (seq, Message::new(incoming, metadata, permit.clone()))
        };
        let messages = fetched.into_iter().map(revive).collect();
        let queue = match recipient {
            Recipient::Queue(queue) => queue,
            Recipient::Onlooker(onlooker) => return drop(onlooker.send(messages)),
        };
        let effects = &mut Effects::new(now);
        self.update(&queue, effects, |state, effects| state.page_in(messages, effects));
        // Only now that its dead letters have moved, or those of the next fetch could overtake them.
        self.update(&queue, effects, |state, effects| state.end_fetch(effects));
    }
}
