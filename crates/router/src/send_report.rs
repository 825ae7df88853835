//! What became of a send, for a frontend that can tell its client more than "accepted".

use crate::queue::{NewEntry, Queue};

/// What became of the messages that a session has published since it asked for a report. A send to
/// several destinations is one message for each.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendReport {
    /// The number of queues and subscriptions that have taken a message.
    pub queues: usize,
    /// The number of messages that were dropped because they repeated a duplicate id.
    pub duplicates: usize,
    /// The number of messages that were dropped because no subscription took them.
    pub unrouted: usize,
    /// The number of messages that no subscription took, and that their topic retains.
    pub only_retained: usize,
    /// Whether a message expires before its delivery time, or had expired when it arrived.
    pub expires_undelivered: bool,
}

impl SendReport {
    /// Records that a message joins these `queues`.
    #[cold]
    pub(crate) fn record<'a>(
        &mut self,
        entry: &NewEntry,
        queues: impl ExactSizeIterator<Item = &'a Queue>,
    ) {
        let (all, retaining) = (queues.len(), queues.filter(|queue| queue.is_retention()).count());
        self.queues += all - retaining;
        self.unrouted += usize::from(all == 0);
        self.only_retained += usize::from(all > 0 && all == retaining);
        self.expires_undelivered |= entry.message().is_some_and(|message| {
            let (headers, arrived) = (message.headers(), message.metadata().arrived);
            let available = headers.deliver_at.map_or(arrived, |due| due.max(arrived));
            headers.expires.is_some_and(|expires| expires <= available)
        });
    }
}
