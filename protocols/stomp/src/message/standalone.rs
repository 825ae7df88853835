//! Converts between messages and STOMP frames without a connection. The HTTP API uses this.

use bytes::{Buf, Bytes};
use ferrymq_jms::{
    ConsumerId, Delivery, IncomingMessage, Limits, Message, Output, Refusal, Timestamp,
};

use super::format::decode_send;
use super::writer::MessageWriter;
use crate::Dialect;
use crate::frame::Version;

/// Parses one complete STOMP 1.2 `SEND` frame as a connection would, except that the frame's
/// destination is ignored.
pub fn read_send(
    frame: Bytes,
    limits: &Limits,
    now: Timestamp,
) -> Result<IncomingMessage, Refusal> {
    decode_send(frame, Version::V1_2, limits, now)
}

/// Returns the `MESSAGE` frame that a STOMP 1.2 subscriber with the id `0` would receive.
pub fn write_message(message: &Message, redeliveries: u32) -> Bytes {
    let (destination, mut output) = (&message.metadata().destination, Output::default());
    let (spelling, address) = (destination.to_string(), destination.clone().into());
    let delivery =
        Delivery { consumer: ConsumerId(0), tag: 0, redeliveries, message: message.clone() };
    MessageWriter::new(Version::V1_2, Dialect::default(), Some("0"), &spelling, &address)
        .write(&mut output, &delivery);
    output.copy_to_bytes(output.remaining())
}
