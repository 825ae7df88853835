//! The lists of queues, topics and subscriptions, and the page of one topic.

use axum::Extension;
use ferrymq_jms::{Destination, Kind};
use maud::{Markup, html};

use crate::console::layout::{Screen, Section};
use crate::console::lists::{List, Wanted};
use crate::console::pages::queue::Source;
use crate::console::urls::Link;
use crate::console::widgets::{
    button, cell, crumb, empty, heading, how_to_connect, oldest, rate_cell, tiles,
};
use crate::console::words::{clip, count};
use crate::console::{Answer, Viewer};
use crate::extract::{Name, Params};
use ferrymq_auth::Permission;
use ferrymq_router::manage::{Figures, Page, Sort, SubscriptionView, TopicView};

pub(crate) async fn queues(Extension(manager): Viewer, Params(wanted): Params<Wanted>) -> Screen {
    let list = List::new(&Section::QUEUES.link(), wanted);
    let page = manager.queues(&list.listing).await;
    let nothing = html! {
        p { "A queue is made when a client first sends to it, or consumes from it." }
        (how_to_connect("queue", "orders"))
    };
    let actions = html! {
        @if manager.user().has_somewhere(Permission::Manage) {
            (button(&Link::to("create"), "", "New queue", &[]))
        }
    };
    let content = html! {
        (heading(None, "Queues", actions))
        (list.show(&page, columns(&list, "Status"), |it| row(&it.clone().into()),
            empty("No queues yet", nothing)))
    };
    Screen::new(Section::QUEUES, "Queues", content).live()
}

pub(crate) async fn topics(Extension(manager): Viewer, Params(wanted): Params<Wanted>) -> Screen {
    let list = List::new(&Section::TOPICS.link(), wanted);
    let page = manager.topics(&list.listing).await;
    let row = |topic: &TopicView| {
        let link = Link::topic(&topic.name);
        html! {
            tr data-key=(link) {
                td.name { a href=(link) { (clip(&topic.name, 200)) } }
                td { (count(topic.subscriptions)) }
                (cells(&topic.figures))
            }
        }
    };
    let nothing = html! {
        p { "A topic shows here while it has a subscription." } (how_to_connect("topic", "prices"))
    };
    let content = html! {
        (heading(None, "Topics", html! {}))
        (list.show(&page, columns(&list, "Subscriptions"), row, empty("No topics yet", nothing)))
    };
    Screen::new(Section::TOPICS, "Topics", content).live()
}

pub(crate) async fn subscriptions(
    Extension(manager): Viewer,
    Params(wanted): Params<Wanted>,
) -> Screen {
    let list = List::new(&Section::SUBSCRIPTIONS.link(), wanted);
    let page = manager.subscriptions(&list.listing).await;
    let content = html! {
        (heading(None, "Subscriptions", html! {}))
        (subscription_list(&list, &page, "prices"))
    };
    Screen::new(Section::SUBSCRIPTIONS, "Subscriptions", content).live()
}

pub(crate) async fn topic(
    Extension(manager): Viewer,
    Params(Name { name }): Params<Name>,
    Params(wanted): Params<Wanted>,
) -> Answer {
    let (topic, list) = (manager.topic(&name).await?, List::new(&Link::topic(&name), wanted));
    let page = manager.subscriptions_on(&name, &list.listing).await?;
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
        (heading(Some(crumb(Section::TOPICS)), clip(&name, 2000), actions))
        (tiles(&topic.figures))
        (subscription_list(&list, &page, &name))
    };
    Ok(Screen::new(Section::TOPICS, &name, content).live())
}

fn subscription_list(list: &List, page: &Page<SubscriptionView>, topic: &str) -> Markup {
    let nothing = html! {
        p { "A message to a topic is kept only for the subscriptions that exist at the time." }
        (how_to_connect("topic", topic))
    };
    let nothing = empty("No subscriptions yet", nothing);
    list.show(page, columns(list, "Status"), |it| row(&it.clone().into()), nothing)
}

fn columns(list: &List, second: &str) -> Markup {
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

fn row(source: &Source) -> Markup {
    let link = Link::queue(&source.which);
    html! {
        tr data-key=(link) {
            td.name { a href=(link) { (clip(&source.name, 200)) } (source.tags()) }
            td { (source.status()) }
            (cells(&source.figures))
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
