//! The sending half of a session: its transfers, the peer's incoming window (section 2.5.6), and
//! the peer's dispositions.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use ferrymq_jms::heap::{self, Buffer, HeapSize};
use ferrymq_jms::{Message, Output};

use super::event::{Event, LinkId, SentDeliveries};
use super::serial::distance_ahead;
use super::unsettled::Unsettled;
use super::writer::Writer;
use crate::codec::{
    DeliveryState, Disposition, Error, PlainTransfer, Role, Transfer, TxnId, condition, frame,
};

/// An upper bound on the size of a frame header plus a transfer performative that we write.
const TRANSFER_OVERHEAD: usize = 96;

/// The options of one outgoing delivery.
#[derive(Clone, Copy, Debug)]
pub struct SendOptions {
    /// The delivery tag, which [`Event::Disposition`] reports back. It must differ from the tag of
    /// every unsettled delivery on the link. Consecutive tags are reported as ranges.
    pub tag: u64,
    /// Whether the delivery is pre-settled, so that the peer sends no outcome.
    pub settled: bool,
    /// The transaction that the delivery belongs to.
    pub transaction: Option<TxnId>,
}

impl SendOptions {
    /// Returns the options for a pre-settled delivery.
    #[inline]
    pub fn settled(tag: u64) -> Self {
        Self { tag, settled: true, transaction: None }
    }

    /// Returns the options for a delivery whose outcome the peer will send.
    #[inline]
    pub fn unsettled(tag: u64) -> Self {
        Self { tag, settled: false, transaction: None }
    }
}

/// The bytes of an outgoing message: `head` followed by `tail`.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'a> {
    /// The first bytes, which are copied to the output.
    pub head: &'a [u8],
    /// The remaining bytes, which are not copied if they are many and lie within `owner`.
    pub tail: &'a [u8],
    /// The buffer that keeps `tail` alive until it is written.
    pub owner: &'a Bytes,
}

impl<'a> From<&'a Bytes> for Payload<'a> {
    #[inline]
    fn from(owner: &'a Bytes) -> Self {
        Self { head: &[], tail: owner, owner }
    }
}

/// The unsent part of a delivery that was interrupted when the peer's window closed.
#[derive(Debug)]
struct Remainder {
    link: LinkId,
    id: u32,
    options: SendOptions,
    head: Vec<u8>,
    /// A slice of the payload's owner, which other consumers of the message share.
    tail: Bytes,
    /// The router's message that is being sent, which is kept so that its memory counts.
    message: Option<Message>,
}

impl HeapSize for Remainder {
    fn heap_size(&self) -> usize {
        let tail = if self.message.is_some() { 0 } else { heap::allocation(self.tail.len()) };
        self.head.buffer_size() + tail
    }
}

/// The outgoing deliveries of one session.
#[derive(Debug)]
pub(super) struct Outgoing {
    /// The session's `next-outgoing-id`, which counts transfer frames and not deliveries.
    next_transfer_id: u32,
    /// The `remote-incoming-window`: how many more transfer frames the peer accepts.
    peer_window: u32,
    unsettled: Unsettled,
    remainder: Option<Box<Remainder>>,
}

impl HeapSize for Outgoing {
    fn heap_size(&self) -> usize {
        self.unsettled.heap_size() + self.remainder.heap_size()
    }
}

impl Outgoing {
    pub(super) fn new() -> Self {
        Self { next_transfer_id: 0, peer_window: 0, unsettled: Unsettled::new(0), remainder: None }
    }

    pub(super) fn next_transfer_id(&self) -> u32 {
        self.next_transfer_id
    }

    #[inline]
    pub(super) fn is_window_open(&self) -> bool {
        self.peer_window > 0
    }

    /// Records the window that the peer stated while it expected the transfer `next_incoming_id`.
    pub(super) fn set_window(&mut self, incoming_window: u32, next_incoming_id: u32) {
        let in_flight = distance_ahead(self.next_transfer_id, next_incoming_id);
        self.peer_window = incoming_window.saturating_sub(in_flight);
    }

    /// Returns whether a delivery on `link` is partly sent.
    pub(super) fn is_sending(&self, link: LinkId) -> bool {
        self.remainder.as_ref().is_some_and(|remainder| remainder.link == link)
    }

    /// Starts a delivery. Returns whether all of its frames were written.
    #[inline]
    pub(super) fn send(
        &mut self,
        link: LinkId,
        options: SendOptions,
        payload: Payload<'_>,
        max_frame_size: usize,
        output: &mut Output,
    ) -> bool {
        let id = self.unsettled.next_id(link, (!options.settled).then_some(options.tag));
        self.write_transfers(link, id, options, payload, max_frame_size, output)
    }

    /// Continues a partly sent delivery, if the peer's window is open.
    pub(super) fn resume(&mut self, max_frame_size: usize, output: &mut Output) {
        if let Some(remainder) = self.remainder.take_if(|_| self.peer_window > 0) {
            let Remainder { link, id, options, head, tail, message } = *remainder;
            let payload = Payload { head: &head, ..(&tail).into() };
            self.write_transfers(link, id, options, payload, max_frame_size, output);
            if let Some(message) = message {
                output.retain_until_written(&message);
                self.retain_until_sent(message);
            }
        }
    }

    /// Keeps `message` for as long as the last delivery, which carries it, is partly sent.
    pub(super) fn retain_until_sent(&mut self, message: Message) {
        if let Some(remainder) = &mut self.remainder {
            remainder.message = Some(message);
        }
    }

    /// Abandons the partly sent delivery, because the session has ended.
    pub(super) fn stop(&mut self) {
        self.remainder = None;
    }

    /// Abandons the partly sent and the unsettled deliveries of a detached link.
    pub(super) fn forget_link(&mut self, link: LinkId) {
        self.remainder.take_if(|remainder| remainder.link == link);
        self.unsettled.forget_link(link);
    }

    /// Settles the deliveries among `sent` that the peer has not settled.
    pub(super) fn settle(
        &mut self,
        sent: &SentDeliveries,
        state: &DeliveryState,
        writer: &mut Writer,
        output: &mut Output,
    ) {
        self.unsettled.visit(sent.ids(), true, |run| {
            let (first, last) = (run.first_id as u32, (run.ids().end - 1) as u32);
            let ranges: &[_] =
                if last < first { &[(first, u32::MAX), (0, last)] } else { &[(first, last)] };
            for &(first, last) in ranges {
                let (last, state) = (Some(last), Some(state.clone()));
                let settled = Disposition { role: Role::Sender, first, last, settled: true, state };
                writer.disposition(sent.link.channel, settled, output);
            }
        });
    }

    /// Returns the tags among `sent` that are no longer unsettled.
    pub(super) fn settled_among(&mut self, sent: &SentDeliveries) -> Vec<Range<u64>> {
        let (mut settled, mut from) = (Vec::new(), sent.tags.start);
        self.unsettled.visit(sent.ids(), false, |run| {
            settled.push(std::mem::replace(&mut from, run.tags.end)..run.tags.start);
        });
        settled.push(from..sent.tags.end);
        settled.retain(|tags| !tags.is_empty());
        settled
    }

    /// Turns a disposition frame into one event for each run of deliveries that it covers.
    #[inline]
    pub(super) fn on_disposition(
        &mut self,
        frame: &Disposition,
        events: &mut VecDeque<Event>,
    ) -> Result<(), Error> {
        let Disposition { role, first, last, settled, ref state } = *frame;
        let span = last.unwrap_or(first).wrapping_sub(first);
        if span.cast_signed() < 0 {
            let description = "a disposition's last delivery comes before its first";
            return Err(Error::new(condition::INVALID_FIELD, description));
        }
        // No state is kept for received deliveries, so a sender's disposition needs no action.
        if role == Role::Receiver {
            let is_transactional = matches!(state, Some(DeliveryState::Transactional(..)));
            let start = self.unsettled.widen_id(first);
            let ids = start..start + u64::from(span) + 1;
            let mut unknown = ids.end - ids.start;
            self.unsettled.visit_all(ids.clone(), settled, |sent, is_attached| {
                unknown -= sent.tags.end - sent.tags.start;
                if is_attached || is_transactional {
                    events.push_back(Event::Disposition { sent, state: state.clone(), settled });
                }
            });
            if unknown > 0 && self.unsettled.may_have_forgotten(&ids) {
                events.extend(dropped_outcome(frame));
            }
        }
        Ok(())
    }

    /// Writes transfer frames while the peer's window allows, and keeps the rest for
    /// [`Self::resume`]. Returns whether the last frame was written.
    #[inline]
    fn write_transfers(
        &mut self,
        link: LinkId,
        id: u32,
        options: SendOptions,
        Payload { mut head, mut tail, owner }: Payload<'_>,
        max_frame_size: usize,
        output: &mut Output,
    ) -> bool {
        let tag = options.tag.to_be_bytes();
        let tag = &tag[(options.tag | 1).leading_zeros() as usize / 8..];
        let settled = Some(options.settled);
        let plain = PlainTransfer { handle: link.handle, delivery_id: id, tag, settled };
        let room = max_frame_size - TRANSFER_OVERHEAD;
        while self.peer_window > 0 {
            let (of_head, of_tail);
            (of_head, head) = head.split_at(head.len().min(room));
            (of_tail, tail) = tail.split_at(tail.len().min(room - of_head.len()));
            let more = !(head.is_empty() && tail.is_empty());
            let size = of_head.len() + of_tail.len();
            if more || options.transaction.is_some() {
                let state = options.transaction.map(|id| DeliveryState::Transactional(id, None));
                let transfer = Transfer { more, state, ..plain.into() };
                frame::write(frame::AMQP, link.channel, &transfer, size, output.frames());
            } else {
                plain.write(link.channel, size, output.frames());
            }
            output.frames().extend_from_slice(of_head);
            output.share(owner, of_tail);
            self.peer_window -= 1;
            self.next_transfer_id = self.next_transfer_id.wrapping_add(1);
            if !more {
                return true;
            }
        }
        let (head, tail) = match owner.as_ptr_range().contains(&tail.as_ptr()) {
            true => (head.to_vec(), owner.slice_ref(tail)),
            false => ([head, tail].concat(), Bytes::new()),
        };
        self.remainder = Some(Box::new(Remainder { link, id, options, head, tail, message: None }));
        false
    }
}

/// Returns the event that reports a dropped disposition, if it gave a transactional outcome.
pub(super) fn dropped_outcome(frame: &Disposition) -> Option<Event> {
    match frame.state {
        Some(DeliveryState::Transactional(id, _)) if frame.role == Role::Receiver => {
            Some(Event::WorkDropped(Box::new(id)))
        }
        _ => None,
    }
}
