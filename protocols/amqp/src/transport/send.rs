//! Our transfers, and the peer's outcomes for them.

use std::ops::Range;

use bytes::Bytes;
use ferrymq_jms::Output;

use super::link::Stage;
use super::session::Session;
use super::{Event, LinkId, Sent, Transport};
use crate::codec::{
    DeliveryState, Disposition, Error, PlainTransfer, Role, Transfer, TxnId, condition, frame,
};

/// Room for a frame's header and the largest transfer performative that we write.
const TRANSFER_OVERHEAD: usize = 96;

/// How a message is sent.
#[derive(Clone, Copy, Debug)]
pub struct Sending {
    /// Comes back in [`Event::Disposition`], and must differ from that of any unsettled delivery
    /// on the link. Tags that count up by one come back as ranges.
    pub tag: u64,
    /// Whether we want no outcome.
    pub settled: bool,
    /// The transaction that it is part of.
    pub transaction: Option<TxnId>,
}

impl Sending {
    /// With no outcome to follow.
    #[inline]
    pub fn settled(tag: u64) -> Self {
        Self { tag, settled: true, transaction: None }
    }

    /// With an outcome to follow.
    #[inline]
    pub fn unsettled(tag: u64) -> Self {
        Self { tag, settled: false, transaction: None }
    }
}

/// The bytes of a message, in two pieces.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'a> {
    /// The first piece, which is copied.
    pub head: &'a [u8],
    /// The second, which is not copied if it is large and lies within `owner`.
    pub tail: &'a [u8],
    /// What keeps `tail` alive until it is written.
    pub owner: &'a Bytes,
}

impl<'a> From<&'a Bytes> for Payload<'a> {
    #[inline]
    fn from(owner: &'a Bytes) -> Self {
        Self { head: &[], tail: owner, owner }
    }
}

/// What is unsent of a message.
#[derive(Debug)]
pub(super) struct Remainder {
    pub(super) link: LinkId,
    id: u32,
    sending: Sending,
    rest: Bytes,
}

impl Transport {
    /// Whether a link has credit, and its session's window is open. [`Event::Flow`] and
    /// [`Event::Writable`] tell when that may have become so.
    #[inline]
    pub fn can_send(&self, id: LinkId) -> bool {
        self.link(id).is_some_and(|link| {
            (link.role, link.ours) == (Role::Sender, Stage::Attached)
                && link.credit > 0
                && self.sessions[id.channel.into()].peer_window > 0
        })
    }

    /// Sends a message, in as many frames as it takes. False if the session's window shut before
    /// the last of them: the rest follow as it opens, and [`Self::is_sending`] until then.
    ///
    /// # Panics
    /// Unless [`Self::can_send`].
    #[inline]
    pub fn send(
        &mut self,
        link: LinkId,
        sending: Sending,
        payload: Payload<'_>,
        output: &mut Output,
    ) -> bool {
        assert!(self.can_send(link), "a message was sent without credit or window");
        let session = &mut self.sessions[link.channel.into()];
        let state = &mut session.links[link.handle as usize];
        state.credit -= 1;
        state.delivery_count = state.delivery_count.wrapping_add(1);
        let id = session.unsettled.next_id(link, (!sending.settled).then_some(sending.tag));
        session.write_transfers(link, id, sending, payload, self.writer.max_frame_size, output)
    }

    /// Whether part of a link's last message still waits for the session's window.
    pub fn is_sending(&self, link: LinkId) -> bool {
        let session = self.sessions.get(link.channel.into());
        session.and_then(|s| s.remainder.as_ref()).is_some_and(|rest| rest.link == link)
    }

    /// Settles deliveries of ours that the peer has not. Call [`Self::flush`] after the last.
    pub fn settle_sent(&mut self, sent: &Sent, state: &DeliveryState, output: &mut Output) {
        if self.link(sent.link).is_none() {
            return;
        }
        let channel = sent.link.channel;
        self.sessions[channel.into()].unsettled.visit(sent.ids(), true, |run| {
            let (first, last) = (run.first_id as u32, (run.ids().end - 1) as u32);
            let ranges: &[_] =
                if last < first { &[(first, u32::MAX), (0, last)] } else { &[(first, last)] };
            for &(first, last) in ranges {
                let (last, state) = (Some(last), Some(state.clone()));
                let settled = Disposition { role: Role::Sender, first, last, settled: true, state };
                self.writer.disposition(channel, settled, output);
            }
        });
    }

    /// The tags among `sent` that have been settled since, or whose link has gone.
    pub fn settled_among(&mut self, sent: &Sent) -> Vec<Range<u64>> {
        let (mut settled, mut from) = (Vec::new(), sent.tags.start);
        if self.link(sent.link).is_some() {
            self.sessions[sent.link.channel.into()].unsettled.visit(sent.ids(), false, |run| {
                settled.push(std::mem::replace(&mut from, run.tags.end)..run.tags.start);
            });
        }
        settled.push(from..sent.tags.end);
        settled.retain(|tags| !tags.is_empty());
        settled
    }

    /// Goes on with the message during which a session's window shut.
    pub(super) fn resume(&mut self, channel: usize, output: &mut Output) {
        let session = &mut self.sessions[channel];
        if let Some(remainder) = session.remainder.take_if(|_| session.peer_window > 0) {
            let Remainder { link, id, sending, rest } = remainder;
            let max_size = self.writer.max_frame_size;
            session.write_transfers(link, id, sending, (&rest).into(), max_size, output);
        }
    }

    #[inline]
    pub(super) fn on_disposition(&mut self, channel: u16, frame: Disposition) -> Result<(), Error> {
        let Disposition { role, first, last, settled, state } = frame;
        let transaction = match &state {
            Some(DeliveryState::Transactional(id, _)) if role == Role::Receiver => Some(id),
            _ => None,
        };
        let dropped = || transaction.map(|id| Event::WorkDropped(Box::new(*id)));
        let Some(channel) = self.our_channel(channel)? else {
            self.events.extend(dropped());
            return Ok(());
        };
        let span = last.unwrap_or(first).wrapping_sub(first);
        if span.cast_signed() < 0 {
            let fault = "a disposition's last delivery comes before its first";
            return Err(Error::new(condition::INVALID_FIELD, fault));
        }
        // We keep nothing of what we receive, so a sender's settling it is no news.
        if role == Role::Receiver {
            let unsettled = &mut self.sessions[channel].unsettled;
            let start = unsettled.unwrap(first);
            let ids = start..start + u64::from(span) + 1;
            let mut unknown = ids.end - ids.start;
            unsettled.visit_all(ids.clone(), settled, |sent, is_attached| {
                unknown -= sent.tags.end - sent.tags.start;
                if is_attached || transaction.is_some() {
                    let state = state.clone();
                    self.events.push_back(Event::Disposition { sent, state, settled });
                }
            });
            if unknown > 0 && unsettled.may_have_forgotten(&ids) {
                self.events.extend(dropped());
            }
        }
        Ok(())
    }
}

impl Session {
    /// Writes frames while the window allows, and keeps the rest. True if nothing is left.
    #[inline]
    fn write_transfers(
        &mut self,
        link: LinkId,
        id: u32,
        sending: Sending,
        Payload { mut head, mut tail, owner }: Payload<'_>,
        max_frame_size: usize,
        output: &mut Output,
    ) -> bool {
        let tag = sending.tag.to_be_bytes();
        let tag = &tag[(sending.tag | 1).leading_zeros() as usize / 8..];
        let settled = Some(sending.settled);
        let plain = PlainTransfer { handle: link.handle, delivery_id: id, tag, settled };
        let room = max_frame_size - TRANSFER_OVERHEAD;
        while self.peer_window > 0 {
            let (of_head, of_tail);
            (of_head, head) = head.split_at(head.len().min(room));
            (of_tail, tail) = tail.split_at(tail.len().min(room - of_head.len()));
            let more = !(head.is_empty() && tail.is_empty());
            let size = of_head.len() + of_tail.len();
            if more || sending.transaction.is_some() {
                let state = sending.transaction.map(|id| DeliveryState::Transactional(id, None));
                let transfer = Transfer { more, state, ..plain.into() };
                frame::write(frame::AMQP, link.channel, &transfer, size, output.frames());
            } else {
                plain.write(link.channel, size, output.frames());
            }
            output.frames().extend_from_slice(of_head);
            output.share(owner, of_tail);
            self.peer_window -= 1;
            self.next_outgoing_id = self.next_outgoing_id.wrapping_add(1);
            if !more {
                return true;
            }
        }
        let rest = match head {
            [] if owner.as_ptr_range().contains(&tail.as_ptr()) => owner.slice_ref(tail),
            _ => [head, tail].concat().into(),
        };
        self.remainder = Some(Remainder { link, id, sending, rest });
        false
    }
}
