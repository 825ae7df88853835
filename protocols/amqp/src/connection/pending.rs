//! Deliveries whose consumer has given an outcome and waits for the broker to settle them.

use std::collections::BTreeMap;

use ferrymq_jms::heap::{self, HeapSize};
use ferrymq_jms::{Tag, TransactionId};

use crate::transport::{LinkId, SentDeliveries};

/// Consumers get no more deliveries while this many outcomes wait for the disk.
const MAX_AWAITING_DISK: usize = 16_384;

/// The deliveries with an outcome that is not yet settled. A peer may repeat a disposition as often
/// as it likes, and this set ensures that each delivery is recorded only once.
#[derive(Debug, Default)]
pub(super) struct PendingOutcomes {
    /// Disjoint runs by link and first tag, each with its end and its transaction, if it has one.
    runs: BTreeMap<(LinkId, Tag), (Tag, Option<TransactionId>)>,
    /// How many of the runs have no transaction, and so wait only for the disk.
    awaiting_disk: usize,
}

/// How the deliveries of a disposition relate to the outcomes that are pending.
#[derive(Debug, Default)]
pub(super) struct Comparison {
    /// The deliveries that have no pending outcome.
    pub(super) new: Vec<SentDeliveries>,
    /// Whether any has an outcome that is pending outside the disposition's transaction.
    pub(super) conflicts: bool,
}

impl HeapSize for PendingOutcomes {
    #[inline]
    fn heap_size(&self) -> usize {
        heap::btree::<((LinkId, Tag), (Tag, Option<TransactionId>))>(self.runs.len())
    }
}

impl PendingOutcomes {
    pub(super) fn compare(
        &self,
        sent: &SentDeliveries,
        transaction: Option<TransactionId>,
    ) -> Comparison {
        let (link, tags) = (sent.link, &sent.tags);
        let before = self.runs.range((link, 0)..(link, tags.start)).next_back();
        let straddling = before.filter(|(_, (end, _))| *end > tags.start);
        let within = self.runs.range((link, tags.start)..(link, tags.end));
        let (mut comparison, mut from) = (Comparison::default(), tags.start);
        for (&(_, start), &(end, owner)) in straddling.into_iter().chain(within) {
            comparison.new.extend((from < start).then(|| sent.part(from..start)));
            comparison.conflicts |= owner != transaction;
            from = end;
        }
        comparison.new.extend((from < tags.end).then(|| sent.part(from..tags.end)));
        comparison
    }

    /// Adds a run that [`Self::compare`] reported as new.
    pub(super) fn insert(&mut self, sent: &SentDeliveries, transaction: Option<TransactionId>) {
        self.runs.insert((sent.link, sent.tags.start), (sent.tags.end, transaction));
        self.awaiting_disk += usize::from(transaction.is_none());
    }

    /// Removes a run that was inserted.
    pub(super) fn remove(&mut self, sent: &SentDeliveries) {
        if let Some((_, None)) = self.runs.remove(&(sent.link, sent.tags.start)) {
            self.awaiting_disk -= 1;
        }
    }

    /// Returns whether deliveries must pause. The router no longer counts a delivery whose outcome
    /// waits for the disk, so nothing else limits how many of them a consumer can accumulate.
    pub(super) fn is_full(&self) -> bool {
        self.awaiting_disk >= MAX_AWAITING_DISK
    }
}
