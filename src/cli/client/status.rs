//! `ferrymq status`.

use bytesize::ByteSize;
use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::failure::Code;
use super::{Failure, api, output};
use ferrymq_router::manage::Overview;

const EXAMPLES: &str = "Examples:
  ferrymq status
  ferrymq status --api https://broker.example.com:8161 --user root --json

Anyone may ask whether it is ready. Once there are users, the totals are for administrators.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(in crate::cli) struct Options {
    /// Writes one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: api::Remote,
}

pub(super) async fn run(Options { json, broker }: Options) -> Result<(), Failure> {
    let api = broker.open()?;
    let ask = |path| api.ask(Method::GET, path, String::new());
    let readiness = ask("/readyz").await?;
    if readiness.0 != StatusCode::OK {
        return api.authenticate(readiness).map(drop).inspect_err(|failure| {
            if json && failure.code == Code::Unavailable {
                let _ = output::line(&output::json(&json!({ "ready": false })));
            }
        });
    }
    let answer = ask("/api/overview").await?;
    let is_hidden = answer.0 == StatusCode::FORBIDDEN
        || answer.0 == StatusCode::UNAUTHORIZED && !api.has_login();
    let overview = (!is_hidden).then(|| api.authenticate(answer)).transpose()?;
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
    let (ready, delayed, held) = (figures.ready, figures.delayed, figures.unacknowledged);
    let (enqueued, acknowledged) = (figures.rates.enqueued, figures.rates.acknowledged);
    let waiting = |cause| format!("ready, but producers may be waiting: {cause}");
    let disk = overview.storage.map(|it| ByteSize(it.journal_bytes + it.scratch_bytes).to_string());
    [
        ("status", overview.shortage.map_or("ready".into(), waiting)),
        ("version", version),
        ("up for", output::since(overview.started)),
        ("connections", connections.to_string()),
        ("consumers", figures.consumers.to_string()),
        ("queues", queues.to_string()),
        ("subscriptions", subscriptions.to_string()),
        ("messages", format!("{ready} ready, {delayed} delayed, {held} unacknowledged")),
        ("dead letters", overview.dead_letters.to_string()),
        ("each second", format!("{enqueued:.0} in, {acknowledged:.0} out")),
        ("memory", format!("{} of {}", size(overview.memory_used), size(overview.memory_limit))),
        ("disk", disk.unwrap_or("none: nothing survives a restart".into())),
    ]
    .into_iter()
    .map(|(name, value)| [name.into(), value])
}

/// One for each bridge, each other node, and each peer that is dialled in vain.
fn link_rows(bridges: &Value, network: &Value) -> Vec<[String; 2]> {
    let each = |list: &Value| list.as_array().cloned().unwrap_or_default().into_iter();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let bridges = each(&bridges["items"]).map(|it| {
        let state = match it["last_error"].as_str() {
            _ if it["connected"] == true => format!("up, {} moved", it["moved"]),
            error => format!("down: {}", error.unwrap_or("it is still dialling")),
        };
        [format!("bridge {}", text(&it["name"])), state]
    });
    let nodes = each(&network["nodes"]).map(|it| {
        let state = if it["linked"] == true { "up" } else { "down" };
        let waiting = &it["waiting_messages"];
        [format!("node {}", text(&it["name"])), format!("{state}, {waiting} waiting")]
    });
    let failures = each(&network["failures"])
        .map(|it| ["no link".into(), format!("to {}: {}", text(&it["peer"]), text(&it["error"]))]);
    bridges.chain(nodes).chain(failures).collect()
}
