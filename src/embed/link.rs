//! What joins a handle to its task in the broker.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use ferrymq_jms::{Event, Limits};
use ferrymq_router::TurnResult;
use futures_util::task::AtomicWaker;
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::Error;
use ferrymq_router::{self as router, Router};
use ferrymq_system::clock;
use ferrymq_system::tasks::TaskGroup;

/// The means to start a task in a broker. It keeps nothing of a stopped broker alive.
#[derive(Clone)]
pub(super) struct Host {
    pub(super) router: Weak<Router>,
    pub(super) limits: Limits,
    pub(super) runtime: Handle,
    pub(super) stopping: CancellationToken,
    /// The journal stays open until these have ended.
    pub(super) tasks: TaskGroup,
}

/// The state `S` that a handle and its task share.
#[derive(Default)]
pub(super) struct Link<S> {
    shared: Mutex<Shared<S>>,
    /// Set when the handle has left something for the task since the task last looked.
    has_work: AtomicBool,
    task_waker: AtomicWaker,
    pub(super) for_handle: Notify,
}

#[derive(Default)]
pub(super) struct Shared<S> {
    pub(super) state: S,
    /// The task takes what is here now, and no more.
    pub(super) is_closing: bool,
    has_ended: bool,
}

/// A task's side of a [`Link`]. However the task ends, dropping this tells the handle.
pub(super) struct Task<S> {
    pub(super) link: Arc<Link<S>>,
    pub(super) client: router::ClientSession,
    pub(super) limits: Limits,
    pub(super) stopping: CancellationToken,
    /// Completes when the broker stops.
    stopped: Pin<Box<WaitForCancellationFutureOwned>>,
    /// The events of the current turn.
    pub(super) events: Vec<Event>,
}

impl Host {
    pub(super) fn spawn<S: Default, F>(&self, run: impl FnOnce(Task<S>) -> F) -> Arc<Link<S>>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let link = Arc::<Link<S>>::default();
        // Taken before the check, so that a broker which stops after it waits for this task.
        let _token = self.tasks.token();
        match self.router.upgrade().filter(|_| !self.stopping.is_cancelled()) {
            Some(router) => {
                let client = router::ClientSession::new(
                    router,
                    router::Principal::Broker,
                    clock::Now::read(),
                );
                let (limits, stopping) = (self.limits, self.stopping.child_token());
                let (stopped, events) = (Box::pin(stopping.clone().cancelled_owned()), Vec::new());
                let task =
                    Task { link: Arc::clone(&link), client, limits, stopping, stopped, events };
                self.tasks.spawn_on(run(task), &self.runtime);
            }
            None => link.end(),
        }
        link
    }
}

impl<S> Link<S> {
    pub(super) fn lock(&self) -> MutexGuard<'_, Shared<S>> {
        self.shared.lock()
    }

    /// Waits until `check` has an answer, or the task has ended without one.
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
            self.for_handle.notified().await;
        }
    }

    /// Has the task finish its work, and end.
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
        self.for_handle.notify_one();
    }
}

impl<S> Task<S> {
    /// Is ready when the handle has left something for the task, or the broker is stopping.
    pub(super) fn poll_work(&mut self, task: &mut Context<'_>) -> Poll<()> {
        if !self.link.lock().is_closing && self.stopped.as_mut().poll(task).is_ready() {
            self.link.close();
        }
        self.link.task_waker.register(task.waker());
        if self.link.has_work.swap(false, Ordering::Acquire) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Makes the task finish if the broker is stopping. A task that is always busy is never idle, so
    /// each turn must check this.
    pub(super) fn close_if_stopping(&self) -> bool {
        let is_stopping = self.stopping.is_cancelled();
        if is_stopping {
            self.link.lock().is_closing = true;
        }
        is_stopping
    }
}

/// Returns how a task goes on after a turn. After any work it yields, so that the other connections on
/// its thread get their turn.
pub(super) fn after_turn(is_done: bool, has_worked: bool) -> TurnResult {
    match (is_done, has_worked) {
        (true, _) => TurnResult::Done,
        (false, true) => TurnResult::Yield,
        (false, false) => TurnResult::Idle,
    }
}

impl<S> Drop for Task<S> {
    fn drop(&mut self) {
        self.link.end();
    }
}
