//! The manifest, which says what the journal consists of at one index of the Raft log.

use std::collections::BTreeMap;

use ferrymq_store::SegmentId;
use openraft::SnapshotMeta;
use openraft::type_config::alias::SnapshotMetaOf;
use serde::{Deserialize, Serialize};

use crate::types::{Chunk, GroupId, LogId, Membership, Sequence, Types};

/// The state of Raft's state machine. With the segments that it lists, it is a snapshot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// This is `None` until the replica has founded a group or installed its first snapshot.
    pub(crate) group: Option<GroupId>,
    pub(crate) applied: Option<LogId>,
    pub(crate) membership: Membership,
    /// The sequence that the next change must have.
    pub(crate) expected: Sequence,
    pub(crate) segments: BTreeMap<SegmentId, Digest>,
}

/// The size and the CRC-32 of a whole segment, which are the same on every replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Digest {
    pub(crate) size: u64,
    checksum: u32,
}

impl Manifest {
    pub(crate) fn snapshot_meta(&self) -> SnapshotMetaOf<Types> {
        SnapshotMeta { last_log_id: self.applied, last_membership: self.membership.clone() }
    }

    /// Returns the newest segment and its size.
    pub(crate) fn end(&self) -> (SegmentId, u64) {
        self.segments.last_key_value().map_or((0, 0), |(id, digest)| (*id, digest.size))
    }
}

impl Digest {
    /// Extends the digest by the next bytes of its segment.
    pub(crate) fn add_bytes(&mut self, bytes: &[u8]) {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(bytes);
        *self = Self { size: self.size + bytes.len() as u64, checksum: hasher.finalize() };
    }

    /// Like [`Self::add_bytes`], without reading the chunk's bytes.
    pub(crate) fn add_chunk(&mut self, chunk: &Chunk) {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.combine(&crc32fast::Hasher::new_with_initial_len(chunk.checksum, chunk.size()));
        *self = Self { size: self.size + chunk.size(), checksum: hasher.finalize() };
    }
}
