//! The page of dead letters. They are grouped by origin and reason, so that one click replays all
//! messages that failed for the same cause.

use std::cmp::Reverse;

use axum::Extension;
use ferrymq_router::manage::{BrowsedMessage, Manager, Selection, Sort, Stage};
use maud::{Markup, html};
use serde::Deserialize;

use crate::console::blocked_reasons::cause;
use crate::console::extract::LoggedIn;
use crate::console::format::{age, clip, count, plural, sentence};
use crate::console::layout::{HtmlPage, NavSection};
use crate::console::lists::{ListParams, ListTable};
use crate::console::message_browser::PREVIEW_BYTES;
use crate::console::message_content::preview;
use crate::console::queue_summary::{Permissions, QueueSummary};
use crate::console::urls::{Link, Verb};
use crate::console::widgets::{button, cell, empty, heading, oldest};
use crate::extract::QueryParams;
use crate::message::QueuedMessage;

/// The number of dead-letter queues on one page.
const QUEUES: usize = 10;
/// The number of messages that are read from each queue to form the groups.
const SAMPLE_SIZE: usize = 200;
const GROUPS_SHOWN: usize = 6;

/// The form field that makes an action return to this page.
const BACK: (&str, &str) = ("back", "dead-letters");

#[derive(Deserialize)]
pub(in crate::console) struct PollParams {
    /// The version of the queues that the page displays. The script sends it when it polls, and no
    /// messages are read then.
    seen: Option<u64>,
}

/// Dead letters that have the same origin and reason.
struct DeadLetterGroup {
    first: QueuedMessage,
    ids: Vec<String>,
}

pub(in crate::console) async fn show(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
    QueryParams(PollParams { seen }): QueryParams<PollParams>,
) -> HtmlPage {
    let mut list = ListTable::new(&NavSection::DEAD_LETTERS.link(), params);
    (list.query.sort, list.query.reverse, list.query.limit) = (Sort::Depth, false, QUEUES);
    let mut page = manager.dead_letter_queues(&list.query).await;
    // The list is sorted by depth, so the empty queues are at its end.
    page.items.retain(|queue| queue.figures.messages > 0);
    page.next = page.next.filter(|_| page.items.len() == QUEUES);
    page.total = page.next.is_none().then_some(list.query.offset + page.items.len());
    let summaries: Vec<QueueSummary> = page.items.iter().cloned().map(QueueSummary::from).collect();
    let version = summaries.iter().map(QueueSummary::version).reduce(u64::wrapping_add);
    let mut cards = Vec::new();
    for summary in summaries.iter().filter(|_| seen.is_none()) {
        cards.push(card(&manager, summary).await);
    }
    let stale = html! {
        @if seen.is_some() && seen != version { a.stale href=(list.link) { "Changed · Refresh" } }
    };
    let advice = html! {
        p { "A message that is rejected, or fails too often, waits here with the reason." }
    };
    let content = html! {
        (heading(None, "Dead letters", stale))
        div.toolbar.bare { (list.search()) (list.pager(&page)) }
        div #letters .stack data-live[version.is_none() && seen.is_none()] {
            @for card in cards { (card) }
            @if summaries.is_empty() {
                section.card { (list.empty_state(empty("No dead letters", advice))) }
            }
        }
    };
    let poll = list.link.with_some("seen", seen.or(version));
    HtmlPage::new(NavSection::DEAD_LETTERS, "Dead letters", content).live_from(&poll)
}

async fn card(manager: &Manager, summary: &QueueSummary) -> Markup {
    let (queue_ref, allowed) = (&summary.queue_ref, summary.allowed(manager).await);
    let ready = Selection { stage: Some(Stage::Ready), ..Selection::default() };
    let groups = manager
        .browse(queue_ref, &ready, SAMPLE_SIZE)
        .await
        .map(|page| group_by_cause(&page.found));
    html! {
        section.card data-key=(Link::queue(queue_ref)) {
            div.toolbar {
                div.grow {
                    h2 { a href=(Link::queue(queue_ref)) { (clip(&summary.name, 200)) } } " "
                    span.muted {
                        (plural(summary.figures.messages, "letter")) ", oldest "
                        (oldest(&summary.figures))
                    }
                }
                @if allowed.manage {
                    (button(&Verb::Replay.link(queue_ref), "", "Replay all",
                        &[("scope", "all"), BACK]))
                }
            }
            @match groups {
                Ok(groups) => (table(summary, allowed, &groups)),
                Err(refusal) => p.muted.remark { (sentence(&refusal.reason)) },
            }
        }
    }
}

/// Groups dead letters by origin and reason, and returns the largest groups first.
fn group_by_cause(letters: &[BrowsedMessage]) -> Vec<DeadLetterGroup> {
    let key = |browsed: &BrowsedMessage| {
        let letter = browsed.message.broker_annotations()?.dead_letter.as_ref()?;
        Some((letter.origin.clone(), letter.reason.clone()))
    };
    let mut groups: Vec<(_, DeadLetterGroup)> = Vec::new();
    for letter in letters {
        let (key, id) = (key(letter), letter.message.metadata().id.to_string());
        match groups.iter_mut().find(|(other, _)| *other == key) {
            Some((_, group)) => group.ids.push(id),
            None => {
                groups.push((
                    key,
                    DeadLetterGroup {
                        first: QueuedMessage::new(letter, PREVIEW_BYTES),
                        ids: vec![id],
                    },
                ));
            }
        }
    }
    groups.sort_by_key(|(_, group)| Reverse(group.ids.len()));
    groups.into_iter().take(GROUPS_SHOWN).map(|(_, group)| group).collect()
}

fn table(summary: &QueueSummary, allowed: Permissions, groups: &[DeadLetterGroup]) -> Markup {
    let shown: usize = groups.iter().map(|group| group.ids.len()).sum();
    html! {
        div.rows {
            table.letters {
                thead {
                    tr {
                        th { "Reason" } th.minor { "First letter" } th.number { "Letters" }
                        th.number.minor { "Age" } th.act aria-label="Replay" {}
                    }
                }
                tbody { @for group in groups { (row(summary, allowed, group)) } }
            }
        }
        @if let more @ 1.. = summary.figures.messages.saturating_sub(shown) {
            p.remark {
                a href=(Link::queue(&summary.queue_ref)) { (count(more)) " more in the queue" }
            }
        }
    }
}

fn row(
    summary: &QueueSummary,
    allowed: Permissions,
    DeadLetterGroup { first, ids }: &DeadLetterGroup,
) -> Markup {
    let (letter, link) =
        (first.message.dead_letter.as_ref(), Link::message(&summary.queue_ref, first));
    let fields: Vec<_> = ids.iter().map(|id| ("id", id.as_str())).chain([BACK]).collect();
    html! {
        tr data-key=(first.message.id) {
            td.why {
                @match letter {
                    Some(letter) => {
                        (cause(&letter.reason))
                        small { "from " (clip(&letter.origin, 100)) }
                    }
                    None => span.muted { "Sent here directly, so it has nowhere to go back to" },
                }
            }
            td.preview.minor { a href=(link) { (preview(&first.message.body)) } }
            (cell(&count(ids.len()), false))
            (cell(&age(first.message.arrived), true))
            td.act {
                @if allowed.manage && letter.is_some() {
                    @let action = Verb::Replay.link(&summary.queue_ref).with("from", &first.cursor);
                    (button(&action, "small", &format!("Replay {}", ids.len()), &fields))
                }
            }
        }
    }
}
