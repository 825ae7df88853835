//! `ferrymq purge`, which deletes a queue's messages.

use std::io::{self, IsTerminal};

use clap::builder::NonEmptyStringValueParser;
use ferrymq_admin::QueueView;
use serde_json::json;

use crate::{Failure, api, output};

const EXAMPLES: &str = "Examples:
  ferrymq purge orders
  ferrymq purge DLQ.orders --selector \"customer = 'test'\" --yes

Messages that consumers have are left. At a terminal it asks first.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// The queue's name
    queue: String,
    /// Deletes only the messages that match a JMS selector
    #[arg(long, short, value_parser = NonEmptyStringValueParser::new())]
    selector: Option<String>,
    /// Does not ask
    #[arg(long, short)]
    yes: bool,
    /// Writes the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: api::BrokerOptions,
}

pub(crate) async fn run(options: Options) -> Result<(), Failure> {
    let Options { queue, selector, yes, json, broker } = options;
    let (path, api) = (api::queue_path(&queue)?, broker.open()?);
    if !yes && io::stdin().is_terminal() {
        confirm(&api::parse(api.get(&path, &[]).await?)?, selector.as_deref())?;
    }
    let verb = if selector.is_some() { "delete" } else { "purge" };
    let selection = selector.map(|selector| json!({ "selector": selector }));
    api.post_action(&format!("{path}/{verb}"), selection, ("deleted", json)).await
}

fn confirm(
    QueueView { name, figures, .. }: &QueueView,
    selector: Option<&str>,
) -> Result<(), Failure> {
    let waiting = output::messages((figures.ready + figures.delayed) as u64);
    let which = selector.map_or("all".into(), |selector| format!("those that match {selector:?}"));
    output::note(&format!("The queue {name:?} has {waiting} waiting. Delete {which}? [y/N]"));
    let answer = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::other("nothing was deleted")),
    }
}
