//! The headers that routing needs, and the special properties that ask the broker for grouping,
//! duplicate detection, last-value replacement, delayed delivery or a schedule.

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::time::Duration;

use crate::{BodyType, Condition, Message, Refusal, ScheduleField, Timestamp, Value};

pub(crate) const DUPLICATE_ID: &str = "_AMQ_DUPL_ID";
const LAST_VALUE_NAME: &str = "_AMQ_LVQ_NAME";
const GROUP_ID: &str = "JMSXGroupID";
const USER_ID: &str = "JMSXUserID";
const ARTEMIS_GROUP_ID: &str = "_AMQ_GROUP_ID";
const DELAYS: [&str; 2] = ["AMQ_SCHEDULED_DELAY", "x-delay"];
const DELIVERY_TIMES: [&str; 2] = ["AMQ_SCHEDULED_TIME", "_AMQ_SCHED_DELIVERY"];

/// The values that routing needs for every message. A protocol extracts them once, on arrival. The
/// other JMS headers are in [`Fields`](crate::Fields).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    /// The JMS message type.
    pub body_type: BodyType,
    /// Whether the sender gave no content type or body type, in which case a policy may supply one.
    pub untyped: bool,
    /// Whether the message survives a restart.
    pub persistent: bool,
    /// The priority, from 0 to [`Self::MAX_PRIORITY`].
    pub priority: u8,
    /// Whether the message may have [`Keys`] or a `JMSXUserID`. If this is false, the router need
    /// not decode the message to look for them.
    pub keyed: bool,
    /// The time at which the sender says that it sent the message.
    pub timestamp: Option<Timestamp>,
    /// The time at which the message expires.
    pub expires: Option<Timestamp>,
    /// The time before which the message must not be delivered.
    pub deliver_at: Option<Timestamp>,
    /// Whether the sender gave a delay rather than a time. A step of the wall clock does not change
    /// how long a delay lasts. The journal does not store this field.
    pub is_delay_relative: bool,
    /// Whether the message has a part of a [`ScheduleRequest`](crate::ScheduleRequest). The journal
    /// does not store this field.
    pub has_schedule: bool,
}

impl Headers {
    /// The priority of a message whose sender set none.
    pub const DEFAULT_PRIORITY: u8 = 4;
    /// The highest priority.
    pub const MAX_PRIORITY: u8 = 9;

    /// Creates the headers of a message that has the default priority, and no times or keys.
    pub fn new(body_type: BodyType, persistent: bool) -> Self {
        Self {
            body_type,
            untyped: false,
            persistent,
            priority: Self::DEFAULT_PRIORITY,
            keyed: false,
            timestamp: None,
            expires: None,
            deliver_at: None,
            is_delay_relative: false,
            has_schedule: false,
        }
    }

    /// Returns whether the message has expired at `now`.
    pub fn is_expired(&self, now: Timestamp) -> bool {
        self.expires.is_some_and(|expiry| expiry <= now)
    }

    /// Updates the headers if the property `name` has a special meaning, such as a delivery delay
    /// or a group id. A protocol calls this for each property of an arriving message. `value` is
    /// called only for the few properties whose value is needed.
    ///
    /// # Errors
    /// A delay that is not a number is refused.
    #[inline(always)]
    pub fn apply_property<'a>(
        &mut self,
        name: &[u8],
        value: impl FnOnce() -> Value<'a>,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        match name {
            [b'_' | b'A', b'A' | b'M', ..] | [b'J', b'M', ..] | [b'x', b'-', b'd', ..] => {}
            // A name that starts with any other byte may be `JMSXUserID` with leading padding.
            [first, ..] if first.is_ascii_graphic() => return Ok(()),
            _ => {}
        }
        self.apply_special_property(str::from_utf8(name).unwrap_or_default(), value, now)
    }

    fn apply_special_property<'a>(
        &mut self,
        name: &str,
        value: impl FnOnce() -> Value<'a>,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        match name {
            DUPLICATE_ID | LAST_VALUE_NAME | GROUP_ID | ARTEMIS_GROUP_ID => self.keyed = true,
            _ if is_user_id_name(name) => self.keyed = true,
            _ if DELAYS.contains(&name) => {
                let delay = millis(name, &value())?.max(0).unsigned_abs();
                self.delay_until(Some(now + Duration::from_millis(delay)), true);
            }
            _ if DELIVERY_TIMES.contains(&name) => {
                self.delay_until(Timestamp::from_millis(millis(name, &value())?), false);
            }
            _ => self.has_schedule |= ScheduleField::of_property(name).is_some(),
        }
        Ok(())
    }

    /// Sets the delivery time, unless the message has already asked for a later one.
    fn delay_until(&mut self, time: Option<Timestamp>, is_relative: bool) {
        if time > self.deliver_at {
            (self.deliver_at, self.is_delay_relative) = (time, is_relative);
        }
    }
}

/// Returns whether a property gives a delay or a delivery time.
pub(crate) fn is_delay_name(name: &str) -> bool {
    DELAYS.contains(&name) || DELIVERY_TIMES.contains(&name)
}

fn millis(name: &str, value: &Value<'_>) -> Result<i64, Refusal> {
    value.as_i64().or_else(|| value.to_string().trim().parse().ok()).ok_or_else(|| {
        let text = value.to_string();
        Condition::Invalid.because(format!("{name} must be whole milliseconds, not {text:?}"))
    })
}

/// The keys that relate a message to other messages.
#[derive(Debug, Default, PartialEq)]
pub struct Keys<'a> {
    /// The message group. All messages of a group go to one consumer, in order.
    pub group: Option<Cow<'a, str>>,
    /// Whether this is the last message of its group, after which any consumer may be given the
    /// group.
    pub closes_group: bool,
    /// The id for duplicate detection. A later message with the same id is not stored.
    pub duplicate_id: Option<Cow<'a, str>>,
    /// The last-value key. The message replaces a waiting message that has the same key.
    pub last_value_name: Option<Cow<'a, str>>,
}

/// Returns whether a consumer could read this property name as `JMSXUserID`. Some STOMP clients
/// trim header names, so padding is ignored.
#[inline]
fn is_user_id_name(property: &str) -> bool {
    let is_padding = |character: char| {
        character.is_whitespace() || character.is_control() || character == '\u{feff}'
    };
    property.len() >= USER_ID.len() && property.trim_matches(is_padding) == USER_ID
}

impl Message {
    /// Returns every user name that a consumer could take for the sender's: the `JMSXUserID`
    /// header, and the value of any property with that name.
    pub fn claimed_users(&self) -> impl Iterator<Item = String> + use<> {
        let mut users = Vec::from_iter(self.fields().user_id.map(String::from));
        self.properties(|property| {
            users.extend(is_user_id_name(&property.name).then(|| property.value.to_string()));
            ControlFlow::Continue(())
        });
        users.into_iter()
    }

    /// Decodes the message's keys. They are converted to text, so that they compare equal across
    /// protocols.
    pub fn keys(&self) -> Keys<'_> {
        if !self.headers().keyed {
            return Keys::default();
        }
        let fields = self.fields();
        let mut keys = Keys {
            group: fields.group_id,
            closes_group: fields.group_sequence.is_some_and(i32::is_negative),
            ..Keys::default()
        };
        self.properties(|property| {
            let key = match &*property.name {
                DUPLICATE_ID => &mut keys.duplicate_id,
                LAST_VALUE_NAME => &mut keys.last_value_name,
                GROUP_ID | ARTEMIS_GROUP_ID if keys.group.is_none() => &mut keys.group,
                _ => return ControlFlow::Continue(()),
            };
            *key = match property.value {
                Value::Null => None,
                Value::String(text) | Value::Symbol(text) => Some(text),
                other => Some(other.to_string().into()),
            };
            ControlFlow::Continue(())
        });
        // Programs that always set a key use the empty string to mean that there is none.
        for key in [&mut keys.group, &mut keys.duplicate_id, &mut keys.last_value_name] {
            key.take_if(|text| text.is_empty());
        }
        keys
    }
}
