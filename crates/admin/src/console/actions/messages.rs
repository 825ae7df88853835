//! The handlers that delete, move, copy and replay messages.
//!
//! A request passes through up to four dialogs, each of which posts the same fields again: the
//! progress of counting what matches, the confirmation, the question whether to create a new
//! target, and the progress of the action itself.

use axum::Extension;
use axum::http::StatusCode;
use ferrymq_router::manage::{Action, JobSnapshot, JobState, Manager};
use maud::{Markup, html};
use serde::Deserialize;
use uuid::Uuid;

use super::ActionParams;
use crate::console::extract::{FormBody, LoggedIn};
use crate::console::format::{clip, count, keyword, plural};
use crate::console::forms::{Dialog, FormFields, prefilled_field, success_page};
use crate::console::job_progress::{WAIT, job_link, outcome, progress_dialog, target_kind};
use crate::console::layout::{HtmlPage, NavSection, PageResult};
use crate::console::queue_summary::QueueSummary;
use crate::console::urls::{Link, Verb};
use crate::console::widgets::code;
use crate::error::Error;
use crate::extract::QueryParams;
use crate::names;
use crate::selection::{SelectionRequest, parse_job_id};
use crate::views::messages::StateView;

const TARGET_EXAMPLE: &str = "a queue, or topic::subscription";

#[derive(Deserialize)]
pub(in crate::console) struct JobParams {
    id: String,
}

/// How many messages a confirmation is about.
struct Matches {
    all: usize,
    unacknowledged: usize,
    /// Whether the count has reached the end of the queue.
    is_complete: bool,
}

/// A request to act on some messages of a queue.
pub(super) struct MessageAction<'a> {
    manager: &'a Manager,
    summary: &'a QueueSummary,
    fields: &'a FormFields,
    verb: Verb,
    selection: SelectionRequest,
}

impl<'a> MessageAction<'a> {
    pub(super) fn new(
        manager: &'a Manager,
        summary: &'a QueueSummary,
        ActionParams { verb, state, group, from }: ActionParams,
        fields: &'a FormFields,
    ) -> Result<Self, Error> {
        // A search field that was left empty is sent all the same.
        let selector =
            fields.get("selector").filter(|text| !text.trim().is_empty()).map(Into::into);
        let text = fields.get("text").filter(|text| !text.is_empty()).map(Into::into);
        let mut selection = SelectionRequest { selector, text, group, state, ..Default::default() };
        match fields.get("scope").unwrap_or("ticked") {
            // The scope "all" ignores ticked messages, and also `from`, which is only a hint for
            // finding them.
            "all" => selection.all = true,
            "ticked" if fields.get("id").is_none() => {
                return Err(Error::bad_request("tick some messages first"));
            }
            "ticked" => {
                (selection.ids, selection.from) =
                    (Some(fields.all("id").map(Into::into).collect()), from);
            }
            other => {
                return Err(Error::bad_request(format!(
                    "the scope {other:?} is not ticked or all"
                )));
            }
        }
        Ok(Self { manager, summary, fields, verb, selection })
    }

    /// Responds with the next dialog, or with the outcome.
    pub(super) async fn respond(self) -> PageResult {
        let is_one_click = self.verb == Verb::Replay && !self.selection.all && !self.is_typed();
        if !self.fields.is_confirmed() && !is_one_click {
            return self.count_and_confirm().await;
        }
        let to = self.fields.get("to").unwrap_or_default().trim();
        let action = match self.verb {
            Verb::Move => Action::Move(to.into()),
            Verb::Copy => Action::Copy(to.into()),
            Verb::Replay => Action::Replay,
            _ => Action::Delete,
        };
        if action.target().is_some() && self.fields.get("create") != Some(to) {
            names::check_move_target(self.manager, to).await?;
            if self.manager.is_new_target(to).await? {
                return Ok(self.confirm_new_target(to));
            }
        }
        let id = self.selection.start(self.manager, &self.summary.queue_ref, action).await?;
        report_action(self.manager, id, self.fields).await
    }

    /// Returns whether a selector or a text narrows the selection.
    fn is_typed(&self) -> bool {
        self.selection.selector.is_some() || self.selection.text.is_some()
    }

    fn back(&self) -> Link {
        back(self.fields, Link::queue(&self.summary.queue_ref))
    }

    async fn count_and_confirm(&self) -> PageResult {
        let Self { manager, summary, fields, selection, .. } = self;
        if !self.is_typed() && selection.group.is_none() {
            return self.confirm(&self.matches_from_figures());
        }
        let id = match fields.get("job") {
            Some(id) => parse_job_id(id)?,
            None => selection.start_count(manager, &summary.queue_ref).await?,
        };
        let job = follow(manager, id, fields).await?;
        if job.progress.is_running() {
            let (title, fields) = ("Counting the messages that match", fields.with("job", id));
            return Ok(progress_dialog(
                title,
                &job,
                None,
                &fields.without(&["stop"]),
                &self.back(),
            ));
        } else if let JobState::Failed(refusal) = job.progress.state {
            return Err(refusal.into());
        }
        self.confirm(&Matches {
            all: job.progress.report.done,
            unacknowledged: job.progress.unacknowledged_matches,
            is_complete: matches!(job.progress.state, JobState::Finished),
        })
    }

    fn matches_from_figures(&self) -> Matches {
        let figures = &self.summary.figures;
        let (all, unacknowledged) = match (&self.selection.ids, self.selection.state) {
            (Some(ids), _) => (ids.len(), 0),
            (None, None) => (figures.messages, figures.unacknowledged),
            (None, Some(StateView::Unacknowledged)) => {
                (figures.unacknowledged, figures.unacknowledged)
            }
            (None, Some(state)) => (self.summary.count(state.into()), 0),
        };
        Matches { all, unacknowledged, is_complete: true }
    }

    fn confirm(&self, matches: &Matches) -> PageResult {
        if matches.all == 0 && matches.is_complete {
            return Err(Error::new(StatusCode::CONFLICT, "no messages match"));
        }
        let (confirm_label, effect) = match self.verb {
            Verb::Move => ("Move", "They join the end of the other queue, with no failures."),
            Verb::Copy => ("Copy", "The copies get new ids, and join the end of the other queue."),
            Verb::Replay => ("Replay", "Each goes back to the queue or subscription it came from."),
            _ => ("Delete", "This cannot be undone."),
        };
        let detail = html! {
            (self.conditions(matches))
            p { (effect) }
            @if matches!(self.verb, Verb::Move | Verb::Copy) {
                (prefilled_field("To", "to", TARGET_EXAMPLE, ""))
            }
        };
        let (what, name) = (self.describe(matches), clip(&self.summary.name, 100));
        let title = format!("{confirm_label} {what} from {name}?");
        let is_destructive = self.verb == Verb::Delete;
        let dialog = Dialog { title, detail, confirm_label, is_destructive };
        Ok(dialog.render(&self.fields.without(&["job", "stop", "to"]), &self.back()))
    }

    /// Returns a phrase such as `all 3 matching delayed messages`.
    fn describe(&self, matches: &Matches) -> String {
        let is_narrowed = self.is_typed() || self.selection.group.is_some();
        let matching = if is_narrowed && self.selection.all { "matching " } else { "" };
        let state = self.selection.state.map(|state| keyword(state) + " ").unwrap_or_default();
        let messages = plural(matches.all, &format!("{matching}{state}message"));
        match matches.is_complete {
            false => format!("at least {messages}"),
            true if self.selection.all && matches.all > 1 => format!("all {messages}"),
            true => messages,
        }
    }

    /// Renders what narrows the selection, and what the number in the title leaves unsaid.
    fn conditions(&self, matches: &Matches) -> Markup {
        let SelectionRequest { selector, text, group, ids, .. } = &self.selection;
        let ticked = ids.as_ref().map_or(0, Vec::len);
        html! {
            @if let Some(selector) = selector { p { "Selector: " (code(selector)) } }
            @if let Some(text) = text { p { "Text in the body: " (code(text)) } }
            @if group.is_some() { p { "Only the dead letters of the chosen reason." } }
            @if !matches.is_complete {
                p.callout.warning { "The count was stopped, so many more messages may match." }
            } @else if ticked > matches.all {
                p { "That leaves out " (count(ticked - matches.all)) " of the ticked messages." }
            }
            @if self.selection.all && ids.is_none() && !self.is_typed() && group.is_none() {
                p { "No selector or text narrows this, whatever the page shows." }
            }
            @if ids.is_none() && self.summary.figures.consumers > 0 {
                p { "A message that a consumer takes meanwhile may be missed, here and by the action." }
            }
            @if matches.unacknowledged > 0 && self.verb != Verb::Copy {
                p { "Consumers hold " (count(matches.unacknowledged)) " of them, and keep those." }
            }
        }
    }

    fn confirm_new_target(&self, to: &str) -> HtmlPage {
        let (kind, is_copy) = (target_kind(to), self.verb == Verb::Copy);
        let dialog = Dialog {
            title: format!("Create the {kind} {}?", clip(to, 100)),
            detail: html! {
                p { "There is no " (kind) " of this name. Correct the name if you meant another." }
                (prefilled_field("To", "to", TARGET_EXAMPLE, to))
            },
            confirm_label: if is_copy { "Create and copy" } else { "Create and move" },
            is_destructive: false,
        };
        dialog.render(&self.fields.without(&["to"]).with("create", to), &self.back())
    }
}

/// Responds with the progress or the outcome of an action, and stops it if the form says so.
pub(in crate::console) async fn job(
    Extension(manager): LoggedIn,
    QueryParams(JobParams { id }): QueryParams<JobParams>,
    FormBody(fields): FormBody<FormFields>,
) -> PageResult {
    report_action(&manager, parse_job_id(&id)?, &fields).await
}

/// Responds with the progress of an action, or else with its outcome.
pub(super) async fn report_action(manager: &Manager, id: Uuid, fields: &FormFields) -> PageResult {
    let job = follow(manager, id, fields).await?;
    let (back, report) = (back(fields, Link::queue(&job.queue_ref)), &job.progress.report);
    if job.progress.is_running() {
        let title = match job.action {
            Some(Action::Delete) => "Deleting messages",
            Some(Action::Move(_)) => "Moving messages",
            Some(Action::Copy(_)) => "Copying messages",
            Some(Action::Replay) => "Replaying dead letters",
            None => "Counting messages",
        };
        return Ok(progress_dialog(title, &job, Some(job_link(&job)), &fields.only("back"), &back));
    }
    manager.mark_job_reported(id)?;
    match &job.progress.state {
        JobState::Failed(refusal) => {
            Err(Error { reason: outcome(&job), ..Error::from(refusal.clone()) })
        }
        JobState::Finished if report.done == 0 && report.skipped > 0 => {
            Err(Error::new(StatusCode::CONFLICT, outcome(&job)))
        }
        _ => Ok(success_page(&outcome(&job), &back)),
    }
}

/// Stops a job if the form says so, and waits a moment for it to end.
async fn follow(manager: &Manager, id: Uuid, fields: &FormFields) -> Result<JobSnapshot, Error> {
    if fields.get("stop").is_some() {
        manager.stop_job(id)?;
    }
    Ok(manager.job(id, WAIT).await?)
}

/// Returns the page that the form came from.
fn back(fields: &FormFields, queue_page: Link) -> Link {
    match fields.get("back") {
        Some("dead-letters") => NavSection::DEAD_LETTERS.link(),
        _ => queue_page,
    }
}
