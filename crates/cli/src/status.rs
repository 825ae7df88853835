//! `ferrymq status`, which shows whether the broker is ready, and its totals.

use bytesize::ByteSize;
use ferrymq_admin::Overview;
use http::{Method, StatusCode};
use serde_json::{Value, json};

use crate::failure::FailureKind;
use crate::{Failure, api, output};

const EXAMPLES: &str = "Examples:
  ferrymq status
  ferrymq status --api https://broker.example.com:8161 --user root --json

Anyone may ask whether it is ready. Once there are users, the totals are for administrators.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// Writes one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: api::BrokerOptions,
}

pub(crate) async fn run(Options { json, broker }: Options) -> Result<(), Failure> {
    let api = broker.open()?;
    let get = |path| api.request(Method::GET, path, String::new());
    let readiness = get("/readyz").await?;
    if readiness.0 != StatusCode::OK {
        return api.check_response(readiness).map(drop).inspect_err(|failure| {
            if json && failure.code == FailureKind::Unavailable {
                let _ = output::line(&output::json(&json!({ "ready": false })));
            }
        });
    }
    let answer = get("/api/overview").await?;
    let is_hidden = answer.0 == StatusCode::FORBIDDEN
        || answer.0 == StatusCode::UNAUTHORIZED && !api.has_login();
    let overview = (!is_hidden).then(|| api.check_response(answer)).transpose()?;
    match overview {
        _ if json => {
            let mut all =
                overview.map_or(Ok(Default::default()), api::parse::<serde_json::Map<_, _>>)?;
            all.insert("ready".into(), true.into());
            output::line(&output::json(&all))
        }
        Some(overview) => {
            let bridges = api.get("/api/bridges", &[]).await?;
            let links = link_rows(&bridges, &api.get("/api/network", &[]).await?);
            output::table(None, rows(api::parse(overview)?).chain(links))
        }
        None => output::line("ready; for the totals, log in as an administrator with --user"),
    }
}

fn rows(overview: Overview) -> impl Iterator<Item = [String; 2]> {
    let Overview { version, queues, subscriptions, connections, figures, .. } = overview;
    let size = |bytes: usize| ByteSize(bytes as u64);
    let (ready, delayed, unacked) = (figures.ready, figures.delayed, figures.unacknowledged);
    let (enqueued, acknowledged) = (figures.rates.enqueued, figures.rates.acknowledged);
    let waiting = |cause| format!("ready, but producers may be waiting: {cause}");
    let disk = overview
        .storage
        .map(|storage| ByteSize(storage.journal_bytes + storage.scratch_bytes).to_string());
    [
        ("status", overview.shortage.map_or("ready".into(), waiting)),
        ("version", version),
        ("up for", output::since(overview.started)),
        ("connections", connections.to_string()),
        ("consumers", figures.consumers.to_string()),
        ("queues", queues.to_string()),
        ("subscriptions", subscriptions.to_string()),
        ("messages", format!("{ready} ready, {delayed} delayed, {unacked} unacknowledged")),
        ("dead letters", overview.dead_letters.to_string()),
        ("each second", format!("{enqueued:.0} in, {acknowledged:.0} out")),
        ("memory", format!("{} of {}", size(overview.memory_used), size(overview.memory_limit))),
        (
            "metadata",
            format!("{} of {}", size(overview.metadata_used), size(overview.metadata_limit)),
        ),
        ("damaged", overview.damaged.to_string()),
        ("disk", disk.unwrap_or("none: nothing survives a restart".into())),
    ]
    .into_iter()
    .map(|(name, value)| [name.into(), value])
}

/// Returns a row for each bridge, each other node, and each peer that cannot be reached.
fn link_rows(bridges: &Value, network: &Value) -> Vec<[String; 2]> {
    let each = |list: &Value| list.as_array().cloned().unwrap_or_default().into_iter();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let bridges = each(&bridges["items"]).map(|bridge| {
        let state = match bridge["last_error"].as_str() {
            _ if bridge["connected"] == true => format!("up, {} moved", bridge["moved"]),
            error => format!("down: {}", error.unwrap_or("it is still dialling")),
        };
        [format!("bridge {}", text(&bridge["name"])), state]
    });
    let nodes = each(&network["nodes"]).map(|node| {
        let state = if node["linked"] == true { "up" } else { "down" };
        let waiting = &node["waiting_messages"];
        [format!("node {}", text(&node["name"])), format!("{state}, {waiting} waiting")]
    });
    let failures = each(&network["failures"]).map(|failure| {
        ["no link".into(), format!("to {}: {}", text(&failure["peer"]), text(&failure["error"]))]
    });
    bridges.chain(nodes).chain(failures).collect()
}
