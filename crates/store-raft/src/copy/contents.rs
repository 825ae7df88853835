//! Applies committed entries to the manifest, and says what each does to the files.

use std::io;

use bytes::Bytes;
use ferrymq_store::SegmentId;
use openraft::EntryPayload;

use super::files::{FileKind, FileName, SegmentFiles};
use crate::manifest::{Digest, Manifest};
use crate::types::{Change, Chunk, Command, Entry, Membership, Sequence};

/// What the journal holds as of the last applied entry.
pub(crate) struct Contents {
    pub(crate) manifest: Manifest,
    /// The segment that is being created.
    pub(crate) partial: Option<(SegmentId, Digest)>,
}

/// What an entry does to the files.
pub(crate) enum Effect {
    /// The entry was out of sequence, and changed nothing.
    Rejected,
    /// A removed segment keeps its file until a snapshot no longer lists it.
    None,
    Write(FileWrite),
}

/// A write that can be repeated after a crash, because it puts the same bytes in the same place.
pub(crate) enum FileWrite {
    Chunk { file: FileName, offset: u64, chunk: Chunk },
    Publish(SegmentId),
}

impl Contents {
    pub(crate) fn new(manifest: Manifest) -> Self {
        Self { manifest, partial: None }
    }

    pub(crate) fn apply(&mut self, Entry { log_id, payload }: Entry) -> Effect {
        let manifest = &mut self.manifest;
        manifest.applied = Some(log_id);
        match payload {
            EntryPayload::Blank => {}
            EntryPayload::Membership(members) => {
                manifest.membership = Membership::new(Some(log_id), members);
            }
            EntryPayload::Normal(Command::BeginSession) => {
                manifest.expected = Sequence { session: log_id.index, number: 0 };
                self.partial = None;
            }
            EntryPayload::Normal(Command::Change(sequence, _)) if sequence != manifest.expected => {
                return Effect::Rejected;
            }
            EntryPayload::Normal(Command::Change(_, change)) => {
                manifest.expected.number += 1;
                return self.change(change).map_or(Effect::None, Effect::Write);
            }
        }
        Effect::None
    }

    fn change(&mut self, change: Change) -> Option<FileWrite> {
        let segments = &mut self.manifest.segments;
        match change {
            Change::Create(id) => self.partial = Some((id, Digest::default())),
            Change::Remove(id) => _ = segments.remove(&id),
            Change::Publish => {
                let (id, digest) = self.partial.take()?;
                segments.insert(id, digest);
                return Some(FileWrite::Publish(id));
            }
            Change::Append(chunk) => {
                let (file, digest) = match &mut self.partial {
                    Some((id, digest)) => ((*id, FileKind::Partial), digest),
                    None => {
                        let (id, digest) = segments.iter_mut().next_back()?;
                        ((*id, FileKind::Segment), digest)
                    }
                };
                let offset = digest.size;
                digest.add_chunk(&chunk);
                return Some(FileWrite::Chunk { file, offset, chunk });
            }
        }
        None
    }
}

impl FileWrite {
    pub(crate) fn size(&self) -> u64 {
        if let Self::Chunk { chunk, .. } = self { chunk.size() } else { 0 }
    }

    /// Makes the write. `load` returns the bytes of a chunk.
    pub(crate) fn carry_out(
        &self,
        files: &dyn SegmentFiles,
        load: impl FnOnce(&Chunk) -> io::Result<Bytes>,
    ) -> io::Result<()> {
        /// A smaller chunk is joined with its padding, which saves a system call.
        const JOINED_BELOW: usize = 16 << 10;

        let (file, offset, chunk) = match self {
            Self::Publish(id) => return files.publish((*id, FileKind::Partial)),
            Self::Chunk { file, offset, chunk } => (*file, *offset, chunk),
        };
        let (data, padding) = (load(chunk)?, vec![0; chunk.padding as usize]);
        if data.len() < JOINED_BELOW {
            return files.write(file, offset, &[&*data, &padding].concat());
        }
        files.write(file, offset, &data)?;
        files.write(file, offset + data.len() as u64, &padding)
    }
}
