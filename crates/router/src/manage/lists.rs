//! Lists and single views, of only what the user may see.

use super::sampler::look;
use ferrymq_jms::{Condition, Destination, Kind, Refusal, Timestamp};
use foldhash::HashSet;

use super::census::{StatsCache, search_text};
use super::index::{Index, Listing, Page, Sort};
use super::views::{
    ConsumerView, Figures, Overview, Point, QueueView, StorageView, SubscriptionView, TopicView,
};
use super::{Manager, QueueRef};
use crate::disk::Log;
use crate::queue::Queue;
use ferrymq_store::{AdminFlags, JournalStats, QueueId};
use ferrymq_system::clock;

/// Makes a view of a queue, if it is of the right kind.
type Show<T> = fn(&Queue, Figures, AdminFlags) -> Option<T>;

impl Manager {
    /// For administrators.
    pub async fn overview(&self) -> Result<Overview, Refusal> {
        self.require_admin()?;
        let (router, census) = (&self.router, look(&self.router).await);
        let logs = router.disk.stats(Log::Journal).zip(router.disk.stats(Log::Scratch));
        Ok(Overview {
            version: env!("CARGO_PKG_VERSION").into(),
            started: census.started.millis(),
            connections: router.connections.len(),
            queues: census.queues.len(),
            topics: census.topics.len(),
            subscriptions: census.subscriptions.len(),
            dead_letters: census.dead_letters,
            duplicates: router.counts.duplicates.get(),
            dropped: router.counts.dropped.get(),
            memory_used: router.memory.held(),
            memory_limit: router.memory.limit(),
            storage: logs.map(|(journal, scratch)| StorageView {
                journal_bytes: journal.bytes,
                scratch_bytes: scratch.bytes,
                short: !router.resources.has_disk_room(),
                syncs: journal.sync_count(),
                sync_latency_ms: census.sync_latency.map(|it| it.as_micros() as f64 / 1000.0),
            }),
            shortage: router.resource_alarm(),
            figures: census.total().at(clock::now()),
        })
    }

    /// How long the journal's syncs have taken. For administrators.
    pub fn journal_stats(&self) -> Result<Option<JournalStats>, Refusal> {
        self.require_admin().map(|()| self.router.disk.stats(Log::Journal))
    }

    /// The last minutes of one queue or, for administrators, of the whole broker. Points are kept
    /// only while somebody asks for them.
    pub async fn history(&self, of: Option<&QueueRef>) -> Result<Vec<Point>, Refusal> {
        let Some(which) = of else {
            self.require_admin()?;
            return Ok(look(&self.router).await.history.iter().copied().collect());
        };
        let queue = self.open(which, None).await?;
        Ok(look(&self.router).await.chart(queue.id, clock::Now::read()))
    }

    pub async fn queues(&self, listing: &Listing) -> Page<QueueView> {
        let census = look(&self.router).await;
        self.list(&census, &census.queues, listing, Queue::as_queue)
    }

    pub async fn dead_letter_queues(&self, listing: &Listing) -> Page<QueueView> {
        let census = look(&self.router).await;
        self.list(&census, &census.dead_letter_queues, listing, Queue::as_queue)
    }

    pub async fn subscriptions(&self, listing: &Listing) -> Page<SubscriptionView> {
        let census = look(&self.router).await;
        self.list(&census, &census.subscriptions, listing, Queue::as_subscription)
    }

    /// Up to `most` queues and as many subscriptions, the deepest first. For administrators.
    pub async fn deepest(
        &self,
        most: usize,
    ) -> Result<(Vec<QueueView>, Vec<SubscriptionView>), Refusal> {
        fn top<T>(census: &StatsCache, of: &Index<QueueId>, most: usize, show: Show<T>) -> Vec<T> {
            let (ids, now) = (of.keys(Sort::Depth, false, ""), clock::now());
            ids.take(most).filter_map(|id| view(census, *id, now, show)).collect()
        }
        self.require_admin()?;
        let census = look(&self.router).await;
        let queues = top(&census, &census.queues, most, Queue::as_queue);
        Ok((queues, top(&census, &census.subscriptions, most, Queue::as_subscription)))
    }

    pub async fn queue(&self, name: &str) -> Result<QueueView, Refusal> {
        self.show(&QueueRef::Queue(name.into()), Queue::as_queue).await
    }

    pub async fn subscription(&self, id: u64) -> Result<SubscriptionView, Refusal> {
        self.show(&QueueRef::Subscription(id), Queue::as_subscription).await
    }

    /// The topics and patterns that have subscriptions.
    pub async fn topics(&self, listing: &Listing) -> Page<TopicView> {
        let census = look(&self.router).await;
        let sees =
            self.unless_admin(|topic: &Destination| self.check_destination(None, topic).is_ok());
        let page = census.topic_index.page(listing, sees);
        page.filter_map(|name| {
            Some(self.topic_view(&census, name, census.topics.get(name)?.iter().copied()))
        })
    }

    /// A topic with all subscriptions that a message sent to it reaches, of which there may be none.
    pub async fn topic(&self, name: &str) -> Result<TopicView, Refusal> {
        let (name, census) = (self.topic_named(name)?, look(&self.router).await);
        Ok(self.topic_view(&census, &name, self.members(&census, &name).into_iter()))
    }

    /// The subscriptions of [`Self::topic`].
    pub async fn subscriptions_on(
        &self,
        topic: &str,
        listing: &Listing,
    ) -> Result<Page<SubscriptionView>, Refusal> {
        let (name, census) = (self.topic_named(topic)?, look(&self.router).await);
        let mut index = Index::default();
        for row in self.members(&census, &name).iter().filter_map(|id| census.rows.get(id)) {
            index.set(&row.queue.id, || search_text(&row.queue), &row.figures);
        }
        Ok(self.list(&census, &index, listing, Queue::as_subscription))
    }

    /// Those of one queue, oldest first. Or else all, by their queues and then their subscriptions,
    /// each with the most consumers first; a search is for the names of those.
    pub async fn consumers(
        &self,
        of: Option<&QueueRef>,
        listing: &Listing,
    ) -> Result<Page<ConsumerView>, Refusal> {
        if listing.sort != Sort::default() || listing.reverse {
            return Err(Condition::Unsupported.because("consumers cannot be sorted"));
        }
        let views = |queue: &Queue| {
            let figures = queue.lock().consumer_figures();
            figures.into_iter().map(|it| queue.consumer_view(it)).collect::<Vec<_>>()
        };
        if let Some(which) = of {
            let all = views(&*self.open(which, None).await?);
            let total = all.len();
            return Ok(listing.page(all.into_iter(), Some(total)));
        }
        let census = look(&self.router).await;
        let sources = [&census.queues, &census.subscriptions].into_iter().flat_map(|index| {
            let rows = index.keys(Sort::Consumers, false, &listing.search);
            rows.map(|id| &census.rows[id]).take_while(|row| row.figures.consumers > 0)
        });
        let all = sources.filter(|row| self.sees(&row.queue)).flat_map(|row| views(&row.queue));
        let is_whole = self.user.is_admin() && listing.search.is_empty();
        Ok(listing.page(all, is_whole.then(|| census.total().consumers)))
    }

    async fn show<T>(&self, which: &QueueRef, show: Show<T>) -> Result<T, Refusal> {
        let queue = self.open(which, None).await?;
        let mut census = look(&self.router).await;
        census.read(&queue, None);
        view(&census, queue.id, clock::now(), show).ok_or_else(|| which.not_found())
    }

    fn list<T>(
        &self,
        census: &StatsCache,
        index: &Index<QueueId>,
        listing: &Listing,
        show: Show<T>,
    ) -> Page<T> {
        let now = clock::now();
        let sees = self.unless_admin(|id: &QueueId| self.sees(&census.rows[id].queue));
        index.page(listing, sees).filter_map(|id| view(census, *id, now, show))
    }

    fn unless_admin<F>(&self, filter: F) -> Option<F> {
        (!self.user.is_admin()).then_some(filter)
    }

    fn topic_named(&self, name: &str) -> Result<Destination, Refusal> {
        let name = self.address(Kind::Topic, name)?.destination().clone();
        self.check_destination(None, &name).map(|()| name)
    }

    fn members(&self, census: &StatsCache, topic: &Destination) -> HashSet<QueueId> {
        match census.topics.get(topic) {
            _ if !topic.is_pattern() => {
                self.router.subscriptions.matching(topic).iter().map(|queue| queue.id).collect()
            }
            pattern => pattern.cloned().unwrap_or_default(),
        }
    }

    fn topic_view(
        &self,
        census: &StatsCache,
        name: &Destination,
        members: impl Iterator<Item = QueueId>,
    ) -> TopicView {
        let sees = |id: &QueueId| census.rows.get(id).is_some_and(|row| self.sees(&row.queue));
        let members: Vec<_> = members.filter(sees).collect();
        TopicView {
            name: name.name().into(),
            temporary: name.kind().is_temporary(),
            subscriptions: members.len(),
            figures: census.sum_of(&members).at(clock::now()),
        }
    }
}

fn view<T>(census: &StatsCache, id: QueueId, now: Timestamp, show: Show<T>) -> Option<T> {
    let row = census.rows.get(&id)?;
    show(&row.queue, row.figures.at(now), row.orders)
}
