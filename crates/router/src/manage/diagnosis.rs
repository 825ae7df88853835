//! Finds out why messages are not being delivered.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_auth::Permission;
use ferrymq_jms::Refusal;
use ferrymq_store::Seq;
use ferrymq_system::clock;
use tokio::time::timeout;

use super::browse::BrowsedMessage;
use super::manager::{Manager, QueueRef};
use super::scan::load_messages;
use crate::queue::{BlockedReason, Cursor, Queue, ScanLimit, ScannedMessage, Stage};
use crate::router::Router;

/// How long a diagnosis waits for memory and for the disk.
const READ_TIMEOUT: Duration = Duration::from_millis(500);

/// How many restored messages one check of arrival times reads.
const CHECKED_MESSAGES: usize = 2048;

/// What the diagnoses for one page may still read from disk. It is little, because pages are polled.
pub struct ReadAllowance {
    bytes: usize,
}

impl Default for ReadAllowance {
    fn default() -> Self {
        Self { bytes: 4 << 20 }
    }
}

impl ReadAllowance {
    /// Returns those of these messages that are in memory or that the allowance lets be read. Returns
    /// `None` if they cannot be read now, after which nothing more is tried.
    async fn load(
        &mut self,
        router: &Router,
        queue: &Arc<Queue>,
        mut messages: Vec<ScannedMessage>,
    ) -> Option<Vec<ScannedMessage>> {
        messages.retain(|scanned| {
            let rest = self.bytes.checked_sub(scanned.size);
            scanned.message.is_some() || rest.map(|rest| self.bytes = rest).is_some()
        });
        let loaded = timeout(READ_TIMEOUT, load_messages(router, queue, messages)).await;
        let loaded = loaded.ok().and_then(Result::ok);
        if loaded.is_none() {
            self.bytes = 0;
        }
        loaded
    }
}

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
        allowance: &mut ReadAllowance,
    ) -> Result<Vec<(Stage, BlockedReason)>, Refusal> {
        let (queue, mut reasons) = (self.find_authorized(queue_ref, None).await?, Vec::new());
        for stage in [Stage::Ready, Stage::Delayed, Stage::Unacknowledged] {
            let limit = ScanLimit { messages: 1, bytes: 0, end: Seq::MAX, last_stage: stage };
            let (mut first, _) = queue.lock().scan(Cursor::start_of(stage), limit);
            let Some(&ScannedMessage { at, attempts, .. }) = first.first() else { continue };
            if stage == Stage::Ready && queue.lock().has_consumers() {
                first = allowance.load(self.router(), &queue, first).await.unwrap_or_default();
            }
            let message = first.first().and_then(|first| first.message.as_ref());
            let reason = queue.lock().blocked_reason(at, attempts, message, clock::now());
            reasons.push((stage, reason));
        }
        Ok(reasons)
    }

    /// Reads some more of the messages that a queue had when the broker started, because one that was
    /// moved there may be older than the first. Returns whether all have now been read.
    pub async fn check_arrivals(&self, queue_ref: &QueueRef) -> Result<bool, Refusal> {
        let (queue, mut allowance) =
            (self.find_authorized(queue_ref, None).await?, ReadAllowance::default());
        let bytes = allowance.bytes.min(self.router().memory().limit() / 16);
        let unchecked = queue.lock().unchecked_arrivals(CHECKED_MESSAGES, bytes);
        let Some((unchecked, next)) = unchecked.filter(|_| !queue.is_retention()) else {
            return Ok(true);
        };
        let read = allowance.load(self.router(), &queue, unchecked).await;
        read.iter().for_each(|read| queue.lock().record_checked(read, next));
        Ok(read.is_some() && next.is_none())
    }
}
