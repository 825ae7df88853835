//! `ferrymq browse`, which shows a queue's messages without consuming them.

use std::num::NonZeroUsize;

use clap::builder::NonEmptyStringValueParser;
use ferrymq_admin::{BodyView, Encoding, QueuedMessage};
use ferrymq_system::clock;
use serde_json::Value;

use crate::{Failure, api, output};

const EXAMPLES: &str = "Examples:
  ferrymq browse orders
  ferrymq browse orders --selector \"colour = 'red'\" --state unacknowledged
  ferrymq browse DLQ.orders --id ID:ferrymq-1798790000000-4
  ferrymq browse orders --all --json | jq -r .body.content";

/// How many bytes of a body to request for a table row, and for every other view.
const PREVIEW: usize = 48;
const WHOLE: usize = u32::MAX as usize;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// The queue's name
    queue: String,
    /// Shows only the messages that match a JMS selector
    #[arg(long, short, value_parser = NonEmptyStringValueParser::new())]
    selector: Option<String>,
    /// Shows only the messages in this state
    #[arg(long, value_parser = ["ready", "delayed", "unacknowledged"])]
    state: Option<String>,
    /// Shows at most this many
    #[arg(long, short = 'n', value_name = "COUNT", default_value = "20")]
    limit: NonZeroUsize,
    /// Shows them all
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    /// Shows one message in full
    #[arg(long, conflicts_with_all = ["selector", "state", "limit", "all"])]
    id: Option<String>,
    /// Writes each message as a line of JSON, with its whole body
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: api::BrokerOptions,
}

pub(crate) async fn run(options: Options) -> Result<(), Failure> {
    let Options { queue, selector, state, limit, all, id, json, broker } = options;
    let (path, api) = (format!("{}/messages", api::queue_path(&queue)?), broker.open()?);
    let body = ("body", Some(if json || id.is_some() { WHOLE } else { PREVIEW }.to_string()));
    if let Some(id) = id {
        let message = api.get(&format!("{path}/{}", api::segment(&id)), &[body]).await?;
        return if json {
            output::line(&output::json(&message))
        } else {
            show(api::parse(message)?)
        };
    }
    let (query, mut messages) = ([("selector", selector), ("state", state), body], Vec::new());
    let visit = |message| match json {
        true => output::line(&output::json(&message)),
        false => api::parse(message).map(|message| messages.push(message)),
    };
    let limit = if all { usize::MAX } else { limit.get() };
    let has_more = api.list((&path, "from"), &query, limit, visit).await?;
    if !messages.is_empty() {
        list(messages)?;
    } else if !json {
        output::note("no messages to show");
    }
    if has_more {
        output::note(&format!("stopped at {limit}; for more, give --limit or --all"));
    }
    Ok(())
}

/// Prints the messages as a table. Dead letters get an extra column for the reason.
fn list(messages: Vec<QueuedMessage>) -> Result<(), Failure> {
    let has_dead = messages.iter().any(|queued| queued.message.dead_letter.is_some());
    let reason = if has_dead { "REASON" } else { "" };
    let headings = ["ID", "STATE", ">AGE", ">PRIORITY", ">FAILURES", "TYPE", "BODY", reason];
    let rows = messages.into_iter().map(|QueuedMessage { state, failures, message, .. }| {
        [
            message.id,
            plain(&serde_json::json!(state)),
            output::since(message.arrived),
            message.headers.priority.to_string(),
            failures.to_string(),
            message.body.kind.clone(),
            preview(message.body),
            message.dead_letter.map(|letter| letter.reason).unwrap_or_default(),
        ]
    });
    output::table(Some(headings), rows)
}

fn preview(BodyView { encoding, content, size, truncated, .. }: BodyView) -> String {
    match encoding {
        Encoding::Base64 => format!("({size} bytes)"),
        _ if truncated => content + "…",
        _ => content,
    }
}

/// Prints one message: every field that is set, then the properties, then the body.
fn show(queued: QueuedMessage) -> Result<(), Failure> {
    const TIMES: [&str; 6] = ["arrived", "due", "timestamp", "expires", "deliver_at", "expired"];
    let all = serde_json::json!(queued);
    let parts = [&all, &all["headers"], &all["dead_letter"]];
    let fields = parts.into_iter().filter_map(Value::as_object).flatten();
    let fields =
        fields.filter(|(_, value)| !(value.is_null() || value.is_object() || value.is_array()));
    let fields = fields.map(|(name, value)| match value.as_u64() {
        Some(millis) if TIMES.contains(&name.as_str()) => [name.clone(), time(millis)],
        _ => [name.clone(), plain(value)],
    });
    output::table(None, fields)?;
    let (properties, body) = (queued.message.properties, queued.message.body);
    if !properties.is_empty() {
        output::line("")?;
        let rows = properties
            .into_iter()
            .map(|property| [property.name, property.kind, plain(&property.value)]);
        output::table(Some(["PROPERTY", "TYPE", "VALUE"]), rows)?;
    }
    let encoding = if body.encoding == Encoding::Base64 { ", in base64" } else { "" };
    output::line(&format!("\nBODY ({}, {} bytes{encoding})", body.kind, body.size))?;
    output::line(&output::escape_for_terminal(body.content.as_bytes(), &['\n', '\t']))
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn time(millis: u64) -> String {
    clock::rfc3339(millis).unwrap_or_else(|| millis.to_string())
}
