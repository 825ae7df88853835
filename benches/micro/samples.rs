//! The sample messages, encoded in each protocol.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use ferrymq_amqp::codec::Encode;
use ferrymq_amqp::message::{self, Header, Inspection};
use ferrymq_jms::{
    Destination, IncomingMessage, Kind, Limits, Message, MessageId, Metadata, Timestamp, Value,
};
use ferrymq_stomp::frame::{Command, Version, Writer};

use crate::stomp_fixture::StompFixture;

/// The number of messages in a batch, which stands for the result of one socket read.
pub(crate) const BATCH: usize = 100;
const BODY_BYTES: usize = 1024;

/// A kind of sample message. Each has a body of about 1 KiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sample {
    Bytes,
    Text,
    /// A map of eight strings.
    Map,
    /// Bytes, with twenty properties from `p00` to `p19` whose values are `0` to `19`.
    Properties,
}

impl Sample {
    pub(crate) const ALL: [Self; 4] = [Self::Bytes, Self::Text, Self::Map, Self::Properties];

    pub(crate) fn write_stomp(self, out: &mut Vec<u8>) {
        let mut frame = Writer::new(out, Version::V1_2, Command::Send);
        frame.header("destination", "/queue/a").header("persistent", "false");
        for (name, value) in self.properties() {
            frame.header(&name, &value);
        }
        match self {
            Self::Bytes | Self::Properties => frame.sized_body(text().as_bytes()),
            Self::Text => frame.header("content-type", "text/plain").body(text().as_bytes()),
            Self::Map => {
                let json =
                    serde_json::to_vec(&map()).expect("a map with string keys serializes as JSON");
                frame.header("body-type", "map").sized_body(&json);
            }
        }
    }

    pub(crate) fn amqp_sections(self) -> Bytes {
        let (mut out, properties) = (Vec::new(), self.properties());
        Header::default().encode(&mut out);
        let properties = properties.iter().map(|(name, value)| (&**name, &**value));
        message::write_application_properties(properties, &mut out);
        let string = |text: String| Value::String(text.into());
        match self {
            Self::Bytes | Self::Properties => message::write_data(text().as_bytes(), &mut out),
            Self::Text => message::write_value(&string(text()), &mut out),
            Self::Map => {
                let entries = map().into_iter().map(|(key, value)| (string(key), string(value)));
                message::write_value(&Value::Map(entries.collect()), &mut out);
            }
        }
        out.into()
    }

    /// Returns a batch of messages as the router holds them after they arrived over STOMP. None has
    /// been translated yet.
    pub(crate) fn over_stomp(self) -> Vec<Message> {
        let mut wire = Vec::new();
        self.write_stomp(&mut wire);
        let received = StompFixture::new().read(&mut wire.repeat(BATCH)[..].into());
        received.into_iter().map(with_metadata).collect()
    }

    /// Returns the same batch as [`Self::over_stomp`], but received over AMQP.
    pub(crate) fn over_amqp(self) -> Vec<Message> {
        let encoded = self.amqp_sections();
        let inspection = Inspection::of(&encoded, &Limits::default(), now())
            .expect("the sample message is valid");
        (0..BATCH).map(|_| with_metadata(inspection.into_constructor()(encoded.clone()))).collect()
    }

    fn properties(self) -> Vec<(String, String)> {
        let count = if self == Self::Properties { 20 } else { 0 };
        (0..count).map(|index| (format!("p{index:02}"), index.to_string())).collect()
    }
}

pub(crate) fn now() -> Timestamp {
    Timestamp::from_millis(1_700_000_000_000).expect("the sample time is a valid timestamp")
}

fn text() -> String {
    "x".repeat(BODY_BYTES)
}

fn map() -> BTreeMap<String, String> {
    (0..8).map(|index| (format!("f{index}"), "x".repeat(BODY_BYTES / 8))).collect()
}

fn with_metadata(incoming: IncomingMessage) -> Message {
    let id = MessageId { epoch: 1, serial: 1_000_000 };
    let metadata = Metadata { id, arrived: now(), destination: Destination::new(Kind::Queue, "a") };
    Message::new(incoming, metadata, Arc::new(()))
}
