//! Reloads files that an operator may edit while the broker runs, without blocking a runtime thread.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use super::tasks;

/// How long a check may run before callers stop waiting for it and use the previous contents.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);

/// How long after a failed reload the files are read again, since the cause may be temporary.
const RETRY_AFTER: Duration = Duration::from_secs(3);

/// Holds the contents of a set of files, and reloads them when a check finds that any file was
/// written, replaced or removed. It follows symbolic links, which is how certbot and Kubernetes
/// replace a file.
///
/// Checks run on the blocking pool, one at a time, and concurrent callers share them. A file system
/// that hangs therefore holds one thread, however many callers there are.
pub struct FileWatcher<T>(Arc<Shared<T>>);

struct Shared<T> {
    paths: Vec<PathBuf>,
    contents: T,
    reload: fn(&T) -> bool,
    progress: watch::Sender<Progress>,
    /// Whether the running check has been logged as overdue.
    is_overdue: AtomicBool,
}

struct Progress {
    /// When the last completed check began. The contents include every change before that time.
    checked_at: Instant,
    /// When the running check began, or when the last one did.
    began_at: Instant,
    /// Whether a caller arrived after the running check began, and so needs another.
    needs_another: bool,
    /// What the last check found. The blocking thread takes this for as long as it runs, so no lock
    /// is held during I/O.
    idle: Option<Findings>,
}

struct Findings {
    versions: Vec<Option<Version>>,
    retry_at: Option<Instant>,
}

/// The inode, the size, and the time of the last change in seconds and nanoseconds.
type Version = (u64, u64, i64, i64);

impl<T: Send + Sync + 'static> FileWatcher<T> {
    /// Starts to watch `paths`, and reads them with `load` on the calling thread. After each change,
    /// `reload` is called on a blocking thread, and returns whether it could use the files.
    pub fn new<E>(
        paths: Vec<PathBuf>,
        load: impl FnOnce() -> Result<T, E>,
        reload: fn(&T) -> bool,
    ) -> Result<Self, E> {
        // The versions are read before the contents, so that no change is missed.
        let now = Instant::now();
        let idle = Some(Findings { versions: versions(&paths), retry_at: None });
        let progress = Progress { checked_at: now, began_at: now, needs_another: false, idle };
        let (progress, is_overdue) = (watch::Sender::new(progress), AtomicBool::new(false));
        Ok(Self(Arc::new(Shared { paths, contents: load()?, reload, progress, is_overdue })))
    }

    /// Returns the contents as of the last check.
    pub fn contents(&self) -> &T {
        &self.0.contents
    }

    /// Waits until the contents include every change made before this call. If the file system does
    /// not answer, this returns within a second, and at once from then on.
    pub async fn refresh(&self) {
        let asked_at = Instant::now();
        let deadline = self.request_check() + CHECK_TIMEOUT;
        let mut progress = self.0.progress.subscribe();
        let checked = progress.wait_for(|progress| progress.checked_at >= asked_at);
        let is_checked = asked_at < deadline && timeout_at(deadline, checked).await.is_ok();
        if !is_checked && !self.0.is_overdue.swap(true, Ordering::Relaxed) {
            warn!(files = ?self.0.paths, "the files do not answer; using their previous contents");
        }
    }

    /// Like [`Self::refresh`], but may miss the changes of the last `max_age`. The next check starts
    /// early, in the background, so frequent callers do not wait at all.
    pub async fn refresh_if_older_than(&self, max_age: Duration) {
        let (age, is_idle) = {
            let progress = self.0.progress.borrow();
            (progress.checked_at.elapsed(), progress.idle.is_some())
        };
        if age >= max_age {
            self.refresh().await;
        } else if is_idle && age >= max_age / 2 {
            self.request_check();
        }
    }

    /// Starts a check, or asks for another after the running one. Returns when the check that is
    /// now running began.
    fn request_check(&self) -> Instant {
        let (mut findings, mut began_at) = (None, Instant::now());
        self.0.progress.send_if_modified(|progress| {
            findings = progress.idle.take();
            match findings {
                Some(_) => progress.began_at = Instant::now(),
                None => progress.needs_another = true,
            }
            began_at = progress.began_at;
            false
        });
        if let Some(findings) = findings {
            let shared = Arc::clone(&self.0);
            tasks::spawn_blocking(move || shared.run_checks(findings));
        }
        began_at
    }
}

impl<T> Shared<T> {
    /// Checks the files until no caller needs another check.
    fn run_checks(&self, findings: Findings) {
        let mut running = Some(findings);
        while let Some(findings) = &mut running {
            self.check(findings);
            self.progress.send_modify(|progress| {
                progress.checked_at = progress.began_at;
                if std::mem::take(&mut progress.needs_another) {
                    progress.began_at = Instant::now();
                } else {
                    progress.idle = running.take();
                }
            });
            if self.is_overdue.swap(false, Ordering::Relaxed) {
                info!(files = ?self.paths, "the files answer again");
            }
        }
    }

    fn check(&self, findings: &mut Findings) {
        let versions = versions(&self.paths);
        let is_due = findings.retry_at.is_some_and(|at| at <= Instant::now());
        if is_due || versions != findings.versions {
            let has_failed = !(self.reload)(&self.contents);
            let retry_at = has_failed.then(|| Instant::now() + RETRY_AFTER);
            *findings = Findings { versions, retry_at };
        }
    }
}

fn versions(paths: &[PathBuf]) -> Vec<Option<Version>> {
    let version = |file: fs::Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    paths.iter().map(|path| fs::metadata(path).ok().map(version)).collect()
}
