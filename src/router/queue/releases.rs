//! Counts how often in a row consumers have released a message without failing it.
//!
//! A Qpid JMS listener that throws releases its message and is given the same message again at
//! once. The count lets the queue slow such a loop down with the retry delays.

use ferrymq_jms::ConsumerId;
use foldhash::HashMap;

use crate::store::Seq;

/// For each released message that is still in the queue, the last consumer that released it and the
/// number of releases.
#[derive(Default)]
pub(super) struct Releases(HashMap<Seq, (ConsumerId, u16)>);

impl Releases {
    /// Records a release and returns the new count. The count starts again if the previous consumer
    /// has left, because clients release their prefetched messages whenever they close a consumer.
    pub(super) fn record(
        &mut self,
        seq: Seq,
        consumer: ConsumerId,
        is_attached: impl FnOnce(ConsumerId) -> bool,
    ) -> u16 {
        let earlier = self.0.get(&seq).filter(|(previous, _)| is_attached(*previous));
        let count = earlier.map_or(1, |(_, count)| count.saturating_add(1));
        self.0.insert(seq, (consumer, count));
        count
    }

    pub(super) fn count(&self, seq: Seq) -> u16 {
        self.0.get(&seq).map_or(0, |(_, count)| *count)
    }

    #[inline]
    pub(super) fn forget(&mut self, seq: Seq) {
        if !self.0.is_empty() {
            self.0.remove(&seq);
        }
    }
}
