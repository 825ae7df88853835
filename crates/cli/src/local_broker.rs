//! Finds the broker that `ferrymq serve` would start in the same environment.

use std::env;
use std::net::SocketAddr;

use ferrymq_net::HostPort;

use crate::failure::{Failure, FailureKind};

/// Returns the `HOST:PORT` to dial for the first address in `variable`, which is `FERRYMQ_HTTP` or
/// `FERRYMQ_LISTEN`. A wildcard address is reached through loopback. If the variable is not set,
/// the broker is at `default_port` on loopback.
pub(crate) fn authority(variable: &str, default_port: u16) -> Result<String, Failure> {
    let Some(addresses) = env::var_os(variable) else {
        return Ok(format!("localhost:{default_port}"));
    };
    let addresses = addresses.to_string_lossy();
    let first = addresses.split(',').next().unwrap_or_default();
    let invalid = |why| FailureKind::Usage.because(format!("{variable}: {why}"));
    let HostPort { port, .. } = first.parse().map_err(invalid)?;
    let is_wildcard = first.parse().is_ok_and(|address: SocketAddr| address.ip().is_unspecified());
    Ok(if is_wildcard { format!("localhost:{port}") } else { first.into() })
}
