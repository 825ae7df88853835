//! Wakes an idle session when a log reaches a position, or when an interval has passed.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ferrymq_store::Position;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::disk::{Disk, Log};

#[derive(Default)]
pub(super) struct Wakeups {
    /// For each log, the position at which it has been asked to wake `waker`.
    requested: [Position; 2],
    waker: Option<Waker>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Wakeups {
    /// Is ready once a log has reached its entry of `positions`, or `interval` has passed.
    pub(super) fn poll(
        &mut self,
        disk: &Disk,
        positions: [Option<Position>; 2],
        interval: Option<Duration>,
        task: &mut Context<'_>,
    ) -> Poll<()> {
        for (log, position) in Log::BOTH.into_iter().zip(positions) {
            let Some(position) = position else { continue };
            if position <= disk.durable(log) {
                return Poll::Ready(());
            }
            // An HTTP lease's session moves from one request's task to the next.
            if !self.waker.as_ref().is_some_and(|waker| waker.will_wake(task.waker())) {
                (self.waker, self.requested) = (Some(task.waker().clone()), [0; 2]);
            }
            if std::mem::replace(&mut self.requested[log as usize], position) != position {
                disk.wake_at(log, position, task.waker());
            }
        }
        let Some(interval) = interval else {
            self.timer = None;
            return Poll::Pending;
        };
        let deadline = Instant::now() + interval;
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if timer.is_elapsed() || deadline < timer.deadline() {
            timer.as_mut().reset(deadline);
        }
        timer.as_mut().poll(task)
    }
}
