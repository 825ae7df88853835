//! The pages that list queues, topics and subscriptions, and the page of one topic.

use axum::Extension;
use ferrymq_auth::Permission;
use ferrymq_jms::{Destination, Kind};
use ferrymq_router::manage::{Figures, Page, Sort, SubscriptionSnapshot, TopicSnapshot};
use maud::{Markup, html};

use crate::console::extract::LoggedIn;
use crate::console::format::{clip, count};
use crate::console::layout::{HtmlPage, NavSection, PageResult};
use crate::console::lists::{ListParams, ListTable};
use crate::console::queue_summary::QueueSummary;
use crate::console::urls::Link;
use crate::console::widgets::{
    button, cell, crumb, empty, heading, how_to_connect, oldest, rate_cell, tiles,
};
use crate::extract::{NameParam, QueryParams};

pub(in crate::console) async fn queues(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
) -> HtmlPage {
    let list = ListTable::new(&NavSection::QUEUES.link(), params);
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
        (list.show(&page, columns(&list, "Status"), |queue| row(&queue.clone().into()),
            empty("No queues yet", when_empty)))
    };
    HtmlPage::new(NavSection::QUEUES, "Queues", content).live()
}

pub(in crate::console) async fn topics(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
) -> HtmlPage {
    let list = ListTable::new(&NavSection::TOPICS.link(), params);
    let page = manager.topics(&list.query).await;
    let row = |topic: &TopicSnapshot| {
        let link = Link::topic(&topic.name);
        html! {
            tr data-key=(link) {
                td.name { a href=(link) { (clip(&topic.name, 200)) } }
                td { (count(topic.subscriptions)) }
                (cells(&topic.figures))
            }
        }
    };
    let when_empty = html! {
        p { "A topic shows here while it has a subscription." } (how_to_connect("topic", "prices"))
    };
    let content = html! {
        (heading(None, "Topics", html! {}))
        (list.show(&page, columns(&list, "Subscriptions"), row, empty("No topics yet", when_empty)))
    };
    HtmlPage::new(NavSection::TOPICS, "Topics", content).live()
}

pub(in crate::console) async fn subscriptions(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
) -> HtmlPage {
    let list = ListTable::new(&NavSection::SUBSCRIPTIONS.link(), params);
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
    let (topic, list) = (manager.topic(&name).await?, ListTable::new(&Link::topic(&name), params));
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
    let content = html! {
        (heading(Some(crumb(NavSection::TOPICS)), clip(&name, 2000), actions))
        (tiles(&topic.figures))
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
        columns(list, "Status"),
        |subscription| row(&subscription.clone().into()),
        when_empty,
    )
}

fn columns(list: &ListTable, second: &str) -> Markup {
    html! {
        (list.column("Name", Sort::Name, ""))
        th { (second) }
        (list.column("Messages", Sort::Depth, "number"))
        th.number.minor { "Unacked" }
        th.number.minor { "Delayed" }
        (list.column("Oldest", Sort::Age, "number minor"))
        (list.column("Consumers", Sort::Consumers, "number minor"))
        (list.column("In/s", Sort::Rate, "number minor"))
        th.number.minor { "Acked/s" }
    }
}

fn row(summary: &QueueSummary) -> Markup {
    let link = Link::queue(&summary.queue_ref);
    html! {
        tr data-key=(link) {
            td.name { a href=(link) { (clip(&summary.name, 200)) } (summary.tags()) }
            td { (summary.status()) }
            (cells(&summary.figures))
        }
    }
}

fn cells(figures: &Figures) -> Markup {
    html! {
        (cell(&count(figures.messages), false))
        (cell(&count(figures.unacknowledged), true))
        (cell(&count(figures.delayed), true))
        (cell(&oldest(figures), true))
        (cell(&count(figures.consumers), true))
        (rate_cell(figures.rates.enqueued))
        (rate_cell(figures.rates.acknowledged))
    }
}
