//! The page of one queue or subscription: its figures, why its messages are waiting, its consumers
//! and its messages.

use axum::Extension;
use ferrymq_jms::{Kind, Refusal};
use ferrymq_router::manage::{
    HistorySpan, ListQuery, Manager, QueueRef, QueueStatus, ReadAllowance,
};
use maud::{Markup, html};

use crate::console::blocked_reasons::Explanation;
use crate::console::chart::charts;
use crate::console::consumer_table::{consumer_columns, consumer_row};
use crate::console::extract::{LoggedIn, QueueParam};
use crate::console::format::{compact, count, keyword};
use crate::console::layout::{HtmlPage, PageResult};
use crate::console::message_browser::{BrowseParams, MessageBrowser};
use crate::console::queue_summary::{Permissions, QueueSummary};
use crate::console::settings::settings_card;
use crate::console::urls::{Link, Verb};
use crate::console::widgets::{button, code, heading, tile, tiles};
use crate::extract::QueryParams;

const CONSUMERS_SHOWN: usize = 8;

pub(in crate::console) async fn show(
    Extension(manager): LoggedIn,
    QueueParam(queue_ref): QueueParam,
    QueryParams(filter): QueryParams<BrowseParams>,
) -> PageResult {
    let is_age_known = manager.check_arrivals(&queue_ref).await?;
    let summary = QueueSummary::find(&manager, queue_ref).await?;
    let history = manager.history(Some(&summary.queue_ref), HistorySpan::Hour).await?;
    let figures = &summary.figures;
    let rate = compact(figures.rates.enqueued) + "/s now";
    let allowed = summary.allowed(&manager).await;
    let browser = MessageBrowser::new(&manager, &summary, allowed, filter);
    let subscription = summary.subscription.as_ref();
    let title = html! {
        (summary.name) " " span #status data-live { (summary.status()) (summary.tags()) }
    };
    let content = html! {
        (heading(Some(summary.crumbs()), title, actions(&summary, allowed)))
        @if let Some(selector) = subscription.and_then(|found| found.selector.as_ref()) {
            p.muted { "It collects only messages that match " (code(selector)) }
        }
        @if summary.is_retention() {
            p.muted {
                "The topic's policy keeps these messages for new subscribers that ask for a replay. "
                "Nobody consumes them here."
            }
        }
        (tiles(figures, tile("Received", count(figures.counts.enqueued), rate)))
        div #cautions .stack data-live {
            @if summary.status == QueueStatus::Full {
                p.callout.bad {
                    b { "It is full, and refuses sends. " } a href="#settings" { "See its limits." }
                }
            }
            @if !is_age_known {
                p.muted {
                    "The messages from before the restart are still being read. "
                    "One that was moved here may be older than shown."
                }
            }
        }
        (diagnosis(&manager, &summary, allowed).await?)
        (browser.show().await?)
        (consumers(&manager, &summary).await?)
        (settings_card(&manager.settings_in_force(&summary.queue_ref).await?))
        (charts(&history, figures, None))
    };
    Ok(HtmlPage::new(summary.section(), &summary.name, content).live_from(&browser.poll()))
}

fn actions(summary: &QueueSummary, allowed: Permissions) -> Markup {
    let act = |verb: Verb, class, label| button(&verb.link(&summary.queue_ref), class, label, &[]);
    html! {
        @if allowed.manage && summary.holds_dead_letters && summary.figures.messages > 0 {
            // The key stops the script from reusing this element, with its focus, for the next
            // button when this one disappears.
            div data-key="replay" {
                @let link = Verb::Replay.link(&summary.queue_ref);
                (button(&link, "primary", "Replay all", &[("scope", "all")]))
            }
        }
        @if let QueueRef::Queue(name) = &summary.queue_ref
            && allowed.send && !summary.holds_dead_letters {
            a.button href=(Link::send(Kind::Queue, name)) { "Send" }
        }
        @if allowed.manage {
            @if summary.paused { (act(Verb::Resume, "primary", "Resume")) }
            @else { (act(Verb::Pause, "", "Pause")) }
            (act(Verb::Purge, "danger", "Purge"))
            @if !summary.is_temporary && !summary.is_declared {
                (act(Verb::Destroy, "danger", "Delete"))
            }
        }
    }
}

/// Renders a line for each state that has messages, with the reason why the first of them is
/// waiting.
async fn diagnosis(
    manager: &Manager,
    summary: &QueueSummary,
    allowed: Permissions,
) -> Result<Markup, Refusal> {
    let reasons = summary.blocked_reasons(manager, &mut ReadAllowance::default()).await?;
    Ok(html! {
        div #diagnosis data-live {
            @if !reasons.is_empty() {
                section.card {
                    div.toolbar {
                        h2 { "Why messages wait" } span.muted { "Judged by the first of each kind" }
                    }
                    @for (stage, blocked_reason) in reasons {
                        @let reason = Explanation::new(manager, blocked_reason);
                        @let link = Link::queue(&summary.queue_ref).with("state", keyword(stage));
                        div.finding data-key=(keyword(stage)) {
                            a href=[allowed.consume.then_some(link)] {
                                b { (count(summary.count(stage))) } " " (keyword(stage))
                            }
                            span { (reason.brief()) }
                            span { (reason.advice) }
                        }
                    }
                }
            }
        }
    })
}

async fn consumers(manager: &Manager, summary: &QueueSummary) -> Result<Markup, Refusal> {
    let first = ListQuery { limit: CONSUMERS_SHOWN, ..ListQuery::default() };
    let page = manager.consumers(Some(&summary.queue_ref), &first).await?;
    Ok(html! {
        div #consumers data-live {
            @if !page.items.is_empty() {
                section.card {
                    div.toolbar {
                        h2 { "Consumers" }
                        @if let Some(total) = page.next.and(page.total) {
                            a href=(Link::about("consumers", &summary.queue_ref)) {
                                "All " (count(total))
                            }
                        }
                    }
                    div.rows {
                        table {
                            thead { tr { (consumer_columns(false)) } }
                            tbody {
                                @for consumer in &page.items {
                                    (consumer_row(manager, consumer, false))
                                }
                            }
                        }
                    }
                }
            }
        }
    })
}
