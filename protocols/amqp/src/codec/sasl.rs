//! The bodies of SASL frames (section 5.3.3).

use super::{Symbol, Symbols, composite, descriptor};

/// The code of an [`Outcome`] for a successful login.
pub const OK: u8 = 0;
/// The code of an [`Outcome`] that refuses the login.
pub const AUTH: u8 = 1;
/// The code of an [`Outcome`] that reports a transient failure, after which the peer may try again.
pub const SYS_TEMP: u8 = 4;

composite! {
    /// Lists the mechanisms that the server supports.
    Mechanisms = descriptor::SASL_MECHANISMS, "sasl-mechanisms" {
        sasl_server_mechanisms: Symbols,
    }

    /// Selects a mechanism, and may carry the client's first response.
    Init<'a> = descriptor::SASL_INIT, "sasl-init" {
        mechanism: Symbol,
        initial_response: Option<&'a [u8]>,
        hostname: Option<String>,
    }

    /// Asks the client for a [`Response`].
    Challenge<'a> = descriptor::SASL_CHALLENGE, "sasl-challenge" {
        challenge: &'a [u8],
    }

    /// Answers a [`Challenge`].
    Response<'a> = descriptor::SASL_RESPONSE, "sasl-response" {
        response: &'a [u8],
    }

    /// Ends the exchange with its result.
    Outcome<'a> = descriptor::SASL_OUTCOME, "sasl-outcome" {
        code: u8,
        additional_data: Option<&'a [u8]>,
    }
}
