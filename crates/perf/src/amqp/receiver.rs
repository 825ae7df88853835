//! The receiving links, and the messages that come over them.

use std::iter;

use ferrymq_amqp::codec::{self, Attach, Encoded, Items, Outcome, descriptor};
use ferrymq_amqp::message::Sections;
use ferrymq_amqp::transport::{Incoming, LinkId, SessionId, Transport};
use ferrymq_jms::{Output, Value};
use foldhash::HashMap;

use super::settle_mode;
use crate::client::Subscription;
use crate::ledger::Arrival;
use crate::options::{Ack, Body};
use crate::payload::Stamp;
use crate::properties::PropertyCheck;
use crate::shared::Shared;
use crate::{Error, Options};

pub(super) struct Receivers<'a> {
    shared: &'a Shared,
    /// The number of each link's subscription.
    numbers: HashMap<LinkId, u32>,
    /// The link of the latest messages, and its number. Its credit has yet to be looked at.
    run: Option<(LinkId, u32)>,
    properties: PropertyCheck,
}

impl<'a> Receivers<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        let properties = PropertyCheck::new(shared.options.properties);
        Self { shared, numbers: HashMap::default(), run: None, properties }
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

    /// Checks and acknowledges a message. Call [`Self::end_run`] after the last of a batch.
    #[inline]
    pub(super) fn take(
        &mut self,
        message: &Incoming,
        transport: &mut Transport,
        output: &mut Output,
    ) -> Result<Arrival, Error> {
        let link = message.delivery.link;
        let subscription = match self.run {
            Some((latest, number)) if latest == link => number,
            _ => {
                self.end_run(transport, output);
                let number = self.numbers.get(&link);
                let number = *number.ok_or_else(|| Error::protocol("it made up a link"))?;
                self.run.insert((link, number)).1
            }
        };
        if !message.delivery.settled {
            transport.settle(message.delivery, Outcome::Accepted.into(), output);
            if self.shared.options.ack == Ack::Each {
                transport.flush(output);
            }
        }
        let stamp = match self.skim(&message.payload) {
            Some(stamp) => stamp,
            None => self.read(&message.payload)?,
        };
        Ok(Arrival { subscription, stamp })
    }

    /// Renews the credit of the latest link, if half of it is used.
    pub(super) fn end_run(&mut self, transport: &mut Transport, output: &mut Output) {
        let prefetch = self.shared.options.prefetch;
        if let Some((link, _)) = self.run.take()
            && transport.credit(link) <= prefetch / 2
        {
            transport.grant(link, prefetch, false, output);
        }
    }

    /// Most messages end with their body, which we know, so their sections need no parsing.
    #[inline]
    fn skim(&self, encoded: &[u8]) -> Option<Stamp> {
        let payload = &self.shared.payload;
        let (head, body) = encoded.split_at(encoded.len().checked_sub(payload.size())?);
        let size = (body.len() as u32).to_be_bytes();
        let is_whole = head.ends_with(&size) || body.len() < 256 && head.ends_with(&size[3..]);
        (is_whole && self.properties.recognizes(head)).then(|| payload.decode(body))?
    }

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
        // An intact body is at least this large, so the properties lie before this point.
        let head = &encoded[..encoded.len() - payload.size()];
        let found = strings(sections.application_properties().map_err(Error::protocol)?);
        let intact = self.properties.recognizes(head) || self.properties.learn(head, found);
        intact.then_some(stamp).ok_or(Error::Altered)
    }
}

/// Those entries of a map that are strings, as far as it is well-formed.
fn strings(mut map: Items<'_>) -> impl Iterator<Item = (&[u8], &[u8])> {
    let entries = iter::from_fn(move || map.entry().ok()?);
    entries.filter_map(|(key, value)| key.octets().ok().zip(value.octets().ok()))
}

fn request(options: &Options, subscription: &Subscription) -> Attach {
    let selector = subscription.selector.iter().map(|text| {
        let filter = (Value::Ulong(descriptor::SELECTOR_FILTER), Value::String(text.into()));
        ("jms-selector".into(), Encoded::new(&Value::Described(filter.into())))
    });
    let source = codec::Source {
        address: Some(subscription.address.clone()),
        filter: codec::Fields(selector.collect()),
        capabilities: options.capability.iter().map(String::as_str).collect(),
        ..codec::Source::default()
    };
    Attach {
        snd_settle_mode: settle_mode(options.ack == Ack::Settled),
        source: Some(source),
        ..Attach::receiver(&format!("receiver-{}", subscription.number), &subscription.address)
    }
}
