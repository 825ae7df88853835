//! One segmented, checksummed, append-only journal for the whole broker.
//!
//! The router stages [`Record`]s in the [`Journal`]. One [`Writer`] appends whatever arrived during
//! its last sync as a batch, and applies it to the ledger: its own account of what is still live,
//! and where. So the store never has to ask a queue anything, and a queue can ask for any of its
//! messages by number. A checkpoint restates the ledger, and [`recover`] replays from there.
//!
//! `docs/storage.md` describes how it behaves, and `docs/formats.md` its bytes.

// The core modules have helpers that only the offline tools call.
#![cfg_attr(not(feature = "tools"), allow(dead_code, unused_imports))]

mod activity;
mod batch;
mod checkpoint;
mod election;
mod files;
#[cfg(any(test, feature = "testing"))]
pub mod forgery;
mod journal;
mod lease;
mod ledger;
mod location;
mod message;
mod migration;
mod record;
mod recovery;
mod segment;
mod seq_map;
mod shelf;
#[cfg(any(test, feature = "testing"))]
mod simulated;
mod statement;
mod storage;
#[cfg(test)]
mod tests;
#[cfg(feature = "tools")]
pub mod tools;
mod vigil;
mod writer;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

pub use activity::JournalStats;
pub use batch::serialize;
pub use election::{BrokerAddress, BrokerRegistry, Candidate, InvalidUrl, SharedStore, Term};
pub use files::{Files, has_less_free_than};
pub use journal::{Fetched, Journal, Position};
pub use lease::{LeaderLease, Moment};
pub use location::{JournalLocation, PendingJournal};
pub use message::{decode_with, write_preamble};
pub use record::{
    AdminFlags, Definition, DeliveryCounts, Interest, KeyHash, MessageSummary, QueueId, QueueOp,
    Record, Seq, SubscriptionRecord, key_hash,
};
pub use recovery::{StoredQueue, recover};
pub use seq_map::SeqMap;
#[cfg(any(test, feature = "testing"))]
pub use simulated::CrashOutcome;
#[cfg(any(test, feature = "testing"))]
pub use simulated::SimulatedDisk;
pub use storage::{SegmentId, Storage, SyncedOffset};
pub use writer::{Options, Writer};

/// The data directory, unless the settings name another.
pub const DEFAULT_DIRECTORY: &str = "ferrymq-data";

/// The file of users in the data directory, unless the settings name another.
pub const USERS_FILE: &str = "users.toml";

/// Why the store cannot be opened or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another broker has the data directory.
    #[error(
        "another broker is using the data directory {0}; stop it, or choose another --data-dir"
    )]
    InUse(PathBuf),
    /// A new journal would mix with what is there.
    #[error("{0} is not empty; name a new or empty directory")]
    NotEmpty(PathBuf),
    /// A tool was stopped while it filled the directory.
    #[error("{0} holds an import or repair that did not finish; empty it, and do that again")]
    Unfinished(PathBuf),
    /// The operating system refused.
    #[error("cannot {action} {path}: {source}")]
    Io {
        /// What we tried.
        action: &'static str,
        /// On which file.
        path: PathBuf,
        /// Its answer.
        source: io::Error,
    },
    /// A shared store, such as a database, refused a request or cannot be reached.
    #[error("cannot use {location}: {cause}")]
    Shared {
        /// The store's URL, without the login.
        location: Arc<str>,
        /// The error of the store's implementation.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// Data that was once confirmed is not as it was written.
    #[error("{segment} is damaged at offset {offset}: {what}")]
    Damaged {
        /// The segment, as its storage names it.
        segment: String,
        /// Where in it.
        offset: u64,
        /// What is wrong there.
        what: &'static str,
    },
    /// A later release wrote the data.
    #[error("{segment} has format version {version}, which only a later FerryMQ can read")]
    NewerFormat {
        /// The segment, as its storage names it.
        segment: String,
        /// Its version.
        version: u16,
    },
}
