//! Presents a session to the journal as its storage. Writes go through Raft, and reads come from the
//! local copy. Every call blocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ferrymq_store::{self as store, OnDurable, SegmentId, SegmentReader, SegmentRepairer, Storage};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::Error;
use crate::copy::FileKind;
use crate::manifest::Digest;
use crate::node::Node;
use crate::session::{Progress, Session};

/// The journal during one term.
pub(crate) struct RaftStorage {
    session: Session,
    reader: Reader,
}

/// Reads the local copy, once that has what the session has proposed.
#[derive(Clone)]
struct Reader {
    node: Arc<Node>,
    runtime: Handle,
    progress: Progress,
    proposed: Arc<Mutex<Proposed>>,
}

/// The journal as it will be when all that the session has proposed is applied.
struct Proposed {
    sizes: BTreeMap<SegmentId, u64>,
    changes: u64,
    /// The files are known to be complete up to this segment and offset.
    written: (SegmentId, u64),
}

impl Reader {
    fn read(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, Error> {
        let size = self.size(segment)?;
        let range = range.start.min(size)..range.end.min(size);
        self.wait_until_written((segment, range.end))?;
        let read = || self.node.local.copy.files.read((segment, FileKind::Segment), range.clone());
        match read() {
            // Replay would take a damaged last batch for a torn write, and the header has no
            // frames whose checksums would lead to a repair. So both are checked here.
            Ok(bytes) if range.start > 0 || self.is_intact(segment, &bytes) => Ok(bytes),
            _ => self.repair(segment).and_then(|()| Ok(read()?)),
        }
    }

    /// Returns whether the first bytes of a segment are known to be what was written.
    fn is_intact(&self, segment: SegmentId, bytes: &[u8]) -> bool {
        let mut digest = Digest::default();
        digest.add_bytes(bytes);
        self.node.local.copy.digest(segment) == Some(digest)
            || store::is_only_an_intact_header(bytes)
    }

    fn repair(&self, segment: SegmentId) -> Result<(), Error> {
        self.runtime.block_on(self.progress.unless_ended(self.node.transfers.verify(segment)))?
    }

    fn size(&self, segment: SegmentId) -> Result<u64, Error> {
        let size = self.proposed.lock().sizes.get(&segment).copied();
        size.ok_or_else(|| {
            let segment = self.node.local.copy.files.describe(segment);
            store::Error::Damaged { segment, offset: 0, what: "the segment is missing" }.into()
        })
    }

    fn wait_until_written(&self, end: (SegmentId, u64)) -> Result<(), Error> {
        let proposed = self.proposed.lock();
        if end <= proposed.written {
            return Ok(());
        }
        let (changes, (&newest, &size)) =
            (proposed.changes, proposed.sizes.last_key_value().expect("a read is of a segment"));
        drop(proposed);
        self.runtime.block_on(async {
            self.progress.wait_for(changes).await?;
            Ok::<_, Error>(self.node.local.copy.flush().await?)
        })?;
        let written = &mut self.proposed.lock().written;
        *written = (newest, size).max(*written);
        Ok(())
    }
}

impl RaftStorage {
    pub(crate) fn new(node: Arc<Node>, runtime: Handle, session: Session) -> Self {
        let manifest = node.local.copy.contents().manifest.clone();
        let sizes = manifest.segments.iter().map(|(id, digest)| (*id, digest.size)).collect();
        let proposed = Arc::new(Proposed { sizes, changes: 0, written: manifest.end() }.into());
        let progress = session.progress().clone();
        Self { session, reader: Reader { node, runtime, progress, proposed } }
    }

    /// Makes a change, and then records what it does to the sizes of the segments.
    fn propose(
        &mut self,
        change: impl AsyncFnOnce(&mut Session) -> Result<(), Error>,
        record: impl FnOnce(&mut BTreeMap<SegmentId, u64>),
    ) -> Result<(), store::Error> {
        self.reader.runtime.block_on(change(&mut self.session))?;
        let mut proposed = self.reader.proposed.lock();
        record(&mut proposed.sizes);
        proposed.changes = self.session.proposed();
        Ok(())
    }

    fn propose_append(
        &mut self,
        pieces: &[&[u8]],
        on_durable: Option<OnDurable>,
    ) -> Result<(), store::Error> {
        let grow = |sizes: &mut BTreeMap<_, u64>| {
            let mut newest = sizes.last_entry().expect("a segment is created before any append");
            *newest.get_mut() += size_of_all(pieces);
        };
        self.propose(async |session| session.append(pieces, on_durable).await, grow)
    }

    fn wait_until_durable(&self) -> Result<(), store::Error> {
        Ok(self
            .reader
            .runtime
            .block_on(self.session.progress().wait_for(self.session.proposed()))?)
    }
}

impl Storage for RaftStorage {
    fn segments(&self) -> Result<Vec<SegmentId>, store::Error> {
        Ok(self.reader.proposed.lock().sizes.keys().copied().collect())
    }

    /// Changes are committed in order, so nothing that follows this is confirmed without it.
    fn create(&mut self, segment: SegmentId, pieces: &[&[u8]]) -> Result<(), store::Error> {
        let add = |sizes: &mut BTreeMap<_, _>| _ = sizes.insert(segment, size_of_all(pieces));
        self.propose(async |session| session.create(segment, pieces).await, add)?;
        self.wait_until_durable()
    }

    fn append(&mut self, pieces: &[&[u8]]) -> Result<(), store::Error> {
        self.propose_append(pieces, None)?;
        self.wait_until_durable()
    }

    fn start_append(
        &mut self,
        pieces: &[&[u8]],
        on_durable: OnDurable,
    ) -> Result<(), store::Error> {
        self.propose_append(pieces, Some(on_durable))
    }

    fn remove(&mut self, segment: SegmentId) -> Result<(), store::Error> {
        self.propose(
            async |session| session.remove(segment).await,
            |sizes| _ = sizes.remove(&segment),
        )
    }

    fn read(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, store::Error> {
        Ok(self.reader.read(segment, range)?)
    }

    fn reader(&self) -> Result<SegmentReader, store::Error> {
        let reader = self.reader.clone();
        Ok(Box::new(move |segment, range| Ok(reader.read(segment, range)?)))
    }

    fn repairer(&self) -> SegmentRepairer {
        let reader = self.reader.clone();
        Box::new(move |segment| Ok(reader.repair(segment)?))
    }

    fn size(&self, segment: SegmentId) -> Result<u64, store::Error> {
        Ok(self.reader.size(segment)?)
    }

    /// The first part of a batch whose leader failed stays in its segment, where nothing reads it.
    fn set_aside(&mut self, segment: SegmentId, _: u64, _: &[u8]) -> Result<String, store::Error> {
        Ok(self.describe(segment))
    }

    fn describe(&self, segment: SegmentId) -> String {
        self.reader.node.local.copy.files.describe(segment)
    }
}

impl From<Error> for store::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Store(error) => error,
            other => Self::Replication(other.to_string()),
        }
    }
}

fn size_of_all(pieces: &[&[u8]]) -> u64 {
    pieces.iter().map(|piece| piece.len() as u64).sum()
}
