//! Transfers from the peer, and our outcomes for them.

use std::task::Poll;

use bytes::Bytes;
use ferrymq_jms::{Output, PartialMessage, Spool};

use super::link::{Link, Stage};
use super::session::INCOMING_WINDOW;
use super::{Event, Incoming, MAX_HALF_RECEIVED, Received, Transport, illegal};
use crate::codec::{
    DeliveryState, Disposition, Error, Flow, ReceiverSettleMode, Role, Transfer, TxnId, condition,
};

/// What the first frame of a delivery says.
#[derive(Clone, Debug)]
pub(super) struct Start {
    delivery: Received,
    transaction: Option<Box<TxnId>>,
    format: u32,
}

impl Start {
    #[inline(always)]
    pub(super) fn with(self, payload: Bytes) -> Incoming {
        let Self { delivery, transaction, format } = self;
        Incoming { delivery, transaction, format, payload }
    }
}

/// A message of which some frames have arrived. They are copied, so as to pin no read buffer.
#[derive(Debug)]
pub(super) struct Assembly {
    start: Start,
    pub(super) size: usize,
    payload: Box<dyn PartialMessage>,
}

impl Assembly {
    /// What came of the message, once its last frame is in.
    pub(super) fn finish(&mut self) -> Poll<Event> {
        self.payload.finish().map(|payload| match payload {
            Ok(payload) => Event::Message(self.start.clone().with(payload)),
            Err(why) => Event::Discarded(self.start.clone().with(Bytes::new()), Box::new(why)),
        })
    }
}

impl Transport {
    /// Gives the outcome of a delivery, unless the peer wants none. Call [`Self::flush`] after the
    /// last of a batch.
    #[inline]
    pub fn settle(&mut self, delivery: Received, state: DeliveryState, output: &mut Output) {
        if !delivery.settled && self.is_attached(delivery.link) {
            let disposition = Disposition {
                role: Role::Receiver,
                first: delivery.id,
                last: (delivery.more > 0).then(|| delivery.id + delivery.more),
                settled: !delivery.settle_second,
                state: Some(state),
            };
            self.writer.disposition(delivery.link.channel, disposition, output);
        }
    }

    /// Whether a message of that transaction has begun to arrive, and is not whole.
    pub fn is_receiving_in(&self, transaction: TxnId) -> bool {
        let links = self.sessions.iter().flat_map(|(_, session)| &session.links);
        let mut assemblies = links.filter_map(|(_, link)| link.assembly.as_ref());
        self.partial_bytes > 0
            && assemblies.any(|it| it.start.transaction.as_deref() == Some(&transaction))
    }

    /// Returns the start of a delivery if this frame holds all of it,
    /// for the caller to add the payload to.
    #[inline(always)]
    pub(super) fn on_transfer(
        &mut self,
        channel: u16,
        transfer: &Transfer<'_>,
        payload: &[u8],
        output: &mut Output,
        spool: &mut dyn Spool,
    ) -> Result<Option<Start>, Error> {
        let Some(channel) = self.our_channel(channel)? else {
            self.report_dropped(transfer);
            return Ok(None);
        };
        let session = &mut self.sessions[channel];
        session.next_incoming_id = session.next_incoming_id.wrapping_add(1);
        session.incoming_window -= 1;
        if session.incoming_window <= INCOMING_WINDOW / 2 {
            self.write_flow(channel, Flow::default(), output);
        }
        let Some(handle) = self.our_handle(channel, transfer.handle, output) else {
            self.report_dropped(transfer);
            return Ok(None);
        };
        let link = &mut self.sessions[channel].links[handle];
        if link.role == Role::Sender {
            return Err(illegal("a transfer came from the receiving end of a link"));
        } else if link.ours == Stage::Detached || link.violated {
            self.report_dropped(transfer);
            return Ok(None);
        }
        let limit = self.config.message_size;
        let is_whole = link.assembly.is_none() && !transfer.more && !transfer.aborted;
        let taken = if is_whole && payload.len() <= limit {
            match link.start_delivery(transfer) {
                Ok(start) => return Ok(Some(start)),
                Err(error) => Err(error),
            }
        } else {
            self.partial_bytes -= link.partial_size();
            let taken = link.take_piece(transfer, payload, limit, self.partial_bytes, spool);
            self.partial_bytes += link.partial_size();
            taken
        };
        link.violated = taken.is_err();
        match taken {
            Ok(_) if transfer.aborted => self.events.push_back(Event::Flow(link.id)),
            Ok(assembled) => self.assembled = assembled,
            Err(error) => {
                self.events.push_back(Event::Violated(link.id, error));
                self.report_dropped(transfer);
            }
        }
        Ok(None)
    }

    /// Reports the transaction of a transfer that is being dropped, if it has one.
    #[cold]
    fn report_dropped(&mut self, transfer: &Transfer<'_>) {
        self.events.extend(transaction_of(transfer).map(Event::WorkDropped));
    }
}

impl Link {
    /// Takes one of a delivery's several frames, and returns them all if it is the last.
    fn take_piece(
        &mut self,
        transfer: &Transfer<'_>,
        piece: &[u8],
        max_size: usize,
        on_other_links: usize,
        spool: &mut dyn Spool,
    ) -> Result<Option<Box<Assembly>>, Error> {
        let mut assembly = match self.assembly.take() {
            Some(assembly) => assembly,
            None => {
                let start = self.start_delivery(transfer)?;
                // At least one more frame is to come.
                let payload = spool.begin(Some(2 * piece.len()));
                Box::new(Assembly { start, size: 0, payload })
            }
        };
        assembly.size += piece.len();
        let total = max_size.saturating_mul(MAX_HALF_RECEIVED);
        if transfer.aborted {
            return Ok(None);
        } else if transfer.delivery_id.is_some_and(|id| id != assembly.start.delivery.id) {
            return Err(illegal("a delivery began before the last one on its link was complete"));
        } else if assembly.size > max_size {
            let fault = format!("the message passes the limit of {max_size} bytes (message_size)");
            return Err(Error::new(condition::MESSAGE_SIZE_EXCEEDED, fault));
        } else if on_other_links + assembly.size > total {
            let fault = format!("half-received messages pass {total} bytes in all");
            let fault = format!("{fault} ({MAX_HALF_RECEIVED} times message_size)");
            return Err(Error::new(condition::RESOURCE_LIMIT_EXCEEDED, fault));
        }
        assembly.start.delivery.settled |= transfer.settled == Some(true);
        assembly.start.transaction = transaction_of(transfer).or(assembly.start.transaction.take());
        assembly.payload.append(piece);
        self.assembly = Some(assembly);
        Ok(self.assembly.take_if(|_| !transfer.more))
    }

    #[inline(always)]
    fn start_delivery(&mut self, transfer: &Transfer<'_>) -> Result<Start, Error> {
        let Some(id) = transfer.delivery_id else {
            let fault = "the first transfer of a delivery has no delivery-id";
            return Err(Error::new(condition::INVALID_FIELD, fault));
        };
        if transfer.resume {
            let fault = "no delivery can be resumed: send it again as a new one";
            return Err(Error::new(condition::NOT_IMPLEMENTED, fault));
        }
        self.credit = self.credit.checked_sub(1).ok_or_else(|| {
            Error::new(condition::TRANSFER_LIMIT_EXCEEDED, "a message was sent without credit")
        })?;
        self.drain &= self.credit > 0;
        self.delivery_count = self.delivery_count.wrapping_add(1);
        let mode = transfer.rcv_settle_mode.unwrap_or(self.rcv_settle_mode);
        let (settled, settle_second) =
            (transfer.settled == Some(true), mode == ReceiverSettleMode::Second);
        Ok(Start {
            delivery: Received { link: self.id, settled, id, more: 0, settle_second },
            transaction: transaction_of(transfer),
            format: transfer.message_format.unwrap_or(0),
        })
    }
}

#[inline]
fn transaction_of(transfer: &Transfer<'_>) -> Option<Box<TxnId>> {
    match transfer.state {
        Some(DeliveryState::Transactional(id, _)) => Some(id.into()),
        _ => None,
    }
}
