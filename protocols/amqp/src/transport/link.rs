//! One link endpoint (section 2.6): its attach state, its credit and its incoming transfers.

use ferrymq_jms::Spool;

use super::event::{Event, LinkId, ReceivedDeliveries};
use super::incoming::{DeliveryStart, PartialDelivery, dropped_work};
use super::serial::distance_ahead;
use super::shared::Shared;
use crate::codec::{Attach, Error, Flow, ReceiverSettleMode, Role, Transfer, TxnId, condition};

/// The state of this end of a link. Its session writes the frames.
#[derive(Debug)]
pub(super) struct Link {
    id: LinkId,
    /// The role of this end.
    role: Role,
    local: AttachState,
    remote: AttachState,
    /// Whether the peer has caused a link error, after which its transfers are dropped.
    failed: bool,
    delivery_count: u32,
    credit: u32,
    /// Whether the receiver has asked for the credit to be used up or returned.
    drain: bool,
    /// Whether a flow frame was held back until our attach has been written.
    flow_deferred: bool,
    rcv_settle_mode: ReceiverSettleMode,
    partial: Option<Box<PartialDelivery>>,
}

/// The last frame that one end has sent for a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum AttachState {
    Unattached,
    Attached,
    Detached,
}

impl Link {
    pub(super) fn new(id: LinkId, role: Role) -> Self {
        Self {
            id,
            role,
            local: AttachState::Unattached,
            remote: AttachState::Unattached,
            failed: false,
            delivery_count: 0,
            credit: 0,
            drain: false,
            flow_deferred: false,
            rcv_settle_mode: ReceiverSettleMode::First,
            partial: None,
        }
    }

    #[inline]
    pub(super) fn id(&self) -> LinkId {
        self.id
    }

    #[inline]
    pub(super) fn credit(&self) -> u32 {
        self.credit
    }

    pub(super) fn is_draining(&self) -> bool {
        self.drain
    }

    /// Returns whether this end has attached and has not detached.
    #[inline]
    pub(super) fn is_attached(&self) -> bool {
        self.local == AttachState::Attached
    }

    /// Returns whether both ends have detached.
    pub(super) fn is_fully_detached(&self) -> bool {
        (self.local, self.remote) == (AttachState::Detached, AttachState::Detached)
    }

    pub(super) fn has_deferred_flow(&self) -> bool {
        self.flow_deferred
    }

    /// Returns whether this end is an attached sender with credit.
    #[inline]
    pub(super) fn can_send(&self) -> bool {
        (self.role, self.local) == (Role::Sender, AttachState::Attached) && self.credit > 0
    }

    /// Returns the size of the partly received message. It is zero only if there is none.
    pub(super) fn partial_size(&self) -> usize {
        self.partial.as_ref().map_or(0, |partial| partial.size().max(1))
    }

    pub(super) fn is_receiving_in(&self, transaction: TxnId) -> bool {
        self.partial.as_ref().is_some_and(|partial| partial.is_in_transaction(transaction))
    }

    /// Attaches this end and completes its attach frame. Returns false if it has attached before.
    pub(super) fn attach(&mut self, attach: &mut Attach, max_message_size: u64) -> bool {
        if self.local != AttachState::Unattached {
            return false;
        }
        self.local = AttachState::Attached;
        self.rcv_settle_mode = attach.rcv_settle_mode;
        (attach.handle, attach.role) = (self.id.handle, self.role);
        // A sender states no max-message-size, because a go-amqp receiver adopts it as its limit.
        (attach.initial_delivery_count, attach.max_message_size) = match self.role {
            Role::Sender => (Some(0), None),
            Role::Receiver => (None, Some(max_message_size)),
        };
        true
    }

    pub(super) fn on_attach(&mut self, attach: &Attach) {
        self.remote = AttachState::Attached;
        if attach.role == Role::Sender {
            self.delivery_count = attach.initial_delivery_count.unwrap_or(0);
        }
    }

    pub(super) fn detach(&mut self) {
        self.local = AttachState::Detached;
    }

    /// Records the peer's detach. Returns whether this end still has to answer it.
    pub(super) fn on_detach(&mut self) -> bool {
        self.remote = AttachState::Detached;
        self.local != AttachState::Detached
    }

    /// Drops the credit and any partly received message.
    pub(super) fn stop_transfers(&mut self, shared: &mut Shared) {
        shared.remove_partial(self.partial_size());
        (self.partial, self.credit) = (None, 0);
    }

    /// Replaces a receiver's credit. Returns false if this end is a sender.
    pub(super) fn grant(&mut self, credit: u32, drain: bool) -> bool {
        if self.role != Role::Receiver {
            return false;
        }
        (self.credit, self.drain) = (credit, drain);
        true
    }

    /// Uses up a sender's remaining credit. Returns false if the peer has asked for no drain.
    pub(super) fn finish_drain(&mut self) -> bool {
        if self.role != Role::Sender || !self.drain {
            return false;
        }
        self.delivery_count = self.delivery_count.wrapping_add(self.credit);
        (self.credit, self.drain) = (0, false);
        true
    }

    /// Counts one outgoing delivery. The caller has checked [`Self::can_send`].
    #[inline]
    pub(super) fn use_credit(&mut self) {
        self.credit -= 1;
        self.delivery_count = self.delivery_count.wrapping_add(1);
    }

    /// Returns the link's fields of a flow frame, or `None` if no flow may be sent now. A flow that
    /// would precede our attach is deferred.
    pub(super) fn prepare_flow(&mut self, drain: bool) -> Option<Flow> {
        self.flow_deferred = self.local == AttachState::Unattached;
        // A receiver does not know the delivery count until the sender has attached.
        let knows_count = self.role == Role::Sender || self.remote == AttachState::Attached;
        (self.is_attached() && self.remote != AttachState::Detached).then(|| Flow {
            handle: Some(self.id.handle),
            delivery_count: knows_count.then_some(self.delivery_count),
            link_credit: Some(self.credit),
            drain,
            ..Flow::default()
        })
    }

    /// Applies the peer's flow state (section 2.6.7). Returns false if this end has detached.
    pub(super) fn on_flow(&mut self, flow: &Flow) -> bool {
        if self.local == AttachState::Detached {
            return false;
        }
        match self.role {
            Role::Sender => {
                if let Some(credit) = flow.link_credit {
                    let in_flight =
                        distance_ahead(self.delivery_count, flow.delivery_count.unwrap_or(0));
                    self.credit = credit.saturating_sub(in_flight);
                }
                self.drain = flow.drain;
            }
            Role::Receiver => {
                // A sender returns credit by advancing its delivery count without sending.
                let count = flow.delivery_count.unwrap_or(self.delivery_count);
                let advance = count.wrapping_sub(self.delivery_count);
                if advance <= self.credit || distance_ahead(count, self.delivery_count) > 0 {
                    self.credit = self.credit.saturating_sub(advance);
                    self.delivery_count = count;
                }
                self.drain &= self.credit > 0;
            }
        }
        true
    }

    /// Handles a transfer frame. If the frame holds a whole delivery, this returns its start, and
    /// the caller adds the payload without copying it.
    #[inline(always)]
    pub(super) fn on_transfer(
        &mut self,
        shared: &mut Shared,
        transfer: &Transfer<'_>,
        payload: &[u8],
        spool: &mut dyn Spool,
    ) -> Result<Option<DeliveryStart>, Error> {
        if self.role == Role::Sender {
            return Err(Error::illegal_state("a transfer came from the receiving end of a link"));
        } else if self.local == AttachState::Detached || self.failed {
            shared.events.extend(dropped_work(transfer));
            return Ok(None);
        }
        let limit = shared.config.message_size;
        let is_whole = self.partial.is_none() && !transfer.more && !transfer.aborted;
        let result = if is_whole && payload.len() <= limit {
            match self.start_delivery(transfer) {
                Ok(start) => return Ok(Some(start)),
                Err(error) => Err(error),
            }
        } else {
            shared.remove_partial(self.partial_size());
            let result = self.append_frame(transfer, payload, limit, shared.partial_bytes, spool);
            shared.add_partial(self.partial_size());
            result
        };
        self.failed = result.is_err();
        match result {
            Ok(_) if transfer.aborted => shared.events.push_back(Event::Flow(self.id)),
            Ok(completed) => shared.completed = completed,
            Err(error) => {
                shared.events.push_back(Event::LinkError(self.id, error));
                shared.events.extend(dropped_work(transfer));
            }
        }
        Ok(None)
    }

    /// Adds a frame to a multi-frame delivery, and returns the delivery if that frame is its last.
    fn append_frame(
        &mut self,
        transfer: &Transfer<'_>,
        payload: &[u8],
        max_size: usize,
        on_other_links: usize,
        spool: &mut dyn Spool,
    ) -> Result<Option<Box<PartialDelivery>>, Error> {
        let mut partial = match self.partial.take() {
            Some(partial) => partial,
            None => {
                Box::new(PartialDelivery::new(self.start_delivery(transfer)?, payload.len(), spool))
            }
        };
        if transfer.aborted {
            return Ok(None);
        }
        partial.append(transfer, payload, max_size, on_other_links)?;
        self.partial = Some(partial);
        Ok(self.partial.take_if(|_| !transfer.more))
    }

    /// Checks the first frame of a delivery, and uses one unit of credit for it.
    #[inline(always)]
    fn start_delivery(&mut self, transfer: &Transfer<'_>) -> Result<DeliveryStart, Error> {
        let Some(id) = transfer.delivery_id else {
            let description = "the first transfer of a delivery has no delivery-id";
            return Err(Error::new(condition::INVALID_FIELD, description));
        };
        if transfer.resume {
            let description = "no delivery can be resumed: send it again as a new one";
            return Err(Error::new(condition::NOT_IMPLEMENTED, description));
        }
        self.credit = self.credit.checked_sub(1).ok_or_else(|| {
            Error::new(condition::TRANSFER_LIMIT_EXCEEDED, "a message was sent without credit")
        })?;
        self.drain &= self.credit > 0;
        self.delivery_count = self.delivery_count.wrapping_add(1);
        let mode = transfer.rcv_settle_mode.unwrap_or(self.rcv_settle_mode);
        let (settled, settle_second) =
            (transfer.settled == Some(true), mode == ReceiverSettleMode::Second);
        let delivery = ReceivedDeliveries { link: self.id, settled, id, more: 0, settle_second };
        Ok(DeliveryStart::new(delivery, transfer))
    }
}
