//! The API routes that show and stop jobs, which are searches and actions that run in the
//! background.

use std::time::Duration;

use axum::Json;
use ferrymq_router::manage::{Action, JobSnapshot, JobState, Manager, QueueRef};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::types::{JsonResult, Routes};
use crate::error::Error;
use crate::extract::{PathParams, QueryParams};
use crate::selection::parse_job_id;
use crate::views::messages::Handled;

const MAX_WAIT: Duration = Duration::from_secs(5 * 60);

/// A count, deletion, move, copy or replay that runs in the background.
#[derive(Debug, Serialize, ToSchema)]
pub(super) struct Job {
    /// The id of the job.
    id: String,
    /// What the job does: `count`, `delete`, `move`, `copy` or `replay`.
    action: &'static str,
    /// The name of the queue that it works on, unless it works on a subscription.
    queue: Option<String>,
    /// The id of the subscription that it works on.
    subscription: Option<u64>,
    /// The target of a move or copy.
    to: Option<String>,
    /// The user who started the job.
    user: Option<String>,
    /// The time at which it started.
    started: i64,
    /// `running`, `finished`, `stopped` or `failed`.
    state: &'static str,
    /// Why the job failed.
    error: Option<String>,
    /// The number of messages that it has examined.
    examined: usize,
    /// The number of messages that the queue had when it started.
    total: usize,
    /// What it has done so far. For a count, `done` is the number of messages that match.
    #[serde(flatten)]
    handled: Handled,
}

/// The jobs that are running or have ended recently.
#[derive(Serialize, ToSchema)]
struct Jobs {
    items: Vec<Job>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct JobPath {
    /// The id of the job.
    id: String,
}

/// The parameter of a request that can wait for background work.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct WaitParams {
    /// How long to wait for the work to end before answering, such as `20s`. The default is not to
    /// wait, and the maximum is `5m`.
    #[serde(default, with = "humantime_serde")]
    #[param(value_type = Option<String>)]
    wait: Option<Duration>,
}

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(list_jobs)).routes(routes!(show_job)).routes(routes!(stop_job))
}

/// Lists the user's jobs, oldest first. An administrator gets those of all users.
#[utoipa::path(get, path = "/api/jobs", tag = "jobs",
    responses((status = OK, description = "The jobs", body = Jobs)))]
async fn list_jobs(manager: Manager) -> Json<Jobs> {
    Json(Jobs { items: manager.jobs().into_iter().map(Job::from).collect() })
}

/// Returns a job with its progress.
#[utoipa::path(get, path = "/api/jobs/{id}", tag = "jobs", params(JobPath, WaitParams),
    responses((status = OK, description = "The job", body = Job)))]
async fn show_job(
    manager: Manager,
    PathParams(JobPath { id }): PathParams<JobPath>,
    QueryParams(params): QueryParams<WaitParams>,
) -> JsonResult<Job> {
    Ok(Json(manager.job(parse_job_id(&id)?, params.wait()?).await?.into()))
}

/// Stops a job, and answers once it has ended. What it has done is not undone.
#[utoipa::path(post, path = "/api/jobs/{id}/stop", tag = "jobs", params(JobPath),
    responses((status = OK, description = "The job", body = Job)))]
async fn stop_job(
    manager: Manager,
    PathParams(JobPath { id }): PathParams<JobPath>,
) -> JsonResult<Job> {
    let id = parse_job_id(&id)?;
    manager.stop_job(id)?;
    Ok(Json(manager.job(id, MAX_WAIT).await?.into()))
}

impl WaitParams {
    pub(super) fn wait(&self) -> Result<Duration, Error> {
        (Some(self.wait.unwrap_or_default()).filter(|wait| *wait <= MAX_WAIT))
            .ok_or_else(|| Error::bad_request("wait must be 5m at most"))
    }
}

impl From<JobSnapshot> for Job {
    fn from(job: JobSnapshot) -> Self {
        let JobSnapshot { id, user, started, queue_ref, action, total, progress, .. } = job;
        let (queue, subscription) = match queue_ref {
            QueueRef::Queue(name) => (Some(name), None),
            QueueRef::Subscription(id) => (None, Some(id)),
        };
        let (state, error) = match progress.state {
            JobState::Running => ("running", None),
            JobState::Finished => ("finished", None),
            JobState::Stopped => ("stopped", None),
            JobState::Failed(refusal) => ("failed", Some(refusal.reason)),
        };
        Self {
            id: id.to_string(),
            action: match action {
                None => "count",
                Some(Action::Delete) => "delete",
                Some(Action::Move(_)) => "move",
                Some(Action::Copy(_)) => "copy",
                Some(Action::Replay) => "replay",
            },
            queue,
            subscription,
            to: action.as_ref().and_then(Action::target).map(Into::into),
            user: user.as_deref().map(Into::into),
            started,
            state,
            error,
            examined: progress.examined,
            total,
            handled: progress.report.into(),
        }
    }
}
