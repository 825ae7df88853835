//! The statistics of a log, for metrics and the console.

use std::time::Duration;

/// The sync times and the size of a log. The writer updates them once for each batch.
#[derive(Clone, Debug, Default)]
pub struct JournalStats {
    /// A histogram of the time that batches took to become durable. It has one bucket for each of
    /// [`Self::BOUNDS`] and a last one for slower batches. The buckets are not cumulative.
    pub syncs: [u64; Self::BOUNDS.len() + 1],
    /// The total time that all batches took to become durable.
    pub sync_time: Duration,
    /// The total size of all segments.
    pub bytes: u64,
}

impl JournalStats {
    /// The upper bounds of the histogram's buckets, in seconds.
    pub const BOUNDS: [f64; 13] =
        [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0];

    /// Returns the number of batches that have been synced.
    pub fn sync_count(&self) -> u64 {
        self.syncs.iter().sum()
    }

    pub(super) fn record_sync(&mut self, took: Duration) {
        self.syncs[Self::BOUNDS.partition_point(|bound| *bound < took.as_secs_f64())] += 1;
        self.sync_time += took;
    }
}
