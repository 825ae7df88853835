//! Builds the console's URLs. Names are put in the query, because a browser would rewrite a path
//! that contains `..`.

use std::fmt::{self, Display};

use ferrymq_jms::Kind;
use ferrymq_router::manage::QueueRef;
use maud::{Markup, Render, html};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::addresses;
use super::format::keyword;
use crate::message::QueuedMessage;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// A relative URL.
#[derive(Clone)]
pub(super) struct Link {
    path: String,
    query: Vec<(&'static str, String)>,
}

/// An action on a queue or subscription, or on messages in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verb {
    Pause,
    Resume,
    Purge,
    /// Deletes the queue or subscription itself, whereas `Delete` deletes messages.
    Destroy,
    Delete,
    Move,
    Copy,
    Replay,
}

impl Verb {
    /// Returns the URL to which a form posts this action.
    pub(super) fn link(self, queue_ref: &QueueRef) -> Link {
        Link::about("act", queue_ref).with("verb", keyword(self))
    }
}

impl Link {
    pub(super) fn to(path: impl Into<String>) -> Self {
        Self { path: path.into(), query: Vec::new() }
    }

    /// Returns the URL of the page at `path` for one queue or subscription.
    pub(super) fn about(path: &str, queue_ref: &QueueRef) -> Self {
        match queue_ref {
            QueueRef::Queue(name) => Self::to(path).with("name", name),
            QueueRef::Subscription(id) => Self::to(path).with("subscription", id),
        }
    }

    pub(super) fn queue(queue_ref: &QueueRef) -> Self {
        Self::about("queue", queue_ref)
    }

    /// Returns the URL of the Send form, filled in with this queue or topic.
    pub(super) fn send(kind: Kind, name: &str) -> Self {
        let link = Self::to("send").with_some("kind", kind.is_topic().then_some("topic"));
        link.with("to", addresses::form_text(kind, name))
    }

    pub(super) fn topic(name: &str) -> Self {
        Self::to("topic").with("name", name)
    }

    pub(super) fn connection(id: u64) -> Self {
        Self::to("connection").with("id", id)
    }

    pub(super) fn message(queue_ref: &QueueRef, queued: &QueuedMessage) -> Self {
        Self::about("message", queue_ref)
            .with("id", &queued.message.id)
            .with("from", &queued.cursor)
    }

    /// Returns the API's URL for downloading a message's whole body.
    pub(super) fn body(queue_ref: &QueueRef, queued: &QueuedMessage) -> Self {
        let queue = match queue_ref {
            QueueRef::Queue(name) => format!("queues/{}", encode(name)),
            QueueRef::Subscription(id) => format!("subscriptions/{id}"),
        };
        let path = format!("api/{queue}/messages/{}/body", encode(&queued.message.id));
        Self::to(path).with("from", &queued.cursor)
    }

    /// Returns a copy with the parameter set. An empty value removes the parameter.
    pub(super) fn with(&self, name: &'static str, value: impl Display) -> Self {
        let (mut link, value) = (self.clone(), value.to_string());
        link.query.retain(|(other, _)| *other != name);
        link.query.extend((!value.is_empty()).then_some((name, value)));
        link
    }

    pub(super) fn with_some(&self, name: &'static str, value: Option<impl Display>) -> Self {
        self.with(name, value.map(|value| value.to_string()).unwrap_or_default())
    }

    /// Renders a search form that submits to this URL, with `fields` as additional parameters.
    pub(super) fn search_form(&self, is_instant: bool, fields: Markup) -> Markup {
        html! {
            form.search role="search" action=(self.path) data-instant[is_instant] {
                @for (name, value) in &self.query {
                    input type="hidden" name=(name) value=(value);
                }
                (fields)
            }
        }
    }
}

impl Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.path)?;
        self.query.iter().enumerate().try_for_each(|(index, (name, value))| {
            write!(f, "{}{name}={}", if index == 0 { '?' } else { '&' }, encode(value))
        })
    }
}

impl Render for Link {
    fn render_to(&self, page: &mut String) {
        self.to_string().render_to(page);
    }
}

pub(super) fn encode(text: &str) -> impl Display {
    utf8_percent_encode(text, RESERVED)
}
