//! Applies the filters of a consumer's source, and the properties of its link, to its subscribe
//! request.

use std::time::Duration;

use ferrymq_jms::{
    Condition, Conversion, Limits, Refusal, Selector, StartPosition, Subscribe, Timestamp, Value,
};

use crate::codec::{Fields, Item, descriptor};

/// Artemis's and RabbitMQ's link properties for the consumer's priority.
const PRIORITIES: [&str; 2] = ["priority", "rabbitmq:priority"];
/// RabbitMQ's link property for the acknowledgement time-out, in milliseconds.
const CONSUMER_TIMEOUT: &str = "rabbitmq:consumer-timeout";
/// The name of RabbitMQ's filter for the start position. It has no numeric descriptor.
const STREAM_OFFSET: &str = "rabbitmq:stream-offset-spec";

/// The filters that the broker applies.
enum Filter {
    Selector,
    NoLocal,
    StreamOffset,
}

impl Filter {
    /// Identifies a filter by its descriptor. One that has none is identified by its key.
    fn identify<'a>(key: &str, filter: Item<'a>) -> Option<(Self, Item<'a>)> {
        let (name, value) = match (filter.described(), filter.descriptor_and_value()) {
            (Ok((descriptor::SELECTOR_FILTER, value)), _) => return Some((Self::Selector, value)),
            (Ok((descriptor::NO_LOCAL_FILTER, value)), _) => return Some((Self::NoLocal, value)),
            (_, Ok((name, value))) => (name.text().ok()?, value),
            _ => (key, filter),
        };
        match name {
            "jms-selector" | "selector" | "apache.org:selector-filter:string" => {
                Some((Self::Selector, value))
            }
            STREAM_OFFSET => Some((Self::StreamOffset, value)),
            _ => None,
        }
    }
}

/// Applies a source's filters. An unknown filter is refused, because ignoring it would deliver
/// messages that the consumer meant to exclude.
pub(super) fn apply_filters(
    filters: &Fields,
    limits: &Limits,
    now: Timestamp,
    request: &mut Subscribe,
) -> Result<(), Refusal> {
    let is_queue = request.address.targets().iter().all(|to| !to.destination.kind().is_topic());
    for (key, filter) in filters.0.iter().filter(|(_, filter)| !filter.item().is_null()) {
        let refuse =
            |condition: Condition, why| condition.because(format!("the filter {:?} {why}", &**key));
        let unknown = "is not a selector, no-local or a stream offset";
        let identified = Filter::identify(key, filter.item());
        match identified.ok_or_else(|| refuse(Condition::Unsupported, unknown))? {
            (Filter::Selector, text) if text.is_null() => {}
            (Filter::Selector, text) => {
                let text = text.text().map_err(|_| refuse(Condition::Invalid, "is not text"))?;
                let first = request.selector.take();
                request.selector = Selector::narrow(first, text, Conversion::Untyped, limits)?;
            }
            (Filter::NoLocal, _) => request.no_local = true,
            (Filter::StreamOffset, offset) => {
                let kinds = "must be first, next, a timestamp or an interval such as 30m";
                let start = start_position(offset, now);
                request.start = start.ok_or_else(|| refuse(Condition::Unsupported, kinds))?;
                request.has_own_start = true;
                if is_queue && request.start == StartPosition::Next {
                    let why = "cannot skip the messages of a queue; consume from a topic";
                    return Err(refuse(Condition::Unsupported, why));
                }
            }
        }
    }
    Ok(())
}

/// Reads a stream offset. Messages have no numeric offsets, so the only number that has a meaning
/// is 0.
fn start_position(offset: Item<'_>, now: Timestamp) -> Option<StartPosition> {
    let since =
        |millis| Timestamp::from_millis(millis).map_or(StartPosition::First, StartPosition::Since);
    match offset.to_value().ok()? {
        Value::Timestamp(millis) => Some(since(millis)),
        Value::String(text) | Value::Symbol(text) => match &*text {
            "first" => Some(StartPosition::First),
            "next" => Some(StartPosition::Next),
            interval => Some(since(now.millis() - interval_millis(interval)?)),
        },
        number => (number.as_i64()? == 0).then_some(StartPosition::First),
    }
}

/// Reads an interval in RabbitMQ's syntax: a whole number, and one of the units `YMDhms`.
fn interval_millis(text: &str) -> Option<i64> {
    const DAY: i64 = 24 * 3600;
    let units = [("Y", 365 * DAY), ("M", 30 * DAY), ("D", DAY), ("h", 3600), ("m", 60), ("s", 1)];
    units.into_iter().find_map(|(unit, seconds)| {
        let count: u32 = text.strip_suffix(unit)?.parse().ok()?;
        Some(i64::from(count).saturating_mul(seconds * 1000))
    })
}

/// Applies the consumer's priority and acknowledgement time-out.
pub(super) fn apply_link_properties(
    properties: &Fields,
    request: &mut Subscribe,
) -> Result<(), Refusal> {
    for key in PRIORITIES {
        request.priority = number(properties, key)?.unwrap_or(request.priority);
    }
    let timeout = number(properties, CONSUMER_TIMEOUT)?.filter(|millis| *millis > 0);
    request.ack_timeout = timeout.map(Duration::from_millis);
    Ok(())
}

/// Reads a link property that is an integer of any type, or the text of one.
fn number<T: TryFrom<i64>>(properties: &Fields, key: &str) -> Result<Option<T>, Refusal> {
    let Some(item) = properties.get(key).filter(|item| !item.is_null()) else { return Ok(None) };
    let value = item.to_value().ok();
    let number = value.and_then(|value| value.as_i64().or_else(|| value.as_str()?.parse().ok()));
    number.and_then(|number| number.try_into().ok()).map(Some).ok_or_else(|| {
        let why = format!("the link property {key} must be a whole number within its range");
        Condition::Invalid.because(why)
    })
}
