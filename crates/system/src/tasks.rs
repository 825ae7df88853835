//! Starts the broker's tasks so that a panic in any of them is reported.
//!
//! The `ferrymq` binary aborts on a panic. A program that embeds the broker usually unwinds
//! instead, and tokio then ends only the task that panicked, which would leave the others to serve
//! from half-changed state. Every task is therefore started through this module, and an embedded
//! broker attaches a [`PanicMonitor`] to each of its threads and stops when that reports a panic.

use std::any::Any;
use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

thread_local! {
    static MONITOR: OnceCell<PanicMonitor> = const { OnceCell::new() };
}

/// Keeps the message of the first panic in any task of one broker.
#[derive(Clone, Default)]
pub struct PanicMonitor(Arc<SetOnce<String>>);

/// Tasks that are waited for together when the broker stops.
#[derive(Clone, Default)]
pub struct TaskGroup(TaskTracker);

impl PanicMonitor {
    /// Makes this the monitor of the tasks that run on the current thread.
    pub fn attach_to_thread(&self) {
        MONITOR.with(|monitor| _ = monitor.set(self.clone()));
    }

    /// Returns the message of the first panic, if there has been one.
    pub fn message(&self) -> Option<&str> {
        self.0.get().map(String::as_str)
    }

    /// Returns once a task has panicked.
    pub async fn panicked(&self) {
        self.0.wait().await;
    }
}

impl TaskGroup {
    /// Starts a task of this group on the current runtime.
    pub fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        self.spawn_on(task, &Handle::current());
    }

    /// Starts a task of this group on `runtime`.
    pub fn spawn_on(&self, task: impl Future<Output: Send> + Send + 'static, runtime: &Handle) {
        self.0.spawn_on(monitored(task), runtime);
    }

    /// Returns a token that counts as a running task until it is dropped.
    pub fn token(&self) -> TaskTrackerToken {
        self.0.token()
    }

    /// Waits until every task of the group has ended.
    pub async fn join(&self) {
        self.0.close();
        self.0.wait().await;
    }
}

/// Like `tokio::spawn`, and reports a panic.
pub fn spawn<F: Future<Output: Send> + Send + 'static>(task: F) -> JoinHandle<F::Output> {
    tokio::spawn(monitored(task))
}

/// Like [`spawn`], on another runtime.
pub fn spawn_on<F: Future<Output: Send> + Send + 'static>(
    runtime: &Handle,
    task: F,
) -> JoinHandle<F::Output> {
    runtime.spawn(monitored(task))
}

/// Like `tokio::task::spawn_blocking`, and reports a panic.
pub fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    tokio::task::spawn_blocking(|| run_monitored(work))
}

/// Drops a value that is slow to free on the blocking pool, or at once outside a runtime.
pub fn drop_in_background(value: impl Send + 'static) {
    if Handle::try_current().is_ok() {
        spawn_blocking(|| drop(value));
    }
}

/// Calls `work` on the current thread, and reports a panic before passing it on.
pub fn run_monitored<T>(work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| report(panic))
}

/// This is not an `async fn`, which would hold `task` twice and double the size of each connection.
fn monitored<F: Future>(task: F) -> impl Future<Output = F::Output> {
    AssertUnwindSafe(task).catch_unwind().map(|ended| ended.unwrap_or_else(|panic| report(panic)))
}

fn report(panic: Box<dyn Any + Send>) -> ! {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("(no message)");
    MONITOR.with(|monitor| _ = monitor.get().map(|monitor| monitor.0.set(message.into())));
    resume_unwind(panic)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `test` on a monitored runtime, and returns the panic that the monitor saw.
    fn reported_after(test: impl Future) -> Option<String> {
        let monitor = PanicMonitor::default();
        let for_threads = monitor.clone();
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(1).on_thread_start(move || for_threads.attach_to_thread());
        builder.build().unwrap().block_on(test);
        monitor.message().map(String::from)
    }

    #[test]
    fn a_panic_is_reported_however_the_task_was_started() {
        let task = async { spawn(async { panic!("task {}", line!() > 0) }).await };
        assert_eq!(reported_after(task).unwrap(), "task true");
        let blocking = async { spawn_blocking(|| panic!("blocking")).await };
        assert_eq!(reported_after(blocking).unwrap(), "blocking");
        let grouped = async {
            let group = TaskGroup::default();
            group.spawn(async { panic!("grouped") });
            group.join().await;
        };
        assert_eq!(reported_after(grouped).unwrap(), "grouped");
    }

    #[test]
    fn a_cancelled_task_and_a_panic_in_the_owners_task_are_not_reported() {
        let test = async {
            spawn(std::future::pending::<()>()).abort();
            tokio::spawn(async { panic!("the owner's own") }).await.unwrap_err();
        };
        assert_eq!(reported_after(test), None);
    }
}
