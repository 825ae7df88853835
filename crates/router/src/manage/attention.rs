//! Ranks the queues and subscriptions that need an operator's attention.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ferrymq_store::QueueId;
use ferrymq_system::clock::Now;

use super::figures::Figures;
use super::index::{ListQuery, Page};
use super::manager::Manager;
use super::sampler::current_stats;
use super::snapshots::{QueueSnapshot, SubscriptionSnapshot};
use super::status::QueueStatus;

/// One page of the queues and subscriptions that need attention.
#[derive(Clone, Debug)]
pub struct Attention {
    /// The most urgent come first. Equally urgent ones are ordered by their number of messages, and
    /// then by age.
    pub page: Page<QueueOrSubscription>,
    /// How many there are with each status, on all pages together.
    pub counts: BTreeMap<QueueStatus, usize>,
}

/// An item of a list that has both queues and subscriptions.
#[derive(Clone, Debug)]
pub enum QueueOrSubscription {
    /// A queue.
    Queue(QueueSnapshot),
    /// A subscription.
    Subscription(SubscriptionSnapshot),
}

/// A queue's urgency, depth, oldest arrival and id. The lowest rank is listed first.
type Rank = (u8, Reverse<usize>, Option<i64>, QueueId);

impl Manager {
    /// Examines every queue and subscription that the user may see, and returns a page of those that
    /// need attention. The query's order is ignored.
    pub async fn attention(&self, query: &ListQuery) -> Attention {
        let (cache, now) = (current_stats(self.router()).await, Now::read());
        let (search, is_admin) = (query.search_text(), self.user().is_admin());
        let (mut ranks, mut counts) = (Vec::new(), BTreeMap::new());
        for (id, row) in &cache.rows {
            let status = row.status(now);
            if let Some(rank) = rank(*id, status, &row.figures)
                && (search.is_empty() || cache.name_contains(*id, &search))
                && (is_admin || self.can_see(&row.queue))
            {
                *counts.entry(status).or_default() += 1;
                ranks.push(rank);
            }
        }
        let page = page_of(ranks, query).filter_map(|id| {
            let row = &cache.rows[&id];
            let subscription =
                || row.subscription_snapshot(now).map(QueueOrSubscription::Subscription);
            row.queue_snapshot(now).map(QueueOrSubscription::Queue).or_else(subscription)
        });
        Attention { page, counts }
    }
}

fn rank(id: QueueId, status: QueueStatus, figures: &Figures) -> Option<Rank> {
    let urgency = status.urgency().filter(|_| figures.messages > 0)?;
    Some((urgency, Reverse(figures.messages), figures.oldest_arrived, id))
}

/// Sorts only as many of the ranks as the page needs.
fn page_of(mut ranks: Vec<Rank>, query: &ListQuery) -> Page<QueueId> {
    let (total, end) = (ranks.len(), query.offset.saturating_add(query.limit()));
    if end < total {
        ranks.select_nth_unstable(end);
    }
    ranks[..end.min(total)].sort_unstable();
    query.page(ranks.into_iter().map(|(.., id)| id), Some(total))
}

#[cfg(test)]
mod tests {
    use super::*;
    use QueueStatus::{Behind, DeadLetters, Flowing, Full, NoConsumer, Paused, Stalled};

    fn ranks(queues: &[(QueueStatus, usize, i64)]) -> Vec<Rank> {
        let rank = |(id, &(status, messages, arrived))| {
            rank(
                id,
                status,
                &Figures { messages, oldest_arrived: Some(arrived), ..Default::default() },
            )
        };
        (0..).zip(queues).filter_map(rank).collect()
    }

    #[test]
    fn urgency_comes_before_depth_and_depth_before_age() {
        let queues = [
            (DeadLetters, 9000, 1),
            (Behind, 5000, 1),
            (NoConsumer, 1, 2),
            (NoConsumer, 1, 1),
            (Stalled, 2000, 9),
            (Full, 10, 9),
            (Flowing, 9000, 1),
            (Paused, 0, 1),
        ];
        let page = page_of(ranks(&queues), &ListQuery::default());
        assert_eq!((page.items, page.total), (vec![5, 4, 3, 2, 1, 0], Some(6)));
    }

    #[test]
    fn the_pages_add_up_to_the_whole_ranking() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let statuses = [Full, Stalled, NoConsumer, Paused, Behind, DeadLetters, Flowing];
            let queues: Vec<_> = (0..rng.usize(..80))
                .map(|_| (rng.choice(statuses).unwrap(), rng.usize(..4), rng.i64(1..4)))
                .collect();
            let mut expected = ranks(&queues);
            expected.sort_unstable();
            let (mut found, mut next, limit) = (Vec::new(), Some(0), rng.usize(1..10));
            while let Some(offset) = next {
                let query = ListQuery { offset, limit, ..ListQuery::default() };
                let page = page_of(ranks(&queues), &query);
                assert_eq!(page.total, Some(expected.len()), "seed {seed}");
                found.extend(page.items);
                next = page.next;
            }
            assert!(found.into_iter().eq(expected.into_iter().map(|(.., id)| id)), "seed {seed}");
        }
    }
}
