//! Wakes each queue when it next has something to do, so that none is ever scanned.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::Destination;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Router;
use super::effects::Effects;
use super::queue::{DeadlineChange, Queue};
use ferrymq_store::QueueId;
use ferrymq_system::clock::{MonotonicTime, Now};

/// How soon a step of the wall clock is noticed while any timer is set.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// At most one alarm for each queue, and for each window of duplicate ids.
#[derive(Default)]
pub(super) struct Timers {
    alarms: Mutex<BTreeMap<(MonotonicTime, QueueId), Sleeper>>,
    earlier: Notify,
}

enum Sleeper {
    Queue(Arc<Queue>),
    Window(Destination),
}

impl Timers {
    pub(super) fn set(&self, queue: &Arc<Queue>, alarm: DeadlineChange) {
        self.change(queue.id, alarm, || Sleeper::Queue(Arc::clone(queue)));
    }

    pub(super) fn set_for_window(&self, id: QueueId, of: &Destination, alarm: DeadlineChange) {
        self.change(id, alarm, || Sleeper::Window(of.clone()));
    }

    fn change(
        &self,
        id: QueueId,
        DeadlineChange { from, to }: DeadlineChange,
        sleeper: impl FnOnce() -> Sleeper,
    ) {
        let mut alarms = self.alarms.lock();
        if let Some(from) = from {
            alarms.remove(&(from, id));
        }
        let Some(to) = to else { return };
        if alarms.first_key_value().is_none_or(|((first, _), _)| to < *first) {
            self.earlier.notify_one();
        }
        alarms.insert((to, id), sleeper());
    }

    fn pop(&self, now: MonotonicTime) -> Result<(MonotonicTime, Sleeper), Option<MonotonicTime>> {
        let mut alarms = self.alarms.lock();
        let first = alarms.first_entry().ok_or(None)?;
        let (due, _) = *first.key();
        if due > now { Err(Some(due)) } else { Ok((due, first.remove())) }
    }
}

impl Router {
    /// Runs expiry, retries, delays and the removal of what is idle, for ever.
    pub async fn run_timers(&self) {
        let mut wall_offset = Now::read().wall_offset();
        loop {
            let (now, earlier) = (Now::read(), self.timers.earlier.notified());
            if std::mem::replace(&mut wall_offset, now.wall_offset()) != wall_offset {
                self.follow_clock_step(now);
            }
            match self.fire_next_timer(now) {
                Ok(()) => tokio::task::yield_now().await,
                Err(Some(due)) => {
                    let wait = due.since(now.monotonic).min(CLOCK_CHECK_INTERVAL);
                    let _ = tokio::time::timeout(wait, earlier).await;
                }
                Err(None) => earlier.await,
            }
        }
    }

    /// Has each queue work out its alarm again, because its expiry and delivery times have moved.
    pub(super) fn follow_clock_step(&self, now: Now) {
        let queue_of = |sleeper: &Sleeper| match sleeper {
            Sleeper::Queue(queue) => Some(Arc::clone(queue)),
            Sleeper::Window(_) => None,
        };
        let queues: Vec<_> = self.timers.alarms.lock().values().filter_map(queue_of).collect();
        let effects = &mut Effects::new(now);
        queues.iter().for_each(|queue| self.update(queue, effects, |_, _| ()));
    }

    /// Attends to one alarm that is due, or else says when one will be.
    pub(super) fn fire_next_timer(&self, now: Now) -> Result<(), Option<MonotonicTime>> {
        let effects = &mut Effects::new(now);
        match self.timers.pop(now.monotonic)? {
            (due, Sleeper::Queue(queue)) => self.wake(&queue, due, effects),
            (_, Sleeper::Window(of)) => self.review_duplicates(&of, effects),
        }
        Ok(())
    }

    fn wake(&self, queue: &Arc<Queue>, due: MonotonicTime, effects: &mut Effects) {
        let now = effects.now.monotonic;
        self.check_disk(now);
        let lag = self.settings.subscriber_lag;
        let (is_idle, lags) = self.update(queue, effects, |state, effects| {
            state.tick(due, effects);
            (state.is_idle(now), state.bytes() > lag && !state.is_closed())
        });
        if is_idle {
            self.remove_if_idle(queue, effects);
        } else if lags && queue.is_transient() {
            self.cut_off(queue, lag, effects);
        }
    }
}
