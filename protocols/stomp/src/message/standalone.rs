//! STOMP's translation, for those who have no STOMP connection.

use bytes::{Buf, Bytes};
use ferrymq_jms::{
    Condition, ConsumerId, Delivery, IncomingMessage, Limits, Message, Output, Refusal, Timestamp,
};

use super::{Arrival, Recipient};
use crate::Dialect;
use crate::frame::{Command, Decoder, Version};

/// Reads one whole `SEND` frame of STOMP 1.2 as a connection would, but for where it is to go.
pub fn read_send(
    frame: Bytes,
    limits: &Limits,
    now: Timestamp,
) -> Result<IncomingMessage, Refusal> {
    Arrival { version: Version::V1_2, dialect: Dialect::default(), limits, now }.read_whole(frame)
}

impl Arrival<'_> {
    #[inline]
    pub(crate) fn read_whole(&self, frame: Bytes) -> Result<IncomingMessage, Refusal> {
        let mut decoder = Decoder::new(self.version, self.limits);
        match decoder.decode_whole(frame)? {
            frame if frame.command() == Command::Send => Ok(self.read(&frame)?.0),
            _ => Err(Condition::Malformed.because("the frame is not a SEND")),
        }
    }
}

/// The `MESSAGE` frame that a subscriber of STOMP 1.2 with the id `0` would get.
pub fn write_message(message: &Message, redeliveries: u32) -> Bytes {
    let (destination, mut output) = (&message.metadata().destination, Output::default());
    let (spelling, address) = (destination.to_string(), destination.clone().into());
    let delivery =
        Delivery { consumer: ConsumerId(0), tag: 0, redeliveries, message: message.clone() };
    Recipient::new(Version::V1_2, Dialect::default(), Some("0"), &spelling, &address)
        .write(&mut output, &delivery);
    output.copy_to_bytes(output.remaining())
}
