//! The lifecycle of a connection.

use ferrymq_jms::{CloseReason, LoginRequest};

use crate::codec::Error;

/// How far a connection has got. The server sees this as a `Phase`.
#[derive(Debug)]
pub(super) enum Stage {
    /// The open frames have not been exchanged. The value is a login that the server has not
    /// polled.
    Handshake(Option<Box<LoginRequest>>),
    Open,
    /// Our close frame, which will carry this error, waits for earlier replies.
    Closing(CloseReason, Option<Error>),
    Closed(CloseReason),
}
