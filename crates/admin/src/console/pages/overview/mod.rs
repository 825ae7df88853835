//! The overview page, with the broker's totals and everything that needs attention.

mod needs_a_look;
mod notices;

use axum::Extension;
use axum::extract::State;
use axum::response::{IntoResponse, Redirect, Response};
use ferrymq_router::manage::{BrokerSnapshot, HistorySpan};
use ferrymq_store::SubscriptionRecord;
use maud::{Markup, html};

pub(in crate::console) use self::needs_a_look::page as attention;
use crate::console::chart::charts;
use crate::console::extract::LoggedIn;
use crate::console::format::{age, count, plural, size};
use crate::console::layout::{HtmlPage, NavSection};
use crate::console::urls::Link;
use crate::console::widgets::{fact, heading, meter, oldest, tile};
use crate::context::Context;
use crate::error::Error;

pub(in crate::console) async fn show(
    Extension(manager): LoggedIn,
    State(context): State<Context>,
) -> Result<Response, Error> {
    if !manager.user().is_admin() {
        return Ok(Redirect::to(&NavSection::QUEUES.link().to_string()).into_response());
    }
    let (broker, quotas) = (manager.overview().await?, manager.all_quotas()?);
    let history = manager.history(None, HistorySpan::Hour).await?;
    let about = html! { span.muted { "Version " (broker.version) ", up " (age(broker.started)) } };
    let content = html! {
        (heading(None, "Overview", about))
        div #shortage .stack data-live { (notices::all(&manager, &context, &broker, &quotas)?) }
        (totals(&broker, manager.waiting_dead_letters().await))
        div.pair.uneven {
            (needs_a_look::card(&manager, &broker).await)
            section.card {
                div.toolbar { h2 { "Resources" } }
                (resources(&broker, quotas.len()))
            }
        }
        (charts(&history, &broker.figures, Some(broker.published_rate)))
    };
    Ok(HtmlPage::new(NavSection::OVERVIEW, "Overview", content).live().into_response())
}

/// Renders the tiles. Unlike the broker's own figure, `dead_letters` covers every queue on the page
/// that its tile links to, whatever the queue's name.
fn totals(broker: &BrokerSnapshot, dead_letters: usize) -> Markup {
    let figures = &broker.figures;
    let link = |section: NavSection, number| html! { a href=(section.link()) { (count(number)) } };
    let since_start = count(figures.counts.dead_lettered) + " since start";
    html! {
        dl #figures .card.tiles data-live {
            (tile("Messages", count(figures.messages), size(figures.bytes)))
            (tile("Unacked", count(figures.unacknowledged),
                count(figures.delayed) + " delayed"))
            (tile("Dead letters", link(NavSection::DEAD_LETTERS, dead_letters), since_start))
            (tile("Queues", link(NavSection::QUEUES, broker.queues),
                format!("oldest {}", oldest(figures))))
            (tile("Topics", link(NavSection::TOPICS, broker.topics),
                plural(broker.subscriptions, "subscription")))
            (tile("Connections", link(NavSection::CONNECTIONS, broker.connections),
                plural(figures.consumers, "consumer")))
        }
    }
}

/// Renders the use of memory and disk, and the counts that have no tile. A feature that is not in use
/// has no line.
fn resources(broker: &BrokerSnapshot, users_with_quotas: usize) -> Markup {
    let (storage, counts) = (broker.storage.as_ref(), broker.figures.counts);
    let budget = |name, used, limit| fact(name, Some(meter(name, used, limit, size)));
    let linked = |name, link: Link, number: usize, noun| {
        fact(name, (number > 0).then(|| html! { a href=(link) { (plural(number, noun)) } }))
    };
    let sync = storage.and_then(|storage| storage.sync_latency_ms);
    let journal =
        storage.map_or("None: all is in memory".into(), |storage| size(storage.journal_bytes));
    let retained = NavSection::SUBSCRIPTIONS
        .link()
        .with("search", format!("::{}", SubscriptionRecord::RETENTION_NAME));
    html! {
        dl #resources .facts data-live {
            (budget("Memory", broker.memory_used, broker.memory_limit))
            (budget("Metadata", broker.metadata_used, broker.metadata_limit))
            (fact("Journal", Some(journal)))
            (fact("Overflow", storage.map(|storage| size(storage.scratch_bytes))))
            (fact("Sync", sync.map(|millis| format!("{millis:.2} ms"))))
            (linked("Quotas", Link::to("quotas"), users_with_quotas, "user"))
            (linked("Retained", retained, broker.retained, "message"))
            (linked("Scheduled", NavSection::SCHEDULES.link(), broker.schedules, "schedule"))
            (linked("In doubt", NavSection::TRANSACTIONS.link(), broker.in_doubt, "transaction"))
            (fact("Refused", Some(count(broker.refused))))
            (fact("Redelivered", Some(count(counts.redelivered))))
            (fact("Expired", Some(count(counts.expired))))
            (fact("Duplicates", Some(count(broker.duplicates))))
            (fact("Dropped", Some(count(broker.dropped + counts.overflow_dropped))))
        }
    }
}
