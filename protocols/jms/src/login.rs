//! What passes between a connection and whoever checks its login.

use std::fmt;

use crate::Refusal;

/// What a client says of itself. Its connection takes no input until the [`LoginResult`].
pub enum LoginRequest {
    /// Nothing: it gave no login, or skipped SASL.
    Unnamed,
    /// A name and a password.
    Password {
        /// The name.
        user: String,
        /// The password, in each of the ways that it can be read.
        readings: Vec<String>,
    },
    /// The start of a SASL exchange.
    Sasl {
        /// The mechanism that it picked.
        mechanism: String,
        /// Its initial response.
        response: Option<Vec<u8>>,
    },
    /// The answer to a [`LoginResult::Challenge`].
    Response(Vec<u8>),
}

/// The answer to an [`LoginRequest`].
#[derive(Debug)]
pub enum LoginResult {
    /// The SASL exchange goes on.
    Challenge(Vec<u8>),
    /// It is in, with SASL's last word to it, if there is one.
    Admitted(Vec<u8>),
    /// It is not.
    Denied(Refusal),
}

/// Shows no secret.
impl fmt::Debug for LoginRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Attempt").finish_non_exhaustive()
    }
}
