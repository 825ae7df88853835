//! The interface between the server and a protocol's state machine.

use std::fmt;
use std::time::{Duration, Instant};
use std::vec::Drain;

use bytes::BytesMut;

use crate::{
    Broker, DetachReason, Event, LoginRequest, LoginResult, Output, Refusal, Spool, Timestamp,
};

/// The state machine of one connection in one protocol. It owns no socket and reads no clock.
///
/// The server passes it the bytes read from the socket and the router's events, and writes what it
/// appends to [`Context::output`], until its phase is [`Phase::Closed`]. The server also runs the
/// timers: it sends heart-beats and disconnects a silent peer according to [`Self::heartbeats`].
pub trait Connection: Send {
    /// Consumes every complete frame in `input`, and leaves a partial frame for the next call. The
    /// cost must not grow with the number of calls that see the same partial frame. If the peer
    /// violates the protocol, it is sent an error and the connection starts closing.
    ///
    /// A large message is moved to [`Context::spool`] as it arrives. The frames after it stay in
    /// `input` until the spool has returned the complete message.
    ///
    /// Only an [`IncomingMessage`](crate::IncomingMessage) may keep a slice of `input`, because a
    /// slice keeps the whole read buffer allocated.
    fn handle_input(&mut self, context: &mut Context<'_>, input: &mut BytesMut);

    /// Takes the login request that the last input contained, if any. The connection consumes no
    /// more input until [`Self::handle_login_result`] is called.
    fn poll_login(&mut self) -> Option<LoginRequest> {
        None
    }

    /// Returns the id that the client has chosen for its connection, if its protocol has one. The
    /// server claims it once the login has succeeded, and before it passes in that result.
    fn claim(&self) -> Option<ConnectionClaim<'_>> {
        None
    }

    /// Returns whether [`Self::handle_input`] has left complete frames in its input, because it had
    /// done its share of work. The server then calls it again after other tasks have run.
    fn has_deferred_input(&self) -> bool {
        false
    }

    /// Passes in the result of a login request. Call [`Self::handle_input`] again afterwards,
    /// because frames may be waiting.
    fn handle_login_result(&mut self, _: &mut Context<'_>, _: LoginResult) {}

    /// Handles the router's events, and writes the resulting frames.
    fn handle_events(&mut self, context: &mut Context<'_>, events: Drain<'_, Event>);

    /// Acts on the protocol's own deadlines that have passed, and returns the next one. The server
    /// calls this in every turn, after the input.
    fn handle_timers(&mut self, _: &mut Context<'_>, _now: Instant) -> Option<Instant> {
        None
    }

    /// Starts closing the connection on the server's initiative, and tells the peer the reason.
    fn close(&mut self, context: &mut Context<'_>, reason: Refusal);

    /// Writes one heart-beat.
    fn heart_beat(&mut self, output: &mut Output);

    /// Returns the negotiated heart-beat intervals.
    fn heartbeats(&self) -> Heartbeats;

    /// Returns the current phase of the connection.
    fn phase(&self) -> Phase<'_>;

    /// Returns an upper estimate of the heap memory that the state machine holds between calls, and
    /// whose amount the peer controls. It excludes the messages that it holds, the input buffer, the
    /// output and the spool. It takes constant time.
    fn state_size(&self) -> usize;

    /// Frees the part of the state that can be computed again, because memory for it is scarce.
    fn drop_caches(&mut self) {}

    /// Returns whether the connection holds messages from the router that the peer does not let it
    /// write, as when an AMQP session window is shut. It takes constant time.
    fn withholds_messages(&self) -> bool;
}

/// A client's own id for its connection, which it keeps when it reconnects. Only one connection at a
/// time can have an id.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionClaim<'a> {
    /// The id.
    pub id: &'a str,
    /// Whether the client has lost an earlier connection with this id. If the broker has not noticed
    /// that yet, it closes the earlier one.
    pub is_reconnect: bool,
}

/// Everything that a [`Connection`] can use during one call.
pub struct Context<'a> {
    /// The current time, which is read once for a whole batch of input or events.
    pub now: Timestamp,
    /// The connection's interface to the router.
    pub broker: &'a mut dyn Broker,
    /// The buffer for bytes to write to the peer.
    pub output: &'a mut Output,
    /// Stores large messages while they are still arriving.
    pub spool: &'a mut dyn Spool,
}

/// The phases that a connection goes through, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase<'a> {
    /// The handshake is in progress, and the peer has not logged in yet.
    Greeting,
    /// The peer has logged in, and may send and receive messages.
    Open,
    /// The connection takes no more input, and waits for confirmations that it must still send to
    /// the peer.
    Closing,
    /// The connection has written its last frame to the output.
    Closed(&'a CloseReason),
}

/// Why a connection ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CloseReason {
    /// The peer closed the connection through the protocol, with this error text if it gave one.
    ClientClosed(Option<String>),
    /// The broker closed the connection, and told the peer why.
    Refused(Refusal),
    /// The socket failed, or the peer stopped sending heart-beats.
    Lost(String),
}

impl CloseReason {
    /// Returns the detach reason for the consumers that the protocol has not removed itself.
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

/// The heart-beat intervals of a connection, including any grace period. `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heartbeats {
    /// The longest time that the broker may go without writing.
    pub send_within: Option<Duration>,
    /// The longest time that the peer may go without writing.
    pub expect_within: Option<Duration>,
}
