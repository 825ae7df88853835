//! Receives the messages of an inbound bridge from its STOMP subscription.

use std::sync::Arc;

use ferrymq_jms::bridge::{BridgeSpec, Inbound, VIA_PROPERTY};
use ferrymq_jms::{
    Broker, Context, IncomingMessage, Limits, Output, Refusal, RequestId, Timestamp,
};

use super::VERSION;
use crate::frame::{Command, Frame, Writer};
use crate::message::{ReservedHeader, decode_send};
use crate::values::missing;

/// The headers of a `MESSAGE` that describe its delivery to the bridge. They would mean something
/// else on a `SEND`, so they are not copied.
const DELIVERY_HEADERS: [&str; 7] = [
    "destination",
    "subscription",
    "message-id",
    "ack",
    "redelivered",
    "JMSXDeliveryCount",
    VIA_PROPERTY,
];

/// Converts `MESSAGE` frames to local sends, and acknowledges them once they are confirmed.
pub(super) struct Receiver {
    /// Tracks each message with the value of its `ack` header, still escaped.
    pub(super) inbound: Inbound<Box<str>>,
    limits: Limits,
}

impl Receiver {
    pub(super) fn start(plan: &Arc<BridgeSpec>, broker: &mut dyn Broker) -> Self {
        // An oversized message is still valid, so it is parsed here and `Inbound` dead-letters it
        // intact.
        let limits = Limits { message_size: usize::MAX, ..plan.limits };
        Self { inbound: Inbound::start(plan, broker), limits }
    }

    /// Rewrites a `MESSAGE` frame as the equivalent `SEND`, and publishes it.
    #[inline]
    pub(super) fn on_message(
        &mut self,
        context: &mut Context<'_>,
        message: &Frame<'_>,
    ) -> Result<(), Refusal> {
        let mut send = Vec::with_capacity(message.bytes().len() + 32);
        let mut frame = Writer::new(&mut send, VERSION, Command::Send);
        let (mut ack, mut via) = (None, None);
        for header in message.headers() {
            match header.raw_name() {
                b"ack" => ack = ack.or(header.raw_text()),
                name if name == VIA_PROPERTY.as_bytes() => via = via.or(header.raw_text()),
                name if DELIVERY_HEADERS.iter().any(|other| other.as_bytes() == name) => {}
                name => {
                    frame.verbatim(name).verbatim(b":").verbatim(header.raw_value()).end_line();
                }
            }
        }
        let ack = ack.ok_or_else(|| missing(message, "ack"))?.into();
        let (check, extended) = self.inbound.check_loop(via.unwrap_or_default());
        if let Some(via) = extended.or(via) {
            frame.raw(VIA_PROPERTY, via);
        }
        frame.body(message.body());
        match read(send, &self.limits, context.now) {
            Ok(incoming) => self.inbound.receive(context.broker, ack, incoming, check),
            Err(reason) => {
                let wrapper = wrap(message.bytes(), context.now)?;
                self.inbound.receive_invalid(context.broker, ack, wrapper, &reason.reason);
            }
        }
        Ok(())
    }

    /// Acknowledges the messages that the router has confirmed. One `ACK` is enough, because it
    /// covers all earlier messages.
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
    decode_send(send.into(), VERSION, limits, now)
}

/// Creates a persistent message whose body is the whole of `frame`.
#[cold]
fn wrap(frame: &[u8], now: Timestamp) -> Result<IncomingMessage, Refusal> {
    let mut send = Vec::new();
    Writer::new(&mut send, VERSION, Command::Send)
        .raw(ReservedHeader::ContentType.name(), "application/octet-stream")
        .sized_body(frame);
    read(send, &Limits { message_size: usize::MAX, ..Limits::default() }, now)
}
