//! One message: why it waits, what is in it, and what each kind of consumer would get.

use std::slice;

use axum::Extension;
use maud::{Markup, html};
use serde::Deserialize;

use super::queue::{Powers, Source};
use crate::choice::parse_id;
use crate::console::actions::Verb;
use crate::console::content::{body, fields};
use crate::console::layout::Screen;
use crate::console::reasons::Reason;
use crate::console::urls::{Link, Subject};
use crate::console::widgets::{Tone, button, code, fact, heading, time};
use crate::console::words::{clip, count, sentence, size};
use crate::console::{Answer, Viewer};
use crate::extract::Params;
use crate::message::download;
use crate::renderings::Rendering;
use crate::{QueuedMessage, Renderings};
use ferrymq_router::manage::{Cursor, Stage};

/// How many bytes of the body are shown: on its own, and in each consumer's view.
const BODY: usize = 64 << 10;
const RENDERED_BODY: usize = 512;

#[derive(Deserialize)]
pub(crate) struct Which {
    id: String,
    from: Option<Cursor>,
}

pub(crate) async fn show(
    Extension(manager): Viewer,
    Subject(which): Subject,
    Params(Which { id, from }): Params<Which>,
) -> Answer {
    let source = Source::find(&manager, which).await?;
    let found = manager.message(&source.which, parse_id(&id)?, from).await?;
    let obstacles = manager.blocked_reasons(&source.which, slice::from_ref(&found)).await?;
    let (it, powers) = (QueuedMessage::new(&found, BODY), source.powers(&manager).await);
    let crumbs = html! {
        (source.crumbs()) a href=(Link::queue(&source.which)) { (clip(&source.name, 60)) }
    };
    let content = html! {
        (heading(Some(crumbs), &it.message.id, actions(&source, powers, &it)))
        (standing(&it, &Reason::new(&manager, obstacles[0])))
        div.pair.uneven {
            section.card #body {
                div.toolbar {
                    h2 { "Body " span.tag { (it.message.body.kind) } }
                    a href=(Link::body(&source.which, &it)) download {
                        "Download " (size(download(&found.message).len()))
                    }
                }
                (body(&it.message.body, 16, true))
                div.toolbar.below { h2 { "Properties" } }
                @if it.message.properties.is_empty() { p.muted.remark { "None" } }
                @else { (fields(&it.message.properties, true)) }
            }
            section.card #headers { div.toolbar { h2 { "Headers" } } (headers(&it)) }
        }
        h2.divider { "As each consumer would get it" }
        @match Renderings::new(&manager, &found, RENDERED_BODY) {
            Ok(Renderings { stomp, amqp, jms }) => div.triple {
                (rendering("STOMP", &stomp, false))
                (rendering("AMQP", &amqp, true))
                (rendering("JMS", &jms, true))
            },
            Err(refusal) => p.callout.warning { (sentence(&refusal.reason)) },
        }
    };
    Ok(Screen::new(source.section(), &it.message.id, content))
}

fn actions(source: &Source, powers: Powers, it: &QueuedMessage) -> Markup {
    let act = |verb: Verb, class| {
        let link = verb.link(&source.which).with("from", &it.cursor);
        button(&link, class, &format!("{verb:?}"), &[("id", &it.message.id)])
    };
    let can_leave = powers.manage && it.state != Stage::Unacknowledged;
    html! {
        @if can_leave && it.message.dead_letter.is_some() { (act(Verb::Replay, "primary")) }
        @if can_leave { (act(Verb::Move, "")) }
        (act(Verb::Copy, ""))
        @if can_leave { (act(Verb::Delete, "danger")) }
    }
}

fn standing(it: &QueuedMessage, reason: &Reason) -> Markup {
    html! {
        @if let Some(letter) = &it.message.dead_letter {
            p.callout.bad {
                (Tone::Bad.badge("Dead letter")) " from " (code(&letter.origin)) ": "
                b { (clip(&letter.reason, 2000)) }
            }
        }
        @if it.message.dead_letter.is_none() || it.state != Stage::Ready {
            p class={ "callout " (reason.tone.class()) } {
                (reason.brief()) " " span { (reason.advice) }
            }
        }
    }
}

fn headers(it: &QueuedMessage) -> Markup {
    let (message, headers) = (&it.message, &it.message.headers);
    let text = |name, value: &Option<String>| fact(name, value.as_deref().map(code));
    html! {
        dl.facts {
            (fact("Destination", Some(code(&message.destination))))
            (fact("Format", Some(message.format.to_uppercase() + ", " + &size(message.size))))
            (fact("Persistent", Some(if headers.persistent { "Yes" } else { "No" })))
            (fact("Priority", Some(headers.priority)))
            (fact("Arrived", Some(time(message.arrived))))
            (fact("Sent", (headers.timestamp != message.arrived).then(|| time(headers.timestamp))))
            (fact("Due", it.due.map(time)))
            (fact("Expires", headers.expires.map(time)))
            (fact("Had expiry", message.dead_letter.as_ref().and_then(|it| it.expired).map(time)))
            (fact("Redeliveries", Some(count(message.redeliveries))))
            (fact("Failures", Some(count(it.failures))))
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

fn rendering(protocol: &str, rendering: &Rendering, typed: bool) -> Markup {
    html! {
        section.card.rendering aria-label=(protocol) {
            div.toolbar { h2 { (protocol) } span.tag { (rendering.body.kind) } }
            @for section in rendering.sections.iter().filter(|it| !it.fields.is_empty()) {
                h3 { (section.name) }
                (fields(&section.fields, typed))
            }
            h3 { "body" }
            (body(&rendering.body, 8, false))
        }
    }
}
