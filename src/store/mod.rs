//! One segmented, checksummed, append-only journal for the whole broker.
//!
//! The router stages [`Record`]s in the [`Journal`]. One [`Writer`] appends whatever arrived during
//! its last sync as a batch, and applies it to the ledger: its own account of what is still live,
//! and where. So the store never has to ask a queue anything, and a queue can ask for any of its
//! messages by number. A checkpoint restates the ledger, and [`recover`] replays from there.
//!
//! `docs/storage.md` describes how it behaves, and `docs/formats.md` its bytes.

mod activity;
mod batch;
mod checkpoint;
mod files;
#[cfg(any(test, fuzzing))]
pub(crate) mod forgery;
mod formats;
mod journal;
mod lease;
mod ledger;
mod message;
mod migration;
mod postgres;
mod record;
mod recovery;
mod segment;
mod seq_map;
mod shelf;
#[cfg(any(test, fuzzing))]
mod simulated;
mod statement;
mod storage;
#[cfg(test)]
mod tests;
pub(crate) mod tools;
mod vigil;
mod writer;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use activity::Activity;
pub(crate) use batch::serialize;
pub(crate) use files::{Files, is_short};
pub(crate) use formats::reread;
pub(crate) use journal::{Fetched, Journal, Position};
pub(crate) use lease::Lease;
pub(crate) use message::{decode_with, write_preamble};
pub(crate) use postgres::{Candidate, Contact, Database, InvalidUrl, Roster, Term};
pub(crate) use record::{
    Attempts, Definition, Fingerprint, Interest, Note, Orders, QueueId, Record, Seq,
    SubscriptionRecord, Summary, fingerprint,
};
pub(crate) use recovery::{StoredQueue, recover};
pub(crate) use seq_map::SeqMap;
#[cfg(test)]
pub(crate) use simulated::Remains;
#[cfg(any(test, fuzzing))]
pub(crate) use simulated::SimulatedDisk;
pub(crate) use storage::Storage;
pub(crate) use writer::{Options, Writer};

/// The data directory, unless the settings name another.
pub(crate) const DEFAULT_DIRECTORY: &str = "ferrymq-data";

/// The file of users in the data directory, unless the settings name another.
pub(crate) const USERS_FILE: &str = "users.toml";

/// Why the store cannot be opened or written.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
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
    /// The database refused, or is away.
    #[error("cannot use {database}: {fault}")]
    Database {
        /// Its URL, without the login.
        database: Arc<str>,
        /// What went wrong.
        fault: postgres::Fault,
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
