//! Explains to the user why messages are not being delivered.

use ferrymq_router::manage::{
    BlockedReason, BlockingConsumer, ConnectionSnapshot, Figures, Manager,
};
use maud::{Markup, html};

use super::format::{clip, plural, relative};
use super::urls::Link;
use super::widgets::Tone;

/// A queue is overdue once its oldest message has waited longer than this.
const OVERDUE_AFTER_MS: u64 = 10_000;

/// The text that the console shows for a [`BlockedReason`].
pub(super) struct Explanation {
    pub(super) tone: Tone,
    pub(super) name: &'static str,
    /// A few words of detail, short enough for a table row.
    pub(super) detail: Markup,
    /// What the reason means, and what the user can do about it.
    pub(super) advice: &'static str,
}

impl Explanation {
    pub(super) fn new(manager: &Manager, blocked_reason: BlockedReason) -> Self {
        let link = |consumer: BlockingConsumer| consumer_link(manager, consumer);
        let detail = match blocked_reason {
            BlockedReason::Held(consumer) => html! { "by " (link(consumer)) },
            BlockedReason::Exclusive(consumer)
            | BlockedReason::GroupOwner(consumer)
            | BlockedReason::Full(consumer) => {
                html! { "waits for " (link(consumer)) }
            }
            BlockedReason::Scheduled(due) => html! { "due " (relative(due.millis())) },
            BlockedReason::Retry { due, failures, last } => html! {
                (plural(failures.into(), "failure")) " of " (last)
                ", again " (relative(due.millis()))
            },
            BlockedReason::Released { due, releases } => html! {
                (plural(releases.into(), "time")) " in a row, again " (relative(due.millis()))
            },
            _ => html! {},
        };
        let (tone, name, advice) = describe(blocked_reason);
        Self { tone, name, detail, advice }
    }

    /// Renders the badge and the detail, without the advice.
    pub(super) fn brief(&self) -> Markup {
        html! { (self.tone.badge(self.name)) " " span.muted { (self.detail) } }
    }
}

#[rustfmt::skip]
fn describe(blocked_reason: BlockedReason) -> (Tone, &'static str, &'static str) {
    match blocked_reason {
        BlockedReason::Held(_) => (Tone::Notable, "Held",
            "Delivered, and not yet acknowledged. Closing that connection brings it back."),
        BlockedReason::InDoubt => (Tone::Warning, "In doubt",
            "A prepared XA transaction has consumed it. It returns if that is rolled back."),
        BlockedReason::Scheduled(_) => (Tone::Quiet, "Scheduled",
            "It was sent with a delay, and no consumer sees it until then."),
        BlockedReason::Retry { .. } => (Tone::Bad, "Failing",
            "Consumers keep failing it. The last failure makes it a dead letter."),
        BlockedReason::Released { .. } => (Tone::Bad, "Released",
            "A consumer keeps giving it back unprocessed, as a JMS listener that throws does. \
             That counts as no failure, so it never becomes a dead letter."),
        BlockedReason::Expired => (Tone::Quiet, "Expired",
            "It will not be delivered, and is about to be cleared away."),
        BlockedReason::DeadLetterPending => (Tone::Warning, "Leaving",
            "It moves to its dead-letter or expiry queue as soon as the journal has room."),
        BlockedReason::Paused => (Tone::Warning, "Paused",
            "Nothing is delivered until the queue is resumed."),
        BlockedReason::NoConsumer => (Tone::Warning, "No consumer",
            "Nobody consumes from here. Start a consumer, or check the name that it uses."),
        BlockedReason::Unselected => (Tone::Warning, "No selector matches",
            "Every consumer has a selector, and it matches none of them."),
        BlockedReason::UndeliverableHere => (Tone::Warning, "Turned down",
            "The consumers that could take it called it undeliverable. It waits for another."),
        BlockedReason::Exclusive(_) => (Tone::Warning, "Exclusive consumer",
            "Only one consumer is served, and that one has no room, does not select it, or \
             must settle its messages before another takes over."),
        BlockedReason::GroupRetry => (Tone::Warning, "Behind its group",
            "Another message of its group awaits a retry, and a group keeps its order."),
        BlockedReason::GroupOwner(_) => (Tone::Notable, "Group is taken",
            "Its group belongs to one consumer, which has no room or does not select it."),
        BlockedReason::Full(_) => (Tone::Notable, "Consumers full",
            "Each consumer that would take it must first acknowledge, or give more credit."),
        BlockedReason::Turn => (Tone::Good, "On its way", "Nothing holds it back."),
    }
}

/// Renders a badge with the status of a queue, which is derived from its figures.
pub(super) fn status(figures: &Figures, paused: bool, holds_dead_letters: bool) -> Markup {
    let Figures { messages, delayed, consumers, rates, .. } = *figures;
    let (tone, word) = match messages {
        _ if paused => (Tone::Warning, "Paused"),
        _ if rates.acknowledged > 0.0 && is_overdue(figures) => (Tone::Notable, "Behind"),
        _ if rates.acknowledged > 0.0 => (Tone::Good, "Flowing"),
        0 => (Tone::Quiet, "Empty"),
        _ if holds_dead_letters => (Tone::Bad, "Dead letters"),
        _ if messages == delayed && !is_overdue(figures) => (Tone::Quiet, "Delayed"),
        _ if consumers == 0 => (Tone::Warning, "No consumer"),
        _ if is_overdue(figures) => (Tone::Warning, "Stalled"),
        _ => (Tone::Notable, "Waiting"),
    };
    tone.badge(word)
}

pub(super) fn is_overdue(figures: &Figures) -> bool {
    figures.oldest_age_ms.is_some_and(|age| age > OVERDUE_AFTER_MS)
}

/// Renders the reason of a dead letter. Any text that the consumer supplied is in bold.
pub(super) fn cause(reason: &str) -> Markup {
    let reason = clip(reason, 300);
    let (prefix, consumer_text) = reason.split_at(reason.find(": ").map_or(0, |colon| colon + 2));
    html! { span.cause { span.muted { (prefix) } b { (consumer_text) } } }
}

/// Renders a link to a consumer's connection. A user who may not see connections gets only the
/// consumer's id.
pub(super) fn consumer_link(
    manager: &Manager,
    BlockingConsumer { consumer, connection }: BlockingConsumer,
) -> Markup {
    match manager.connection(connection) {
        Ok(connection) => {
            html! { a href=(Link::connection(connection.id)) { (connection_name(&connection)) } }
        }
        Err(_) => html! { "consumer " (consumer) },
    }
}

/// Returns the client id of a connection, or its address if it has no client id.
pub(super) fn connection_name(connection: &ConnectionSnapshot) -> String {
    let client_id = connection.client_id.as_ref().filter(|id| !id.is_empty());
    clip(client_id.unwrap_or(&connection.peer), 60)
}
