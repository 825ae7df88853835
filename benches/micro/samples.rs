//! The messages that are measured, as each protocol spells them.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use ferrymq_amqp::codec::Encode;
use ferrymq_amqp::message::{self, Header, Inspection};
use ferrymq_jms::{
    Destination, IncomingMessage, Kind, Limits, Message, MessageId, Metadata, Timestamp, Value,
};
use ferrymq_stomp::frame::{Command, Version, Writer};

use crate::stomp_rig::StompRig;

/// Messages are handled this many at a time, as after one read.
pub(crate) const BATCH: usize = 100;
const BODY_BYTES: usize = 1024;

/// Each has a body of about 1 KiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sample {
    Bytes,
    Text,
    /// Eight strings.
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
                let json = serde_json::to_vec(&map()).expect("its keys are strings");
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

    /// A batch of them as the router would hold them, none of which has been translated yet.
    pub(crate) fn over_stomp(self) -> Vec<Message> {
        let mut wire = Vec::new();
        self.write_stomp(&mut wire);
        let drafts = StompRig::new().read(&mut wire.repeat(BATCH)[..].into());
        drafts.into_iter().map(stamped).collect()
    }

    /// As [`Self::over_stomp`].
    pub(crate) fn over_amqp(self) -> Vec<Message> {
        let encoded = self.amqp_sections();
        let inspection = Inspection::of(&encoded, &Limits::default(), now()).expect("it is valid");
        (0..BATCH).map(|_| stamped(inspection.into_constructor()(encoded.clone()))).collect()
    }

    fn properties(self) -> Vec<(String, String)> {
        let count = if self == Self::Properties { 20 } else { 0 };
        (0..count).map(|index| (format!("p{index:02}"), index.to_string())).collect()
    }
}

pub(crate) fn now() -> Timestamp {
    Timestamp::from_millis(1_700_000_000_000).expect("it is after 1970")
}

fn text() -> String {
    "x".repeat(BODY_BYTES)
}

fn map() -> BTreeMap<String, String> {
    (0..8).map(|index| (format!("f{index}"), "x".repeat(BODY_BYTES / 8))).collect()
}

fn stamped(incoming: IncomingMessage) -> Message {
    let id = MessageId { epoch: 1, serial: 1_000_000 };
    let metadata = Metadata { id, arrived: now(), destination: Destination::new(Kind::Queue, "a") };
    Message::new(incoming, metadata, Arc::new(()))
}
