//! The set of segments that the journal retains, and reading messages back from them.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::Error;
use super::ledger::Location;
use super::segment::Salt;
use super::storage::{SegmentId, Storage};

/// Messages that are less than this far apart are read together, about [`MAX_READ`] at a time.
const MAX_GAP: u64 = 16 << 10;
const MAX_READ: u64 = 4 << 20;

pub(super) struct SegmentSet {
    pub(super) storage: Box<dyn Storage>,
    /// The segments that replay would read, and all segments that hold a live message.
    pub(super) segments: BTreeMap<SegmentId, Segment>,
}

#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub(super) salt: Salt,
    pub(super) size: u64,
}

impl Location {
    pub(super) fn end(self) -> u64 {
        self.offset + u64::from(self.size)
    }
}

impl SegmentSet {
    /// Reads the `wanted` messages, and passes each payload to `visit` in journal order. Payloads
    /// share the read buffer only if they make up most of it, and are copied otherwise.
    pub(super) fn read<T>(
        &self,
        mut wanted: Vec<(Location, T)>,
        mut visit: impl FnMut(Location, &T, Bytes) -> Result<(), Error>,
    ) -> Result<(), Error> {
        wanted.sort_by_key(|(at, _)| *at);
        let together = |(a, _): &(Location, T), (b, _): &(Location, T)| {
            (a.segment, a.offset / MAX_READ) == (b.segment, b.offset / MAX_READ)
                && b.offset < a.end() + MAX_GAP
        };
        for run in wanted.chunk_by(together) {
            let (first, last) = (run[0].0, run[run.len() - 1].0);
            let bytes = self.storage.read(first.segment, first.offset..last.end())?;
            let is_dense =
                2 * run.iter().map(|(at, _)| at.size as usize).sum::<usize>() >= bytes.len();
            let salt = self.segments[&first.segment].salt;
            for (at, tag) in run {
                let damage =
                    || self.storage.damage(at.segment, at.offset, "a message fails its checksum");
                let frame =
                    salt.frame(&bytes, (at.offset - first.offset) as usize).ok_or_else(damage)?;
                let payload = match is_dense {
                    true => bytes.slice_ref(frame.payload),
                    false => Bytes::copy_from_slice(frame.payload),
                };
                visit(*at, tag, payload)?;
            }
        }
        Ok(())
    }
}
