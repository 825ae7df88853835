//! Records the hour of history, whether or not anyone reads it, and answers requests for histories.

use ferrymq_jms::Refusal;
use ferrymq_system::clock::Now;

use super::history::HistoryPoint;
use super::hour_history::{INTERVAL, IntervalReport};
use super::manager::{Manager, QueueRef};
use super::sampler::current_stats;
use crate::queue::traffic::Activity;
use crate::router::Router;

/// The number of queues that are sampled between yields.
const BATCH_QUEUES: usize = 256;

/// How far back a history goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HistorySpan {
    /// One point for each second, for up to five minutes. The points are recorded only while they
    /// are being requested.
    #[default]
    Recent,
    /// One point for every ten seconds of the last hour.
    Hour,
}

impl Manager {
    /// Returns the history of one queue or, for a monitor, of the whole broker, oldest first.
    pub async fn history(
        &self,
        of: Option<&QueueRef>,
        span: HistorySpan,
    ) -> Result<Vec<HistoryPoint>, Refusal> {
        let queue = match of {
            Some(queue_ref) => Some(self.find_authorized(queue_ref, None).await?),
            None => self.user().require_monitor().map(|()| None)?,
        };
        let (router, now) = (self.router(), Now::read());
        Ok(match (span, queue) {
            (HistorySpan::Recent, None) => current_stats(router).await.broker_history(),
            (HistorySpan::Recent, Some(queue)) => {
                current_stats(router).await.queue_history(queue.id, now)
            }
            (HistorySpan::Hour, None) => router.hour_history.lock().of_broker(now),
            (HistorySpan::Hour, Some(queue)) => {
                let steady = queue.lock().steady_depth();
                router.hour_history.lock().of_queue(queue.id, steady, now)
            }
        })
    }
}

/// Samples the queues that have changed at the end of each interval. It never returns.
pub(crate) async fn record_history(router: &Router) {
    let mut published_before = 0;
    loop {
        let (interval, end) = (router.hour_history.lock().current(), Now::read().monotonic);
        let Activity { changed, closed, closed_total } = router.queue_changes.unsampled.take();
        let published = router.counts.published.get();
        let published = published - std::mem::replace(&mut published_before, published);
        let mut report =
            IntervalReport { total: closed_total, published, samples: Vec::new(), closed };
        for (count, queue) in (1..).zip(changed.into_values()) {
            let sample = queue.lock().sample_traffic(interval);
            sample.inspect(|sample| report.add(queue.id, *sample, queue.is_retention()));
            if count % BATCH_QUEUES == 0 {
                tokio::task::yield_now().await;
            }
        }
        router.hour_history.lock().record(report, end);
        tokio::time::sleep(INTERVAL.saturating_sub(Now::read().monotonic.since(end))).await;
    }
}
