//! One replica's Raft instance, and the tasks that run beside it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferrymq_net::HostPort;
use futures_util::FutureExt;
use openraft::async_runtime::WatchReceiver;
use openraft::{Config, ServerState, SnapshotPolicy, StepDownPolicy};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::info;

use crate::client::ClientFactory;
use crate::local::{Local, Parts};
use crate::log::Metadata;
use crate::peers::{Headroom, PeerStatus, Peers};
use crate::state_machine::StateMachine;
use crate::status::{Leadership, VOTER_LEASE, has_quorum};
use crate::transfer::Transfers;
use crate::types::{Metrics, NodeId, Raft};
use crate::wire::ANSWER_TIME;
use crate::{Error, formation, membership, retention};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);

/// Once the [`VOTER_LEASE`] has expired, a follower waits for between this long and as long again
/// as that lease before it campaigns.
const MIN_ELECTION_TIMEOUT: Duration = Duration::from_millis(250);

/// How often the state that depends on the time is checked.
pub(crate) const TICK: Duration = Duration::from_millis(50);

pub(crate) struct Node {
    pub(crate) local: Arc<Local>,
    pub(crate) peers: Peers,
    pub(crate) transfers: Transfers,
    pub(crate) leadership: watch::Sender<Leadership>,
    /// This is held during a change of members.
    pub(crate) membership_turn: tokio::sync::Mutex<()>,
    /// Raft starts once a group exists.
    raft: OnceLock<Raft>,
    elections: AtomicU64,
}

impl Node {
    /// Reads the replica's log, which blocks. Returns the replica, and the task that runs it until
    /// it fails or its `stopping` token is cancelled.
    pub(crate) fn open(
        parts: Parts,
    ) -> Result<(Arc<Self>, impl Future<Output = Result<(), Error>>), Error> {
        let (local, write) = Local::open(parts)?;
        let node = Arc::new(Self {
            transfers: Transfers::new(Arc::clone(&local)),
            local,
            peers: Peers::default(),
            leadership: watch::Sender::new(Leadership::FORMING),
            membership_turn: tokio::sync::Mutex::new(()),
            raft: OnceLock::new(),
            elections: AtomicU64::new(0),
        });
        let running = Arc::clone(&node);
        let run = async move {
            let outcome = tokio::select! {
                biased;
                () = running.local.stopping.cancelled() => Ok(()),
                Err(error) = write => Err(error.into()),
                failure = running.run() => failure,
            };
            running.local.stopping.cancel();
            running.leadership.send_replace(Leadership::Unknown("the replica has stopped"));
            if let Some(raft) = running.raft() {
                let _ = timeout(ANSWER_TIME, raft.shutdown()).await;
            }
            outcome
        };
        Ok((node, run))
    }

    pub(crate) fn raft(&self) -> Option<&Raft> {
        self.raft.get()
    }

    pub(crate) fn metrics(&self) -> Option<Metrics> {
        self.raft().map(|raft| raft.metrics().borrow_watched().clone())
    }

    /// Returns Raft and its state, if this replica is a leader that a majority answers.
    pub(crate) fn as_leader(&self) -> Result<(&Raft, Metrics), Error> {
        let not_leader = || Error::NotLeader("this replica is not the leader of a majority".into());
        self.raft().zip(self.metrics().filter(has_quorum)).ok_or_else(not_leader)
    }

    pub(crate) fn elections(&self) -> u64 {
        self.elections.load(Ordering::Relaxed)
    }

    /// Returns whether a member is this replica, or answers at its address.
    pub(crate) fn is_reachable(&self, id: NodeId, address: &HostPort) -> bool {
        id == self.local.id || self.peers.status(address).is_some_and(|status| status.id == id)
    }

    /// Returns how many more bytes fit on the disk of every replica that answers.
    pub(crate) fn least_headroom(&self) -> u64 {
        let (group, own) = (self.local.group(), *self.local.headroom.lock());
        let members = self.peers.statuses().into_iter().filter(|peer| peer.group == group);
        let all: Vec<_> = members.filter_map(|peer| peer.headroom).chain([own]).collect();
        // Each byte is written to the Raft log and to the copy.
        let index = self.local.log.index();
        let left = |measured: Headroom| {
            (measured.bytes / 2).saturating_sub(index.size_after(measured.applied))
        };
        all.into_iter().map(left).min().unwrap_or(0)
    }

    pub(crate) fn peer_status(&self) -> PeerStatus {
        let Local { id, address, listed, log, copy, headroom, former_group, .. } = &*self.local;
        let Metadata { has_own_journal, has_leftovers, .. } = log.metadata();
        // Others act on the group that this names, so it must be durable.
        let group = copy.snapshot().group.or(*former_group);
        let is_isolated = |metrics: &Metrics| {
            metrics.state == ServerState::Leader
                && metrics.last_quorum_acked.is_some()
                && !has_quorum(metrics)
        };
        PeerStatus {
            id: *id,
            address: address.clone(),
            listed: listed.clone(),
            group,
            has_own_journal: has_own_journal && group.is_none(),
            has_leftovers,
            // A replica that is catching up must not make producers wait.
            headroom: (!self.transfers.is_downloading()).then(|| *headroom.lock()),
            has_users: self.local.host.has_users(),
            members: self
                .as_leader()
                .ok()
                .map(|(_, metrics)| metrics.membership_config.nodes().map(|(id, _)| *id).collect()),
            isolated: self.metrics().filter(is_isolated).map(|metrics| metrics.vote),
        }
    }

    async fn run(&self) -> Result<(), Error> {
        let local = &self.local;
        self.peers.watch(local, local.listed.clone());
        formation::await_group(self).await?;
        let (clients, copy) =
            (ClientFactory(Arc::clone(local)), StateMachine(Arc::clone(&local.copy)));
        let raft =
            Raft::new(local.id, raft_config().into(), clients, local.log.clone(), copy).await;
        let raft = raft.map_err(|error| Error::Failed(error.to_string()))?;
        let raft = self.raft.get_or_init(|| raft);
        tokio::select! {
            biased;
            failure = self.follow(raft) => failure,
            never = retention::run(self, raft).map(Ok) => never,
            never = membership::reconcile(self, raft).map(Ok) => never,
            never = self.transfers.scrub().map(Ok) => never,
        }
    }

    /// Follows Raft's state, until Raft fails or this replica turns out to be in the wrong group.
    async fn follow(&self, raft: &Raft) -> Result<(), Error> {
        let (mut changes, mut elected) = (raft.server_metrics(), None);
        loop {
            let metrics = raft.metrics().borrow_watched().clone();
            metrics.running_state.clone().map_err(|error| Error::Failed(error.to_string()))?;
            formation::check_group(self)?;
            let members = metrics.membership_config.nodes().map(|(_, address)| address.clone());
            let has_leader = !matches!(*self.leadership.borrow(), Leadership::Unknown(_));
            let listed = self.local.listed.iter().filter(|_| !has_leader).cloned();
            self.peers.watch(&self.local, members.chain(listed).collect());
            let leadership = Leadership::of(self, &metrics);
            if !matches!(leadership, Leadership::Unknown(_))
                && elected.replace(metrics.vote) != Some(metrics.vote)
            {
                self.elections.fetch_add(1, Ordering::Relaxed);
                let leader =
                    metrics.current_leader.and_then(|id| metrics.membership_config.get_node(&id));
                leader.inspect(
                    |leader| info!(%leader, term = metrics.current_term, "the group has a leader"),
                );
            }
            // A new leader's first answers do not count as a change of Raft's state.
            let is_awaiting_quorum =
                metrics.state == ServerState::Leader && metrics.last_quorum_acked.is_none();
            self.leadership.send_if_modified(|known| {
                std::mem::replace(known, leadership.clone()) != leadership
            });
            let tick = if is_awaiting_quorum { TICK / 10 } else { TICK };
            let has_stopped = matches!(timeout(tick, changes.changed()).await, Ok(Err(_)));
            if has_stopped {
                let cause = raft.is_initialized().await.err().map(|fatal| fatal.to_string());
                return Err(Error::Failed(cause.unwrap_or_default()));
            }
        }
    }
}

fn raft_config() -> Config {
    let millis = |duration: Duration| duration.as_millis() as u64;
    let config = Config {
        heartbeat_interval: millis(HEARTBEAT_INTERVAL),
        election_timeout_min: millis(MIN_ELECTION_TIMEOUT),
        election_timeout_max: millis(VOTER_LEASE),
        // A replica that returns, or that the others cannot answer, must not depose the leader.
        enable_pre_vote: Some(true),
        enable_leader_restore: Some(false),
        // A leader that can send but not receive falls silent, so that the others can elect one.
        quorum_loss_probe_interval: Some(millis(2 * VOTER_LEASE)),
        // A leader must end its lease before it hands over, so `session` does that and not Raft.
        removed_leader_step_down: StepDownPolicy::Never,
        // `retention` measures the log in bytes, whereas Raft's policies count entries.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        // Restoring a replica from an image is unsafe, because it forgets what it has confirmed.
        // But once an operator has done that, a panic of the leader would only add to the harm.
        allow_log_reversion: Some(true),
        broadcast_submitted_on_append: Some(true),
        ..Config::default()
    };
    config.validate().expect("Raft's settings are constants that fit together")
}
