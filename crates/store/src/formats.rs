//! The encodings that a stored message may be in. The store and the router name a protocol only here.

use bytes::Bytes;
use ferrymq_amqp::message::read_message;
use ferrymq_jms::{Format, IncomingMessage, Limits, Refusal, Timestamp};

#[inline]
pub(super) fn by_tag(tag: u8) -> Option<&'static dyn Format> {
    let mut all = ferrymq_stomp::FORMATS.into_iter().chain([&ferrymq_amqp::FORMAT as _]);
    all.find(|format| format.tag() == tag)
}

/// Validates a message of any format as its protocol does one that a client sends.
#[inline]
pub fn reread(
    format: &dyn Format,
    encoded: Bytes,
    limits: &Limits,
    now: Timestamp,
) -> Result<IncomingMessage, Refusal> {
    match ferrymq_stomp::reread(format, &encoded, limits, now) {
        Some(checked) => checked,
        None => read_message(encoded, limits, now),
    }
}
