//! The settings of a journal in PostgreSQL.

use std::fmt;
use std::str::FromStr;

use ferrymq_store::{InvalidUrl, SharedStore};
use serde::Deserialize;

/// Text that may hold a password. Any text will do, since a parser that refused it would quote it.
#[derive(Clone, Deserialize)]
pub(crate) struct StoreUrl(pub(crate) String);

/// A host and port for clients to use. Only they need to be able to resolve it.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Advertised {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl StoreUrl {
    /// Returns the store that the URL names, without connecting to it.
    #[cfg(feature = "postgres")]
    pub(crate) fn parse(&self) -> Result<Box<dyn SharedStore>, InvalidUrl> {
        Ok(Box::new(ferrymq_store_postgres::Database::parse(&self.0)?))
    }

    /// Fails, because this build has no shared store.
    #[cfg(not(feature = "postgres"))]
    pub(crate) fn parse(&self) -> Result<Box<dyn SharedStore>, InvalidUrl> {
        let Self(_url) = self;
        Err(InvalidUrl(
            "this build of FerryMQ has no PostgreSQL support; build it with the Cargo feature \
             `postgres`, or use a data directory"
                .into(),
        ))
    }
}

impl From<String> for StoreUrl {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StoreUrl").finish_non_exhaustive()
    }
}

impl FromStr for Advertised {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.rsplit_once(':');
        let (host, port) = parts
            .and_then(|(host, port)| Some((url::Host::parse(host).ok()?, port.parse().ok()?)))
            .filter(|(_, port)| *port != 0)
            .ok_or("expected a host and port, such as mq1.example.com:5672")?;
        Ok(Self { host: host.to_string().trim_matches(['[', ']']).into(), port })
    }
}

impl TryFrom<String> for Advertised {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}
