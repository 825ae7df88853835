//! The export file: one line for the header, each queue, each message, and the final totals.
//!
//! The serialized types, with [`Definition`], define the format that `docs/formats.md` describes.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, Write};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use ferrymq_jms::{
    BodyType, BrokerAnnotations, DeadLetter, Destination, Formats, Headers, IncomingMessage, Kind,
    Message, MessageId, Metadata, Timestamp,
};
use serde::{Deserialize, Serialize};

use super::builder::JournalBuilder;
use super::lines::{LineReader, LineWriter};
use super::report::display_name;
use super::{Error, JournalLocation, Queue, QueueEntry, Totals, validate};
use crate::{AdminFlags, Definition, QueueId, Seq, SettingsRecord};

const VERSION: u64 = 2;

/// The limit for ids, sequence numbers and epochs, so that a broker can count on without overflow.
const MAX_NUMBER: u64 = 1 << 62;

#[derive(Serialize, Deserialize)]
struct ExportHeader {
    ferrymq_export: u64,
    #[serde(default)]
    epoch: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Line {
    Queue(Box<ExportedQueue>),
    Message(Box<ExportedMessage>),
    End(Totals),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ExportedQueue {
    id: QueueId,
    is: Definition,
    mark: Seq,
    duplicates: Vec<String>,
    #[serde(rename = "orders", default, skip_serializing_if = "AdminFlags::are_none")]
    admin_flags: AdminFlags,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    creator: Option<Box<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    settings: Option<SettingsRecord>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    enqueue_times: Vec<(Seq, Time)>,
}

/// Milliseconds since 1970.
type Time = i64;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ExportedMessage {
    id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    original_id: Option<String>,
    places: Vec<QueueEntry>,
    destination: Name,
    arrived: Time,
    #[serde(with = "BodyTypeName")]
    body_type: BodyType,
    untyped: bool,
    persistent: bool,
    keyed: bool,
    priority: u8,
    timestamp: Option<Time>,
    expires: Option<Time>,
    deliver_at: Option<Time>,
    reply_to: Option<Name>,
    content_type: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    dead_letter: Option<DeadLetterFields>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    revived: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    schedule: Option<Box<ferrymq_jms::Schedule>>,
    format: u8,
    base64: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct DeadLetterFields {
    origin: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    subscription: Option<QueueId>,
    reason: String,
    expired: Option<Time>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Name {
    #[serde(with = "KindName")]
    kind: Kind,
    name: String,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Kind", rename_all = "snake_case")]
enum KindName {
    Queue,
    Topic,
    TemporaryQueue,
    TemporaryTopic,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "BodyType", rename_all = "snake_case")]
enum BodyTypeName {
    Message,
    Text,
    Bytes,
    Map,
    Stream,
    Object,
}

pub(super) struct Exporter<W>(LineWriter<W>);

impl<W: Write> Exporter<W> {
    pub(super) fn begin(output: W, epoch: u64) -> Result<Self, Error> {
        let mut lines = LineWriter::new(output);
        lines.write(&ExportHeader { ferrymq_export: VERSION, epoch })?;
        Ok(Self(lines))
    }

    pub(super) fn queue(&mut self, queue: Queue) -> Result<(), Error> {
        let Queue {
            id,
            definition,
            mark,
            admin_flags,
            creator,
            settings,
            enqueue_times,
            duplicates,
        } = queue;
        let duplicates = duplicates.iter().map(|seen| BASE64_STANDARD.encode(seen)).collect();
        let is = definition;
        let queue = ExportedQueue {
            id,
            is,
            mark,
            duplicates,
            admin_flags,
            creator,
            settings,
            enqueue_times,
        };
        self.0.write(&Line::Queue(queue.into()))
    }

    pub(super) fn message(
        &mut self,
        message: &Message,
        places: Vec<QueueEntry>,
    ) -> Result<(), Error> {
        self.0.write(&Line::Message(ExportedMessage::new(message, places).into()))
    }

    pub(super) fn end(mut self, totals: Totals) -> Result<(), Error> {
        self.0.write(&Line::End(totals))?;
        self.0.flush()
    }
}

pub(super) fn import(
    input: impl BufRead,
    into: &dyn JournalLocation,
    formats: Formats,
) -> Result<Totals, Error> {
    let mut lines = LineReader::new(input);
    let epoch = read_header(&mut lines)?;
    let mut builder = JournalBuilder::create(into, epoch, formats)?;
    let mut validator = ExportValidator { epoch, ..ExportValidator::default() };
    loop {
        if lines.advance()?.is_none() {
            return Err(lines.error("it is missing: the file is cut short"));
        }
        match lines.parse()? {
            Line::Queue(exported) => {
                validate::check_definition(&exported.is).map_err(|what| lines.error(what))?;
                validate::check_settings(exported.settings.as_ref())
                    .map_err(|what| lines.error(what))?;
                builder.define(validator.queue(*exported).map_err(|what| lines.error(what))?)?;
            }
            Line::Message(exported) => {
                let message =
                    validator.message(&exported, formats).map_err(|what| lines.error(what))?;
                validate::check_message(&message).map_err(|what| lines.error(what))?;
                builder.add(message, &exported.places)?;
            }
            Line::End(totals) if totals == validator.totals => break,
            Line::End(_) => return Err(lines.error("its totals are not those of the file")),
        }
    }
    if lines.advance()?.is_some() {
        return Err(lines.error("it comes after the end"));
    }
    builder.finish()?;
    Ok(validator.totals)
}

/// Reads the first line, and returns its epoch. The version is checked before the checksum, because
/// a later version may use a different checksum.
fn read_header(lines: &mut LineReader<impl BufRead>) -> Result<u64, Error> {
    let header =
        lines.advance()?.and_then(|line| serde_json::from_slice::<ExportHeader>(line).ok());
    match header.map(|header| header.ferrymq_export) {
        Some(1..=VERSION) => {}
        Some(version) if version > VERSION => {
            let what =
                format!("it has format version {version}, which only a later FerryMQ can read");
            return Err(lines.error(what));
        }
        _ => {
            return Err(
                lines.error("it is not the UTF-8 heading that `ferrymq store export` writes")
            );
        }
    }
    let ExportHeader { epoch, .. } = lines.parse()?;
    if epoch < MAX_NUMBER { Ok(epoch) } else { Err(lines.error("its epoch is too large")) }
}

/// Rejects lines that have a valid checksum but inconsistent content, because other programs can
/// write exports too.
#[derive(Default)]
struct ExportValidator {
    epoch: u64,
    names: HashSet<String>,
    /// For each queue, the lowest sequence number that its next message may have. `None` means that
    /// the definition cannot hold messages.
    next: HashMap<QueueId, Option<Seq>>,
    totals: Totals,
}

impl ExportValidator {
    fn queue(&mut self, exported: ExportedQueue) -> Result<Queue, &'static str> {
        let ExportedQueue {
            id,
            is: definition,
            mark,
            duplicates,
            admin_flags,
            creator,
            settings,
            enqueue_times,
        } = exported;
        use Definition::{HasUsers, Inbox, Interest, Node, QueueDuplicates, TopicDuplicates};
        let has_no_messages = matches!(
            definition,
            QueueDuplicates(_)
                | TopicDuplicates(_)
                | Inbox(..)
                | Interest(..)
                | Node(_)
                | HasUsers
                | Definition::Replay(..)
                | Definition::SendHistory(_)
        );
        if id.max(mark) >= MAX_NUMBER {
            return Err("its id or mark is too large");
        } else if self.next.insert(id, (!has_no_messages).then_some(0)).is_some()
            || !self.names.insert(display_name(id, &definition))
        {
            return Err("an earlier queue has the same id or name");
        }
        let decode = |text| BASE64_STANDARD.decode(text).ok()?.try_into().ok();
        let duplicates = duplicates.iter().map(decode).collect::<Option<_>>();
        self.totals.queues += 1;
        let duplicates = duplicates.ok_or("a duplicate id is not 16 bytes of base64")?;
        Ok(Queue {
            id,
            definition,
            mark,
            admin_flags,
            creator,
            settings,
            enqueue_times,
            duplicates,
        })
    }

    fn message(
        &mut self,
        exported: &ExportedMessage,
        formats: Formats,
    ) -> Result<Message, &'static str> {
        if exported.places.is_empty() {
            return Err("it is in no queue");
        }
        for entry in &exported.places {
            let next = self.next.get_mut(&entry.queue).and_then(Option::as_mut);
            let next = next.ok_or("no earlier line defines its queue")?;
            if !(*next..MAX_NUMBER).contains(&entry.number) {
                return Err("its number is too large, or not above the last of its queue");
            }
            *next = entry.number + 1;
            self.totals.messages += 1;
        }
        let (incoming, metadata) = (exported.incoming(formats)?, exported.metadata()?);
        // The epoch of a message from another node is unrelated to this journal's epoch.
        if metadata.id.epoch > self.epoch && metadata.id.node() == 0 {
            return Err("its id has a later epoch than the heading");
        }
        Ok(Message::new(incoming, metadata, Arc::new(())))
    }
}

impl ExportedMessage {
    fn new(message: &Message, places: Vec<QueueEntry>) -> Self {
        let (metadata, headers) = (message.metadata(), message.headers());
        let BrokerAnnotations {
            reply_to,
            content_type,
            user,
            dead_letter,
            revived,
            original_id,
            schedule,
        } = message.broker_annotations().cloned().unwrap_or_default();
        Self {
            id: metadata.id.to_string(),
            original_id: original_id.map(|id| id.to_string()),
            places,
            destination: Name::of(&metadata.destination),
            arrived: metadata.arrived.millis(),
            body_type: headers.body_type,
            untyped: headers.untyped,
            persistent: headers.persistent,
            keyed: headers.keyed,
            priority: headers.priority,
            timestamp: headers.timestamp.map(Timestamp::millis),
            expires: headers.expires.map(Timestamp::millis),
            deliver_at: headers.deliver_at.map(Timestamp::millis),
            reply_to: reply_to.as_ref().map(Name::of),
            content_type,
            user: user.as_deref().map(String::from),
            dead_letter: dead_letter.map(|DeadLetter { origin, subscription, reason, expired }| {
                DeadLetterFields {
                    subscription,
                    origin: Name::of(&origin),
                    reason,
                    expired: expired.map(Timestamp::millis),
                }
            }),
            revived,
            schedule,
            format: message.incoming().format.tag(),
            base64: BASE64_STANDARD.encode(message.encoded()),
        }
    }

    fn incoming(&self, formats: Formats) -> Result<IncomingMessage, &'static str> {
        let format = formats.by_tag(self.format).ok_or("its format is unknown")?;
        let encoded =
            BASE64_STANDARD.decode(&self.base64).map_err(|_| "its base64 is not valid")?;
        let layout = format.layout(&encoded).ok_or("its bytes are not a message of its format")?;
        if self.priority > Headers::MAX_PRIORITY {
            return Err("its priority is above 9");
        }
        let time = |time: Option<Time>| time.and_then(Timestamp::from_millis);
        let headers = Headers {
            body_type: self.body_type,
            untyped: self.untyped,
            persistent: self.persistent,
            priority: self.priority,
            keyed: self.keyed,
            timestamp: time(self.timestamp),
            expires: time(self.expires),
            deliver_at: time(self.deliver_at),
            is_delay_relative: false,
            has_schedule: false,
        };
        let broker_annotations = BrokerAnnotations {
            reply_to: self.reply_to.as_ref().map(Name::destination),
            content_type: self.content_type.clone(),
            user: self.user.as_deref().map(Into::into),
            revived: self.revived,
            schedule: self.schedule.clone(),
            original_id: self.original_id.as_deref().map(parse_id).transpose()?,
            dead_letter: self.dead_letter.as_ref().map(|fields| DeadLetter {
                origin: fields.origin.destination(),
                subscription: fields.subscription,
                reason: fields.reason.clone(),
                expired: time(fields.expired),
            }),
        };
        let broker_annotations =
            (broker_annotations != BrokerAnnotations::default()).then(|| broker_annotations.into());
        Ok(IncomingMessage {
            format,
            encoded: Bytes::from(encoded),
            layout,
            headers,
            broker_annotations,
        })
    }

    fn metadata(&self) -> Result<Metadata, &'static str> {
        let id = parse_id(&self.id)?;
        let arrived = Timestamp::from_millis(self.arrived).ok_or("it arrived before 1970")?;
        Ok(Metadata { id, arrived, destination: self.destination.destination() })
    }
}

fn parse_id(text: &str) -> Result<MessageId, &'static str> {
    match MessageId::parse(text) {
        Some((id, None)) => Ok(id),
        _ => Err("its id is not one of FerryMQ's"),
    }
}

impl Name {
    fn of(destination: &Destination) -> Self {
        Self { kind: destination.kind(), name: destination.name().into() }
    }

    fn destination(&self) -> Destination {
        Destination::new(self.kind, self.name.as_str())
    }
}
