//! The subscription of a bridge that moves messages in.

use std::sync::Arc;

use ferrymq_jms::bridge::{Inbound, Plan, TRAIL};
use ferrymq_jms::{
    Broker, Context, IncomingMessage, Limits, Output, Refusal, RequestId, Timestamp,
};

use super::VERSION;
use crate::Dialect;
use crate::frame::{Command, Frame, Writer};
use crate::message::{Arrival, Known};
use crate::values::missing;

/// These speak of the delivery to the bridge, and would mean something else on a `SEND`.
const OF_THE_DELIVERY: [&str; 7] =
    ["destination", "subscription", "message-id", "ack", "redelivered", "JMSXDeliveryCount", TRAIL];

pub(super) struct Receiver {
    /// Each with its `ack` header, as it came.
    pub(super) inbound: Inbound<Box<str>>,
    limits: Limits,
}

impl Receiver {
    pub(super) fn start(plan: &Arc<Plan>, broker: &mut dyn Broker) -> Self {
        // One that is too large is still a message, and is dead-lettered as it is.
        let limits = Limits { message_size: usize::MAX, ..plan.limits };
        Self { inbound: Inbound::start(plan, broker), limits }
    }

    /// Takes in a `MESSAGE` as the `SEND` that it could have been.
    #[inline]
    pub(super) fn on_message(
        &mut self,
        context: &mut Context<'_>,
        message: &Frame<'_>,
    ) -> Result<(), Refusal> {
        let mut send = Vec::with_capacity(message.bytes().len() + 32);
        let mut frame = Writer::new(&mut send, VERSION, Command::Send);
        let (mut ack, mut trail) = (None, None);
        for header in message.headers() {
            match header.raw_name() {
                "ack" => _ = ack.get_or_insert(header.raw_value()),
                TRAIL => _ = trail.get_or_insert(header.raw_value()),
                name if OF_THE_DELIVERY.contains(&name) => {}
                name => _ = frame.raw(name, header.raw_value()),
            }
        }
        let ack = ack.ok_or_else(|| missing(message, "ack"))?.into();
        let (visit, extended) = self.inbound.follow(trail.unwrap_or_default());
        if let Some(trail) = extended.or(trail) {
            frame.raw(TRAIL, trail);
        }
        frame.body(message.body());
        match read(send, &self.limits, context.now) {
            Ok(incoming) => self.inbound.take(context.broker, ack, incoming, visit),
            Err(why) => {
                let wrapper = wrap(message.bytes(), context.now)?;
                self.inbound.take_invalid(context.broker, ack, wrapper, &why.reason);
            }
        }
        Ok(())
    }

    /// One acknowledgement covers all earlier messages.
    #[inline]
    pub(super) fn on_confirmed(&mut self, request_id: RequestId, output: &mut Output) {
        let mut last = None;
        self.inbound.on_confirmed(request_id, |ack| last = Some(ack));
        if let Some(id) = last {
            Writer::new(output.frames(), VERSION, Command::Ack).raw("id", &id).end();
        }
    }
}

#[inline]
fn read(send: Vec<u8>, limits: &Limits, now: Timestamp) -> Result<IncomingMessage, Refusal> {
    Arrival { version: VERSION, dialect: Dialect::Default, limits, now }.read_whole(send.into())
}

/// A persistent message whose body is all of `frame`.
#[cold]
fn wrap(frame: &[u8], now: Timestamp) -> Result<IncomingMessage, Refusal> {
    let mut send = Vec::new();
    Writer::new(&mut send, VERSION, Command::Send)
        .raw(Known::ContentType.name(), "application/octet-stream")
        .sized_body(frame);
    read(send, &Limits { message_size: usize::MAX, ..Limits::default() }, now)
}
