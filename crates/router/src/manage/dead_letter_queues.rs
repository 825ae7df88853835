//! Finds every queue in which dead letters wait, whatever its name.

use std::cmp::Reverse;
use std::sync::Arc;

use ferrymq_jms::{Destination, Kind};
use foldhash::{HashMap, HashSet};
use tokio::task::coop::consume_budget;

use super::index::{ListQuery, Page};
use super::manager::Manager;
use super::snapshots::QueueSnapshot;
use crate::queue::Queue;

/// The dead-letter queues and expiry queues that have messages.
pub struct DeadLetterQueues {
    /// One page of those that the user may see, deepest first.
    pub page: Page<QueueSnapshot>,
    /// The names of those that the user may not see, although they take the dead letters of a
    /// destination that the user may see.
    pub forbidden: Vec<String>,
}

impl Manager {
    /// Lists the queues that have messages, and that are named `DLQ.…`, or that a policy or a
    /// queue's settings name as a dead-letter or expiry queue. The order of `query` is not used.
    pub async fn queues_with_dead_letters(&self, query: &ListQuery) -> DeadLetterQueues {
        let (names, of_visible_sources) = self.dead_letter_targets().await;
        let search = query.search_text();
        let (mut visible, mut forbidden) = (Vec::new(), Vec::new());
        for (name, queue) in names {
            consume_budget().await;
            let depth = queue.lock().depth();
            if depth == 0 || !name.name().to_lowercase().contains(&search) {
                continue;
            } else if self.can_see(&queue) {
                visible.push((Reverse(depth), name));
            } else if of_visible_sources.contains(&name) || self.can_see_origin_of(&name) {
                forbidden.push(name.name().into());
            }
        }
        visible.sort_unstable();
        forbidden.sort_unstable();
        let Page { items: chosen, next, total } = query.page(visible.iter(), Some(visible.len()));
        let mut items = Vec::new();
        for (_, name) in chosen {
            items.extend(self.queue(name.name()).await);
        }
        DeadLetterQueues { page: Page { items, next, total }, forbidden }
    }

    /// Returns the number of messages in all queues that [`Self::queues_with_dead_letters`] lists.
    pub async fn waiting_dead_letters(&self) -> usize {
        let (queues, _) = self.dead_letter_targets().await;
        queues.values().filter(|queue| self.can_see(queue)).map(|queue| queue.lock().depth()).sum()
    }

    /// Returns the queues that take dead letters, and the names of those that a queue or
    /// subscription which the user may see has chosen.
    async fn dead_letter_targets(
        &self,
    ) -> (HashMap<Destination, Arc<Queue>>, HashSet<Destination>) {
        let (router, mut targets) = (self.router(), HashMap::default());
        let mut of_visible_sources = HashSet::default();
        for queue in router.queues.all().into_iter().chain(router.subscriptions.all()) {
            consume_budget().await;
            let (chosen, is_expiry_queue) = {
                let state = queue.lock();
                // A queue's own dead-letter queue is also its expiry queue.
                (state.policy().expiry_queue.clone(), state.policy().keeps_dead_letters)
            };
            if let Some(name) = &chosen {
                targets.extend(router.queues.get(name).map(|target| (name.clone(), target)));
                if !of_visible_sources.contains(name) && self.can_see(&queue) {
                    of_visible_sources.insert(name.clone());
                }
            }
            if let Some(name) = queue.name()
                && (name.holds_dead_letters() || is_expiry_queue)
            {
                targets.insert(name.clone(), queue);
            }
        }
        (targets, of_visible_sources)
    }

    /// Returns whether `queue` is `DLQ.<name>`, and the user may see a queue or topic `<name>`.
    fn can_see_origin_of(&self, queue: &Destination) -> bool {
        queue.name().strip_prefix(Destination::DLQ_PREFIX).is_some_and(|name| {
            let can_see =
                |kind| self.check_destination(None, &Destination::new(kind, name)).is_ok();
            can_see(Kind::Queue) || can_see(Kind::Topic)
        })
    }
}
