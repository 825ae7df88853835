//! The broker's side of an OpenWire connection.

mod advisories;
mod consumer;
mod consumers;
mod destinations;
mod dispatches;
mod failure;
mod handshake;
mod producers;
mod replies;
mod session;
mod transactions;

use std::sync::Arc;
use std::time::Instant;
use std::vec::Drain;

use bytes::{Bytes, BytesMut};
use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{
    CloseReason, Condition, ConnectionClaim, Context, DetachReason, Event, Heartbeats, Limits,
    LoginRequest, LoginResult, Output, Phase, Refusal, RequestId,
};

use self::failure::{Class, Failure};
use self::handshake::Login;
use self::replies::{Answer, Replies};
use self::session::Session;
use crate::codec::command::KeepAliveInfo;
use crate::codec::{CommandHeader, Decode, Decoder, Frame, WireFormatInfo, type_code};

/// Other connections get a turn once this many bytes have been decompressed or searched. That work is
/// not bounded by the size of the input.
const COST_PER_TURN: usize = 4 << 20;

/// A command's size is at most that of a selector and this much more.
const COMMAND_OVERHEAD: usize = 256 << 10;

/// The broker's side of one OpenWire connection. It owns no socket and reads no clock.
pub struct Connection {
    decoder: Decoder,
    limits: Limits,
    broker_id: Arc<str>,
    id: u64,
    heartbeats: Heartbeats,
    /// The name and version of the client's library, if it gave them.
    product: Option<String>,
    replies: Replies,
    /// `Some` once the client has logged in.
    session: Option<Box<Session>>,
    state: State,
    has_deferred_input: bool,
}

enum State {
    /// The client's `WireFormatInfo` has not arrived yet.
    Negotiating,
    Reading,
    /// The login request is kept here until the server takes it.
    LoggingIn(Box<(Login, Option<LoginRequest>)>),
    /// The connection closes once the router has confirmed this request id.
    Closing(RequestId, CloseReason),
    Closed(CloseReason),
}

impl Connection {
    /// Creates a connection that waits for the client's `WireFormatInfo`. `broker_id` must differ
    /// between brokers, and `id` between the connections of one broker.
    pub fn new(limits: Limits, broker_id: Arc<str>, id: u64) -> Self {
        Self {
            decoder: Decoder::new(limits.login_size, 0),
            limits,
            broker_id,
            id,
            heartbeats: Heartbeats::default(),
            product: None,
            replies: Replies::default(),
            session: None,
            state: State::Negotiating,
            has_deferred_input: false,
        }
    }

    fn negotiate(&mut self, output: &mut Output, frame: &[u8]) -> Result<(), Refusal> {
        let offer = WireFormatInfo::parse(frame, &self.limits)?;
        self.replies = handshake::answer_offer(&offer, &self.broker_id, output)?;
        self.heartbeats = handshake::heartbeats(&offer, &self.limits);
        self.product = handshake::product(&offer);
        self.state = State::Reading;
        Ok(())
    }

    /// Handles a frame that follows the negotiation. An error closes the connection.
    #[inline]
    fn handle_frame(&mut self, context: &mut Context<'_>, frame: &Frame) -> Result<(), Refusal> {
        let (Frame::Whole(bytes) | Frame::Refused { head: bytes, .. }) = frame;
        let (fields, (code, header)) = decode_start(bytes)?;
        let result = match (code, &mut self.session) {
            (type_code::KEEP_ALIVE_INFO, _) if header.response_required => {
                self.replies.write(context.output, &KeepAliveInfo {});
                return Ok(());
            }
            (type_code::KEEP_ALIVE_INFO | type_code::CONNECTION_CONTROL, _) => Ok(Answer::Now),
            (type_code::SHUTDOWN_INFO, _) => {
                self.state =
                    State::Closing(context.broker.barrier(), CloseReason::ClientClosed(None));
                Ok(Answer::Now)
            }
            (type_code::BROKER_INFO, _) => Err(Failure::fatal(Condition::Unsupported.because(
                "FerryMQ cannot join a network of ActiveMQ brokers; use a bridge instead",
            ))),
            (_, Some(session)) if type_code::is_message(code) => {
                return session.send(context, &mut self.replies, header, frame);
            }
            (_, Some(session)) => session.handle(context, &mut self.replies, code, fields),
            (type_code::CONNECTION_INFO, None) => {
                let login = Login::read(header, fields, &self.replies, &self.limits)?;
                self.state = State::LoggingIn(login.into());
                return Ok(());
            }
            (_, None) => Err(Failure::fatal(
                Condition::Malformed.because("the first command must be ConnectionInfo"),
            )),
        };
        self.replies.answer(context, header, result)
    }

    fn log_in(&mut self, context: &mut Context<'_>, login: Login) -> Result<(), Failure> {
        let (version, limits) = (self.replies.version(), self.limits);
        handshake::write_broker_info(&self.replies, &self.broker_id, &login.user, context.output);
        let command_size = limits.selector_size + COMMAND_OVERHEAD;
        self.decoder.set_limits(command_size, limits.message_size);
        let (client_id, product) = (login.client_id.clone(), self.product.take());
        let session = Session::new(login, product, version, limits, self.id, context.now);
        self.session.insert(session.into()).open(context, client_id.as_deref())
    }

    fn handle_event(
        &mut self,
        context: &mut Context<'_>,
        event: Event,
        later: &mut Drain<'_, Event>,
    ) {
        let confirmed = match event {
            Event::Confirmed(request) | Event::Refused(request, _) => Some(request),
            _ => None,
        };
        if let Some(session) = &mut self.session {
            session.handle_event(context, &mut self.replies, event, later);
        }
        if let State::Closing(awaited, reason) = &self.state
            && Some(*awaited) <= confirmed
        {
            self.finish(context.output, reason.clone());
        }
    }

    /// Closes the connection, after any pending responses.
    #[cold]
    fn refuse(&mut self, context: &mut Context<'_>, refusal: Refusal) {
        if let Some(session) = &mut self.session {
            let is_silent = refusal.condition == Condition::TimedOut;
            let reason = if is_silent { DetachReason::Lost } else { DetachReason::Unsure };
            session.remove_consumers(context, reason);
        }
        let reason = CloseReason::Refused(refusal);
        match self.replies.last_awaited() {
            Some(request) => self.state = State::Closing(request, reason),
            None => self.finish(context.output, reason),
        }
    }

    fn finish(&mut self, output: &mut Output, reason: CloseReason) {
        if let CloseReason::Refused(refusal) = &reason {
            // A client that fails over recovers from these by itself, and its program must not take
            // them for the end of the connection.
            let is_passing = matches!(
                refusal.condition,
                Condition::ShuttingDown | Condition::TakenOver | Condition::TimedOut
            );
            if !(is_passing && self.session.as_ref().is_some_and(|open| open.is_fault_tolerant())) {
                self.replies.report(output, refusal.clone());
            }
        }
        self.state = State::Closed(reason);
    }
}

#[inline]
fn decode_start(frame: &Bytes) -> Result<(&[u8], (u8, CommandHeader)), Refusal> {
    Decode::decode(frame).map_err(|error| crate::codec::DecodeError::from(error).into())
}

impl ferrymq_jms::Connection for Connection {
    fn handle_input(&mut self, context: &mut Context<'_>, input: &mut BytesMut) {
        self.has_deferred_input = false;
        if let Some(session) = &mut self.session {
            session.begin_input(context);
        }
        while matches!(self.state, State::Negotiating | State::Reading) {
            if self.session.as_ref().is_some_and(|open| open.cost() > COST_PER_TURN) {
                self.has_deferred_input = !input.is_empty();
                break;
            }
            let handled = match (self.decoder.decode(input, context.spool), &self.state) {
                (Ok(None), _) => break,
                (Ok(Some(Frame::Whole(frame))), State::Negotiating) => {
                    self.negotiate(context.output, &frame)
                }
                (Ok(Some(frame)), _) => self.handle_frame(context, &frame),
                (Err(refusal), _) => Err(refusal),
            };
            if let Err(refusal) = handled {
                self.refuse(context, refusal);
            }
        }
        if let Some(session) = &mut self.session {
            session.end_input(context);
        }
        if matches!(self.state, State::Closing(..) | State::Closed(_)) {
            input.clear();
        }
    }

    fn poll_login(&mut self) -> Option<LoginRequest> {
        let State::LoggingIn(waiting) = &mut self.state else { return None };
        waiting.1.take()
    }

    fn claim(&self) -> Option<ConnectionClaim<'_>> {
        let State::LoggingIn(waiting) = &self.state else { return None };
        Some(ConnectionClaim { id: &waiting.0.connection_id, is_reconnect: waiting.0.is_reconnect })
    }

    fn has_deferred_input(&self) -> bool {
        self.has_deferred_input
    }

    fn handle_login_result(&mut self, context: &mut Context<'_>, result: LoginResult) {
        let login = match std::mem::replace(&mut self.state, State::Reading) {
            State::LoggingIn(waiting) => waiting.0,
            other => return self.state = other,
        };
        let (header, is_reconnect) = (login.header, login.is_reconnect);
        let opened = match result {
            LoginResult::Denied(refusal) if refusal.condition == Condition::Forbidden => {
                Err(Failure::fatal(refusal).with_class(Class::Login))
            }
            LoginResult::Denied(refusal) => Err(Failure::fatal(refusal)),
            LoginResult::Admitted(_) | LoginResult::Challenge(_) => self.log_in(context, login),
        };
        // A client that has reconnected ignores the response, and tries again if the socket closes.
        let opened = opened
            .map_err(|failure| Failure { is_fatal: failure.is_fatal || is_reconnect, ..failure });
        if let Err(refusal) = self.replies.answer(context, header, opened.map(|()| Answer::Now)) {
            match header.response_required && !is_reconnect {
                true => self.state = State::Closed(CloseReason::Refused(refusal)),
                false => self.refuse(context, refusal),
            }
        }
    }

    fn handle_events(&mut self, context: &mut Context<'_>, mut events: Drain<'_, Event>) {
        while let Some(event) = events.next() {
            self.handle_event(context, event, &mut events);
        }
    }

    fn handle_timers(&mut self, context: &mut Context<'_>, now: Instant) -> Option<Instant> {
        self.session.as_mut()?.handle_timers(context, now)
    }

    fn close(&mut self, context: &mut Context<'_>, reason: Refusal) {
        if !matches!(self.state, State::Closing(..) | State::Closed(_)) {
            self.refuse(context, reason);
        }
    }

    fn heart_beat(&mut self, output: &mut Output) {
        self.replies.write(output, &KeepAliveInfo {});
    }

    fn heartbeats(&self) -> Heartbeats {
        self.heartbeats
    }

    fn phase(&self) -> Phase<'_> {
        match &self.state {
            State::Reading if self.session.is_some() => Phase::Open,
            State::Negotiating | State::Reading | State::LoggingIn(_) => Phase::Greeting,
            State::Closing(..) => Phase::Closing,
            State::Closed(reason) => Phase::Closed(reason),
        }
    }

    fn state_size(&self) -> usize {
        let state = match &self.state {
            State::Negotiating | State::Reading => 0,
            // The server takes the credentials at once, so only the rest of the login stays here.
            State::LoggingIn(waiting) => waiting.0.heap_size(),
            State::Closing(_, reason) | State::Closed(reason) => reason.heap_size(),
        };
        self.decoder.heap_size()
            + self.product.heap_size()
            + self.replies.heap_size()
            + self.session.heap_size()
            + state
    }

    fn drop_caches(&mut self) {
        self.session.iter_mut().for_each(|session| session.drop_caches());
    }

    fn withholds_messages(&self) -> bool {
        // OpenWire has no flow control below the socket, so every delivery is written at once.
        false
    }
}
