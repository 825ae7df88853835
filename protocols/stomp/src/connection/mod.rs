//! The broker's side of a STOMP connection.

mod addresses;
mod greeting;
mod receipts;
mod request;
mod session;
mod subscriptions;

use std::borrow::Cow;
use std::vec::Drain;

use bytes::BytesMut;
use ferrymq_jms::{
    CloseReason, Condition, Context, DetachReason, Event, Heartbeats, Limits, LoginRequest,
    LoginResult, Output, Phase, Refusal, RequestId, Spool,
};

use self::greeting::Greeting;
use self::receipts::Receipts;
use self::session::{Session, Terms};
use crate::Dialect;
use crate::frame::{Command, Decoder, Frame, HEART_BEAT, Version, Writer};

/// The most that an `ERROR` says in its `message`. Some clients give up on a long header.
const SUMMARY: usize = 400;

/// The broker's side of one STOMP connection. Owns no socket and reads no clock.
pub struct Connection {
    decoder: Decoder,
    dialogue: Dialogue,
}

/// All but the decoder, which a frame borrows from.
struct Dialogue {
    terms: Terms,
    /// There from `CONNECTED` on.
    session: Option<Session>,
    heartbeats: Heartbeats,
    receipts: Receipts,
    state: State,
}

enum State {
    Listening,
    /// The `CONNECT` awaits the verdict on its login, which is here until the server takes it.
    LoggingIn(Box<(Greeting, Option<LoginRequest>)>),
    /// The last frame waits until this ticket is confirmed.
    Closing(RequestId, LastWords),
    Closed(CloseReason),
}

enum LastWords {
    /// No more than the receipt, if `DISCONNECT` asked for one.
    ClientClosed,
    /// An `ERROR`, with the `receipt` of the frame at fault.
    Error(Refusal, Option<String>),
}

impl Connection {
    /// A connection that awaits `CONNECT`. `session` tells it from the broker's others.
    pub fn new(limits: Limits, dialect: Dialect, session: u64) -> Self {
        let before_login = Limits { message_size: limits.login_size, ..limits };
        Self {
            decoder: Decoder::new(Version::V1_0, &before_login),
            dialogue: Dialogue {
                terms: Terms { version: Version::V1_0, dialect, limits, session },
                session: None,
                heartbeats: Heartbeats::default(),
                receipts: Receipts::default(),
                state: State::Listening,
            },
        }
    }
}

impl ferrymq_jms::Connection for Connection {
    fn handle_input(&mut self, context: &mut Context<'_>, input: &mut BytesMut) {
        let Self { decoder, dialogue } = self;
        while matches!(dialogue.state, State::Listening) {
            let greeting = dialogue.session.is_none();
            // Nobody may use the disk before logging in.
            let spool = (!greeting).then_some(&mut *context.spool as &mut dyn Spool);
            match decoder.decode_with(input, spool) {
                Ok(None) => return,
                Ok(Some(frame)) => {
                    if let Err(refusal) = dialogue.handle_frame(context, &frame) {
                        dialogue.refuse(context, refusal, frame.header("receipt"));
                    }
                }
                Err(refusal) if greeting && refusal.condition == Condition::TooLarge => {
                    let refusal = greeting::too_large(&dialogue.terms.limits);
                    dialogue.refuse(context, refusal, None);
                }
                Err(refusal) => {
                    dialogue.refuse(context, refusal, decoder.salvage(input, "receipt"))
                }
            }
            // Either the version is now agreed, or the last frame need no longer pin its buffer.
            if !matches!(dialogue.state, State::Listening) {
                *decoder = Decoder::new(dialogue.terms.version, &dialogue.terms.limits);
            }
        }
        if !matches!(dialogue.state, State::LoggingIn(_)) {
            input.clear();
        }
    }

    fn poll_login(&mut self) -> Option<LoginRequest> {
        let State::LoggingIn(waiting) = &mut self.dialogue.state else { return None };
        waiting.1.take()
    }

    fn handle_login_result(&mut self, context: &mut Context<'_>, verdict: LoginResult) {
        let dialogue = &mut self.dialogue;
        match (std::mem::replace(&mut dialogue.state, State::Listening), verdict) {
            (State::LoggingIn(_), LoginResult::Denied(why)) => dialogue.refuse(context, why, None),
            (State::LoggingIn(waiting), LoginResult::Admitted(_)) => {
                if let Err(refusal) = dialogue.connect(context, waiting.0) {
                    dialogue.refuse(context, refusal, None);
                }
            }
            (state, _) => dialogue.state = state,
        }
    }

    fn handle_events(&mut self, context: &mut Context<'_>, mut events: Drain<'_, Event>) {
        while let Some(event) = events.next() {
            self.dialogue.handle_event(context, event, &mut events);
        }
    }

    fn close(&mut self, context: &mut Context<'_>, reason: Refusal) {
        if matches!(self.dialogue.state, State::Listening | State::LoggingIn(_)) {
            self.dialogue.refuse(context, reason, None);
        }
    }

    fn heart_beat(&mut self, output: &mut Output) {
        output.frames().extend_from_slice(HEART_BEAT);
        output.end_frame();
    }

    fn heartbeats(&self) -> Heartbeats {
        self.dialogue.heartbeats
    }

    fn phase(&self) -> Phase<'_> {
        match &self.dialogue.state {
            State::Listening if self.dialogue.session.is_none() => Phase::Greeting,
            State::LoggingIn(_) => Phase::Greeting,
            State::Listening => Phase::Open,
            State::Closing(..) => Phase::Closing,
            State::Closed(ending) => Phase::Closed(ending),
        }
    }
}

impl Dialogue {
    #[inline]
    fn handle_frame(
        &mut self,
        context: &mut Context<'_>,
        frame: &Frame<'_>,
    ) -> Result<(), Refusal> {
        // Such a body is most likely the next frame, behind a missing NUL, and would be lost.
        if frame.command() != Command::Send && !frame.body().trim_ascii().is_empty() {
            let reason = format!("{} may not have a body", frame.command().name());
            return Err(Condition::Malformed.because(reason));
        }
        let Some(session) = &mut self.session else {
            let greeting = Greeting::read(frame, &self.terms.limits)?;
            self.terms.version = greeting.version;
            self.state = State::LoggingIn((greeting, Some(greeting::login(frame))).into());
            return Ok(());
        };
        if frame.command() == Command::Send {
            let (request_id, receipt) = session.send(context, frame)?;
            if let Some(receipt) = receipt {
                self.receipts.owe(request_id, &receipt);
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
            self.receipts.owe(request_id, &receipt);
        }
        if frame.command() == Command::Disconnect {
            self.state = State::Closing(request_id, LastWords::ClientClosed);
        }
        Ok(())
    }

    fn connect(&mut self, context: &mut Context<'_>, greeting: Greeting) -> Result<(), Refusal> {
        context.broker.greet(Some(&format!("STOMP {}", greeting.version.name())))?;
        if let Some(client_id) = &greeting.client_id {
            context.broker.identify(client_id, true)?;
        }
        context.broker.make_refusals_fatal();
        greeting.answer(context.output.frames(), self.terms.session);
        context.output.end_frame();
        self.heartbeats = greeting.heartbeats();
        self.session = Some(Session::new(self.terms, greeting.client_id, context.now));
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
            Event::PeerBatch(_) => {}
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
            // An ERROR would end a responder's connection because a requester left.
            Event::Refused(request_id, Refusal { condition: Condition::Gone, .. }) => {
                self.confirm(context, request_id);
            }
            Event::Refused(request_id, refusal) => {
                let receipt = self.receipts.withdraw_from(request_id);
                self.refuse(context, refusal, receipt.map(Cow::Owned));
            }
        }
    }

    fn confirm(&mut self, context: &mut Context<'_>, confirmed: RequestId) {
        self.receipts.pay(context.output, self.terms.version, confirmed);
        match std::mem::replace(&mut self.state, State::Listening) {
            State::Closing(awaited, words) if awaited <= confirmed => self.finish(context, words),
            state => self.state = state,
        }
    }

    /// Ends the connection with an `ERROR`, after the receipts that are owed.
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
        let words = LastWords::Error(refusal, receipt.map(Cow::into_owned));
        match self.receipts.last_awaited() {
            Some(request_id) => self.state = State::Closing(request_id, words),
            None => self.finish(context, words),
        }
    }

    fn finish(&mut self, context: &mut Context<'_>, words: LastWords) {
        let LastWords::Error(refusal, receipt) = words else {
            self.state = State::Closed(CloseReason::ClientClosed(None));
            return;
        };
        let reason = &refusal.reason;
        // Until `CONNECTED` has named a version, a client undoes no escapes.
        let version = if self.session.is_some() { self.terms.version } else { Version::V1_0 };
        let mut frame = Writer::new(context.output.frames(), version, Command::Error);
        frame.header("message", &reason[..reason.floor_char_boundary(SUMMARY)]);
        if let Some(receipt) = receipt {
            frame.header("receipt-id", &receipt);
        }
        if self.session.is_none() {
            frame.raw("version", greeting::VERSIONS);
        }
        frame.raw("content-type", "text/plain;charset=utf-8").sized_body(reason.as_bytes());
        context.output.end_frame();
        self.state = State::Closed(CloseReason::Refused(refusal));
    }
}
