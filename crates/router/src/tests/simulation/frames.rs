//! Builds the numbered STOMP frames that the simulated clients send.

use bytes::Bytes;
use fastrand::Rng;
use ferrymq_jms::{Delivery, Headers, IncomingMessage};
use ferrymq_store::MIN_SHARED_SIZE;

use super::model::MessageNumber;

/// Returns a random body size. About one in six is large enough for the journal to share it.
pub(super) fn body_size(rng: &mut Rng) -> usize {
    match rng.u8(..4) {
        0 => rng.usize(..3 * MIN_SHARED_SIZE),
        _ => rng.usize(..600),
    }
}

/// Returns a frame with the given header lines, whose body differs from that of any other number.
pub(super) fn encode(n: MessageNumber, headers: &str, body_size: usize) -> Bytes {
    let body = format!("{n:06}").repeat(body_size / 6);
    format!("SEND\nn:{n:06}\n{headers}\n{body}\0").into()
}

pub(super) fn incoming(encoded: &Bytes, headers: Headers) -> IncomingMessage {
    let format = ferrymq_stomp::FORMATS[0];
    let (encoded, layout) = (encoded.clone(), format.layout(encoded).unwrap());
    IncomingMessage { format, encoded, layout, headers, broker_annotations: None }
}

/// Returns the number that a delivered message was [encoded](encode) with.
pub(super) fn number_of(delivery: &Delivery) -> MessageNumber {
    str::from_utf8(&delivery.message.encoded()["SEND\nn:".len()..][..6]).unwrap().parse().unwrap()
}
