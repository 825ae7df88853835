//! A `HOST:PORT` that is parsed without being resolved.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A host and a port, such as the address that a broker advertises. Only the machines that connect
/// to it need to be able to resolve the host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostPort {
    /// A host name or an IP address, without brackets.
    pub host: String,
    /// The port, which is never 0.
    pub port: u16,
}

impl FromStr for HostPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.trim().rsplit_once(':');
        let (host, port) = parts
            .and_then(|(host, port)| Some((url::Host::parse(host).ok()?, port.parse().ok()?)))
            .filter(|(_, port)| *port != 0)
            .ok_or("expected a host and port, such as mq1.example.com:5672")?;
        Ok(Self { host: host.to_string().trim_matches(['[', ']']).into(), port })
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&authority(&self.host, self.port))
    }
}

/// Returns `HOST:PORT`, with brackets around an IPv6 address.
pub(crate) fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

impl TryFrom<String> for HostPort {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<HostPort> for String {
    fn from(address: HostPort) -> Self {
        address.to_string()
    }
}
