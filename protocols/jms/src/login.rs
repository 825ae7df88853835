//! The requests and results that pass between a connection and the authenticator.

use std::fmt;

use crate::Refusal;

/// The credentials that a client presents. Its connection takes no input until it gets the
/// [`LoginResult`].
pub enum LoginRequest {
    /// The client gave no credentials, or skipped SASL.
    Anonymous,
    /// The client gave a user name and a password.
    Password {
        /// The user name.
        user: String,
        /// Each possible decoding of the password. Some STOMP clients escape it, and others do not.
        readings: Vec<String>,
    },
    /// The client starts a SASL exchange.
    Sasl {
        /// The SASL mechanism that the client chose.
        mechanism: String,
        /// The client's initial response, if it sent one.
        response: Option<Vec<u8>>,
    },
    /// The client answers a [`LoginResult::Challenge`].
    Response(Vec<u8>),
}

/// The authenticator's answer to a [`LoginRequest`].
#[derive(Debug)]
pub enum LoginResult {
    /// The SASL exchange continues with this challenge.
    Challenge(Vec<u8>),
    /// The login succeeded. The bytes are SASL's additional data for the client, and may be empty.
    Admitted(Vec<u8>),
    /// The login failed.
    Denied(Refusal),
}

/// Prints no fields, so that credentials never reach a log.
impl fmt::Debug for LoginRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoginRequest").finish_non_exhaustive()
    }
}
