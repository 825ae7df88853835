//! The columns and rows of a table of consumers.

use ferrymq_router::manage::{BlockingConsumer, ConsumerSnapshot, Manager, QueueRef};
use maud::{Markup, html};

use super::blocked_reasons::consumer_link;
use super::format::{clip, count};
use super::urls::Link;
use super::widgets::{Tone, cell};

/// Renders the column headings. `with_source` adds a column for the queue or subscription.
pub(super) fn consumer_columns(with_source: bool) -> Markup {
    html! {
        @if with_source { th { "From" } }
        th { "Client" } th.minor[with_source] { "Selector" } th.number { "Unacked" }
        th.number.minor { "Room" } th.number.minor { "Delivered" }
    }
}

pub(super) fn consumer_row(
    manager: &Manager,
    consumer: &ConsumerSnapshot,
    with_source: bool,
) -> Markup {
    let figures = &consumer.figures;
    let queue = consumer.queue.clone().map(QueueRef::Queue);
    let queue_ref = queue.or(consumer.subscription.map(QueueRef::Subscription));
    let source = consumer.queue.as_ref().unwrap_or(&consumer.source);
    let ids = BlockingConsumer { consumer: figures.id, connection: figures.connection };
    html! {
        tr data-key=(figures.id) {
            @if with_source {
                td.name { a href=[queue_ref.as_ref().map(Link::queue)] { (clip(source, 200)) } }
            }
            td.name {
                (consumer_link(manager, ids))
                @if figures.access != "compete" { " " span.tag { (figures.access) } }
                @if figures.priority != 0 { " " span.tag { "priority " (figures.priority) } }
                @if figures.unresponsive { " " (Tone::Warning.badge("Timed out")) }
                @if figures.auto_acknowledge { " " span.tag { "auto-ack" } }
            }
            td.selector.minor[with_source].zero[figures.selector.is_none()] {
                code { (clip(figures.selector.as_deref().unwrap_or("–"), 300)) }
            }
            (cell(&count(figures.unacknowledged), false))
            td.number.minor {
                @match figures.room {
                    0 => (Tone::Notable.badge("Full")),
                    room if room >= i32::MAX as usize => "Unlimited",
                    room => (count(room)),
                }
            }
            (cell(&count(figures.delivered), true))
        }
    }
}
