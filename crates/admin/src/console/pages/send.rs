//! The Send form, which has the same effect as a STOMP `SEND` with the same headers.

use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use base64::prelude::{BASE64_STANDARD, Engine};
use ferrymq_jms::Kind;
use maud::{Markup, html};
use serde::Deserialize;

use crate::console::addresses;
use crate::console::extract::{FormBody, LoggedIn};
use crate::console::format::clip;
use crate::console::forms::{success_page, warning_page};
use crate::console::layout::{HtmlPage, NavSection, PageResult};
use crate::console::urls::Link;
use crate::console::widgets::heading;
use crate::context::Context;
use crate::error::Error;
use crate::extract::QueryParams;
use crate::form_upload::UploadedField;
use crate::send::{Content, send};

/// The form value and the label of each body type.
const BODY_TYPES: [(&str, &str); 6] = [
    ("text", "Text"),
    ("json", "Text, as application/json"),
    ("map", "Map, from a JSON object"),
    ("stream", "Stream, from a JSON array"),
    ("bytes", "Bytes, from base64"),
    ("message", "No body"),
];

/// The fields of the form, except for the body. In a query, `kind` and `to` prefill it.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(in crate::console) struct SendForm {
    kind: String,
    to: String,
    body_type: String,
    headers: String,
    priority: String,
    delay: String,
    lifetime: String,
    persistent: bool,
}

pub(in crate::console) async fn show(QueryParams(form): QueryParams<SendForm>) -> HtmlPage {
    let content = html! {
        (heading(None, "Send a message", html! {}))
        form.card.compose method="post" action="send" data-keep {
            label.field {
                "Kind"
                select name="kind" {
                    option value="queue" { "Queue" }
                    option value="topic" selected[form.kind == "topic"] { "Topic" }
                }
            }
            label.field.wide {
                "Name"
                input name="to" value=(form.to) required placeholder="orders" spellcheck="false";
            }
            label.field {
                "Body type"
                select name="body-type" {
                    @for (value, label) in BODY_TYPES { option value=(value) { (label) } }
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
    HtmlPage::new(NavSection::SEND, "Send", content)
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

pub(in crate::console) async fn submit(
    State(context): State<Context>,
    Extension(manager): LoggedIn,
    Extension(body): Extension<UploadedField>,
    FormBody(form): FormBody<SendForm>,
) -> PageResult {
    let kind = match form.kind.as_str() {
        "" | "queue" => Kind::Queue,
        "topic" => Kind::Topic,
        other => {
            return Err(Error::bad_request(format!("the kind {other:?} is not queue or topic")));
        }
    };
    let to = addresses::parse_address(&manager, kind, &form.to).await?;
    let mut body = body.lock().take().expect("the input check has read the form's body");
    if form.body_type == "bytes" {
        body.bytes = decode_base64(body.bytes.into())?.into();
    }
    let outcome = send(&context, &manager, &to, form.headers()?, Content::Read(body)).await?;
    let (id, to) = (outcome.id, clip(&to.to_string(), 100));
    let again = Link::to("send").with("kind", &form.kind).with("to", &form.to);
    Ok(match outcome.warning() {
        Some(why) => {
            warning_page(&format!("The broker took the message for {to}, but {why}."), &again)
        }
        None => success_page(&format!("Sent {id} to {to}."), &again),
    })
}

fn decode_base64(mut text: Vec<u8>) -> Result<Vec<u8>, Error> {
    text.retain(|byte| !byte.is_ascii_whitespace());
    let reason =
        "the body is not base64, which has only letters, digits, + and /, in groups of four";
    BASE64_STANDARD.decode(text).map_err(|_| Error::bad_request(reason))
}

impl SendForm {
    /// Returns the message's headers. A header in the text area overrides the form field for the
    /// same header.
    fn headers(&self) -> Result<Vec<(String, String)>, Error> {
        let mut headers = Vec::new();
        for line in self.headers.lines().filter(|line| !line.trim().is_empty()) {
            let invalid =
                || Error::bad_request(format!("the header {line:?} is not `name: value`"));
            let (name, value) = line.split_once(':').ok_or_else(invalid)?;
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

/// Converts a duration such as `30s` to milliseconds. An empty field gives an empty string.
fn millis(what: &str, text: &str) -> Result<String, Error> {
    if text.trim().is_empty() {
        return Ok(String::new());
    }
    let invalid =
        |_| Error::bad_request(format!("the {what} {text:?} is not a time such as 30s or 2h"));
    humantime::parse_duration(text)
        .map(|duration: Duration| duration.as_millis().to_string())
        .map_err(invalid)
}
