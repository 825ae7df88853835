//! The pages that list queues, topics and subscriptions, and the page of one topic.

use axum::Extension;
use ferrymq_auth::Permission;
use ferrymq_jms::{Destination, Kind};
use ferrymq_router::manage::{Figures, Page, Sort, SubscriptionSnapshot, TopicSnapshot};
use maud::{Markup, html};

use crate::console::extract::LoggedIn;
use crate::console::format::{clip, compact, count};
use crate::console::layout::{HtmlPage, NavSection, PageResult};
use crate::console::lists::{ListParams, ListTable};
use crate::console::queue_summary::QueueSummary;
use crate::console::urls::Link;
use crate::console::widgets::{
    button, cell, crumb, empty, heading, how_to_connect, oldest, tile, tiles,
};
use crate::extract::{NameParam, QueryParams};

pub(in crate::console) async fn queues(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
) -> HtmlPage {
    let list = ListTable::new(&NavSection::QUEUES.link(), params).sortable();
    let page = manager.queues(&list.query).await;
    let when_empty = html! {
        p { "A queue is made when a client first sends to it, or consumes from it." }
        (how_to_connect("queue", "orders"))
    };
    let actions = html! {
        @if manager.user().has_on_any_name(Permission::Manage) {
            (button(&Link::to("create"), "", "New queue", &[]))
        }
    };
    let content = html! {
        (heading(None, "Queues", actions))
        (list.show(&page, queue_columns(&list), |queue| row(&list, &queue.clone().into()),
            empty("No queues yet", when_empty)))
    };
    HtmlPage::new(NavSection::QUEUES, "Queues", content).live()
}

pub(in crate::console) async fn topics(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
) -> HtmlPage {
    let list = ListTable::new(&NavSection::TOPICS.link(), params).sortable();
    let page = manager.topics(&list.query).await;
    let row = |topic: &TopicSnapshot| {
        let link = Link::topic(&topic.name);
        html! {
            tr data-key=(link) {
                td.name { a href=(link) { (clip(&topic.name, 200)) } }
                td.minor { (count(topic.subscriptions)) }
                (cells(&list, &topic.figures))
                (cell(&published_rate(topic), true))
                (cell(&compact(topic.figures.rates.delivered), is_minor(&list, Sort::Rate)))
            }
        }
    };
    let columns = html! {
        (columns(&list, "Subscriptions"))
        th.number.minor { "Published/s" }
        (sorted_column(&list, "Delivered/s", Sort::Rate))
    };
    let when_empty = html! {
        p { "A topic shows here while it has a subscription." } (how_to_connect("topic", "prices"))
    };
    let content = html! {
        (heading(None, "Topics", html! {}))
        (list.show(&page, columns, row, empty("No topics yet", when_empty)))
    };
    HtmlPage::new(NavSection::TOPICS, "Topics", content).live()
}

pub(in crate::console) async fn subscriptions(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
) -> HtmlPage {
    let list = ListTable::new(&NavSection::SUBSCRIPTIONS.link(), params).sortable();
    let page = manager.subscriptions(&list.query).await;
    let content = html! {
        (heading(None, "Subscriptions", html! {}))
        (subscription_list(&list, &page, "prices"))
    };
    HtmlPage::new(NavSection::SUBSCRIPTIONS, "Subscriptions", content).live()
}

pub(in crate::console) async fn topic(
    Extension(manager): LoggedIn,
    QueryParams(NameParam { name }): QueryParams<NameParam>,
    QueryParams(params): QueryParams<ListParams>,
) -> PageResult {
    let (topic, list) =
        (manager.topic(&name).await?, ListTable::new(&Link::topic(&name), params).sortable());
    let page = manager.subscriptions_on(&name, &list.query).await?;
    let destination = Destination::new(Kind::Topic, name.as_str());
    let may = |permission| manager.user().check(permission, &destination).is_ok();
    let actions = html! {
        @if may(Permission::Send) && !destination.is_pattern() {
            a.button href=(Link::send(Kind::Topic, &name)) { "Send" }
        }
        @if may(Permission::Manage) && !topic.temporary {
            (button(&Link::to("create").with("topic", &name), "", "New subscription", &[]))
        }
    };
    let delivered = compact(topic.figures.rates.delivered) + "/s delivered";
    let content = html! {
        (heading(Some(crumb(NavSection::TOPICS)), clip(&name, 2000), actions))
        (tiles(&topic.figures, tile("Published", published_rate(&topic) + "/s", delivered)))
        (subscription_list(&list, &page, &name))
    };
    Ok(HtmlPage::new(NavSection::TOPICS, &name, content).live())
}

fn subscription_list(list: &ListTable, page: &Page<SubscriptionSnapshot>, topic: &str) -> Markup {
    let when_empty = html! {
        p { "A message to a topic is kept only for the subscriptions that exist at the time." }
        (how_to_connect("topic", topic))
    };
    let when_empty = empty("No subscriptions yet", when_empty);
    list.show(
        page,
        queue_columns(list),
        |subscription| row(list, &subscription.clone().into()),
        when_empty,
    )
}

/// Formats the rate at which a topic is published to. The rate is only a lower limit if selectors or
/// wildcards may hide some of the messages.
fn published_rate(topic: &TopicSnapshot) -> String {
    let rate = compact(topic.published_rate);
    if topic.published_rate_exact { rate } else { format!("≥ {rate}") }
}

/// Returns whether a phone hides the column that sorts by `sort`. Besides the number of messages, it
/// has room for the column that the list is sorted by, or else for the age.
fn is_minor(list: &ListTable, sort: Sort) -> bool {
    match list.query.sort {
        Sort::Name | Sort::Depth => sort != Sort::Age,
        current => sort != current,
    }
}

fn sorted_column(list: &ListTable, name: &str, sort: Sort) -> Markup {
    list.column(name, sort, if is_minor(list, sort) { "number minor" } else { "number" })
}

/// Renders the headings that all lists of destinations begin with.
fn columns(list: &ListTable, second: &str) -> Markup {
    html! {
        (list.column("Name", Sort::Name, ""))
        th.minor { (second) }
        (list.column("Messages", Sort::Depth, "number"))
        th.number.minor { "Unacked" }
        th.number.minor { "Delayed" }
        (sorted_column(list, "Oldest", Sort::Age))
        (sorted_column(list, "Consumers", Sort::Consumers))
    }
}

fn queue_columns(list: &ListTable) -> Markup {
    html! {
        (columns(list, "Status"))
        (sorted_column(list, "In/s", Sort::Rate))
        th.number.minor { "Acked/s" }
    }
}

fn row(list: &ListTable, summary: &QueueSummary) -> Markup {
    let (link, rates) = (Link::queue(&summary.queue_ref), summary.figures.rates);
    html! {
        tr data-key=(link) {
            td.name {
                a href=(link) { (clip(&summary.name, 200)) } (summary.tags())
                div.phone { (summary.status()) }
            }
            td.minor { (summary.status()) }
            (cells(list, &summary.figures))
            (cell(&compact(rates.enqueued), is_minor(list, Sort::Rate)))
            (cell(&compact(rates.acknowledged), true))
        }
    }
}

fn cells(list: &ListTable, figures: &Figures) -> Markup {
    html! {
        (cell(&count(figures.messages), false))
        (cell(&count(figures.unacknowledged), true))
        (cell(&count(figures.delayed), true))
        (cell(&oldest(figures), is_minor(list, Sort::Age)))
        (cell(&count(figures.consumers), is_minor(list, Sort::Consumers)))
    }
}
