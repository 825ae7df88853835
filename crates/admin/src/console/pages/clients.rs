//! The pages that list connections and consumers, and the page of one connection.

use axum::Extension;
use ferrymq_router::manage::ConnectionSnapshot;
use maud::{Markup, html};

use crate::console::blocked_reasons::connection_name;
use crate::console::consumer_table::{consumer_columns, consumer_row};
use crate::console::extract::{ConnectionParam, LoggedIn, QueueParam};
use crate::console::format::{age, clip};
use crate::console::layout::{HtmlPage, NavSection, PageResult};
use crate::console::lists::{ListParams, ListTable};
use crate::console::queue_summary::QueueSummary;
use crate::console::urls::Link;
use crate::console::widgets::{
    button, cell, code, crumb, empty, fact, heading, how_to_connect, time,
};
use crate::error::Error;
use crate::extract::QueryParams;

pub(in crate::console) async fn connections(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
) -> PageResult {
    let list = ListTable::new(&NavSection::CONNECTIONS.link(), params);
    let page = manager.connections(&list.query)?;
    let columns = html! {
        th { "Client" } th { "Protocol" } th.minor { "Library" } th.minor { "User" }
        th.minor { "Address" } th.number { "Connected" }
    };
    let optional = |text: &Option<String>| {
        html! { td.minor.zero[text.is_none()] { (clip(text.as_deref().unwrap_or("–"), 60)) } }
    };
    let row = |connection: &ConnectionSnapshot| {
        html! {
            tr data-key=(connection.id) {
                td.name {
                    a href=(Link::connection(connection.id)) { (connection_name(connection)) }
                }
                td { (protocol(connection)) }
                (optional(&connection.product))
                (optional(&connection.user))
                td.minor { code { (connection.peer) } }
                (cell(&age(connection.since), false))
            }
        }
    };
    let when_empty = empty("Nobody is connected", how_to_connect("queue", "orders"));
    let content = html! {
        (heading(None, "Connections", html! {}))
        (list.show(&page, columns, row, when_empty))
    };
    Ok(HtmlPage::new(NavSection::CONNECTIONS, "Connections", content).live())
}

pub(in crate::console) async fn connection(
    Extension(manager): LoggedIn,
    QueryParams(ConnectionParam { id }): QueryParams<ConnectionParam>,
    QueryParams(params): QueryParams<ListParams>,
) -> PageResult {
    let (connection, list) =
        (manager.connection(id)?, ListTable::new(&Link::connection(id), params));
    let page = manager.consumers_on(id, &list.query).await?;
    let (name, row) =
        (connection_name(&connection), |found: &_| consumer_row(&manager, found, true));
    let close = button(&Link::to("close").with("id", id), "danger", "Close connection", &[]);
    let title = html! { span #client data-live { (name) } };
    let content = html! {
        (heading(Some(crumb(NavSection::CONNECTIONS)), title, close))
        section.card {
            dl #connection .facts data-live {
                (fact("Protocol", Some(protocol(&connection))))
                (fact("Address", Some(code(&connection.peer))))
                (fact("User", connection.user.as_deref().map(code)))
                (fact("Client id", connection.client_id.as_deref().map(code)))
                (fact("Library", connection.product.as_deref().map(code)))
                (fact("Connected", Some(time(connection.since))))
            }
        }
        h2.divider { "Consumers" }
        (list.show(&page, consumer_columns(true), row, empty("It consumes nothing", html! {})))
    };
    Ok(HtmlPage::new(NavSection::CONNECTIONS, &name, content).live())
}

/// Lists all consumers, or those of one queue or subscription.
pub(in crate::console) async fn consumers(
    Extension(manager): LoggedIn,
    subject: Result<QueueParam, Error>,
    QueryParams(params): QueryParams<ListParams>,
) -> PageResult {
    let (link, subject) = match subject {
        Ok(QueueParam(queue_ref)) => (
            Link::about("consumers", &queue_ref),
            Some(QueueSummary::find(&manager, queue_ref).await?),
        ),
        Err(_) => (NavSection::CONSUMERS.link(), None),
    };
    let list = ListTable::new(&link, params);
    let page = manager.consumers(subject.as_ref().map(|of| &of.queue_ref), &list.query).await?;
    let row = |consumer: &_| consumer_row(&manager, consumer, true);
    let when_empty = empty("Nobody is consuming", how_to_connect("queue", "orders"));
    let crumbs = subject.map(|of| {
        html! { (of.crumbs()) a href=(Link::queue(&of.queue_ref)) { (clip(&of.name, 60)) } }
    });
    let content = html! {
        (heading(crumbs, "Consumers", html! {}))
        (list.show(&page, consumer_columns(true), row, when_empty))
    };
    Ok(HtmlPage::new(NavSection::CONSUMERS, "Consumers", content).live())
}

fn protocol(connection: &ConnectionSnapshot) -> Markup {
    let name = match &*connection.protocol {
        "openwire" => "OpenWire".into(),
        acronym => acronym.to_uppercase(),
    };
    html! { (name) " " span.tag { (connection.transport) } }
}
