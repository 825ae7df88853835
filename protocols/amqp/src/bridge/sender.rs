//! The link of an outbound bridge, which sends messages to the remote broker.

use std::sync::Arc;

use ferrymq_jms::bridge::{BridgeSpec, Outbound};
use ferrymq_jms::heap::{Buffer, HeapSize};
use ferrymq_jms::{Context, Delivery, Refusal};

use super::capabilities;
use crate::codec::{
    AnyTarget, Attach, DeliveryState, Outcome, SenderSettleMode, Source, Target, condition,
};
use crate::message::Renderer;
use crate::message::format::TAG;
use crate::message::trail::SplitMessage;
use crate::transport::{LinkId, Payload, SendOptions, SentDeliveries, Transport};

/// The specification defines these errors as faults of the message that they reject.
const MESSAGE_FAULTS: [&str; 2] = [condition::DECODE_ERROR, condition::MESSAGE_SIZE_EXCEEDED];

pub(super) struct Sender {
    pub(super) outbound: Outbound,
    link: LinkId,
    /// The remote broker's max-message-size.
    max_size: u64,
    renderer: Renderer,
    head: Vec<u8>,
}

pub(super) fn attach_frame(plan: &BridgeSpec) -> Attach {
    let address = Some(plan.remote.address.clone());
    let target = Target { address, capabilities: capabilities(plan), ..Target::default() };
    let outcomes =
        ["amqp:accepted:list", "amqp:rejected:list", "amqp:released:list", "amqp:modified:list"];
    Attach {
        snd_settle_mode: SenderSettleMode::Unsettled,
        source: Some(Source { outcomes: outcomes.into_iter().collect(), ..Source::default() }),
        target: Some(AnyTarget::Node(target)),
        ..Attach::sender(&plan.name, "")
    }
}

impl HeapSize for Sender {
    fn heap_size(&self) -> usize {
        self.outbound.heap_size() + self.renderer.heap_size() + self.head.buffer_size()
    }
}

impl Sender {
    pub(super) fn start(
        plan: &Arc<BridgeSpec>,
        context: &mut Context<'_>,
        link: LinkId,
        answer: &Attach,
    ) -> Result<Self, Refusal> {
        let outbound = Outbound::start(plan, context.broker)?;
        let max_size = answer.max_message_size.filter(|size| *size > 0).unwrap_or(u64::MAX);
        Ok(Self { outbound, link, max_size, renderer: Renderer::default(), head: Vec::new() })
    }

    /// Sends messages while the link has credit and the session window is open.
    pub(super) fn send_available(&mut self, context: &mut Context<'_>, transport: &mut Transport) {
        let Self { outbound, link, max_size, renderer, head } = self;
        transport.flush(context.output);
        while transport.can_send(*link)
            && let Some((Delivery { tag, redeliveries, message, .. }, trail)) =
                outbound.next(context)
        {
            let is_amqp = message.incoming().format.tag() == TAG;
            let fits = renderer.render(&message, redeliveries, context.now, |payload| {
                let payload = match trail {
                    Some(trail) => with_trail(payload, is_amqp, trail, head),
                    None => payload,
                };
                let fits = (payload.head.len() + payload.tail.len()) as u64 <= *max_size;
                if fits {
                    let options = SendOptions::unsettled(tag);
                    transport.send_message(*link, options, (&message, payload), context.output);
                }
                fits
            });
            if !fits {
                let why = format!("it takes no message of more than {max_size} bytes");
                outbound.reject(context.broker, tag..tag + 1, &why);
            }
        }
        transport.finish_drain(*link, context.output);
        head.clear();
        head.trim();
    }

    /// Returns whether a message waits for the remote broker's credit or session window.
    pub(super) fn withholds_messages(&self, transport: &Transport) -> bool {
        transport.is_sending(self.link)
            || self.outbound.has_unsent() && !transport.can_send(self.link)
    }

    #[inline]
    pub(super) fn on_disposition(
        &mut self,
        context: &mut Context<'_>,
        transport: &mut Transport,
        sent: &SentDeliveries,
        state: Option<DeliveryState>,
        settled: bool,
    ) {
        let (broker, tags) = (&mut *context.broker, sent.tags.clone());
        let outcome = match state {
            Some(DeliveryState::Outcome(outcome)) => outcome,
            _ if settled => Outcome::Released,
            _ => return,
        };
        match &outcome {
            Outcome::Accepted => self.outbound.confirm(broker, tags),
            Outcome::Rejected(Some(error)) if MESSAGE_FAULTS.contains(&&*error.condition) => {
                self.outbound.reject(broker, tags, &error.to_string());
            }
            Outcome::Rejected(Some(error)) => self.outbound.on_refused(tags, &error.to_string()),
            Outcome::Rejected(None) => self.outbound.on_refused(tags, "it gave no reason"),
            Outcome::Released | Outcome::Modified { .. } | Outcome::Declared(_) => {
                self.outbound.on_refused(tags, "it released the message, and may have no route");
            }
        }
        if !settled {
            transport.settle_sent(sent, &outcome.into(), context.output);
        }
    }
}

/// Returns `payload` with its trail replaced. The application properties are in the tail of an AMQP
/// message, and in the head of a translated one.
#[inline]
fn with_trail<'a>(
    payload: Payload<'a>,
    is_amqp: bool,
    trail: &str,
    head: &'a mut Vec<u8>,
) -> Payload<'a> {
    head.clear();
    head.extend_from_slice(if is_amqp { payload.head } else { &[] });
    let split = SplitMessage::of(if is_amqp { payload.tail } else { payload.head });
    split
        .write_start(trail, head)
        .expect("the application properties of a validated message decode");
    head.extend_from_slice(if is_amqp { &[] } else { split.after });
    Payload { head, tail: if is_amqp { split.after } else { payload.tail }, owner: payload.owner }
}
