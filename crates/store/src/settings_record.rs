//! The stored form of a queue's own settings.
//!
//! The serialized types define the on-disk format, so never reorder or remove a field. Exports also
//! contain the field names.

use std::num::NonZeroU16;
use std::time::Duration;

use ferrymq_jms::{Destination, Kind, Overflow, QueueSettings};
use serde::{Deserialize, Serialize};

/// The settings of one queue or subscription.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SettingsRecord {
    current: Values,
    declared: Values,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Values {
    max_messages: Option<u64>,
    max_bytes: Option<u64>,
    overflow: Option<Overflow>,
    message_ttl_ms: Option<u64>,
    expires_after_ms: Option<u64>,
    dead_letter_queue: Option<String>,
    max_failures: Option<NonZeroU16>,
    single_active_consumer: Option<bool>,
    ack_timeout_ms: Option<u64>,
}

impl SettingsRecord {
    /// Creates a record of the settings that apply, and of those that clients last declared.
    pub fn new(current: &QueueSettings, declared: &QueueSettings) -> Self {
        Self { current: current.into(), declared: declared.into() }
    }

    /// Returns the settings that apply.
    pub fn current(&self) -> QueueSettings {
        (&self.current).into()
    }

    /// Returns the settings that clients last declared, which an operator may have changed since.
    pub fn declared(&self) -> QueueSettings {
        (&self.declared).into()
    }

    /// Returns the memory that the record takes, which is more than its size on disk.
    pub(super) fn memory_size(&self) -> usize {
        let name_size = |values: &Values| values.dead_letter_queue.as_ref().map_or(0, String::len);
        size_of::<Self>() + name_size(&self.current) + name_size(&self.declared)
    }
}

impl From<&QueueSettings> for Values {
    fn from(settings: &QueueSettings) -> Self {
        let millis = |duration: Duration| u64::try_from(duration.as_millis()).unwrap_or(u64::MAX);
        Self {
            max_messages: settings.max_messages,
            max_bytes: settings.max_bytes,
            overflow: settings.overflow,
            message_ttl_ms: settings.message_ttl.map(millis),
            expires_after_ms: settings.expires_after.map(millis),
            dead_letter_queue: settings.dead_letter_queue.as_ref().map(|queue| queue.name().into()),
            max_failures: settings.max_failures,
            single_active_consumer: settings.single_active_consumer,
            ack_timeout_ms: settings.ack_timeout.map(millis),
        }
    }
}

impl From<&Values> for QueueSettings {
    fn from(values: &Values) -> Self {
        let queue = |name: &str| Destination::new(Kind::Queue, name);
        Self {
            max_messages: values.max_messages,
            max_bytes: values.max_bytes,
            overflow: values.overflow,
            message_ttl: values.message_ttl_ms.map(Duration::from_millis),
            expires_after: values.expires_after_ms.map(Duration::from_millis),
            dead_letter_queue: values.dead_letter_queue.as_deref().map(queue),
            max_failures: values.max_failures,
            single_active_consumer: values.single_active_consumer,
            ack_timeout: values.ack_timeout_ms.map(Duration::from_millis),
        }
    }
}
