//! `ferrymq schedules` and `ferrymq unschedule`, which list and cancel repeating and cron schedules.

use clap::ArgGroup;
use clap::builder::NonEmptyStringValueParser;
use ferrymq_admin::ScheduleView;
use ferrymq_system::clock;
use http::{Method, StatusCode};
use serde_json::{Map, Value, json};

use crate::{Failure, api, output};

const LIST_EXAMPLES: &str = "Examples:
  ferrymq schedules
  ferrymq schedules reports --json | jq -r .id";

const CANCEL_EXAMPLES: &str = "Examples:
  ferrymq unschedule ID:ferrymq-1798784061755-0
  ferrymq unschedule --to /topic/reports --owner shop

The messages that a schedule has already sent remain.";

const HEADINGS: [&str; 7] = ["ID", "DESTINATION", "TIMING", "NEXT", ">SENT", "USER", ""];

#[derive(clap::Args)]
#[command(after_help = LIST_EXAMPLES)]
pub struct ListOptions {
    /// Lists only those with this in their address, in any case
    search: Option<String>,
    /// Lists at most this many
    #[arg(long, short = 'n', value_name = "COUNT")]
    limit: Option<std::num::NonZeroUsize>,
    /// Writes each schedule as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: api::BrokerOptions,
}

#[derive(clap::Args)]
#[command(after_help = CANCEL_EXAMPLES)]
#[command(group = ArgGroup::new("which").args(["id", "to", "owner"]).required(true).multiple(true))]
pub struct CancelOptions {
    /// The schedule's id
    #[arg(conflicts_with_all = ["to", "owner"], value_parser = NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// Cancels every schedule that sends to this address
    #[arg(long, value_name = "ADDRESS", value_parser = NonEmptyStringValueParser::new())]
    to: Option<String>,
    /// Cancels every schedule of this user
    #[arg(long, value_name = "USER", value_parser = NonEmptyStringValueParser::new())]
    owner: Option<String>,
    /// Writes the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: api::BrokerOptions,
}

pub(crate) async fn list(options: ListOptions) -> Result<(), Failure> {
    let (ListOptions { search, limit, json, broker }, mut rows) = (options, Vec::new());
    let visit = |schedule| match json {
        true => output::line(&output::json(&schedule)),
        false => api::parse(schedule).map(|schedule| rows.push(row(schedule))),
    };
    let limit = limit.map_or(usize::MAX, usize::from);
    broker.open()?.list(("/api/schedules", "offset"), &[("search", search)], limit, visit).await?;
    if !rows.is_empty() {
        output::table(Some(HEADINGS), rows)?;
    } else if !json {
        output::note("no schedules to list");
    }
    Ok(())
}

pub(crate) async fn cancel(options: CancelOptions) -> Result<(), Failure> {
    let CancelOptions { id, to, owner, json, broker } = options;
    let api = broker.open()?;
    let answer = if let Some(id) = id {
        let path = format!("/api/schedules/{}", api::segment(&id));
        api.request(Method::DELETE, &path, String::new()).await?
    } else {
        let fields = [("destination", to), ("user", owner)].into_iter();
        let body: Map<_, _> =
            fields.filter_map(|(name, value)| Some((name.into(), value?.into()))).collect();
        api.request(Method::POST, "/api/schedules/cancel", Value::from(body).to_string()).await?
    };
    let cancelled: u64 = match answer {
        (StatusCode::NO_CONTENT, _) => 1,
        answer => api::parse(api.check_response(answer)?["cancelled"].clone())?,
    };
    output::line(&match (json, cancelled) {
        (true, _) => output::json(&json!({ "cancelled": cancelled })),
        (false, 1) => "cancelled 1 schedule".into(),
        (false, _) => format!("cancelled {cancelled} schedules"),
    })
}

fn row(schedule: ScheduleView) -> [String; 7] {
    let timing = schedule.timing();
    [
        schedule.id,
        schedule.destination,
        timing,
        clock::rfc3339(schedule.next).unwrap_or("never".into()),
        schedule.fired.to_string(),
        schedule.user.unwrap_or("-".into()),
        schedule.blocked.map(|reason| format!("blocked: {reason}")).unwrap_or_default(),
    ]
}
