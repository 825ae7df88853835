//! What the server needs of a protocol.

use std::fmt;
use std::time::Duration;
use std::vec::Drain;

use bytes::BytesMut;

use crate::{
    Broker, DetachReason, Event, LoginRequest, LoginResult, Output, Refusal, Spool, Timestamp,
};

/// The broker's side of one connection, in one protocol. Owns no socket and reads no clock.
///
/// The server feeds it input and the router's events, and writes what it leaves in
/// [`Context::output`], until it is [`Phase::Closed`]. The server also keeps the time: it sends
/// heart-beats and gives up on a silent peer as [`Self::heartbeats`] says.
pub trait Connection: Send {
    /// Consumes every whole frame in `input`, leaving a partial one for the next call, at a cost
    /// that does not grow with how often it is called on the same partial frame. A peer that
    /// breaks the protocol gets its error, and the connection starts closing.
    ///
    /// A large message goes to [`Context::spool`] as it arrives, and frames behind it stay in
    /// `input` until the spool has given it back.
    ///
    /// Only a [`IncomingMessage`](crate::Draft) may keep a slice of `input`: a slice pins the whole buffer.
    fn handle_input(&mut self, context: &mut Context<'_>, input: &mut BytesMut);

    /// The login that the last input made, once. No more is consumed until its verdict.
    fn poll_login(&mut self) -> Option<LoginRequest> {
        None
    }

    /// Answers a login. Give it its input again afterwards.
    fn handle_login_result(&mut self, _: &mut Context<'_>, _: LoginResult) {}

    /// Turns the router's events into frames.
    fn handle_events(&mut self, context: &mut Context<'_>, events: Drain<'_, Event>);

    /// Starts closing for a reason of the server's own, which the peer is told.
    fn close(&mut self, context: &mut Context<'_>, reason: Refusal);

    /// Writes the least that shows we are alive.
    fn heart_beat(&mut self, output: &mut Output);

    /// The heart-beats that were agreed.
    fn heartbeats(&self) -> Heartbeats;

    /// How far along the connection is.
    fn phase(&self) -> Phase<'_>;
}

/// What a [`Connection`] acts on during one call.
pub struct Context<'a> {
    /// The time, read once for the whole batch.
    pub now: Timestamp,
    /// The router.
    pub broker: &'a mut dyn Broker,
    /// Bytes for the peer.
    pub output: &'a mut Output,
    /// Keeps the messages that do not arrive in one piece.
    pub spool: &'a mut dyn Spool,
}

/// The life of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase<'a> {
    /// The peer has not logged in yet.
    Greeting,
    /// Frames flow.
    Open,
    /// It takes no more input, and awaits confirmations that the peer is owed.
    Closing,
    /// Its last frame is in the output.
    Closed(&'a CloseReason),
}

/// Why a connection ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CloseReason {
    /// The peer said goodbye, with the error that it gave, if any.
    ClientClosed(Option<String>),
    /// We told the peer why we would not go on.
    Refused(Refusal),
    /// The peer vanished, or fell silent.
    Lost(String),
}

impl CloseReason {
    /// How the consumers that the protocol has not removed itself have left.
    pub fn detach_reason(&self) -> DetachReason {
        match self {
            Self::ClientClosed(_) | Self::Refused(_) => DetachReason::Unsure,
            Self::Lost(_) => DetachReason::Lost,
        }
    }
}

impl fmt::Display for CloseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ClientClosed(None) => f.write_str("the client disconnected"),
            Self::ClientClosed(Some(error)) => write!(f, "the client disconnected with {error:?}"),
            Self::Refused(refusal) => refusal.fmt(f),
            Self::Lost(cause) => f.write_str(cause),
        }
    }
}

/// The heart-beats of a connection, with any grace already included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heartbeats {
    /// How long we may stay silent.
    pub send_within: Option<Duration>,
    /// How long the peer may.
    pub expect_within: Option<Duration>,
}
