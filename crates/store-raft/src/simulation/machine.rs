//! The simulated machines, each of which runs a replica and a broker on it.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use ferrymq_net::HostPort;
use ferrymq_store::{CrashOutcome, SegmentId, SimulatedDisk};
use futures_util::future::{BoxFuture, join};
use parking_lot::{Mutex, MutexGuard};
use tokio::io::{duplex, split};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, info_span};

use super::broker;
use super::disk::SimulatedFiles;
use super::model::Model;
use super::network::{BUFFER_SIZE, Network};
use crate::copy::SegmentFiles;
use crate::host::{Host, Sizes, Socket};
use crate::local::Parts;
use crate::node::Node;
use crate::server;
use crate::types::Runtime;

/// These are so small that batches are split, and logs are purged within a second.
const SIZES: Sizes = Sizes {
    chunk: 6000,
    cache: 20 << 10,
    backlog: 64 << 10,
    log_segment: 64 << 10,
    snapshot_interval: 100 << 10,
    min_retained: 20 << 10,
    max_retained: 300 << 10,
};

/// The first three form the group, and the last waits to be added.
const MACHINES: usize = 4;

/// A rule that replication depends on, and that the machines can be made to break.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum BrokenRule {
    /// The Raft log is synced before an entry is confirmed.
    SyncTheLog,
    /// A lease ends before the voters may elect another leader.
    KeepTheLeaseShort,
}

pub(super) struct World {
    rng: Mutex<Rng>,
    pub(super) broken_rule: Option<BrokenRule>,
    pub(super) network: Network,
    pub(super) machines: Vec<Machine>,
    model: Mutex<Model>,
}

pub(super) struct Machine {
    pub(super) address: HostPort,
    state: Mutex<State>,
}

struct State {
    log_disk: SimulatedDisk,
    files: Arc<SimulatedFiles>,
    /// The longest time that the disk takes for one piece of work.
    disk_time: Duration,
    /// The segment that was last damaged.
    damaged: Option<SegmentId>,
    process: Option<(Arc<Node>, CancellationToken)>,
}

/// A machine as one process sees it.
struct Process {
    world: Arc<World>,
    address: HostPort,
    killed: CancellationToken,
}

impl World {
    pub(super) fn new(seed: u64, broken_rule: Option<BrokenRule>) -> Arc<Self> {
        let mut rng = Rng::with_seed(seed);
        let machines = (1..=MACHINES).map(|number| Machine {
            address: format!("mq{number}:7000").parse().unwrap(),
            state: State::new(rng.u64(..)).into(),
        });
        let (machines, (network, model)) = (machines.collect(), Default::default());
        Arc::new(Self { rng: rng.into(), broken_rule, network, machines, model })
    }

    pub(super) fn pick(&self, range: Range<usize>) -> usize {
        self.rng.lock().usize(range)
    }

    pub(super) fn model(&self) -> MutexGuard<'_, Model> {
        self.model.lock()
    }

    pub(super) fn machine(&self, address: &HostPort) -> Option<&Machine> {
        self.machines.iter().find(|machine| machine.address == *address)
    }

    /// Returns the leader of the latest term.
    pub(super) fn leader(&self) -> Option<Arc<Node>> {
        let leaders =
            self.machines.iter().filter_map(Machine::node).filter(|node| node.as_leader().is_ok());
        leaders.max_by_key(|node| node.metrics().map(|metrics| metrics.current_term))
    }

    /// Starts a task from which openraft can draw seeded random numbers.
    pub(super) fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        ferrymq_system::tasks::spawn(Runtime::scope(self.rng.lock().u64(..), task));
    }
}

impl State {
    fn new(seed: u64) -> Self {
        let (log_disk, disk_time) = (SimulatedDisk::new(seed), Duration::from_millis(2));
        Self { log_disk, files: Arc::default(), disk_time, damaged: None, process: None }
    }
}

impl Machine {
    pub(super) fn node(&self) -> Option<Arc<Node>> {
        self.state.lock().process.as_ref().map(|(node, _)| Arc::clone(node))
    }

    /// Starts the replica, unless it is running.
    pub(super) fn start(&self, world: &Arc<World>) {
        let (mut state, killed) = (self.state.lock(), CancellationToken::new());
        if state.process.is_some() {
            return;
        }
        let disk = state.log_disk.clone();
        // With frequent snapshots, a log that loses its end would fail in other ways first.
        let sizes = if world.broken_rule.is_some() { Sizes::default() } else { SIZES };
        let (address, is_spare) =
            (self.address.clone(), self.address == world.machines[MACHINES - 1].address);
        let listed = world
            .machines
            .iter()
            .skip(is_spare.into())
            .take(3)
            .map(|machine| machine.address.clone());
        let host = Arc::new(Process {
            world: Arc::clone(world),
            address: address.clone(),
            killed: killed.clone(),
        });
        let (log_storage, files) = (Box::new(disk.clone()), Arc::clone(&state.files));
        let parts = Parts { address, listed: listed.collect(), host, log_storage, files, sizes };
        let (node, run) = match Node::open(parts) {
            Ok(opened) => opened,
            Err(error) => {
                return world.model().fail(format!("{} cannot start: {error}", self.address));
            }
        };
        state.process = Some((Arc::clone(&node), killed.clone()));
        world.spawn(
            killed
                .clone()
                .run_until_cancelled_owned(broker::run(Arc::clone(world), Arc::clone(&node))),
        );
        let for_task = Arc::clone(world);
        world.spawn(async move {
            if let Err(error) =
                run.instrument(info_span!("replica", at = %node.local.address)).await
                && !killed.is_cancelled()
                && disk.lock().writes_left != Some(0)
            {
                for_task.model().fail(format!("{} has failed: {error}", node.local.address));
            }
        });
    }

    /// Kills the process. What it has written stays in the page cache.
    pub(super) fn stop(&self, world: &World) {
        if let Some((node, killed)) = self.state.lock().process.take() {
            killed.cancel();
            node.local.stopping.cancel();
            world.model().revoke_lease(&self.address);
        }
    }

    pub(super) fn set_disk_time(&self, time: Duration) {
        self.state.lock().disk_time = time;
    }

    pub(super) fn skip_syncs(&self) {
        self.state.lock().log_disk.lock().skips_syncs = true;
    }

    pub(super) fn fail_writes_after(&self, writes: usize) {
        self.state.lock().log_disk.lock().writes_left = Some(writes);
    }

    pub(super) fn cut_power(&self, world: &World, outcome: CrashOutcome) {
        self.stop(world);
        let state = self.state.lock();
        state.log_disk.crash(outcome);
        state.files.cut_power(&mut world.rng.lock());
    }

    pub(super) fn lose_disk(&self, world: &World) {
        self.stop(world);
        *self.state.lock() = State::new(world.pick(0..usize::MAX) as u64);
    }

    pub(super) fn damage_log(&self, world: &World) {
        self.stop(world);
        self.state.lock().log_disk.damage_newest_segment(world.pick(0..2) == 0);
    }

    /// Flips a bit in a segment. The restart makes the replica check its segments.
    pub(super) fn damage_segment(&self, world: &World) {
        let Some(node) = self.node() else { return };
        let segments: Vec<_> = node.local.copy.snapshot().segments.clone().into_iter().collect();
        if let Some(&(id, digest)) = segments.get(world.pick(0..segments.len() + 1)) {
            self.stop(world);
            let mut state = self.state.lock();
            state.files.flip(id, world.pick(0..digest.size as usize));
            state.damaged = Some(id);
        }
    }

    /// Returns whether the segment that was last damaged is intact again, or has been removed.
    pub(super) fn is_repaired(&self) -> bool {
        let State { files, damaged: Some(id), process: Some((node, _)), .. } = &*self.state.lock()
        else {
            return true;
        };
        let files: &dyn SegmentFiles = &**files;
        let expected = node.local.copy.snapshot().segments.get(id).copied();
        expected.is_none_or(|digest| files.digest(*id, digest.size).ok() == Some(digest))
    }
}

impl Host for Process {
    fn connect(&self, address: HostPort) -> BoxFuture<'_, io::Result<Box<dyn Socket>>> {
        let process =
            self.world.machine(&address).and_then(|machine| machine.state.lock().process.clone());
        let Some((node, server_killed)) = process.filter(|_| !self.killed.is_cancelled()) else {
            return Box::pin(async { Err(io::ErrorKind::ConnectionRefused.into()) });
        };
        let ((client, near), (far, socket)) = (duplex(BUFFER_SIZE), duplex(BUFFER_SIZE));
        let ((from_client, to_client), (from_server, to_server)) = (split(near), split(far));
        let (world, own) = (Arc::clone(&self.world), self.address.clone());
        let [out, back] = [(); 2].map(|()| world.rng.lock().fork());
        let carry = async move {
            let requests =
                world.network.carry((own.clone(), address.clone()), from_client, to_server, out);
            join(requests, world.network.carry((address, own), from_server, to_client, back)).await
        };
        let carry = server_killed.clone().run_until_cancelled_owned(carry);
        self.world.spawn(self.killed.clone().run_until_cancelled_owned(carry));
        self.world
            .spawn(server_killed.run_until_cancelled_owned(server::serve(node, Box::new(socket))));
        Box::pin(async { Ok(Box::new(client) as _) })
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        let longest = self.world.machine(&self.address).unwrap().state.lock().disk_time;
        let (time, killed) = (longest.mul_f64(self.world.rng.lock().f64()), self.killed.clone());
        self.world.spawn(async move {
            tokio::time::sleep(time).await;
            (!killed.is_cancelled()).then(work)
        });
    }

    fn headroom(&self) -> u64 {
        u64::MAX
    }

    fn has_users(&self) -> bool {
        false
    }

    fn random(&self) -> u64 {
        self.world.rng.lock().u64(..)
    }
}
