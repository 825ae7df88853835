//! Fuzzes OpenWire connections with generated command sequences. Besides the invariants of
//! [scenario], a command gets at most one response, and broker sequence numbers rise.

use std::collections::BTreeMap;

use bytes::BytesMut;
use ferrymq_jms::{Kind, Value};
use ferrymq_openwire::Connection;
use ferrymq_openwire::codec::command::{
    ConnectionInfo, ConsumerControl, ConsumerInfo, DestinationInfo, KeepAliveInfo, MessageAck,
    MessagePull, ProducerInfo, RemoveInfo, RemoveSubscriptionInfo, ShutdownInfo, TransactionInfo,
};
use ferrymq_openwire::codec::primitive::{TextForm, write_map};
use ferrymq_openwire::codec::{
    Command, CommandHeader, ConnectionId, ConsumerId, Dispatch, Exception, MessageHead, MessageId,
    MessageTail, ObjectId, ProducerId, SessionId, Structure, Text, TransactionId, Version,
    WireDestination, WireFormatInfo, WireMessage, Xid, decode, type_code,
};

use crate::choices::Choices;
pub(super) use crate::choices::random_seeds as seeds;
use crate::openwire::{FRAME_START, next_frame, offer, queue};
use crate::samples::limits;
use crate::scenario::{self, FuzzClient, MessageTracker};

pub(super) const DICTIONARY: &str = "";

const CONNECTION: Text<'static> = Text(b"c");

/// The names of [`scenario::QUEUES`].
const QUEUES: [&str; 3] = ["a", "b", "DLQ.a"];
const OTHER_DESTINATIONS: [(Kind, &str); 7] = [
    (Kind::Topic, "t"),
    (Kind::Topic, ">"),
    (Kind::Queue, "Consumer.q.VirtualTopic.t"),
    (Kind::Queue, "x,topic://t"),
    (Kind::TemporaryQueue, "c:1"),
    (Kind::Topic, "ActiveMQ.Advisory.TempQueue"),
    (Kind::Queue, ""),
];

pub(super) fn check(input: &[u8]) {
    scenario::check::<Client>(input);
}

struct Client {
    version: Version,
    last_id: i32,
    /// Each command that awaits a response, with the message that the broker must keep once it agrees.
    awaited: BTreeMap<i32, Option<u32>>,
    /// The consumer and the encoded message id of each dispatch.
    received: Vec<(i64, Vec<u8>)>,
    last_sequence: i64,
}

fn destination(choices: &mut Choices<'_>) -> WireDestination<'static> {
    if choices.one_in(3) {
        let (kind, name) = choices.pick(&OTHER_DESTINATIONS);
        return WireDestination { kind, name: name.into() };
    }
    queue(choices.pick(&QUEUES))
}

fn consumer_id(value: i64) -> ConsumerId<'static> {
    ConsumerId { connection: CONNECTION, session: value % 2, value }
}

fn transaction_id(choices: &mut Choices<'_>) -> TransactionId<'static> {
    match choices.below(4) {
        local @ ..2 => TransactionId::Local(local as i64, ConnectionId { value: CONNECTION }),
        format => {
            TransactionId::Xa(Xid { format: format as i32, global: Some(b"g"), branch: None })
        }
    }
}

impl Client {
    fn header(&mut self, choices: &mut Choices<'_>, kept: Option<u32>) -> CommandHeader {
        self.last_id += 1;
        let header = CommandHeader { id: self.last_id, response_required: !choices.one_in(3) };
        self.awaited.extend(header.response_required.then_some((header.id, kept)));
        header
    }

    fn write<'a>(
        &mut self,
        command: impl Command<'a>,
        choices: &mut Choices<'_>,
        wire: &mut Vec<u8>,
    ) {
        command.write_frame(self.header(choices, None), self.version, wire);
    }

    fn log_in(&mut self, choices: &mut Choices<'_>, wire: &mut Vec<u8>) {
        let info = ConnectionInfo {
            connection_id: ConnectionId { value: CONNECTION },
            client_id: choices.pick(&[Some("one"), Some("two"), None]).map(Into::into),
            user_name: choices.one_in(64).then(|| "nobody".into()),
            fault_tolerant: choices.one_in(2),
            failover_reconnect: choices.one_in(4),
            ..ConnectionInfo::default()
        };
        self.write(info, choices, wire);
    }

    fn send(
        &mut self,
        choices: &mut Choices<'_>,
        tracker: &mut MessageTracker,
        wire: &mut Vec<u8>,
    ) {
        let ((number, body), mut properties) = (tracker.next_body(choices), Vec::new());
        let special = [("n", 1), ("n", 2), ("AMQ_SCHEDULED_DELAY", 1000)];
        let (name, value) = choices.pick(&special);
        write_map(&mut properties, &[(name.into(), Value::Int(value))], TextForm::Modified);
        let producer = ProducerId { connection: CONNECTION, session: 0, value: 1 };
        let head = MessageHead {
            producer_id: Some(producer),
            destination: destination(choices),
            transaction_id: choices.one_in(3).then(|| transaction_id(choices)),
            message_id: MessageId { producer, sequence: number.into(), ..MessageId::default() },
            group_id: choices.one_in(6).then_some(Text(b"g")),
            persistent: !choices.one_in(3),
            priority: choices.pick(&[4, 4, 9, -1]),
            reply_to: choices.one_in(4).then(|| destination(choices)),
            ..MessageHead::default()
        };
        let is_kept =
            head.transaction_id.is_none() && QUEUES.map(queue).contains(&head.destination);
        let message = WireMessage {
            type_code: type_code::BYTES_MESSAGE,
            header: self.header(choices, is_kept.then_some(number)),
            head,
            content: Some(body.as_bytes()),
            tail: MessageTail { properties: Some(&properties), ..MessageTail::default() },
        };
        message.write_frame(self.version, wire);
    }

    fn acknowledge(&mut self, choices: &mut Choices<'_>, wire: &mut Vec<u8>) {
        if self.received.is_empty() {
            return;
        }
        let recent = &self.received[self.received.len().saturating_sub(8)..];
        let [(_, first), (consumer, last)] = [(); 2].map(|()| choices.pick(recent));
        let id = |encoded| MessageId::parse_all(encoded, self.version).ok();
        let message = choices.pick(&["no", "Suppressing duplicate delivery"]);
        let ack = MessageAck {
            transaction_id: choices.one_in(3).then(|| transaction_id(choices)),
            consumer_id: consumer_id(consumer),
            ack_type: choices.pick(&[2, 2, 2, 0, 1, 3, 4, 5, 6]),
            first_message_id: id(&first).filter(|_| !choices.one_in(3)),
            last_message_id: id(&last),
            message_count: choices.pick(&[1, 2, 100, -1]),
            poison_cause: Some(Exception { class: "x".into(), message: Some(message.into()) }),
            destination: None,
        };
        self.write(ack, choices, wire);
    }
}

impl FuzzClient for Client {
    fn start(
        choices: &mut Choices<'_>,
        wire: &mut Vec<u8>,
    ) -> (Self, Box<dyn ferrymq_jms::Connection>) {
        let version = choices.pick(&[Version::MAX, Version::MAX, Version::MIN]);
        WireFormatInfo { version: version.number(), ..offer() }.write_frame(wire);
        let (awaited, received) = Default::default();
        let mut client = Self { version, last_id: 0, awaited, received, last_sequence: 0 };
        client.log_in(choices, wire);
        (client, Box::new(Connection::new(limits(), "broker".into(), 1)))
    }

    fn write_frame(
        &mut self,
        choices: &mut Choices<'_>,
        tracker: &mut MessageTracker,
        wire: &mut Vec<u8>,
    ) {
        let (consumer_id, connection_id) = (consumer_id(choices.below(4) as i64), None);
        let prefetch = choices.pick(&[1, 5, 0, 1000, -1]);
        match choices.below(40) {
            0..12 => self.send(choices, tracker, wire),
            12..20 => {
                tracker.may_consume = true;
                self.acknowledge(choices, wire);
            }
            20..25 => {
                let info = ConsumerInfo {
                    consumer_id,
                    browser: choices.one_in(6),
                    destination: destination(choices),
                    prefetch_size: prefetch,
                    selector: choices.one_in(6).then(|| "n = 1".into()),
                    subscription_name: choices.one_in(4).then(|| "d".into()),
                    exclusive: choices.one_in(8),
                    retroactive: choices.one_in(8),
                    ..ConsumerInfo::default()
                };
                self.write(info, choices, wire);
            }
            25..31 => {
                // A branch that stayed prepared would hold its messages past the end of the run.
                let operation = choices.pick(&[0, 0, 0, 2, 2, 3, 4, 5, 6, 7, 9]);
                let transaction_id = (!choices.one_in(12)).then(|| transaction_id(choices));
                let info = |operation| TransactionInfo { connection_id, transaction_id, operation };
                self.write(info(operation), choices, wire);
            }
            31..33 => {
                let timeout = choices.pick(&[0, -1, 100]);
                let pull = MessagePull {
                    consumer_id,
                    destination: None,
                    timeout,
                    correlation_id: None,
                    message_id: None,
                };
                self.write(pull, choices, wire);
            }
            33 => self.write(
                ConsumerControl { consumer_id, prefetch, ..Default::default() },
                choices,
                wire,
            ),
            34..36 => {
                let session = ObjectId::Session(SessionId { connection: CONNECTION, value: 0 });
                let (consumer, all) =
                    (ObjectId::Consumer(consumer_id), ObjectId::Connection(Default::default()));
                let object_id = choices.pick(&[consumer, consumer, consumer, session, all]);
                let last_delivered_sequence_id = choices.pick(&[-1, -2, self.last_sequence - 1]);
                self.write(RemoveInfo { object_id, last_delivered_sequence_id }, choices, wire);
            }
            36 => {
                let producer_id = ProducerId { connection: CONNECTION, session: 0, value: 1 };
                self.write(
                    ProducerInfo { producer_id, window_size: 1, ..Default::default() },
                    choices,
                    wire,
                );
            }
            37 => {
                let (destination, is_removal) = (destination(choices), choices.one_in(2));
                let info = DestinationInfo {
                    connection_id,
                    destination,
                    is_removal,
                    timeout: 0,
                    broker_path: Default::default(),
                };
                self.write(info, choices, wire);
            }
            38 => self.log_in(choices, wire),
            _ => match choices.below(3) {
                0 => self.write(
                    RemoveSubscriptionInfo {
                        connection_id,
                        subscription_name: "d".into(),
                        client_id: None,
                    },
                    choices,
                    wire,
                ),
                1 => self.write(KeepAliveInfo {}, choices, wire),
                _ => self.write(ShutdownInfo {}, choices, wire),
            },
        }
    }

    fn read_frames(&mut self, wire: &mut BytesMut, tracker: &mut MessageTracker) {
        while let Some(frame) = next_frame(wire) {
            let fields = &frame[FRAME_START..];
            match frame[0] {
                type_code::MESSAGE_DISPATCH => {
                    let (_, dispatch) =
                        Dispatch::parse(fields, self.version).expect("a valid dispatch");
                    let Some(message) = dispatch.message else { continue };
                    let (id, mut encoded) = (message.head.message_id, Vec::new());
                    let previous = std::mem::replace(&mut self.last_sequence, id.broker_sequence);
                    assert!(id.broker_sequence > previous, "sequence numbers should rise");
                    id.write(self.version, &mut encoded);
                    self.received.push((dispatch.consumer_id.value, encoded));
                    tracker.record_delivery(message.content.unwrap_or_default());
                }
                code @ type_code::RESPONSE..=type_code::INTEGER_RESPONSE => {
                    let (_, id) = decode(fields).expect("a response names its command");
                    let kept = self.awaited.remove(&id).expect("a response should be awaited");
                    tracker.confirmed.extend(kept.filter(|_| code == type_code::RESPONSE));
                }
                _ => {}
            }
        }
    }
}
