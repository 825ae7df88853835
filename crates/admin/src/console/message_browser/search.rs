//! Finds the messages of one page. A search that has to read every message runs as a job.

use ferrymq_router::manage::{
    BlockedReason, BrowsedMessage, Cursor, JobSnapshot, JobState, Manager, QueueRef, Selection,
};
use maud::{Markup, html};
use uuid::Uuid;

use crate::console::format::{count, plural, sentence};
use crate::console::job_progress::{WAIT, progress_bar};
use crate::console::urls::Link;
use crate::error::Error;
use crate::message::QueuedMessage;

const PAGE_ROWS: usize = 25;

/// The number of body bytes that are used for the preview in a row.
const PREVIEW_BYTES: usize = 256;

/// The messages of one page, each with the reason why it waits.
#[derive(Default)]
pub(super) struct MessagePage {
    pub(super) rows: Vec<(QueuedMessage, BlockedReason)>,
    /// The cursor at which the next page begins, if there is one.
    pub(super) next: Option<Cursor>,
    /// The search that found the messages, if one was needed.
    pub(super) search: Option<JobSnapshot>,
}

impl MessagePage {
    /// Returns the page of a selection that does not depend on the content of messages.
    pub(super) async fn browse(
        manager: &Manager,
        queue_ref: &QueueRef,
        selection: &Selection,
    ) -> Result<Self, Error> {
        let browsed = manager.browse(queue_ref, selection, PAGE_ROWS).await?;
        let mut page = Self { next: browsed.next, ..Self::default() };
        page.add(manager, queue_ref, &browsed.found).await?;
        Ok(page)
    }

    /// Returns what the search `known` has found so far, or else starts a search. The search for a
    /// first page counts to the end of the queue, and any other ends once its page is full.
    pub(super) async fn search(
        manager: &Manager,
        queue_ref: &QueueRef,
        selection: Selection,
        known: Option<Uuid>,
        stops: bool,
    ) -> Result<Self, Error> {
        let is_known = |job: &JobSnapshot| {
            Some(job.id) == known && job.queue_ref == *queue_ref && job.action.is_none()
        };
        let limit = selection.from.map(|_| PAGE_ROWS + 1);
        let id = match manager.jobs().into_iter().find(is_known) {
            Some(job) => job.id,
            None => manager.start_search(queue_ref, selection, limit).await?,
        };
        if stops {
            manager.stop_job(id)?;
        }
        let job = manager.job(id, WAIT).await?;
        let matches = &job.progress.first_matches;
        let rest = job.progress.next.filter(|_| matches!(job.progress.state, JobState::Stopped));
        let mut page = Self { next: matches.get(PAGE_ROWS).copied().or(rest), ..Self::default() };
        // The messages are read one at a time, because each may be large.
        for cursor in matches.iter().take(PAGE_ROWS) {
            let one = Selection { from: Some(*cursor), ..Selection::default() };
            let mut found = manager.browse(queue_ref, &one, 1).await?.found;
            found.retain(|browsed| browsed.at == *cursor);
            page.add(manager, queue_ref, &found).await?;
        }
        Ok(Self { search: Some(job), ..page })
    }

    /// Returns the id of the search if it is still running.
    pub(super) fn running_search(&self) -> Option<Uuid> {
        self.search.as_ref().filter(|job| job.progress.is_running()).map(|job| job.id)
    }

    /// Renders how far the search has come, and how many messages it has found. `here` is the URL
    /// of the page.
    pub(super) fn search_status(&self, here: &Link, is_first_page: bool) -> Markup {
        let Some(JobSnapshot { id, total, progress, .. }) = &self.search else { return html! {} };
        let found = plural(progress.report.done, "matching message");
        let searched = match is_first_page {
            true => format!("{} of {}", count(progress.examined), plural(*total, "message")),
            false => plural(progress.examined, "later message"),
        };
        let gone = progress.first_matches.len().min(PAGE_ROWS) - self.rows.len();
        let here = here.with("job", id);
        html! {
            div #search .progress role="status" {
                @if progress.is_running() {
                    @let label = format!("Searched {searched}, and found {found} so far.");
                    (progress_bar(label, progress.examined, *total))
                    a.button.unscripted href=(here) { "Refresh" }
                    a.button href=(here.with("stop", true)) data-update { "Stop" }
                } @else {
                    span.grow {
                        @match &progress.state {
                            JobState::Finished if is_first_page => {
                                "Searched to the end, and found " (found) " among "
                                (count(progress.examined)) "."
                            }
                            JobState::Finished if self.rows.is_empty() => {
                                "No later message matches."
                            }
                            JobState::Finished if self.next.is_none() => {
                                "These are the last messages that match."
                            }
                            JobState::Finished => { "More messages match after these." }
                            JobState::Failed(refusal) => {
                                "The search failed after " (searched) ". "
                                (sentence(&refusal.reason))
                            }
                            _ => {
                                "Stopped after " (searched) ", with " (found) ". Next searches on."
                            }
                        }
                        @if gone > 0 {
                            " " (plural(gone, "message")) " of this page moved on meanwhile."
                        }
                    }
                }
            }
        }
    }

    async fn add(
        &mut self,
        manager: &Manager,
        queue_ref: &QueueRef,
        found: &[BrowsedMessage],
    ) -> Result<(), Error> {
        let reasons = manager.blocked_reasons(queue_ref, found).await?;
        let messages = found.iter().map(|browsed| QueuedMessage::new(browsed, PREVIEW_BYTES));
        self.rows.extend(messages.zip(reasons));
        Ok(())
    }
}
