//! The page that shows the bridges and the other nodes of a network.

use axum::Extension;
use axum::extract::State;
use maud::{Markup, html};

use crate::console::extract::LoggedIn;
use crate::console::format::{age, clip, count, relative, size};
use crate::console::layout::{HtmlPage, NavSection, PageResult};
use crate::console::urls::Link;
use crate::console::widgets::{Tone, button, cell, code, empty, fact, heading};
use crate::context::Context;
use crate::links::{BridgeView, NetworkView, NodeView};

pub(in crate::console) async fn show(
    Extension(manager): LoggedIn,
    State(context): State<Context>,
) -> PageResult {
    let (network, bridges) = (context.network(&manager)?, context.bridges(&manager)?);
    let content = html! {
        (heading(None, "Links", html! {}))
        section #nodes .card data-live { (nodes_card(&network)) }
        section #bridges .card data-live { (bridges_card(&bridges)) }
    };
    Ok(HtmlPage::new(NavSection::LINKS, "Links", content).live())
}

fn nodes_card(NetworkView { node, nodes, failures, last_refused }: &NetworkView) -> Markup {
    let Some(node) = node else {
        let how = code("ferrymq serve --node paris --peer amqp://berlin:5672");
        return empty("This broker is in no network", html! { p { (how) } });
    };
    html! {
        div.toolbar { h2 { "Nodes" } span.muted { "This one is " (code(node)) } }
        @if nodes.is_empty() { p.muted.remark { "It has met no other." } } @else {
            div.rows {
                table {
                    thead { tr {
                        th { "Node" } th { "Link" } th.minor { "Address" } th.number { "Waiting" }
                        th.number.minor { "Sent" } th.number.minor { "Received" } th {}
                    } }
                    tbody { @for node in nodes { (node_row(node)) } }
                }
            }
        }
        @if !failures.is_empty() {
            dl.facts {
                @for failure in failures { (fact(&failure.peer, Some(clip(&failure.error, 300)))) }
            }
        }
        @if let Some(refused) = last_refused {
            p.muted.remark {
                "This node last refused a link " (relative(refused.at)) ", from "
                (clip(&refused.error, 300))
            }
        }
    }
}

fn node_row(node: &NodeView) -> Markup {
    html! {
        tr data-key=(node.name) {
            td.name { (node.name) }
            td { (state(node.linked, Some(node.since))) }
            td.minor { (code(node.address.as_deref().unwrap_or("–"))) }
            (waiting(node.waiting_messages, node.waiting_bytes))
            (cell(&count(node.sent), true))
            (cell(&count(node.received), true))
            td {
                @if !node.linked {
                    (button(&Link::to("forget").with("name", &node.name), "danger", "Forget", &[]))
                }
            }
        }
        @match node.last_error.as_ref().zip(node.last_error_at) {
            Some((error, at)) => (last_error(error, at)),
            None if node.linked => {},
            None => (explanation("It has not linked since this broker started.")),
        }
    }
}

fn bridges_card(bridges: &[BridgeView]) -> Markup {
    if bridges.is_empty() {
        let how = html! {
            p { "A " (code("[[bridge]]")) " in the settings moves messages to or from any broker." }
        };
        return empty("It has no bridges", how);
    }
    html! {
        div.toolbar { h2 { "Bridges" } }
        div.rows {
            table {
                thead { tr {
                    th { "Bridge" } th { "Link" } th.minor { "From" } th.minor { "To" }
                    th.number { "Waiting" } th.number.minor { "Moved" }
                    th.number.minor { "Refused" } th.number.minor { "Outages" }
                } }
                tbody { @for bridge in bridges { (bridge_row(bridge)) } }
            }
        }
    }
}

fn bridge_row(bridge: &BridgeView) -> Markup {
    let mut ends =
        [code(&bridge.local), html! { (code(&bridge.remote)) br; span.muted { (bridge.url) } }];
    if bridge.direction == "in" {
        ends.reverse();
    }
    html! {
        tr data-key=(bridge.name) {
            td.name { (clip(&bridge.name, 200)) }
            td { (state(bridge.connected, bridge.down_since)) }
            @for end in ends { td.name.minor { (end) } }
            @match bridge.waiting_messages.zip(bridge.waiting_bytes) {
                Some((messages, bytes)) => (waiting(messages, bytes)),
                None => td.number.zero title="The backlog is on the remote broker" { "Remote" },
            }
            (cell(&count(bridge.moved), true))
            (cell(&count(bridge.dead_lettered), true))
            (cell(&count(bridge.interruptions), true))
        }
        @if let Some((error, at)) = bridge.last_error.as_ref().zip(bridge.last_error_at) {
            (last_error(error, at))
        }
    }
}

fn state(is_up: bool, since: Option<i64>) -> Markup {
    html! {
        (if is_up { Tone::Good.badge("Up") } else { Tone::Bad.badge("Down") })
        @if let Some(since) = since { " " span.muted { "for " (age(since)) } }
    }
}

fn last_error(error: &str, at: i64) -> Markup {
    explanation(&format!("Last error, {}: {}", relative(at), clip(error, 500)))
}

/// Renders a row that explains the row above it, across all columns.
fn explanation(text: &str) -> Markup {
    html! { tr.explanation { td.muted colspan="8" { (text) } } }
}

fn waiting(messages: usize, bytes: usize) -> Markup {
    html! { td.number.zero[messages == 0] title=(size(bytes)) { (count(messages)) } }
}
