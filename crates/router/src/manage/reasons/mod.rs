//! Counts the dead letters of a queue by origin and reason.
//!
//! `pattern` decides the group of a letter, `tally` counts groups in bounded memory, and `counter`
//! keeps the tally of one queue up to date. All users who may read a queue share its counter.

mod counter;
mod pattern;
mod tally;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_auth::Permission;
use ferrymq_jms::Refusal;
use ferrymq_store::QueueId;
use parking_lot::Mutex;
use tokio::sync::{MutexGuard, watch};
use tokio::time::timeout;

use self::counter::{CountState, QueueVersion, ReasonCounter};
pub use self::pattern::ReasonGroupId;
pub use self::tally::{GroupCause, ReasonGroup};
use super::manager::{Manager, QueueRef};
use crate::queue::Queue;
use crate::router::Router;

/// The largest number of queues whose counts are kept.
const MAX_QUEUES: usize = 32;

/// The dead letters of one queue, counted by origin and reason.
#[derive(Clone, Debug)]
pub struct ReasonCounts {
    /// The groups, largest first.
    pub groups: Vec<ReasonGroup>,
    /// The number of letters in further groups, for which there was no room.
    pub others: usize,
    /// Whether these are the counts of what the queue had when they were requested.
    pub is_current: bool,
    /// When the counts were taken, in milliseconds since 1970. It is `None` while they cover only
    /// the first part of the queue.
    pub counted: Option<i64>,
    /// How many letters the running count has examined, and how many it has to examine in all.
    pub progress: Option<(usize, usize)>,
    /// Why the last attempt to count failed, if it did.
    pub failure: Option<String>,
}

/// The counters of the queues whose reasons were requested last.
#[derive(Default)]
pub(crate) struct ReasonCache {
    /// The most recently requested counter is at the back.
    recent: Mutex<VecDeque<(QueueId, ReasonCounter)>>,
    turns: tokio::sync::Mutex<()>,
}

impl Manager {
    /// Returns the counts of a queue's dead letters. If they are out of date, this starts a count
    /// and waits for it for at most `wait`. The count goes on after that.
    pub async fn reasons(
        &self,
        queue_ref: &QueueRef,
        wait: Duration,
    ) -> Result<ReasonCounts, Refusal> {
        let queue = self.find_authorized(queue_ref, Some(Permission::Consume)).await?;
        let version = QueueVersion::of(&queue);
        let mut state = self.router().reason_cache.refresh(self.router(), &queue, version);
        let _ = timeout(wait, state.wait_for(|state| !state.is_counting())).await;
        Ok(state.borrow().counts(version))
    }
}

impl ReasonCache {
    fn refresh(
        &self,
        router: &Arc<Router>,
        queue: &Arc<Queue>,
        version: QueueVersion,
    ) -> watch::Receiver<CountState> {
        let mut recent = self.recent.lock();
        let known = recent.iter().position(|(id, _)| *id == queue.id);
        let known = known.and_then(|index| recent.remove(index));
        if recent.len() == MAX_QUEUES {
            // A running count keeps its place, or requests for other queues could keep it from ending.
            let Some(idle) = recent.iter().position(|(_, counter)| !counter.is_counting()) else {
                return watch::channel(CountState::waiting(version)).1;
            };
            recent.remove(idle);
        }
        let (_, counter) =
            recent.push_back_mut(known.unwrap_or((queue.id, ReasonCounter::default())));
        counter.refresh(router, queue, version)
    }

    /// Waits for the turn to count one batch. All counts together thus use one thread at most.
    async fn turn(&self) -> MutexGuard<'_, ()> {
        self.turns.lock().await
    }
}
