//! Builds incoming deliveries from their transfer frames (section 2.6.14).

use std::task::Poll;

use bytes::Bytes;
use ferrymq_jms::{PartialMessage, Spool};

use super::event::{Event, IncomingDelivery, ReceivedDeliveries};
use crate::codec::{DeliveryState, Error, Transfer, TxnId, condition};

/// A connection's partly received messages may total this many times the message size limit.
const MAX_PARTIAL_MESSAGES: usize = 32;

/// The fields of a delivery's first transfer frame.
#[derive(Clone, Debug)]
pub(super) struct DeliveryStart {
    delivery: ReceivedDeliveries,
    transaction: Option<Box<TxnId>>,
    format: u32,
}

impl DeliveryStart {
    #[inline(always)]
    pub(super) fn new(delivery: ReceivedDeliveries, transfer: &Transfer<'_>) -> Self {
        let format = transfer.message_format.unwrap_or(0);
        Self { delivery, transaction: transaction_of(transfer), format }
    }

    #[inline(always)]
    pub(super) fn with_payload(self, payload: Bytes) -> IncomingDelivery {
        let Self { delivery, transaction, format } = self;
        IncomingDelivery { delivery, transaction, format, payload }
    }
}

/// A delivery that spans several frames. Each payload is copied, so it pins no read buffer.
#[derive(Debug)]
pub(super) struct PartialDelivery {
    start: DeliveryStart,
    size: usize,
    payload: Box<dyn PartialMessage>,
}

impl PartialDelivery {
    /// Starts an empty delivery whose first frame has a payload of `first_size` bytes.
    pub(super) fn new(start: DeliveryStart, first_size: usize, spool: &mut dyn Spool) -> Self {
        // At least one more frame will follow.
        Self { start, size: 0, payload: spool.begin(Some(2 * first_size)) }
    }

    /// Returns the number of payload bytes received so far.
    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn is_in_transaction(&self, transaction: TxnId) -> bool {
        self.start.transaction.as_deref() == Some(&transaction)
    }

    /// Adds one frame. `on_other_links` is the size of the connection's other partial deliveries.
    pub(super) fn append(
        &mut self,
        transfer: &Transfer<'_>,
        payload: &[u8],
        max_size: usize,
        on_other_links: usize,
    ) -> Result<(), Error> {
        self.size += payload.len();
        let total = max_size.saturating_mul(MAX_PARTIAL_MESSAGES);
        if transfer.delivery_id.is_some_and(|id| id != self.start.delivery.id) {
            let description = "a delivery began before the last one on its link was complete";
            return Err(Error::illegal_state(description));
        } else if self.size > max_size {
            let description =
                format!("the message passes the limit of {max_size} bytes (message_size)");
            return Err(Error::new(condition::MESSAGE_SIZE_EXCEEDED, description));
        } else if on_other_links + self.size > total {
            let description = format!("half-received messages pass {total} bytes in all");
            let description = format!("{description} ({MAX_PARTIAL_MESSAGES} times message_size)");
            return Err(Error::new(condition::RESOURCE_LIMIT_EXCEEDED, description));
        }
        self.start.delivery.settled |= transfer.settled == Some(true);
        self.start.transaction = transaction_of(transfer).or(self.start.transaction.take());
        self.payload.append(payload);
        Ok(())
    }

    /// Polls the spool for the whole message. Call this once the last frame has been appended.
    pub(super) fn finish(&mut self) -> Poll<Event> {
        self.payload.finish().map(|payload| match payload {
            Ok(payload) => Event::Message(self.start.clone().with_payload(payload)),
            Err(why) => {
                Event::Discarded(self.start.clone().with_payload(Bytes::new()), Box::new(why))
            }
        })
    }
}

/// Returns the event that reports a dropped transfer, if the transfer belongs to a transaction.
#[cold]
pub(super) fn dropped_work(transfer: &Transfer<'_>) -> Option<Event> {
    transaction_of(transfer).map(Event::WorkDropped)
}

#[inline]
fn transaction_of(transfer: &Transfer<'_>) -> Option<Box<TxnId>> {
    match transfer.state {
        Some(DeliveryState::Transactional(id, _)) => Some(id.into()),
        _ => None,
    }
}
