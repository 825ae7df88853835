//! The page that shows how much of their quotas the users have used.

use axum::Extension;
use ferrymq_router::manage::{QuotaSnapshot, QuotaUse};
use maud::{Markup, html};

use crate::console::extract::LoggedIn;
use crate::console::format::{clip, count, size};
use crate::console::layout::{HtmlPage, NavSection, PageResult};
use crate::console::lists::{ListParams, ListTable};
use crate::console::urls::Link;
use crate::console::widgets::{code, crumb, empty, heading, meter};
use crate::extract::QueryParams;

pub(in crate::console) async fn show(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
) -> PageResult {
    let list = ListTable::new(&Link::to("quotas"), params);
    let page = manager.quotas(&list.query)?;
    let columns =
        html! { th { "User" } th { "Connections" } th { "Destinations" } th { "Stored" } };
    let advice = html! {
        p { "A user with a table under " (code("[quotas]")) " shows here after first connecting." }
    };
    let content = html! {
        (heading(Some(crumb(NavSection::OVERVIEW)), "Quotas", html! {}))
        (list.show(&page, columns, row, empty("No quota is in use", advice)))
    };
    Ok(HtmlPage::new(NavSection::OVERVIEW, "Quotas", content).live())
}

fn row(quota: &QuotaSnapshot) -> Markup {
    let amount = |name, amount: Option<QuotaUse>, format: fn(usize) -> String| {
        html! {
            @match amount {
                Some(QuotaUse { used, limit }) => td.quota { (meter(name, used, limit, format)) },
                None => td.quota.zero { "No limit" },
            }
        }
    };
    html! {
        tr data-key=(quota.user) {
            td { (clip(&quota.user, 100)) }
            (amount("Connections", quota.connections, count))
            (amount("Destinations", quota.destinations, count))
            (amount("Storage", quota.stored, size))
        }
    }
}
