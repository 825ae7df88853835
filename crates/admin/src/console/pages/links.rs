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
            td.link {
                (state(node.linked, Some(node.since)))
                (last_error(node.last_error.as_deref(), node.last_error_at))
            }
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
            td.link {
                (state(bridge.connected, bridge.down_since))
                (last_error(bridge.last_error.as_deref(), bridge.last_error_at))
            }
            @for end in ends { td.name.minor { (end) } }
            @match bridge.waiting_messages.zip(bridge.waiting_bytes) {
                Some((messages, bytes)) => (waiting(messages, bytes)),
                None => td.number.zero title="The backlog is on the remote broker" { "Remote" },
            }
            (cell(&count(bridge.moved), true))
            (cell(&count(bridge.dead_lettered), true))
            (cell(&count(bridge.interruptions), true))
        }
    }
}

fn state(is_up: bool, since: Option<i64>) -> Markup {
    html! {
        (if is_up { Tone::Good.badge("Up") } else { Tone::Bad.badge("Down") })
        @if let Some(since) = since { " " span.muted { "for " (age(since)) } }
    }
}

fn last_error(error: Option<&str>, at: Option<i64>) -> Markup {
    html! {
        @if let Some((error, at)) = error.zip(at) {
            p.muted { "Last error, " (relative(at)) ": " (clip(error, 300)) }
        }
    }
}

fn waiting(messages: usize, bytes: usize) -> Markup {
    html! { td.number.zero[messages == 0] title=(size(bytes)) { (count(messages)) } }
}
