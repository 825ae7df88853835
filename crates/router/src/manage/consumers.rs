//! Lists consumers, and finds out how many messages wait for one.

use ferrymq_jms::{Condition, Refusal, Subscribe, Target};

use super::connections::ClientSnapshot;
use super::index::{ListQuery, Page, Sort};
use super::manager::{Manager, QueueRef};
use super::sampler::current_stats;
use super::snapshots::ConsumerSnapshot;
use crate::queue::{ConsumerFigures, Queue};
use crate::router::Router;
use crate::subscriptions::Subscription;

impl Manager {
    /// Lists the consumers of one queue, oldest first. Without a queue, lists all consumers, grouped
    /// by queue and then by subscription, with the largest groups first.
    ///
    /// A search matches the names of the queues and subscriptions, and for an administrator also
    /// those of the clients.
    pub async fn consumers(
        &self,
        of: Option<&QueueRef>,
        query: &ListQuery,
    ) -> Result<Page<ConsumerSnapshot>, Refusal> {
        if query.sort != Sort::default() || query.reverse {
            return Err(Condition::Unsupported.because("consumers cannot be sorted"));
        }
        let only = match of {
            Some(queue_ref) => Some(self.find_authorized(queue_ref, None).await?),
            None => None,
        };
        let (cache, search) = (current_stats(self.router()).await, query.search_text());
        let is_match = |(queue, figures): &(&Queue, ConsumerFigures)| {
            search.is_empty()
                || cache.name_contains(queue.id, &search)
                || self.client_matches(figures.connection, &search)
        };
        let page = if let Some(queue) = &only {
            let all: Vec<_> = consumers_of(queue).filter(is_match).collect();
            let total = all.len();
            query.page(all.into_iter(), Some(total))
        } else {
            let visible = cache.with_consumers().filter(|queue| self.can_see(queue));
            let all = visible.flat_map(|queue| consumers_of(queue)).filter(is_match);
            let is_unfiltered = self.user().is_admin() && search.is_empty();
            query.page(all, is_unfiltered.then(|| cache.total().consumers))
        };
        Ok(self.consumer_snapshots(page))
    }

    /// Lists the consumers of one connection. The user must be an administrator. A search matches
    /// the names of the queues and subscriptions.
    pub async fn consumers_on(
        &self,
        connection: u64,
        query: &ListQuery,
    ) -> Result<Page<ConsumerSnapshot>, Refusal> {
        self.require_admin()?;
        let (cache, search) = (current_stats(self.router()).await, query.search_text());
        let queues = cache.with_consumers().filter(|queue| cache.name_contains(queue.id, &search));
        let all = queues.flat_map(|queue| consumers_of(queue));
        let own = all.filter(|(_, figures)| figures.connection == connection);
        Ok(self.consumer_snapshots(query.page(own, None)))
    }

    fn consumer_snapshots(&self, page: Page<(&Queue, ConsumerFigures)>) -> Page<ConsumerSnapshot> {
        page.filter_map(|(queue, figures)| {
            let ClientSnapshot { kind, name } = self.client(figures.connection);
            Some(ConsumerSnapshot {
                queue: queue.name().map(|name| name.name().into()),
                subscription: queue.subscription().map(|_| queue.id),
                source: queue.to_string(),
                client_kind: kind,
                client: name,
                figures,
            })
        })
    }
}

impl Router {
    /// Returns the number and total size of the messages in the queue or named subscription that
    /// `request` would consume from.
    pub fn backlog_of(&self, request: &Subscribe) -> (usize, usize) {
        let Target { destination, subscription } = &request.address.targets()[0];
        let addressed =
            subscription.as_ref().map(|name| Subscription::addressed(destination, name));
        let queue = match addressed.map_or_else(|| request.named.clone(), |found| found.named) {
            Some(named) => self.subscriptions.named(named),
            None => self.queues.get(destination),
        };
        queue.map_or((0, 0), |queue| {
            let state = queue.lock();
            (state.depth(), state.bytes())
        })
    }
}

fn consumers_of(queue: &Queue) -> impl Iterator<Item = (&Queue, ConsumerFigures)> {
    let all = queue.lock().consumer_stats();
    all.into_iter().map(move |figures| (queue, figures))
}
