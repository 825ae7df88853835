//! The queues and subscriptions that need attention: the worst of them on the overview, and all of
//! them on a page of their own.

use axum::Extension;
use ferrymq_router::manage::{
    Attention, BlockedReason, BrokerSnapshot, ListQuery, Manager, Page, ReadAllowance,
};
use maud::{Markup, html};

use crate::console::blocked_reasons::{Explanation, status_label};
use crate::console::extract::LoggedIn;
use crate::console::format::{clip, count};
use crate::console::layout::{HtmlPage, NavSection};
use crate::console::lists::{ListParams, ListTable};
use crate::console::queue_summary::QueueSummary;
use crate::console::urls::Link;
use crate::console::widgets::{cell, crumb, empty, heading, how_to_connect, oldest};
use crate::extract::QueryParams;

const TITLE: &str = "Needs a look";

/// The number of rows on the overview.
const SHOWN: usize = 7;

/// Renders the overview's card.
pub(super) async fn card(manager: &Manager, broker: &BrokerSnapshot) -> Markup {
    let attention = manager.attention(&ListQuery { limit: SHOWN, ..ListQuery::default() }).await;
    let tally = tally(&attention);
    let Page { items: rows, next, total } = rows(manager, attention).await;
    html! {
        section.card {
            div.toolbar { h2 { (TITLE) } (tally) }
            div #stuck data-live {
                @if broker.queues + broker.subscriptions == 0 {
                    (empty("Ready for a first message", how_to_connect("queue", "orders")))
                } @else if rows.is_empty() {
                    (nothing_stuck())
                } @else {
                    div.rows {
                        table { thead { tr { (columns()) } } tbody { @for row in &rows { (row) } } }
                    }
                }
                @if let Some(total) = next.and(total) {
                    p.remark.muted {
                        "These are the worst " (rows.len()) " of " (count(total)) ". "
                        a href=(Link::to("attention")) { "See all " (count(total)) }
                    }
                }
            }
        }
    }
}

pub(in crate::console) async fn page(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
) -> HtmlPage {
    let list = ListTable::new(&Link::to("attention"), params);
    let attention = manager.attention(&list.query).await;
    let content = html! {
        (heading(Some(crumb(NavSection::OVERVIEW)), TITLE, tally(&attention)))
        (list.show(&rows(&manager, attention).await, columns(), Markup::clone, nothing_stuck()))
    };
    HtmlPage::new(NavSection::OVERVIEW, TITLE, content).live()
}

/// Renders how many queues and subscriptions have each status.
fn tally(attention: &Attention) -> Markup {
    html! {
        div #tally .actions data-live {
            @for (status, number) in &attention.counts {
                @let (tone, name) = status_label(*status);
                (tone.badge(&format!("{name}: {}", count(*number))))
            }
        }
    }
}

fn nothing_stuck() -> Markup {
    empty("Nothing is stuck", html! { p { "A queue shows here when its messages stop moving." } })
}

fn columns() -> Markup {
    html! { th { "Name" } th { "Why" } th.number { "Messages" } th.number.minor { "Oldest" } }
}

async fn rows(manager: &Manager, attention: Attention) -> Page<Markup> {
    let Page { items, next, total } = attention.page;
    let (mut rows, allowance) = (Vec::new(), &mut ReadAllowance::default());
    for summary in items.into_iter().map(QueueSummary::from) {
        // The diagnosis fails only if the queue has just been deleted.
        let reasons = summary.blocked_reasons(manager, allowance).await.unwrap_or_default();
        let reason = (reasons.into_iter().map(|(_, reason)| reason))
            .find(|reason| !matches!(reason, BlockedReason::Scheduled(_)));
        rows.push(row(&summary, reason.map(|reason| Explanation::new(manager, reason))));
    }
    Page { items: rows, next, total }
}

fn row(summary: &QueueSummary, reason: Option<Explanation>) -> Markup {
    let (link, (_, status)) = (Link::queue(&summary.queue_ref), status_label(summary.status));
    html! {
        tr data-key=(link) {
            td.name { a href=(link) { (clip(&summary.name, 200)) } }
            td.why {
                (summary.status())
                @if let Some(reason) = reason.filter(|reason| reason.name != status) {
                    " " (reason.brief())
                }
            }
            (cell(&count(summary.figures.messages), false))
            (cell(&oldest(&summary.figures), true))
        }
    }
}
