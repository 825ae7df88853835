//! Reads the frames that follow the handshake, and dispatches each by its performative.

use bytes::{Buf, BytesMut};
use ferrymq_jms::{Output, Spool};

use super::event::Event;
use super::handshake::Handshake;
use super::incoming::DeliveryStart;
use super::session_table::SessionTable;
use super::shared::Shared;
use crate::codec::frame::{self, Frame};
use crate::codec::{
    Composite, Decode, Disposition, Error, Item, Performative, PlainTransfer, Transfer, descriptor,
};

/// The result of one attempt to read a frame or a protocol header.
#[repr(u64)]
pub(super) enum ReadStep {
    /// More input is needed.
    Incomplete,
    /// The frame or header was handled, and removed from the input.
    Consumed,
    /// The frame held a whole message, whose payload of this size is now first in the input.
    Message(DeliveryStart, usize),
}

/// Handles the first frame in `input`.
#[inline(always)]
pub(super) fn read_frame(
    handshake: &mut Handshake,
    sessions: &mut SessionTable,
    shared: &mut Shared,
    input: &mut BytesMut,
    output: &mut Output,
    spool: &mut dyn Spool,
) -> Result<ReadStep, Error> {
    let max_size = shared.config.open.max_frame_size as usize;
    let Some(frame) = Frame::parse(input, max_size)? else { return Ok(ReadStep::Incomplete) };
    let Frame { size, channel, body, .. } = frame;
    frame.expect_kind(frame::AMQP)?;
    let (start, payload) = match PlainTransfer::parse(body) {
        Some((transfer, payload)) if handshake.is_open() => {
            let transfer = &transfer.into();
            (sessions.on_transfer(shared, channel, transfer, payload, output, spool)?, payload)
        }
        _ if body.is_empty() => (None, body),
        _ => {
            let (payload, item) = Item::parse(body)?;
            let start = match item.described()? {
                // Transfers and dispositions are frequent, and are decoded in place because
                // moving them through a `Performative` is slower.
                (descriptor::TRANSFER, list) if handshake.is_open() => {
                    let transfer = &Transfer::from_list(list)?;
                    sessions.on_transfer(shared, channel, transfer, payload, output, spool)?
                }
                (descriptor::DISPOSITION, list) if handshake.is_open() => {
                    sessions.on_disposition(shared, channel, &Disposition::from_list(list)?)?;
                    None
                }
                _ => {
                    let performative = Performative::decode(item)?;
                    on_performative(handshake, sessions, shared, channel, performative, output)?;
                    None
                }
            };
            (start, payload)
        }
    };
    let kept = if start.is_some() { payload.len() } else { 0 };
    input.advance(size - kept);
    Ok(start.map_or(ReadStep::Consumed, |start| ReadStep::Message(start, kept)))
}

fn on_performative(
    handshake: &mut Handshake,
    sessions: &mut SessionTable,
    shared: &mut Shared,
    channel: u16,
    performative: Performative<'_>,
    output: &mut Output,
) -> Result<(), Error> {
    match performative {
        Performative::Close(close) => {
            handshake.stop_reading();
            shared.events.push_back(Event::Closed(close.error));
        }
        // Frames that the peer sent before it saw our close are ignored.
        _ if handshake.is_closed() => {}
        _ if !handshake.is_open() => {
            return Err(Error::illegal_state("a frame came before our open"));
        }
        Performative::Open(_) => {
            return Err(Error::illegal_state("a second open came on one connection"));
        }
        // While the connection is open, `read_frame` handles these itself.
        Performative::Transfer(_) | Performative::Disposition(_) => {}
        Performative::Begin(begin) => sessions.on_begin(shared, channel, &begin, output)?,
        Performative::End(end) => sessions.on_end(shared, channel, end)?,
        Performative::Attach(attach) => {
            if let Some(session) = sessions.for_frame(shared, channel)? {
                session.on_attach(shared, attach)?;
            }
        }
        Performative::Flow(flow) => {
            if let Some(session) = sessions.for_frame(shared, channel)? {
                session.on_flow(shared, &flow, output);
            }
        }
        Performative::Detach(detach) => {
            if let Some(session) = sessions.for_frame(shared, channel)? {
                session.on_detach(shared, detach, output);
            }
        }
    }
    Ok(())
}
