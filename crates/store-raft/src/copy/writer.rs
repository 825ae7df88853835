//! The task that changes the files of the copy, in the order in which entries were applied.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};

use super::contents::FileWrite;
use super::files::SegmentFiles;
use crate::host::{Host, stopped};
use crate::log::Log;

/// Small writes are collected for this long. No confirmation waits for them.
const LINGER: Duration = Duration::from_millis(4);
const LINGER_BELOW: u64 = 256 << 10;

type Action = Box<dyn FnOnce(&Arc<dyn SegmentFiles>) + Send>;

enum Job {
    Write(FileWrite),
    Run(Action),
}

/// A handle to the task.
pub(super) struct FileWriter {
    jobs: mpsc::UnboundedSender<Job>,
    /// The size of the writes that have yet to be made.
    backlog: watch::Sender<u64>,
}

impl FileWriter {
    /// Returns the handle, and the task, which ends only if a write fails.
    pub(super) fn start(
        host: Arc<dyn Host>,
        files: Arc<dyn SegmentFiles>,
        log: Log,
    ) -> (Self, impl Future<Output = io::Result<()>>) {
        let ((jobs, mut receiver), backlog) = (mpsc::unbounded_channel(), watch::Sender::new(0));
        let handle = Self { jobs, backlog: backlog.clone() };
        let task = async move {
            while let Some(first) = receiver.recv().await {
                if matches!(first, Job::Write(_)) && *backlog.borrow() < LINGER_BELOW {
                    tokio::time::sleep(LINGER).await;
                }
                let more = std::iter::from_fn(|| receiver.try_recv().ok());
                let jobs: Vec<_> = [first].into_iter().chain(more).collect();
                let (files, log, backlog) = (Arc::clone(&files), log.clone(), backlog.clone());
                host.blocking(move || carry_out(jobs, &files, &log, &backlog)).await?;
            }
            Ok(())
        };
        (handle, task)
    }

    pub(super) fn write(&self, write: FileWrite) {
        self.backlog.send_modify(|backlog| *backlog += write.size());
        let _ = self.jobs.send(Job::Write(write));
    }

    /// Runs `action` after the writes so far, and before any later one. This queues it at once.
    pub(super) fn run<T, F>(&self, action: F) -> impl Future<Output = io::Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<dyn SegmentFiles>) -> io::Result<T> + Send + 'static,
    {
        let (sender, result) = oneshot::channel();
        let _ = self.jobs.send(Job::Run(Box::new(|files| _ = sender.send(action(files)))));
        async { result.await.unwrap_or_else(|_| Err(stopped())) }
    }

    /// Waits until less than `size` has yet to be written.
    pub(super) async fn wait_for_backlog_below(&self, size: u64) {
        let _ = self.backlog.subscribe().wait_for(|backlog| *backlog < size).await;
    }
}

fn carry_out(
    jobs: Vec<Job>,
    files: &Arc<dyn SegmentFiles>,
    log: &Log,
    backlog: &watch::Sender<u64>,
) -> io::Result<()> {
    for job in jobs {
        match job {
            Job::Run(action) => action(files),
            Job::Write(write) => {
                write.carry_out(&**files, |chunk| log.load(chunk))?;
                backlog.send_modify(|backlog| *backlog -= write.size());
            }
        }
    }
    Ok(())
}
