//! Counts how often in a row consumers have released a message without failing it.
//!
//! A Qpid JMS listener that throws releases its message and is given the same message again at
//! once. The count lets the queue slow such a loop down with the retry delays.

use ferrymq_jms::ConsumerId;
use ferrymq_store::Seq;
use foldhash::HashMap;

use super::table_size;

#[derive(Default)]
pub(super) struct Releases {
    /// Has an entry for each released message that is still in the queue.
    last: HashMap<Seq, Release>,
    /// The number of deliveries that consumers have accepted, failed or rejected.
    progress: u64,
}

struct Release {
    consumer: ConsumerId,
    /// The value of [`Releases::progress`] at the time.
    progress: u64,
    count: u16,
}

impl Releases {
    #[inline]
    pub(super) fn heap_size(&self) -> usize {
        table_size(&self.last)
    }

    /// Records a release and returns the new count.
    ///
    /// Clients release all their prefetched messages when they close a consumer, and Qpid JMS does
    /// so at every rollback. Neither is a loop, so the count starts again if the previous consumer
    /// has left, or if any other delivery has been processed since the previous release.
    pub(super) fn record(
        &mut self,
        seq: Seq,
        consumer: ConsumerId,
        is_attached: impl FnOnce(ConsumerId) -> bool,
    ) -> u16 {
        let progress = self.progress;
        let previous = self.last.get(&seq).filter(|previous| previous.progress == progress);
        let previous = previous.filter(|previous| is_attached(previous.consumer));
        let count = previous.map_or(1, |previous| previous.count.saturating_add(1));
        self.last.insert(seq, Release { consumer, progress, count });
        count
    }

    #[inline]
    pub(super) fn record_progress(&mut self) {
        self.progress += 1;
    }

    pub(super) fn count(&self, seq: Seq) -> u16 {
        self.last.get(&seq).map_or(0, |release| release.count)
    }

    #[inline]
    pub(super) fn forget(&mut self, seq: Seq) {
        if !self.last.is_empty() {
            self.last.remove(&seq);
            if self.last.is_empty() {
                self.last.shrink_to_fit();
            }
        }
    }
}
