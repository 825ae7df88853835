//! The card that shows a queue's messages, one page at a time, with their search and their buttons.
//!
//! Once the card has its rows, they are not refreshed automatically, so that ticked rows do not
//! move and an open page does not keep reading messages.

mod search;
mod table;

use std::sync::OnceLock;

use ferrymq_router::manage::{Cursor, Manager, QueueRef, Selection};
use maud::{Markup, html};
use serde::Deserialize;
use uuid::Uuid;

use self::search::MessagePage;
use self::table::MessageTable;
use super::format::{count, keyword, sentence};
use super::job_progress::queue_jobs;
use super::queue_summary::{Permissions, QueueSummary};
use super::urls::{Link, Verb};
use super::widgets::{empty, how_to_connect};
use crate::error::Error;
use crate::selection::{parse_group, parse_job_id, parse_selector, parse_text};
use crate::views::messages::StateView;

#[derive(Deserialize)]
pub(super) struct BrowseParams {
    #[serde(default)]
    selector: String,
    /// The text that bodies must contain.
    #[serde(default)]
    text: String,
    /// The group of dead letters to show.
    group: Option<String>,
    state: Option<StateView>,
    from: Option<Cursor>,
    /// The version of the queue that the displayed rows came from. The script sends it when it
    /// polls, and the response then has no rows, unless a `job` is still finding them.
    seen: Option<u64>,
    /// The search that an earlier request for this page started.
    job: Option<String>,
    /// Whether to stop that search.
    #[serde(default)]
    stop: bool,
}

pub(super) struct MessageBrowser<'a> {
    manager: &'a Manager,
    summary: &'a QueueSummary,
    allowed: Permissions,
    filter: BrowseParams,
    /// The search that [`Self::show`] has left running, if there is one.
    running_search: OnceLock<Uuid>,
}

impl<'a> MessageBrowser<'a> {
    pub(super) fn new(
        manager: &'a Manager,
        summary: &'a QueueSummary,
        allowed: Permissions,
        filter: BrowseParams,
    ) -> Self {
        Self { manager, summary, allowed, filter, running_search: OnceLock::new() }
    }

    /// Returns the URL that the script polls for the page that [`Self::show`] has rendered.
    pub(super) fn poll(&self) -> Link {
        let seen = (!self.awaits_messages()).then(|| self.summary.version());
        let here = self.here().with_some("seen", self.filter.seen.or(seen));
        here.with_some("job", self.running_search.get())
    }

    pub(super) async fn show(&self) -> Result<Markup, Error> {
        let BrowseParams { seen, job, .. } = &self.filter;
        let rows = match (seen, job) {
            _ if !self.allowed.consume => empty(
                "The messages are not yours to see",
                html! { p { "That takes the consume permission." } },
            ),
            (Some(_), None) => html! {},
            _ => self.rows().await?,
        };
        let is_stale = seen.is_some_and(|seen| seen != self.summary.version());
        let is_live =
            self.awaits_messages() && seen.is_none() || self.running_search.get().is_some();
        Ok(html! {
            section.card #messages {
                @if self.allowed.consume {
                    div.toolbar {
                        nav #states .tabs aria-label="Messages by state" data-live {
                            (self.tabs())
                            @if is_stale { a.stale href=(self.here()) { "Changed · Refresh" } }
                        }
                        (self.search_fields())
                    }
                }
                div #jobs data-live { (queue_jobs(self.manager, &self.summary.queue_ref, &[])) }
                div #rows data-live[is_live] { (rows) }
            }
        })
    }

    /// Returns whether the list is empty, and is therefore refreshed until it has messages.
    fn awaits_messages(&self) -> bool {
        self.count_of(self.filter.state) == 0
    }

    fn count_of(&self, state: Option<StateView>) -> usize {
        state.map_or(self.summary.figures.messages, |state| self.summary.count(state.into()))
    }

    /// Returns the URL of this page of messages.
    fn here(&self) -> Link {
        let BrowseParams { selector, text, from, .. } = &self.filter;
        let link = self.narrowed(&Link::queue(&self.summary.queue_ref));
        link.with("selector", selector.trim()).with("text", text).with_some("from", *from)
    }

    /// Adds to `link` the conditions that have no field in the form.
    fn narrowed(&self, link: &Link) -> Link {
        let BrowseParams { state, group, .. } = &self.filter;
        link.with_some("state", state.map(keyword)).with_some("group", group.as_ref())
    }

    fn tabs(&self) -> Markup {
        let first = self.here().with("from", "");
        let states = [
            None,
            Some(StateView::Ready),
            Some(StateView::Delayed),
            Some(StateView::Unacknowledged),
        ];
        html! {
            @for state in states {
                @let link = first.with_some("state", state.map(keyword));
                a href=(link) aria-current=[(state == self.filter.state).then_some("true")] {
                    (state.map_or("All".into(), |stage| format!("{stage:?}"))) " "
                    span { (count(self.count_of(state))) }
                }
            }
            @if self.filter.group.is_some() {
                a href=(first.with("group", "")) aria-current="true" title="Show all reasons" {
                    "One reason ×"
                }
            }
        }
    }

    /// Renders the search fields. They belong to the same form as the buttons that act on messages,
    /// so an action always gets what the fields show, even if no search was submitted.
    fn search_fields(&self) -> Markup {
        let action = self.narrowed(&Link::about("search", &self.summary.queue_ref));
        html! {
            div.search.filter role="search" {
                input.mono type="search" form="chosen" name="selector" value=(self.filter.selector)
                    placeholder="Selector, such as region = 'eu'" aria-label="Selector"
                    aria-keyshortcuts="/" spellcheck="false";
                input type="search" form="chosen" name="text" value=(self.filter.text)
                    placeholder="Text in the body" aria-label="Text in the body" spellcheck="false";
                input type="submit" form="chosen" formaction=(action) value="Search" data-navigates;
            }
        }
    }

    fn selection(&self) -> Result<Selection, Error> {
        let BrowseParams { selector, text, group, state, from, .. } = &self.filter;
        Ok(Selection {
            ids: None,
            selector: parse_selector(self.manager, Some(selector))?,
            text: parse_text(Some(text.as_str()).filter(|text| !text.is_empty()))?,
            group: parse_group(group.as_deref())?,
            stage: state.map(Into::into),
            from: *from,
        })
    }

    async fn find_page(&self) -> Result<MessagePage, Error> {
        let (queue_ref, selection) = (&self.summary.queue_ref, self.selection()?);
        let known = self.filter.job.as_deref().map(parse_job_id).transpose()?;
        if self.awaits_messages() && known.is_none() {
            return Ok(MessagePage::default());
        } else if !selection.depends_on_content() {
            return MessagePage::browse(self.manager, queue_ref, &selection).await;
        }
        MessagePage::search(self.manager, queue_ref, selection, known, self.filter.stop).await
    }

    async fn rows(&self) -> Result<Markup, Error> {
        let page = match self.find_page().await {
            Ok(page) => page,
            Err(Error { reason, .. }) => {
                return Ok(html! {
                    p.callout.bad role="alert" { (sentence(&reason)) }
                    form #chosen method="post" {}
                });
            }
        };
        page.running_search().inspect(|id| _ = self.running_search.set(*id));
        let (here, from) = (self.here(), self.filter.from);
        // An expiry queue also holds dead letters, so the queue's name does not decide this.
        let offers_replay = self.allowed.manage
            && page.rows.iter().any(|(queued, _)| queued.message.dead_letter.is_some());
        let table = MessageTable { manager: self.manager, summary: self.summary, offers_replay };
        let has_pages = from.or(page.next).is_some();
        Ok(html! {
            (page.search_status(&here, from.is_none()))
            @if !page.rows.is_empty() {
                (table.show(&page.rows).await)
            } @else if page.search.is_none() {
                (self.empty_state())
            }
            div.toolbar.below data-key="below" hidden[page.rows.is_empty() && !has_pages] {
                form #chosen .actions method="post" {
                    @if let Some((first, _)) = page.rows.first() {
                        (self.bulk_actions(&first.cursor, offers_replay))
                    }
                }
                @if has_pages {
                    nav.pager aria-label="Pages" {
                        a.button href=[from.map(|_| here.with("from", ""))] { "First" }
                        a.button href=[page.next.map(|next| here.with("from", next))] { "Next" }
                    }
                }
            }
        })
    }

    fn empty_state(&self) -> Markup {
        let state = self.filter.state.map(|state| keyword(state) + " ").unwrap_or_default();
        match &self.summary.queue_ref {
            QueueRef::Queue(name)
                if self.count_of(None) == 0 && self.summary.figures.counts.enqueued == 0 =>
            {
                empty("No messages", how_to_connect("queue", name))
            }
            _ if self.filter.from.is_some() && !self.awaits_messages() => {
                empty("The list ends before this page", html! {})
            }
            _ => html! { p.muted.remark { "No " (state) "messages are waiting." } },
        }
    }

    /// Renders the controls that act on the ticked messages, or on all that match. `first` is the
    /// cursor of the first row.
    fn bulk_actions(&self, first: &str, offers_replay: bool) -> Markup {
        let verbs = [
            (Verb::Replay, offers_replay),
            (Verb::Move, self.allowed.manage),
            (Verb::Copy, true),
            (Verb::Delete, self.allowed.manage),
        ];
        let link =
            |verb: Verb| self.narrowed(&verb.link(&self.summary.queue_ref)).with("from", first);
        html! {
            select name="scope" aria-label="Which messages" {
                option value="ticked" { "Ticked messages" }
                option value="all" { "All that match" }
            }
            @for (verb, _) in verbs.into_iter().filter(|(_, is_offered)| *is_offered) {
                button.danger[verb == Verb::Delete] formaction=(link(verb)) {
                    (format!("{verb:?}"))
                }
            }
        }
    }
}
