//! The channel between the handle of an in-process client or consumer and its task in the broker.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use ferrymq_jms::{Event, Limits};
use ferrymq_router::TurnResult;
use ferrymq_router::{self as router, Router};
use ferrymq_system::clock;
use ferrymq_system::tasks::TaskGroup;
use futures_util::task::AtomicWaker;
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::Error;

/// Starts tasks in a broker. It does not keep a stopped broker's router alive.
#[derive(Clone)]
pub(super) struct TaskSpawner {
    pub(super) router: Weak<Router>,
    pub(super) limits: Limits,
    pub(super) runtime: Handle,
    pub(super) stopping: CancellationToken,
    /// The journal stays open until these tasks have ended.
    pub(super) tasks: TaskGroup,
}

/// The state `S` that a handle and its task share.
#[derive(Default)]
pub(super) struct Channel<S> {
    shared: Mutex<Shared<S>>,
    /// Set when the handle has added work since the task last checked.
    has_work: AtomicBool,
    task_waker: AtomicWaker,
    pub(super) handle_notify: Notify,
}

#[derive(Default)]
pub(super) struct Shared<S> {
    pub(super) state: S,
    /// Set when no more work is accepted. The task still finishes the work that is already here.
    pub(super) is_closing: bool,
    has_ended: bool,
}

/// A task's end of a [`Channel`]. Dropping it notifies the handle, however the task ends.
pub(super) struct Task<S> {
    pub(super) channel: Arc<Channel<S>>,
    pub(super) session: router::ClientSession,
    pub(super) limits: Limits,
    pub(super) stopping: CancellationToken,
    /// Completes when the broker stops.
    stopped: Pin<Box<WaitForCancellationFutureOwned>>,
    /// The events of the current turn.
    pub(super) events: Vec<Event>,
}

impl TaskSpawner {
    pub(super) fn spawn<S: Default, F>(&self, run: impl FnOnce(Task<S>) -> F) -> Arc<Channel<S>>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let channel = Arc::<Channel<S>>::default();
        // The token is taken before the check, so that a broker which stops after the check waits
        // for this task.
        let _token = self.tasks.token();
        match self.router.upgrade().filter(|_| !self.stopping.is_cancelled()) {
            Some(router) => {
                let mut session = router::ClientSession::new(
                    router,
                    router::Principal::Broker,
                    clock::Now::read(),
                );
                session.register_internal(router::ClientKind::Embedded, None);
                let (limits, stopping) = (self.limits, self.stopping.child_token());
                let (stopped, events) = (Box::pin(stopping.clone().cancelled_owned()), Vec::new());
                let task = Task {
                    channel: Arc::clone(&channel),
                    session,
                    limits,
                    stopping,
                    stopped,
                    events,
                };
                self.tasks.spawn_on(run(task), &self.runtime);
            }
            None => channel.end(),
        }
        channel
    }
}

impl<S> Channel<S> {
    pub(super) fn lock(&self) -> MutexGuard<'_, Shared<S>> {
        self.shared.lock()
    }

    /// Waits until `check` returns a result. Fails with [`Error::Closed`] if the task ends first.
    pub(super) async fn wait<T>(
        &self,
        mut check: impl FnMut(&mut Shared<S>) -> Option<Result<T, Error>>,
    ) -> Result<T, Error> {
        loop {
            {
                let mut shared = self.lock();
                match check(&mut shared) {
                    Some(answer) => return answer,
                    None if shared.has_ended => return Err(Error::Closed),
                    None => {}
                }
            }
            self.handle_notify.notified().await;
        }
    }

    /// Tells the task to finish its work and end.
    pub(super) fn close(&self) {
        self.lock().is_closing = true;
        self.wake_task();
    }

    pub(super) fn wake_task(&self) {
        self.has_work.store(true, Ordering::Release);
        self.task_waker.wake();
    }

    fn end(&self) {
        let mut shared = self.lock();
        (shared.is_closing, shared.has_ended) = (true, true);
        self.handle_notify.notify_one();
    }
}

impl<S> Task<S> {
    /// Returns `Ready` when the handle has added work or the broker is stopping.
    pub(super) fn poll_work(&mut self, task: &mut Context<'_>) -> Poll<()> {
        if !self.channel.lock().is_closing && self.stopped.as_mut().poll(task).is_ready() {
            self.channel.close();
        }
        self.channel.task_waker.register(task.waker());
        if self.channel.has_work.swap(false, Ordering::Acquire) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Makes the task finish if the broker is stopping, and returns whether it is. Each turn must
    /// call this, because a task that is always busy never reaches [`Self::poll_work`].
    pub(super) fn close_if_stopping(&self) -> bool {
        let is_stopping = self.stopping.is_cancelled();
        if is_stopping {
            self.channel.lock().is_closing = true;
        }
        is_stopping
    }
}

/// Returns how a task continues after a turn. It yields after any work, so that the other
/// connections on its thread can run.
pub(super) fn after_turn(is_done: bool, has_worked: bool) -> TurnResult {
    match (is_done, has_worked) {
        (true, _) => TurnResult::Done,
        (false, true) => TurnResult::Yield,
        (false, false) => TurnResult::Idle,
    }
}

impl<S> Drop for Task<S> {
    fn drop(&mut self) {
        self.channel.end();
    }
}
