//! Looking at messages without consuming them.

use ferrymq_jms::{Condition, Message, MessageId, Refusal};

use super::scan::{Scan, Selection};
use super::{Manager, QueueRef};
use crate::queue::{Cursor, ScannedMessage};
use ferrymq_auth::Permission;
use ferrymq_store::DeliveryCounts;

/// A page ends early once it has looked at this many messages, or bytes.
const MOST_EXAMINED: (usize, usize) = (20_000, 32 << 20);

/// The same for what it has found.
const MOST_FOUND: (usize, usize) = (1000, 8 << 20);

/// A message in a queue.
pub struct BrowsedMessage {
    pub message: Message,
    /// Which tells its stage too.
    pub at: Cursor,
    pub attempts: DeliveryCounts,
}

/// A page of messages. Under a selector it may have none, and still not be the last.
pub struct BrowsePage {
    pub found: Vec<BrowsedMessage>,
    pub examined: usize,
    pub next: Option<Cursor>,
}

impl Manager {
    /// Up to `limit` messages: the unacknowledged, then the delayed by their time, then the ready in
    /// order of delivery.
    pub async fn browse(
        &self,
        which: &QueueRef,
        selection: &Selection,
        limit: usize,
    ) -> Result<BrowsePage, Refusal> {
        let queue = self.open(which, Some(Permission::Consume)).await?;
        let (memory, limit) = (&self.router.memory, limit.clamp(1, MOST_FOUND.0));
        let mut scan = Scan::new(&self.router, &queue, selection, limit);
        let (mut found, mut room) = (Vec::new(), MOST_FOUND.1.min(memory.limit() / 16));
        while found.len() < limit
            && room > 0
            && scan.examined.0 < MOST_EXAMINED.0
            && scan.examined.1 < MOST_EXAMINED.1
            && let Some(window) = scan.step(true).await?
        {
            for scanned in window {
                if found.len() == limit || room == 0 {
                    scan.next = Some(scanned.at);
                    break;
                }
                room = room.saturating_sub(scanned.size);
                found.extend(self.keep(scanned, selection.selector.is_some()));
            }
        }
        Ok(BrowsePage { found, examined: scan.examined.0, next: scan.next })
    }

    /// The message with that id. It is looked for from `hint` on, and then before.
    pub async fn message(
        &self,
        which: &QueueRef,
        id: MessageId,
        hint: Option<Cursor>,
    ) -> Result<BrowsedMessage, Refusal> {
        let queue = self.open(which, Some(Permission::Consume)).await?;
        let selection = Selection { ids: Some(vec![id]), from: hint, ..Selection::default() };
        let mut scan = Scan::new(&self.router, &queue, &selection, 1);
        while let Some(window) = scan.step(true).await? {
            if let Some(found) = window.into_iter().find_map(|it| self.keep(it, false)) {
                return Ok(found);
            }
        }
        Err(Condition::NotFound.because(format!("{queue} has no message with the id {id}")))
    }

    /// One of few that were `picked` from a window is copied, or it would keep all of that in memory.
    fn keep(&self, scanned: ScannedMessage, picked: bool) -> Option<BrowsedMessage> {
        let ScannedMessage { at, attempts, message, size, .. } = scanned;
        let message = match message? {
            it if picked && size < MOST_FOUND.1 => it.unpinned(|| self.router.memory.hold(size)),
            it => it,
        };
        Some(BrowsedMessage { message, at, attempts })
    }
}
