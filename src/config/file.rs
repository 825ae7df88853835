//! The settings file as it was written, and which of its keys a reload can apply.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

/// The top-level keys that a reload applies. Any key that is not listed needs a restart.
const LIVE: [&str; 12] = [
    "allowed_hosts",
    "allowed_origins",
    "bridge",
    "console",
    "limits",
    "listener",
    "log",
    "policy",
    "queue",
    "quotas",
    "subscription",
    "topics",
];

/// The keys within those that need a restart all the same.
const FIXED: [&str; 2] = ["limits.disk_free", "limits.journal_size"];

/// One version of the settings file.
#[derive(Clone)]
pub(crate) struct SettingsFile {
    pub(crate) path: PathBuf,
    pub(crate) text: String,
    /// The values by their dotted keys, such as `tls.key`. An array of tables is one value.
    values: BTreeMap<String, Value>,
}

impl SettingsFile {
    pub(super) fn new(path: &Path, text: &str, table: Table) -> Self {
        let (mut values, mut pending) = (BTreeMap::new(), Vec::from_iter(table));
        while let Some((key, value)) = pending.pop() {
            match value {
                Value::Table(inner) => pending.extend(
                    inner.into_iter().map(|(name, value)| (format!("{key}.{name}"), value)),
                ),
                value => _ = values.insert(key, value),
            }
        }
        Self { path: path.into(), text: text.into(), values }
    }

    /// Returns the keys that were added, removed or changed since `earlier`, in order.
    pub(crate) fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let keys: BTreeSet<_> = self.values.keys().chain(earlier.values.keys()).collect();
        let is_changed = |key: &&String| self.values.get(*key) != earlier.values.get(*key);
        keys.into_iter().filter(is_changed).cloned().collect()
    }

    /// Returns whether a reload applies a change to the dotted `key`.
    pub(crate) fn is_live(key: &str) -> bool {
        LIVE.contains(&key.split('.').next().unwrap_or(key)) && !FIXED.contains(&key)
    }
}

/// Leaves out the contents, which may have passwords.
impl fmt::Debug for SettingsFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SettingsFile").field("path", &self.path).finish_non_exhaustive()
    }
}
