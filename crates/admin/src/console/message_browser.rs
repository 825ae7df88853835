//! The table of a queue's messages, one page at a time.
//!
//! The rows are not refreshed automatically, so that ticked rows do not move and an open page does
//! not keep reading messages.

use ferrymq_router::manage::{BlockedReason, BrowsePage, Cursor, Manager, QueueRef, Selection};
use maud::{Markup, html};
use serde::Deserialize;

use super::blocked_reasons::{Explanation, cause};
use super::format::{age, count, keyword, plural, sentence, size};
use super::message_content::preview;
use super::queue_summary::{Permissions, QueueSummary};
use super::urls::{Link, Verb};
use super::widgets::{button, cell, empty, how_to_connect};
use crate::error::Error;
use crate::message::QueuedMessage;
use crate::selection::parse_selector;
use crate::views::messages::StateView;

const PAGE_ROWS: usize = 25;

/// The number of body bytes that are used for the preview in a row.
pub(super) const PREVIEW_BYTES: usize = 256;

#[derive(Deserialize)]
pub(super) struct BrowseParams {
    #[serde(default)]
    selector: String,
    state: Option<StateView>,
    from: Option<Cursor>,
    /// The version of the queue that the displayed rows came from. The script sends it when it
    /// polls, and the response then has no rows.
    seen: Option<u64>,
}

pub(super) struct MessageBrowser<'a> {
    manager: &'a Manager,
    summary: &'a QueueSummary,
    allowed: Permissions,
    filter: BrowseParams,
}

impl<'a> MessageBrowser<'a> {
    pub(super) fn new(
        manager: &'a Manager,
        summary: &'a QueueSummary,
        allowed: Permissions,
        filter: BrowseParams,
    ) -> Self {
        Self { manager, summary, allowed, filter }
    }

    /// Returns the URL that the script polls for this page.
    pub(super) fn poll(&self) -> Link {
        let seen = (!self.awaits_messages()).then(|| self.summary.version());
        self.filtered(&Link::queue(&self.summary.queue_ref))
            .with_some("seen", self.filter.seen.or(seen))
    }

    pub(super) async fn show(&self) -> Result<Markup, Error> {
        let here = self.filtered(&Link::queue(&self.summary.queue_ref));
        let rows = match self.filter.seen {
            _ if !self.allowed.consume => empty(
                "The messages are not yours to see",
                html! { p { "That takes the consume permission." } },
            ),
            Some(_) => html! {},
            None => self.rows(&here).await?,
        };
        let is_stale = self.filter.seen.is_some_and(|seen| seen != self.summary.version());
        let selector = html! {
            input.mono type="search" name="selector" value=(self.filter.selector)
                placeholder="Selector, such as region = 'eu'" aria-label="Selector"
                aria-keyshortcuts="/" spellcheck="false";
        };
        Ok(html! {
            section.card #messages {
                @if self.allowed.consume {
                    div.toolbar {
                        nav #states .tabs aria-label="Messages by state" data-live {
                            (self.tabs(&here))
                            @if is_stale { a.stale href=(here) { "Changed · Refresh" } }
                        }
                        (here.with("selector", "").with("from", "").search_form(false, selector))
                    }
                }
                div #rows data-live[self.awaits_messages() && self.filter.seen.is_none()] { (rows) }
            }
        })
    }

    /// Returns whether the rows are refreshed automatically, so that the first messages appear in
    /// an empty queue. If the queue has consumers, those messages would be gone at once.
    fn awaits_messages(&self) -> bool {
        self.is_empty() && self.summary.figures.consumers == 0
    }

    fn is_empty(&self) -> bool {
        self.summary.figures.messages == 0
    }

    fn filtered(&self, link: &Link) -> Link {
        let BrowseParams { selector, state, from, .. } = &self.filter;
        link.with("selector", selector.trim())
            .with_some("state", state.map(keyword))
            .with_some("from", *from)
    }

    fn tabs(&self, here: &Link) -> Markup {
        let all = self.summary.figures.messages;
        let states = [
            None,
            Some(StateView::Ready),
            Some(StateView::Delayed),
            Some(StateView::Unacknowledged),
        ];
        html! {
            @for state in states {
                @let link = here.with("from", "").with_some("state", state.map(keyword));
                a href=(link) aria-current=[(state == self.filter.state).then_some("true")] {
                    (state.map_or("All".into(), |stage| format!("{stage:?}"))) " "
                    span { (count(state.map_or(all, |stage| self.summary.count(stage.into())))) }
                }
            }
        }
    }

    async fn rows(&self, here: &Link) -> Result<Markup, Error> {
        let BrowseParams { state, from, .. } = self.filter;
        let selector = match parse_selector(self.manager, Some(&self.filter.selector)) {
            Ok(selector) => selector,
            Err(bad) => {
                return Ok(html! { p.callout.bad role="alert" { (sentence(&bad.reason)) } });
            }
        };
        let selection = Selection { ids: None, selector, stage: state.map(Into::into), from };
        let page = self.manager.browse(&self.summary.queue_ref, &selection, PAGE_ROWS).await?;
        let reasons = self.manager.blocked_reasons(&self.summary.queue_ref, &page.found).await?;
        let messages: Vec<_> =
            page.found.iter().map(|browsed| QueuedMessage::new(browsed, PREVIEW_BYTES)).collect();
        Ok(html! {
            @if messages.is_empty() {
                (self.empty_state(&page))
            } @else {
                (self.table(&messages, &reasons))
            }
            @if !messages.is_empty() || from.or(page.next).is_some() {
                div.toolbar.below {
                    @if let Some(first) = messages.first() { (self.bulk_actions(&first.cursor)) }
                    @if from.or(page.next).is_some() {
                        nav.pager aria-label="Pages" {
                            a.button href=[from.map(|_| here.with("from", ""))] { "First" }
                            a.button href=[page.next.map(|next| here.with("from", next))] { "Next" }
                        }
                    }
                }
            }
        })
    }

    fn empty_state(&self, page: &BrowsePage) -> Markup {
        match &self.summary.queue_ref {
            QueueRef::Queue(name)
                if self.is_empty() && self.summary.figures.counts.enqueued == 0 =>
            {
                empty("No messages", how_to_connect("queue", name))
            }
            _ if page.next.is_some() => {
                let title = format!("No match in these {}", plural(page.examined, "message"));
                empty(&title, html! { p { "There are more. Next searches on." } })
            }
            _ if self.is_empty() => html! { p.muted.remark { "No messages are waiting." } },
            _ => empty("No messages match", html! {}),
        }
    }

    fn table(&self, messages: &[QueuedMessage], reasons: &[BlockedReason]) -> Markup {
        let why = if self.summary.holds_dead_letters { "Reason" } else { "Why it waits" };
        html! {
            div.rows {
                table.messages {
                    thead {
                        tr {
                            th.tick {
                                input type="checkbox" data-all aria-label="Tick all on this page";
                            }
                            th { "Message" }
                            th { (why) }
                            th.number.minor { "Failures" }
                            th.number.minor { "Size" }
                            th.number.minor { "Age" }
                            @if self.offers_replay(messages) { th.act aria-label="Replay" {} }
                        }
                    }
                    tbody {
                        @for (queued, blocked_reason) in messages.iter().zip(reasons) {
                            (self.row(queued, *blocked_reason, self.offers_replay(messages)))
                        }
                    }
                }
            }
        }
    }

    /// Returns whether the table has a Replay column. This depends on the messages and not on the
    /// queue's name, because an expiry queue also holds dead letters.
    fn offers_replay(&self, messages: &[QueuedMessage]) -> bool {
        self.allowed.manage && messages.iter().any(|queued| queued.message.dead_letter.is_some())
    }

    fn row(
        &self,
        queued: &QueuedMessage,
        blocked_reason: BlockedReason,
        offers_replay: bool,
    ) -> Markup {
        let (queue_ref, message) = (&self.summary.queue_ref, &queued.message);
        let dead_letter = message.dead_letter.as_ref();
        html! {
            tr data-key=(message.id) {
                td.tick {
                    input type="checkbox" form="chosen" name="id" value=(message.id)
                        aria-label={ "Tick " (message.id) };
                }
                td.preview {
                    a href=(Link::message(queue_ref, queued)) { (preview(&message.body)) }
                }
                td.why {
                    @match dead_letter.filter(|_| queued.state == StateView::Ready) {
                        Some(letter) => (cause(&letter.reason)),
                        None => (Explanation::new(self.manager, blocked_reason).brief()),
                    }
                }
                (cell(&count(queued.failures), true))
                (cell(&size(message.size), true))
                (cell(&age(message.arrived), true))
                @if offers_replay {
                    td.act {
                        @if dead_letter.is_some() {
                            @let link = Verb::Replay.link(queue_ref).with("from", &queued.cursor);
                            (button(&link, "small", "Replay", &[("id", &message.id)]))
                        }
                    }
                }
            }
        }
    }

    /// Renders the form that acts on the ticked messages, or on all that match. `first` is the
    /// cursor of the first row.
    fn bulk_actions(&self, first: &str) -> Markup {
        let verbs = [
            (Verb::Replay, self.allowed.manage && self.summary.holds_dead_letters),
            (Verb::Move, self.allowed.manage),
            (Verb::Copy, true),
            (Verb::Delete, self.allowed.manage),
        ];
        let link =
            |verb: Verb| self.filtered(&verb.link(&self.summary.queue_ref)).with("from", first);
        html! {
            form #chosen .actions method="post" {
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
}
