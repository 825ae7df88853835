//! Dead letters, gathered by what went wrong, so that one click replays all that one fix cures.

use std::cmp::Reverse;

use axum::Extension;
use maud::{Markup, html};
use serde::Deserialize;

use super::browser::PREVIEW;
use super::queue::{Powers, Source};
use crate::QueuedMessage;
use crate::console::Viewer;
use crate::console::actions::Verb;
use crate::console::content::preview;
use crate::console::layout::{Screen, Section};
use crate::console::lists::{List, Wanted};
use crate::console::reasons::cause;
use crate::console::urls::Link;
use crate::console::widgets::{button, cell, empty, heading, oldest};
use crate::console::words::{age, clip, count, counted, sentence};
use crate::extract::Params;
use ferrymq_router::manage::{BrowsedMessage, Manager, Selection, Sort, Stage};

/// How many queues a page has, how many letters of each are read, and how many reasons are shown.
const QUEUES: usize = 10;
const SAMPLE: usize = 200;
const REASONS: usize = 6;

/// Has an action lead back to this page.
const BACK: (&str, &str) = ("back", "dead-letters");

#[derive(Deserialize)]
pub(crate) struct Poll {
    /// The version of the queues that the page has. With it, no letters are read.
    seen: Option<u64>,
}

/// Letters with one origin and reason.
struct Batch {
    first: QueuedMessage,
    ids: Vec<String>,
}

pub(crate) async fn show(
    Extension(manager): Viewer,
    Params(wanted): Params<Wanted>,
    Params(Poll { seen }): Params<Poll>,
) -> Screen {
    let mut list = List::new(&Section::DEAD_LETTERS.link(), wanted);
    (list.listing.sort, list.listing.reverse, list.listing.limit) = (Sort::Depth, false, QUEUES);
    let mut page = manager.dead_letter_queues(&list.listing).await;
    // The empty ones come last.
    page.items.retain(|queue| queue.figures.messages > 0);
    page.next = page.next.filter(|_| page.items.len() == QUEUES);
    page.total = page.next.is_none().then_some(list.listing.offset + page.items.len());
    let sources: Vec<Source> = page.items.iter().cloned().map(Source::from).collect();
    let version = sources.iter().map(Source::version).reduce(u64::wrapping_add);
    let mut cards = Vec::new();
    for source in sources.iter().filter(|_| seen.is_none()) {
        cards.push(card(&manager, source).await);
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
            @if sources.is_empty() {
                section.card { (list.instead_of_rows(empty("No dead letters", advice))) }
            }
        }
    };
    let poll = list.link.with_some("seen", seen.or(version));
    Screen::new(Section::DEAD_LETTERS, "Dead letters", content).live_from(&poll)
}

async fn card(manager: &Manager, source: &Source) -> Markup {
    let (which, powers) = (&source.which, source.powers(manager).await);
    let ready = Selection { stage: Some(Stage::Ready), ..Selection::default() };
    let batches = manager.browse(which, &ready, SAMPLE).await.map(|page| gather(&page.found));
    html! {
        section.card data-key=(Link::queue(which)) {
            div.toolbar {
                div.grow {
                    h2 { a href=(Link::queue(which)) { (clip(&source.name, 200)) } } " "
                    span.muted {
                        (counted(source.figures.messages, "letter")) ", oldest "
                        (oldest(&source.figures))
                    }
                }
                @if powers.manage {
                    (button(&Verb::Replay.link(which), "", "Replay all", &[("scope", "all"), BACK]))
                }
            }
            @match batches {
                Ok(batches) => (table(source, powers, &batches)),
                Err(refusal) => p.muted.remark { (sentence(&refusal.reason)) },
            }
        }
    }
}

/// The commonest reasons first.
fn gather(letters: &[BrowsedMessage]) -> Vec<Batch> {
    let key = |it: &BrowsedMessage| {
        let letter = it.message.broker_annotations()?.dead_letter.as_ref()?;
        Some((letter.origin.clone(), letter.reason.clone()))
    };
    let mut batches: Vec<(_, Batch)> = Vec::new();
    for letter in letters {
        let (key, id) = (key(letter), letter.message.metadata().id.to_string());
        match batches.iter_mut().find(|(other, _)| *other == key) {
            Some((_, batch)) => batch.ids.push(id),
            None => {
                batches.push((
                    key,
                    Batch { first: QueuedMessage::new(letter, PREVIEW), ids: vec![id] },
                ));
            }
        }
    }
    batches.sort_by_key(|(_, batch)| Reverse(batch.ids.len()));
    batches.into_iter().take(REASONS).map(|(_, batch)| batch).collect()
}

fn table(source: &Source, powers: Powers, batches: &[Batch]) -> Markup {
    let shown: usize = batches.iter().map(|batch| batch.ids.len()).sum();
    html! {
        div.rows {
            table.letters {
                thead {
                    tr {
                        th { "Reason" } th.minor { "First letter" } th.number { "Letters" }
                        th.number.minor { "Age" } th.act aria-label="Replay" {}
                    }
                }
                tbody { @for batch in batches { (row(source, powers, batch)) } }
            }
        }
        @if let more @ 1.. = source.figures.messages.saturating_sub(shown) {
            p.remark { a href=(Link::queue(&source.which)) { (count(more)) " more in the queue" } }
        }
    }
}

fn row(source: &Source, powers: Powers, Batch { first, ids }: &Batch) -> Markup {
    let (letter, link) = (first.message.dead_letter.as_ref(), Link::message(&source.which, first));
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
                @if powers.manage && letter.is_some() {
                    @let action = Verb::Replay.link(&source.which).with("from", &first.cursor);
                    (button(&action, "small", &format!("Replay {}", ids.len()), &fields))
                }
            }
        }
    }
}
