//! The sending AMQP link, and the encoding of the messages that it sends.

use std::collections::VecDeque;

use ferrymq_amqp::codec::{self, Attach, DeliveryState, Encode, Outcome, descriptor};
use ferrymq_amqp::message::{self, Header, Properties};
use ferrymq_amqp::transport::{LinkId, Payload, SendOptions, SentDeliveries, SessionId, Transport};
use ferrymq_jms::{Id, Output, Value};

use super::coordinator::Coordinator;
use super::settle_mode;
use crate::client::{KEY_PROPERTY, Target};
use crate::options::{Body, KEY};
use crate::payload::Stamp;
use crate::properties;
use crate::shared::Shared;
use crate::template::{Fields, Template};
use crate::{Error, Options};

pub(super) struct Sender<'a> {
    shared: &'a Shared,
    link: LinkId,
    settled: bool,
    template: Template,
    coordinator: Option<Coordinator>,
    /// Messages that are waiting for link credit, for the session window or for a transaction.
    waiting: VecDeque<Stamp>,
    next_tag: u64,
}

impl<'a> Sender<'a> {
    pub(super) fn attach(
        shared: &'a Shared,
        (target, template): (Target<'_>, Template),
        transport: &mut Transport,
        session: SessionId,
        output: &mut Output,
    ) -> Result<Self, Error> {
        let options = &shared.options;
        Ok(Self {
            shared,
            link: transport.attach(session, request(options, target), output)?,
            settled: !target.confirmed,
            template,
            coordinator: Coordinator::attach(options, transport, session, output)?,
            waiting: VecDeque::new(),
            next_tag: 0,
        })
    }

    pub(super) fn links(&self) -> usize {
        1 + usize::from(self.coordinator.is_some())
    }

    pub(super) fn credit(&self, transport: &Transport) -> u64 {
        match self.coordinator {
            _ if !self.waiting.is_empty() => 0,
            // A transaction may be larger than the link's credit, so the credit is not the limit
            // here. `--confirm` bounds the number of waiting messages.
            Some(_) => u64::MAX,
            None => transport.credit(self.link).into(),
        }
    }

    pub(super) fn send(
        &mut self,
        stamps: &[Stamp],
        transport: &mut Transport,
        output: &mut Output,
    ) {
        self.waiting.extend(stamps);
        loop {
            let mut transaction = None;
            if let Some(coordinator) = &mut self.coordinator {
                transaction = coordinator.advance(self.waiting.len(), transport, output);
                if transaction.is_none() {
                    return;
                }
            }
            let Some(stamp) = self.waiting.pop_front_if(|_| transport.can_send(self.link)) else {
                return;
            };
            let (head, tail) = self.template.patch(self.shared, stamp, 0);
            let sending = SendOptions { tag: self.next_tag, settled: self.settled, transaction };
            transport.send(self.link, sending, Payload { head, tail, owner: tail }, output);
            self.next_tag += 1;
            if let Some(coordinator) = &mut self.coordinator {
                coordinator.count_send();
            }
        }
    }

    /// Handles a disposition, and returns the number of messages that it confirms.
    pub(super) fn handle_state(
        &mut self,
        sent: &SentDeliveries,
        state: Option<&DeliveryState>,
        settled: bool,
    ) -> Result<u64, Error> {
        let outcome = match state {
            Some(DeliveryState::Outcome(outcome)) => Some(outcome),
            Some(DeliveryState::Transactional(_, outcome)) => outcome.as_ref(),
            Some(DeliveryState::Received(..)) | None => None,
        };
        match (outcome, &mut self.coordinator) {
            (None, _) if !settled => Ok(0),
            (Some(Outcome::Accepted), None) => Ok(sent.tags.end - sent.tags.start),
            (Some(Outcome::Accepted), Some(_)) if sent.link == self.link => Ok(0),
            (Some(Outcome::Accepted), Some(coordinator)) => Ok(coordinator.handle_committed(sent)),
            (Some(Outcome::Declared(id)), Some(coordinator)) => {
                coordinator.handle_declared(*id);
                Ok(0)
            }
            (Some(Outcome::Rejected(Some(error))), _) => Err(Error::Refused(error.to_string())),
            (other, _) => Err(Error::Refused(format!("a send had the outcome {other:?}"))),
        }
    }
}

/// Builds the sender's attach. If the address depends on the message's key, the link uses the
/// anonymous relay and each message carries its own address.
fn request(options: &Options, target: Target<'_>) -> Attach {
    let node = codec::Target {
        address: (!target.address.contains(KEY)).then(|| target.address.into()),
        capabilities: options.capability.iter().map(String::as_str).collect(),
        ..codec::Target::default()
    };
    Attach {
        snd_settle_mode: settle_mode(!target.confirmed),
        target: Some(codec::AnyTarget::Node(node)),
        ..Attach::sender("sender", target.address)
    }
}

pub(super) fn encode(shared: &Shared, target: Target<'_>, fields: Fields<'_>) -> Vec<u8> {
    let options = &shared.options;
    let mut bytes = Vec::new();
    Header { durable: options.persistent, ..Header::default() }.encode(&mut bytes);
    if let Some(delay) = options.delay {
        let schedule = [
            ("x-opt-delivery-delay", Some(delay.as_millis() as i64)),
            ("x-opt-delivery-period", options.period.map(|period| period.as_millis() as i64)),
            ("x-opt-delivery-repeat", options.repeat.map(i64::from)),
        ];
        let annotations = schedule
            .into_iter()
            .filter_map(|(name, number)| Some((Value::Symbol(name.into()), Value::Long(number?))));
        descriptor::write(descriptor::MESSAGE_ANNOTATIONS, &mut bytes);
        Value::Map(annotations.collect()).encode(&mut bytes);
    }
    let to = target.address.contains(KEY).then(|| target.address.replace(KEY, fields.key));
    let properties = Properties {
        to: to.as_deref(),
        reply_to: target.reply_to,
        correlation_id: options.reply_to.as_ref().map(|_| Id::String(fields.serial.into())),
        group_id: options.groups.then_some(fields.key),
        ..Properties::default()
    };
    if properties != Properties::default() {
        properties.encode(&mut bytes);
    }
    let key = options.selector.as_ref().map(|_| (KEY_PROPERTY, fields.key));
    let constants = properties::properties(options.properties);
    let constants = constants.iter().map(|(name, value)| (&**name, &**value));
    message::write_application_properties(key.into_iter().chain(constants), &mut bytes);
    match options.body {
        Body::Bytes => message::write_data(fields.body, &mut bytes),
        Body::Text => message::write_value(&fields.text(), &mut bytes),
        Body::Map => {
            let entries = shared.payload.entries(fields.text());
            let strings = |(k, v): (&str, &str)| [k, v].map(|s| Value::String(s.to_owned().into()));
            let map = Value::Map(entries.map(strings).map(Into::into).collect());
            message::write_value(&map, &mut bytes);
        }
    }
    bytes
}
