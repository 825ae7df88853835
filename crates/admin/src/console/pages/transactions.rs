//! The page that lists the XA branches that are in doubt, and its buttons.

use axum::Extension;
use ferrymq_jms::{BranchStep, Xid};
use ferrymq_router::manage::BranchSnapshot;
use maud::{Markup, html};
use serde::Deserialize;

use crate::console::extract::{FormBody, LoggedIn};
use crate::console::format::{clip, count, date_time, relative};
use crate::console::forms::{Dialog, FormFields, success_page};
use crate::console::layout::{HtmlPage, NavSection, PageResult};
use crate::console::lists::{ListParams, ListTable};
use crate::console::urls::Link;
use crate::console::widgets::{Tone, button, cell, empty, heading};
use crate::extract::QueryParams;

#[derive(Deserialize)]
pub(in crate::console) struct EndParams {
    name: String,
    verb: Ending,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Ending {
    Commit,
    Rollback,
    Forget,
}

pub(in crate::console) async fn show(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
) -> PageResult {
    let table = ListTable::new(&NavSection::TRANSACTIONS.link(), params);
    let page = manager.branches(&table.query)?;
    let columns = html! {
        th { "XA branch" } th { "State" } th.number.minor { "Sends" }
        th.number.minor { "Acknowledges" } th.minor { "User" } th {}
    };
    let advice = html! {
        p { "An XA branch is listed from when it is prepared until its transaction manager ends it." }
    };
    let content = html! {
        (heading(None, "Transactions", html! {}))
        (table.show(&page, columns, row, empty("No transaction is in doubt", advice)))
    };
    Ok(HtmlPage::new(NavSection::TRANSACTIONS, "Transactions", content).live())
}

fn row(branch: &BranchSnapshot) -> Markup {
    let end = |verb, label| {
        let link = Link::to("end-transaction").with("name", &branch.xid).with("verb", verb);
        button(&link, "danger", label, &[])
    };
    html! {
        tr data-key=(branch.xid) {
            td.name { (branch.xid) }
            td title=(date_time(branch.prepared)) {
                (match branch.heuristic_commit {
                    None => Tone::Warning.badge("In doubt"),
                    Some(true) => Tone::Quiet.badge("Committed by an operator"),
                    Some(false) => Tone::Quiet.badge("Rolled back by an operator"),
                })
                br; span.muted { "prepared " (relative(branch.prepared)) }
            }
            (cell(&count(branch.sends), true))
            (cell(&count(branch.acknowledgements), true))
            td.minor { (clip(branch.user.as_deref().unwrap_or("–"), 100)) }
            td {
                div.actions {
                    @if branch.heuristic_commit.is_none() {
                        (end("commit", "Commit")) (end("rollback", "Roll back"))
                    } @else {
                        (end("forget", "Forget"))
                    }
                }
            }
        }
    }
}

/// Commits, rolls back or forgets a branch, once that is confirmed.
pub(in crate::console) async fn end(
    Extension(manager): LoggedIn,
    QueryParams(EndParams { name, verb }): QueryParams<EndParams>,
    FormBody(fields): FormBody<FormFields>,
) -> PageResult {
    const RISK: &str = "Do this only if you know that the rest of the transaction had the same \
        outcome. If its transaction manager decides otherwise, it is told of the mismatch.";
    let (step, label, done, detail) = match verb {
        Ending::Commit => (BranchStep::Commit, "Commit", "Committed", RISK),
        Ending::Rollback => (BranchStep::Rollback, "Roll back", "Rolled back", RISK),
        Ending::Forget => (
            BranchStep::Forget,
            "Forget",
            "Forgot",
            "Its transaction manager can then no longer learn how it ended.",
        ),
    };
    let (xid, back): (Xid, _) = (name.parse()?, NavSection::TRANSACTIONS.link());
    let what = format!("the XA branch {}", clip(&manager.branch(&xid)?.xid, 80));
    if !fields.is_confirmed() {
        return Ok(Dialog::destructive(label, &what, detail).render(&fields, &back));
    }
    manager.end_branch(&xid, step).await?;
    Ok(success_page(&format!("{done} {what}."), &back))
}
