//! The records of the Raft log, and how they are read at start-up.
//!
//! The serialized types define the stored format, so never reorder or remove a variant or a field.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use ferrymq_net::HostPort;
use ferrymq_store::{Error, RecordLog, RecordReader, ReplayedLog, Storage};
use serde::{Deserialize, Serialize};

use super::LogIndex;
use crate::manifest::Manifest;
use crate::types::{Chunk, ChunkData, Entry, GroupId, LogId, NodeId, Vote};

#[derive(Serialize, Deserialize)]
pub(super) enum Record<'a> {
    /// Replaces the metadata. Every segment starts with one.
    Metadata(Cow<'a, Metadata>),
    /// Adds an entry. The bytes of its chunk follow.
    Entry(Cow<'a, Entry>),
    /// Removes the entries from this index on.
    Truncate(u64),
}

/// All that a replica stores besides the entries and the segments.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Metadata {
    pub(crate) id: NodeId,
    pub(crate) address: HostPort,
    /// Whether the directory had a single broker's journal, from which no group has been made yet.
    pub(crate) has_own_journal: bool,
    /// Whether the replica has given up a damaged log, and had segments.
    pub(crate) has_leftovers: bool,
    /// The group that the replica was in when it gave up a damaged log.
    pub(crate) former_group: Option<GroupId>,
    pub(crate) vote: Option<Vote>,
    pub(crate) purged: Option<LogId>,
    /// The last snapshot. The segments that it lists are synced.
    pub(crate) manifest: Arc<Manifest>,
}

/// What a Raft log held at start-up.
pub(crate) struct StoredLog {
    /// This is `None` if the log is new, or is damaged before its first record.
    pub(crate) metadata: Option<Metadata>,
    /// The entries before any damage.
    pub(crate) index: LogIndex,
    /// The log, or the damage that ended its replay.
    pub(crate) replayed: Result<ReplayedLog, Error>,
}

impl Metadata {
    /// Returns the metadata of a replica that is in no group.
    pub(crate) fn new(id: NodeId, address: HostPort) -> Self {
        Self {
            id,
            address,
            has_own_journal: false,
            has_leftovers: false,
            former_group: None,
            vote: None,
            purged: None,
            manifest: Arc::default(),
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        ferrymq_store::serialize(&Record::Metadata(Cow::Borrowed(self)), &mut bytes);
        bytes
    }
}

impl StoredLog {
    /// Replays a log. Damage is part of the result, and any other failure is an error.
    pub(crate) fn read(storage: &dyn Storage) -> Result<Self, Error> {
        let (mut metadata, mut index) = (None::<Metadata>, LogIndex::default());
        let replayed = ReplayedLog::replay(storage, |location, bytes| {
            match postcard::from_bytes(bytes).ok()? {
                Record::Metadata(newer) => metadata = Some(newer.into_owned()),
                Record::Truncate(from) => index.truncate(from),
                Record::Entry(entry) => {
                    let log_id = entry.log_id;
                    index.push(entry.into_owned());
                    index.locate(log_id, location);
                }
            }
            Some(())
        });
        let purged = metadata.as_ref().and_then(|metadata| metadata.purged);
        purged.inspect(|purged| index.purge(purged.index));
        index.evict(0);
        let replayed = match replayed {
            Ok(_) if !index.follows(purged) => Err(storage.damage(0, 0, "entries are missing")),
            Err(error) if !is_damage(&error) => return Err(error),
            replayed => replayed,
        };
        Ok(Self { metadata, index, replayed })
    }

    /// Opens the log for writing, with `metadata` in place of its own. A damaged log is emptied.
    pub(crate) fn open(
        self,
        storage: Box<dyn Storage>,
        metadata: Metadata,
    ) -> Result<(RecordLog, Metadata, LogIndex), Error> {
        let (replayed, index) = match self.replayed {
            Ok(replayed) => (replayed, self.index),
            Err(_) => (ReplayedLog::empty(&*storage)?, LogIndex::default()),
        };
        Ok((replayed.open(storage, &metadata.encode())?, metadata, index))
    }
}

fn is_damage(error: &Error) -> bool {
    match error {
        Error::Io { source, .. } => source.kind() == io::ErrorKind::NotFound,
        _ => matches!(error, Error::Damaged { .. }),
    }
}

/// Returns a chunk's bytes. This may block on the disk.
pub(crate) fn load(reader: &RecordReader, chunk: &Chunk) -> io::Result<Bytes> {
    match &chunk.data {
        ChunkData::InMemory(bytes) => Ok(bytes.clone()),
        ChunkData::InLog(location) => {
            let record = reader.read(*location).map_err(io::Error::other)?;
            let data = record.and_then(|record| {
                Some(record.slice(record.len().checked_sub(chunk.length as usize)?..))
            });
            let damaged = "the Raft log is damaged; after a restart, the others will refill it";
            data.ok_or_else(|| io::Error::other(damaged))
        }
    }
}
