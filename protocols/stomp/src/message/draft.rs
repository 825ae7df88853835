//! From a `SEND` to a message for the router.

use std::time::Duration;

use ferrymq_jms::{
    BodyType, Condition, Headers, IncomingMessage, Limits, Refusal, Timestamp, Value,
};

use super::envelope::Envelope;
use super::known::Known;
use super::{body, format, properties, unsupported};
use crate::Dialect;
use crate::frame::{Frame, Version};
use crate::values::{boolean, number};

/// The circumstances in which a `SEND` is read.
pub(crate) struct Arrival<'a> {
    pub(crate) version: Version,
    pub(crate) dialect: Dialect,
    pub(crate) limits: &'a Limits,
    pub(crate) now: Timestamp,
}

impl Arrival<'_> {
    /// Checks all that a consumer will rely on. The envelope says where the draft is to go.
    #[inline(always)]
    pub(crate) fn read<'f>(
        &self,
        frame: &Frame<'f>,
    ) -> Result<(IncomingMessage, Envelope<'f>), Refusal> {
        let mut headers = Headers::new(BodyType::Text, true);
        let mut envelope = Envelope::new(frame.head());
        for header in frame.headers() {
            if matches!(envelope.note(&header), None | Some(Known::GroupId | Known::UserId)) {
                unsupported::check_property(&header)?;
                let name = properties::unprefixed(header.name());
                headers.heed(name.as_bytes(), || Value::String(header.value()), self.now)?;
            }
        }
        let notes = envelope
            .notes()
            .ok_or_else(|| Condition::TooLarge.because("the headers pass 4 GiB"))?;
        self.read_delivery_headers(&envelope, &mut headers)?;
        properties::check_types(&envelope)?;
        headers.body_type = body::classify(&envelope, &notes, frame.body(), self)?;
        headers.untyped = !notes.declares_type && !envelope.has(Known::ContentType);
        let incoming = IncomingMessage {
            format: format::of(self.version),
            encoded: frame.bytes().clone(),
            layout: notes.into(),
            headers,
            broker_annotations: None,
        };
        Ok((incoming, envelope))
    }

    #[inline]
    fn read_delivery_headers(
        &self,
        envelope: &Envelope<'_>,
        headers: &mut Headers,
    ) -> Result<(), Refusal> {
        headers.persistent = envelope.parse(Known::Persistent, boolean)?.unwrap_or(true);
        headers.priority =
            envelope.parse(Known::Priority, priority)?.unwrap_or(Headers::DEFAULT_PRIORITY);
        headers.timestamp = envelope.parse(Known::Timestamp, moment)?.flatten();
        let expires = envelope.parse(Known::Expires, moment)?.flatten();
        let time_to_live = envelope.parse(Known::Expiration, duration)?;
        headers.expires = expires.into_iter().chain(time_to_live.map(|ttl| self.now + ttl)).min();
        envelope.parse(Known::GroupSequence, group_sequence)?;
        Ok(())
    }
}

fn priority(name: &str, value: &str) -> Result<u8, Refusal> {
    let priority: i64 = number(name, "a whole number", value)?;
    Ok(priority.clamp(0, Headers::MAX_PRIORITY.into()) as u8)
}

/// Zero is no moment.
fn moment(name: &str, value: &str) -> Result<Option<Timestamp>, Refusal> {
    let millis: u64 = number(name, "whole milliseconds since 1970", value)?;
    Ok(Timestamp::from_millis(millis.try_into().unwrap_or(i64::MAX)))
}

fn duration(name: &str, value: &str) -> Result<Duration, Refusal> {
    number(name, "whole milliseconds", value).map(Duration::from_millis)
}

pub(super) fn group_sequence(name: &str, value: &str) -> Result<i32, Refusal> {
    number(name, "a whole number of 32 bits", value)
}
