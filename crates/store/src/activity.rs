//! What a log has been doing, for those who watch the broker.

use std::time::Duration;

/// Noted once for each batch.
#[derive(Clone, Debug, Default)]
pub struct JournalStats {
    /// How many batches became durable within each of [`Self::BOUNDS`] and no earlier one, and
    /// last how many took longer.
    pub syncs: [u64; Self::BOUNDS.len() + 1],
    /// How long they all took.
    pub sync_time: Duration,
    /// The size of all segments.
    pub bytes: u64,
}

impl JournalStats {
    /// In seconds.
    pub const BOUNDS: [f64; 13] =
        [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0];

    pub fn sync_count(&self) -> u64 {
        self.syncs.iter().sum()
    }

    pub(super) fn note_sync(&mut self, took: Duration) {
        self.syncs[Self::BOUNDS.partition_point(|bound| *bound < took.as_secs_f64())] += 1;
        self.sync_time += took;
    }
}
