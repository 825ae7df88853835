//! The router's side of the store: staging records in the two logs, and waiting for them.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use ferrymq_store::{Journal, JournalContext, JournalStats, Position, Quarantine, ReadCompletion};
use tokio::sync::mpsc::UnboundedSender;

use crate::effects::Effects;
use crate::reads::ReadRequest;
use crate::resources::Resources;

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
    quarantine: Option<Arc<Quarantine>>,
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
    /// Creates the logs, if the broker has a disk. They send what they read to `completions`.
    pub(crate) fn new(
        resources: &Resources,
        completions: &UnboundedSender<ReadCompletion<ReadRequest>>,
    ) -> Self {
        let quarantine = resources
            .disks()
            .map(|disks| Quarantine::open(&disks.directory, Arc::clone(&disks.local)));
        let open = |log| {
            let context = JournalContext {
                space: Arc::clone(resources.space(log)?),
                write_buffer: Arc::clone(resources.write_buffer(log)),
                metadata: Arc::clone(resources.metadata()),
                quarantine: quarantine.clone()?,
                completions: completions.clone(),
            };
            Some(Journal::new(resources.batch_size(), context))
        };
        Self { logs: open(Log::Journal).zip(open(Log::Scratch)).map(Into::into), quarantine }
    }

    #[inline]
    pub(crate) fn exists(&self) -> bool {
        self.logs.is_some()
    }

    #[inline]
    pub(crate) fn log(&self, log: Log) -> Option<&Journal<ReadRequest>> {
        self.logs.as_ref().map(|logs| &logs[log as usize])
    }

    pub(crate) fn quarantine(&self) -> Option<&Quarantine> {
        self.quarantine.as_deref()
    }

    /// Hands the unstaged records to the logs. Those of one log are written atomically.
    #[inline]
    pub(crate) fn stage(&self, effects: &mut Effects) {
        let Some(logs) = &self.logs else { return };
        for (log, journal) in Log::BOTH.into_iter().zip(logs) {
            effects.stage_with(log, |records, size| journal.stage(records, size));
        }
    }

    /// Encodes staged records on this thread while a log is busy. The caller must hold no lock.
    #[inline]
    pub(crate) fn encode_ahead(&self, log: Log) {
        self.log(log).inspect(|journal| journal.encode_ahead());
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

    pub(crate) fn stats(&self, log: Log) -> Option<JournalStats> {
        self.log(log).map(Journal::log_stats)
    }

    pub(crate) fn close(&self) {
        self.logs.iter().flatten().for_each(Journal::close);
    }
}
