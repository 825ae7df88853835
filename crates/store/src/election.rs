//! The election of one active broker, among brokers that share a store or replicate one.

use std::sync::Arc;

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

use crate::{Error, JournalLocation, LeaderLease, Storage};

/// A host and port at which clients can reach a broker.
pub type BrokerAddress = (String, u16);

/// The addresses of the other brokers that share the store, the most recently seen first.
pub type BrokerRegistry = Arc<RwLock<Vec<BrokerAddress>>>;

/// Why the URL of a shared store cannot be used. The text must not quote any part of the URL that
/// could be a password.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the store's URL: {0}")]
pub struct InvalidUrl(pub String);

/// A journal location that several brokers can reach, such as a database.
pub trait SharedStore: JournalLocation + Send + Sync {
    /// Creates this broker's candidate for the election. The other brokers tell their clients
    /// about `address`. This does not connect to the store.
    fn candidate(&self, address: Option<BrokerAddress>) -> Arc<dyn Candidate>;
}

/// A broker that takes part in the election.
pub trait Candidate: Send + Sync {
    /// Blocks until this broker is elected, the store fails, or `stop` is cancelled. Calls
    /// `on_standby` once if another broker is active.
    fn campaign(
        &self,
        stop: &CancellationToken,
        on_standby: &dyn Fn(),
    ) -> Result<Box<dyn Term>, Error>;

    /// Returns how many more bytes clients may add to the journal, if the store can tell.
    fn headroom(&self) -> Option<u64> {
        None
    }

    /// Returns whether to campaign again after `error` has ended a campaign or a term.
    fn should_retry(&self, error: &Error) -> bool;
}

/// One broker's time as the active broker. The term ends when its lease is revoked or it is
/// dropped. Dropping it may block.
pub trait Term: Send + Sync {
    /// Returns the leader lease, which first becomes valid when the previous leader's has expired.
    fn lease(&self) -> Arc<LeaderLease>;

    /// Returns the list of the other brokers, which is kept up to date during the term.
    fn registry(&self) -> BrokerRegistry;

    /// Returns a token that is cancelled when the broker should stop serving in good order, so that
    /// another can take over.
    fn resignation(&self) -> CancellationToken {
        CancellationToken::new()
    }

    /// Opens the journal's storage. Every call to the storage fails once the term has ended.
    fn storage(&self) -> Result<Box<dyn Storage>, Error>;
}
