//! A session: the time for which one router writes the journal, on the replica that leads.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_store::{OnDurable, SegmentId};
use ferrymq_system::tasks;
use openraft::Instant as _;
use openraft::async_runtime::WatchReceiver;
use openraft::impls::ProgressResponder;
use openraft::raft::ClientWriteResult;
use openraft::type_config::alias::OneshotReceiverOf;
use tokio::sync::{SetOnce, mpsc, watch};
use tokio::time::{Instant, timeout};
use tracing::info;

use crate::node::{Node, TICK};
use crate::status::{has_quorum, is_voter};
use crate::types::{Change, Chunk, Command, NodeId, Sequence, Types, Vote};
use crate::wire::{ANSWER_TIME, DISK_TIME};
use crate::{Error, membership};

/// How many entries may be on their way to a majority. A further batch waits, and so grows.
const MAX_IN_FLIGHT: u64 = 3;

/// A leader whose own disk holds it up for this long makes way for another.
const STALL_TIME: Duration = Duration::from_secs(5);
const STALLED: &str = "the disk of this replica does not keep up";

/// Why a session has ended. It is set once.
pub(crate) type Ended = Arc<SetOnce<String>>;

type Proposal = (OneshotReceiverOf<Types, ClientWriteResult<Types>>, Option<OnDurable>);

/// Proposes the changes of one session, in order.
pub(crate) struct Session {
    node: Arc<Node>,
    next: Sequence,
    proposals: mpsc::UnboundedSender<Proposal>,
    progress: Progress,
}

/// Tells how far a session's changes have come.
#[derive(Clone)]
pub(crate) struct Progress {
    /// The number of changes that have been committed and applied.
    applied: watch::Receiver<u64>,
    pub(crate) ended: Ended,
}

/// What the leader learns while its session lasts.
pub(crate) enum Event {
    /// A majority has answered a request that was sent at this time.
    Confirmed(Instant),
    /// The leader is no longer a member of the group, and should hand over.
    Removed,
}

impl Session {
    /// Begins a session, which ends any earlier one. When this returns, the copy of the journal has
    /// all that has ever been committed.
    pub(crate) async fn begin(
        node: &Arc<Node>,
        on_event: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let (raft, metrics) = node.as_leader()?;
        let begun = timeout(DISK_TIME, raft.client_write(Command::BeginSession)).await;
        let not_begun = || Error::NotLeader("no majority has confirmed the new leader".into());
        let session = begun.ok().and_then(Result::ok).ok_or_else(not_begun)?.log_id.index;
        timeout(STALL_TIME, node.local.copy.flush())
            .await
            .map_err(|_| Error::NotLeader(STALLED.into()))??;

        let (proposals, receiver) = mpsc::unbounded_channel();
        let ((applied_sender, applied), ended) = (watch::channel(0), Ended::default());
        let (watched, for_task) = (Arc::clone(node), Arc::clone(&ended));
        tasks::spawn(async move {
            let cause = tokio::select! {
                biased;
                _ = for_task.wait() => return,
                cause = confirm(receiver, applied_sender) => cause,
                cause = watch_leadership(&watched, metrics.vote, on_event) => cause,
            };
            let _ = for_task.set(cause.into());
        });
        let next = Sequence { session, number: 0 };
        Ok(Self { node: Arc::clone(node), next, proposals, progress: Progress { applied, ended } })
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Returns how many changes have been proposed.
    pub(crate) fn proposed(&self) -> u64 {
        self.next.number
    }

    /// Proposes a new segment, which exists only once all of `pieces` has been committed.
    pub(crate) async fn create(
        &mut self,
        segment: SegmentId,
        pieces: &[&[u8]],
    ) -> Result<(), Error> {
        self.propose(Change::Create(segment), None).await?;
        self.append(pieces, None).await?;
        self.propose(Change::Publish, None).await
    }

    /// Proposes an append. If the leader fails, a first part of it may be committed alone, which
    /// the journal's recovery takes for a torn write.
    pub(crate) async fn append(
        &mut self,
        pieces: &[&[u8]],
        mut on_durable: Option<OnDurable>,
    ) -> Result<(), Error> {
        let chunk_size = self.node.local.sizes.chunk;
        let mut left: usize = pieces.iter().map(|piece| piece.len()).sum();
        let mut bytes = Vec::with_capacity(left.min(chunk_size));
        for mut piece in pieces.iter().copied() {
            while !piece.is_empty() {
                let part;
                (part, piece) = piece.split_at(piece.len().min(chunk_size - bytes.len()));
                bytes.extend_from_slice(part);
                left -= part.len();
                if bytes.len() == chunk_size || left == 0 {
                    let full =
                        std::mem::replace(&mut bytes, Vec::with_capacity(left.min(chunk_size)));
                    let on_durable = on_durable.take_if(|_| left == 0);
                    self.propose(Change::Append(Chunk::new(full)), on_durable).await?;
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn remove(&mut self, segment: SegmentId) -> Result<(), Error> {
        self.propose(Change::Remove(segment), None).await
    }

    /// Proposes a change, and returns when there is room for the next.
    async fn propose(
        &mut self,
        change: Change,
        on_durable: Option<OnDurable>,
    ) -> Result<(), Error> {
        let raft = self.node.raft().expect("a session begins after Raft has started");
        let (responder, outcome) = ProgressResponder::complete_only();
        let command = Command::Change(self.next, change);
        self.next.number += 1;
        let propose = async {
            let _ = self.proposals.send((outcome, on_durable));
            // If Raft has stopped, it drops the responder, and that ends the session.
            let _ = raft.write(command).responder(responder).await;
            if timeout(STALL_TIME, self.node.local.wait_for_room()).await.is_err() {
                let _ = self.progress.ended.set(STALLED.into());
            }
        };
        self.progress.unless_ended(propose).await?;
        self.progress.wait_for((self.next.number + 1).saturating_sub(MAX_IN_FLIGHT)).await
    }
}

impl Progress {
    /// Waits until the first `count` changes have been applied.
    pub(crate) async fn wait_for(&self, count: u64) -> Result<(), Error> {
        let applied = async {
            if self.applied.clone().wait_for(|applied| *applied >= count).await.is_err() {
                std::future::pending().await
            }
        };
        self.unless_ended(applied).await
    }

    pub(crate) async fn unless_ended<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        tokio::select! {
            biased;
            cause = self.ended.wait() => Err(Error::NotLeader(cause.clone())),
            done = work => Ok(done),
        }
    }
}

/// Reports each change as durable once it has been applied. Returns why it cannot go on.
async fn confirm(
    mut proposals: mpsc::UnboundedReceiver<Proposal>,
    applied: watch::Sender<u64>,
) -> &'static str {
    while let Some((outcome, on_durable)) = proposals.recv().await {
        if !matches!(outcome.await, Ok(Ok(response)) if response.data) {
            return "the group has not accepted a write of this replica";
        }
        on_durable.into_iter().for_each(|on_durable| on_durable());
        applied.send_modify(|applied| *applied += 1);
    }
    // The journal has been closed, and the session lasts until its owner ends it.
    std::future::pending().await
}

/// Returns why this replica no longer leads under `vote`.
async fn watch_leadership(node: &Node, vote: Vote, on_event: impl Fn(Event)) -> &'static str {
    let mut changes =
        node.raft().expect("a session begins after Raft has started").server_metrics();
    loop {
        match node.metrics().filter(|_| !node.local.stopping.is_cancelled()) {
            None => return "the replica has stopped",
            Some(metrics) if metrics.vote != vote => return "another replica has been elected",
            Some(metrics) if !has_quorum(&metrics) => return "no majority of the replicas answers",
            Some(metrics) => {
                // The clock is read before the age is, so a pause between them only shortens the lease.
                let now = Instant::now();
                let sent =
                    metrics.last_quorum_acked.and_then(|sent| now.checked_sub(sent.elapsed()));
                sent.into_iter().for_each(|sent| on_event(Event::Confirmed(sent)));
                let is_settled = metrics.membership_config == metrics.committed_membership_config;
                if is_settled && !is_voter(&metrics, node.local.id) {
                    on_event(Event::Removed);
                }
            }
        }
        if let Ok(Err(_)) = timeout(TICK, changes.changed()).await {
            return "Raft has stopped";
        }
    }
}

/// If this replica leads, makes another take over at once: `preferred` if it is able to. The voters
/// then ignore the leader's lease, so the session must have ended and the lease been revoked.
pub(crate) async fn hand_over(node: &Node, preferred: Option<NodeId>) {
    let Ok((raft, metrics)) = node.as_leader() else { return };
    let able = membership::successors(node, &metrics);
    if let Some(successor) = preferred.filter(|id| able.contains(id)).or(able.first().copied()) {
        let address = metrics.membership_config.get_node(&successor);
        address.inspect(|replica| info!(%replica, "handing over to another replica"));
        let _ = raft.trigger().transfer_leader(successor).await;
        let has_taken_over =
            |now: &openraft::RaftMetrics<Types>| now.vote != metrics.vote && now.vote.committed;
        let _ = raft.wait(Some(ANSWER_TIME)).metrics(has_taken_over, "a new leader").await;
    }
    if !is_voter(&metrics, node.local.id) {
        let _ = raft.trigger().refresh_server_state(None, None).await;
    }
}
