//! The `/metrics` route, which serves the OpenMetrics text format that Prometheus scrapes.

mod group;
mod process;

use std::fmt;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use ferrymq_router::manage::{
    BrokerSnapshot, Figures, Manager, QueueSnapshot, SubscriptionSnapshot,
};
use ferrymq_store::JournalStats;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;
use serde::Deserialize;
use utoipa::IntoParams;

use self::process::Process;
use crate::context::Context;
use crate::error::Error;
use crate::extract::{Login, Monitor, QueryParams};
use crate::links::{BridgeView, NodeView};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A metric's name, type and help text, and the function that reads its value.
type Metric<T> = (&'static str, MetricType, &'static str, fn(&T) -> u64);

type Labels = Vec<(&'static str, String)>;

/// The metrics that exist for the whole broker, for each queue and for each subscription.
const FIGURES: [Metric<Figures>; 14] = [
    ("messages", Gauge, "Messages in any state", |figures| figures.messages as u64),
    ("messages_ready", Gauge, "Messages that await a consumer", |figures| figures.ready as u64),
    ("messages_delayed", Gauge, "Messages that await their time or a retry", |figures| {
        figures.delayed as u64
    }),
    ("messages_unacknowledged", Gauge, "Messages that consumers have", |figures| {
        figures.unacknowledged as u64
    }),
    ("message_bytes", Gauge, "The size of the messages", |figures| figures.bytes as u64),
    ("consumers", Gauge, "Consumers", |figures| figures.consumers as u64),
    ("enqueued", Counter, "Messages that joined a queue", |figures| figures.counts.enqueued),
    ("delivered", Counter, "Deliveries", |figures| figures.counts.delivered),
    ("acknowledged", Counter, "Messages that were consumed", |figures| figures.counts.acknowledged),
    ("redelivered", Counter, "Deliveries marked as redelivered", |figures| {
        figures.counts.redelivered
    }),
    ("dead_lettered", Counter, "Messages that failed for good", |figures| {
        figures.counts.dead_lettered
    }),
    ("expired", Counter, "Messages that expired", |figures| figures.counts.expired),
    ("overflow_dropped", Counter, "Messages that a full queue dropped", |figures| {
        figures.counts.overflow_dropped
    }),
    ("removed", Counter, "Messages that an operator deleted or moved", |figures| {
        figures.counts.removed
    }),
];

const BROKER: [Metric<BrokerSnapshot>; 18] = [
    ("start_time_seconds", Gauge, "When the broker started", |broker| {
        broker.started.unsigned_abs() / 1000
    }),
    ("connections", Gauge, "Clients that are connected", |broker| broker.connections as u64),
    ("queues", Gauge, "Queues", |broker| broker.queues as u64),
    ("subscriptions", Gauge, "Subscriptions on topics", |broker| broker.subscriptions as u64),
    ("dead_letters", Gauge, "Messages in dead-letter queues", |broker| broker.dead_letters as u64),
    ("published", Counter, "Messages that were accepted, each counted once", |broker| {
        broker.published
    }),
    ("schedules_blocked", Gauge, "Schedules that cannot send", |broker| {
        broker.blocked_schedules as u64
    }),
    ("duplicates", Counter, "Sends that repeated a duplicate id", |broker| broker.duplicates),
    ("refused_sends", Counter, "Sends and commits that were refused", |broker| broker.refused),
    (
        "dropped",
        Counter,
        "Messages dropped with a temporary destination or from a dead-letter cycle",
        |broker| broker.dropped,
    ),
    ("memory_used_bytes", Gauge, "The memory that messages hold", |broker| {
        broker.memory_used as u64
    }),
    ("memory_limit_bytes", Gauge, "The memory that they may hold", |broker| {
        broker.memory_limit as u64
    }),
    ("metadata_used_bytes", Gauge, "The memory that queues and their indexes hold", |broker| {
        broker.metadata_used as u64
    }),
    ("metadata_limit_bytes", Gauge, "The memory that they may hold", |broker| {
        broker.metadata_limit as u64
    }),
    ("damaged_messages", Gauge, "Damaged messages that are set aside", |broker| {
        broker.damaged as u64
    }),
    ("xa_in_doubt", Gauge, "XA branches that are prepared and have not ended", |broker| {
        broker.in_doubt as u64
    }),
    ("xa_oldest_in_doubt_seconds", Gauge, "For how long the oldest has been prepared", |broker| {
        broker.oldest_in_doubt_ms.unwrap_or(0) / 1000
    }),
    ("producers_blocked", Gauge, "1 while sends may wait for room", |broker| {
        broker.shortage.is_some().into()
    }),
];

const RETAINED: [Metric<SubscriptionSnapshot>; 2] = [
    ("retained_messages", Gauge, "Messages that it keeps for replays", |retained| {
        retained.figures.messages as u64
    }),
    ("retained_bytes", Gauge, "The size of those messages", |retained| {
        retained.figures.bytes as u64
    }),
];

const BRIDGES: [Metric<BridgeView>; 4] = [
    ("connected", Gauge, "1 while it is connected", |bridge| bridge.connected.into()),
    ("moved", Counter, "Messages that the target has confirmed", |bridge| bridge.moved),
    ("dead_lettered", Counter, "Messages that the target refused", |bridge| bridge.dead_lettered),
    ("looped", Counter, "Messages that had crossed before", |bridge| bridge.looped),
];

const NODES: [Metric<NodeView>; 4] = [
    ("linked", Gauge, "1 while there is a link to the node", |node| node.linked.into()),
    ("waiting_messages", Gauge, "Messages on their way to it", |node| node.waiting_messages as u64),
    ("sent", Counter, "Messages that it has confirmed", |node| node.sent),
    ("received", Counter, "Messages that have come from it", |node| node.received),
];

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(crate) struct MetricsParams {
    /// Limits the series to this many of the deepest queues, and as many of the deepest
    /// subscriptions. By default there is no limit.
    top: Option<usize>,
}

/// The data for one response.
#[derive(Debug)]
struct Scrape {
    overview: BrokerSnapshot,
    journal: Option<JournalStats>,
    queues: Vec<Series>,
    subscriptions: Vec<Series>,
    retained: Vec<SubscriptionSnapshot>,
    bridges: Vec<BridgeView>,
    nodes: Vec<NodeView>,
}

/// The labels and values of one queue, of one subscription or of the whole broker.
#[derive(Debug)]
struct Series {
    labels: Labels,
    figures: Figures,
    paused: bool,
}

/// Returns the metrics for Prometheus. A standby or a follower has only those of its own process.
#[utoipa::path(get, path = "/metrics", tag = "broker", params(MetricsParams),
    responses((status = OK, description = "The metrics as OpenMetrics text",
        body = String, content_type = "application/openmetrics-text")))]
pub(crate) async fn metrics(
    _: Monitor,
    Login(user): Login,
    State(context): State<Context>,
    QueryParams(params): QueryParams<MetricsParams>,
) -> Result<impl IntoResponse, Error> {
    let mut registry = Registry::with_prefix("ferrymq");
    if let Some(group) = &context.group {
        registry.register_collector(Box::new(group.view()));
    }
    let router = context.active().ok().map(|(router, _)| router);
    registry.register_collector(Box::new(Process::read(&context, router.is_some()).await));
    let page = match router {
        Some(router) => {
            with_broker(registry, &Manager::new(router, user), &context, params).await?
        }
        None => encode(&registry),
    };
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], page))
}

fn encode(registry: &Registry) -> String {
    let mut page = String::new();
    text::encode(&mut page, registry).expect("encoding metrics into a string cannot fail");
    page
}

/// Returns the page that has the metrics of `registry` and those of the broker.
async fn with_broker(
    mut registry: Registry,
    manager: &Manager,
    context: &Context,
    params: MetricsParams,
) -> Result<String, Error> {
    let (overview, journal) = (manager.overview().await?, manager.journal_stats()?);
    let (queues, subscriptions) = manager.deepest(params.top.unwrap_or(usize::MAX)).await?;
    let (bridges, nodes) = (context.bridges(manager)?, context.network(manager)?.nodes);
    let is_small = queues.len() + subscriptions.len() < 100;
    let encode = move || {
        // Temporary queues and non-durable subscriptions are left out, because their short-lived
        // names would make the number of series in Prometheus grow without limit.
        let queues =
            queues.into_iter().filter(|queue| !queue.temporary).map(Series::from).collect();
        let durable = subscriptions.into_iter().filter(|subscription| subscription.durable);
        let (retained, durable): (_, Vec<_>) =
            durable.partition(|subscription| subscription.retained);
        let subscriptions = durable.into_iter().map(Series::from).collect();
        let scrape = Scrape { overview, journal, queues, subscriptions, retained, bridges, nodes };
        registry.register_collector(Box::new(scrape));
        encode(&registry)
    };
    Ok(match is_small {
        true => encode(),
        false => tokio::task::spawn_blocking(encode)
            .await
            .expect("the task that encodes the metrics completes"),
    })
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, kind, help, value) in BROKER {
            encode_value(
                encoder.encode_descriptor(name, help, None, kind)?,
                kind,
                value(&self.overview),
            )?;
        }
        self.encode_storage(&mut encoder)?;
        encode_named(&mut encoder, "bridge", &BRIDGES, &self.bridges, |bridge| &bridge.name)?;
        encode_named(&mut encoder, "node", &NODES, &self.nodes, |node| &node.name)?;
        encode_named(&mut encoder, "topic", &RETAINED, &self.retained, |retained| {
            &retained.topics[0]
        })?;
        let broker =
            Series { labels: Labels::new(), figures: self.overview.figures, paused: false };
        encode_series(&mut encoder, "", &[broker])?;
        for (prefix, all) in [("queue_", &self.queues), ("subscription_", &self.subscriptions)] {
            encode_series(&mut encoder, prefix, all)?;
            let name = format!("{prefix}paused");
            let mut family =
                encoder.encode_descriptor(&name, "1 while it is paused", None, Gauge)?;
            for series in all {
                encode_value(family.encode_family(&series.labels)?, Gauge, series.paused.into())?;
            }
        }
        Ok(())
    }
}

impl Scrape {
    fn encode_storage(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let Some((storage, journal)) = self.overview.storage.as_ref().zip(self.journal.as_ref())
        else {
            return Ok(());
        };
        for (name, help, value) in [
            ("journal_bytes", "The size of the journal", storage.journal_bytes),
            ("scratch_bytes", "The size of non-persistent overflow", storage.scratch_bytes),
            ("disk_short", "1 while disk_free or journal_size is reached", storage.short.into()),
        ] {
            encode_value(encoder.encode_descriptor(name, help, None, Gauge)?, Gauge, value)?;
        }
        let bounds = JournalStats::BOUNDS.into_iter().chain([f64::INFINITY]);
        let buckets: Vec<_> = bounds.zip(journal.syncs).collect();
        let (sum, help) = (journal.sync_time.as_secs_f64(), "The time to write and sync a batch");
        encoder
            .encode_descriptor("journal_sync_seconds", help, None, MetricType::Histogram)?
            .encode_histogram::<NoLabelSet>(sum, journal.sync_count(), &buckets, None)
    }
}

fn encode_series(encoder: &mut DescriptorEncoder<'_>, prefix: &str, all: &[Series]) -> fmt::Result {
    for (name, kind, help, value) in FIGURES {
        let name = [prefix, name].concat();
        let mut family = encoder.encode_descriptor(&name, help, None, kind)?;
        for series in all {
            encode_value(family.encode_family(&series.labels)?, kind, value(&series.figures))?;
        }
    }
    let name = format!("{prefix}oldest_message_age_seconds");
    let help = "The age of the oldest message that is due, unacknowledged or awaiting a retry";
    let mut family = encoder.encode_descriptor(&name, help, None, Gauge)?;
    all.iter().try_for_each(|series| {
        let age = series.figures.oldest_age_ms.unwrap_or(0) as f64 / 1000.0;
        family.encode_family(&series.labels)?.encode_gauge(&age)
    })
}

/// Encodes the metrics of bridges, nodes or topics. `noun` is the prefix of each metric's name, and the
/// name of its label.
fn encode_named<T>(
    encoder: &mut DescriptorEncoder<'_>,
    noun: &'static str,
    metrics: &[Metric<T>],
    all: &[T],
    name_of: fn(&T) -> &str,
) -> fmt::Result {
    for &(name, kind, help, value) in metrics.iter().filter(|_| !all.is_empty()) {
        let name = format!("{noun}_{name}");
        let mut family = encoder.encode_descriptor(&name, help, None, kind)?;
        for item in all {
            encode_value(
                family.encode_family(&vec![(noun, name_of(item).to_owned())])?,
                kind,
                value(item),
            )?;
        }
    }
    Ok(())
}

fn encode_value(mut encoder: MetricEncoder<'_>, kind: MetricType, value: u64) -> fmt::Result {
    match kind {
        Counter => encoder.encode_counter::<NoLabelSet, _, u64>(&value, None),
        _ => encoder.encode_gauge(&value),
    }
}

impl From<QueueSnapshot> for Series {
    fn from(QueueSnapshot { name, figures, paused, .. }: QueueSnapshot) -> Self {
        Self { labels: vec![("queue", name)], figures, paused }
    }
}

impl From<SubscriptionSnapshot> for Series {
    fn from(view: SubscriptionSnapshot) -> Self {
        let labels = vec![
            ("id", view.id.to_string()),
            ("topic", view.topics.join(",")),
            ("subscription", view.name.unwrap_or_default()),
            ("client_id", view.client_id.unwrap_or_default()),
        ];
        Self { labels, figures: view.figures, paused: view.paused }
    }
}
