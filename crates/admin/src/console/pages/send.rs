//! The send form, which means what a STOMP `SEND` with the same headers would.

use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use base64::prelude::{BASE64_STANDARD, Engine};
use ferrymq_jms::Kind;
use maud::{Markup, html};
use serde::Deserialize;

use crate::console::actions::outcome;
use crate::console::addresses;
use crate::console::layout::{Screen, Section};
use crate::console::urls::Link;
use crate::console::widgets::heading;
use crate::console::words::clip;
use crate::console::{Answer, Posted, Viewer};
use crate::extract::Params;
use crate::{Context, Error, send};

/// Each kind of body: its value in the form, and its label.
const BODIES: [(&str, &str); 6] = [
    ("text", "Text"),
    ("json", "Text, as application/json"),
    ("map", "Map, from a JSON object"),
    ("stream", "Stream, from a JSON array"),
    ("bytes", "Bytes, from base64"),
    ("message", "No body"),
];

/// The form's fields. As a query, `kind` and `to` fill it in.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct Draft {
    kind: String,
    to: String,
    body_type: String,
    body: String,
    headers: String,
    priority: String,
    delay: String,
    lifetime: String,
    persistent: bool,
}

pub(crate) async fn show(Params(draft): Params<Draft>) -> Screen {
    let content = html! {
        (heading(None, "Send a message", html! {}))
        form.card.compose method="post" action="send" data-keep {
            label.field {
                "Kind"
                select name="kind" {
                    option value="queue" { "Queue" }
                    option value="topic" selected[draft.kind == "topic"] { "Topic" }
                }
            }
            label.field.wide {
                "Name"
                input name="to" value=(draft.to) required placeholder="orders" spellcheck="false";
            }
            label.field {
                "Body type"
                select name="body-type" {
                    @for (value, label) in BODIES { option value=(value) { (label) } }
                }
            }
            label.field.whole { "Body" textarea.mono name="body" rows="9" spellcheck="false" {} }
            label.field.whole {
                span { "Headers and properties " span.muted { "One to a line, as in STOMP" } }
                textarea.mono name="headers" rows="4" spellcheck="false"
                    placeholder="correlation-id: 42\ncount: 3\nproperty-types: count=long" {}
            }
            (options())
            div.whole { button.primary { "Send" } }
        }
    };
    Screen::new(Section::SEND, "Send", content)
}

fn options() -> Markup {
    html! {
        label.field {
            "Priority" input type="number" name="priority" min="0" max="9" placeholder="4";
        }
        label.field { "Delay" input name="delay" placeholder="None, or 30s"; }
        label.field { "Expires after" input name="lifetime" placeholder="Never, or 2h"; }
        label.check { input type="checkbox" name="persistent" value="true" checked; "Persistent" }
    }
}

pub(crate) async fn submit(
    State(context): State<Context>,
    Extension(manager): Viewer,
    Posted(draft): Posted<Draft>,
) -> Answer {
    let kind = match draft.kind.as_str() {
        "" | "queue" => Kind::Queue,
        "topic" => Kind::Topic,
        other => {
            return Err(Error::bad_request(format!("the kind {other:?} is not queue or topic")));
        }
    };
    let to = addresses::typed(&manager, kind, &draft.to).await?;
    let id = send::send(&context, &manager, &to, draft.headers()?, draft.body()?.into()).await?;
    let again = Link::to("send").with("kind", &draft.kind).with("to", &draft.to);
    Ok(outcome(&format!("Sent {id} to {}.", clip(&to.to_string(), 100)), &again))
}

impl Draft {
    fn body(&self) -> Result<Vec<u8>, Error> {
        if self.body_type != "bytes" {
            // A browser sends each line break of a text area as two characters.
            return Ok(self.body.replace("\r\n", "\n").into());
        }
        let digits: String = self.body.split_whitespace().collect();
        let unfit = |error| Error::bad_request(format!("the body is not base64: {error}"));
        BASE64_STANDARD.decode(digits).map_err(unfit)
    }

    /// A header that was typed overrides the form's own field.
    fn headers(&self) -> Result<Vec<(String, String)>, Error> {
        let mut headers = Vec::new();
        for line in self.headers.lines().filter(|line| !line.trim().is_empty()) {
            let unfit = || Error::bad_request(format!("the header {line:?} is not `name: value`"));
            let (name, value) = line.split_once(':').ok_or_else(unfit)?;
            headers.push((name.trim().into(), value.trim().into()));
        }
        let (body_type, content_type) = match self.body_type.as_str() {
            "json" => ("text", "application/json"),
            "text" => ("text", "text/plain;charset=utf-8"),
            other => (other, ""),
        };
        let chosen = [
            ("body-type", body_type.into()),
            ("content-type", content_type.into()),
            ("persistent", self.persistent.to_string()),
            ("priority", self.priority.clone()),
            ("x-delay", millis("delay", &self.delay)?),
            ("expiration", millis("expiry", &self.lifetime)?),
        ];
        for (name, value) in chosen {
            if !value.is_empty() && headers.iter().all(|(typed, _)| typed != name) {
                headers.push((name.to_owned(), value));
            }
        }
        Ok(headers)
    }
}

/// Empty for an empty field.
fn millis(what: &str, text: &str) -> Result<String, Error> {
    if text.trim().is_empty() {
        return Ok(String::new());
    }
    let unfit =
        |_| Error::bad_request(format!("the {what} {text:?} is not a time such as 30s or 2h"));
    humantime::parse_duration(text).map(|it: Duration| it.as_millis().to_string()).map_err(unfit)
}
