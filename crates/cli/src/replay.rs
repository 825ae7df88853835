//! `ferrymq replay`, which sends dead letters back to their original queues.

use std::num::NonZeroUsize;

use clap::builder::NonEmptyStringValueParser;
use serde_json::json;

use crate::{Failure, api};

const EXAMPLES: &str = "Examples:
  ferrymq replay DLQ.orders
  ferrymq replay DLQ.orders --selector \"customer = 'acme'\" --limit 100
  ferrymq replay DLQ.orders --id ID:ferrymq-1798790000000-4";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// The dead-letter queue's name
    queue: String,
    /// Replays only this message, as `browse` names it; repeatable
    #[arg(long)]
    id: Option<Vec<String>>,
    /// Replays only the messages that match a JMS selector
    #[arg(long, short, value_parser = NonEmptyStringValueParser::new())]
    selector: Option<String>,
    /// Replays at most this many
    #[arg(long, short = 'n', value_name = "COUNT")]
    limit: Option<NonZeroUsize>,
    /// Writes the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: api::BrokerOptions,
}

pub(crate) async fn run(options: Options) -> Result<(), Failure> {
    let Options { queue, id, selector, limit, json, broker } = options;
    let all = id.is_none() && selector.is_none();
    let selection = json!({ "all": all, "ids": id, "selector": selector, "limit": limit });
    let path = format!("{}/replay", api::queue_path(&queue)?);
    broker.open()?.post_action(&path, Some(selection), ("replayed", json)).await
}
