//! Counts the dead letters of a queue by origin and reason.
//!
//! `pattern` decides the group of a letter, `tally` counts groups in bounded memory, and `census`
//! keeps the tally of one queue up to date. All users who may read a queue share its census.

mod census;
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

use self::census::{Census, CensusState, Contents};
pub use self::pattern::ReasonGroupId;
pub use self::tally::{GroupCause, ReasonGroup};
use super::manager::{Manager, QueueRef};
use crate::queue::Queue;
use crate::router::Router;

/// The largest number of queues whose counts are kept.
const MAX_CENSUSES: usize = 32;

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

/// The censuses of the queues whose reasons were requested last.
#[derive(Default)]
pub(crate) struct Censuses {
    /// The most recently requested census is at the back.
    recent: Mutex<VecDeque<(QueueId, Census)>>,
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
        let contents = Contents::of(&queue);
        let mut state = self.router().censuses.refresh(self.router(), &queue, contents);
        let _ = timeout(wait, state.wait_for(|state| !state.is_counting())).await;
        Ok(state.borrow().counts(contents))
    }
}

impl Censuses {
    fn refresh(
        &self,
        router: &Arc<Router>,
        queue: &Arc<Queue>,
        contents: Contents,
    ) -> watch::Receiver<CensusState> {
        let mut recent = self.recent.lock();
        let known = recent.iter().position(|(id, _)| *id == queue.id);
        let mut entry =
            known.and_then(|index| recent.remove(index)).unwrap_or((queue.id, Census::default()));
        let state = entry.1.refresh(router, queue, contents);
        if recent.len() == MAX_CENSUSES {
            recent.pop_front();
        }
        recent.push_back(entry);
        state
    }

    /// Waits for the turn to count one batch. All counts together thus use one thread at most.
    async fn turn(&self) -> MutexGuard<'_, ()> {
        self.turns.lock().await
    }
}
