//! The types that Raft replicates, and the aliases for openraft's own.
//!
//! The serialized types define the stored format and the protocol between replicas, so never
//! reorder or remove a variant or a field.

use std::fmt;

use bytes::Bytes;
use ferrymq_net::HostPort;
use ferrymq_store::{RecordLocation, SegmentId};
use openraft::EntryPayload;
use openraft::type_config::alias;
use serde::{Deserialize, Serialize};

/// Identifies a replica together with its disk. It is random, and a replica that has lost its disk
/// takes a new one, because it no longer knows what it has voted for and confirmed.
pub(crate) type NodeId = u64;

/// Identifies a group. It is random.
pub(crate) type GroupId = u64;

#[cfg(not(test))]
type Runtime = openraft::TokioRuntime;
#[cfg(test)]
pub(crate) type Runtime = openraft_rt::deterministic_rng::DeterministicRng<openraft::TokioRuntime>;

openraft::declare_raft_types!(
    /// The reply to a command says whether it took effect.
    pub(crate) Types: D = Command, R = bool, Node = HostPort, AsyncRuntime = Runtime
);

pub(crate) type Raft = openraft::Raft<Types, crate::state_machine::StateMachine>;
pub(crate) type Metrics = openraft::RaftMetrics<Types>;
pub(crate) type Entry = alias::EntryOf<Types>;
pub(crate) type LogId = alias::LogIdOf<Types>;
pub(crate) type Vote = alias::VoteOf<Types>;
pub(crate) type Membership = alias::StoredMembershipOf<Types>;

/// What a leader proposes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Begins a session, whose id is the index of this entry, and ends the previous one.
    BeginSession,
    /// Changes the journal, if `Sequence` is the one that the journal expects.
    Change(Sequence, Change),
}

/// The place of a change among those of one session.
///
/// Raft may drop one proposal and accept the next, or accept a proposal after another leader has
/// come and gone. Either would corrupt the journal, so such a change is committed but has no effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sequence {
    pub(crate) session: u64,
    pub(crate) number: u64,
}

/// A change to the journal's segments.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    /// Appends to the segment that is being created, or else to the newest one.
    Append(Chunk),
    /// Starts to create a segment, which is not part of the journal until it is published.
    Create(SegmentId),
    /// Makes the segment that is being created the newest one.
    Publish,
    /// Removes a segment.
    Remove(SegmentId),
}

/// Consecutive bytes of a segment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Chunk {
    /// The length of `data`.
    pub(crate) length: u32,
    /// How many zero bytes follow `data`. A small batch is mostly padding, which is not sent.
    pub(crate) padding: u32,
    /// The CRC-32 of the data and the padding.
    pub(crate) checksum: u32,
    /// This follows the serialized entry, so that it need not be copied.
    #[serde(skip)]
    pub(crate) data: ChunkData,
}

/// The bytes of a chunk, or where the Raft log has them.
#[derive(Clone)]
pub(crate) enum ChunkData {
    InMemory(Bytes),
    InLog(RecordLocation),
}

impl Chunk {
    pub(crate) fn new(mut bytes: Vec<u8>) -> Self {
        let (size, checksum) = (bytes.len(), crc32fast::hash(&bytes));
        bytes.truncate(bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1));
        let (length, padding) = (bytes.len() as u32, (size - bytes.len()) as u32);
        Self { length, padding, checksum, data: ChunkData::InMemory(bytes.into()) }
    }

    /// Returns how many bytes the chunk adds to its segment.
    pub(crate) fn size(&self) -> u64 {
        u64::from(self.length) + u64::from(self.padding)
    }

    /// Returns the chunk of an entry, if it has one.
    pub(crate) fn of(entry: &Entry) -> Option<&Self> {
        match &entry.payload {
            EntryPayload::Normal(Command::Change(_, Change::Append(chunk))) => Some(chunk),
            _ => None,
        }
    }

    /// Like [`Self::of`], for changing the chunk.
    pub(crate) fn of_mut(entry: &mut Entry) -> Option<&mut Self> {
        match &mut entry.payload {
            EntryPayload::Normal(Command::Change(_, Change::Append(chunk))) => Some(chunk),
            _ => None,
        }
    }

    /// Returns the bytes that follow an entry when it is stored or sent.
    pub(crate) fn bytes_of(entry: &Entry) -> Bytes {
        match Self::of(entry).map(|chunk| &chunk.data) {
            Some(ChunkData::InMemory(bytes)) => bytes.clone(),
            Some(ChunkData::InLog(_)) => unreachable!("an entry is loaded before it is passed on"),
            None => Bytes::new(),
        }
    }
}

impl Default for ChunkData {
    fn default() -> Self {
        Self::InMemory(Bytes::new())
    }
}

/// Leaves out the bytes, which hold users' messages.
impl fmt::Debug for ChunkData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}
