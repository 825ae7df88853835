//! Reloads the settings file when it changes, and when an operator asks. See `docs/reloading.md`.
//!
//! One task does every reload, so they never overlap. `apply` checks and applies one version of the
//! file, and `current` carries the result to the router, now and after each failover.

mod apply;
mod current;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ferrymq_admin::{self as admin, ReloadState, SettingsReload};
use ferrymq_system::clock;
use futures_util::future::BoxFuture;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};
use tracing::{error, info, warn};

use self::apply::{Prepared, Unapplied};
pub(super) use self::current::CurrentSettings;
use super::listeners::Listeners;
use super::{ServerContext, blocking};
use crate::config::{self, Config};

/// How often the file is read. A change is loaded once two readings agree, so that a file which is
/// being written is not.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A file that has become shorter may be only partly written, and a policy that is cut short can
/// drop messages. Such a file is loaded once it has not changed for this long.
const SHORTER_FILE_DELAY: Duration = Duration::from_secs(5);

/// How soon a refused file is tried again. A port may have become free, or a secret have arrived.
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// A request for a reload, which is answered with the state after it.
type Request = oneshot::Sender<ReloadState>;

/// What the process that runs the broker adds to a reload.
pub(crate) trait SettingsSource: Send + Sync {
    /// Returns the settings that the file's `text` gives, with the flags and the environment.
    fn parse(&self, text: &str) -> Result<Config, config::Error>;

    /// Applies the settings that concern the whole process, such as the log's level.
    fn apply(&self, config: &Config);
}

/// Takes requests for reloads, and reports how the last one went.
pub(crate) struct Reloads {
    state: Mutex<ReloadState>,
    requests: mpsc::Sender<Request>,
}

/// The task that reloads the file.
pub(super) struct Reloader {
    context: ServerContext,
    listeners: Listeners,
    source: Arc<dyn SettingsSource>,
    path: PathBuf,
    /// The settings that were applied last.
    applied: Arc<Config>,
}

impl Reloads {
    /// Also returns the requests. If those are dropped, every reload is refused.
    pub(super) fn new(config: &Config) -> (Arc<Self>, mpsc::Receiver<Request>) {
        let (requests, receiver) = mpsc::channel(1);
        let file = config.file.as_ref().map(|file| file.path.display().to_string());
        let state = ReloadState { file, loaded_at: clock::now().millis(), ..Default::default() };
        (Arc::new(Self { state: state.into(), requests }), receiver)
    }
}

impl SettingsReload for Reloads {
    fn state(&self) -> ReloadState {
        self.state.lock().clone()
    }

    fn reload(&self) -> BoxFuture<'_, Result<ReloadState, admin::Error>> {
        Box::pin(async {
            let (request, answer) = oneshot::channel();
            // A request that cannot be sent is dropped, and so is never answered.
            _ = self.requests.send(request).await;
            answer.await.map_err(|_| {
                let reason = match self.state.lock().file {
                    Some(_) => "this broker reads its settings file only when it starts",
                    None => "this broker was started without a settings file (--config)",
                };
                admin::Error { status: StatusCode::CONFLICT, reason: reason.into() }
            })
        })
    }
}

impl Reloader {
    /// Returns `None` if the settings did not come from a file.
    pub(super) fn new(
        context: &ServerContext,
        listeners: &Listeners,
        source: Arc<dyn SettingsSource>,
    ) -> Option<Self> {
        let (path, applied) = (context.config.file.as_ref()?.path.clone(), context.config.clone());
        Some(Self { context: context.clone(), listeners: listeners.clone(), source, path, applied })
    }

    /// Reloads the file on each request and after each change.
    pub(super) async fn run(mut self, mut requests: mpsc::Receiver<Request>) {
        let initial = self.applied.file.as_ref().map(|file| file.text.clone()).unwrap_or_default();
        // A pipe has no second version, and that is worth saying only if a reload is requested.
        let is_watched = fs::metadata(&self.path).map_or(true, |file| file.is_file());
        let (mut loaded, mut last_read, mut retry_at) = (Ok(initial.clone()), Ok(initial), None);
        let mut changed_at = Instant::now();
        loop {
            let request = match timeout(CHECK_INTERVAL, requests.recv()).await {
                Ok(None) => return,
                Err(_) if !is_watched => continue,
                received => received.ok().flatten(),
            };
            let path = self.path.clone();
            let text = blocking(move || read(&path)).await;
            let is_same = std::mem::replace(&mut last_read, text.clone()) == text;
            changed_at = if is_same { changed_at } else { Instant::now() };
            let is_stable =
                is_same && (!self.is_shorter(&text) || changed_at.elapsed() >= SHORTER_FILE_DELAY);
            let is_new = request.is_some() || text != loaded;
            let is_due = retry_at.is_some_and(|at| at <= Instant::now());
            if request.is_some() || is_stable && (is_new || is_due) {
                let outcome = self.reload(text.clone()).await;
                (loaded, retry_at) = (text, outcome.is_err().then(|| Instant::now() + RETRY_AFTER));
                let state = self.record(outcome, is_new);
                request.into_iter().for_each(|request| _ = request.send(state.clone()));
            }
        }
    }

    fn is_shorter(&self, text: &Result<String, String>) -> bool {
        let both = text.as_ref().ok().zip(self.applied.file.as_ref());
        both.is_some_and(|(text, applied)| text.len() < applied.text.len())
    }

    async fn reload(&mut self, text: Result<String, String>) -> Result<Unapplied, String> {
        let (text, previous) = (text?, Arc::clone(&self.applied));
        // An empty file is valid, but is far more likely to be one that was truncated for writing.
        if text.trim().is_empty()
            && previous.file.as_ref().is_some_and(|file| !file.text.trim().is_empty())
        {
            let path = self.path.display();
            return Err(format!("{path} is empty; to have no settings, leave a comment in it"));
        }
        let (context, source) = (self.context.clone(), Arc::clone(&self.source));
        let prepare = move || Prepared::new(&context, &previous, source.parse(&text)?);
        let prepared = blocking(prepare).await.map_err(one_line)?;
        let (config, unapplied) =
            prepared.apply(&self.context, &self.listeners).await.map_err(one_line)?;
        self.source.apply(&config);
        info!(changed = apply::changes(&self.applied, &config).join(", "), "reloaded the settings");
        self.applied = config.into();
        Ok(unapplied)
    }

    /// Logs and counts an outcome. A retry, which is not `is_new`, is left out if it failed as the
    /// attempt before it did.
    fn record(&self, outcome: Result<Unapplied, String>, is_new: bool) -> ReloadState {
        let mut state = self.context.reloads.state();
        match outcome {
            Ok(Unapplied { needs_restart, overridden }) => {
                if !needs_restart.is_empty() {
                    warn!("these settings need a restart: {}", needs_restart.join(", "));
                }
                if !overridden.is_empty() {
                    let keys = overridden.join(", ");
                    warn!("a flag or the environment overrides these settings: {keys}");
                }
                let (loaded_at, reloads) = (clock::now().millis(), state.reloads + 1);
                state = ReloadState {
                    loaded_at,
                    reloads,
                    error: None,
                    needs_restart,
                    overridden,
                    ..state
                };
            }
            Err(why) if is_new || state.error.as_ref() != Some(&why) => {
                error!("the settings were not reloaded, and stay as they were: {why}");
                (state.failures, state.error) = (state.failures + 1, Some(why));
            }
            Err(_) => {}
        }
        self.context.reloads.state.lock().clone_from(&state);
        state
    }
}

/// Reads the file through any symbolic links, which is how Kubernetes replaces it.
fn read(path: &Path) -> Result<String, String> {
    let text = fs::metadata(path).and_then(|file| match file.is_file() {
        true => fs::read_to_string(path),
        // Opening a pipe would block until something writes to it.
        false => Err(std::io::Error::other("only a regular file can be read again")),
    });
    text.map_err(|error| config::Error::Unreadable(path.into(), error).to_string())
}

/// Returns an error's text without the excerpt of the file that a TOML error has between its lines.
fn one_line(error: super::Error) -> String {
    let is_excerpt = |line: &str| {
        line.trim_start_matches(|next: char| next == ' ' || next.is_ascii_digit()).starts_with('|')
    };
    error.to_string().lines().filter(|line| !is_excerpt(line)).collect::<Vec<_>>().join(": ")
}
