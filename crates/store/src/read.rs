//! Reads frames and messages back from segments, with one read for each run of neighbours.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ferrymq_jms::{Formats, MemoryHandle, Message};

use super::encoder::MIN_SHARED_SIZE;
use super::ledger::{Location, MessageRef};
use super::record::Seq;
use super::segment::{FrameKind, Salt};
use super::storage::{SegmentId, SegmentReader, SegmentRepairer, Storage};
use super::{Error, message};

/// Frames that are less than this far apart are read together, about [`MAX_READ`] at a time.
pub(super) const MAX_GAP: u64 = 16 << 10;
const MAX_READ: u64 = 4 << 20;

/// The segments from which frames are read.
pub(super) trait FrameSource {
    /// See [`Storage::read`].
    fn read_range(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error>;

    /// See [`SegmentRepairer`].
    fn repair(&self, segment: SegmentId) -> Result<(), Error>;
}

impl FrameSource for dyn Storage + '_ {
    fn read_range(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error> {
        self.read(segment, range)
    }

    fn repair(&self, segment: SegmentId) -> Result<(), Error> {
        self.repairer()(segment)
    }
}

/// Reads a storage from other threads than the one that writes it.
pub(super) struct SharedSource(SegmentReader, SegmentRepairer);

impl SharedSource {
    pub(super) fn of(storage: &dyn Storage) -> Result<Self, Error> {
        Ok(Self(storage.reader()?, storage.repairer()))
    }
}

impl FrameSource for SharedSource {
    fn read_range(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error> {
        self.0(segment, range)
    }

    fn repair(&self, segment: SegmentId) -> Result<(), Error> {
        self.1(segment)
    }
}

/// Messages that were read back from a log.
#[derive(Default)]
pub struct Fetched {
    /// The intact messages, in the order in which they were asked for.
    pub messages: Vec<(Seq, Message)>,
    /// The messages that are damaged.
    pub damaged: Vec<DamagedMessage>,
    /// The size of the buffers that the intact messages keep allocated.
    pub buffer_size: usize,
}

/// A stored message that fails its checksum or cannot be decoded.
pub struct DamagedMessage {
    /// The message's sequence number in its queue.
    pub seq: Seq,
    pub(super) location: Location,
    pub(super) raw_bytes: Bytes,
}

/// A set of frames that is being read.
pub(super) struct FrameReader {
    /// The sorted locations of all frames.
    locations: Vec<Location>,
    /// The kind and the payload of the frames that have been read. For a frame that fails its
    /// checksum, the kind is `None` and the bytes are all that was found.
    frames: Vec<(Option<FrameKind>, Bytes)>,
    salts: BTreeMap<SegmentId, Arc<Salt>>,
    buffer_size: usize,
}

impl FrameReader {
    /// Prepares to read frames. `salt_of` is asked once for each of their segments.
    pub(super) fn new(
        locations: impl Iterator<Item = Location>,
        salt_of: impl Fn(SegmentId) -> Arc<Salt>,
    ) -> Self {
        let mut locations: Vec<_> = locations.collect();
        locations.sort_unstable();
        locations.dedup();
        let segments = locations.chunk_by(|a, b| a.segment == b.segment).map(|run| run[0].segment);
        let salts = segments.map(|id| (id, salt_of(id))).collect();
        Self { frames: Vec::with_capacity(locations.len()), locations, salts, buffer_size: 0 }
    }

    /// Returns the segment and the offset at which the last frame ends.
    pub(super) fn end(&self) -> (SegmentId, u64) {
        self.locations.last().map_or((0, 0), |last| (last.segment, last.end()))
    }

    /// Makes up to `most` reads, and returns whether all frames have been read.
    pub(super) fn read(
        &mut self,
        source: &(impl FrameSource + ?Sized),
        most: usize,
    ) -> Result<bool, Error> {
        let together = |a: &Location, b: &Location| {
            (a.segment, a.offset / MAX_READ) == (b.segment, b.offset / MAX_READ)
                && b.offset < a.end() + MAX_GAP
        };
        for run in self.locations[self.frames.len()..].chunk_by(together).take(most) {
            let (start, segment) = (self.frames.len(), run[0].segment);
            let salt = *self.salts[&segment];
            let mut buffer_size = read_run(source, salt, run, &mut self.frames)?;
            if self.frames[start..].iter().any(|(kind, _)| kind.is_none()) {
                source.repair(segment)?;
                self.frames.truncate(start);
                buffer_size = read_run(source, salt, run, &mut self.frames)?;
            }
            self.buffer_size += buffer_size;
        }
        Ok(self.frames.len() == self.locations.len())
    }

    /// Returns the frames that have been read, with their locations.
    pub(super) fn frames(&self) -> impl Iterator<Item = (Location, &(Option<FrameKind>, Bytes))> {
        self.locations.iter().copied().zip(&self.frames)
    }

    /// Decodes messages once all their frames have been read. `memory` counts them. If they may
    /// be written to the same log again, they remember their frames under its number `log`.
    pub(super) fn into_messages(
        self,
        refs: &[(Seq, MessageRef)],
        formats: Formats,
        log: Option<usize>,
        memory: &MemoryHandle,
    ) -> Fetched {
        let (messages, buffer_size) = (Vec::with_capacity(refs.len()), self.buffer_size);
        let mut fetched = Fetched { messages, damaged: Vec::new(), buffer_size };
        for (index, &(seq, MessageRef { location, body, .. })) in refs.iter().enumerate() {
            let (own, of_body) = (self.frame(location, index), body.map(|at| self.frame(at, 0)));
            let decoded = match (own, of_body) {
                ((Some(FrameKind::Message), payload), None) => {
                    message::decode(payload.clone(), formats)
                }
                ((Some(FrameKind::Reference), payload), Some((Some(FrameKind::Message), body))) => {
                    message::decode_reference(payload, body.clone(), formats)
                }
                _ => None,
            };
            let Some((incoming, metadata)) = decoded else {
                let raw_bytes = match of_body {
                    Some(body) => [raw_bytes(own), raw_bytes(body)].concat().into(),
                    None => raw_bytes(own),
                };
                fetched.damaged.push(DamagedMessage { seq, location, raw_bytes });
                continue;
            };
            let message = Message::new(incoming, metadata, Arc::clone(memory));
            if let Some(log) = log.filter(|_| message.encoded().len() >= MIN_SHARED_SIZE) {
                message.remember_frame(log, body.unwrap_or(location).as_frame(body.is_none()));
            }
            fetched.messages.push((seq, message));
        }
        fetched
    }

    /// Returns the frame at `location`, which is most likely the one with the index `hint`.
    #[inline]
    fn frame(&self, location: Location, hint: usize) -> &(Option<FrameKind>, Bytes) {
        match self.locations.get(hint) {
            Some(found) if *found == location => &self.frames[hint],
            _ => &self.frames[self.locations.partition_point(|other| *other < location)],
        }
    }
}

/// Adds neighbouring frames to `frames` with one read, and returns the memory that they keep
/// allocated. They share the read's buffer only if they make up most of it, and are copied otherwise.
fn read_run(
    source: &(impl FrameSource + ?Sized),
    salt: Salt,
    run: &[Location],
    frames: &mut Vec<(Option<FrameKind>, Bytes)>,
) -> Result<usize, Error> {
    let (first, last) = (run[0], run[run.len() - 1]);
    let bytes = source.read_range(first.segment, first.offset..last.end())?;
    let wanted: usize = run.iter().map(|at| at.size as usize).sum();
    let is_dense = 2 * wanted >= bytes.len();
    frames.extend(run.iter().map(|at| {
        let index = |offset: u64| bytes.len().min((offset - first.offset) as usize);
        let raw = &bytes[index(at.offset)..index(at.end())];
        let frame = salt.frame(raw, 0);
        let (kind, part) = frame.map_or((None, raw), |frame| (Some(frame.kind), frame.payload));
        (kind, if is_dense { bytes.slice_ref(part) } else { Bytes::copy_from_slice(part) })
    }));
    Ok(if is_dense { bytes.len() } else { wanted })
}

/// Returns a frame's bytes as they were first found.
fn raw_bytes((kind, bytes): &(Option<FrameKind>, Bytes)) -> Bytes {
    let prefix = if *kind == Some(FrameKind::Damaged) { message::DAMAGED_PREFIX.len() } else { 0 };
    bytes.slice(prefix.min(bytes.len())..)
}
