//! Keeps the count of one queue's reasons up to date, on a task of its own.
//!
//! Letters that have arrived are added to the last count. The broker does not record which letters
//! have left, so any departure takes a new count of the whole queue.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::Refusal;
use ferrymq_store::Seq;
use ferrymq_system::{Permit, clock};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};

use super::ReasonCounts;
use super::pattern::ReasonGroupId;
use super::tally::{FrequentGroups, MAX_GROUPS, ReasonTally};
use crate::manage::progress::spawn_while_active;
use crate::manage::scan::{Scan, Selection};
use crate::queue::Queue;
use crate::router::Router;

/// Between two counts of a whole queue lies a pause of this many times the length of a count. A
/// queue that letters keep leaving would otherwise be read without end.
const PAUSE_FACTOR: f64 = 4.0;

/// The counts of one queue. Dropping it stops the task that is counting.
#[derive(Default)]
pub(super) struct ReasonCounter {
    state: watch::Sender<CountState>,
    task: Option<AbortHandle>,
}

/// The last complete count of a queue, and the count that is running.
#[derive(Default)]
pub(super) struct CountState {
    last: Option<Arc<CompletedCount>>,
    running: Option<RunningCount>,
    /// Why the last attempt to count failed, if it did.
    failure: Option<Refusal>,
}

/// Identifies the set of messages that a queue has. Both numbers only grow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct QueueVersion {
    /// How many messages have joined the queue, which is also the next sequence number.
    arrivals: Seq,
    departures: Seq,
}

/// A count that has reached the end of its queue.
struct CompletedCount {
    tally: ReasonTally,
    version: QueueVersion,
    /// Whether the tally has each message of that version once, and a place for each large group.
    is_exact: bool,
    /// When the count began, in milliseconds since 1970.
    started: i64,
    full_scan: FullScan,
    _metadata: Permit,
}

/// What is remembered of the last count of the whole queue.
#[derive(Clone, Copy)]
struct FullScan {
    ended: Instant,
    took: Duration,
    letters: usize,
    others: usize,
}

#[derive(Default)]
struct RunningCount {
    examined: usize,
    total: usize,
    /// The letters so far. They are shown only until there is a complete count.
    partial: ReasonTally,
}

/// The task that counts.
struct CountTask {
    router: Arc<Router>,
    queue: Arc<Queue>,
    state: watch::Sender<CountState>,
}

impl QueueVersion {
    pub(super) fn of(queue: &Queue) -> Self {
        let state = queue.lock();
        Self { arrivals: state.next_seq(), departures: state.next_seq() - state.depth() as Seq }
    }

    fn depth(self) -> usize {
        (self.arrivals - self.departures) as usize
    }
}

impl ReasonCounter {
    pub(super) fn is_counting(&self) -> bool {
        self.state.borrow().is_counting()
    }

    /// Starts a count unless one is running, or the last one covers the `version` of the queue.
    pub(super) fn refresh(
        &mut self,
        router: &Arc<Router>,
        queue: &Arc<Queue>,
        version: QueueVersion,
    ) -> watch::Receiver<CountState> {
        let starts = self.state.send_if_modified(|state| {
            let starts = !state.is_counting() && !state.covers(version);
            if starts {
                state.running = Some(RunningCount { total: version.depth(), ..Default::default() });
            }
            starts
        });
        if starts {
            let (queue, state) = (Arc::clone(queue), self.state.clone());
            let task = CountTask { router: Arc::clone(router), queue, state };
            self.task = Some(spawn_while_active(router, task.run()));
        }
        self.state.subscribe()
    }
}

impl Drop for ReasonCounter {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}

impl CountState {
    /// Returns the state of a count that has yet to get its turn.
    pub(super) fn waiting(version: QueueVersion) -> Self {
        let running = RunningCount { total: version.depth(), ..Default::default() };
        Self { running: Some(running), ..Self::default() }
    }

    pub(super) fn is_counting(&self) -> bool {
        self.running.is_some()
    }

    /// Returns the best counts that there are, for a request that found this `version`.
    pub(super) fn counts(&self, version: QueueVersion) -> ReasonCounts {
        let partial = self.running.as_ref().map(|running| &running.partial);
        let tally = self.last.as_ref().map(|last| &last.tally).or(partial);
        let is_current = self.covers(version);
        let running = self.running.as_ref().filter(|_| !is_current);
        ReasonCounts {
            groups: tally.map(ReasonTally::groups).unwrap_or_default(),
            others: tally.map_or(0, ReasonTally::others),
            is_current,
            counted: self.last.as_ref().map(|last| last.started),
            progress: running.map(|running| (running.examined, running.total)),
            failure: self.failure.as_ref().map(|refusal| refusal.reason.clone()),
        }
    }

    /// Returns whether the last count is exact, and no older than `version`.
    fn covers(&self, QueueVersion { arrivals, departures }: QueueVersion) -> bool {
        self.last.as_ref().is_some_and(|last| {
            last.is_exact
                && last.version.arrivals >= arrivals
                && last.version.departures >= departures
        })
    }
}

impl CountTask {
    async fn run(self) {
        let (last, version) = (self.state.borrow().last.clone(), QueueVersion::of(&self.queue));
        let result = match last {
            Some(last) if last.is_exact && last.version.departures == version.departures => {
                self.add_arrivals(&last, version).await
            }
            Some(last) => {
                sleep(last.full_scan.remaining_pause(version)).await;
                self.count_all().await
            }
            None => self.count_all().await,
        };
        self.state.send_modify(|state| {
            (state.running, state.failure) = (None, result.as_ref().err().cloned());
            state.last = result.ok().map(Arc::new).or(state.last.take());
        });
    }

    async fn count_all(&self) -> Result<CompletedCount, Refusal> {
        let (began, started) = (Instant::now(), clock::now().millis());
        let (version, mut frequent) = (QueueVersion::of(&self.queue), FrequentGroups::default());
        let (all, depth) = (0..version.arrivals, version.depth());
        let mut tally = ReasonTally::default();
        self.read(all.clone(), 0..depth, &mut tally, |id| frequent.add(id)).await?;
        if let Some(second) = frequent.second_tally(&tally) {
            tally = second;
            self.read(all, depth..2 * depth, &mut tally, drop).await?;
        }
        let (ended, others) = (Instant::now(), tally.others());
        let full_scan = FullScan { ended, took: ended - began, letters: depth, others };
        Ok(self.finish(tally, version, started, full_scan))
    }

    async fn add_arrivals(
        &self,
        last: &CompletedCount,
        version: QueueVersion,
    ) -> Result<CompletedCount, Refusal> {
        let (mut tally, started) = (last.tally.clone(), clock::now().millis());
        let (new, steps) =
            (last.version.arrivals..version.arrivals, last.version.depth()..version.depth());
        self.read(new, steps, &mut tally, drop).await?;
        Ok(self.finish(tally, version, started, last.full_scan))
    }

    /// Adds to `tally` the messages whose sequence numbers are in `seqs`, while the progress goes
    /// through `steps`.
    async fn read(
        &self,
        seqs: Range<Seq>,
        Range { start, end: total }: Range<usize>,
        tally: &mut ReasonTally,
        mut observe: impl FnMut(ReasonGroupId),
    ) -> Result<(), Refusal> {
        let all = Selection::default();
        let mut scan = Scan::new(&self.router, &self.queue, &all, usize::MAX).within(seqs);
        loop {
            let _turn = self.router.reason_cache.turn().await;
            let Some(batch) = scan.next_batch(true).await? else { return Ok(()) };
            for message in batch.into_iter().filter_map(|scanned| scanned.message) {
                let id = ReasonGroupId::of(&message);
                tally.add(id, &message);
                observe(id);
            }
            self.state.send_modify(|state| {
                let partial = if state.last.is_none() { tally.clone() } else { Default::default() };
                let examined = total.min(start + scan.examined);
                state.running = Some(RunningCount { examined, total, partial });
            });
        }
    }

    fn finish(
        &self,
        tally: ReasonTally,
        version: QueueVersion,
        started: i64,
        full_scan: FullScan,
    ) -> CompletedCount {
        // A scan can miss a letter that is delivered or requeued meanwhile.
        let has_each_once = tally.letters() == version.depth();
        let may_hide_large_group = tally.others() - full_scan.others > tally.letters() / MAX_GROUPS;
        CompletedCount {
            is_exact: has_each_once && !may_hide_large_group,
            _metadata: self.router.resources.metadata().charge(tally.memory_size()),
            tally,
            version,
            started,
            full_scan,
        }
    }
}

impl FullScan {
    /// Returns how long the next count of a queue with this `version` must wait. The pause is
    /// shorter for a queue that has shrunk.
    fn remaining_pause(self, version: QueueVersion) -> Duration {
        let share = (version.depth() as f64 / self.letters.max(1) as f64).min(1.0);
        self.took.mul_f64(PAUSE_FACTOR * share).saturating_sub(self.ended.elapsed())
    }
}
