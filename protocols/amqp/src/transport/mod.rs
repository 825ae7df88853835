//! Either end of an AMQP connection: the login, sessions, links, credit and settlement.
//!
//! A [`Transport`] owns no socket. Give [`Transport::poll_event`] what was read until it returns
//! `None`, act on each [`Event`], call [`Transport::flush`], and write what is in the [`Output`].
//!
//! ```
//! use bytes::{Bytes, BytesMut};
//! use ferrymq_amqp::codec::{Attach, Error};
//! use ferrymq_amqp::transport::{Config, Event, Login, Sending, Transport};
//! use ferrymq_jms::Output;
//!
//! /// Sends `message` to a queue as often as the peer allows.
//! fn on_read(
//!     transport: &mut Transport,
//!     input: &mut BytesMut,
//!     output: &mut Output,
//!     message: &Bytes,
//! ) -> Result<(), Error> {
//!     while let Some(event) = transport.poll_event(input, output)? {
//!         match event {
//!             Event::Opened(_) => {
//!                 let session = transport.begin(output)?;
//!                 transport.attach(session, Attach::sender("orders-1", "orders"), output)?;
//!             }
//!             Event::Flow(link) => {
//!                 while transport.can_send(link) {
//!                     transport.send(link, Sending::settled(0), message.into(), output);
//!                 }
//!             }
//!             _ => {}
//!         }
//!     }
//!     transport.flush(output);
//!     Ok(())
//! }
//!
//! let mut output = Output::default();
//! let transport = Transport::dial(Config::new("example"), Login::Anonymous, &mut output);
//! ```

mod event;
mod flow;
mod handshake;
mod link;
mod receive;
mod send;
mod session;
mod unsettled;
mod writer;

use std::collections::VecDeque;
use std::task::Poll;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use ferrymq_jms::{HeapSpool, Heartbeats, Limits, Output, Spool};
use foldhash::HashMap;
use slab::Slab;

pub use self::event::{Event, Incoming, LinkId, Received, Sent, SessionId};
pub use self::handshake::Login;
use self::handshake::{Awaiting, Spoken};
use self::receive::{Assembly, Start};
pub use self::send::{Payload, Sending};
use self::session::Session;
use self::writer::Writer;
use crate::codec::frame::{self, Frame};
use crate::codec::{
    Composite, Decode, Disposition, Error, Item, Open, Performative, PlainTransfer, Transfer,
    condition, descriptor,
};

/// How many of the largest messages a connection's half-received ones may come to in all.
const MAX_HALF_RECEIVED: usize = 32;

/// What one end tells the other, and what it puts up with.
#[derive(Clone, Debug)]
pub struct Config {
    /// Our open frame.
    pub open: Open,
    /// The size of the largest message that we take.
    pub message_size: usize,
    /// How many bytes the peer may send up to the end of its open frame.
    pub login_size: usize,
    /// How many links there may be at once, on all sessions. [`Open::channel_max`] limits those.
    pub links: usize,
}

impl Config {
    /// Frames of 1 MiB, heart-beats every 30 seconds, and the default [`Limits`].
    pub fn new(container_id: &str) -> Self {
        Self::with_limits(container_id, &Limits::default())
    }

    /// The same, with other limits.
    pub fn with_limits(container_id: &str, limits: &Limits) -> Self {
        let open = Open {
            container_id: container_id.into(),
            max_frame_size: 1 << 20,
            channel_max: limits.sessions.saturating_sub(1).try_into().unwrap_or(u16::MAX),
            idle_time_out: Some(30_000),
            ..Open::default()
        };
        let Limits { message_size, login_size, links, .. } = *limits;
        Self { open, message_size, login_size, links }
    }
}

/// One end of a connection.
///
/// Methods that name a session or link that has gone do nothing.
#[derive(Debug)]
pub struct Transport {
    config: Config,
    awaiting: Awaiting,
    spoken: Spoken,
    /// What is left of [`Config::login_size`].
    login_left: usize,
    peer_idle_time_out: Option<Duration>,
    peer_channel_max: u16,
    writer: Writer,
    /// By our channel.
    sessions: Slab<Session>,
    /// Our channel for each of the peer's.
    channels: HashMap<u16, u16>,
    link_count: usize,
    /// Tells apart the sessions and links that use one channel or handle in turn.
    next_serial: u64,
    /// The size of all half-received messages.
    partial_bytes: usize,
    /// A message whose last frame is in. No other is read until the spool gives it back.
    assembled: Option<Box<Assembly>>,
    events: VecDeque<Event>,
}

/// What came of trying to read a frame or a protocol header.
#[repr(u64)]
enum Step {
    /// Not all of it is there yet.
    Starved,
    Taken,
    /// It held a whole message, whose payload of this size is now first in the input.
    Message(Start, usize),
}

impl Transport {
    fn new(config: Config, awaiting: Awaiting) -> Self {
        Self {
            login_left: config.login_size,
            config,
            awaiting,
            spoken: Spoken::Nothing,
            peer_idle_time_out: None,
            peer_channel_max: 0,
            writer: Writer::new(),
            sessions: Slab::new(),
            channels: HashMap::default(),
            link_count: 0,
            next_serial: 0,
            partial_bytes: 0,
            assembled: None,
            events: VecDeque::new(),
        }
    }

    /// Consumes frames from `input` until one has something to tell. `None` asks for more input.
    ///
    /// # Errors
    /// The peer broke the protocol or refused our login, and no more input will be read. Tell it
    /// so with [`Self::close`].
    #[inline(always)]
    pub fn poll_event(
        &mut self,
        input: &mut BytesMut,
        output: &mut Output,
    ) -> Result<Option<Event>, Error> {
        self.poll_event_with(input, output, &mut HeapSpool)
    }

    /// As [`Self::poll_event`], but a message of several frames waits for its last in `spool`.
    #[inline(always)]
    pub(crate) fn poll_event_with(
        &mut self,
        input: &mut BytesMut,
        output: &mut Output,
        spool: &mut dyn Spool,
    ) -> Result<Option<Event>, Error> {
        while self.events.is_empty() {
            if let Some(assembled) = &mut self.assembled {
                let Poll::Ready(event) = assembled.finish() else { return Ok(None) };
                self.assembled = None;
                return Ok(Some(event));
            }
            let step = match self.awaiting {
                Awaiting::Frames => self.read_frame(input, output, spool),
                _ => self.read_handshake(input, output),
            };
            match step {
                Ok(Step::Message(start, size)) => {
                    return Ok(Some(Event::Message(start.with(input.split_to(size).freeze()))));
                }
                Ok(Step::Taken) => {}
                Ok(Step::Starved) => return Ok(None),
                Err(error) => {
                    self.awaiting = Awaiting::Nothing;
                    return Err(error);
                }
            }
        }
        Ok(self.events.pop_front())
    }

    /// Writes the disposition that was held back in case the next one would extend its range.
    #[inline]
    pub fn flush(&mut self, output: &mut Output) {
        self.writer.flush(output);
    }

    /// Writes an empty frame, if the connection is open.
    pub fn heart_beat(&self, output: &mut Output) {
        if self.spoken == Spoken::Open {
            output.frames().extend_from_slice(&frame::EMPTY);
        }
    }

    /// The heart-beats that were agreed. A peer that asked for none may itself stay silent.
    pub fn heartbeats(&self) -> Heartbeats {
        // Section 2.4.5: each side states half of the silence that it really allows.
        let ours = self.config.open.idle_time_out.filter(|millis| *millis > 0);
        let allowed = ours.map(|millis| 2 * Duration::from_millis(millis.into()));
        Heartbeats {
            send_within: self.peer_idle_time_out.map(|time_out| time_out / 2),
            expect_within: self.peer_idle_time_out.and(allowed),
        }
    }

    /// Handles one frame of an open connection.
    #[inline(always)]
    fn read_frame(
        &mut self,
        input: &mut BytesMut,
        output: &mut Output,
        spool: &mut dyn Spool,
    ) -> Result<Step, Error> {
        let max_size = self.config.open.max_frame_size as usize;
        let Some(frame) = Frame::parse(input, max_size)? else { return Ok(Step::Starved) };
        let Frame { size, channel, body, .. } = frame;
        expect_kind(&frame, frame::AMQP)?;
        let (start, payload) = match PlainTransfer::parse(body) {
            Some((transfer, payload)) if self.spoken == Spoken::Open => {
                (self.on_transfer(channel, &transfer.into(), payload, output, spool)?, payload)
            }
            _ if body.is_empty() => (None, body),
            _ => self.on_frame(channel, body, output, spool)?,
        };
        let kept = if start.is_some() { payload.len() } else { 0 };
        input.advance(size - kept);
        Ok(start.map_or(Step::Taken, |start| Step::Message(start, kept)))
    }

    /// Handles the body of any frame. Returns what [`Self::on_transfer`] does, and the payload.
    #[inline(always)]
    fn on_frame<'a>(
        &mut self,
        channel: u16,
        body: &'a [u8],
        output: &mut Output,
        spool: &mut dyn Spool,
    ) -> Result<(Option<Start>, &'a [u8]), Error> {
        let (payload, item) = Item::parse(body)?;
        let start = match item.described()? {
            // These two are read in place: to move one through a `Performative` costs more.
            (descriptor::TRANSFER, list) if self.spoken == Spoken::Open => {
                self.on_transfer(channel, &Transfer::from_list(list)?, payload, output, spool)?
            }
            (descriptor::DISPOSITION, list) if self.spoken == Spoken::Open => {
                self.on_disposition(channel, Disposition::from_list(list)?).map(|()| None)?
            }
            _ => {
                self.on_performative(channel, Performative::decode(item)?, output).map(|()| None)?
            }
        };
        Ok((start, payload))
    }

    fn on_performative(
        &mut self,
        channel: u16,
        performative: Performative<'_>,
        output: &mut Output,
    ) -> Result<(), Error> {
        match performative {
            Performative::Close(close) => {
                self.awaiting = Awaiting::Nothing;
                self.events.push_back(Event::Closed(close.error));
                Ok(())
            }
            // What crossed our close on the wire is of no more use.
            _ if self.spoken == Spoken::Close => Ok(()),
            _ if self.spoken != Spoken::Open => Err(illegal("a frame came before our open")),
            Performative::Open(_) => Err(illegal("a second open came on one connection")),
            // While we are open, `on_frame` takes these itself.
            Performative::Transfer(_) | Performative::Disposition(_) => Ok(()),
            Performative::Begin(begin) => self.on_begin(channel, &begin, output),
            Performative::Attach(attach) => self.on_attach(channel, attach),
            Performative::Flow(flow) => self.on_flow(channel, &flow, output),
            Performative::Detach(detach) => self.on_detach(channel, detach, output),
            Performative::End(end) => self.on_end(channel, end),
        }
    }

    fn serial(&mut self) -> u64 {
        self.next_serial += 1;
        self.next_serial
    }
}

#[inline]
fn expect_kind(frame: &Frame<'_>, kind: u8) -> Result<(), Error> {
    if frame.kind == kind {
        return Ok(());
    }
    let fault = format!("a frame of type {} came in place of one of type {kind}", frame.kind);
    Err(Error::new(condition::FRAMING_ERROR, fault))
}

fn illegal(description: impl Into<String>) -> Error {
    Error::new(condition::ILLEGAL_STATE, description)
}

/// How far counter `a` is ahead of `b`, or zero if it is behind. Counters wrap (RFC 1982).
#[inline]
fn lead(a: u32, b: u32) -> u32 {
    a.wrapping_sub(b).cast_signed().max(0).cast_unsigned()
}
