//! How many messages a queue with `overflow = "drop-oldest"` can take before it drops any.
//!
//! Such a queue confirms every message, so without this check the source would be emptied while
//! FerryMQ destroys the excess.

use serde_json::Value;

/// The free space of a queue or subscription that drops its oldest messages when it is full.
pub(super) struct Room {
    pub(super) messages: u64,
    /// A sentence that names the queue and its limit.
    pub(super) reason: String,
}

impl Room {
    /// Returns the room in `place`, which holds `held` messages and has these settings in force.
    /// There is no result if it never drops a message.
    pub(super) fn of(place: &str, settings: &Value, held: u64) -> Option<Self> {
        let setting = |name: &str| {
            Some(&settings["items"].as_array()?.iter().find(|item| item["name"] == name)?["value"])
        };
        if setting("overflow")? != "drop-oldest" {
            return None;
        }
        let (messages, limit) = match setting("max_bytes").and_then(Value::as_u64) {
            // The source does not tell how large its messages will be in FerryMQ.
            Some(bytes) => (0, format!("max_bytes = {bytes}")),
            None => {
                let max = setting("max_messages")?.as_u64()?;
                (max.saturating_sub(held), format!("max_messages = {max}"))
            }
        };
        let reason = format!(
            "it may not fit in {place}, which drops its oldest messages beyond {limit}; lift that \
             limit, or set overflow to \"refuse\""
        );
        Some(Self { messages, reason })
    }
}
