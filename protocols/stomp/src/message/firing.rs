//! Encodes the `SEND` frame of one firing of a scheduled message.

use bytes::Bytes;
use ferrymq_jms::Firing;

use super::reserved::ReservedHeader::{self, Expires, SendersId, Timestamp};
use super::send_frame::SendFrame;

/// Returns a copy of `send` that names its schedule. The sender's id and times are left out, so
/// that those which the broker gives the new message apply.
pub(super) fn encode(send: SendFrame<'_>, firing: &Firing) -> Bytes {
    // The colon in the id needs no escape, because only the first colon ends a header's name.
    let added = format!("{}:{}\n", Firing::SCHEDULE_ID, firing.schedule);
    let mut frame = Vec::with_capacity(send.bytes.len() + added.len());
    let mut end = 0;
    for header in send.head().headers() {
        let line = header.line();
        if end == 0 {
            frame.extend_from_slice(&send.bytes[..line.start]);
            frame.extend_from_slice(added.as_bytes());
        }
        end = line.end;
        let reserved = ReservedHeader::named(header.raw_name());
        if !matches!(reserved, Some(SendersId | Timestamp | Expires))
            && !Firing::omits_property(&header.name())
        {
            frame.extend_from_slice(&send.bytes[line]);
        }
    }
    frame.extend_from_slice(&send.bytes[end..]);
    frame.into()
}
