//! Decides when to take a snapshot and how much of the Raft log to keep.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::local::Local;
use crate::node::Node;
use crate::peers::Headroom;
use crate::types::{Metrics, Raft};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A removed segment frees its space with the next snapshot, which is taken at least this soon.
const REMOVAL_DELAY: Duration = Duration::from_secs(5);

/// When disk space is low, the log's sizes are this many times smaller.
const LOW_SPACE_DIVISOR: u64 = 16;

/// Measures the disk, and keeps the log and the copy small. This never returns.
pub(crate) async fn run(node: &Node, raft: &Raft) {
    let (local, mut checked_at) = (&node.local, Instant::now());
    loop {
        sleep(CHECK_INTERVAL).await;
        let (host, applied) = (Arc::clone(&local.host), local.copy.contents().manifest.applied);
        let Ok(headroom) = local.host.blocking(move || Ok(host.headroom())).await else { continue };
        *local.headroom.lock() = Headroom { bytes: headroom, applied };
        let is_low = headroom < 2 * local.sizes.max_retained;
        local.log.set_low_on_space(is_low);
        let Some(metrics) = node.metrics() else { continue };
        let divisor = if is_low { LOW_SPACE_DIVISOR } else { 1 };
        let has_grown = local.log.index().size_after(metrics.snapshot)
            >= local.sizes.snapshot_interval / divisor;
        let is_due = is_low || checked_at.elapsed() >= REMOVAL_DELAY;
        checked_at = if is_due { Instant::now() } else { checked_at };
        if has_grown || is_due && local.copy.needs_snapshot_to_free_space().await.unwrap_or(false) {
            let _ = raft.trigger().snapshot().await;
        }
        if let Some(index) = purge_point(local, &metrics, divisor) {
            local.purge_to.fetch_max(index, Ordering::Relaxed);
            let _ = raft.trigger().purge_log(index).await;
        }
    }
}

/// Returns the index up to which to purge the log, if that frees enough to be worth a write.
fn purge_point(local: &Local, metrics: &Metrics, divisor: u64) -> Option<u64> {
    let (index, sizes) = (local.log.index(), local.sizes);
    let followers = metrics.replication.iter().flat_map(|replication| replication.values());
    let lag = followers.map(|matched| index.size_after(*matched)).max().unwrap_or(0);
    let kept = (lag + sizes.min_retained / divisor).min(sizes.max_retained / divisor);
    let freed = |kept: u64| index.size_after(metrics.purged).saturating_sub(kept);
    let is_worthwhile =
        freed(kept.max(index.size_after(metrics.snapshot))) >= sizes.log_segment / divisor / 2;
    let last = is_worthwhile.then(|| index.last_followed_by(kept))??;
    Some(last.index.min(metrics.snapshot?.index))
}
