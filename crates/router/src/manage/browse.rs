//! Reads the messages of a queue without consuming them.

use ferrymq_auth::Permission;
use ferrymq_jms::{Condition, Message, MessageId, Refusal};
use ferrymq_store::DeliveryCounts;

use super::manager::{Manager, QueueRef};
use super::scan::{Scan, Selection};
use crate::queue::{Cursor, ScannedMessage};

/// A page ends early once the scan has examined this many messages, or this many bytes.
const MAX_EXAMINED: usize = 20_000;
const MAX_EXAMINED_BYTES: usize = 32 << 20;

/// A page is full once it has this many messages, or this many bytes.
const MAX_PAGE: usize = 1000;
const MAX_PAGE_BYTES: usize = 8 << 20;

/// A message that was found in a queue.
pub struct BrowsedMessage {
    /// The message.
    pub message: Message,
    /// The position of the message, which also gives its state.
    pub at: Cursor,
    /// The message's counts of redeliveries and failures.
    pub attempts: DeliveryCounts,
}

/// A page of messages. With a search, a page can be empty although more pages follow.
pub struct BrowsePage {
    /// The messages that were selected.
    pub found: Vec<BrowsedMessage>,
    /// The number of messages that were examined for this page.
    pub examined: usize,
    /// The cursor at which the next page starts, if there is one.
    pub next: Option<Cursor>,
}

impl Manager {
    /// Returns at most `limit` messages. Unacknowledged messages come first, then delayed messages
    /// by their due time, then ready messages in delivery order.
    pub async fn browse(
        &self,
        queue_ref: &QueueRef,
        selection: &Selection,
        limit: usize,
    ) -> Result<BrowsePage, Refusal> {
        let queue = self.find_authorized(queue_ref, Some(Permission::Consume)).await?;
        let (memory, limit) = (self.router().memory(), limit.clamp(1, MAX_PAGE));
        let mut scan = Scan::new(self.router(), &queue, selection, limit);
        let (mut found, mut bytes_left) = (Vec::new(), MAX_PAGE_BYTES.min(memory.limit() / 16));
        while found.len() < limit
            && bytes_left > 0
            && scan.examined < MAX_EXAMINED
            && scan.examined_bytes < MAX_EXAMINED_BYTES
            && let Some(batch) = scan.next_batch(true).await?
        {
            for scanned in batch {
                if found.len() == limit || bytes_left == 0 {
                    scan.next = Some(scanned.at);
                    break;
                }
                bytes_left = bytes_left.saturating_sub(scanned.size);
                found.extend(self.to_browsed(scanned, selection.depends_on_content()));
            }
        }
        Ok(BrowsePage { found, examined: scan.examined, next: scan.next })
    }

    /// Returns the message with this id. The search starts at `hint` and wraps around.
    pub async fn message(
        &self,
        queue_ref: &QueueRef,
        id: MessageId,
        hint: Option<Cursor>,
    ) -> Result<BrowsedMessage, Refusal> {
        let queue = self.find_authorized(queue_ref, Some(Permission::Consume)).await?;
        let selection = Selection { ids: Some(vec![id]), from: hint, ..Selection::default() };
        let mut scan = Scan::new(self.router(), &queue, &selection, 1);
        while let Some(batch) = scan.next_batch(true).await? {
            if let Some(found) =
                batch.into_iter().find_map(|scanned| self.to_browsed(scanned, false))
            {
                return Ok(found);
            }
        }
        Err(Condition::NotFound.because(format!("{queue} has no message with the id {id}")))
    }

    /// Converts a scanned message. One that a search picked from its batch is copied, because it
    /// would otherwise keep the whole batch's buffer in memory.
    fn to_browsed(&self, scanned: ScannedMessage, is_selected: bool) -> Option<BrowsedMessage> {
        let ScannedMessage { at, attempts, message, size, .. } = scanned;
        let message = match message? {
            message if is_selected && size < MAX_PAGE_BYTES => message.unpinned(),
            message => message,
        };
        Some(BrowsedMessage { message, at, attempts })
    }
}
