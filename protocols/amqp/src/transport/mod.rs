//! Either end of an AMQP connection: SASL, sessions, links, credit and settlement.
//!
//! A [`Transport`] owns no socket. After each read, call [`Transport::poll_event`] until it returns
//! `None` and handle each [`Event`]. Then call [`Transport::flush`] and write out the [`Output`].
//!
//! ```
//! use bytes::{Bytes, BytesMut};
//! use ferrymq_amqp::codec::{Attach, Error};
//! use ferrymq_amqp::transport::{Config, Event, Login, SendOptions, Transport};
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
//!                     transport.send(link, SendOptions::settled(0), message.into(), output);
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

mod config;
mod event;
mod handshake;
mod incoming;
mod link;
mod outgoing;
mod reader;
mod serial;
mod session;
mod session_table;
mod shared;
mod unsettled;
mod writer;

use std::ops::Range;
use std::task::Poll;
use std::time::Duration;

use bytes::BytesMut;
use ferrymq_jms::heap::{Buffer, HeapSize};
use ferrymq_jms::{HeapSpool, Heartbeats, Message, Output, Spool};

pub use self::config::Config;
pub use self::event::{
    Event, IncomingDelivery, LinkId, ReceivedDeliveries, SentDeliveries, SessionId,
};
use self::handshake::Handshake;
pub use self::handshake::Login;
use self::link::Link;
pub use self::outgoing::{Payload, SendOptions};
use self::reader::{ReadStep, read_frame};
use self::session_table::SessionTable;
use self::shared::Shared;
use crate::codec::{Attach, DeliveryState, Disposition, Encoded, Error, Role, TxnId, frame};

/// The most bytes that our attach adds to the fields that it echoes from the peer's.
const ATTACH_ANSWER_OVERHEAD: usize = 128;

/// One end of a connection. Methods that name a session or link that no longer exists do nothing.
#[derive(Debug)]
pub struct Transport {
    handshake: Handshake,
    sessions: SessionTable,
    shared: Shared,
}

/// The size is that at the last [`Transport::flush`].
impl HeapSize for Transport {
    #[inline]
    fn heap_size(&self) -> usize {
        self.sessions.heap_size() + self.shared.heap_size()
    }
}

impl Transport {
    /// Creates the server's end of a connection, which offers these SASL mechanisms.
    pub fn accept(config: Config, mechanisms: &[&'static str]) -> Self {
        let shared = Shared::new(config);
        let handshake = Handshake::accept(&shared, mechanisms);
        Self { handshake, sessions: SessionTable::default(), shared }
    }

    /// Creates the client's end. It may [begin](Self::begin) sessions after [`Event::Opened`].
    pub fn dial(config: Config, login: Login, output: &mut Output) -> Self {
        let mut shared = Shared::new(config);
        let handshake = Handshake::dial(&mut shared, login, output);
        Self { handshake, sessions: SessionTable::default(), shared }
    }

    /// Consumes frames from `input` until one causes an event. Returns `None` if it needs more
    /// input.
    ///
    /// # Errors
    /// The peer broke the protocol or refused our login, and no more input will be read. Pass the
    /// error to [`Self::close`].
    #[inline(always)]
    pub fn poll_event(
        &mut self,
        input: &mut BytesMut,
        output: &mut Output,
    ) -> Result<Option<Event>, Error> {
        self.poll_event_with(input, output, &mut HeapSpool)
    }

    /// Works like [`Self::poll_event`], but collects multi-frame messages in `spool`.
    #[inline(always)]
    pub(crate) fn poll_event_with(
        &mut self,
        input: &mut BytesMut,
        output: &mut Output,
        spool: &mut dyn Spool,
    ) -> Result<Option<Event>, Error> {
        let Self { handshake, sessions, shared } = self;
        while shared.events.is_empty() {
            if let Some(completed) = &mut shared.completed {
                let Poll::Ready(event) = completed.finish() else { return Ok(None) };
                shared.completed = None;
                return Ok(Some(event));
            }
            let step = if handshake.expects_frames() {
                read_frame(handshake, sessions, shared, input, output, spool)
            } else {
                let consumed = handshake.read(shared, input, output);
                consumed.map(|any| if any { ReadStep::Consumed } else { ReadStep::Incomplete })
            };
            match step {
                Ok(ReadStep::Message(start, size)) => {
                    let payload = input.split_to(size).freeze();
                    return Ok(Some(Event::Message(start.with_payload(payload))));
                }
                Ok(ReadStep::Consumed) => {}
                Ok(ReadStep::Incomplete) => return Ok(None),
                Err(error) => {
                    handshake.stop_reading();
                    return Err(error);
                }
            }
        }
        Ok(shared.events.pop_front())
    }

    /// Writes the disposition that was held back in case the next one would extend its range.
    /// This also frees spare capacity, and brings the transport's heap size up to date.
    #[inline]
    pub fn flush(&mut self, output: &mut Output) {
        self.shared.writer.flush(output);
        self.shared.events.trim();
        self.sessions.recount();
    }

    /// Answers an [`Event::Login`] with a SASL challenge.
    pub fn challenge(&mut self, challenge: &[u8], output: &mut Output) {
        self.handshake.challenge(challenge, output);
    }

    /// Answers an [`Event::Login`] with success. `proof` is the SASL outcome's additional data.
    pub fn admit(&mut self, proof: &[u8], output: &mut Output) {
        self.handshake.admit(proof, output);
    }

    /// Returns the settings, which may be changed until our open frame is written.
    pub(crate) fn config_mut(&mut self) -> &mut Config {
        &mut self.shared.config
    }

    /// Adds a property to our open frame, if the frame still fits the peer's max-frame-size.
    pub(crate) fn offer_property(&mut self, key: &str, value: Encoded) {
        let size = frame::MIN_MAX_SIZE as usize + key.len() + value.size();
        if size <= self.shared.writer.max_frame_size {
            self.shared.config.open.properties.0.push((key.into(), value));
        }
    }

    /// Writes our open frame, unless it has been written.
    pub fn open(&mut self, output: &mut Output) {
        self.handshake.open(&mut self.shared, output);
    }

    /// Closes the connection. Before the open frames, this writes what the handshake allows in
    /// place of a close frame, such as a failed SASL outcome.
    pub fn close(&mut self, error: Option<Error>, output: &mut Output) {
        self.handshake.close(&mut self.shared, error, output);
        self.sessions = SessionTable::default();
        (self.shared.partial_bytes, self.shared.partial_count) = (0, 0);
    }

    /// Writes an empty frame, if the connection is open.
    pub fn heart_beat(&self, output: &mut Output) {
        if self.handshake.is_open() {
            output.frames().extend_from_slice(&frame::EMPTY);
        }
    }

    /// Returns the heartbeat intervals. A peer that asks for no heartbeats need not send any.
    pub fn heartbeats(&self) -> Heartbeats {
        // Section 2.4.5: each end announces half of the idle time that it really allows.
        self.heartbeats_allowing(|announced| 2 * announced)
    }

    /// Like [`Self::heartbeats`]. `silence` turns the idle time-out that this end has announced
    /// into the time for which the peer may really be silent.
    pub(crate) fn heartbeats_allowing(&self, silence: impl Fn(Duration) -> Duration) -> Heartbeats {
        let local = self.shared.config.open.idle_time_out.filter(|millis| *millis > 0);
        let allowed = local.map(|millis| silence(Duration::from_millis(millis.into())));
        let remote = self.handshake.peer_idle_time_out();
        Heartbeats {
            send_within: remote.map(|time_out| time_out / 2),
            expect_within: remote.and(allowed),
        }
    }

    /// Begins a session. Links may be attached to it at once.
    ///
    /// # Errors
    /// The connection is not open, or has as many sessions as one end allows.
    pub fn begin(&mut self, output: &mut Output) -> Result<SessionId, Error> {
        if !self.handshake.is_open() {
            return Err(Error::illegal_state("the connection is not open"));
        }
        let session = self.sessions.add(&mut self.shared)?;
        session.begin(&mut self.shared, None, output);
        Ok(session.id())
    }

    /// Ends a session with all its links, or answers the peer's end.
    pub fn end(&mut self, id: SessionId, error: Option<Error>, output: &mut Output) {
        self.sessions.end(&mut self.shared, id, error, output);
    }

    /// Attaches a link, filling in `handle`, `initial-delivery-count` and `max-message-size`.
    ///
    /// # Errors
    /// The session has ended, is already attaching a link of that name, or has too many links.
    pub fn attach(
        &mut self,
        session: SessionId,
        attach: Attach,
        output: &mut Output,
    ) -> Result<LinkId, Error> {
        match self.sessions.get_mut(session).filter(|session| !session.is_attaching(&attach)) {
            Some(session) => session.attach(&mut self.shared, attach, output),
            None => Err(Error::illegal_state(
                "the session has ended, or is attaching a link of that name",
            )),
        }
    }

    /// Answers [`Event::Attaching`], filling in the role and the same fields as [`Self::attach`].
    /// To refuse the link, answer with a null local terminus, and then [detach](Self::detach).
    pub fn answer_attach(&mut self, id: LinkId, attach: Attach, output: &mut Output) {
        if let Some(session) = self.sessions.of_link_mut(id) {
            session.write_attach(&mut self.shared, id, attach, output);
        }
    }

    /// Returns whether this end has attached a link and has not detached it.
    #[inline]
    pub fn is_attached(&self, id: LinkId) -> bool {
        self.sessions.link(id).is_some_and(Link::is_attached)
    }

    /// Returns whether an answer that echoes `attach` would fit the peer's max-frame-size.
    pub(crate) fn can_echo(&self, attach: &Attach) -> bool {
        Encoded::new(attach).size() + ATTACH_ANSWER_OVERHEAD <= self.shared.writer.max_frame_size
    }

    /// Detaches an attached link, or answers the peer's detach. Its unsettled deliveries are
    /// forgotten.
    pub fn detach(&mut self, id: LinkId, closed: bool, error: Option<Error>, output: &mut Output) {
        if let Some(session) = self.sessions.of_link_mut(id) {
            session.detach(&mut self.shared, id, closed, error, output);
        }
    }

    /// Returns a link's credit: how many more messages its sender may send.
    #[inline]
    pub fn credit(&self, link: LinkId) -> u32 {
        self.sessions.link(link).map_or(0, Link::credit)
    }

    /// Returns whether a drain has been requested on a link and is not complete.
    pub fn is_draining(&self, link: LinkId) -> bool {
        self.sessions.link(link).is_some_and(Link::is_draining)
    }

    /// Sets the peer's credit, replacing any earlier grant. With `drain`, the peer returns the
    /// credit that it cannot use at once. Call this after [`Event::Attached`] or
    /// [`Self::answer_attach`].
    pub fn grant(&mut self, id: LinkId, credit: u32, drain: bool, output: &mut Output) {
        if let Some(session) = self.sessions.of_link_mut(id) {
            session.grant(&mut self.shared, id, credit, drain, output);
        }
    }

    /// Completes a drain that the peer requested, by returning the remaining credit.
    pub fn finish_drain(&mut self, id: LinkId, output: &mut Output) {
        if let Some(session) = self.sessions.of_link_mut(id) {
            session.finish_drain(&mut self.shared, id, output);
        }
    }

    /// Returns whether a link has credit and the peer's session window is open. Ask again after
    /// [`Event::Flow`] and [`Event::Writable`].
    #[inline]
    pub fn can_send(&self, id: LinkId) -> bool {
        self.sessions.of_link(id).is_some_and(|session| session.can_send(id))
    }

    /// Sends a message in as many frames as it needs. Returns false if the peer's session window
    /// closed before the last frame. The remaining frames are written when it reopens.
    ///
    /// # Panics
    /// Panics unless [`Self::can_send`] is true.
    #[inline]
    pub fn send(
        &mut self,
        link: LinkId,
        options: SendOptions,
        payload: Payload<'_>,
        output: &mut Output,
    ) -> bool {
        let session = self.sessions.of_link_mut(link).filter(|session| session.can_send(link));
        let session = session.expect("a link that sends has credit and an open session window");
        session.send(link, options, payload, self.shared.writer.max_frame_size, output)
    }

    /// Works like [`Self::send`] for a payload that was rendered from `message`. The message's
    /// memory counts until the last of those bytes is written.
    #[inline]
    pub(crate) fn send_message(
        &mut self,
        link: LinkId,
        options: SendOptions,
        (message, payload): (&Message, Payload<'_>),
        output: &mut Output,
    ) -> bool {
        let is_complete = self.send(link, options, payload, output);
        output.retain_until_written(message);
        if !is_complete && let Some(session) = self.sessions.of_link_mut(link) {
            session.outgoing.retain_until_sent(message.clone());
        }
        is_complete
    }

    /// Returns whether part of a link's last message still waits for the peer's session window.
    pub(crate) fn is_sending(&self, link: LinkId) -> bool {
        self.sessions.of_link(link).is_some_and(|session| session.outgoing.is_sending(link))
    }

    /// Settles sent deliveries that the peer has not settled. Call [`Self::flush`] after a batch.
    pub fn settle_sent(
        &mut self,
        sent: &SentDeliveries,
        state: &DeliveryState,
        output: &mut Output,
    ) {
        if let Some(session) = self.sessions.of_link_mut(sent.link)
            && session.link(sent.link).is_some()
        {
            session.outgoing.settle(sent, state, &mut self.shared.writer, output);
        }
    }

    /// Returns the tags among `sent` that are settled, or all of them if the link no longer exists.
    pub(crate) fn settled_among(&mut self, sent: &SentDeliveries) -> Vec<Range<u64>> {
        match self.sessions.of_link_mut(sent.link) {
            Some(session) if session.link(sent.link).is_some() => {
                session.outgoing.settled_among(sent)
            }
            _ => vec![sent.tags.clone()],
        }
    }

    /// Sends the outcome of received deliveries, unless the peer has already settled them. Call
    /// [`Self::flush`] after a batch.
    #[inline]
    pub fn settle(
        &mut self,
        delivery: ReceivedDeliveries,
        state: DeliveryState,
        output: &mut Output,
    ) {
        if !delivery.settled && self.is_attached(delivery.link) {
            let disposition = Disposition {
                role: Role::Receiver,
                first: delivery.id,
                last: (delivery.more > 0).then(|| delivery.id + delivery.more),
                settled: !delivery.settle_second,
                state: Some(state),
            };
            self.shared.writer.disposition(delivery.link.channel, disposition, output);
        }
    }

    /// Returns whether a message of this transaction is partly received.
    pub(crate) fn is_receiving_in(&self, transaction: TxnId) -> bool {
        self.shared.partial_bytes > 0 && self.sessions.is_receiving_in(transaction)
    }
}
