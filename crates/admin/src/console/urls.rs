//! The console's URLs. Names go in the query, since a browser would rewrite a path that has `..`.

use std::fmt::{self, Display};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use ferrymq_jms::Kind;
use maud::{Markup, Render, html};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::addresses;
use crate::extract::Params;
use crate::{Error, QueuedMessage};
use ferrymq_router::manage::QueueRef;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// A relative URL.
#[derive(Clone)]
pub(super) struct Link {
    path: String,
    query: Vec<(&'static str, String)>,
}

/// The queue or subscription that a URL from [`Link::about`] is about.
pub(super) struct Subject(pub(super) QueueRef);

impl Link {
    pub(super) fn to(path: impl Into<String>) -> Self {
        Self { path: path.into(), query: Vec::new() }
    }

    pub(super) fn about(path: &str, which: &QueueRef) -> Self {
        match which {
            QueueRef::Queue(name) => Self::to(path).with("name", name),
            QueueRef::Subscription(id) => Self::to(path).with("subscription", id),
        }
    }

    pub(super) fn queue(which: &QueueRef) -> Self {
        Self::about("queue", which)
    }

    /// The Send form, filled in for the queue or topic of this name.
    pub(super) fn send(kind: Kind, name: &str) -> Self {
        let link = Self::to("send").with_some("kind", kind.is_topic().then_some("topic"));
        link.with("to", addresses::spelling(kind, name))
    }

    pub(super) fn topic(name: &str) -> Self {
        Self::to("topic").with("name", name)
    }

    pub(super) fn connection(id: u64) -> Self {
        Self::to("connection").with("id", id)
    }

    pub(super) fn message(which: &QueueRef, it: &QueuedMessage) -> Self {
        Self::about("message", which).with("id", &it.message.id).with("from", &it.cursor)
    }

    /// The API's download of a whole body.
    pub(super) fn body(which: &QueueRef, it: &QueuedMessage) -> Self {
        let queue = match which {
            QueueRef::Queue(name) => format!("queues/{}", encode(name)),
            QueueRef::Subscription(id) => format!("subscriptions/{id}"),
        };
        let path = format!("api/{queue}/messages/{}/body", encode(&it.message.id));
        Self::to(path).with("from", &it.cursor)
    }

    /// Sets a parameter, or with an empty value removes it.
    pub(super) fn with(&self, name: &'static str, value: impl Display) -> Self {
        let (mut link, value) = (self.clone(), value.to_string());
        link.query.retain(|(other, _)| *other != name);
        link.query.extend((!value.is_empty()).then_some((name, value)));
        link
    }

    pub(super) fn with_some(&self, name: &'static str, value: Option<impl Display>) -> Self {
        self.with(name, value.map(|it| it.to_string()).unwrap_or_default())
    }

    /// A form that leads here, with its `fields` as further parameters.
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

impl<S: Sync> FromRequestParts<S> for Subject {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Either {
            name: Option<String>,
            subscription: Option<u64>,
        }
        let Params(Either { name, subscription }) =
            Params::from_request_parts(parts, state).await?;
        match (name, subscription) {
            (Some(name), None) => Ok(Self(QueueRef::Queue(name))),
            (None, Some(id)) => Ok(Self(QueueRef::Subscription(id))),
            _ => Err(Error::bad_request("the URL must have either `name` or `subscription`")),
        }
    }
}

pub(super) fn encode(text: &str) -> impl Display {
    utf8_percent_encode(text, RESERVED)
}
