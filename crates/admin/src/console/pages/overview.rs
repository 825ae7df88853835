//! The whole broker at a glance, and the queues that need a look.

use axum::Extension;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};

use crate::Error;
use crate::console::Viewer;
use crate::console::chart::charts;
use crate::console::layout::{Screen, Section};
use crate::console::pages::queue::Source;
use crate::console::reasons::Reason;
use crate::console::urls::Link;
use crate::console::widgets::{Tone, cell, empty, fact, heading, how_to_connect, oldest, tile};
use crate::console::words::{age, count, counted, sentence, size};
use ferrymq_router::manage::{BlockedReason, Listing, Manager, Overview, Sort};

/// How many queues, and subscriptions, at the top of a list are considered, and how many are shown.
const CONSIDERED: usize = 50;
const SHOWN: usize = 7;

pub(crate) async fn show(Extension(manager): Viewer) -> Result<Response, Error> {
    if !manager.user().is_admin() {
        return Ok(Redirect::to(&Section::QUEUES.link().to_string()).into_response());
    }
    let (broker, history) = (manager.overview().await?, manager.history(None).await?);
    let stuck = stuck(&manager).await;
    let about = html! { span.muted { "Version " (broker.version) ", up " (age(broker.started)) } };
    let content = html! {
        (heading(None, "Overview", about))
        div #shortage data-live {
            @if let Some(cause) = &broker.shortage {
                p.callout.bad { b { "Producers may be waiting. " } (sentence(cause)) }
            }
        }
        (totals(&broker))
        (charts(&history))
        div.pair.uneven {
            section.card {
                div.toolbar { h2 { "Needs a look" } }
                div #stuck .rows data-live { (attention(&broker, &stuck)) }
            }
            section.card {
                div.toolbar { h2 { "Resources" } }
                (resources(&broker))
            }
        }
    };
    Ok(Screen::new(Section::OVERVIEW, "Overview", content).live().into_response())
}

fn totals(broker: &Overview) -> Markup {
    let figures = &broker.figures;
    let link = |section: Section, number| html! { a href=(section.link()) { (count(number)) } };
    let since_start = count(figures.counts.dead_lettered) + " since start";
    html! {
        dl #figures .card.tiles data-live {
            (tile("Messages", count(figures.messages), size(figures.bytes)))
            (tile("Unacknowledged", count(figures.unacknowledged),
                count(figures.delayed) + " delayed"))
            (tile("Dead letters", link(Section::DEAD_LETTERS, broker.dead_letters), since_start))
            (tile("Queues", link(Section::QUEUES, broker.queues),
                format!("oldest {}", oldest(figures))))
            (tile("Topics", link(Section::TOPICS, broker.topics),
                counted(broker.subscriptions, "subscription")))
            (tile("Connections", link(Section::CONNECTIONS, broker.connections),
                counted(figures.consumers, "consumer")))
        }
    }
}

/// Those whose messages are held up, the oldest first and dead letters last, each with why.
async fn stuck(manager: &Manager) -> Vec<(Source, Markup)> {
    let mut sources = candidates(manager, Sort::Age).await;
    sources.retain(|it| it.figures.oldest_arrived.is_some());
    // Messages that await a retry give their queue no age.
    let may_be_failing = |Source { figures, .. }: &Source| {
        figures.oldest_arrived.is_none() && figures.delayed > 0 && figures.counts.redelivered > 0
    };
    sources.extend(candidates(manager, Sort::Depth).await.into_iter().filter(may_be_failing));
    sources.sort_by_key(|it| (it.holds_dead_letters, it.figures.oldest_arrived));
    let mut stuck = Vec::new();
    for source in sources {
        if stuck.len() == SHOWN {
            break;
        }
        let mut obstacles = source.blocked_reasons(manager).await.unwrap_or_default().into_iter();
        let why = match obstacles.find(|(_, it)| !matches!(it, BlockedReason::Scheduled(_))) {
            Some((_, blocked_reason)) => Reason::new(manager, blocked_reason).brief(),
            None if source.holds_dead_letters => Tone::Bad.badge("Dead letters"),
            None => continue,
        };
        stuck.push((source, why));
    }
    stuck
}

async fn candidates(manager: &Manager, sort: Sort) -> Vec<Source> {
    let first = Listing { sort, limit: CONSIDERED, ..Listing::default() };
    let queues = manager.queues(&first).await.items.into_iter().map(Source::from);
    queues.chain(manager.subscriptions(&first).await.items.into_iter().map(Source::from)).collect()
}

fn attention(broker: &Overview, stuck: &[(Source, Markup)]) -> Markup {
    if broker.queues + broker.subscriptions == 0 {
        return empty("Ready for a first message", how_to_connect("queue", "orders"));
    } else if stuck.is_empty() {
        let advice = html! { p { "A queue shows here when its messages stop moving." } };
        return empty("Nothing is stuck", advice);
    }
    html! {
        table {
            thead {
                tr {
                    th { "Name" } th { "Why" } th.number { "Messages" } th.number.minor { "Oldest" }
                }
            }
            tbody {
                @for (source, why) in stuck {
                    @let link = Link::queue(&source.which);
                    tr data-key=(link) {
                        td.name { a href=(link) { (source.name) } }
                        td.why { (why) }
                        (cell(&count(source.figures.messages), false))
                        (cell(&oldest(&source.figures), true))
                    }
                }
            }
        }
    }
}

fn resources(broker: &Overview) -> Markup {
    let (storage, counts) = (broker.storage.as_ref(), broker.figures.counts);
    let memory = html! {
        (size(broker.memory_used)) " of " (size(broker.memory_limit))
        progress value=(broker.memory_used) max=(broker.memory_limit) aria-label="Memory in use" {}
    };
    let sync = storage.and_then(|it| it.sync_latency_ms);
    let journal = storage.map_or("None: all is in memory".into(), |it| size(it.journal_bytes));
    html! {
        dl #resources .facts data-live {
            (fact("Memory", Some(memory)))
            (fact("Journal", Some(journal)))
            (fact("Overflow", storage.map(|it| size(it.scratch_bytes))))
            (fact("Sync", sync.map(|it| format!("{it:.2} ms"))))
            (fact("Redelivered", Some(count(counts.redelivered))))
            (fact("Expired", Some(count(counts.expired))))
            (fact("Duplicates", Some(count(broker.duplicates))))
            (fact("Dropped", Some(count(broker.dropped))))
        }
    }
}
