//! Records the hour of history, whether or not anyone reads it, and answers requests for histories.

use ferrymq_jms::Refusal;
use ferrymq_system::clock::{MonotonicTime, Now};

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

/// Ends an interval every [`INTERVAL`]. It never returns.
pub(crate) async fn record_history(router: &Router) {
    let mut published = 0;
    loop {
        let end = Now::read().monotonic;
        end_interval(router, end, &mut published).await;
        tokio::time::sleep(INTERVAL.saturating_sub(Now::read().monotonic.since(end))).await;
    }
}

/// Samples the queues that have changed. `published` is the broker's count at the previous call.
async fn end_interval(router: &Router, end: MonotonicTime, published: &mut u64) {
    let interval = router.hour_history.lock().current();
    let Activity { changed, closed, closed_total } = router.queue_changes.unsampled.take();
    let before = std::mem::replace(published, router.counts.published.get());
    let published = *published - before;
    let mut report = IntervalReport { total: closed_total, published, samples: Vec::new(), closed };
    for (count, queue) in (1..).zip(changed.into_values()) {
        let sample = queue.lock().sample_traffic(interval);
        sample.inspect(|sample| report.add(queue.id, *sample, queue.is_retention()));
        if count % BATCH_QUEUES == 0 {
            tokio::task::yield_now().await;
        }
    }
    router.hour_history.lock().record(report, end);
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ferrymq_auth::User;
    use ferrymq_jms::{Broker, Formats, Kind};

    use super::*;
    use crate::{ClientSession, Principal, Settings};

    fn send(manager: &Manager, queue: &str) {
        let now = Now::read();
        let mut session = ClientSession::new(Arc::clone(manager.router()), Principal::Broker, now);
        let frame = "SEND\ndestination:q\n\nx\0".into();
        let incoming = ferrymq_stomp::read_send(frame, &manager.limits(), now.wall).unwrap();
        session.send(&manager.address(Kind::Queue, queue).unwrap(), incoming, None);
        session.flush();
    }

    #[tokio::test]
    async fn the_total_follows_deleted_queues_and_idle_queues_are_not_visited() {
        let settings = Settings::for_tests(Formats(&ferrymq_stomp::FORMATS));
        let router = Arc::new(Router::in_memory(settings, Now::read()));
        let (manager, published) = (Manager::new(Arc::clone(&router), User::anyone()), &mut 0);
        let start = Now::read().monotonic;

        ["kept", "deleted", "deleted"].into_iter().for_each(|queue| send(&manager, queue));
        end_interval(&router, start, published).await;
        send(&manager, "brief");
        for name in ["brief", "deleted"] {
            manager.delete(&QueueRef::Queue(name.into())).await.unwrap();
        }
        end_interval(&router, start + INTERVAL, published).await;

        let points = manager.history(None, HistorySpan::Hour).await.unwrap();
        let [first, second] = points[..] else { panic!("{points:?}") };
        assert_eq!((first.messages, second.messages), (3, 1));
        assert_eq!((second.rates.enqueued, second.published), (0.1, Some(0.1)));
        assert!(router.queue_changes.unsampled.take().changed.is_empty());
    }
}
