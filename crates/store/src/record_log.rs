//! A log of opaque records, in the journal's format of segments, batches and frames. It has the
//! journal's checksums, and tells damage from a torn write in the same way.

use bytes::Bytes;

use super::Error;
use super::batch::Batch;
use super::ledger::Location;
use super::recovery::{NOT_WHOLE, ReplayStop, replay_frames, tail};
use super::segment::{BLOCK, Frame, FrameKind, Salt, SegmentHeader};
use super::segment_set::Write;
use super::storage::{SegmentId, SegmentReader, Storage};

/// A batch keeps its buffer for the next one if that is no more than twice this size.
const USUAL_BATCH_SIZE: usize = 1 << 20;

/// Where a record is stored.
#[derive(Clone, Copy, Debug)]
pub struct RecordLocation {
    frame: Location,
    salt: Salt,
}

/// A log that has been replayed, and has yet to be opened for writing.
pub struct ReplayedLog {
    newest: SegmentHeader,
    end: u64,
}

/// A log that is open for writing. Every write returns once it is durable.
pub struct RecordLog {
    storage: Box<dyn Storage>,
    active: SegmentHeader,
    end: u64,
    batch: Batch,
}

/// Reads records while their log is being written.
pub struct RecordReader(SegmentReader);

impl RecordLocation {
    /// Returns the segment that has the record.
    pub fn segment(&self) -> SegmentId {
        self.frame.segment
    }
}

impl ReplayedLog {
    /// Passes every record to `visit`, which returns `None` for one that is invalid.
    pub fn replay(
        storage: &dyn Storage,
        mut visit: impl FnMut(RecordLocation, &[u8]) -> Option<()>,
    ) -> Result<Self, Error> {
        let synced_offset = storage.synced_offset()?;
        let (headers, mut end) = (tail(storage, synced_offset)?, 0);
        for (index, &SegmentHeader { id, salt, .. }) in headers.iter().enumerate() {
            let durable_end = headers.get(index + 1).map(|next| next.previous_end);
            let bytes = storage.read(id, 0..durable_end.unwrap_or(u64::MAX))?;
            let confirmed = durable_end.or_else(|| synced_offset?.within(id));
            let visit = |Frame { span, payload, .. }: &Frame<'_>| {
                let frame =
                    Location { segment: id, offset: span.start as u64, size: span.len() as u32 };
                visit(RecordLocation { frame, salt }, payload)
            };
            end = match replay_frames(salt, &bytes, BLOCK, confirmed, visit) {
                ReplayStop::End(end) => end as u64,
                ReplayStop::Torn(tail) => tail.start as u64,
                ReplayStop::Damage(at) => return Err(storage.damage(id, at as u64, NOT_WHOLE)),
                ReplayStop::Unreadable(at) => return Err(ReplayStop::unreadable(storage, id, at)),
            };
        }
        Ok(Self { newest: headers.last().copied().unwrap_or_else(SegmentHeader::none), end })
    }

    /// Returns a log that, once it is opened, replaces whatever `storage` holds.
    pub fn empty(storage: &dyn Storage) -> Result<Self, Error> {
        let id = storage.segments()?.last().copied().unwrap_or(0);
        Ok(Self {
            newest: SegmentHeader { id, replay_from: id + 1, ..SegmentHeader::none() },
            end: 0,
        })
    }

    /// Opens the log for writing, in a new segment that starts with `first_record`.
    pub fn open(self, storage: Box<dyn Storage>, first_record: &[u8]) -> Result<RecordLog, Error> {
        let batch = Batch::new(true, USUAL_BATCH_SIZE);
        let mut log = RecordLog { storage, active: self.newest, end: self.end, batch };
        log.roll(first_record, Some(self.newest.replay_from.max(1))).map(|()| log)
    }
}

impl RecordLog {
    /// Returns the size of the segment that records are appended to.
    pub fn active_size(&self) -> u64 {
        self.end
    }

    /// Returns a reader for other threads.
    pub fn reader(&self) -> Result<RecordReader, Error> {
        RecordReader::of(&*self.storage)
    }

    /// Adds a record to the next batch. The record is what `write` appends, followed by `rest`.
    pub fn add(&mut self, write: impl FnOnce(&mut Vec<u8>), rest: &Bytes) -> RecordLocation {
        if !self.batch.is_open() {
            self.batch.begin(&self.active, self.end);
        }
        let frame = self.batch.add(FrameKind::Message, write, (rest, None));
        RecordLocation { frame, salt: self.active.salt }
    }

    /// Writes the records that have been added, as one batch. There must be at least one.
    pub fn sync(&mut self) -> Result<(), Error> {
        let batch = self.batch.seal();
        self.end += batch.size();
        self.batch.recycle(Write::Append(batch).carry_out(&mut *self.storage)?);
        Ok(())
    }

    /// Starts a new segment with `first_record`, and removes the segments before `keep_from`, or
    /// all others if that is `None`.
    pub fn roll(&mut self, first_record: &[u8], keep_from: Option<SegmentId>) -> Result<(), Error> {
        let (id, previous_end) = (self.active.id + 1, self.end);
        let (salt, replay_from) = (Salt::random(), keep_from.unwrap_or(id));
        self.active = SegmentHeader { id, salt, previous_end, replay_from, ..self.active };
        self.end = BLOCK as u64;
        self.add(|buffer| buffer.extend_from_slice(first_record), &Bytes::new());
        let batch = self.batch.seal();
        self.end += batch.size();
        Write::Create(self.active, batch).carry_out(&mut *self.storage)?;
        let mut unused = self.storage.segments()?.into_iter().take_while(|id| *id < replay_from);
        unused.try_for_each(|id| self.storage.remove(id))
    }

    /// Says whether the disk is short of space. While it is, the log keeps no files for recycling.
    pub fn set_low_on_space(&mut self, is_low: bool) {
        self.storage.keep_reserve(0, is_low, &mut |_| 0);
    }
}

impl RecordReader {
    /// Returns a reader of the log that `storage` holds.
    pub fn of(storage: &dyn Storage) -> Result<Self, Error> {
        storage.reader().map(Self)
    }

    /// Returns a record, or `None` if it fails its checksum.
    pub fn read(
        &self,
        RecordLocation { frame, salt }: RecordLocation,
    ) -> Result<Option<Bytes>, Error> {
        let bytes = self.0(frame.segment, frame.offset..frame.end())?;
        Ok(salt.frame(&bytes, 0).map(|frame| bytes.slice_ref(frame.payload)))
    }
}
