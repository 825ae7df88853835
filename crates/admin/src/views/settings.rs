//! The settings of one queue or subscription, as the API shows them and as a `PUT` changes them.

use std::num::NonZeroU16;
use std::time::Duration;

use ferrymq_jms::{Destination, Overflow, QueueSettings};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

/// Defines the view. Each field is `None` if it is absent, and `Some(None)` if it is null. Its line
/// gives the field of [`QueueSettings`], and the conversions from and to that field's value.
macro_rules! settings_view {
    ($(
        $(#[$attribute:meta])*
        $field:ident: $type:ty as $setting:ident ($show:expr, $read:expr),
    )*) => {
        /// The settings of one queue or subscription, which override its policy. A response has only
        /// those that are set. In a request, null unsets a setting, and one that is left out stays
        /// as it is.
        #[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
        #[schema(as = Settings)]
        pub struct SettingsView {
            $(
                $(#[$attribute])*
                #[serde(default, deserialize_with = "present")]
                #[serde(skip_serializing_if = "Option::is_none")]
                pub(crate) $field: Option<Option<$type>>,
            )*
        }

        impl SettingsView {
            /// Sets or unsets the settings that a request names.
            pub(crate) fn edit(&self, settings: &mut QueueSettings) {
                let Self { $($field),* } = self.clone();
                $(if let Some(value) = $field {
                    settings.$setting = value.map($read);
                })*
            }
        }

        impl From<Option<Box<QueueSettings>>> for SettingsView {
            fn from(settings: Option<Box<QueueSettings>>) -> Self {
                let QueueSettings { $($setting),* } = *settings.unwrap_or_default();
                Self { $($field: $setting.map($show).map(Some)),* }
            }
        }
    };
}

settings_view! {
    /// The most messages that the queue holds.
    max_messages: u64 as max_messages (u64::from, u64::from),
    /// The most bytes of messages that the queue holds.
    max_bytes: u64 as max_bytes (u64::from, u64::from),
    /// What a full queue does: `refuse` or `drop-oldest`.
    #[schema(value_type = Option<String>)]
    overflow: Overflow as overflow (Overflow::from, Overflow::from),
    /// The longest that a message waits in the queue.
    message_ttl_ms: u64 as message_ttl (millis, Duration::from_millis),
    /// The queue is deleted, with its messages, once it has had no consumer for this long.
    expires_after_ms: u64 as expires_after (millis, Duration::from_millis),
    /// The bare name of the queue that gets the messages which fail, expire or are dropped.
    dead_letter_queue: String as dead_letter_queue (bare_name, queue_named),
    /// A message is dead-lettered when this many of its deliveries have failed.
    #[schema(value_type = Option<u16>, minimum = 1)]
    max_failures: NonZeroU16 as max_failures (NonZeroU16::from, NonZeroU16::from),
    /// Whether one consumer at a time gets all the messages.
    single_active_consumer: bool as single_active_consumer (bool::from, bool::from),
    /// A delivery that is not settled within this time is taken back. Zero turns that off.
    ack_timeout_ms: u64 as ack_timeout (millis, Duration::from_millis),
}

/// Deserializes a field that is present, so that null differs from a missing field.
fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(input).map(Some)
}

pub(super) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

fn bare_name(queue: Destination) -> String {
    queue.name().into()
}

fn queue_named(name: String) -> Destination {
    QueueSettings::dead_letter_queue_named(&name)
}
