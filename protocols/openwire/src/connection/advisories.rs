//! The advisories about temporary destinations. The Java client subscribes to them on every
//! connection, and refuses to send to another connection's temporary destination that none has
//! announced.

use bytes::Bytes;
use ferrymq_jms::heap::{Buffer, HeapSize};
use ferrymq_jms::{Condition, Context, Destination, Kind, Refusal};

use super::consumers::ConsumerKey;
use super::destinations::wire_name;
use crate::codec::command::DestinationInfo;
use crate::codec::{
    Dispatch, MessageHead, MessageId, MessageTail, ProducerId, Text, Version, WireDestination,
    WireMessage, type_code,
};

const TOPICS: [(Kind, &str); 2] = [
    (Kind::TemporaryQueue, "ActiveMQ.Advisory.TempQueue"),
    (Kind::TemporaryTopic, "ActiveMQ.Advisory.TempTopic"),
];

/// The number of advisory consumers on one connection.
const MAX_CONSUMERS: usize = 16;

pub(super) struct Advisories {
    version: Version,
    /// Each consumer, once for each kind of destination that it is told about.
    consumers: Vec<(ConsumerKey, Kind)>,
    sequence: i64,
}

impl HeapSize for Advisories {
    fn heap_size(&self) -> usize {
        self.consumers.buffer_size()
    }
}

impl Advisories {
    pub(super) fn new(version: Version) -> Self {
        Self { version, consumers: Vec::new(), sequence: 0 }
    }

    /// Adds a consumer if `source` names only these advisories, and returns whether it does.
    pub(super) fn subscribe(
        &mut self,
        context: &mut Context<'_>,
        key: ConsumerKey,
        source: &WireDestination<'_>,
    ) -> Result<bool, Refusal> {
        let is_advisory = |name| TOPICS.iter().any(|(_, topic)| *topic == name);
        let has_parts = source.parts().next().is_some();
        if source.kind != Kind::Topic || !has_parts || !source.parts().all(is_advisory) {
            return Ok(false);
        }
        self.remove(|other| other == key);
        if self.consumers.len() >= MAX_CONSUMERS * TOPICS.len() {
            let reason = format!("a connection may have {MAX_CONSUMERS} advisory consumers");
            return Err(Condition::LimitExceeded.because(reason));
        }
        let named = TOPICS.iter().filter(|(_, topic)| source.parts().any(|name| name == *topic));
        self.consumers.extend(named.map(|(kind, _)| (key, *kind)));
        context.broker.watch_temporaries();
        Ok(true)
    }

    pub(super) fn remove(&mut self, is_removed: impl Fn(ConsumerKey) -> bool) {
        self.consumers.retain(|(key, _)| !is_removed(*key));
    }

    /// Tells the consumers that a temporary destination exists, or no longer does.
    pub(super) fn announce(
        &mut self,
        context: &mut Context<'_>,
        connection: Text<'_>,
        destination: &Destination,
        exists: bool,
    ) {
        let Some((kind, topic)) = TOPICS.into_iter().find(|(kind, _)| *kind == destination.kind())
        else {
            return;
        };
        let info = DestinationInfo {
            connection_id: None,
            destination: wire_name(context.broker, destination),
            is_removal: !exists,
            timeout: 0,
            broker_path: Default::default(),
        };
        self.sequence += 1;
        // No producer of the client has a negative session number.
        let producer = ProducerId { connection, session: -1, value: -1 };
        let head = MessageHead {
            producer_id: Some(producer),
            destination: WireDestination { kind: Kind::Topic, name: topic.into() },
            message_id: MessageId { producer, sequence: self.sequence, ..MessageId::default() },
            timestamp: context.now.millis(),
            jms_type: Some(Text(b"Advisory")),
            ..MessageHead::default()
        };
        let tail = MessageTail { data_structure: Some(info.into()), ..MessageTail::default() };
        let message =
            WireMessage { type_code: type_code::MESSAGE, head, tail, ..Default::default() };
        for (key, _) in self.consumers.iter().filter(|(_, wanted)| *wanted == kind) {
            let (consumer, content) = (key.id(connection), (&[][..], &Bytes::new()));
            Dispatch::write(consumer, &message, content, self.version, context.output);
        }
    }
}
