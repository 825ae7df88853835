//! Encodes one firing of a scheduled message.

use bytes::Bytes;
use ferrymq_jms::{Firing, Timestamp};

use super::format;
use super::identity::BrokerIdentity;
use crate::codec::primitive::{MapWriter, TextForm};
use crate::codec::{Structure, Version, WireMessage};

/// Returns a copy of `message` that names its schedule, and has the id and the times of the firing.
pub(super) fn encode(message: WireMessage<'_>, version: Version, firing: &Firing) -> Bytes {
    let (mut properties, mut identity) = (Vec::new(), BrokerIdentity::default());
    let mut map = MapWriter::new(&mut properties, TextForm::Modified);
    format::properties(&message)
        .filter(|(name, _)| !Firing::omits_property(name))
        .for_each(|(name, value)| map.entry(&name, &value));
    map.entry(Firing::SCHEDULE_ID, &firing.schedule.to_string().into());

    let mut copy = message;
    copy.head.message_id = identity.of(firing.id);
    copy.head.timestamp = firing.timestamp.millis();
    copy.head.expiration = firing.expires.map_or(0, Timestamp::millis);
    copy.tail.properties = Some(&properties);
    let mut encoded = Vec::new();
    copy.write(version, &mut encoded);
    encoded.into_boxed_slice().into()
}
