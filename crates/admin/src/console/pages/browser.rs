//! The messages of a queue, a page at a time. Rows stay as they were read until a refresh, so that
//! what is ticked does not move, and an open page reads no messages.

use maud::{Markup, html};
use serde::Deserialize;

use super::queue::{Powers, Source};
use crate::choice::parse_selector;
use crate::console::actions::Verb;
use crate::console::content::preview;
use crate::console::reasons::{Reason, cause};
use crate::console::urls::Link;
use crate::console::widgets::{button, cell, empty, how_to_connect};
use crate::console::words::{age, count, counted, keyword, sentence, size};
use crate::{Error, QueuedMessage};
use ferrymq_router::manage::{
    BlockedReason, BrowsePage, Cursor, Manager, QueueRef, Selection, Stage,
};

const ROWS: usize = 25;

/// How many bytes of a body a row is made from.
pub(super) const PREVIEW: usize = 256;

#[derive(Deserialize)]
pub(crate) struct Filter {
    #[serde(default)]
    selector: String,
    state: Option<Stage>,
    from: Option<Cursor>,
    /// The version of the queue whose rows the page has. With it, only the live parts are wanted.
    seen: Option<u64>,
}

pub(super) struct Browser<'a> {
    manager: &'a Manager,
    source: &'a Source,
    powers: Powers,
    filter: Filter,
}

impl<'a> Browser<'a> {
    pub(super) fn new(
        manager: &'a Manager,
        source: &'a Source,
        powers: Powers,
        filter: Filter,
    ) -> Self {
        Self { manager, source, powers, filter }
    }

    pub(super) fn poll(&self) -> Link {
        let seen = (!self.awaits_messages()).then(|| self.source.version());
        self.filtered(&Link::queue(&self.source.which)).with_some("seen", self.filter.seen.or(seen))
    }

    pub(super) async fn show(&self) -> Result<Markup, Error> {
        let here = self.filtered(&Link::queue(&self.source.which));
        let rows = match self.filter.seen {
            _ if !self.powers.consume => empty(
                "The messages are not yours to see",
                html! { p { "That takes the consume permission." } },
            ),
            Some(_) => html! {},
            None => self.rows(&here).await?,
        };
        let is_stale = self.filter.seen.is_some_and(|seen| seen != self.source.version());
        let selector = html! {
            input.mono type="search" name="selector" value=(self.filter.selector)
                placeholder="Selector, such as region = 'eu'" aria-label="Selector"
                aria-keyshortcuts="/" spellcheck="false";
        };
        Ok(html! {
            section.card #messages {
                @if self.powers.consume {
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

    /// Whether the next messages should appear by themselves. With consumers, they would be gone.
    fn awaits_messages(&self) -> bool {
        self.is_empty() && self.source.figures.consumers == 0
    }

    fn is_empty(&self) -> bool {
        self.source.figures.messages == 0
    }

    fn filtered(&self, link: &Link) -> Link {
        let Filter { selector, state, from, .. } = &self.filter;
        link.with("selector", selector.trim())
            .with_some("state", state.map(keyword))
            .with_some("from", *from)
    }

    fn tabs(&self, here: &Link) -> Markup {
        let all = self.source.figures.messages;
        let states = [None, Some(Stage::Ready), Some(Stage::Delayed), Some(Stage::Unacknowledged)];
        html! {
            @for state in states {
                @let link = here.with("from", "").with_some("state", state.map(keyword));
                a href=(link) aria-current=[(state == self.filter.state).then_some("true")] {
                    (state.map_or("All".into(), |it| format!("{it:?}"))) " "
                    span { (count(state.map_or(all, |it| self.source.count(it)))) }
                }
            }
        }
    }

    async fn rows(&self, here: &Link) -> Result<Markup, Error> {
        let Filter { state: stage, from, .. } = self.filter;
        let selector = match parse_selector(self.manager, Some(&self.filter.selector)) {
            Ok(selector) => selector,
            Err(bad) => {
                return Ok(html! { p.callout.bad role="alert" { (sentence(&bad.reason)) } });
            }
        };
        let selection = Selection { ids: None, selector, stage, from };
        let page = self.manager.browse(&self.source.which, &selection, ROWS).await?;
        let obstacles = self.manager.blocked_reasons(&self.source.which, &page.found).await?;
        let messages: Vec<_> =
            page.found.iter().map(|it| QueuedMessage::new(it, PREVIEW)).collect();
        Ok(html! {
            @if messages.is_empty() {
                (self.nothing(&page))
            } @else {
                (self.table(&messages, &obstacles))
            }
            @if !messages.is_empty() || from.or(page.next).is_some() {
                div.toolbar.below {
                    @if let Some(first) = messages.first() { (self.bulk(&first.cursor)) }
                    @if from.or(page.next).is_some() {
                        nav.pager aria-label="Pages" {
                            a.button href=[from.map(|_| here.with("from", ""))] { "First" }
                            a.button href=[page.next.map(|it| here.with("from", it))] { "Next" }
                        }
                    }
                }
            }
        })
    }

    fn nothing(&self, page: &BrowsePage) -> Markup {
        match &self.source.which {
            QueueRef::Queue(name)
                if self.is_empty() && self.source.figures.counts.enqueued == 0 =>
            {
                empty("No messages", how_to_connect("queue", name))
            }
            _ if page.next.is_some() => {
                let title = format!("No match in these {}", counted(page.examined, "message"));
                empty(&title, html! { p { "There are more. Next searches on." } })
            }
            _ if self.is_empty() => html! { p.muted.remark { "No messages are waiting." } },
            _ => empty("No messages match", html! {}),
        }
    }

    fn table(&self, messages: &[QueuedMessage], obstacles: &[BlockedReason]) -> Markup {
        let why = if self.source.holds_dead_letters { "Reason" } else { "Why it waits" };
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
                            @if self.replays(messages) { th.act aria-label="Replay" {} }
                        }
                    }
                    tbody {
                        @for (it, blocked_reason) in messages.iter().zip(obstacles) {
                            (self.row(it, *blocked_reason, self.replays(messages)))
                        }
                    }
                }
            }
        }
    }

    /// An expiry queue has dead letters too, whatever its name.
    fn replays(&self, messages: &[QueuedMessage]) -> bool {
        self.powers.manage && messages.iter().any(|it| it.message.dead_letter.is_some())
    }

    fn row(&self, it: &QueuedMessage, blocked_reason: BlockedReason, replays: bool) -> Markup {
        let (which, message) = (&self.source.which, &it.message);
        let dead_letter = message.dead_letter.as_ref();
        html! {
            tr data-key=(message.id) {
                td.tick {
                    input type="checkbox" form="chosen" name="id" value=(message.id)
                        aria-label={ "Tick " (message.id) };
                }
                td.preview { a href=(Link::message(which, it)) { (preview(&message.body)) } }
                td.why {
                    @match dead_letter.filter(|_| it.state == Stage::Ready) {
                        Some(letter) => (cause(&letter.reason)),
                        None => (Reason::new(self.manager, blocked_reason).brief()),
                    }
                }
                (cell(&count(it.failures), true))
                (cell(&size(message.size), true))
                (cell(&age(message.arrived), true))
                @if replays {
                    td.act {
                        @if dead_letter.is_some() {
                            @let link = Verb::Replay.link(which).with("from", &it.cursor);
                            (button(&link, "small", "Replay", &[("id", &message.id)]))
                        }
                    }
                }
            }
        }
    }

    /// What can be done to the ticked messages, which are from `first` on, or to all that match.
    fn bulk(&self, first: &str) -> Markup {
        let verbs = [
            (Verb::Replay, self.powers.manage && self.source.holds_dead_letters),
            (Verb::Move, self.powers.manage),
            (Verb::Copy, true),
            (Verb::Delete, self.powers.manage),
        ];
        let link = |verb: Verb| self.filtered(&verb.link(&self.source.which)).with("from", first);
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
