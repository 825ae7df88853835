//! `ferrymq queues`, which lists the queues and their statistics.

use bytesize::ByteSize;
use ferrymq_admin::QueueView;

use crate::{Failure, api, output};

const EXAMPLES: &str = "Examples:
  ferrymq queues
  ferrymq queues --sort age --limit 10
  ferrymq queues --dead-letters --json | jq -r .name";

const HEADINGS: [&str; 10] = [
    "QUEUE",
    ">READY",
    ">DELAYED",
    ">UNACKED",
    ">SIZE",
    ">OLDEST",
    ">CONSUMERS",
    ">IN/S",
    ">OUT/S",
    "",
];

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// Lists only those with this in their name, in any case
    search: Option<String>,
    /// Lists only dead-letter queues
    #[arg(long)]
    dead_letters: bool,
    /// By name, or with the most first
    #[arg(long, value_name = "BY", value_parser = ["name", "depth", "age", "rate", "consumers"])]
    sort: Option<String>,
    /// Lists at most this many
    #[arg(long, short = 'n', value_name = "COUNT")]
    limit: Option<std::num::NonZeroUsize>,
    /// Writes each queue as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: api::BrokerOptions,
}

pub(crate) async fn run(options: Options) -> Result<(), Failure> {
    let Options { search, dead_letters, sort, limit, json, broker } = options;
    let path = if dead_letters { "/api/dead-letters" } else { "/api/queues" };
    let (query, mut rows) = ([("search", search), ("sort", sort)], Vec::new());
    let visit = |queue| match json {
        true => output::line(&output::json(&queue)),
        false => api::parse(queue).map(|queue| rows.push(row(queue))),
    };
    let limit = limit.map_or(usize::MAX, usize::from);
    broker.open()?.list((path, "offset"), &query, limit, visit).await?;
    if !rows.is_empty() {
        output::table(Some(HEADINGS), rows)?;
    } else if !json {
        output::note(
            "no queues to list; one is made on first use, as by `ferrymq send NAME hello`",
        );
    }
    Ok(())
}

fn row(QueueView { name, paused, figures, .. }: QueueView) -> [String; 10] {
    [
        name,
        figures.ready.to_string(),
        figures.delayed.to_string(),
        figures.unacknowledged.to_string(),
        ByteSize(figures.bytes as u64).to_string(),
        figures.oldest_age_ms.map_or("-".into(), output::age),
        figures.consumers.to_string(),
        format!("{:.0}", figures.rates.enqueued),
        format!("{:.0}", figures.rates.acknowledged),
        if paused { "paused" } else { "" }.into(),
    ]
}
