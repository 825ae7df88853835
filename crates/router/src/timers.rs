//! Wakes each queue at its next deadline, so that no queue is ever scanned.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrymq_jms::Destination;
use ferrymq_store::QueueId;
use ferrymq_system::clock::{MonotonicTime, Now};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::warn;

use crate::Router;
use crate::effects::Effects;
use crate::queue::{DeadlineChange, Queue};
use crate::retention::Replays;

/// How soon a step of the wall clock is noticed while any timer is set.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How long timers fire before other tasks get the thread. A yield costs far more than most timers.
const TURN: Duration = Duration::from_micros(200);

/// Holds at most one timer for each queue and for each window of duplicate ids, and the timer of
/// the replays.
#[derive(Default)]
pub(crate) struct Timers {
    timers: Mutex<BTreeMap<(MonotonicTime, QueueId), Owner>>,
    /// Notified when a timer is set that is due before all others.
    has_new_first: Notify,
    pub(crate) replays: Replays,
}

enum Owner {
    Queue(Arc<Queue>),
    DuplicateWindow(Destination),
    Replays,
}

impl Timers {
    pub(crate) fn set_for_queue(&self, queue: &Arc<Queue>, deadline: DeadlineChange) {
        self.set(queue.id, deadline, || Owner::Queue(Arc::clone(queue)));
    }

    pub(crate) fn set_for_window(
        &self,
        id: QueueId,
        destination: &Destination,
        deadline: DeadlineChange,
    ) {
        self.set(id, deadline, || Owner::DuplicateWindow(destination.clone()));
    }

    pub(crate) fn set_for_replays(&self, at: MonotonicTime) {
        self.set(QueueId::MAX, DeadlineChange { from: None, to: Some(at) }, || Owner::Replays);
    }

    /// Fires each timer when it is due. It never returns.
    pub(crate) async fn run(&self, router: &Router) {
        let (mut wall_offset, mut turn_began) = (Now::read().wall_offset(), Instant::now());
        loop {
            let (now, has_new_first) = (Now::read(), self.has_new_first.notified());
            if std::mem::replace(&mut wall_offset, now.wall_offset()) != wall_offset {
                self.follow_clock_step(router, now);
            }
            match self.fire_next(router, now) {
                Ok(()) if turn_began.elapsed() < TURN => continue,
                Ok(()) => tokio::task::yield_now().await,
                Err(Some(due)) => {
                    let wait = due.since(now.monotonic).min(CLOCK_CHECK_INTERVAL);
                    let _ = tokio::time::timeout(wait, has_new_first).await;
                }
                Err(None) => has_new_first.await,
            }
            turn_began = Instant::now();
        }
    }

    /// Fires one timer that is due. If none is, the error says when the next one will be.
    pub(crate) fn fire_next(&self, router: &Router, now: Now) -> Result<(), Option<MonotonicTime>> {
        let effects = &mut Effects::new(now);
        match self.pop_due(now.monotonic)? {
            (due, Owner::Queue(queue)) => tick_queue(router, &queue, due, effects),
            (_, Owner::DuplicateWindow(destination)) => {
                router.duplicates.expire_if_unused(&mut router.change(effects), &destination);
            }
            (_, Owner::Replays) => self.replays.run_step(&mut router.change(effects)),
        }
        Ok(())
    }

    /// Has each queue compute its deadline again, because expiry and delivery times have moved
    /// relative to the monotonic clock.
    fn follow_clock_step(&self, router: &Router, now: Now) {
        let queue_of = |owner: &Owner| match owner {
            Owner::Queue(queue) => Some(Arc::clone(queue)),
            Owner::DuplicateWindow(_) | Owner::Replays => None,
        };
        let queues: Vec<_> = self.timers.lock().values().filter_map(queue_of).collect();
        let effects = &mut Effects::new(now);
        queues.iter().for_each(|queue| router.update(queue, effects, |_, _| ()));
    }

    fn set(
        &self,
        id: QueueId,
        DeadlineChange { from, to }: DeadlineChange,
        owner: impl FnOnce() -> Owner,
    ) {
        let mut timers = self.timers.lock();
        if let Some(from) = from {
            timers.remove(&(from, id));
        }
        let Some(to) = to else { return };
        if timers.first_key_value().is_none_or(|((first, _), _)| to < *first) {
            self.has_new_first.notify_one();
        }
        timers.insert((to, id), owner());
    }

    fn pop_due(&self, now: MonotonicTime) -> Result<(MonotonicTime, Owner), Option<MonotonicTime>> {
        let mut timers = self.timers.lock();
        let first = timers.first_entry().ok_or(None)?;
        let (due, _) = *first.key();
        if due > now { Err(Some(due)) } else { Ok((due, first.remove())) }
    }
}

/// Lets a queue do its timed work. An idle queue is then deleted, and a non-durable subscription that
/// is too far behind is cancelled.
fn tick_queue(router: &Router, queue: &Arc<Queue>, due: MonotonicTime, effects: &mut Effects) {
    let (now, max_lag) = (effects.now.monotonic, router.settings.subscriber_lag());
    let (timed_out, is_idle, lag) = router.update(queue, effects, |state, effects| {
        let timed_out = state.tick(due, effects);
        let max_lag = max_lag.saturating_add(state.replayed_bytes());
        let lag = queue.is_transient().then(|| state.excess_lag(max_lag)).flatten();
        (timed_out, state.is_idle(now), lag)
    });
    if timed_out > 0 {
        warn!(messages = timed_out, "took back deliveries of {queue} after their ack_timeout");
    }
    if is_idle {
        remove_idle(router, queue, effects);
    } else if let Some(lag) = lag {
        router.subscriptions.cancel_slow(&mut router.change(effects), queue, lag);
    }
}

/// Deletes a queue or durable subscription that was found idle, unless it has been used since.
fn remove_idle(router: &Router, queue: &Arc<Queue>, effects: &mut Effects) {
    let has_settings = queue.lock().settings().is_some();
    if has_settings && (router.transactions.sends_to(queue) || router.branches.send_to(queue)) {
        // The commit would create the queue again, without its settings.
        return router.update(queue, effects, |state, _| state.postpone_expiry());
    }
    let (messages, change) = (queue.lock().depth(), &mut router.change(effects));
    if let Some(name) = queue.name() {
        router.queues.remove_if_idle(change, name);
    } else if queue.is_retention() {
        router.subscriptions.remove_idle_retention(change, queue);
    } else if let Some(named) = queue.subscription().and_then(|found| found.named.as_ref())
        && named.durable
    {
        // An error means that the subscription has a consumer again.
        let _ = router.subscriptions.delete_durable(change, &named.name, None);
    }
    if messages > 0 && queue.lock().is_closed() {
        warn!(messages, "deleted {queue}, which had no consumer for its expires_after");
    }
}
