//! The router's side of the store: staging records in the two logs, and reading messages back.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use ferrymq_jms::Message;
use ferrymq_store::{Error, Fetched, Journal, JournalStats, Position, QueueId, Seq, Writer};
use ferrymq_system::clock::Now;
use tokio::sync::oneshot;

use crate::Router;
use crate::effects::Effects;
use crate::memory::MemoryPermit;
use crate::queue::Queue;

/// One of the two logs in which a message can be on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Log {
    /// The journal holds everything that must survive a restart.
    Journal,
    /// The scratch log holds other messages that do not fit in memory. It is never synced, so it
    /// delays no confirmation.
    Scratch,
}

/// The journal and the scratch log. An in-memory broker has neither, and all calls then do nothing.
pub(crate) struct Disk {
    logs: Option<[Journal<ReadRequest>; 2]>,
}

/// The messages that a queue wants read back from disk, with the memory reserved for them.
pub(crate) struct Fetch {
    pub(crate) log: Log,
    pub(crate) seqs: Vec<Seq>,
    pub(crate) permit: Arc<MemoryPermit>,
}

/// Travels with a [`Fetch`] through a log's thread, and says who gets the messages.
pub(crate) struct ReadRequest {
    reader: Reader,
    permit: Arc<MemoryPermit>,
}

enum Reader {
    Queue(Arc<Queue>),
    /// An operator's request, which reads messages without paging them into their queue.
    Browser(oneshot::Sender<Vec<(Seq, Message)>>),
}

impl Log {
    /// Both logs, in the order of their discriminants.
    pub const BOTH: [Self; 2] = [Self::Journal, Self::Scratch];

    /// Returns the log that holds a message when it is on disk.
    pub(crate) fn of(queue_is_durable: bool, persistent: bool) -> Self {
        if queue_is_durable && persistent { Self::Journal } else { Self::Scratch }
    }
}

impl Disk {
    pub(crate) fn new(exists: bool) -> Self {
        Self { logs: exists.then(|| [Journal::new(), Journal::new()]) }
    }

    #[inline]
    pub(crate) fn exists(&self) -> bool {
        self.logs.is_some()
    }

    #[inline]
    pub(crate) fn log(&self, log: Log) -> Option<&Journal<ReadRequest>> {
        self.logs.as_ref().map(|logs| &logs[log as usize])
    }

    /// Hands the unstaged records to the logs' threads. Those of one log are written atomically.
    #[inline]
    pub(crate) fn stage(&self, effects: &mut Effects) {
        let Some(logs) = &self.logs else { return };
        for (log, journal) in Log::BOTH.into_iter().zip(logs) {
            effects.stage_with(log, |records| journal.stage(records));
        }
    }

    /// Returns the position up to which a log is written and, for the journal, synced.
    #[inline]
    pub(crate) fn durable(&self, log: Log) -> Position {
        self.log(log).map_or(0, Journal::durable)
    }

    /// Wakes `waker` when a log has reached `position`.
    pub(crate) fn wake_at(&self, log: Log, position: Position, waker: &Waker) {
        self.log(log).inspect(|journal| journal.wake_at(position, waker));
    }

    /// Returns once everything that `effects` has staged is durable.
    pub(crate) async fn written(&self, effects: &Effects) {
        for log in Log::BOTH {
            let position = effects.position(log);
            poll_fn(|task| {
                if position <= self.durable(log) {
                    return Poll::Ready(());
                }
                self.wake_at(log, position, task.waker());
                Poll::Pending
            })
            .await;
        }
    }

    /// Starts reading messages back into their queue.
    pub(crate) fn fetch(&self, queue: &Arc<Queue>, fetch: Fetch) {
        self.read(queue.id, fetch, Reader::Queue(Arc::clone(queue)));
    }

    /// Reads those of a queue's messages that are still stored, without giving them to the queue.
    pub(crate) async fn peek(&self, queue: QueueId, fetch: Fetch) -> Vec<(Seq, Message)> {
        let (sender, messages) = oneshot::channel();
        self.read(queue, fetch, Reader::Browser(sender));
        messages.await.unwrap_or_default()
    }

    pub(crate) fn stats(&self, log: Log) -> Option<JournalStats> {
        self.log(log).map(Journal::log_stats)
    }

    /// Runs a log on the calling thread, and calls `complete` with the result of each read.
    pub(crate) fn run(
        &self,
        log: Log,
        writer: Writer,
        complete: impl Fn(ReadRequest, Fetched),
    ) -> Result<(), Error> {
        self.log(log).map_or(Ok(()), |journal| journal.run(writer, complete))
    }

    pub(crate) fn close(&self) {
        self.logs.iter().flatten().for_each(Journal::close);
    }

    fn read(&self, queue: QueueId, Fetch { log, seqs, permit }: Fetch, reader: Reader) {
        if let Some(journal) = self.log(log) {
            journal.fetch(queue, seqs, ReadRequest { reader, permit });
        }
    }
}

impl ReadRequest {
    /// Gives the messages that were read to the queue or the browser that asked for them.
    pub(crate) fn complete(self, router: &Router, fetched: Fetched, now: Now) {
        let Self { reader, permit } = self;
        let messages = fetched
            .into_iter()
            .map(move |(seq, incoming, metadata)| {
                (seq, Message::new(incoming, metadata, permit.clone()))
            })
            .collect();
        let queue = match reader {
            Reader::Queue(queue) => queue,
            Reader::Browser(browser) => return drop(browser.send(messages)),
        };
        let effects = &mut Effects::new(now);
        router.update(&queue, effects, |state, effects| state.page_in(messages, effects));
        // The fetch ends in a second change, after the dead letters of the first have moved.
        // Otherwise the dead letters of the next fetch could overtake them.
        router.update(&queue, effects, |state, effects| state.end_fetch(effects));
    }
}
