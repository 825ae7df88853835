//! Updates the [`StatsCache`] once a second while statistics are being requested. When requests
//! stop, the sampler's task ends.

use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrymq_system::clock::Now;
use ferrymq_system::tasks;
use futures_util::future::join_all;
use tokio::sync::MutexGuard;

use super::history::IDLE_TIMEOUT;
use super::scan::load_messages;
use super::stats_cache::StatsCache;
use crate::disk::Log;
use crate::queue::{Queue, ScannedMessage};
use crate::router::Router;

const TICK: Duration = Duration::from_secs(1);

/// The number of changed queues above which a request does not update the cache, and gets the
/// figures of the last tick. It is also the number of queues that are read between yields, and the
/// number of oldest messages that one update reads from disk.
const BATCH_QUEUES: usize = 256;

/// How long an update waits for the disk when it reads the arrival times of oldest messages.
const ARRIVAL_READ_TIMEOUT: Duration = Duration::from_millis(250);

/// Returns the locked cache, with figures that are at most one tick old. Starts the sampler if it
/// is not running.
pub(super) async fn current_stats(router: &Arc<Router>) -> MutexGuard<'_, StatsCache> {
    let mut cache = router.stats_cache.lock().await;
    if cache.last_request.replace(Now::read().monotonic).is_none() {
        tasks::spawn(run_sampler(Arc::downgrade(router)));
        tick(router, &mut cache).await;
    } else if let Some(changed) = router.queue_changes.take(BATCH_QUEUES) {
        cache.apply_changes(changed);
        read_pending(router, &mut cache, None).await;
    }
    cache
}

async fn tick(router: &Router, cache: &mut StatsCache) {
    let now = Now::read();
    // A very short interval would turn a few messages into a huge rate.
    let elapsed = now.monotonic.since(cache.last_tick.monotonic).max(TICK / 2);
    cache.apply_changes(router.queue_changes.take(usize::MAX).unwrap_or_default());
    cache.begin_tick();
    read_pending(router, cache, Some(elapsed)).await;
    let journal = router.disk.stats(Log::Journal).unwrap_or_default();
    cache.end_tick(now, elapsed, journal, router.counts.published.get());
}

/// Reads the figures of every queue that has changed.
async fn read_pending(router: &Router, cache: &mut StatsCache, elapsed: Option<Duration>) {
    let mut undated = Vec::new();
    while let Some((_, queue)) = cache.pending.pop_first() {
        let oldest = cache.read(&queue, elapsed).filter(|_| undated.len() < BATCH_QUEUES);
        undated.extend(oldest.map(|oldest| (queue, oldest)));
        if cache.pending.len() % BATCH_QUEUES == BATCH_QUEUES - 1 {
            tokio::task::yield_now().await;
        }
    }
    if !undated.is_empty() {
        let queues: Vec<_> = undated.iter().map(|(queue, _)| Arc::clone(queue)).collect();
        let reads =
            undated.into_iter().map(|(queue, oldest)| read_arrival_time(router, queue, oldest));
        let _ = tokio::time::timeout(ARRIVAL_READ_TIMEOUT, join_all(reads)).await;
        queues.iter().for_each(|queue| _ = cache.read(queue, None));
    }
    cache.sum_topics();
    cache.update_permit();
}

/// Reads a queue's oldest message from disk, and tells the queue when it arrived.
async fn read_arrival_time(router: &Router, queue: Arc<Queue>, oldest: ScannedMessage) {
    for found in load_messages(router, &queue, vec![oldest]).await.unwrap_or_default() {
        if let Some(message) = found.message {
            queue.lock().set_oldest_arrival(found.seq, message.metadata().arrived);
        }
    }
}

async fn run_sampler(router: Weak<Router>) {
    loop {
        tokio::time::sleep(TICK).await;
        let Some(router) = router.upgrade() else { return };
        let mut cache = router.stats_cache.lock().await;
        if cache.last_request.is_none_or(|last| Now::read().monotonic.since(last) >= IDLE_TIMEOUT) {
            return cache.stop_sampling();
        }
        tick(&router, &mut cache).await;
    }
}
