//! What joins a handle to its task in the broker.

use std::sync::{Arc, Weak};

use ferrymq_jms::Limits;
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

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
    pub(super) for_task: Notify,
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
                let client = router::ClientSession::new(router, clock::Now::read());
                let (limits, stopping) = (self.limits, self.stopping.child_token());
                let task = Task { link: Arc::clone(&link), client, limits, stopping };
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
        self.for_task.notify_one();
    }

    fn end(&self) {
        let mut shared = self.lock();
        (shared.is_closing, shared.has_ended) = (true, true);
        self.for_handle.notify_one();
    }
}

impl<S> Task<S> {
    /// Returns when the handle or the router may have something new.
    pub(super) async fn rest(&mut self) {
        let is_closing = self.link.lock().is_closing;
        // Whatever is ready, the other connections on this thread get their turn.
        tokio::task::yield_now().await;
        tokio::select! {
            biased;
            () = self.stopping.cancelled(), if !is_closing => self.link.close(),
            () = self.link.for_task.notified() => {}
            () = self.client.await_turn(true) => {}
        }
    }
}

impl<S> Drop for Task<S> {
    fn drop(&mut self) {
        self.link.end();
    }
}
