//! The stored form of a message: a preamble of broker metadata, then the bytes that it arrived in.

use bytes::Bytes;
use ferrymq_jms::{
    BodyType, BrokerAnnotations, DeadLetter, Destination, Format, Formats, Headers,
    IncomingMessage, Kind, Layout, Message, MessageId, Metadata, Timestamp,
};
use serde::{Deserialize, Serialize};

use super::batch::serialize;
use super::ledger::Location;
use super::record::{DeliveryCounts, KeyHash, MessageSummary};

/// A body type or a destination kind is stored as its index in these tables.
const BODY_TYPES: [BodyType; 6] = [
    BodyType::Message,
    BodyType::Text,
    BodyType::Bytes,
    BodyType::Map,
    BodyType::Stream,
    BodyType::Object,
];
const KINDS: [Kind; 4] = [Kind::Queue, Kind::Topic, Kind::TemporaryQueue, Kind::TemporaryTopic];

/// A flag in the preamble's format byte: the name of the sending user follows the preamble.
const HAS_USER: u8 = 0x80;

/// A flag in the preamble's format byte: the message's original id follows the preamble, after any
/// user name.
const HAS_ORIGINAL_ID: u8 = 0x40;

/// A flag in the preamble's format byte: a schedule follows the preamble, after any original id.
const HAS_SCHEDULE: u8 = 0x20;

/// The start of the payload of a frame that holds a damaged message.
pub(super) const DAMAGED_PREFIX: &[u8] = b"damaged:";

/// Milliseconds since the Unix epoch, or zero for no time.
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
    last_value: Option<KeyHash>,
    timestamp: Time,
    expires: Time,
    deliver_at: Time,
    reply_to: Option<Name<'a>>,
    content_type: Option<&'a str>,
    dead_letter_state: DeadLetterState<'a>,
}

/// A dead letter's original destination, the reason for dead-lettering it, and its original expiry.
type DeadLetterFields<'a> = (Name<'a>, &'a str, Time);

#[derive(Serialize, Deserialize)]
enum DeadLetterState<'a> {
    Normal,
    DeadLettered(#[serde(borrow)] DeadLetterFields<'a>),
    DeadLetteredFromSubscription(#[serde(borrow)] DeadLetterFields<'a>, u64),
    Revived,
}

/// Appends the preamble of `message` to `buffer`. The message's own bytes must follow it.
pub fn write_preamble(message: &Message, summary: &MessageSummary, buffer: &mut Vec<u8>) {
    let (metadata, headers, broker_annotations) =
        (message.metadata(), message.headers(), message.broker_annotations());
    let user = broker_annotations.and_then(|annotations| annotations.user.as_deref());
    let original_id = broker_annotations.and_then(|annotations| annotations.original_id);
    let schedule = broker_annotations.and_then(|annotations| annotations.schedule.as_deref());
    let flags = user.map_or(0, |_| HAS_USER)
        | original_id.map_or(0, |_| HAS_ORIGINAL_ID)
        | schedule.map_or(0, |_| HAS_SCHEDULE);
    let preamble = Preamble {
        format: message.incoming().format.tag() | flags,
        id: (metadata.id.epoch, metadata.id.serial),
        arrived: metadata.arrived.millis(),
        destination: name(&metadata.destination),
        body_type: index(&BODY_TYPES, headers.body_type),
        untyped: headers.untyped,
        persistent: headers.persistent,
        last_value: summary.last_value,
        priority: headers.priority,
        keyed: headers.keyed,
        timestamp: time(headers.timestamp),
        expires: time(headers.expires),
        deliver_at: time(headers.deliver_at),
        reply_to: broker_annotations
            .and_then(|annotations| annotations.reply_to.as_ref())
            .map(name),
        content_type: broker_annotations
            .and_then(|annotations| annotations.content_type.as_deref()),
        dead_letter_state: broker_annotations.map_or(DeadLetterState::Normal, dead_letter_state),
    };
    serialize(&preamble, buffer);
    user.inspect(|user| serialize(user, buffer));
    original_id.inspect(|id| serialize(&(id.epoch, id.serial), buffer));
    schedule.inspect(|schedule| serialize(schedule, buffer));
}

/// Returns the summary of a stored message, and what follows its preamble.
pub(super) fn read_summary(bytes: &[u8]) -> Option<(MessageSummary, &[u8])> {
    let (stored, rest) = postcard::take_from_bytes::<Preamble<'_>>(bytes).ok()?;
    let (_, rest) = read_flagged_fields(stored.format, rest)?;
    let summary = MessageSummary {
        priority: stored.priority,
        expires: Timestamp::from_millis(stored.expires),
        deliver_at: Timestamp::from_millis(stored.deliver_at),
        last_value: stored.last_value,
        attempts: DeliveryCounts::default(),
        arrived: Timestamp::from_millis(stored.arrived),
    };
    Some((summary, rest))
}

/// Reads the fields that the flags in `format` announce, and returns them with the rest of `bytes`.
#[inline]
fn read_flagged_fields(format: u8, mut bytes: &[u8]) -> Option<(BrokerAnnotations, &[u8])> {
    let mut annotations = BrokerAnnotations::default();
    if format & HAS_USER != 0 {
        let user;
        (user, bytes) = postcard::take_from_bytes::<&str>(bytes).ok()?;
        annotations.user = Some(user.into());
    }
    if format & HAS_ORIGINAL_ID != 0 {
        let (epoch, serial);
        ((epoch, serial), bytes) = postcard::take_from_bytes(bytes).ok()?;
        annotations.original_id = Some(MessageId { epoch, serial });
    }
    if format & HAS_SCHEDULE != 0 {
        let schedule;
        (schedule, bytes) = postcard::take_from_bytes(bytes).ok()?;
        annotations.schedule = Some(schedule);
    }
    Some((annotations, bytes))
}

/// Appends the payload of a reference: the location of the frame that has the message's bytes, the
/// message's own preamble, and the number of those bytes.
pub(super) fn write_reference(
    message: &Message,
    summary: &MessageSummary,
    body: Location,
    buffer: &mut Vec<u8>,
) {
    serialize(&body, buffer);
    write_preamble(message, summary, buffer);
    serialize(&message.encoded().len(), buffer);
}

/// Returns the body's location, the message's size and its summary from the payload of a reference.
pub(super) fn read_reference(bytes: &[u8]) -> Option<(Location, usize, MessageSummary)> {
    let (body, preamble) = postcard::take_from_bytes(bytes).ok()?;
    let (summary, rest) = read_summary(preamble)?;
    Some((body, postcard::from_bytes(rest).ok()?, summary))
}

/// Decodes the payload of a reference, given the payload of the frame that it refers to.
pub(super) fn decode_reference(
    reference: &Bytes,
    body: Bytes,
    formats: Formats,
) -> Option<(IncomingMessage, Metadata)> {
    let (IncomingMessage { encoded, layout, .. }, _) = decode(body, formats)?;
    let (_, preamble) = postcard::take_from_bytes::<Location>(reference).ok()?;
    let (incoming, metadata) =
        decode_with(reference.slice_ref(preamble), formats, |_, _| Some(layout))?;
    Some((IncomingMessage { encoded, ..incoming }, metadata))
}

pub(super) fn decode(bytes: Bytes, formats: Formats) -> Option<(IncomingMessage, Metadata)> {
    decode_with(bytes, formats, |format, encoded| format.layout(encoded))
}

/// Decodes a stored message, using `layout` to locate the parts of its bytes. Returns `None` if the
/// preamble or the message is malformed.
#[inline]
pub fn decode_with(
    bytes: Bytes,
    formats: Formats,
    layout: impl FnOnce(&dyn Format, &[u8]) -> Option<Layout>,
) -> Option<(IncomingMessage, Metadata)> {
    let (stored, rest) = postcard::take_from_bytes::<Preamble<'_>>(&bytes).ok()?;
    let format = formats.by_tag(stored.format & !(HAS_USER | HAS_ORIGINAL_ID | HAS_SCHEDULE))?;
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
        has_schedule: false,
    };
    let (mut broker_annotations, encoded) = read_flagged_fields(stored.format, rest)?;
    if let Some(reply_to) = stored.reply_to {
        broker_annotations.reply_to = Some(destination(reply_to)?);
    }
    broker_annotations.content_type = stored.content_type.map(String::from);
    match stored.dead_letter_state {
        DeadLetterState::Normal => {}
        DeadLetterState::DeadLettered(fields) => {
            broker_annotations.dead_letter = Some(dead_letter(fields, None)?)
        }
        DeadLetterState::DeadLetteredFromSubscription(fields, id) => {
            broker_annotations.dead_letter = Some(dead_letter(fields, Some(id))?);
        }
        DeadLetterState::Revived => broker_annotations.revived = true,
    }
    let incoming = IncomingMessage {
        format,
        layout: layout(format, encoded)?,
        encoded: bytes.slice_ref(encoded),
        headers,
        broker_annotations: (broker_annotations != BrokerAnnotations::default())
            .then(|| broker_annotations.into()),
    };
    let metadata = Metadata {
        id: MessageId { epoch: stored.id.0, serial: stored.id.1 },
        arrived: Timestamp::from_millis(stored.arrived)?,
        destination: destination(stored.destination)?,
    };
    Some((incoming, metadata))
}

fn dead_letter_state(broker_annotations: &BrokerAnnotations) -> DeadLetterState<'_> {
    let Some(DeadLetter { origin, subscription, reason, expired }) =
        &broker_annotations.dead_letter
    else {
        return if broker_annotations.revived {
            DeadLetterState::Revived
        } else {
            DeadLetterState::Normal
        };
    };
    let fields = (name(origin), reason.as_str(), time(*expired));
    subscription.map_or(DeadLetterState::DeadLettered(fields), |id| {
        DeadLetterState::DeadLetteredFromSubscription(fields, id)
    })
}

fn dead_letter(
    (origin, reason, expired): DeadLetterFields<'_>,
    subscription: Option<u64>,
) -> Option<DeadLetter> {
    let (origin, expired) = (destination(origin)?, Timestamp::from_millis(expired));
    Some(DeadLetter { origin, subscription, reason: reason.into(), expired })
}

fn index<T: PartialEq>(table: &[T], value: T) -> usize {
    table
        .iter()
        .position(|found| *found == value)
        .expect("every body type and destination kind has a stored index")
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
