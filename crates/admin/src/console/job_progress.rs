//! Shows how far a search or an action has come, and how it has ended.

use std::time::Duration;

use ferrymq_jms::{Address, Kind};
use ferrymq_router::manage::{Action, JobSnapshot, JobState, Manager, QueueRef};
use maud::{Markup, Render, html};

use super::format::{clip, count, plural, sentence};
use super::forms::FormFields;
use super::layout::HtmlPage;
use super::urls::Link;
use super::widgets::button;

/// How long a request waits for background work to end, before it answers with the progress.
pub(super) const WAIT: Duration = Duration::from_millis(700);

/// Renders a progress bar under its `label`. The script polls faster while a page has one.
pub(super) fn progress_bar(label: impl Render, examined: usize, total: usize) -> Markup {
    html! {
        div.grow data-running {
            span { (label) }
            progress value=(examined) max=(total.max(1)) aria-label="Progress" {}
        }
    }
}

/// Returns the dialog that shows a running job. The script posts its form until the job has ended.
/// The form goes to `action`, or else to the URL of the current request.
pub(super) fn progress_dialog(
    title: &str,
    job: &JobSnapshot,
    action: Option<Link>,
    fields: &FormFields,
    back: &Link,
) -> HtmlPage {
    let content = html! {
        form.card.notice method="post" action=[action] data-question data-progress {
            h1 #question { (title) }
            (job_bar(job))
            @if job.action.is_some() { p.muted { "This goes on if you close the dialog." } }
            (fields.hidden())
            div.actions {
                a.button href=(back) data-cancel { "Close" }
                button.unscripted { "Refresh" }
                button name="stop" value="yes" { "Stop" }
            }
        }
    };
    HtmlPage::without_section(title, content)
}

/// Renders the actions on a queue that are running, or that ended while nobody was watching. `back`
/// has the form fields that lead back to the current page.
pub(super) fn queue_jobs(manager: &Manager, queue_ref: &QueueRef, back: &[(&str, &str)]) -> Markup {
    let (mut jobs, own_name) = (manager.jobs(), manager.user().name());
    jobs.retain(|job| job.action.is_some() && !job.is_reported && job.queue_ref == *queue_ref);
    html! {
        @for job in jobs {
            div.progress.job data-key=(job.id) {
                @let other_user = job.user.as_ref().filter(|user| Some(*user) != own_name);
                @if let Some(user) = other_user {
                    span.muted { "Started by " (clip(user, 100)) }
                }
                @if job.progress.is_running() {
                    (job_bar(&job))
                    (button(&job_link(&job), "small", "Stop", &[back, &[("stop", "yes")]].concat()))
                } @else {
                    span.grow { (outcome(&job)) }
                    (button(&job_link(&job), "small", "Dismiss", back))
                }
            }
        }
    }
}

pub(super) fn job_link(job: &JobSnapshot) -> Link {
    Link::to("job").with("id", job.id)
}

/// Returns the sentences that say what a job has done, what it skipped, and why it ended early.
pub(super) fn outcome(job: &JobSnapshot) -> String {
    let report = &job.progress.report;
    let mut text = sentence(&done(job));
    if let Some(why) = &report.reason {
        text += &format!(" Skipped {}. {}", count(report.skipped), sentence(&clip(why, 500)));
    }
    match &job.progress.state {
        JobState::Running | JobState::Finished => text,
        JobState::Stopped => format!("Stopped before the end. {text}"),
        JobState::Failed(refusal) => format!("{} {text}", sentence(&clip(&refusal.reason, 500))),
    }
}

fn job_bar(job: &JobSnapshot) -> Markup {
    let (examined, total) = (job.progress.examined, job.total);
    let label =
        format!("{} so far, with {} of {} examined", done(job), count(examined), count(total));
    progress_bar(sentence(&label), examined, total)
}

/// Returns a phrase such as `moved 2 messages to the new queue parked`.
fn done(JobSnapshot { action, progress, .. }: &JobSnapshot) -> String {
    let verb = action.as_ref().map_or("found", Action::participle);
    let done = format!("{verb} {}", plural(progress.report.done, "message"));
    match action.as_ref().and_then(Action::target) {
        Some(to) if progress.report.created => {
            format!("{done} to the new {} {}", target_kind(to), clip(to, 100))
        }
        Some(to) => format!("{done} to {}", clip(to, 100)),
        None => done,
    }
}

/// Returns what the target of a move or copy is.
pub(super) fn target_kind(to: &str) -> &'static str {
    match Address::parse(to, |_| Kind::Queue) {
        Ok(address) if address.destination().kind().is_topic() => "subscription",
        _ => "queue",
    }
}
