//! Who is connected, and who consumes what.

use axum::Extension;
use maud::{Markup, html};

use crate::Error;
use crate::console::actions::Id;
use crate::console::layout::{Screen, Section};
use crate::console::lists::{List, Wanted};
use crate::console::reasons::{connection_name, holder};
use crate::console::urls::{Link, Subject};
use crate::console::widgets::{
    Tone, button, cell, code, crumb, empty, fact, heading, how_to_connect, time,
};
use crate::console::words::{age, clip, count};
use crate::console::{Answer, Viewer};
use crate::extract::Params;
use ferrymq_router::manage::{BlockingConsumer, ConnectionView, ConsumerView, Manager, QueueRef};

const CONSUMERS_SHOWN: usize = 200;

pub(crate) async fn connections(
    Extension(manager): Viewer,
    Params(wanted): Params<Wanted>,
) -> Answer {
    let list = List::new(&Section::CONNECTIONS.link(), wanted);
    let page = manager.connections(&list.listing)?;
    let columns = html! {
        th { "Client" } th { "Protocol" } th.minor { "Library" } th.minor { "User" }
        th.minor { "Address" } th.number { "Connected" }
    };
    let optional = |text: &Option<String>| {
        html! { td.minor.zero[text.is_none()] { (clip(text.as_deref().unwrap_or("–"), 60)) } }
    };
    let row = |it: &ConnectionView| {
        html! {
            tr data-key=(it.id) {
                td.name { a href=(Link::connection(it.id)) { (connection_name(it)) } }
                td { (protocol(it)) }
                (optional(&it.product))
                (optional(&it.user))
                td.minor { code { (it.peer) } }
                (cell(&age(it.since), false))
            }
        }
    };
    let nothing = empty("Nobody is connected", how_to_connect("queue", "orders"));
    let content = html! {
        (heading(None, "Connections", html! {}))
        (list.show(&page, columns, row, nothing))
    };
    Ok(Screen::new(Section::CONNECTIONS, "Connections", content).live())
}

pub(crate) async fn connection(
    Extension(manager): Viewer,
    Params(Id { id }): Params<Id>,
) -> Answer {
    let (it, consumers) =
        (manager.connection(id)?, manager.consumers_on(id, CONSUMERS_SHOWN).await?);
    let close = button(&Link::to("close").with("id", id), "danger", "Close connection", &[]);
    let content = html! {
        (heading(Some(crumb(Section::CONNECTIONS)), connection_name(&it), close))
        section.card {
            dl.facts {
                (fact("Protocol", Some(protocol(&it))))
                (fact("Address", Some(code(&it.peer))))
                (fact("User", it.user.as_deref().map(code)))
                (fact("Client id", it.client_id.as_deref().map(code)))
                (fact("Library", it.product.as_deref().map(code)))
                (fact("Connected", Some(time(it.since))))
            }
        }
        section.card {
            div.toolbar {
                h2 { "Consumers" }
                @if consumers.len() == CONSUMERS_SHOWN {
                    span.muted { "The first " (CONSUMERS_SHOWN) }
                }
            }
            @if consumers.is_empty() { p.muted.remark { "It consumes nothing." } } @else {
                div.rows {
                    table {
                        thead { tr { (consumer_columns(true)) } }
                        tbody { @for it in &consumers { (consumer_row(&manager, it, true)) } }
                    }
                }
            }
        }
    };
    Ok(Screen::new(Section::CONNECTIONS, &connection_name(&it), content))
}

/// All of them, or those of one queue.
pub(crate) async fn consumers(
    Extension(manager): Viewer,
    subject: Result<Subject, Error>,
    Params(wanted): Params<Wanted>,
) -> Answer {
    let which = subject.ok().map(|Subject(which)| which);
    let link = which.as_ref().map_or(Section::CONSUMERS.link(), |it| Link::about("consumers", it));
    let list = List::new(&link, wanted);
    // A search is for the names of queues, so it looks beyond the one.
    let of = which.as_ref().filter(|_| list.listing.search.is_empty());
    let page = manager.consumers(of, &list.listing).await?;
    let nothing = empty("Nobody is consuming", how_to_connect("queue", "orders"));
    let content = html! {
        (heading(None, "Consumers", html! {}))
        (list.show(&page, consumer_columns(true), |it| consumer_row(&manager, it, true), nothing))
    };
    Ok(Screen::new(Section::CONSUMERS, "Consumers", content).live())
}

pub(super) fn consumer_columns(with_source: bool) -> Markup {
    html! {
        @if with_source { th { "From" } }
        th { "Client" } th.minor[with_source] { "Selector" } th.number { "Unacked" }
        th.number.minor { "Room" } th.number.minor { "Delivered" }
    }
}

pub(super) fn consumer_row(
    manager: &Manager,
    consumer: &ConsumerView,
    with_source: bool,
) -> Markup {
    let it = &consumer.figures;
    let queue = consumer.queue.clone().map(QueueRef::Queue);
    let which = queue.or(consumer.subscription.map(QueueRef::Subscription));
    let source = consumer.queue.as_ref().unwrap_or(&consumer.source);
    html! {
        tr data-key=(it.id) {
            @if with_source {
                td.name { a href=[which.as_ref().map(Link::queue)] { (clip(source, 200)) } }
            }
            td.name {
                (holder(manager, BlockingConsumer { consumer: it.id, connection: it.connection }))
                @if it.access != "compete" { " " span.tag { (it.access) } }
                @if it.auto_acknowledge { " " span.tag { "auto-ack" } }
            }
            td.selector.minor[with_source].zero[it.selector.is_none()] {
                code { (clip(it.selector.as_deref().unwrap_or("–"), 300)) }
            }
            (cell(&count(it.unacknowledged), false))
            td.number.minor {
                @match it.room {
                    0 => (Tone::Notable.badge("Full")),
                    room if room >= i32::MAX as usize => "Unlimited",
                    room => (count(room)),
                }
            }
            (cell(&count(it.delivered), true))
        }
    }
}

fn protocol(it: &ConnectionView) -> Markup {
    html! { (it.protocol.to_uppercase()) " " span.tag { (it.transport) } }
}
