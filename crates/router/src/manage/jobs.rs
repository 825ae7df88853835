//! Jobs: searches and actions that run in the background, with progress and a way to stop them.
//!
//! A job runs with the permissions of the user who started it. Only that user and administrators
//! can see it. Jobs are not stored, so a restart ends them between two batches.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrymq_auth::{Permission, User};
use ferrymq_jms::{Condition, Refusal};
use ferrymq_system::Permit;
use ferrymq_system::clock::{self, AtomicTime, Now};
use parking_lot::Mutex;
use tokio::time::timeout;
use uuid::Uuid;

use super::actions::{Action, RunningAction};
use super::manager::{Manager, QueueRef};
use super::progress::{JobProgress, JobState, ProgressTracker, spawn_while_active};
use super::scan::{Scan, Selection};
use crate::queue::{Queue, Stage};

/// The largest number of jobs that are kept, for one user and in all. Jobs that have ended count
/// until a new job needs their place.
const MAX_JOBS_PER_USER: usize = 16;
const MAX_JOBS: usize = 128;

/// Administrators have this many further places, so that other users' jobs cannot shut them out.
const ADMIN_JOBS: usize = 16;

/// A search stops when nobody has asked for its progress for this long.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(60);

/// After this long without a request, a running search gives its place to a new job that needs one.
const SEARCH_GRACE: Duration = Duration::from_secs(5);

/// The largest number of matches whose cursors a search keeps.
const MAX_KEPT_MATCHES: usize = 32;

/// About how much memory a job takes, apart from its selection.
const JOB_SIZE: usize = 4 << 10;

/// The state of a job.
#[derive(Clone, Debug)]
pub struct JobSnapshot {
    /// The id of the job.
    pub id: Uuid,
    /// The name of the user who started it, if the broker has users.
    pub user: Option<Arc<str>>,
    /// When it started, in milliseconds since 1970.
    pub started: i64,
    /// The queue or subscription that it works on.
    pub queue_ref: QueueRef,
    /// What it does with the messages. A search has no action.
    pub action: Option<Action>,
    /// The number of messages that the queue had when the job started.
    pub total: usize,
    /// How far it has come.
    pub progress: JobProgress,
    /// Whether a user has been shown how it has ended.
    pub is_reported: bool,
}

/// The jobs that are running or have ended recently, oldest first.
#[derive(Default)]
pub(crate) struct Jobs(Mutex<Vec<Arc<Job>>>);

struct Job {
    /// The state of the job when it started.
    initial: JobSnapshot,
    owner: Arc<User>,
    queue: Weak<Queue>,
    tracker: ProgressTracker,
    last_request: AtomicTime,
    is_reported: AtomicBool,
    _metadata: Permit,
}

/// The kinds of job that give up their place to a new one, with the first to go first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum EvictionOrder {
    Ended,
    AbandonedSearch,
    UnreportedAction,
}

impl Manager {
    /// Starts a job that counts the selected messages, up to `limit`, and notes the first of them.
    pub async fn start_search(
        &self,
        queue_ref: &QueueRef,
        selection: Selection,
        limit: Option<usize>,
    ) -> Result<Uuid, Refusal> {
        let queue = self.find_authorized(queue_ref, Some(Permission::Consume)).await?;
        let (job, manager) = (self.add_job(queue_ref, &queue, None)?, self.clone());
        Ok(self.run_job(Arc::clone(&job), selection.memory_size(), async move {
            manager.search(&job, &queue, &selection, limit.unwrap_or(usize::MAX)).await
        }))
    }

    /// Starts a job that does what [`Self::apply`] does.
    pub async fn start_action(
        &self,
        queue_ref: &QueueRef,
        action: &Action,
        selection: Selection,
        limit: Option<usize>,
    ) -> Result<Uuid, Refusal> {
        let mut running = RunningAction::new(self, queue_ref, action, &selection).await?;
        let job = self.add_job(queue_ref, running.source(), Some(action.clone()))?;
        Ok(self.run_job(Arc::clone(&job), selection.memory_size(), async move {
            running.run(&selection, limit, &job.tracker).await
        }))
    }

    /// Returns the state of a job, after waiting at most `wait` for it to end.
    pub async fn job(&self, id: Uuid, wait: Duration) -> Result<JobSnapshot, Refusal> {
        let job = self.find_job(id)?;
        job.last_request.set(Now::read().monotonic);
        let mut progress = job.tracker.watch();
        let _ = timeout(wait, progress.wait_for(|progress| !progress.is_running())).await;
        Ok(job.snapshot())
    }

    /// Lists the jobs that the user may see, oldest first.
    pub fn jobs(&self) -> Vec<JobSnapshot> {
        let jobs = self.router().jobs.0.lock();
        jobs.iter().filter(|job| self.can_see_job(job)).map(|job| job.snapshot()).collect()
    }

    /// Makes a job stop before its next batch. What it has done is not undone.
    pub fn stop_job(&self, id: Uuid) -> Result<(), Refusal> {
        self.find_job(id).map(|job| job.tracker.stop())
    }

    /// Records that the user has been shown how a job has ended.
    pub fn mark_job_reported(&self, id: Uuid) -> Result<(), Refusal> {
        self.find_job(id).map(|job| job.is_reported.store(true, Ordering::Relaxed))
    }

    fn can_see_job(&self, job: &Job) -> bool {
        self.user().is_admin() || self.user().continues(&job.owner) || self.has_lost_action(job)
    }

    /// Returns whether the job is an action that this user began before being revoked, as by a new
    /// password. The user must be able to learn that the action was cut short.
    fn has_lost_action(&self, job: &Job) -> bool {
        job.initial.action.is_some()
            && job.owner.is_revoked()
            && job.owner.name() == self.user().name()
            && job.queue.upgrade().is_some_and(|queue| self.can_see(&queue))
    }

    fn find_job(&self, id: Uuid) -> Result<Arc<Job>, Refusal> {
        let jobs = self.router().jobs.0.lock();
        let job = jobs.iter().find(|job| job.initial.id == id && self.can_see_job(job));
        job.cloned().ok_or_else(|| {
            let reason =
                format!("there is no job {id}: it has ended, or a restart has cut it short");
            Condition::NotFound.because(reason)
        })
    }

    fn add_job(
        &self,
        queue_ref: &QueueRef,
        queue: &Arc<Queue>,
        action: Option<Action>,
    ) -> Result<Arc<Job>, Refusal> {
        let initial = JobSnapshot {
            id: Uuid::new_v4(),
            user: self.user().name().cloned(),
            started: clock::now().millis(),
            queue_ref: queue_ref.clone(),
            action,
            total: queue.lock().depth(),
            progress: JobProgress::default(),
            is_reported: false,
        };
        let job = Arc::new(Job {
            initial,
            owner: Arc::clone(self.user()),
            queue: Arc::downgrade(queue),
            tracker: ProgressTracker::default(),
            last_request: AtomicTime::default(),
            is_reported: AtomicBool::new(false),
            _metadata: self.router().resources.metadata().charge(JOB_SIZE),
        });
        job.last_request.set(Now::read().monotonic);
        self.router().jobs.add(Arc::clone(&job)).map(|()| job)
    }

    /// Runs the `work` of a job, which holds `size` bytes until it ends. Returns the job's id.
    fn run_job(
        &self,
        job: Arc<Job>,
        size: usize,
        work: impl Future<Output = Result<(), JobState>> + Send + 'static,
    ) -> Uuid {
        let (id, metadata) = (job.initial.id, self.router().resources.metadata().charge(size));
        spawn_while_active(self.router(), async move {
            let state = work.await.err().unwrap_or(JobState::Finished);
            drop(metadata);
            job.tracker.update(|progress| progress.state = state);
        });
        id
    }

    async fn search(
        &self,
        job: &Job,
        queue: &Arc<Queue>,
        selection: &Selection,
        limit: usize,
    ) -> Result<(), JobState> {
        let (mut scan, mut remaining) = (Scan::new(self.router(), queue, selection, limit), limit);
        while remaining > 0
            && let Some(batch) = job.tracker.next_batch(&mut scan, false).await?
        {
            self.check_can_continue()?;
            job.tracker.update(|progress| {
                for at in batch.iter().take(remaining).map(|scanned| scanned.at) {
                    progress.report.done += 1;
                    progress.unacknowledged_matches +=
                        usize::from(at.stage() == Stage::Unacknowledged);
                    if progress.first_matches.len() < MAX_KEPT_MATCHES {
                        progress.first_matches.push(at);
                    }
                }
                progress.examined = scan.examined;
            });
            remaining = remaining.saturating_sub(batch.len());
            if job.unwatched_for() > SEARCH_TIMEOUT && !job.tracker.is_watched() {
                job.tracker.stop();
            }
        }
        Ok(())
    }
}

impl Jobs {
    fn add(&self, new: Arc<Job>) -> Result<(), Refusal> {
        let mut jobs = self.0.lock();
        let is_same_user = |job: &Job| job.owner.name() == new.owner.name();
        let is_user_full = jobs.iter().filter(|job| is_same_user(job)).count() >= MAX_JOBS_PER_USER;
        let max_jobs = MAX_JOBS + if new.owner.is_admin() { ADMIN_JOBS } else { 0 };
        if is_user_full || jobs.len() >= max_jobs {
            let candidates = jobs.iter().enumerate();
            let candidates = candidates.filter(|(_, job)| !is_user_full || is_same_user(job));
            let ranked = candidates.filter_map(|(index, job)| Some((job.eviction_order()?, index)));
            let Some((_, index)) = ranked.min() else {
                let limit = match is_user_full {
                    true => format!("{MAX_JOBS_PER_USER} jobs of one user"),
                    false => format!("{max_jobs} jobs"),
                };
                let reason = format!("the limit of {limit} is reached: stop one, or let one end");
                return Err(Condition::LimitExceeded.because(reason));
            };
            jobs.remove(index).tracker.stop();
        }
        jobs.push(new);
        Ok(())
    }
}

impl Job {
    fn snapshot(&self) -> JobSnapshot {
        let (progress, is_reported) =
            (self.tracker.watch().borrow().clone(), self.is_reported.load(Ordering::Relaxed));
        JobSnapshot { progress, is_reported, ..self.initial.clone() }
    }

    fn is_running(&self) -> bool {
        self.tracker.watch().borrow().is_running()
    }

    fn unwatched_for(&self) -> Duration {
        Now::read().monotonic.since(self.last_request.get())
    }

    /// Returns how soon the job gives up its place, or `None` if it must keep it.
    fn eviction_order(&self) -> Option<EvictionOrder> {
        let is_abandoned = !self.tracker.is_watched() && self.unwatched_for() > SEARCH_GRACE;
        match (self.initial.action.is_some(), self.is_running()) {
            (false, false) => Some(EvictionOrder::Ended),
            (false, true) => is_abandoned.then_some(EvictionOrder::AbandonedSearch),
            (true, false) if self.is_reported.load(Ordering::Relaxed) => Some(EvictionOrder::Ended),
            (true, false) => Some(EvictionOrder::UnreportedAction),
            (true, true) => None,
        }
    }
}
