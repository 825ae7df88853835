//! Presents the copy of the journal to openraft as its state machine.

use std::io;
use std::sync::Arc;

use ferrymq_store::SegmentId;
use futures_util::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};

use crate::copy::JournalCopy;
use crate::manifest::Manifest;
use crate::types::{LogId, Membership, Types};

pub(crate) type Snapshot = SnapshotOf<Types, SnapshotData>;

pub(crate) struct StateMachine(pub(crate) Arc<JournalCopy>);

pub(crate) struct SnapshotData {
    pub(crate) manifest: Arc<Manifest>,
    /// The segments that the replica which installs the snapshot has fetched for it.
    pub(crate) downloaded: Vec<SegmentId>,
}

pub(crate) struct SnapshotBuilder(Arc<JournalCopy>, Manifest);

impl SnapshotData {
    pub(crate) fn snapshot(manifest: Arc<Manifest>, downloaded: Vec<SegmentId>) -> Snapshot {
        Snapshot { meta: manifest.snapshot_meta(), snapshot: Self { manifest, downloaded } }
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, Membership)> {
        let manifest = &self.0.contents().manifest;
        Ok((manifest.applied, manifest.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let took_effect = self.0.apply(entry);
            responder.into_iter().for_each(|responder| responder.send(took_effect));
        }
        Ok(())
    }

    /// A manifest cannot describe a segment that is being created, so a snapshot waits for that.
    async fn try_create_snapshot_builder(&mut self, force: bool) -> Option<SnapshotBuilder> {
        let is_creating = self.0.contents().partial.is_some();
        if is_creating && !force { None } else { Some(self.get_snapshot_builder().await) }
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        SnapshotBuilder(Arc::clone(&self.0), self.0.contents().manifest.clone())
    }

    async fn install_snapshot(
        &mut self,
        _: &SnapshotMetaOf<Types>,
        SnapshotData { manifest, downloaded }: SnapshotData,
    ) -> io::Result<()> {
        self.0.install(Arc::unwrap_or_clone(manifest), downloaded).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let manifest = self.0.snapshot();
        Ok(manifest.applied.map(|_| SnapshotData::snapshot(manifest, Vec::new())))
    }
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let manifest = self.0.take_snapshot(std::mem::take(&mut self.1)).await?;
        Ok(SnapshotData::snapshot(manifest, Vec::new()))
    }
}
