//! The bridges, and the other nodes of a network.

use axum::Extension;
use axum::extract::State;
use maud::{Markup, html};

use crate::Context;
use crate::console::layout::{Screen, Section};
use crate::console::urls::Link;
use crate::console::widgets::{Tone, button, cell, code, empty, fact, heading};
use crate::console::words::{age, clip, count, relative, size};
use crate::console::{Answer, Viewer};
use crate::links::{BridgeView, NetworkView, NodeView};

pub(crate) async fn show(Extension(manager): Viewer, State(context): State<Context>) -> Answer {
    let (network, bridges) = (context.network(&manager)?, context.bridges(&manager)?);
    let content = html! {
        (heading(None, "Links", html! {}))
        section #nodes .card data-live { (nodes_card(&network)) }
        section #bridges .card data-live { (bridges_card(&bridges)) }
    };
    Ok(Screen::new(Section::LINKS, "Links", content).live())
}

fn nodes_card(NetworkView { node, nodes, failures }: &NetworkView) -> Markup {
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
                    tbody { @for it in nodes { (node_row(it)) } }
                }
            }
        }
        @if !failures.is_empty() {
            dl.facts { @for it in failures { (fact(&it.peer, Some(clip(&it.error, 300)))) } }
        }
    }
}

fn node_row(it: &NodeView) -> Markup {
    html! {
        tr data-key=(it.name) {
            td.name { (it.name) }
            td { (state(it.linked)) " " span.muted { "for " (age(it.since)) } }
            td.minor { (code(it.address.as_deref().unwrap_or("–"))) }
            td.number.zero[it.waiting_messages == 0] title=(size(it.waiting_bytes)) {
                (count(it.waiting_messages))
            }
            (cell(&count(it.sent), true))
            (cell(&count(it.received), true))
            td {
                @if !it.linked {
                    (button(&Link::to("forget").with("name", &it.name), "danger", "Forget", &[]))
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
                    th.number { "Moved" } th.number.minor { "Refused" } th.number.minor { "Outages" }
                } }
                tbody { @for it in bridges { (bridge_row(it)) } }
            }
        }
    }
}

fn bridge_row(it: &BridgeView) -> Markup {
    let mut ends = [code(&it.local), html! { (code(&it.remote)) br; span.muted { (it.url) } }];
    if it.direction == "in" {
        ends.reverse();
    }
    html! {
        tr data-key=(it.name) {
            td.name { (clip(&it.name, 200)) }
            td.name {
                (state(it.connected))
                @if let Some((error, at)) = it.last_error.as_ref().zip(it.last_error_at) {
                    br; span.muted { "Last error, " (relative(at)) ": " (clip(error, 300)) }
                }
            }
            @for end in ends { td.name.minor { (end) } }
            (cell(&count(it.moved), false))
            (cell(&count(it.dead_lettered), true))
            (cell(&count(it.outages), true))
        }
    }
}

fn state(is_up: bool) -> Markup {
    if is_up { Tone::Good.badge("Up") } else { Tone::Bad.badge("Down") }
}
