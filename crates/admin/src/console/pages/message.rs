//! The page of one message: why it is waiting, what it contains, and what each kind of consumer
//! would receive.

use std::slice;

use axum::Extension;
use ferrymq_router::manage::{Cursor, Manager};
use maud::{Markup, html};
use serde::Deserialize;

use crate::console::blocked_reasons::Explanation;
use crate::console::extract::{LoggedIn, QueueParam};
use crate::console::format::{clip, count, sentence, size};
use crate::console::layout::{HtmlPage, PageResult};
use crate::console::message_content::{Values, body, origin};
use crate::console::queue_summary::{Permissions, QueueSummary};
use crate::console::urls::{Link, Verb};
use crate::console::widgets::{Tone, button, code, fact, heading, time};
use crate::dead_letter_origins::OriginSubscriptions;
use crate::extract::QueryParams;
use crate::message::{DeadLetterView, QueuedMessage, download};
use crate::renderings::{Rendering, Renderings};
use crate::selection::parse_id;
use crate::views::messages::StateView;

/// The number of body bytes that are shown in the Body card.
const BODY_BYTES: usize = 64 << 10;
/// The number of body bytes that are shown in each protocol's rendering.
const RENDERED_BODY_BYTES: usize = 512;

#[derive(Deserialize)]
pub(in crate::console) struct MessageParams {
    id: String,
    from: Option<Cursor>,
    /// Whether long headers and properties are shown in full.
    #[serde(default)]
    uncut: bool,
}

pub(in crate::console) async fn show(
    Extension(manager): LoggedIn,
    QueueParam(queue_ref): QueueParam,
    QueryParams(MessageParams { id, from, uncut }): QueryParams<MessageParams>,
) -> PageResult {
    let summary = QueueSummary::find(&manager, queue_ref).await?;
    let found = manager.message(&summary.queue_ref, parse_id(&id)?, from).await?;
    let reasons = manager.blocked_reasons(&summary.queue_ref, slice::from_ref(&found)).await?;
    let (queued, allowed) =
        (QueuedMessage::new(&found, BODY_BYTES), summary.allowed(&manager).await);
    let here = Link::message(&summary.queue_ref, &queued);
    let values = Values { uncut_page: (!uncut).then(|| here.with("uncut", true)) };
    let crumbs = html! {
        (summary.crumbs()) a href=(Link::queue(&summary.queue_ref)) { (clip(&summary.name, 60)) }
    };
    let content = html! {
        (heading(Some(crumbs), &queued.message.id, actions(&summary, allowed, &queued)))
        @if let Some(letter) = &queued.message.dead_letter {
            (dead_letter_callout(&manager, letter, &values).await)
        }
        (status_callout(&queued, &Explanation::new(&manager, reasons[0])))
        div.pair.uneven {
            section.card #body {
                div.toolbar {
                    h2 { "Body " span.tag { (queued.message.body.kind) } }
                    a href=(Link::body(&summary.queue_ref, &queued)) download {
                        "Download " (size(download(&found.message).len()))
                    }
                }
                (body(&queued.message.body, 16, true))
                div.toolbar.below { h2 { "Properties" } }
                @if queued.message.properties.is_empty() { p.muted.remark { "None" } }
                @else { (values.fields(&queued.message.properties, true)) }
            }
            section.card #headers { div.toolbar { h2 { "Headers" } } (headers(&queued, &values)) }
        }
        h2.divider { "As each consumer would get it" }
        @match Renderings::new(&manager, &found, RENDERED_BODY_BYTES) {
            Ok(Renderings { stomp, amqp, jms }) => div.triple {
                (rendering("STOMP", &stomp, false, &values))
                (rendering("AMQP", &amqp, true, &values))
                (rendering("JMS", &jms, true, &values))
            },
            Err(refusal) => p.callout.warning { (sentence(&refusal.reason)) },
        }
    };
    Ok(HtmlPage::new(summary.section(), &queued.message.id, content))
}

fn actions(summary: &QueueSummary, allowed: Permissions, queued: &QueuedMessage) -> Markup {
    let act = |verb: Verb, class| {
        let link = verb.link(&summary.queue_ref).with("from", &queued.cursor);
        button(&link, class, &format!("{verb:?}"), &[("id", &queued.message.id)])
    };
    let can_leave = allowed.manage && queued.state != StateView::Unacknowledged;
    html! {
        @if can_leave && queued.message.dead_letter.is_some() { (act(Verb::Replay, "primary")) }
        @if can_leave { (act(Verb::Move, "")) }
        (act(Verb::Copy, ""))
        @if can_leave { (act(Verb::Delete, "danger")) }
    }
}

async fn dead_letter_callout(
    manager: &Manager,
    letter: &DeadLetterView,
    values: &Values,
) -> Markup {
    let ids = letter.subscription.into_iter().collect();
    let subscriptions = OriginSubscriptions::find(manager, ids).await;
    html! {
        p.callout.bad {
            (Tone::Bad.badge("Dead letter")) " from "
            (origin(&letter.origin, letter.subscription, &subscriptions)) ": "
            b { (values.text(&letter.reason)) }
        }
    }
}

fn status_callout(queued: &QueuedMessage, reason: &Explanation) -> Markup {
    html! {
        @if queued.message.dead_letter.is_none() || queued.state != StateView::Ready {
            p class={ "callout " (reason.tone.class()) } {
                (reason.brief()) " " span { (reason.advice) }
            }
        }
    }
}

fn headers(queued: &QueuedMessage, values: &Values) -> Markup {
    let (message, headers) = (&queued.message, &queued.message.headers);
    let text = |name, value: &Option<String>| {
        fact(name, value.as_deref().map(|value| html! { code { (values.text(value)) } }))
    };
    html! {
        dl.facts {
            (fact("Destination", Some(code(&message.destination))))
            (fact("Format", Some(message.format.to_uppercase() + ", " + &size(message.size))))
            (fact("Persistent", Some(if headers.persistent { "Yes" } else { "No" })))
            (fact("Priority", Some(headers.priority)))
            (fact("Arrived", Some(time(message.arrived))))
            (fact("Sent", (headers.timestamp != message.arrived).then(|| time(headers.timestamp))))
            (fact("Due", queued.due.map(time)))
            (fact("Expires", headers.expires.map(time)))
            (fact("Had expiry",
                message.dead_letter.as_ref().and_then(|letter| letter.expired).map(time)))
            (fact("Redeliveries", Some(count(message.redeliveries))))
            (fact("Failures", Some(count(queued.failures))))
            (text("Original id", &message.original_id))
            (text("Sender’s id", &headers.message_id))
            (text("Correlation id", &headers.correlation_id))
            (text("Reply to", &headers.reply_to))
            (text("Type", &headers.subject))
            (text("Content type", &headers.content_type))
            (text("Encoding", &headers.content_encoding))
            (text("User", &headers.user_id))
            (text("Group", &headers.group_id))
            (fact("Place in group", headers.group_sequence))
        }
    }
}

fn rendering(protocol: &str, rendering: &Rendering, with_types: bool, values: &Values) -> Markup {
    html! {
        section.card.rendering aria-label=(protocol) {
            div.toolbar { h2 { (protocol) } span.tag { (rendering.body.kind) } }
            @for section in rendering.sections.iter().filter(|section| !section.fields.is_empty()) {
                h3 { (section.name) }
                (values.fields(&section.fields, with_types))
            }
            h3 { "body" }
            (body(&rendering.body, 8, false))
        }
    }
}
