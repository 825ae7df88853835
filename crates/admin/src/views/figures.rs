//! The message counts and rates that queues, subscriptions, topics and the broker all have.

use ferrymq_router::manage::HistorySpan;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

view! {
    /// The statistics of one queue or subscription, or the sum of several.
    #[schema(as = Figures)]
    pub struct FiguresView from Figures {
        /// The number of messages that are ready, delayed or unacknowledged.
        messages: usize,
        /// The number of messages that wait for a consumer.
        ready: usize,
        /// The number of messages that wait for their delivery time or for a retry.
        delayed: usize,
        /// The number of messages that are delivered and not yet acknowledged.
        unacknowledged: usize,
        /// The total size of the messages.
        bytes: usize,
        /// The number of consumers.
        consumers: usize,
        /// The time at which the oldest message that is not delayed reached the broker.
        oldest_arrived: Option<i64>,
        /// The age in milliseconds of the oldest message that is not delayed.
        oldest_age_ms: Option<u64>,
        /// The cumulative counters.
        counts: CountersView,
        /// The current rates.
        rates: RatesView,
    }
}

view! {
    /// Counters of what has happened to messages since the broker started or the queue was created.
    #[schema(as = Tally)]
    pub struct CountersView from MessageCounters {
        /// The number of messages that were added.
        enqueued: u64,
        /// The number of deliveries. A message that is redelivered counts more than once.
        delivered: u64,
        /// The number of messages that were acknowledged.
        acknowledged: u64,
        /// The number of deliveries that were marked as redelivered.
        redelivered: u64,
        /// The number of messages that were dead-lettered.
        dead_lettered: u64,
        /// The number of messages that expired.
        expired: u64,
        /// The number of messages that a full queue dropped to make room.
        #[serde(default)]
        overflow_dropped: u64,
        /// The number of messages that an operator purged, deleted, moved or replayed.
        removed: u64,
    }
}

view! {
    /// Rates over the last second. The first request after a minute without requests gets the
    /// average since the previous request.
    #[schema(as = Rates)]
    pub struct RatesView from Rates {
        /// The number of messages added per second.
        enqueued: f64,
        /// The number of deliveries per second.
        delivered: f64,
        /// The number of messages acknowledged per second.
        acknowledged: f64,
    }
}

view! {
    /// The depth at one moment, and the rates that led up to it.
    pub(crate) struct Point from HistoryPoint {
        /// The time of the sample.
        at: i64,
        /// The number of messages at that time.
        messages: usize,
        /// The rates since the previous point.
        rates: RatesView,
        /// For the whole broker, the number of messages that were published per second.
        published: Option<f64>,
    }
}

/// The query parameters of a history.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(crate) struct HistoryParams {
    #[param(inline)]
    span: Option<Span>,
}

/// How far back a history goes. `recent` has a point for each second of up to five minutes, and is
/// recorded only while it is being requested. `hour` has a point for every ten seconds of the last
/// hour, and is always recorded.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Span {
    Recent,
    Hour,
}

impl From<HistoryParams> for HistorySpan {
    fn from(HistoryParams { span }: HistoryParams) -> Self {
        match span {
            None | Some(Span::Recent) => Self::Recent,
            Some(Span::Hour) => Self::Hour,
        }
    }
}
