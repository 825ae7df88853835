//! Validates a `SEND` frame, and extracts the headers that routing needs.

use ferrymq_jms::{BodyType, Condition, Headers, Layout, Limits, Refusal, Timestamp, Value};

use super::header_index::HeaderIndex;
use super::reserved::ReservedHeader;
use super::send_frame::SendFrame;
use super::{body, properties};
use crate::Dialect;
use crate::frame::{Frame, Version};
use crate::values::{boolean, duration, group_sequence, is_blank, millis, number};

/// Checks everything in a `SEND` that a consumer will rely on, and returns the message's headers
/// and layout. `index` must be empty, and is filled in the same pass over the headers.
#[inline(always)]
pub(super) fn check_send<'f>(
    frame: &Frame<'f>,
    index: &mut HeaderIndex<'f>,
    version: Version,
    dialect: Dialect,
    limits: &Limits,
    now: Timestamp,
) -> Result<(Headers, Layout), Refusal> {
    let mut headers = Headers::new(BodyType::Text, true);
    for header in frame.headers() {
        if matches!(
            index.add(&header),
            None | Some(ReservedHeader::GroupId | ReservedHeader::UserId)
        ) {
            let name = properties::unprefixed(header.name());
            headers.apply_property(name.as_bytes(), || Value::String(header.value()), now)?;
        }
    }
    let send = SendFrame::new(frame.bytes(), version, index)
        .ok_or_else(|| Condition::TooLarge.because("the headers pass 4 GiB"))?;
    read_delivery_headers(index, &mut headers, now)?;
    properties::check_types(index)?;
    headers.body_type = body::classify(&send, index, dialect, limits)?;
    headers.untyped = !send.declares_type
        && !index.has(ReservedHeader::ContentType)
        && !index.has(ReservedHeader::Transformation);
    Ok((headers, send.layout()))
}

/// Parses the persistence, priority, timestamp and expiry, and validates `JMSXGroupSeq`.
#[inline]
fn read_delivery_headers(
    index: &HeaderIndex<'_>,
    headers: &mut Headers,
    now: Timestamp,
) -> Result<(), Refusal> {
    headers.persistent = index.parse(ReservedHeader::Persistent, persistent)?.unwrap_or(true);
    headers.priority =
        index.parse(ReservedHeader::Priority, priority)?.unwrap_or(Headers::DEFAULT_PRIORITY);
    // A timestamp does not affect delivery. As in Artemis, the time of arrival replaces one that is
    // in the sender's own format.
    headers.timestamp = index.parse(ReservedHeader::Timestamp, timestamp).ok().flatten().flatten();
    let expires = index.parse(ReservedHeader::Expires, timestamp)?.flatten();
    let time_to_live = index.parse(ReservedHeader::Expiration, duration)?;
    headers.expires = expires.into_iter().chain(time_to_live.map(|ttl| now + ttl)).min();
    index.parse(ReservedHeader::GroupSequence, group_sequence)?;
    Ok(())
}

/// A blank value means the default, because reading it as false could lose the message.
#[inline]
fn persistent(name: &str, value: &str) -> Result<bool, Refusal> {
    Ok(boolean(name, value)? || is_blank(value))
}

fn priority(name: &str, value: &str) -> Result<u8, Refusal> {
    let priority: i64 = number(name, "a whole number", value)?;
    Ok(priority.clamp(0, Headers::MAX_PRIORITY.into()) as u8)
}

/// Parses a time in milliseconds since the Unix epoch. Zero or less means that it is not set.
fn timestamp(name: &str, value: &str) -> Result<Option<Timestamp>, Refusal> {
    millis(name, "milliseconds since 1970", value).map(Timestamp::from_millis)
}
