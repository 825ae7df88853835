//! How long-running work reports its progress and learns that it must stop.

use std::sync::Arc;

use ferrymq_jms::Refusal;
use ferrymq_system::tasks;
use tokio::sync::{SetOnce, watch};
use tokio::task::AbortHandle;

use super::scan::Scan;
use crate::queue::{Cursor, ScannedMessage};
use crate::router::Router;

/// The result of an action, or of a search.
#[derive(Clone, Debug, Default)]
pub struct ActionReport {
    /// The number of messages that were deleted, moved, copied or replayed, or that a search found.
    pub done: usize,
    /// The number of selected messages that were left unchanged, plus the ids that were not found.
    pub skipped: usize,
    /// The reason why the first skipped message was skipped.
    pub reason: Option<String>,
    /// Whether a move or copy has created its target.
    pub created: bool,
}

/// Whether a job is running, or how it has ended.
#[derive(Clone, Debug, Default)]
pub enum JobState {
    /// The job is running.
    #[default]
    Running,
    /// The job has reached the end of its queue, or its limit.
    Finished,
    /// The job was stopped before that.
    Stopped,
    /// The job could not go on.
    Failed(Refusal),
}

/// How far a job has come.
#[derive(Clone, Debug, Default)]
pub struct JobProgress {
    /// Whether the job is running, or how it has ended.
    pub state: JobState,
    /// The number of messages that the job has examined.
    pub examined: usize,
    /// The cursor of the first message that it has not examined, if there is one.
    pub next: Option<Cursor>,
    /// What the job has done or found so far.
    pub report: ActionReport,
    /// The cursors of the first messages that a search has found.
    pub first_matches: Vec<Cursor>,
    /// How many of all the messages that a search has found are unacknowledged.
    pub unacknowledged_matches: usize,
}

/// Connects a search or an action with those who watch it.
#[derive(Default)]
pub(super) struct ProgressTracker {
    progress: watch::Sender<JobProgress>,
    stop: SetOnce<()>,
}

impl ActionReport {
    /// Counts the messages that were handled, out of those that were `tried`.
    pub(super) fn count(&mut self, done: usize, tried: usize) {
        self.done += done;
        self.skip(tried - done, || "it was delivered, or expired, just then".into());
    }

    pub(super) fn skip(&mut self, count: usize, reason: impl FnOnce() -> String) {
        self.skipped += count;
        if count > 0 {
            self.reason.get_or_insert_with(reason);
        }
    }
}

impl JobProgress {
    /// Returns whether the job has yet to end.
    pub fn is_running(&self) -> bool {
        matches!(self.state, JobState::Running)
    }
}

impl ProgressTracker {
    pub(super) fn watch(&self) -> watch::Receiver<JobProgress> {
        self.progress.subscribe()
    }

    /// Returns whether a request is waiting for the work to end.
    pub(super) fn is_watched(&self) -> bool {
        self.progress.receiver_count() > 0
    }

    pub(super) fn update(&self, update: impl FnOnce(&mut JobProgress)) {
        self.progress.send_modify(update);
    }

    /// Makes the work stop before its next batch.
    pub(super) fn stop(&self) {
        let _ = self.stop.set(());
    }

    /// Records how far `scan` has come, and returns its next batch. If the work must stop, the
    /// result is `Err` with the state in which it ends.
    pub(super) async fn next_batch(
        &self,
        scan: &mut Scan<'_>,
        needs_messages: bool,
    ) -> Result<Option<Vec<ScannedMessage>>, JobState> {
        self.update(|progress| (progress.examined, progress.next) = (scan.examined, scan.next));
        tokio::select! {
            biased;
            batch = scan.next_batch(needs_messages) => Ok(batch?),
            _ = self.stop.wait() => Err(JobState::Stopped),
        }
    }
}

impl From<Refusal> for JobState {
    fn from(refusal: Refusal) -> Self {
        Self::Failed(refusal)
    }
}

/// Runs `work` on a task, which ends early if another broker takes over. The logs of a fenced
/// broker never answer, so the task would otherwise keep its router in memory for ever.
pub(super) fn spawn_while_active(
    router: &Arc<Router>,
    work: impl Future<Output = ()> + Send + 'static,
) -> AbortHandle {
    let task = match router.lease().map(|lease| lease.token()) {
        Some(revoked) => tasks::spawn(async move { _ = revoked.run_until_cancelled(work).await }),
        None => tasks::spawn(work),
    };
    task.abort_handle()
}
