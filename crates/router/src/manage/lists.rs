//! Lists and snapshots of queues, subscriptions and topics. Each contains only what the user is
//! permitted to see.

use ferrymq_jms::{Destination, Kind, Refusal};
use ferrymq_store::{JournalStats, QueueId};
use ferrymq_system::clock::{self, Now};
use foldhash::HashSet;

use super::index::{Index, ListQuery, Page, Sort};
use super::manager::{Manager, QueueRef};
use super::sampler::current_stats;
use super::snapshots::{
    BrokerSnapshot, QueueSnapshot, StorageSnapshot, SubscriptionSnapshot, TopicSnapshot,
};
use super::stats_cache::{Row, StatsCache, search_text};
use crate::disk::Log;
use crate::resources::Shortage;

/// A function that returns the snapshot of a queue, or `None` if the queue is of another kind.
type MakeSnapshot<T> = fn(&Row, Now) -> Option<T>;

impl Manager {
    /// Returns the totals of the whole broker. The user must be a monitor.
    pub async fn overview(&self) -> Result<BrokerSnapshot, Refusal> {
        self.user().require_monitor()?;
        let (router, cache) = (self.router(), current_stats(self.router()).await);
        let logs = router.disk.stats(Log::Journal).zip(router.disk.stats(Log::Scratch));
        let in_doubt = super::branches::in_doubt_since(router);
        let age =
            |since: &i64| (clock::now().millis().saturating_sub(*since)).max(0).unsigned_abs();
        Ok(BrokerSnapshot {
            in_doubt: in_doubt.len(),
            oldest_in_doubt_ms: in_doubt.iter().min().map(age),
            version: env!("CARGO_PKG_VERSION").into(),
            started: cache.started.millis(),
            connections: router.connections.len(),
            queues: cache.queues.len(),
            topics: cache.topics.len(),
            subscriptions: cache.subscriptions.len(),
            dead_letters: cache.dead_letters,
            published: router.counts.published.get(),
            published_rate: cache.published.1,
            retained: cache.retained.0,
            retained_bytes: cache.retained.1,
            schedules: router.scheduler.len(),
            blocked_schedules: router.scheduler.blocked(),
            duplicates: router.counts.duplicates.get(),
            refused: router.counts.refused.get(),
            dropped: router.counts.dropped.get(),
            memory_used: router.memory().used(),
            memory_limit: router.memory().limit(),
            metadata_used: router.resources.metadata_in_use(),
            metadata_limit: router.resources.metadata().limit(),
            damaged: router.disk.quarantine().map_or(0, |quarantine| quarantine.count()),
            storage: logs.map(|(journal, scratch)| StorageSnapshot {
                journal_bytes: journal.bytes,
                scratch_bytes: scratch.bytes,
                short: matches!(router.resources.shortage(), Some(Shortage::Space(_))),
                syncs: journal.sync_count(),
                sync_latency_ms: cache
                    .sync_latency
                    .map(|latency| latency.as_micros() as f64 / 1000.0),
            }),
            shortage: router.shortage(),
            figures: cache.total().with_age(clock::now()),
        })
    }

    /// Returns the journal's statistics, if there is a journal. The user must be a monitor.
    pub fn journal_stats(&self) -> Result<Option<JournalStats>, Refusal> {
        self.user().require_monitor().map(|()| self.router().disk.stats(Log::Journal))
    }

    /// Lists the queues.
    pub async fn queues(&self, query: &ListQuery) -> Page<QueueSnapshot> {
        let cache = current_stats(self.router()).await;
        self.list(&cache, &cache.queues, query, Row::queue_snapshot)
    }

    /// Lists the dead-letter queues.
    pub async fn dead_letter_queues(&self, query: &ListQuery) -> Page<QueueSnapshot> {
        let cache = current_stats(self.router()).await;
        self.list(&cache, &cache.dead_letter_queues, query, Row::queue_snapshot)
    }

    /// Lists the subscriptions.
    pub async fn subscriptions(&self, query: &ListQuery) -> Page<SubscriptionSnapshot> {
        let cache = current_stats(self.router()).await;
        self.list(&cache, &cache.subscriptions, query, Row::subscription_snapshot)
    }

    /// Returns the `limit` deepest queues and the `limit` deepest subscriptions, deepest first. The
    /// user must be a monitor.
    pub async fn deepest(
        &self,
        limit: usize,
    ) -> Result<(Vec<QueueSnapshot>, Vec<SubscriptionSnapshot>), Refusal> {
        fn top<T>(
            cache: &StatsCache,
            of: &Index<QueueId>,
            limit: usize,
            make_snapshot: MakeSnapshot<T>,
        ) -> Vec<T> {
            let (ids, now) = (of.keys(Sort::Depth, false, ""), Now::read());
            ids.take(limit).filter_map(|id| make_snapshot(cache.rows.get(id)?, now)).collect()
        }
        self.user().require_monitor()?;
        let cache = current_stats(self.router()).await;
        let queues = top(&cache, &cache.queues, limit, Row::queue_snapshot);
        Ok((queues, top(&cache, &cache.subscriptions, limit, Row::subscription_snapshot)))
    }

    /// Returns the queue with this name.
    pub async fn queue(&self, name: &str) -> Result<QueueSnapshot, Refusal> {
        self.snapshot(&QueueRef::Queue(name.into()), Row::queue_snapshot).await
    }

    /// Returns the subscription with this id.
    pub async fn subscription(&self, id: u64) -> Result<SubscriptionSnapshot, Refusal> {
        self.snapshot(&QueueRef::Subscription(id), Row::subscription_snapshot).await
    }

    /// Lists the topics and wildcard patterns that have subscriptions.
    pub async fn topics(&self, query: &ListQuery) -> Page<TopicSnapshot> {
        let cache = current_stats(self.router()).await;
        let can_see =
            self.unless_admin(|topic: &Destination| self.check_destination(None, topic).is_ok());
        let page = cache.topic_index.page(query, can_see);
        page.filter_map(|name| {
            Some(self.topic_snapshot(&cache, name, cache.topics.get(name)?.iter().copied()))
        })
    }

    /// Returns a topic with the totals of the subscriptions that receive its messages. A topic
    /// without subscriptions is not an error.
    pub async fn topic(&self, name: &str) -> Result<TopicSnapshot, Refusal> {
        let (name, cache) = (self.authorized_topic(name)?, current_stats(self.router()).await);
        Ok(self.topic_snapshot(&cache, &name, self.subscription_ids(&cache, &name).into_iter()))
    }

    /// Lists the subscriptions that receive a topic's messages.
    pub async fn subscriptions_on(
        &self,
        topic: &str,
        query: &ListQuery,
    ) -> Result<Page<SubscriptionSnapshot>, Refusal> {
        let (name, cache) = (self.authorized_topic(topic)?, current_stats(self.router()).await);
        let mut index = Index::default();
        for row in self.subscription_ids(&cache, &name).iter().filter_map(|id| cache.rows.get(id)) {
            index.set(&row.queue.id, || search_text(&row.queue), &row.figures);
        }
        Ok(self.list(&cache, &index, query, Row::subscription_snapshot))
    }

    async fn snapshot<T>(
        &self,
        queue_ref: &QueueRef,
        make_snapshot: MakeSnapshot<T>,
    ) -> Result<T, Refusal> {
        let queue = self.find_authorized(queue_ref, None).await?;
        let mut cache = current_stats(self.router()).await;
        cache.read(&queue, None);
        let row = cache.rows.get(&queue.id);
        row.and_then(|row| make_snapshot(row, Now::read())).ok_or_else(|| queue_ref.not_found())
    }

    fn list<T>(
        &self,
        cache: &StatsCache,
        index: &Index<QueueId>,
        query: &ListQuery,
        make_snapshot: MakeSnapshot<T>,
    ) -> Page<T> {
        let now = Now::read();
        let can_see = self.unless_admin(|id: &QueueId| self.can_see(&cache.rows[id].queue));
        index.page(query, can_see).filter_map(|id| make_snapshot(cache.rows.get(id)?, now))
    }

    fn unless_admin<F>(&self, filter: F) -> Option<F> {
        (!self.user().is_admin()).then_some(filter)
    }

    fn authorized_topic(&self, name: &str) -> Result<Destination, Refusal> {
        let name = self.address(Kind::Topic, name)?.destination().clone();
        self.check_destination(None, &name).map(|()| name)
    }

    fn subscription_ids(&self, cache: &StatsCache, topic: &Destination) -> HashSet<QueueId> {
        match cache.topics.get(topic) {
            _ if !topic.is_pattern() => {
                self.router().subscriptions.matching(topic).iter().map(|queue| queue.id).collect()
            }
            pattern => pattern.cloned().unwrap_or_default(),
        }
    }

    fn topic_snapshot(
        &self,
        cache: &StatsCache,
        name: &Destination,
        subscription_ids: impl Iterator<Item = QueueId>,
    ) -> TopicSnapshot {
        let can_see = |id: &QueueId| cache.rows.get(id).is_some_and(|row| self.can_see(&row.queue));
        let subscription_ids: Vec<_> = subscription_ids.filter(can_see).collect();
        let rows = subscription_ids.iter().map(|id| &cache.rows[id]);
        let own = rows.filter(|row| row.queue.topics().eq([name]));
        TopicSnapshot {
            published_rate: own.clone().map(|row| row.figures.rates.enqueued).fold(0.0, f64::max),
            published_rate_exact: own.clone().any(|row| row.queue.filter().is_none()),
            name: name.name().into(),
            temporary: name.kind().is_temporary(),
            subscriptions: subscription_ids.len(),
            figures: cache.sum_of(&subscription_ids).with_age(clock::now()),
        }
    }
}
