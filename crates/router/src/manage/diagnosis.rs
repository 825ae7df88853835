//! Why messages are stuck, and what the user could do about it.

use super::sampler::look;
use super::scan::read_back;
use ferrymq_jms::Refusal;

use super::{BrowsedMessage, ConsumerView, Manager, QueueRef, Sort};
use crate::queue::{BlockedReason, Cursor, ScanLimit, Stage};
use ferrymq_auth::Permission;
use ferrymq_store::Seq;
use ferrymq_system::clock;

/// A diagnosis is asked for again and again, so it reads no larger message from disk.
const WORTH_READING: usize = 256 << 10;

impl Manager {
    /// Whether the user has that permission on a queue that exists.
    pub async fn may(&self, permission: Permission, on: &QueueRef) -> bool {
        self.open(on, Some(permission)).await.is_ok()
    }

    /// What each of these messages of a queue is waiting for.
    pub async fn blocked_reasons(
        &self,
        which: &QueueRef,
        found: &[BrowsedMessage],
    ) -> Result<Vec<BlockedReason>, Refusal> {
        let (queue, now) = (self.open(which, Some(Permission::Consume)).await?, clock::now());
        let of = |it: &BrowsedMessage| {
            queue.lock().blocked_reason(it.at, it.attempts, Some(&it.message), now)
        };
        Ok(found.iter().map(of).collect())
    }

    /// What the first message at each stage is waiting for, from the ready to the unacknowledged.
    pub async fn diagnose(&self, which: &QueueRef) -> Result<Vec<(Stage, BlockedReason)>, Refusal> {
        let (queue, mut obstacles) = (self.open(which, None).await?, Vec::new());
        for stage in [Stage::Ready, Stage::Delayed, Stage::Unacknowledged] {
            let reach = ScanLimit { messages: 1, bytes: 0, end: Seq::MAX, last_stage: stage };
            let (mut first, _) = queue.lock().scan(Cursor::start_of(stage), reach);
            if stage == Stage::Ready && first.iter().all(|it| it.size <= WORTH_READING) {
                first = read_back(&self.router, &queue, first).await?;
            }
            obstacles.extend(first.first().map(|it| {
                (
                    stage,
                    queue.lock().blocked_reason(
                        it.at,
                        it.attempts,
                        it.message.as_ref(),
                        clock::now(),
                    ),
                )
            }));
        }
        Ok(obstacles)
    }

    /// The first `most` consumers of one connection. For administrators.
    pub async fn consumers_on(
        &self,
        connection: u64,
        most: usize,
    ) -> Result<Vec<ConsumerView>, Refusal> {
        self.require_admin()?;
        let census = look(&self.router).await;
        let consumed = [&census.queues, &census.subscriptions].into_iter().flat_map(|index| {
            let rows = index.keys(Sort::Consumers, false, "").map(|id| &census.rows[id]);
            rows.take_while(|row| row.figures.consumers > 0)
        });
        let consumers = consumed.flat_map(|row| {
            let all = row.queue.lock().consumer_figures().into_iter();
            all.filter(|it| it.connection == connection).map(|it| row.queue.consumer_view(it))
        });
        Ok(consumers.take(most).collect())
    }
}
