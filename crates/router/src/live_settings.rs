//! The settings that the router reads while it runs, and that a reload replaces.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrymq_jms::{Formats, Limits};
use parking_lot::RwLock;

use crate::Settings;
use crate::policy::Policies;

/// Holds the current settings. A send does not read them, because its route and its queues keep
/// their own policies.
pub(crate) struct LiveSettings {
    pub(crate) formats: Formats,
    current: RwLock<Current>,
    version: AtomicU64,
}

struct Current {
    limits: Limits,
    subscriber_lag: usize,
    policies: Arc<Policies>,
}

impl Current {
    fn new(settings: &Settings) -> Self {
        let Settings { limits, subscriber_lag, .. } = *settings;
        Self { limits, subscriber_lag, policies: Policies::new(settings).into() }
    }
}

impl LiveSettings {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            formats: settings.formats,
            current: Current::new(settings).into(),
            version: AtomicU64::new(0),
        }
    }

    pub(crate) fn replace(&self, settings: &Settings) {
        let next = Current::new(settings);
        *self.current.write() = next;
        self.version.fetch_add(1, Ordering::Release);
    }

    /// Returns how often the settings have been replaced.
    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn limits(&self) -> Limits {
        self.current.read().limits
    }

    pub(crate) fn subscriber_lag(&self) -> usize {
        self.current.read().subscriber_lag
    }

    pub(crate) fn policies(&self) -> Arc<Policies> {
        Arc::clone(&self.current.read().policies)
    }

    /// See [`Policies::declares_topic`].
    pub(crate) fn declares_topic(&self, name: &str) -> bool {
        self.current.read().policies.declares_topic(name)
    }
}
