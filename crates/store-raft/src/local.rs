//! A replica's identity and its storage.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ferrymq_net::HostPort;
use ferrymq_store::Storage;
use futures_util::TryFutureExt;
use futures_util::future::try_join;
use parking_lot::Mutex;
use tokio::io::BufReader;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::Error;
use crate::copy::{FileKind, JournalCopy, SegmentFiles};
use crate::host::{Host, Sizes};
use crate::log::{Log, Metadata, StoredLog};
use crate::peers::Headroom;
use crate::types::{GroupId, NodeId};
use crate::wire::{self, ANSWER_TIME, Hello, Link, Purpose, within};

/// What a replica is made from.
pub(crate) struct Parts {
    pub(crate) address: HostPort,
    pub(crate) listed: BTreeSet<HostPort>,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) log_storage: Box<dyn Storage>,
    pub(crate) files: Arc<dyn SegmentFiles>,
    pub(crate) sizes: Sizes,
}

/// The part of a replica that exists before Raft does, and that Raft's clients need.
pub(crate) struct Local {
    pub(crate) id: NodeId,
    pub(crate) address: HostPort,
    /// The replicas that the settings list. Once a group exists, its own members count.
    pub(crate) listed: BTreeSet<HostPort>,
    pub(crate) former_group: Option<GroupId>,
    /// Whether the replica found its log damaged at this start.
    pub(crate) had_damaged_log: bool,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) sizes: Sizes,
    pub(crate) log: Log,
    pub(crate) copy: Arc<JournalCopy>,
    pub(crate) headroom: Mutex<Headroom>,
    /// The index up to which the log is to be purged.
    pub(crate) purge_to: AtomicU64,
    /// Ends the replica's tasks.
    pub(crate) stopping: CancellationToken,
}

impl Local {
    /// Reads the log, which blocks. Also returns the task that writes the log and the copy, which
    /// ends only if a write fails.
    pub(crate) fn open(
        parts: Parts,
    ) -> Result<(Arc<Self>, impl Future<Output = io::Result<()>>), Error> {
        let stored = StoredLog::read(&*parts.log_storage)?;
        let (metadata, had_damaged_log) =
            (starting_metadata(&stored, &parts)?, stored.replayed.is_err());
        let Parts { address, listed, host, log_storage, files, sizes } = parts;
        let Metadata { id, former_group, .. } = metadata;
        let (log, write_log) =
            Log::start(stored.open(log_storage, metadata)?, Arc::clone(&host), sizes)?;
        let (copy, write_copy) = JournalCopy::start(Arc::clone(&host), files, log.clone());
        let local = Self {
            id,
            address,
            listed,
            former_group,
            had_damaged_log,
            headroom: Headroom { bytes: host.headroom(), applied: None }.into(),
            host,
            sizes,
            log,
            copy: copy.into(),
            purge_to: AtomicU64::new(0),
            stopping: CancellationToken::new(),
        };
        Ok((local.into(), try_join(write_log, write_copy).map_ok(drop)))
    }

    /// Returns the group whose data this replica has, or had before its log was damaged.
    pub(crate) fn group(&self) -> Option<GroupId> {
        self.copy.contents().manifest.group.or(self.former_group)
    }

    /// Connects to the replica at `address`, which must have the id `to` if there is one.
    pub(crate) async fn connect(
        &self,
        address: &HostPort,
        to: Option<NodeId>,
        purpose: Purpose,
    ) -> io::Result<Link> {
        let hello = Hello { from: self.address.clone(), group: self.group(), to, purpose };
        let connect = async {
            let mut link = BufReader::new(self.host.connect(address.clone()).await?);
            wire::greet(&mut link, &hello).await.map(|()| link)
        };
        within(ANSWER_TIME, connect).await
    }

    /// Waits until neither the log nor the copy is too far behind with its writes.
    pub(crate) async fn wait_for_room(&self) {
        self.log.wait_for_room().await;
        self.copy.wait_for_backlog_below(self.sizes.backlog).await;
    }
}

/// Returns the stored metadata, or that of a new identity if the log is new or damaged.
fn starting_metadata(stored: &StoredLog, parts: &Parts) -> Result<Metadata, Error> {
    let new = Metadata::new(parts.host.random(), parts.address.clone());
    let has_segments = !parts.files.list(FileKind::Segment)?.is_empty();
    match (&stored.metadata, &stored.replayed) {
        (Some(known), _) if known.address != parts.address && known.manifest.group.is_some() => {
            Err(Error::OtherReplica(known.address.clone()))
        }
        // Until a replica has met a group, an operator may still put a journal in its directory.
        (Some(known), Ok(_))
            if known.vote.is_none() && known.manifest.group.is_none() && !known.has_leftovers =>
        {
            Ok(Metadata { address: new.address, has_own_journal: has_segments, ..known.clone() })
        }
        (Some(known), Ok(_)) => Ok(Metadata { address: new.address, ..known.clone() }),
        (None, Ok(_)) => Ok(Metadata { has_own_journal: has_segments, ..new }),
        (known, Err(damage)) => {
            warn!("{damage}; this replica gives up its vote until the others have refilled it");
            let former_group =
                known.as_ref().and_then(|known| known.manifest.group.or(known.former_group));
            Ok(Metadata { has_leftovers: has_segments, former_group, ..new })
        }
    }
}
