//! Encodes the sections of one firing of a scheduled message.

use bytes::Bytes;
use ferrymq_jms::{Firing, Id, ScheduleField};

use super::annotation::{DELIVERY_DELAY, DELIVERY_TIME};
use super::sections::{MapSection, Part, Properties, Sections};
use crate::codec::{DecodeError, Encode, descriptor};

/// The most that a firing usually adds to the size of a message.
const GROWTH: usize = 192;

/// Returns a copy of a message that names its schedule, and has the id and the times of `firing`.
pub(super) fn encode(sections: &Sections<'_>, firing: &Firing) -> Result<Bytes, DecodeError> {
    let mut out = Vec::with_capacity(sections.encoded.len() + GROWTH);
    out.extend_from_slice(sections.bytes(Part::Header));

    let mut entries = sections.message_annotations()?;
    let mut section = MapSection::begin(descriptor::MESSAGE_ANNOTATIONS, &mut out);
    while let Some((key, value)) = entries.entry()? {
        let name = key.text().unwrap_or_default();
        if ![DELIVERY_DELAY, DELIVERY_TIME].contains(&name)
            && ScheduleField::of_annotation(name.as_bytes()).is_none()
        {
            section.entry(&key, &value);
        }
    }
    section.end();

    Properties {
        message_id: Some(Id::String(firing.id.to_string().into())),
        absolute_expiry_time: firing.expires,
        creation_time: Some(firing.timestamp),
        ..sections.properties()?
    }
    .encode(&mut out);

    let mut entries = sections.application_properties()?;
    let mut section = MapSection::begin(descriptor::APPLICATION_PROPERTIES, &mut out);
    while let Some((key, value)) = entries.entry()? {
        if !Firing::omits_property(key.text()?) {
            section.entry(&key, &value);
        }
    }
    section.entry(&Firing::SCHEDULE_ID, &firing.schedule.to_string());
    section.end();

    out.extend_from_slice(sections.bytes_from(Part::Body));
    Ok(out.into())
}
