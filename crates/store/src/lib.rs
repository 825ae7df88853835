//! FerryMQ's message store: one segmented, checksummed, append-only journal for the whole broker.
//!
//! The router stages [`Record`]s in the [`Journal`]. They are encoded into a batch and applied to the
//! ledger while the previous batch is synced. The ledger is an in-memory index of the live messages
//! and their locations. The store therefore never has to query a queue, and a queue can read any of
//! its messages by sequence number. A checkpoint writes the ledger to the journal, and [`recover`]
//! replays the journal from the last complete checkpoint.
//!
//! The segments are kept in a [`Storage`], such as the local [`Files`]. A store that several
//! brokers share or replicate also has a [`Candidate`], which elects the active broker.
//!
//! `docs/storage.md` describes the behaviour, and `docs/formats.md` describes the stored bytes.

// The core modules have helpers that only the offline tools call.
#![cfg_attr(not(feature = "tools"), allow(dead_code, unused_imports))]

mod batch;
mod checkpoint;
mod checkpoint_record;
mod compactor;
mod damaged_region;
mod election;
mod encoder;
mod enqueue_times;
mod files;
mod id_history;
mod journal;
#[cfg(any(test, feature = "testing"))]
pub mod journal_script;
mod journal_thread;
mod lease;
mod ledger;
mod location;
mod message;
mod migration;
mod quarantine;
mod queue_index;
mod read;
mod read_pool;
mod record;
mod record_log;
mod recovery;
mod segment;
mod segment_set;
mod seq_map;
mod settings_record;
#[cfg(any(test, feature = "testing"))]
mod simulated;
mod staging;
mod stats;
mod storage;
#[cfg(test)]
mod tests;
#[cfg(feature = "tools")]
pub mod tools;
mod writer;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

pub use batch::serialize;
pub use election::{BrokerAddress, BrokerRegistry, Candidate, InvalidUrl, SharedStore, Term};
pub use encoder::MIN_SHARED_SIZE;
pub use enqueue_times::EnqueueTimes;
pub use files::{
    Files, SEGMENT as SEGMENT_EXTENSION, headroom, list as list_segment_files, name as segment_file,
};
pub use id_history::{IdChunk, IdHistory};
pub use journal::{Journal, JournalContext, ReadCompletion};
pub use journal_thread::{JournalThread, PreparedStep};
pub use lease::{ClockReading, LeaderLease};
pub use location::{JournalLocation, NewJournal, PendingJournal};
pub use message::{decode_with, write_preamble};
pub use quarantine::{Quarantine, SetAside};
pub use read::{DamagedMessage, Fetched};
pub use record::{
    AdminFlags, BranchRecord, Definition, DeliveryCounts, Interest, KeyHash, MessageSummary,
    QueueId, QueueOp, Record, Seq, SubscriptionRecord, key_hash,
};
pub use record_log::{RecordLocation, RecordLog, RecordReader, ReplayedLog};
pub use recovery::{StoredQueue, recover};
pub use segment::is_only_an_intact_header;
pub use seq_map::SeqMap;
pub use settings_record::SettingsRecord;
#[cfg(any(test, feature = "testing"))]
pub use simulated::{CrashOutcome, SimulatedDisk};
pub use staging::{MIN_ENCODED_AHEAD, Position};
pub use stats::JournalStats;
pub use storage::{
    GrantSpace, OnDurable, ReserveLevel, SegmentId, SegmentReader, SegmentRepairer, Storage,
    SyncedOffset,
};
pub use writer::{Options, Writer};

/// The data directory, unless the settings name another.
pub const DEFAULT_DIRECTORY: &str = "ferrymq-data";

/// The name of the users file in the data directory, unless the settings name another file.
pub const USERS_FILE: &str = "users.toml";

/// The subdirectory in which a replica of a group keeps its Raft log.
pub const REPLICATION_DIRECTORY: &str = "replication";

/// Why the store cannot be opened or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another broker has locked the data directory.
    #[error(
        "another broker is using the data directory {0}; stop it, or choose another --data-dir"
    )]
    InUse(PathBuf),
    /// The directory for a new journal already contains files.
    #[error("{0} is not empty; name a new or empty directory")]
    NotEmpty(PathBuf),
    /// An import or a repair was interrupted while it was filling the directory.
    #[error("{0} holds an import or repair that did not finish; empty it, and do that again")]
    Unfinished(PathBuf),
    /// A file operation failed.
    #[error("cannot {action} {path}: {source}")]
    Io {
        /// The operation, as a verb.
        action: &'static str,
        /// The file or directory.
        path: PathBuf,
        /// The operating system's error.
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
    /// This replica cannot write or read its group's journal at present.
    #[error("{0}")]
    Replication(String),
    /// Confirmed data has changed or is missing.
    #[error("{segment} is damaged at offset {offset}: {what}")]
    Damaged {
        /// The segment's name, from [`Storage::describe`].
        segment: String,
        /// The offset of the damage in the segment.
        offset: u64,
        /// A description of the damage.
        what: &'static str,
    },
    /// A later release of FerryMQ wrote the data.
    #[error("{segment} has format version {version}, which only a later FerryMQ can read")]
    NewerFormat {
        /// The segment's name, from [`Storage::describe`].
        segment: String,
        /// The segment's format version.
        version: u16,
    },
}
