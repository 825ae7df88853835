//! The page of dead letters. They are counted by origin and reason, so that one click replays all
//! messages that failed for the same cause.

use axum::Extension;
use ferrymq_auth::Permission;
use ferrymq_router::manage::{DeadLetterQueues, Manager, QueueRef, ReasonCounts, ReasonGroup};
use futures_util::future::join_all;
use maud::{Markup, html};
use serde::Deserialize;

use crate::console::blocked_reasons::cause;
use crate::console::extract::LoggedIn;
use crate::console::format::{age, clip, count, plural, sentence};
use crate::console::job_progress::{WAIT, progress_bar, queue_jobs};
use crate::console::layout::{HtmlPage, NavSection, PageResult};
use crate::console::lists::{ListParams, ListTable};
use crate::console::message_content::origin;
use crate::console::queue_summary::QueueSummary;
use crate::console::urls::{Link, Verb};
use crate::console::widgets::{button, cell, code, crumb, empty, heading, oldest};
use crate::dead_letter_origins::OriginSubscriptions;
use crate::extract::QueryParams;

/// The number of queues on one page.
const QUEUES: usize = 10;
/// The number of reasons that are shown for each of those queues. A link leads to the others.
const REASONS_SHOWN: usize = 10;
/// The number of queues that the notice of a missing permission names.
const FORBIDDEN_SHOWN: usize = 5;

/// The form field that makes an action return to this page.
const BACK: (&str, &str) = ("back", "dead-letters");
/// The form field that makes an action start without a question.
const CONFIRMED: (&str, &str) = ("confirmed", "yes");

#[derive(Deserialize)]
pub(in crate::console) struct OneQueue {
    /// The queue to show alone, with all its reasons.
    name: Option<String>,
}

/// The card of one queue.
struct Card<'a> {
    manager: &'a Manager,
    summary: QueueSummary,
    may_replay: bool,
}

pub(in crate::console) async fn show(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
    QueryParams(OneQueue { name }): QueryParams<OneQueue>,
) -> PageResult {
    let content = match name {
        Some(name) => {
            let summary = QueueSummary::find(&manager, QueueRef::Queue(name)).await?;
            html! {
                (heading(Some(crumb(NavSection::DEAD_LETTERS)), "All reasons", html! {}))
                div #letters .stack data-live { (card(&manager, summary, usize::MAX).await) }
            }
        }
        None => all_queues(&manager, params).await,
    };
    Ok(HtmlPage::new(NavSection::DEAD_LETTERS, "Dead letters", content).live())
}

async fn all_queues(manager: &Manager, params: ListParams) -> Markup {
    let mut list = ListTable::new(&NavSection::DEAD_LETTERS.link(), params);
    list.query.limit = QUEUES;
    let DeadLetterQueues { page, forbidden } = manager.queues_with_dead_letters(&list.query).await;
    let cards = page.items.iter().map(|queue| card(manager, queue.clone().into(), REASONS_SHOWN));
    let cards = join_all(cards).await;
    let title = match manager.user().is_monitor() {
        true => "No dead letters",
        false => "No dead letters in the queues that you may see",
    };
    let advice = html! {
        p { "A message that is rejected, fails too often or expires waits here with the reason." }
    };
    html! {
        (heading(None, "Dead letters", html! {}))
        div.toolbar.bare { (list.search()) (list.pager(&page)) }
        div #letters .stack data-live {
            @if !forbidden.is_empty() {
                (missing_permission(&forbidden))
            } @else if cards.is_empty() {
                section.card { (list.empty_state(empty(title, advice))) }
            }
            @for card in cards { (card) }
        }
    }
}

fn missing_permission(queues: &[String]) -> Markup {
    html! {
        p #forbidden .callout.warning {
            "Dead letters wait in "
            @for (index, name) in queues.iter().take(FORBIDDEN_SHOWN).enumerate() {
                @if index > 0 { ", " }
                (code(name))
            }
            @if queues.len() > FORBIDDEN_SHOWN {
                " and " (plural(queues.len() - FORBIDDEN_SHOWN, "other queue"))
            }
            ". You need the consume permission there to see them, and the manage permission to "
            "replay them."
        }
    }
}

/// Renders the card of a queue, with at most `limit` of its reasons.
async fn card(manager: &Manager, summary: QueueSummary, limit: usize) -> Markup {
    let may_replay = manager.may(Permission::Manage, &summary.queue_ref).await;
    let card = Card { manager, summary, may_replay };
    let QueueSummary { queue_ref, name, figures, .. } = &card.summary;
    html! {
        section.card data-key=(Link::queue(queue_ref)) {
            div.toolbar {
                div.grow {
                    h2 { a href=(Link::queue(queue_ref)) { (clip(name, 200)) } } " "
                    span.muted {
                        (plural(figures.messages, "letter")) ", oldest " (oldest(figures))
                    }
                }
                @if may_replay {
                    (button(&Verb::Replay.link(queue_ref), "", "Replay all",
                        &[("scope", "all"), BACK]))
                } @else {
                    span.muted { "Replaying takes the manage permission on this queue." }
                }
            }
            (queue_jobs(manager, queue_ref, &[BACK]))
            @match manager.reasons(queue_ref, WAIT).await {
                Ok(counts) => { (status(&counts)) (card.table(&counts, limit).await) }
                Err(refusal) => p.muted.remark { (sentence(&refusal.reason)) },
            }
        }
    }
}

/// Renders the notice that the counts are incomplete or out of date, if they are.
fn status(counts: &ReasonCounts) -> Markup {
    let state = match counts.counted {
        Some(counted) => {
            format!("The queue has changed since these counts of {} ago.", age(counted))
        }
        None => "These counts cover only the first letters.".into(),
    };
    html! {
        @if !counts.is_current {
            div.progress.counting data-key="counting" {
                @if let Some((examined, total)) = counts.progress {
                    @let percent = 100 * examined / total.max(1);
                    (progress_bar(format!("Still counting: {percent}%. {state}"), examined, total))
                } @else {
                    span { (state) }
                }
                @if let Some(failure) = &counts.failure { span { (sentence(failure)) } }
            }
        }
    }
}

impl Card<'_> {
    async fn table(&self, counts: &ReasonCounts, limit: usize) -> Markup {
        let (shown, rest) = counts.groups.split_at(limit.min(counts.groups.len()));
        let subscriptions = OriginSubscriptions::of_groups(self.manager, shown).await;
        let unlisted = counts.others + rest.iter().map(|group| group.letters).sum::<usize>();
        let queue_ref = &self.summary.queue_ref;
        html! {
            div.rows data-key="reasons" hidden[shown.is_empty()] {
                table.letters {
                    thead {
                        tr {
                            th { "Reason" } th.count { "Letters" } th.number.minor { "Oldest" }
                            th.act aria-label="Replay" {}
                        }
                    }
                    tbody {
                        @for group in shown { (self.row(group, counts.is_current, &subscriptions)) }
                    }
                }
            }
            @if !rest.is_empty() {
                p.remark {
                    a href=(Link::about("dead-letters", queue_ref)) {
                        (plural(unlisted, "more letter")) " with "
                        @if counts.others > 0 { "more than " }
                        (plural(rest.len(), "other reason"))
                    }
                }
            } @else if unlisted > 0 {
                p.remark {
                    "The list is cut at " (count(shown.len())) " reasons, and leaves out "
                    (plural(unlisted, "letter")) ". "
                    a href=(Link::queue(queue_ref)) { "Search the queue" } " to find those."
                }
            }
        }
    }

    fn row(
        &self,
        group: &ReasonGroup,
        is_current: bool,
        subscriptions: &OriginSubscriptions,
    ) -> Markup {
        let (queue_ref, letters) = (&self.summary.queue_ref, count(group.letters));
        let label = if is_current { format!("Replay {letters}") } else { "Replay".into() };
        html! {
            tr data-key=(group.id) {
                td.why {
                    @match &group.cause {
                        Some(common) => {
                            (cause(if group.varies { &common.pattern } else { &common.reason }))
                            @if group.varies {
                                small { "such as “" (clip(&common.reason, 300)) "”" }
                            }
                            @let address = common.origin.to_string();
                            small.origin {
                                "from " (origin(&address, common.subscription, subscriptions))
                            }
                        }
                        None => span.muted { "Sent here directly, with nowhere to go back to" },
                    }
                }
                td.count { a href=(Link::queue(queue_ref).with("group", group.id)) { (letters) } }
                (cell(&age(group.oldest_arrived), true))
                td.act {
                    @if self.may_replay && group.cause.is_some() {
                        @let action = Verb::Replay.link(queue_ref).with("group", group.id);
                        (button(&action, "small", &label, &[("scope", "all"), CONFIRMED, BACK]))
                    }
                }
            }
        }
    }
}
