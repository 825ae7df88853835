//! The `store` setting, which names a database that holds the journal.

use std::fmt;

use ferrymq_store::{InvalidUrl, SharedStore};
use serde::Deserialize;

/// The URL of a shared store, which may contain a password. It accepts any text, because clap and
/// serde would quote a value that they refused.
#[derive(Clone, Deserialize)]
pub(crate) struct StoreUrl(pub(crate) String);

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
