//! An in-memory disk for tests. It injects the worst faults that the contract of [`Storage`]
//! allows, driven by a seed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};

use super::segment::BLOCK;
use super::storage::{SegmentId, SegmentReader, Storage};
use super::{Error, JournalLocation, NewJournal, PendingJournal};

const SECTOR: usize = 512;

/// A handle to a simulated disk. Clones refer to the same disk.
#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<DiskState>>);

/// The content and the fault settings of a [`SimulatedDisk`].
#[derive(Clone)]
pub struct DiskState {
    /// The bytes that a read sees, which may not be durable yet.
    pub(super) segments: BTreeMap<SegmentId, Vec<u8>>,
    /// How many torn writes recovery has set aside.
    pub set_aside: usize,
    /// How many more writes will succeed. After those, every write fails until the next crash.
    pub writes_left: Option<usize>,
    /// Whether the disk reports that it is low on space.
    pub is_short: bool,
    /// Whether appends return without a sync, which deliberately breaks the contract.
    pub skips_syncs: bool,
    /// How many bytes were written to each segment. A recycled segment may be longer than that.
    pub(super) ends: BTreeMap<SegmentId, usize>,
    /// The writes that are not synced yet, each with the bytes that it overwrote.
    unsynced: Vec<(SegmentId, Range<usize>, Vec<u8>)>,
    /// The removed segments, which may reappear after a crash or be recycled.
    removed: Vec<(SegmentId, Vec<u8>)>,
    has_failed: bool,
    rng: Rng,
}

/// What a crash leaves of a write that was not synced.
#[derive(Clone, Copy, Debug)]
pub enum CrashOutcome {
    /// None of the write reached the disk.
    Nothing,
    /// All of the write reached the disk, as when only the sync failed.
    Everything,
    /// Only the first sectors reached the disk, as when a write fails half-way.
    FirstSectors,
    /// The disk wrote the sectors out of order, and corrupted some.
    AnySectors,
}

impl CrashOutcome {
    /// Every outcome.
    pub const ALL: [Self; 4] =
        [Self::Nothing, Self::Everything, Self::FirstSectors, Self::AnySectors];
}

impl SimulatedDisk {
    /// Creates an empty disk whose faults are determined by `seed`.
    pub fn new(seed: u64) -> Self {
        Self::of(DiskState {
            segments: BTreeMap::new(),
            set_aside: 0,
            writes_left: None,
            is_short: false,
            skips_syncs: false,
            ends: BTreeMap::new(),
            unsynced: Vec::new(),
            removed: Vec::new(),
            has_failed: false,
            rng: Rng::with_seed(seed),
        })
    }

    /// Gives access to the disk's state.
    pub fn lock(&self) -> MutexGuard<'_, DiskState> {
        self.0.lock()
    }

    /// Returns an independent disk with the same content.
    pub fn copy(&self) -> Self {
        Self::of(self.lock().clone())
    }

    /// Simulates a power cut followed by a restart.
    pub fn crash(&self, outcome: CrashOutcome) {
        let DiskState { segments, unsynced, removed, rng, writes_left, has_failed, .. } =
            &mut *self.lock();
        (*writes_left, *has_failed) = (None, false);
        segments.extend(removed.drain(..).filter(|_| rng.bool()));
        for (segment, range, before) in unsynced.drain(..).rev() {
            let Some(bytes) = segments.get_mut(&segment) else { continue };
            // A batch is mostly padding, so most tears are placed near its start.
            let torn_at = rng.usize(1..=range.len() / SECTOR).min(rng.usize(1..16));
            let sectors = bytes[range.clone()].chunks_mut(SECTOR).zip(before.chunks(SECTOR));
            for (index, (sector, before)) in sectors.enumerate() {
                match (outcome, rng.u8(..8)) {
                    (CrashOutcome::Everything, _) | (CrashOutcome::AnySectors, ..5) => {}
                    (CrashOutcome::FirstSectors, _) if index < torn_at => {}
                    (CrashOutcome::AnySectors, 5) => rng.fill(sector),
                    _ => sector.copy_from_slice(before),
                }
            }
            // The file's new length may be lost too.
            while rng.bool() && bytes.len() > range.start && bytes.ends_with(&[0; SECTOR]) {
                bytes.truncate(bytes.len() - SECTOR);
            }
        }
    }

    /// Flips a bit in the newest segment's header, or else in its first batch.
    pub fn damage_newest_segment(&self, in_header: bool) {
        let offset = if in_header { 0 } else { BLOCK } + 20;
        self.lock().segments.values_mut().next_back().expect("the disk has a segment")[offset] ^= 1;
    }

    fn of(state: DiskState) -> Self {
        Self(Arc::new(Mutex::new(state)))
    }
}

impl DiskState {
    /// Applies a change, unless an earlier write has failed. A write that fails may still take
    /// effect.
    fn write(&mut self, change: impl FnOnce(&mut Self)) -> Result<(), Error> {
        if !self.has_failed {
            self.has_failed = self.writes_left == Some(0);
            self.writes_left = self.writes_left.map(|left| left.saturating_sub(1));
            if !self.has_failed || self.rng.u8(..4) > 0 {
                change(self);
            }
        }
        let source = || io::Error::other("a simulated fault");
        let failure = || Error::Io { action: "write", path: "disk".into(), source: source() };
        if self.has_failed { Err(failure()) } else { Ok(()) }
    }

    fn segment(&self, segment: SegmentId) -> Result<&[u8], Error> {
        let source = io::ErrorKind::NotFound.into();
        let missing = || Error::Io { action: "read", path: segment.to_string().into(), source };
        self.segments.get(&segment).map(Vec::as_slice).ok_or_else(missing)
    }
}

impl Storage for SimulatedDisk {
    fn segments(&self) -> Result<Vec<SegmentId>, Error> {
        Ok(self.lock().segments.keys().copied().collect())
    }

    fn create(&mut self, segment: SegmentId, pieces: &[&[u8]]) -> Result<(), Error> {
        self.lock().write(|disk| {
            let mut bytes = pieces.concat();
            disk.ends.insert(segment, bytes.len());
            if let Some((_, spare)) = disk.removed.pop_if(|_| disk.rng.bool()) {
                bytes.extend_from_slice(spare.get(bytes.len()..).unwrap_or_default());
            }
            assert!(
                disk.segments.insert(segment, bytes).is_none(),
                "segment {segment} must not be created twice"
            );
        })
    }

    fn append(&mut self, pieces: &[&[u8]]) -> Result<(), Error> {
        let mut disk = self.lock();
        disk.write(|disk| {
            let ((&segment, &start), new) = (disk.ends.last_key_value().unwrap(), pieces.concat());
            let (bytes, range) =
                (disk.segments.get_mut(&segment).unwrap(), start..start + new.len());
            bytes.extend_from_slice(&vec![0; range.end.saturating_sub(bytes.len())]);
            disk.ends.insert(segment, range.end);
            disk.unsynced.push((segment, range.clone(), bytes[range.clone()].to_vec()));
            bytes[range].copy_from_slice(&new);
        })?;
        if !disk.skips_syncs {
            disk.unsynced.clear();
        }
        Ok(())
    }

    fn read(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error> {
        let disk = self.lock();
        let bytes = disk.segment(segment)?;
        let clamp = |offset: u64| (offset as usize).min(bytes.len());
        Ok(bytes[clamp(range.start)..clamp(range.end)].to_vec().into())
    }

    fn size(&self, segment: SegmentId) -> Result<u64, Error> {
        Ok(self.lock().segment(segment)?.len() as u64)
    }

    fn remove(&mut self, segment: SegmentId) -> Result<(), Error> {
        self.lock().write(|disk| disk.removed.push(disk.segments.remove_entry(&segment).unwrap()))
    }

    fn reader(&self) -> Result<SegmentReader, Error> {
        let disk = self.clone();
        Ok(Box::new(move |segment, range| disk.read(segment, range)))
    }

    fn free_space(&self) -> u64 {
        let mut disk = self.lock();
        if disk.is_short { disk.rng.u64(..8192) } else { u64::MAX }
    }

    fn set_aside(&mut self, _: SegmentId, _: u64, _: &[u8]) -> Result<String, Error> {
        self.lock().write(|disk| disk.set_aside += 1).map(|()| "aside".into())
    }

    fn describe(&self, segment: SegmentId) -> String {
        format!("segment {segment}")
    }
}

impl JournalLocation for SimulatedDisk {
    fn snapshot(&self) -> Result<Option<Box<dyn Storage>>, Error> {
        Ok(Some(Box::new(self.clone())))
    }

    fn begin_new(&self) -> Result<NewJournal, Error> {
        Ok((Box::new(self.clone()), Box::new(self.clone())))
    }
}

impl PendingJournal for SimulatedDisk {
    fn commit(self: Box<Self>) -> Result<(), Error> {
        Ok(())
    }
}

impl fmt::Display for SimulatedDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a simulated disk")
    }
}
