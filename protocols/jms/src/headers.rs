use std::borrow::Cow;
use std::ops::ControlFlow;
use std::time::Duration;

use crate::{BodyType, Condition, Message, Refusal, Timestamp, Value};

const DUPLICATE_ID: &str = "_AMQ_DUPL_ID";
const LAST_VALUE_NAME: &str = "_AMQ_LVQ_NAME";
const GROUP_ID: &str = "JMSXGroupID";
const USER_ID: &str = "JMSXUserID";
const ARTEMIS_GROUP_ID: &str = "_AMQ_GROUP_ID";

/// What routing needs to know of every message, read once on arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    /// Which of the six JMS types the body is.
    pub body_type: BodyType,
    /// The sender gave octets and said nothing of their type, so a policy may.
    pub untyped: bool,
    /// Whether the message survives a restart.
    pub persistent: bool,
    /// From 0 to [`Self::MAX_PRIORITY`].
    pub priority: u8,
    /// Whether the message may have any [`Keys`], or name a user.
    pub keyed: bool,
    /// When the sender says it was sent.
    pub timestamp: Option<Timestamp>,
    /// When it stops being worth delivering.
    pub expires: Option<Timestamp>,
    /// When it starts being deliverable.
    pub deliver_at: Option<Timestamp>,
    /// Whether the sender gave a delay rather than a time. A step of the wall clock does not change
    /// how long a delay lasts. The journal does not store this field.
    pub is_delay_relative: bool,
}

impl Headers {
    /// The priority of a message that names none.
    pub const DEFAULT_PRIORITY: u8 = 4;
    /// The most urgent priority.
    pub const MAX_PRIORITY: u8 = 9;

    /// The headers of a message that sets nothing else.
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
        }
    }

    /// Whether the message has expired.
    pub fn is_expired(&self, now: Timestamp) -> bool {
        self.expires.is_some_and(|expiry| expiry <= now)
    }

    /// Takes in what a property asks of the broker. A protocol shows it each property of an
    /// arriving message; `value` is called only for the few that ask for something.
    #[inline(always)]
    pub fn heed<'a>(
        &mut self,
        name: &[u8],
        value: impl FnOnce() -> Value<'a>,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        match name {
            [b'_' | b'A', b'A' | b'M', ..] | [b'J', b'M', ..] | [b'x', b'-', b'd', ..] => {}
            // Any other may be the user's id behind padding.
            [first, ..] if first.is_ascii_graphic() => return Ok(()),
            _ => {}
        }
        self.heed_named(str::from_utf8(name).unwrap_or_default(), value, now)
    }

    fn heed_named<'a>(
        &mut self,
        name: &str,
        value: impl FnOnce() -> Value<'a>,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        match name {
            DUPLICATE_ID | LAST_VALUE_NAME | GROUP_ID | ARTEMIS_GROUP_ID => self.keyed = true,
            _ if names_the_user(name) => self.keyed = true,
            "AMQ_SCHEDULED_DELAY" | "x-delay" => {
                let delay = millis(name, &value())?.max(0).unsigned_abs();
                self.delay_until(Some(now + Duration::from_millis(delay)), true);
            }
            "AMQ_SCHEDULED_TIME" | "_AMQ_SCHED_DELIVERY" => {
                self.delay_until(Timestamp::from_millis(millis(name, &value())?), false);
            }
            "AMQ_SCHEDULED_PERIOD" | "AMQ_SCHEDULED_REPEAT" | "AMQ_SCHEDULED_CRON" => {
                let reason = format!("{name} is not supported: a message is delivered once");
                return Err(Condition::Unsupported.because(reason));
            }
            _ => {}
        }
        Ok(())
    }

    /// Keeps the latest of the delivery times that a message asks for.
    fn delay_until(&mut self, time: Option<Timestamp>, is_relative: bool) {
        if time > self.deliver_at {
            (self.deliver_at, self.is_delay_relative) = (time, is_relative);
        }
    }
}

fn millis(name: &str, value: &Value<'_>) -> Result<i64, Refusal> {
    value.as_i64().or_else(|| value.to_string().trim().parse().ok()).ok_or_else(|| {
        let text = value.to_string();
        Condition::Invalid.because(format!("{name} must be whole milliseconds, not {text:?}"))
    })
}

/// The values by which a message relates to others.
#[derive(Debug, Default, PartialEq)]
pub struct Keys<'a> {
    /// Messages of one group go to one consumer, in order.
    pub group: Option<Cow<'a, str>>,
    /// The last message of its group, after which any consumer may take the group over.
    pub closes_group: bool,
    /// A message that repeats this is not stored again.
    pub duplicate_id: Option<Cow<'a, str>>,
    /// A message replaces the waiting one of this name.
    pub last_value_name: Option<Cow<'a, str>>,
}

/// Some STOMP clients trim the names of headers.
#[inline]
fn names_the_user(property: &str) -> bool {
    let is_padding = |it: char| it.is_whitespace() || it.is_control() || it == '\u{feff}';
    property.len() >= USER_ID.len() && property.trim_matches(is_padding) == USER_ID
}

impl Message {
    /// Whom a consumer may take for its sender: by the header, or by a property of the same name.
    pub fn claimed_users(&self) -> impl Iterator<Item = String> + use<> {
        let mut users = Vec::from_iter(self.fields().user_id.map(String::from));
        self.properties(|property| {
            users.extend(names_the_user(&property.name).then(|| property.value.to_string()));
            ControlFlow::Continue(())
        });
        users.into_iter()
    }

    /// The message's keys. They are text, so that they compare equal across protocols.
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
        // Programs that always set a key leave it blank to mean none.
        for key in [&mut keys.group, &mut keys.duplicate_id, &mut keys.last_value_name] {
            key.take_if(|text| text.is_empty());
        }
        keys
    }
}
