//! The producer of the load generator's OpenWire client.

use std::collections::VecDeque;
use std::ops::Range;

use ferrymq_jms::{Headers, Output, Value};
use ferrymq_openwire::codec::command::{ProducerInfo, TransactionInfo};
use ferrymq_openwire::codec::primitive::{self, MapWriter, TextForm};
use ferrymq_openwire::codec::{
    CommandHeader, ConnectionId, MessageHead, MessageId, MessageTail, ProducerId, Text,
    TransactionId, WireMessage, type_code,
};

use super::{SESSION, SET_UP, VERSION, destination, request, write};
use crate::client::{KEY_PROPERTY, Plan, Target};
use crate::options::{Body, KEY};
use crate::payload::Stamp;
use crate::properties::properties;
use crate::shared::Shared;
use crate::template::{Fields, Template};

/// Where a frame has its command id, after its length and its type code.
const COMMAND_ID: Range<usize> = 5..9;

pub(super) struct Sender<'a> {
    shared: &'a Shared,
    connection_id: String,
    template: Template,
    /// The id of each send or commit that awaits its response, and how many messages that confirms.
    awaited: VecDeque<(i32, u64)>,
    is_confirmed: bool,
}

impl<'a> Sender<'a> {
    pub(super) fn new(shared: &'a Shared, plan: &Plan<'a>, connection_id: &str) -> Option<Self> {
        // Each message names its connection, so producers cannot share a template.
        let target = plan.target?;
        let template =
            Template::new(shared, |fields| encode(shared, target, connection_id, fields));
        Some(Self {
            shared,
            connection_id: connection_id.into(),
            template,
            awaited: VecDeque::new(),
            is_confirmed: target.confirmed,
        })
    }

    pub(super) fn open(&self, output: &mut Output) {
        let producer_id = producer_id(&self.connection_id);
        request(SET_UP, &ProducerInfo { producer_id, ..ProducerInfo::default() }, output);
    }

    /// Returns how many messages a response confirms. Artemis answers a persistent send twice.
    pub(super) fn confirm(&mut self, id: i32) -> u64 {
        self.awaited.pop_front_if(|(awaited, _)| *awaited == id).map_or(0, |(_, count)| count)
    }

    pub(super) fn send(&mut self, stamps: &[Stamp], output: &mut Output) {
        let mut send = |stamp: &Stamp, first, output: &mut Output| {
            let (head, tail) = self.template.patch(self.shared, *stamp, first);
            let (start, id) = (output.frames().len(), command_id(stamp));
            output.frames().extend_from_slice(head);
            output.frames()[start..][COMMAND_ID].copy_from_slice(&id.to_be_bytes());
            output.share(tail, tail);
        };
        let Some(size) = self.shared.options.transaction else {
            if self.is_confirmed {
                self.awaited.extend(stamps.iter().map(|stamp| (command_id(stamp), 1)));
            }
            return stamps.iter().for_each(|stamp| send(stamp, 0, output));
        };
        for transaction in stamps.chunks(size as usize) {
            let first = transaction[0].sequence;
            let connection = ConnectionId { value: Text(self.connection_id.as_bytes()) };
            let transaction_id = Some(TransactionId::Local(Template::number(first), connection));
            let info = |operation| TransactionInfo {
                connection_id: Some(connection),
                transaction_id,
                operation,
            };
            write(&info(TransactionInfo::BEGIN), output);
            transaction.iter().for_each(|stamp| send(stamp, first, output));
            let id = command_id(&transaction[0]);
            request(id, &info(TransactionInfo::COMMIT_ONE_PHASE), output);
            self.awaited.push_back((id, transaction.len() as u64));
        }
    }
}

/// Returns a positive id, which tells a response apart from those of the set-up and the close.
fn command_id(stamp: &Stamp) -> i32 {
    (stamp.sequence % i32::MAX as u64) as i32 + 1
}

fn producer_id(connection_id: &str) -> ProducerId<'_> {
    ProducerId { connection: Text(connection_id.as_bytes()), session: SESSION, value: 1 }
}

fn encode(shared: &Shared, target: Target<'_>, connection_id: &str, fields: Fields<'_>) -> Vec<u8> {
    let (options, producer) = (&shared.options, producer_id(connection_id));
    let (type_code, content) = content(shared, fields);
    let properties = encode_properties(shared, fields);
    let transaction_id = options.transaction.map(|_| {
        TransactionId::Local(fields.transaction_number, ConnectionId { value: producer.connection })
    });
    let head = MessageHead {
        producer_id: Some(producer),
        destination: destination(&target.address.replace(KEY, fields.key)),
        transaction_id,
        message_id: MessageId { producer, sequence: fields.number, ..MessageId::default() },
        group_id: options.groups.then_some(Text(fields.key.as_bytes())),
        correlation_id: options.reply_to.as_ref().map(|_| Text(fields.serial.as_bytes())),
        persistent: options.persistent,
        priority: Headers::DEFAULT_PRIORITY.cast_signed(),
        reply_to: target.reply_to.map(destination),
        ..MessageHead::default()
    };
    let message = WireMessage {
        type_code,
        header: CommandHeader {
            id: 0,
            response_required: target.confirmed && transaction_id.is_none(),
        },
        head,
        content: Some(&content),
        tail: MessageTail { properties: properties.as_deref(), ..MessageTail::default() },
    };
    let mut frame = Vec::new();
    message.write_frame(VERSION, &mut frame);
    frame
}

fn content(shared: &Shared, fields: Fields<'_>) -> (u8, Vec<u8>) {
    match shared.options.body {
        Body::Bytes => (type_code::BYTES_MESSAGE, fields.body.to_vec()),
        Body::Text => {
            let length = (fields.body.len() as u32).to_be_bytes();
            (type_code::TEXT_MESSAGE, [&length, fields.body].concat())
        }
        Body::Map => {
            let entries = shared.payload.entries(fields.text());
            let entries: Vec<_> = entries.map(|(key, value)| (key.into(), value.into())).collect();
            let mut map = Vec::new();
            primitive::write_map(&mut map, &entries, TextForm::Modified);
            (type_code::MAP_MESSAGE, map)
        }
    }
}

fn encode_properties(shared: &Shared, fields: Fields<'_>) -> Option<Vec<u8>> {
    let options = &shared.options;
    let millis = |time: std::time::Duration| Value::Long(time.as_millis() as i64);
    let special = [
        ("AMQ_SCHEDULED_DELAY", options.delay.map(millis)),
        ("AMQ_SCHEDULED_PERIOD", options.period.map(millis)),
        ("AMQ_SCHEDULED_REPEAT", options.repeat.map(|repeat| Value::Int(repeat.into()))),
        (KEY_PROPERTY, options.selector.as_ref().map(|_| fields.key.into())),
    ];
    let special = special.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
    let plain =
        properties(options.properties).into_iter().map(|(name, value)| (name, value.into()));
    let mut all = special.chain(plain).peekable();
    all.peek()?;
    let mut bytes = Vec::new();
    let mut map = MapWriter::new(&mut bytes, TextForm::Modified);
    all.for_each(|(name, value)| map.entry(&name, &value));
    Some(bytes)
}
