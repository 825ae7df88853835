//! Repeating and cron schedules: how a sender asks for one, and what the broker stores of it.
//!
//! The properties and annotations are those of ActiveMQ Classic.

use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use crate::headers::{DUPLICATE_ID, is_delay_name};
use crate::{Condition, Message, MessageId, Property, Refusal, Timestamp, Value};

/// The timing of a schedule and its progress. The journal and exports contain this type, so never
/// reorder or rename a field.
///
/// A schedule fires in series of one message and its repeats. It has one series, or one for each
/// time that its cron expression matches.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    /// The cron expression that starts each series.
    pub cron: Option<String>,
    /// The wait before the first message of a series.
    pub delay_ms: u64,
    /// The wait between two messages of a series.
    pub period_ms: u64,
    /// How many messages follow the first of a series. `None` means that the series never ends.
    pub repeat: Option<u64>,
    /// When the next firing is due, in milliseconds since the Unix epoch.
    pub next: i64,
    /// How many messages of the current series have been sent.
    pub fired_in_series: u64,
    /// How many messages have been sent in all.
    pub fired: u64,
    /// Whether those messages are persistent. The schedule itself is stored in either case.
    pub persistent: bool,
    /// The user whose permissions and quotas apply to each firing.
    pub user: Option<String>,
    /// The subscription that the messages go to, if the sender addressed one.
    pub subscription: Option<String>,
}

/// What one message of a schedule has in place of the values that the sender gave.
#[derive(Clone, Copy, Debug)]
pub struct Firing {
    /// The id of the schedule.
    pub schedule: MessageId,
    /// The id of the new message.
    pub id: MessageId,
    /// The time at which the new message is sent.
    pub timestamp: Timestamp,
    /// The time at which the new message expires.
    pub expires: Option<Timestamp>,
}

/// The values with which a sender asks for a schedule. An absent number is zero.
#[derive(Debug, Default, PartialEq)]
pub struct ScheduleRequest {
    /// The cron expression, which has not been validated.
    pub cron: Option<String>,
    /// The period in milliseconds.
    pub period_ms: u64,
    /// The number of repeats. A negative number means that they never end.
    pub repeat: i64,
}

/// One of the values of a [`ScheduleRequest`].
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each is the field of that name")]
pub enum ScheduleField {
    Cron,
    Period,
    Repeat,
}

impl ScheduleField {
    /// Returns the field that a property sets.
    pub fn of_property(name: &str) -> Option<Self> {
        match name {
            "AMQ_SCHEDULED_CRON" => Some(Self::Cron),
            "AMQ_SCHEDULED_PERIOD" => Some(Self::Period),
            "AMQ_SCHEDULED_REPEAT" => Some(Self::Repeat),
            _ => None,
        }
    }

    /// Returns the field that an AMQP message annotation sets.
    #[inline]
    pub fn of_annotation(name: &[u8]) -> Option<Self> {
        match name {
            b"x-opt-delivery-cron" => Some(Self::Cron),
            b"x-opt-delivery-period" => Some(Self::Period),
            b"x-opt-delivery-repeat" => Some(Self::Repeat),
            _ => None,
        }
    }
}

impl Firing {
    /// The property that gives the id of a message's schedule.
    pub const SCHEDULE_ID: &str = "scheduledJobId";

    /// Returns whether a property of the sender is left out of a firing. A consumer that forwarded
    /// it would schedule or delay the message again, and a duplicate id would match the first firing.
    pub fn omits_property(name: &str) -> bool {
        ScheduleField::of_property(name).is_some()
            || is_delay_name(name)
            || [DUPLICATE_ID, Self::SCHEDULE_ID].contains(&name)
    }
}

impl ScheduleRequest {
    /// Reads the request from a message. A property overrides an annotation.
    ///
    /// # Errors
    /// A period or a number of repeats that is not a number is refused.
    pub fn of(message: &Message) -> Result<Self, Refusal> {
        let (mut request, mut result) = (Self::default(), Ok(()));
        let mut read = |field: Option<ScheduleField>, property: Property<'_>, min_repeat| {
            if let Some(Err(refusal)) = field.map(|field| request.set(field, &property, min_repeat))
            {
                result = Err(refusal);
            }
            ControlFlow::Continue(())
        };
        // Classic repeats for ever only if a property asks it to, and ignores a negative annotation.
        message.incoming().format.annotations(message, &mut |annotation| {
            read(ScheduleField::of_annotation(annotation.name.as_bytes()), annotation, 0)
        });
        message
            .properties(|property| read(ScheduleField::of_property(&property.name), property, -1));
        result.map(|()| request)
    }

    fn set(
        &mut self,
        field: ScheduleField,
        Property { name, value, .. }: &Property<'_>,
        min_repeat: i64,
    ) -> Result<(), Refusal> {
        let text = value.to_string();
        let text = text.trim();
        // Programs that always set these properties leave the unused ones empty.
        if *value == Value::Null || value.as_str().is_some() && text.is_empty() {
            return Ok(());
        }
        // Python and JavaScript programs often compute milliseconds as floating-point numbers.
        let number = || {
            let rounded = || text.parse::<f64>().ok().filter(|number| number.is_finite());
            value.as_i64().or_else(|| Some(rounded()?.ceil() as i64)).ok_or_else(|| {
                Condition::Invalid.because(format!("{name} must be a number, not {text:?}"))
            })
        };
        match field {
            ScheduleField::Cron => self.cron = Some(text.into()),
            ScheduleField::Period => self.period_ms = number()?.max(0).unsigned_abs(),
            ScheduleField::Repeat => self.repeat = number()?.max(min_repeat),
        }
        Ok(())
    }
}
