//! Fetches whole segments from other replicas, to install a snapshot or to repair damage.
//!
//! Every segment is checked against the digest that the manifest has for it, so it does not matter
//! which replica supplies it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferrymq_net::HostPort;
use ferrymq_store::SegmentId;
use openraft::raft::SnapshotResponse;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::Error;
use crate::copy::{FileKind, pieces};
use crate::local::Local;
use crate::manifest::{Digest, Manifest};
use crate::state_machine::SnapshotData;
use crate::types::{Raft, Types, Vote};
use crate::wire::{self, DISK_TIME, Link, Purpose, within};

/// How often every segment is checked, beginning at start-up.
const SCRUB_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);

/// After checking a segment, the scrub rests for this many times as long as that took.
const SCRUB_REST: u32 = 4;

/// How often a suspect segment is checked, until it is found intact or has been repaired.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Transfers {
    local: Arc<Local>,
    /// The complete downloads, which spare an interrupted snapshot from starting again. Only the
    /// holder of this lock writes download files.
    downloads: tokio::sync::Mutex<BTreeMap<SegmentId, Digest>>,
    /// The segments that may be damaged.
    suspects: Mutex<BTreeSet<SegmentId>>,
    repairs: AtomicU64,
}

impl Transfers {
    /// A damaged Raft log counts as one repair.
    pub(crate) fn new(local: Arc<Local>) -> Self {
        let (downloads, suspects) = Default::default();
        Self { repairs: u64::from(local.had_damaged_log).into(), local, downloads, suspects }
    }

    /// Returns how many segments have been repaired since the start.
    pub(crate) fn repairs(&self) -> u64 {
        self.repairs.load(Ordering::Relaxed)
    }

    pub(crate) fn is_downloading(&self) -> bool {
        self.downloads.try_lock().is_err()
    }

    /// Fetches the segments of a snapshot that this replica lacks, and installs the snapshot.
    pub(crate) async fn install(
        &self,
        raft: &Raft,
        leader: &HostPort,
        vote: Vote,
        manifest: Arc<Manifest>,
    ) -> io::Result<SnapshotResponse<Types>> {
        let (mut downloads, copy) = (self.downloads.lock().await, &self.local.copy);
        // An installation goes on if its connection ends, and this waits for such a one.
        raft.get_snapshot().await.map_err(io::Error::other)?;
        let is_newer = manifest.applied > copy.contents().manifest.applied;
        let is_missing = |(id, digest): &(_, Digest)| is_newer && copy.digest(*id) != Some(*digest);
        let missing: Vec<_> = manifest.segments.clone().into_iter().filter(is_missing).collect();
        downloads.retain(|id, digest| manifest.segments.get(id) == Some(digest));
        let needed = missing.iter().filter(|(id, _)| !downloads.contains_key(id));
        let needed = needed.map(|(_, digest)| digest.size).sum();
        self.make_space(needed, Arc::clone(&manifest), downloads.keys().copied().collect()).await?;
        if !missing.is_empty() {
            info!(%leader, segments = missing.len(), "catching up from a snapshot");
        }
        for &(id, digest) in &missing {
            if downloads.get(&id) != Some(&digest) {
                let others = manifest.membership.nodes().map(|(_, address)| address.clone());
                self.download(id, digest, [leader.clone()].into_iter().chain(others).collect())
                    .await?;
                downloads.insert(id, digest);
            }
        }
        downloads.clear();
        let snapshot =
            SnapshotData::snapshot(manifest, missing.into_iter().map(|(id, _)| id).collect());
        raft.install_full_snapshot(vote, snapshot).await.map_err(io::Error::other)
    }

    /// Sends the part of a segment that `wanted` describes, as far as this replica has it.
    pub(crate) async fn upload(
        &self,
        link: &mut Link,
        id: SegmentId,
        wanted: Digest,
    ) -> io::Result<()> {
        self.local.copy.flush().await?;
        let mut sent = Digest::default();
        for range in pieces(0..wanted.size) {
            let files = Arc::clone(&self.local.copy.files);
            let read = self.local.host.blocking(move || files.read((id, FileKind::Segment), range));
            let Ok(bytes) = read.await else { break };
            sent.add_bytes(&bytes);
            within(DISK_TIME, wire::send(link, &(), &[bytes])).await?;
        }
        if sent != wanted {
            self.suspects.lock().insert(id);
        }
        Ok(())
    }

    /// Checks a segment against its digest, and replaces it if it differs.
    pub(crate) async fn verify(&self, id: SegmentId) -> Result<(), Error> {
        if self.find_damage(id).await?.is_none() {
            return Ok(());
        }
        let mut downloads = self.downloads.lock().await;
        // Another task may have replaced the segment while this one waited for the lock.
        let Some(digest) = self.find_damage(id).await? else { return Ok(()) };
        let (copy, is_new) = (&self.local.copy, self.suspects.lock().insert(id));
        if is_new {
            warn!(segment = copy.files.describe(id), "a segment is damaged");
        }
        downloads.remove(&id);
        let members = copy.contents().manifest.membership.clone();
        let sources = members.nodes().map(|(_, address)| address.clone()).collect();
        if self.download(id, digest, sources).await.is_err() {
            // A segment that the group has removed meanwhile needs no repair.
            return copy.digest(id).map_or(Ok(()), |_| Err(Error::Unrepaired(id)));
        }
        copy.replace(id, digest.size).await?;
        self.repairs.fetch_add(1, Ordering::Relaxed);
        warn!(segment = copy.files.describe(id), "repaired a segment from another replica");
        Ok(())
    }

    /// Checks every segment from time to time, and any suspect ones soon. This never returns.
    pub(crate) async fn scrub(&self) {
        let check_all = async {
            loop {
                let ids: Vec<_> =
                    self.local.copy.contents().manifest.segments.keys().copied().collect();
                for id in ids {
                    let started = Instant::now();
                    let _ = self.verify(id).await;
                    sleep(SCRUB_REST * started.elapsed()).await;
                }
                sleep(SCRUB_INTERVAL).await;
            }
        };
        let check_suspects = async {
            loop {
                sleep(RETRY_INTERVAL).await;
                let suspects = self.suspects.lock().clone();
                for id in suspects {
                    if self.verify(id).await.is_ok() {
                        self.suspects.lock().remove(&id);
                    }
                }
            }
        };
        futures_util::future::join(check_all, check_suspects).await.0
    }

    /// Removes what is of no use for a snapshot, and fails unless `needed` bytes then fit on the disk.
    async fn make_space(
        &self,
        needed: u64,
        snapshot: Arc<Manifest>,
        downloads: BTreeSet<SegmentId>,
    ) -> io::Result<()> {
        let Local { host, copy, .. } = &*self.local;
        let (disk, files, has_copy) =
            (Arc::clone(host), Arc::clone(&copy.files), copy.snapshot().applied.is_some());
        // When clients have filled every disk, a replica must still catch up on acknowledgements.
        let overdraft = self.local.sizes.snapshot_interval;
        let remove = move || {
            files.retain(FileKind::Download, |id| downloads.contains(&id))?;
            // The group has removed the other segments. They are kept for as long as possible,
            // because without them this copy could not be recovered if the others were lost.
            let is_short = disk.headroom() < needed;
            files.retain(FileKind::Segment, |id| {
                has_copy && (!is_short || snapshot.segments.contains_key(&id))
            })?;
            Ok(disk.headroom().saturating_add(overdraft) >= needed)
        };
        if host.blocking(remove).await? {
            return Ok(());
        }
        Err(give_up(format!(
            "this replica cannot catch up, because {} MiB more do not fit above disk_free",
            needed >> 20
        ))
        .await)
    }

    /// Returns the digest that a segment should have, if it is in the journal and has another.
    async fn find_damage(&self, id: SegmentId) -> io::Result<Option<Digest>> {
        let copy = &self.local.copy;
        let Some(expected) = copy.digest(id) else { return Ok(None) };
        copy.flush().await?;
        let files = Arc::clone(&copy.files);
        let found = self.local.host.blocking(move || files.digest(id, expected.size)).await;
        Ok((found.ok() != Some(expected) && copy.digest(id).is_some()).then_some(expected))
    }

    /// Makes a synced download file for a segment, from the first of `sources` that has it intact.
    async fn download(
        &self,
        id: SegmentId,
        digest: Digest,
        sources: Vec<HostPort>,
    ) -> io::Result<()> {
        let mut causes = BTreeMap::new();
        for source in sources.iter().filter(|source| **source != self.local.address) {
            match self.download_from(source, id, digest).await {
                Ok(()) => return Ok(()),
                Err(error) => causes.insert(source, format!("{source}: {error}")),
            };
        }
        let causes = causes.into_values().collect::<Vec<_>>().join("; ");
        Err(give_up(format!("cannot fetch segment {id} from any replica ({causes})")).await)
    }

    async fn download_from(
        &self,
        source: &HostPort,
        id: SegmentId,
        wanted: Digest,
    ) -> io::Result<()> {
        let Local { host, copy, .. } = &*self.local;
        let mut link = self.local.connect(source, None, Purpose::Fetch(id, wanted)).await?;
        let (name, mut received) = ((id, FileKind::Download), Digest::default());
        while received.size < wanted.size {
            let ((), bytes) = within(DISK_TIME, wire::receive(&mut link)).await?;
            let (files, offset) = (Arc::clone(&copy.files), received.size);
            received.add_bytes(&bytes);
            host.blocking(move || files.write(name, offset, &bytes)).await?;
        }
        if received != wanted {
            return Err(io::Error::other("its copy is damaged too"));
        }
        let files = Arc::clone(&copy.files);
        host.blocking(move || files.sync(name)).await
    }
}

/// Logs why a transfer has failed, and pauses so that the next attempts cannot flood the log.
async fn give_up(cause: String) -> io::Error {
    warn!("{cause}");
    sleep(RETRY_INTERVAL).await;
    io::Error::other(cause)
}
