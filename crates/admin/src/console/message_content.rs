//! Renders the properties and the body of a message. All content is escaped and shown as text.

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrymq_router::manage::QueueRef;
use maud::{Markup, html};
use serde_json::Value;

use super::format::{clip, count, date_time, size};
use super::urls::Link;
use super::widgets::subscription_name;
use crate::dead_letter_origins::OriginSubscriptions;
use crate::message::{BodyView, Encoding, Field};

/// The number of characters that are shown of a long name or value, until the user asks for all.
const MAX_VALUE_CHARS: usize = 1000;
/// The number of bytes that are shown of a binary body.
const MAX_DUMP_BYTES: usize = 2048;

/// The deepest indentation of JSON. Without a limit, a deeply nested body would make the page very
/// large.
const MAX_INDENT: usize = 12;

/// Renders the names and values of a message, which may be very long.
pub(super) struct Values {
    /// The URL of the page on which no value is cut, unless this is that page.
    pub(super) uncut_page: Option<Link>,
}

impl Values {
    /// Renders a text. A long one is cut, and followed by the link to all of it.
    pub(super) fn text(&self, text: &str) -> Markup {
        let length = text.chars().count();
        html! {
            @match self.uncut_page.as_ref().filter(|_| length > MAX_VALUE_CHARS) {
                Some(link) => {
                    (clip(text, MAX_VALUE_CHARS))
                    a.show-all href=(link) { "Show all " (count(length)) " characters" }
                }
                None => (clip(text, usize::MAX)),
            }
        }
    }

    /// Renders a list of names and values, and optionally the type of each value.
    pub(super) fn fields(&self, fields: &[Field], with_types: bool) -> Markup {
        html! {
            dl.facts.fields {
                @for Field { name, kind, value } in fields {
                    div {
                        dt { (self.text(name)) }
                        dd {
                            span.value { (self.text(&plain(kind, value))) }
                            @if with_types { " " span.type { (kind) } }
                        }
                    }
                }
            }
        }
    }
}

/// Renders the queue or the subscription that a dead letter came from.
pub(super) fn origin(
    address: &str,
    subscription: Option<u64>,
    subscriptions: &OriginSubscriptions,
) -> Markup {
    html! {
        @match subscription.map(|id| (id, subscriptions.get(id))) {
            Some((id, Some(found))) => {
                "the subscription "
                a href=(Link::queue(&QueueRef::Subscription(id))) { (subscription_name(found)) }
                @if let Some(client) = &found.client_id { " of " (clip(client, 60)) }
            }
            Some((id, None)) => {
                "the subscription #" (id) " on " (clip(address, 200))
                ", which has ended or is not yours to see"
            }
            None => (clip(address, 200)),
        }
    }
}

fn plain(kind: &str, value: &Value) -> String {
    match (value, value.as_i64()) {
        (Value::String(text), _) => text.clone(),
        (_, Some(millis)) if kind == "timestamp" => date_time(millis),
        _ => value.to_string(),
    }
}

/// Renders a one-line preview of a body.
pub(super) fn preview(body: &BodyView) -> Markup {
    html! {
        @match body.encoding {
            _ if body.size == 0 => span.muted { "No body" },
            Encoding::Base64 => span.muted { (size(body.size)) " of binary" },
            _ => code { (clip(&body.content, 160)) },
        }
    }
}

/// Renders a body. A binary body is a hex dump with `width` bytes on each line. A JSON body is
/// indented if `indent_json` is set.
pub(super) fn body(body: &BodyView, width: usize, indent_json: bool) -> Markup {
    let (content, shown) = match body.encoding {
        _ if body.size == 0 => return html! { p.muted.remark { "No body" } },
        Encoding::Base64 => {
            let mut bytes = BASE64_STANDARD.decode(&body.content).unwrap_or_default();
            bytes.truncate(MAX_DUMP_BYTES);
            (html! { (dump(&bytes, width)) }, bytes.len())
        }
        _ if indent_json && serde_json::from_str::<Value>(&body.content).is_ok() => {
            (indented(&body.content), body.content.len())
        }
        _ => (html! { (clip(&body.content, usize::MAX)) }, body.content.len()),
    };
    html! {
        // The inner `code` element keeps a leading line break, which an HTML parser drops directly
        // after `<pre>`.
        pre.dump[body.encoding == Encoding::Base64] tabindex="0" { code { (content) } }
        @if shown < body.size {
            p.muted.remark { "The first " (size(shown)) " of " (size(body.size)) }
        }
    }
}

fn dump(bytes: &[u8], width: usize) -> String {
    let line = |(index, bytes): (usize, &[u8])| {
        let hex: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let letter = |byte: &u8| if matches!(byte, b' '..=b'~') { *byte as char } else { '.' };
        let letters: String = bytes.iter().map(letter).collect();
        format!("{:04x}  {:2$} {letters}\n", index * width, hex.join(" "), 3 * width)
    };
    bytes.chunks(width).enumerate().map(line).collect()
}

/// Indents JSON by changing only the white space between tokens. Parsing and printing it would also
/// round numbers and reorder keys.
fn indented(json: &str) -> Markup {
    let (mut page, mut depth, mut previous) = (String::new(), 0usize, "");
    let mut tokens = tokens(json).peekable();
    while let Some(token) = tokens.next() {
        let (opened, closes) = (matches!(previous, "{" | "["), matches!(token, "}" | "]"));
        depth = depth + usize::from(opened) - usize::from(closes);
        if previous == "," || opened != closes {
            page += "\n";
            page += &"  ".repeat(depth.min(MAX_INDENT));
        }
        let markup = match token {
            ":" => html! { ": " },
            _ if tokens.peek() == Some(&":") => html! { b { (clip(token, usize::MAX)) } },
            _ => html! { (clip(token, usize::MAX)) },
        };
        page += &markup.0;
        previous = token;
    }
    maud::PreEscaped(page)
}

/// Splits `json`, which must be valid, into its tokens.
fn tokens(mut json: &str) -> impl Iterator<Item = &str> {
    const MARKS: [char; 6] = ['{', '}', '[', ']', ',', ':'];
    std::iter::from_fn(move || {
        json = json.trim_start();
        let mut is_escaped = false;
        let ends_string = |character| {
            let ends = character == '"' && !is_escaped;
            is_escaped = character == '\\' && !is_escaped;
            ends
        };
        let length = match json.chars().next()? {
            '"' => json[1..].find(ends_string)? + 2,
            mark if MARKS.contains(&mark) => 1,
            _ => json.find(MARKS).unwrap_or(json.len()),
        };
        let token;
        (token, json) = json.split_at(length);
        Some(token.trim_end())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn text(markup: Markup) -> String {
        let bare = markup.0.replace("<b>", "").replace("</b>", "");
        assert!(!bare.contains('<'), "{bare}");
        bare.replace("&quot;", "\"").replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
    }

    #[test]
    fn indenting_keeps_order_repeats_and_digits() {
        let json = r#" {"z":[1.10 ,{}], "z":"<a>\\", "a":12345678901234567890123}"#;
        let expected = "{\n  \"z\": [\n    1.10,\n    {}\n  ],\n  \"z\": \"<a>\\\\\",\n  \
            \"a\": 12345678901234567890123\n}";
        assert_eq!(text(indented(json)), expected);
    }

    #[test]
    fn a_dump_lines_up() {
        assert_eq!(dump(b"ab\0\xffc", 4), "0000  61 62 00 ff  ab..\n0004  63           c\n");
    }

    proptest! {
        #[test]
        fn indenting_keeps_the_value(
            entries in prop::collection::btree_map("[ -~é\n]*", any::<Vec<Option<i64>>>(), 0..5),
        ) {
            let value = serde_json::json!(entries);
            let shown = text(indented(&value.to_string()));
            prop_assert_eq!(serde_json::from_str::<Value>(&shown).unwrap(), value);
        }
    }
}
