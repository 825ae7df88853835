//! Explains to the user why messages are not being delivered.

use ferrymq_router::ClientKind;
use ferrymq_router::manage::{
    BlockedReason, BlockingConsumer, ClientSnapshot, ConnectionSnapshot, Manager, QueueStatus,
};
use maud::{Markup, html};

use super::format::{clip, plural, relative};
use super::layout::NavSection;
use super::urls::Link;
use super::widgets::Tone;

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
        let (tone, name, mut advice) = describe(blocked_reason);
        if let BlockedReason::Held(consumer) = blocked_reason {
            advice = advice_on_held(manager.client(consumer.connection).kind).unwrap_or(advice);
        }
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
            "Delivered, and not yet acknowledged."),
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
        BlockedReason::Unexamined => (Tone::Warning, "Not examined",
            "It is on disk, and was too large or too slow to read for this page. The list of \
             messages reads it, and gives the reason."),
        BlockedReason::Turn => (Tone::Good, "On its way", "Nothing holds it back."),
    }
}

/// Returns what brings back a message that a client of this kind holds, if anything does.
#[rustfmt::skip]
fn advice_on_held(kind: ClientKind) -> Option<&'static str> {
    match kind {
        ClientKind::Connection => Some(
            "Delivered, and not yet acknowledged. Closing that connection brings it back."),
        ClientKind::Http => Some(
            "Received through the HTTP API, and not yet settled. It returns when its lease ends."),
        ClientKind::Bridge | ClientKind::Node => Some(
            "Sent to the other broker, which has not confirmed it. It returns if that link ends."),
        ClientKind::Embedded | ClientKind::Closed => None,
    }
}

/// Returns the colour and the name of a queue's status.
pub(super) fn status_label(status: QueueStatus) -> (Tone, &'static str) {
    match status {
        QueueStatus::Full => (Tone::Bad, "Full"),
        QueueStatus::Stalled => (Tone::Warning, "Stalled"),
        QueueStatus::NoConsumer => (Tone::Warning, "No consumer"),
        QueueStatus::Paused => (Tone::Warning, "Paused"),
        QueueStatus::Behind => (Tone::Notable, "Behind"),
        QueueStatus::Retrying => (Tone::Notable, "Retrying"),
        QueueStatus::DeadLetters => (Tone::Bad, "Dead letters"),
        QueueStatus::Flowing => (Tone::Good, "Flowing"),
        QueueStatus::Waiting => (Tone::Notable, "Waiting"),
        QueueStatus::Delayed => (Tone::Quiet, "Delayed"),
        QueueStatus::Empty => (Tone::Quiet, "Empty"),
        QueueStatus::Retained => (Tone::Quiet, "Retained"),
    }
}

/// Renders the reason of a dead letter. Any text that the consumer supplied is in bold.
pub(super) fn cause(reason: &str) -> Markup {
    let reason = clip(reason, 300);
    let (prefix, consumer_text) = reason.split_at(reason.find(": ").map_or(0, |colon| colon + 2));
    html! { span.cause { span.muted { (prefix) } b { (consumer_text) } } }
}

/// Renders the client that a consumer belongs to, as a link if it has a page. A user who is not an
/// administrator is told no names.
pub(super) fn consumer_link(
    manager: &Manager,
    BlockingConsumer { consumer, connection }: BlockingConsumer,
) -> Markup {
    let ClientSnapshot { kind, name } = manager.client(connection);
    let links = NavSection::LINKS.link();
    html! {
        @match (kind, name.map(|name| clip(&name, 60))) {
            (ClientKind::Connection, Some(name)) => a href=(Link::connection(connection)) { (name) },
            (ClientKind::Connection, None) => { "consumer " (consumer) },
            (ClientKind::Http, Some(user)) => { "an HTTP client of " (user) },
            (ClientKind::Http, None) => "an HTTP client",
            (ClientKind::Bridge, Some(name)) => a href=(links) { "the bridge " (name) },
            (ClientKind::Bridge, None) => "a bridge",
            (ClientKind::Node, Some(address)) => a href=(links) { "the node at " (address) },
            (ClientKind::Node, None) => "another node",
            (ClientKind::Embedded, _) => "the embedding program",
            (ClientKind::Closed, _) => "a client that has disconnected",
        }
    }
}

/// Returns the client id of a connection, or its address if it has no client id.
pub(super) fn connection_name(connection: &ConnectionSnapshot) -> String {
    clip(connection.name(), 60)
}
