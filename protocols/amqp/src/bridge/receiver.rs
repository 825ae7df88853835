//! The link of an inbound bridge, which receives messages from the remote broker.

use std::sync::Arc;

use bytes::Bytes;
use ferrymq_jms::bridge::{BridgeSpec, Inbound, LoopCheck};
use ferrymq_jms::{
    Condition, Context, IncomingMessage, Kind, Limits, Output, Refusal, RequestId, Timestamp, Value,
};

use super::capabilities;
use crate::codec::{
    Attach, Encode, Encoded, Fields, Outcome, SenderSettleMode, Source, descriptor,
};
use crate::message::trail::SplitMessage;
use crate::message::{Header, Inspection, read_message, write_data};
use crate::transport::{IncomingDelivery, LinkId, ReceivedDeliveries, Transport};

const SELECTOR: &str = "jms-selector";
/// The terminus durability `unsettled-state` (section 3.5.5).
const UNSETTLED_STATE: u32 = 2;

pub(super) struct Receiver {
    pub(super) inbound: Inbound<ReceivedDeliveries>,
    link: LinkId,
    window: u32,
    limits: Limits,
}

pub(super) fn attach_frame(plan: &BridgeSpec) -> Attach {
    let selector = plan.selector.iter().map(|selector| {
        let text = Value::String(selector.text().into());
        let filter = (Value::Ulong(descriptor::SELECTOR_FILTER), text);
        (SELECTOR.into(), Encoded::new(&Value::Described(filter.into())))
    });
    let is_topic = plan.remote.kind.is_some_and(Kind::is_topic);
    let source = Source {
        address: Some(plan.remote.address.clone()),
        durable: if is_topic { UNSETTLED_STATE } else { 0 },
        expiry_policy: is_topic.then(|| "never".into()),
        filter: Fields(selector.collect()),
        // Deliveries that are unsettled when the connection breaks must not count as failed.
        default_outcome: Some(Outcome::Released),
        capabilities: capabilities(plan),
        ..Source::default()
    };
    Attach {
        snd_settle_mode: SenderSettleMode::Unsettled,
        source: Some(source),
        ..Attach::receiver(&plan.name, "")
    }
}

impl Receiver {
    /// Starts receiving. `source` is the remote broker's answer, which lists only the filters that
    /// it applies (section 3.5.3).
    pub(super) fn start(
        plan: &Arc<BridgeSpec>,
        context: &mut Context<'_>,
        link: LinkId,
        source: &Source,
    ) -> Result<Self, Refusal> {
        if plan.selector.is_some() && source.filter.get(SELECTOR).is_none() {
            return Err(Condition::Unsupported.because("the other broker ignores the selector"));
        }
        let inbound = Inbound::start(plan, context.broker);
        Ok(Self { inbound, link, window: plan.window, limits: plan.limits })
    }

    #[inline]
    pub(super) fn on_message(&mut self, context: &mut Context<'_>, message: IncomingDelivery) {
        match self.read(&message, context.now) {
            Ok((incoming, visit)) => {
                self.inbound.receive(context.broker, message.delivery, incoming, visit)
            }
            Err(why) => {
                let wrapper = wrap(&message.payload, context.now);
                self.inbound.receive_invalid(
                    context.broker,
                    message.delivery,
                    wrapper,
                    &why.reason,
                );
            }
        }
    }

    #[inline]
    pub(super) fn on_confirmed(
        &mut self,
        request_id: RequestId,
        transport: &mut Transport,
        output: &mut Output,
    ) {
        let accept = |delivery| transport.settle(delivery, Outcome::Accepted.into(), output);
        self.inbound.on_confirmed(request_id, accept);
    }

    /// Tops up the credit once half of the credit limit is free.
    pub(super) fn replenish_credit(&self, transport: &mut Transport, output: &mut Output) {
        let unacked = u32::try_from(self.inbound.unacknowledged()).unwrap_or(u32::MAX);
        if transport.credit(self.link).saturating_add(unacked) <= self.window / 2 {
            transport.grant(self.link, self.window - unacked, false, output);
        }
    }

    #[inline]
    fn read(
        &mut self,
        message: &IncomingDelivery,
        now: Timestamp,
    ) -> Result<(IncomingMessage, LoopCheck), Refusal> {
        let IncomingDelivery { format, payload, .. } = message;
        if *format != 0 {
            return Err(Condition::Unsupported.because(format!("unknown message-format {format}")));
        }
        let split = SplitMessage::of(payload);
        let (visit, trail) = self.inbound.check_loop(split.trail()?);
        let encoded = match trail {
            Some(trail) => {
                let mut marked = Vec::with_capacity(payload.len() + trail.len() + 32);
                split.write_start(trail, &mut marked)?;
                marked.extend_from_slice(split.after);
                marked.into()
            }
            None => payload.clone(),
        };
        Ok((read_message(encoded, &self.limits, now)?, visit))
    }
}

/// Wraps an invalid payload as the body of a valid, persistent message.
#[cold]
fn wrap(payload: &[u8], now: Timestamp) -> IncomingMessage {
    let mut encoded = Vec::new();
    Header { durable: true, ..Header::default() }.encode(&mut encoded);
    write_data(payload, &mut encoded);
    let inspection = Inspection::of(&encoded, &Limits::default(), now)
        .expect("a header and a data section form a valid message");
    inspection.into_constructor()(Bytes::from(encoded))
}
