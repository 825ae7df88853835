//! A message as the journal holds it: a preamble, then the bytes it arrived in.

use bytes::Bytes;
use ferrymq_jms::{
    Amendments, BodyType, DeadLetter, Destination, Draft, Format, Headers, Kind, Layout, Message,
    MessageId, Stamp, Timestamp,
};
use serde::{Deserialize, Serialize};

use super::batch::serialize;
use super::formats;
use super::record::{Attempts, Fingerprint, Summary};

/// On disk, a body type or a kind of destination is its index here.
const BODY_TYPES: [BodyType; 6] = [
    BodyType::Message,
    BodyType::Text,
    BodyType::Bytes,
    BodyType::Map,
    BodyType::Stream,
    BodyType::Object,
];
const KINDS: [Kind; 4] = [Kind::Queue, Kind::Topic, Kind::TemporaryQueue, Kind::TemporaryTopic];

/// Set in a preamble's format if the name of the user who sent the message follows it.
const SIGNED: u8 = 0x80;

/// Set in a preamble's format if the message's original id follows it, after any user name.
const HAS_ORIGINAL_ID: u8 = 0x40;

/// Milliseconds since the epoch, or zero for none.
type Time = i64;
type Name<'a> = (usize, &'a str);

#[derive(Serialize, Deserialize)]
struct Preamble<'a> {
    format: u8,
    id: (u64, u64),
    arrived: Time,
    destination: Name<'a>,
    body_type: usize,
    untyped: bool,
    persistent: bool,
    priority: u8,
    keyed: bool,
    last_value: Option<Fingerprint>,
    timestamp: Time,
    expires: Time,
    deliver_at: Time,
    reply_to: Option<Name<'a>>,
    content_type: Option<&'a str>,
    fate: Fate<'a>,
}

/// The origin, the reason and the expiry that it had.
type Death<'a> = (Name<'a>, &'a str, Time);

#[derive(Serialize, Deserialize)]
enum Fate<'a> {
    Alive,
    Dead(#[serde(borrow)] Death<'a>),
    DeadInSubscription(#[serde(borrow)] Death<'a>, u64),
    Revived,
}

pub(crate) fn write_preamble(message: &Message, summary: &Summary, buffer: &mut Vec<u8>) {
    let (stamp, headers, amendments) = (message.stamp(), message.headers(), message.amendments());
    let user = amendments.and_then(|amended| amended.user.as_deref());
    let original_id = amendments.and_then(|amended| amended.original_id);
    let flags = user.map_or(0, |_| SIGNED) | original_id.map_or(0, |_| HAS_ORIGINAL_ID);
    let preamble = Preamble {
        format: message.draft().format.tag() | flags,
        id: (stamp.id.epoch, stamp.id.serial),
        arrived: stamp.arrived.millis(),
        destination: name(&stamp.destination),
        body_type: index(&BODY_TYPES, headers.body_type),
        untyped: headers.untyped,
        persistent: headers.persistent,
        last_value: summary.last_value,
        priority: headers.priority,
        keyed: headers.keyed,
        timestamp: time(headers.timestamp),
        expires: time(headers.expires),
        deliver_at: time(headers.deliver_at),
        reply_to: amendments.and_then(|amended| amended.reply_to.as_ref()).map(name),
        content_type: amendments.and_then(|amended| amended.content_type.as_deref()),
        fate: amendments.map_or(Fate::Alive, fate),
    };
    serialize(&preamble, buffer);
    user.inspect(|user| serialize(user, buffer));
    original_id.inspect(|id| serialize(&(id.epoch, id.serial), buffer));
}

pub(super) fn read_summary(bytes: &[u8]) -> Option<Summary> {
    let stored = postcard::from_bytes::<Preamble<'_>>(bytes).ok()?;
    Some(Summary {
        priority: stored.priority,
        expires: Timestamp::from_millis(stored.expires),
        deliver_at: Timestamp::from_millis(stored.deliver_at),
        last_value: stored.last_value,
        attempts: Attempts::default(),
    })
}

pub(super) fn decode(bytes: Bytes) -> Option<(Draft, Stamp)> {
    decode_with(bytes, |format, encoded| format.layout(encoded))
}

/// As [`decode`], for one who has another way to find the parts of the message.
#[inline]
pub(crate) fn decode_with(
    bytes: Bytes,
    layout: impl FnOnce(&dyn Format, &[u8]) -> Option<Layout>,
) -> Option<(Draft, Stamp)> {
    let (stored, mut encoded) = postcard::take_from_bytes::<Preamble<'_>>(&bytes).ok()?;
    let format = formats::by_tag(stored.format & !(SIGNED | HAS_ORIGINAL_ID))?;
    let headers = Headers {
        body_type: *BODY_TYPES.get(stored.body_type)?,
        untyped: stored.untyped,
        persistent: stored.persistent,
        priority: stored.priority,
        keyed: stored.keyed,
        timestamp: Timestamp::from_millis(stored.timestamp),
        expires: Timestamp::from_millis(stored.expires),
        deliver_at: Timestamp::from_millis(stored.deliver_at),
        is_delay_relative: false,
    };
    let mut amendments = Amendments::default();
    if stored.format & SIGNED != 0 {
        let user;
        (user, encoded) = postcard::take_from_bytes::<&str>(encoded).ok()?;
        amendments.user = Some(user.into());
    }
    if stored.format & HAS_ORIGINAL_ID != 0 {
        let (epoch, serial);
        ((epoch, serial), encoded) = postcard::take_from_bytes(encoded).ok()?;
        amendments.original_id = Some(MessageId { epoch, serial });
    }
    if let Some(reply_to) = stored.reply_to {
        amendments.reply_to = Some(destination(reply_to)?);
    }
    amendments.content_type = stored.content_type.map(String::from);
    match stored.fate {
        Fate::Alive => {}
        Fate::Dead(death) => amendments.dead_letter = Some(dead_letter(death, None)?),
        Fate::DeadInSubscription(death, id) => {
            amendments.dead_letter = Some(dead_letter(death, Some(id))?);
        }
        Fate::Revived => amendments.revived = true,
    }
    let draft = Draft {
        format,
        layout: layout(format, encoded)?,
        encoded: bytes.slice_ref(encoded),
        headers,
        amendments: (amendments != Amendments::default()).then(|| amendments.into()),
    };
    let stamp = Stamp {
        id: MessageId { epoch: stored.id.0, serial: stored.id.1 },
        arrived: Timestamp::from_millis(stored.arrived)?,
        destination: destination(stored.destination)?,
    };
    Some((draft, stamp))
}

fn fate(amendments: &Amendments) -> Fate<'_> {
    let Some(DeadLetter { origin, subscription, reason, expired }) = &amendments.dead_letter else {
        return if amendments.revived { Fate::Revived } else { Fate::Alive };
    };
    let death = (name(origin), reason.as_str(), time(*expired));
    subscription.map_or(Fate::Dead(death), |id| Fate::DeadInSubscription(death, id))
}

fn dead_letter(
    (origin, reason, expired): Death<'_>,
    subscription: Option<u64>,
) -> Option<DeadLetter> {
    let (origin, expired) = (destination(origin)?, Timestamp::from_millis(expired));
    Some(DeadLetter { origin, subscription, reason: reason.into(), expired })
}

fn index<T: PartialEq>(table: &[T], value: T) -> usize {
    table.iter().position(|found| *found == value).expect("the table has every variant")
}

fn time(timestamp: Option<Timestamp>) -> Time {
    timestamp.map_or(0, Timestamp::millis)
}

fn name(destination: &Destination) -> Name<'_> {
    (index(&KINDS, destination.kind()), destination.name())
}

fn destination((kind, name): Name<'_>) -> Option<Destination> {
    Some(Destination::new(*KINDS.get(kind)?, name))
}
