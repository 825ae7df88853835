//! Keeps the census up to date while somebody is looking, and does nothing otherwise.

use super::scan::read_back;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::MutexGuard;

use super::census::{ATTENTION, StatsCache};
use crate::Router;
use crate::disk::Log;
use crate::queue::{Queue, ScannedMessage};
use ferrymq_system::clock::Now;
use ferrymq_system::tasks;

const TICK: Duration = Duration::from_secs(1);

/// With more changed queues than this, a look gets the figures of the last tick. It is also how many
/// are read between yields, and how many oldest messages one update reads from disk.
const FEW: usize = 256;

/// How long an update waits for the disk to tell the age of oldest messages.
const DATING_WAIT: Duration = Duration::from_millis(250);

/// The census, no more than a tick old.
pub(super) async fn look(router: &Arc<Router>) -> MutexGuard<'_, StatsCache> {
    let mut census = router.census.lock().await;
    if census.last_look.replace(Now::read().monotonic).is_none() {
        tasks::spawn(sample(Arc::downgrade(router)));
        tick(router, &mut census).await;
    } else if let Some(news) = router.changes.take(FEW) {
        census.take_in(news);
        read_pending(router, &mut census, None).await;
    }
    census
}

async fn tick(router: &Router, census: &mut StatsCache) {
    let now = Now::read();
    // A sliver of time would turn a few messages into a great rate.
    let elapsed = now.monotonic.since(census.last_tick.monotonic).max(TICK / 2);
    census.take_in(router.changes.take(usize::MAX).unwrap_or_default());
    census.begin_tick();
    read_pending(router, census, Some(elapsed)).await;
    census.end_tick(now, elapsed, router.disk.stats(Log::Journal).unwrap_or_default());
}

async fn read_pending(router: &Router, census: &mut StatsCache, elapsed: Option<Duration>) {
    let mut undated = Vec::new();
    while let Some((_, queue)) = census.pending.pop_first() {
        let oldest = census.read(&queue, elapsed).filter(|_| undated.len() < FEW);
        undated.extend(oldest.map(|oldest| (queue, oldest)));
        if census.pending.len() % FEW == FEW - 1 {
            tokio::task::yield_now().await;
        }
    }
    if !undated.is_empty() {
        let queues: Vec<_> = undated.iter().map(|(queue, _)| Arc::clone(queue)).collect();
        let dating = undated.into_iter().map(|(queue, oldest)| date(router, queue, oldest));
        let _ = tokio::time::timeout(DATING_WAIT, join_all(dating)).await;
        queues.iter().for_each(|queue| _ = census.read(queue, None));
    }
    census.sum_topics();
}

async fn date(router: &Router, queue: Arc<Queue>, oldest: ScannedMessage) {
    for found in read_back(router, &queue, vec![oldest]).await.unwrap_or_default() {
        if let Some(message) = found.message {
            queue.lock().date(found.seq, message.metadata().arrived);
        }
    }
}

async fn sample(router: Weak<Router>) {
    loop {
        tokio::time::sleep(TICK).await;
        let Some(router) = router.upgrade() else { return };
        let mut census = router.census.lock().await;
        if census.last_look.is_none_or(|look| Now::read().monotonic.since(look) >= ATTENTION) {
            return census.rest();
        }
        tick(&router, &mut census).await;
    }
}
