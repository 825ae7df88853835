//! The receiving AMQP links, and the checks on the messages that arrive on them.

use std::iter;

use ferrymq_amqp::codec::{self, Attach, Encoded, Items, Outcome, descriptor};
use ferrymq_amqp::message::Sections;
use ferrymq_amqp::transport::{IncomingDelivery, LinkId, SessionId, Transport};
use ferrymq_jms::{Output, Value};
use foldhash::HashMap;

use super::settle_mode;
use crate::client::Subscription;
use crate::options::{Ack, Body};
use crate::payload::Stamp;
use crate::properties::PropertyCheck;
use crate::shared::Shared;
use crate::verifier::ReceivedMessage;
use crate::{Error, Options};

/// The link properties for a consumer's priority: Artemis's and RabbitMQ's.
const PRIORITY_PROPERTIES: [&str; 2] = ["priority", "rabbitmq:priority"];
/// RabbitMQ's filter for the position at which a consumer starts.
const STREAM_OFFSET: &str = "rabbitmq:stream-offset-spec";

pub(super) struct Receivers<'a> {
    shared: &'a Shared,
    /// The subscription number of each link.
    numbers: HashMap<LinkId, u32>,
    /// The link and subscription number of the latest consecutive messages. That link's credit has
    /// not been renewed yet.
    current_link: Option<(LinkId, u32)>,
    properties: PropertyCheck,
}

impl<'a> Receivers<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        let properties = PropertyCheck::new(shared.options.properties);
        Self { shared, numbers: HashMap::default(), current_link: None, properties }
    }

    pub(super) fn attach(
        &mut self,
        subscription: &Subscription,
        transport: &mut Transport,
        session: SessionId,
        output: &mut Output,
    ) -> Result<(), Error> {
        let link =
            transport.attach(session, request(&self.shared.options, subscription), output)?;
        self.numbers.insert(link, subscription.number);
        Ok(())
    }

    /// Checks and acknowledges a message. Call [`Self::renew_credit`] after the last message of a
    /// batch.
    #[inline]
    pub(super) fn take(
        &mut self,
        message: &IncomingDelivery,
        transport: &mut Transport,
        output: &mut Output,
    ) -> Result<ReceivedMessage, Error> {
        let link = message.delivery.link;
        let subscription = match self.current_link {
            Some((latest, number)) if latest == link => number,
            _ => {
                self.renew_credit(transport, output);
                let number = self.numbers.get(&link);
                let number = *number.ok_or_else(|| Error::protocol("it made up a link"))?;
                self.current_link.insert((link, number)).1
            }
        };
        if !message.delivery.settled {
            transport.settle(message.delivery, Outcome::Accepted.into(), output);
            if self.shared.options.ack == Ack::Each {
                transport.flush(output);
            }
        }
        let stamp = match self.parse_fast(&message.payload) {
            Some(stamp) => stamp,
            None => self.read(&message.payload)?,
        };
        Ok(ReceivedMessage { subscription, stamp })
    }

    /// Renews the credit of the link that received last, if at least half of it is used.
    pub(super) fn renew_credit(&mut self, transport: &mut Transport, output: &mut Output) {
        let prefetch = self.shared.options.prefetch;
        if let Some((link, _)) = self.current_link.take()
            && transport.credit(link) <= prefetch / 2
        {
            transport.grant(link, prefetch, false, output);
        }
    }

    /// Returns the stamp without parsing the sections, or `None` if they must be parsed. Most
    /// messages end with their body, whose size and content are known.
    #[inline]
    fn parse_fast(&self, encoded: &[u8]) -> Option<Stamp> {
        let payload = &self.shared.payload;
        let (head, body) = encoded.split_at(encoded.len().checked_sub(payload.size())?);
        let size = (body.len() as u32).to_be_bytes();
        let is_whole = head.ends_with(&size) || body.len() < 256 && head.ends_with(&size[3..]);
        (is_whole && self.properties.recognizes(head)).then(|| payload.decode(body))?
    }

    /// Parses the sections, checks the body and the properties, and returns the stamp.
    fn read(&mut self, encoded: &[u8]) -> Result<Stamp, Error> {
        let payload = &self.shared.payload;
        let sections = Sections::parse(encoded).map_err(Error::protocol)?;
        let stamp = if self.shared.options.body == Body::Map {
            let map = sections.body().next().and_then(|(_, value)| value.map().ok());
            map.and_then(|map| payload.decode_map(strings(map)))
        } else {
            sections.octets().and_then(|body| payload.decode(body))
        };
        let stamp = stamp.ok_or(Error::Altered)?;
        // An intact body has at least this size, so the properties come before this offset.
        let head = &encoded[..encoded.len() - payload.size()];
        let found = strings(sections.application_properties().map_err(Error::protocol)?);
        let intact = self.properties.recognizes(head) || self.properties.learn(head, found);
        intact.then_some(stamp).ok_or(Error::Altered)
    }
}

/// Returns the string entries of a map, up to the first malformed entry.
fn strings(mut map: Items<'_>) -> impl Iterator<Item = (&[u8], &[u8])> {
    let entries = iter::from_fn(move || map.entry().ok()?);
    entries.filter_map(|(key, value)| key.octets().ok().zip(value.octets().ok()))
}

fn request(options: &Options, subscription: &Subscription) -> Attach {
    let selector = subscription.selector.iter().map(|text| {
        let filter = (Value::Ulong(descriptor::SELECTOR_FILTER), Value::String(text.into()));
        ("jms-selector".into(), Encoded::new(&Value::Described(filter.into())))
    });
    let replay = options.replay.then(|| {
        let filter = (Value::Symbol(STREAM_OFFSET.into()), Value::String("first".into()));
        (STREAM_OFFSET.into(), Encoded::new(&Value::Described(filter.into())))
    });
    let priority = Value::Int(subscription.number.try_into().unwrap_or(i32::MAX));
    let priorities = PRIORITY_PROPERTIES.into_iter().filter(|_| options.priorities);
    let priorities = priorities.map(|name| (name.into(), Encoded::new(&priority)));
    let source = codec::Source {
        address: Some(subscription.address.clone()),
        filter: codec::Fields(selector.chain(replay).collect()),
        capabilities: options.capability.iter().map(String::as_str).collect(),
        ..codec::Source::default()
    };
    Attach {
        snd_settle_mode: settle_mode(options.ack == Ack::Settled),
        source: Some(source),
        properties: codec::Fields(priorities.collect()),
        ..Attach::receiver(&format!("receiver-{}", subscription.number), &subscription.address)
    }
}
