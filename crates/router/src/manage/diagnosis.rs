//! Finds out why messages are not being delivered.

use ferrymq_auth::Permission;
use ferrymq_jms::Refusal;
use ferrymq_store::Seq;
use ferrymq_system::clock;

use super::browse::BrowsedMessage;
use super::manager::{Manager, QueueRef};
use super::scan::load_messages;
use crate::queue::{BlockedReason, Cursor, ScanLimit, ScannedMessage, Stage};

/// The size of the largest message that a diagnosis reads from disk. The limit is low because a
/// diagnosis is polled.
const MAX_LOADED_BYTES: usize = 256 << 10;

impl Manager {
    /// Returns the reason why each of these browsed messages is waiting.
    pub async fn blocked_reasons(
        &self,
        queue_ref: &QueueRef,
        found: &[BrowsedMessage],
    ) -> Result<Vec<BlockedReason>, Refusal> {
        let (queue, now) =
            (self.find_authorized(queue_ref, Some(Permission::Consume)).await?, clock::now());
        let reason_for = |browsed: &BrowsedMessage| {
            queue.lock().blocked_reason(browsed.at, browsed.attempts, Some(&browsed.message), now)
        };
        Ok(found.iter().map(reason_for).collect())
    }

    /// Returns the reason why the first message in each state is waiting, in the order ready,
    /// delayed, unacknowledged.
    pub async fn diagnose(
        &self,
        queue_ref: &QueueRef,
    ) -> Result<Vec<(Stage, BlockedReason)>, Refusal> {
        let (queue, mut reasons) = (self.find_authorized(queue_ref, None).await?, Vec::new());
        for stage in [Stage::Ready, Stage::Delayed, Stage::Unacknowledged] {
            let limit = ScanLimit { messages: 1, bytes: 0, end: Seq::MAX, last_stage: stage };
            let (mut first, _) = queue.lock().scan(Cursor::start_of(stage), limit);
            if stage == Stage::Ready && first.iter().all(|scanned| scanned.size <= MAX_LOADED_BYTES)
            {
                first = load_messages(self.router(), &queue, first).await?;
            }
            if let Some(ScannedMessage { at, attempts, message, .. }) = first.first() {
                let reason =
                    queue.lock().blocked_reason(*at, *attempts, message.as_ref(), clock::now());
                reasons.push((stage, reason));
            }
        }
        Ok(reasons)
    }
}
