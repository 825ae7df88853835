//! A directory in memory that forgets, at a power cut, any part of what has not been synced.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use ferrymq_store::SegmentId;
use parking_lot::Mutex;

use crate::copy::{FileKind, FileName, SegmentFiles};

const SECTOR: usize = 512;

type Inode = Arc<Mutex<Content>>;

#[derive(Default)]
struct Content {
    cached: Vec<u8>,
    synced: Vec<u8>,
}

#[derive(Default)]
pub(super) struct SimulatedFiles {
    names: Mutex<BTreeMap<FileName, Inode>>,
    synced_names: Mutex<BTreeMap<FileName, Inode>>,
}

impl SimulatedFiles {
    pub(super) fn cut_power(&self, rng: &mut Rng) {
        let (mut names, mut synced_names) = (self.names.lock(), self.synced_names.lock());
        let all: BTreeSet<_> = names.keys().chain(synced_names.keys()).copied().collect();
        let survivors = all.into_iter().filter_map(|name| {
            let Content { cached, synced } =
                &*if rng.bool() { &names } else { &synced_names }.get(&name)?.lock();
            let mut bytes = synced.clone();
            bytes.resize(if rng.bool() { cached.len() } else { synced.len() }, 0);
            for (kept, written) in
                bytes.chunks_mut(SECTOR).zip(cached.chunks(SECTOR)).filter(|_| rng.bool())
            {
                kept.copy_from_slice(&written[..kept.len()]);
            }
            Some((name, Arc::new(Content { cached: bytes.clone(), synced: bytes }.into())))
        });
        let survivors: BTreeMap<_, _> = survivors.collect();
        (*names, *synced_names) = (survivors.clone(), survivors);
    }

    /// Flips one bit of a segment, on the disk and in the cache.
    pub(super) fn flip(&self, segment: SegmentId, offset: usize) {
        if let Ok(inode) = self.open((segment, FileKind::Segment)) {
            let Content { cached, synced } = &mut *inode.lock();
            [cached, synced]
                .into_iter()
                .filter_map(|bytes| bytes.get_mut(offset))
                .for_each(|byte| *byte ^= 1);
        }
    }

    fn open(&self, name: FileName) -> io::Result<Inode> {
        self.names.lock().get(&name).cloned().ok_or(io::ErrorKind::NotFound.into())
    }
}

impl SegmentFiles for SimulatedFiles {
    fn list(&self, kind: FileKind) -> io::Result<Vec<SegmentId>> {
        Ok(self.names.lock().keys().filter(|name| name.1 == kind).map(|name| name.0).collect())
    }

    fn write(&self, name: FileName, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let inode = Arc::clone(self.names.lock().entry(name).or_default());
        let (cached, end) = (&mut inode.lock().cached, offset as usize + bytes.len());
        cached.extend_from_slice(&vec![0; end.saturating_sub(cached.len())]);
        cached[offset as usize..end].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, name: FileName, range: Range<u64>) -> io::Result<Bytes> {
        let inode = self.open(name)?;
        let cached = &inode.lock().cached;
        let clamp = |offset: u64| cached.len().min(offset as usize);
        Ok(Bytes::copy_from_slice(&cached[clamp(range.start)..clamp(range.end)]))
    }

    fn sync(&self, name: FileName) -> io::Result<()> {
        let inode = self.open(name)?;
        let Content { cached, synced } = &mut *inode.lock();
        synced.clone_from(cached);
        Ok(())
    }

    fn publish(&self, name: FileName) -> io::Result<()> {
        let inode = self.open(name)?;
        self.remove(name)?;
        self.names.lock().insert((name.0, FileKind::Segment), inode);
        Ok(())
    }

    fn remove(&self, name: FileName) -> io::Result<()> {
        self.names.lock().remove(&name).map(drop).ok_or(io::ErrorKind::NotFound.into())
    }

    fn sync_directory(&self) -> io::Result<()> {
        let names = self.names.lock().clone();
        *self.synced_names.lock() = names;
        Ok(())
    }

    fn describe(&self, segment: SegmentId) -> String {
        format!("segment {segment}")
    }
}
