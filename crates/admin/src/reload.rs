//! The state of the settings file, as the API, the metrics and the console show it.

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::Error;

/// Reloads this broker's settings file.
pub trait SettingsReload: Send + Sync {
    /// Returns how the last reload went.
    fn state(&self) -> ReloadState;

    /// Reloads the file, and returns the state afterwards, in which a refused file is the `error`.
    /// It fails only if the broker has no file to reload.
    fn reload(&self) -> BoxFuture<'_, Result<ReloadState, Error>>;
}

/// How far the broker's settings are those of its file.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct ReloadState {
    /// The path of the settings file, or null if the broker has none.
    pub file: Option<String>,
    /// The time at which the settings in force were loaded.
    pub loaded_at: i64,
    /// The number of reloads that succeeded since the broker started.
    pub reloads: u64,
    /// The number of reloads that failed since the broker started.
    pub failures: u64,
    /// Why the last reload failed and changed nothing, or null if it did not fail.
    pub error: Option<String>,
    /// The keys that have changed in the file, and take effect only when the broker restarts.
    pub needs_restart: Vec<String>,
    /// The keys that have changed in the file, and that a flag or the environment overrides.
    pub overridden: Vec<String>,
}
