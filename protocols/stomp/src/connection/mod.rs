//! The broker's side of a STOMP connection.

mod addresses;
mod consumer_options;
mod declarations;
mod handshake;
mod receipts;
mod request;
mod session;
mod subscriptions;

use std::borrow::Cow;
use std::vec::Drain;

use bytes::BytesMut;
use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{
    CloseReason, Condition, Context, DetachReason, Event, Heartbeats, Limits, LoginRequest,
    LoginResult, Output, Phase, Refusal, RequestId, Spool,
};

use self::handshake::ConnectRequest;
use self::receipts::Receipts;
use self::session::{Settings, StompSession};
use crate::Dialect;
use crate::frame::{Command, Decoder, Frame, HEART_BEAT, Version, Writer};

/// The most bytes in the `message` header of an `ERROR`. Some clients fail on a long header, so the
/// full text is in the body.
const MAX_ERROR_HEADER: usize = 400;

/// The broker's side of one STOMP connection. It owns no socket and reads no clock.
pub struct Connection {
    decoder: Decoder,
    handler: Handler,
}

/// The connection's state, apart from the decoder. The two are separate because a frame borrows
/// from the decoder while it is handled.
struct Handler {
    settings: Settings,
    /// `Some` once `CONNECTED` has been sent.
    session: Option<StompSession>,
    heartbeats: Heartbeats,
    receipts: Receipts,
    state: State,
}

enum State {
    Reading,
    /// The `CONNECT` waits for the result of its login. The login request is kept here until the
    /// server takes it.
    LoggingIn(Box<(ConnectRequest, Option<LoginRequest>)>),
    /// The final frame is written once the router has confirmed this request id.
    Closing(RequestId, FinalFrame),
    Closed(CloseReason),
}

/// What the broker writes last before it closes the connection.
enum FinalFrame {
    /// The client sent `DISCONNECT`, so nothing follows the receipt that it may have asked for.
    ClientClosed,
    /// An `ERROR` frame, with the `receipt` of the frame that caused it.
    Error(Refusal, Option<String>),
}

impl Connection {
    /// Creates a connection that waits for `CONNECT`. `session_id` must be unique among the
    /// broker's connections.
    pub fn new(limits: Limits, dialect: Dialect, session_id: u64) -> Self {
        let before_login = Limits { message_size: limits.login_size, ..limits };
        Self {
            decoder: Decoder::new(Version::V1_0, &before_login),
            handler: Handler {
                settings: Settings { version: Version::V1_0, dialect, limits, session_id },
                session: None,
                heartbeats: Heartbeats::default(),
                receipts: Receipts::default(),
                state: State::Reading,
            },
        }
    }
}

impl ferrymq_jms::Connection for Connection {
    fn handle_input(&mut self, context: &mut Context<'_>, input: &mut BytesMut) {
        let Self { decoder, handler } = self;
        while matches!(handler.state, State::Reading) {
            let in_handshake = handler.session.is_none();
            // The spool may write to disk, so it is not available before login.
            let spool = (!in_handshake).then_some(&mut *context.spool as &mut dyn Spool);
            match decoder.decode_with(input, spool) {
                Ok(None) => return,
                Ok(Some(frame)) => {
                    if let Err(refusal) = handler.handle_frame(context, &frame) {
                        handler.refuse(context, refusal, frame.header("receipt"));
                    }
                }
                Err(refusal) if in_handshake && refusal.condition == Condition::TooLarge => {
                    let refusal = handshake::too_large(&handler.settings.limits);
                    handler.refuse(context, refusal, None);
                }
                Err(refusal) => handler.refuse(
                    context,
                    refusal,
                    decoder.header_of_failed_frame(input, "receipt"),
                ),
            }
            // A new decoder uses the negotiated version and the limits that apply after login. If
            // the connection is closing, this releases the buffer that the last frame kept alive.
            if !matches!(handler.state, State::Reading) {
                *decoder = Decoder::new(handler.settings.version, &handler.settings.limits);
            }
        }
        if !matches!(handler.state, State::LoggingIn(_)) {
            input.clear();
        }
    }

    fn poll_login(&mut self) -> Option<LoginRequest> {
        let State::LoggingIn(waiting) = &mut self.handler.state else { return None };
        waiting.1.take()
    }

    fn handle_login_result(&mut self, context: &mut Context<'_>, result: LoginResult) {
        let handler = &mut self.handler;
        match (std::mem::replace(&mut handler.state, State::Reading), result) {
            (State::LoggingIn(_), LoginResult::Denied(reason)) => {
                handler.refuse(context, reason, None)
            }
            (State::LoggingIn(waiting), LoginResult::Admitted(_)) => {
                if let Err(refusal) = handler.connect(context, waiting.0) {
                    handler.refuse(context, refusal, None);
                }
            }
            (state, _) => handler.state = state,
        }
    }

    fn handle_events(&mut self, context: &mut Context<'_>, mut events: Drain<'_, Event>) {
        while let Some(event) = events.next() {
            self.handler.handle_event(context, event, &mut events);
        }
    }

    fn close(&mut self, context: &mut Context<'_>, reason: Refusal) {
        if matches!(self.handler.state, State::Reading | State::LoggingIn(_)) {
            self.handler.refuse(context, reason, None);
        }
    }

    fn heart_beat(&mut self, output: &mut Output) {
        output.frames().extend_from_slice(HEART_BEAT);
        output.end_frame();
    }

    fn heartbeats(&self) -> Heartbeats {
        self.handler.heartbeats
    }

    fn state_size(&self) -> usize {
        let Handler { settings, session, receipts, state, .. } = &self.handler;
        let state = match state {
            State::Reading | State::Closing(_, FinalFrame::ClientClosed) => 0,
            // A login request has at most two readings of the password in the `CONNECT` frame.
            State::LoggingIn(waiting) if waiting.1.is_some() => 2 * settings.limits.login_size,
            State::LoggingIn(waiting) => waiting.0.client_id.heap_size(),
            State::Closing(_, FinalFrame::Error(why, receipt)) => {
                why.heap_size() + receipt.heap_size()
            }
            State::Closed(reason) => reason.heap_size(),
        };
        self.decoder.heap_size() + session.heap_size() + receipts.heap_size() + state
    }

    fn drop_caches(&mut self) {
        self.handler.session.iter_mut().for_each(StompSession::drop_caches);
    }

    fn withholds_messages(&self) -> bool {
        // STOMP has no flow control below the socket, so every delivery is written at once.
        false
    }

    fn phase(&self) -> Phase<'_> {
        match &self.handler.state {
            State::Reading if self.handler.session.is_none() => Phase::Greeting,
            State::LoggingIn(_) => Phase::Greeting,
            State::Reading => Phase::Open,
            State::Closing(..) => Phase::Closing,
            State::Closed(reason) => Phase::Closed(reason),
        }
    }
}

impl Handler {
    #[inline]
    fn handle_frame(
        &mut self,
        context: &mut Context<'_>,
        frame: &Frame<'_>,
    ) -> Result<(), Refusal> {
        // The body of a frame other than `SEND` is ignored, unless that would lose the next frame.
        if frame.swallows_next_frame() {
            let reason = format!("{} has no NUL before the next frame", frame.command().name());
            return Err(Condition::Malformed.because(reason));
        }
        let Some(session) = &mut self.session else {
            let connect = ConnectRequest::read(frame, &self.settings.limits)?;
            self.settings.version = connect.version;
            self.state = State::LoggingIn((connect, Some(handshake::login(frame))).into());
            return Ok(());
        };
        if frame.command() == Command::Send {
            let (request_id, receipt) = session.send(context, frame)?;
            if let Some(receipt) = receipt {
                self.receipts.push(request_id, &receipt);
            }
            return Ok(());
        }
        let receipt = frame.header("receipt");
        let request_id = match session.handle(context.broker, frame)? {
            None if receipt.is_some() => context.broker.barrier(),
            None => return Ok(()),
            Some(request_id) => request_id,
        };
        if let Some(receipt) = receipt {
            self.receipts.push(request_id, &receipt);
        }
        if frame.command() == Command::Disconnect {
            self.state = State::Closing(request_id, FinalFrame::ClientClosed);
        }
        Ok(())
    }

    /// Opens the session after a successful login, and writes `CONNECTED`.
    fn connect(
        &mut self,
        context: &mut Context<'_>,
        connect: ConnectRequest,
    ) -> Result<(), Refusal> {
        context.broker.greet(Some(&format!("STOMP {}", connect.version.name())))?;
        if let Some(client_id) = &connect.client_id {
            // RabbitMQ has no client ids, so its programs may give several connections the same one.
            context.broker.identify(client_id, self.settings.dialect != Dialect::RabbitMq)?;
        }
        context.broker.make_refusals_fatal();
        connect.write_connected(context.output.frames(), self.settings.session_id);
        context.output.end_frame();
        self.heartbeats = connect.heartbeats(&self.settings.limits);
        self.session = Some(StompSession::new(self.settings, connect.client_id, context.now));
        Ok(())
    }

    #[inline]
    fn handle_event(
        &mut self,
        context: &mut Context<'_>,
        event: Event,
        later: &mut Drain<'_, Event>,
    ) {
        let Some(session) = &mut self.session else { return };
        match event {
            Event::PeerBatch(_) | Event::TemporaryChanged(..) => {}
            Event::Delivery(first) => session.subscriptions.deliver(context, first, later),
            Event::Drained(consumer) => {
                session.subscriptions.end_browsing(context.output, consumer)
            }
            _ if matches!(self.state, State::Closed(_)) => {}
            Event::Cancelled(consumer, refusal) => {
                if session.subscriptions.forget(consumer).is_some() {
                    self.refuse(context, refusal, None);
                }
            }
            Event::Confirmed(request_id) => self.confirm(context, request_id),
            // A send to a deleted temporary destination is confirmed. An `ERROR` would close a
            // responder's connection only because a requester had left.
            Event::Refused(request_id, Refusal { condition: Condition::Gone, .. }) => {
                self.confirm(context, request_id);
            }
            Event::Refused(request_id, refusal) => {
                let receipt = self.receipts.discard_all(request_id);
                self.refuse(context, refusal, receipt.map(Cow::Owned));
            }
        }
    }

    fn confirm(&mut self, context: &mut Context<'_>, confirmed: RequestId) {
        self.receipts.write_confirmed(context.output, self.settings.version, confirmed);
        match std::mem::replace(&mut self.state, State::Reading) {
            State::Closing(awaited, final_frame) if awaited <= confirmed => {
                self.finish(context, final_frame)
            }
            state => self.state = state,
        }
    }

    /// Closes the connection with an `ERROR` frame, after any pending receipts.
    #[cold]
    fn refuse(
        &mut self,
        context: &mut Context<'_>,
        refusal: Refusal,
        receipt: Option<Cow<'_, str>>,
    ) {
        if let Some(session) = &mut self.session {
            let silent = refusal.condition == Condition::TimedOut;
            let detach_reason = if silent { DetachReason::Lost } else { DetachReason::Unsure };
            session.subscriptions.remove_all(context.broker, detach_reason);
        }
        let final_frame = FinalFrame::Error(refusal, receipt.map(Cow::into_owned));
        match self.receipts.last_request_id() {
            Some(request_id) => self.state = State::Closing(request_id, final_frame),
            None => self.finish(context, final_frame),
        }
    }

    fn finish(&mut self, context: &mut Context<'_>, final_frame: FinalFrame) {
        let FinalFrame::Error(refusal, receipt) = final_frame else {
            self.state = State::Closed(CloseReason::ClientClosed(None));
            return;
        };
        let reason = &refusal.reason;
        // A client does not decode escapes until `CONNECTED` has named a version.
        let version = if self.session.is_some() { self.settings.version } else { Version::V1_0 };
        let mut frame = Writer::new(context.output.frames(), version, Command::Error);
        frame.header("message", &reason[..reason.floor_char_boundary(MAX_ERROR_HEADER)]);
        if let Some(receipt) = receipt {
            frame.header("receipt-id", &receipt);
        }
        if self.session.is_none() {
            frame.raw("version", handshake::VERSIONS);
        }
        frame.raw("content-type", "text/plain;charset=utf-8").sized_body(reason.as_bytes());
        context.output.end_frame();
        self.state = State::Closed(CloseReason::Refused(refusal));
    }
}
