//! The list of message formats, which the store and the router use to decode stored messages.

use ferrymq_jms::Formats;

/// The formats of all protocols.
pub(crate) static FORMATS: Formats = Formats(&[
    ferrymq_stomp::FORMATS[0],
    ferrymq_stomp::FORMATS[1],
    ferrymq_stomp::FORMATS[2],
    ferrymq_openwire::FORMATS[0],
    ferrymq_openwire::FORMATS[1],
    &ferrymq_amqp::FORMAT,
]);
