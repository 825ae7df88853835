//! The overview page, with the broker's totals and the queues whose messages are stuck.

use axum::Extension;
use axum::extract::State;
use axum::response::{IntoResponse, Redirect, Response};
use ferrymq_router::manage::{BlockedReason, BrokerSnapshot, ListQuery, Manager, Sort};
use maud::{Markup, html};

use crate::console::blocked_reasons::Explanation;
use crate::console::chart::charts;
use crate::console::extract::LoggedIn;
use crate::console::format::{age, count, plural, sentence, size};
use crate::console::layout::{HtmlPage, NavSection};
use crate::console::queue_summary::QueueSummary;
use crate::console::settings::reload_notices;
use crate::console::urls::Link;
use crate::console::widgets::{Tone, cell, empty, fact, heading, how_to_connect, oldest, tile};
use crate::context::Context;
use crate::error::Error;

/// The number of queues, and of subscriptions, that are checked from the top of a sorted list.
const CONSIDERED: usize = 50;
/// The number of stuck queues and subscriptions that are shown.
const SHOWN: usize = 7;

/// A transaction manager that works ends a prepared branch well within this time.
const LONG_IN_DOUBT_MS: u64 = 60_000;

pub(in crate::console) async fn show(
    Extension(manager): LoggedIn,
    State(context): State<Context>,
) -> Result<Response, Error> {
    if !manager.user().is_admin() {
        return Ok(Redirect::to(&NavSection::QUEUES.link().to_string()).into_response());
    }
    let (broker, history) = (manager.overview().await?, manager.history(None).await?);
    let stuck = stuck(&manager).await;
    let about = html! { span.muted { "Version " (broker.version) ", up " (age(broker.started)) } };
    let content = html! {
        (heading(None, "Overview", about))
        div #shortage data-live {
            (reload_notices(&context.reload_state()))
            @if let Some(cause) = &broker.shortage {
                p.callout.bad { b { "Producers may be waiting. " } (sentence(cause)) }
            }
            @if broker.oldest_in_doubt_ms > Some(LONG_IN_DOUBT_MS) {
                p.callout.bad {
                    b { "An XA transaction has been in doubt for over a minute. " }
                    a href=(NavSection::TRANSACTIONS.link()) { "See the transactions." }
                }
            }
            @if let Some(damage) = manager.router().damage() {
                p.callout.bad { b { "Stored data is damaged. " } (sentence(&damage)) " The log names the queues." }
            }
        }
        (totals(&broker))
        (charts(&history))
        div.pair.uneven {
            section.card {
                div.toolbar { h2 { "Needs a look" } }
                div #stuck .rows data-live { (stuck_table(&broker, &stuck)) }
            }
            section.card {
                div.toolbar { h2 { "Resources" } }
                (resources(&broker))
            }
        }
    };
    Ok(HtmlPage::new(NavSection::OVERVIEW, "Overview", content).live().into_response())
}

fn totals(broker: &BrokerSnapshot) -> Markup {
    let figures = &broker.figures;
    let link = |section: NavSection, number| html! { a href=(section.link()) { (count(number)) } };
    let since_start = count(figures.counts.dead_lettered) + " since start";
    html! {
        dl #figures .card.tiles data-live {
            (tile("Messages", count(figures.messages), size(figures.bytes)))
            (tile("Unacknowledged", count(figures.unacknowledged),
                count(figures.delayed) + " delayed"))
            (tile("Dead letters", link(NavSection::DEAD_LETTERS, broker.dead_letters), since_start))
            (tile("Queues", link(NavSection::QUEUES, broker.queues),
                format!("oldest {}", oldest(figures))))
            (tile("Topics", link(NavSection::TOPICS, broker.topics),
                plural(broker.subscriptions, "subscription")))
            (tile("Connections", link(NavSection::CONNECTIONS, broker.connections),
                plural(figures.consumers, "consumer")))
        }
    }
}

/// Returns the queues and subscriptions whose messages are stuck, each with the reason. Those with
/// the oldest messages come first, and dead-letter queues come last.
async fn stuck(manager: &Manager) -> Vec<(QueueSummary, Markup)> {
    let mut summaries = candidates(manager).await;
    summaries.retain(|summary| summary.figures.oldest_arrived.is_some());
    summaries.sort_by_key(|summary| (summary.holds_dead_letters, summary.figures.oldest_arrived));
    let mut stuck = Vec::new();
    for summary in summaries {
        if stuck.len() == SHOWN {
            break;
        }
        let mut reasons = summary.blocked_reasons(manager).await.unwrap_or_default().into_iter();
        let why = match reasons.find(|(_, reason)| !matches!(reason, BlockedReason::Scheduled(_))) {
            Some((_, blocked_reason)) => Explanation::new(manager, blocked_reason).brief(),
            None if summary.holds_dead_letters => Tone::Bad.badge("Dead letters"),
            None => continue,
        };
        stuck.push((summary, why));
    }
    stuck
}

async fn candidates(manager: &Manager) -> Vec<QueueSummary> {
    let first = ListQuery { sort: Sort::Age, limit: CONSIDERED, ..ListQuery::default() };
    let queues = manager.queues(&first).await.items.into_iter().map(QueueSummary::from);
    queues
        .chain(manager.subscriptions(&first).await.items.into_iter().map(QueueSummary::from))
        .collect()
}

fn stuck_table(broker: &BrokerSnapshot, stuck: &[(QueueSummary, Markup)]) -> Markup {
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
                @for (summary, why) in stuck {
                    @let link = Link::queue(&summary.queue_ref);
                    tr data-key=(link) {
                        td.name { a href=(link) { (summary.name) } }
                        td.why { (why) }
                        (cell(&count(summary.figures.messages), false))
                        (cell(&oldest(&summary.figures), true))
                    }
                }
            }
        }
    }
}

fn resources(broker: &BrokerSnapshot) -> Markup {
    let (storage, counts) = (broker.storage.as_ref(), broker.figures.counts);
    let budget = |name: &str, used: usize, limit: usize| {
        let label = format!("{name} in use");
        fact(
            name,
            Some(
                html! { (size(used)) " of " (size(limit)) progress value=(used) max=(limit) aria-label=(label) {} },
            ),
        )
    };
    let sync = storage.and_then(|storage| storage.sync_latency_ms);
    let journal =
        storage.map_or("None: all is in memory".into(), |storage| size(storage.journal_bytes));
    html! {
        dl #resources .facts data-live {
            (budget("Memory", broker.memory_used, broker.memory_limit))
            (budget("Metadata", broker.metadata_used, broker.metadata_limit))
            (fact("Journal", Some(journal)))
            (fact("Overflow", storage.map(|storage| size(storage.scratch_bytes))))
            (fact("Sync", sync.map(|millis| format!("{millis:.2} ms"))))
            (fact("Redelivered", Some(count(counts.redelivered))))
            (fact("Expired", Some(count(counts.expired))))
            (fact("Duplicates", Some(count(broker.duplicates))))
            (fact("Dropped", Some(count(broker.dropped))))
        }
    }
}
