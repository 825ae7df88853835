//! A connection between two nodes of a network of brokers. It has one link in each direction, and
//! carries each [`PeerBatch`] as the body of a pre-settled message. The routers number and confirm
//! the frames in the batches themselves.

use std::collections::VecDeque;

use ferrymq_jms::heap::{self, Buffer, HeapSize};
use ferrymq_jms::{CloseReason, Condition, Context, Limits, Output, PeerBatch, Refusal};

use super::stage::Stage;
use crate::codec::{Attach, Error, Open, Role, SenderSettleMode, condition};
use crate::message::{Sections, write_data_prefix};
use crate::transport::{Config, Event, LinkId, Payload, SendOptions, Transport};

/// The connection capability that the dialling node desires, and the accepting node offers.
pub(super) const CAPABILITY: &str = "ferrymq:node";

/// The connection is closed when the peer has been silent for twice this long.
const IDLE_TIME_OUT_MILLIS: u32 = 5000;

/// The routers limit what is in flight, so link credit is large and provides no back-pressure.
const CREDIT: u32 = 1 << 30;

/// The pair of links to a peer node.
#[derive(Debug, Default)]
pub(super) struct PeerLinks {
    sender: Option<LinkId>,
    /// Batches that wait for the sending link to attach or to get credit.
    waiting: VecDeque<Box<PeerBatch>>,
    /// The total memory of the batches in `waiting`.
    waiting_bytes: usize,
    /// A reused buffer for the start of each message.
    head: Vec<u8>,
}

impl HeapSize for PeerLinks {
    fn heap_size(&self) -> usize {
        self.waiting.buffer_size() + self.waiting_bytes + self.head.buffer_size()
    }
}

impl PeerLinks {
    /// Returns whether a batch waits for the peer's link, credit or session window.
    pub(super) fn withholds_messages(&self, transport: &Transport) -> bool {
        !self.waiting.is_empty() || self.sender.is_some_and(|link| transport.is_sending(link))
    }

    /// Handles any transport event but a detach, end or close. A refusal closes the connection.
    pub(super) fn on_event(
        &mut self,
        context: &mut Context<'_>,
        transport: &mut Transport,
        stage: &mut Stage,
        event: Event,
    ) -> Result<(), Refusal> {
        match event {
            Event::Message(incoming) => {
                replenish_credit(transport, incoming.delivery.link, context.output);
                let payload = &incoming.payload;
                let batch = Sections::parse(payload).ok().and_then(|sections| sections.octets());
                let batch = batch
                    .ok_or_else(|| Condition::Malformed.because("a node's message has no data"))?;
                context.broker.peer_channel()?.receive(&payload.slice_ref(batch))?;
            }
            Event::Opened(open) => on_opened(transport, stage, &open, context.output)?,
            Event::Attaching(link, attach) => {
                let (role, source, target) = (attach.role, attach.source, attach.target);
                let answer =
                    Attach { source, target, ..attach_frame(&attach.name, role.opposite()) };
                transport.answer_attach(link, answer, context.output);
                self.on_attached(transport, link, role, context.output);
            }
            Event::Attached(link, attach) => {
                self.on_attached(transport, link, attach.role, context.output)
            }
            Event::Discarded(_, refusal) => return Err(*refusal),
            Event::LinkError(_, error) => {
                return Err(Condition::Malformed.because(error.to_string()));
            }
            _ => {}
        }
        self.send(transport, None, context.output);
        Ok(())
    }

    /// Sends the waiting batches and then `next`, as far as the link allows.
    pub(super) fn send(
        &mut self,
        transport: &mut Transport,
        next: Option<Box<PeerBatch>>,
        output: &mut Output,
    ) {
        let Self { sender, waiting, waiting_bytes, head } = self;
        *waiting_bytes += next.as_deref().map_or(0, batch_size);
        waiting.extend(next);
        while let Some(link) = sender.filter(|link| transport.can_send(*link))
            && let Some(batch) = waiting.pop_front()
        {
            *waiting_bytes -= batch_size(&batch);
            write_data_prefix(batch.head.len() + batch.tail.len(), head);
            head.extend_from_slice(&batch.head);
            let payload = Payload { head, ..(&batch.tail).into() };
            transport.send(link, SendOptions::settled(0), payload, output);
            head.clear();
        }
        waiting.trim();
        head.trim();
    }

    fn on_attached(
        &mut self,
        transport: &mut Transport,
        link: LinkId,
        peer_role: Role,
        output: &mut Output,
    ) {
        match peer_role {
            Role::Receiver => self.sender = Some(link),
            Role::Sender => replenish_credit(transport, link, output),
        }
    }
}

fn batch_size(batch: &PeerBatch) -> usize {
    heap::boxed::<PeerBatch>() + batch.head.buffer_size() + heap::allocation(batch.tail.len())
}

/// Checks the accepting node's open frame, and attaches both links.
fn on_opened(
    transport: &mut Transport,
    stage: &mut Stage,
    open: &Open,
    output: &mut Output,
) -> Result<(), Refusal> {
    if open.properties.get("amqp:connection-establishment-failed").is_some() {
        // The peer refuses the connection, and its close frame will give the reason.
        return Ok(());
    } else if !open.offered_capabilities.contains(CAPABILITY) {
        return Err(Condition::Unsupported.because("the other broker is no FerryMQ node"));
    }
    *stage = Stage::Open;
    // The receiving link comes first, so the peer can identify itself before our first batch.
    let attached = transport.begin(output).and_then(|session| {
        transport.attach(session, attach_frame("in", Role::Receiver), output)?;
        transport.attach(session, attach_frame("out", Role::Sender), output)
    });
    attached.map(drop).map_err(|error| Condition::Malformed.because(error.to_string()))
}

fn replenish_credit(transport: &mut Transport, link: LinkId, output: &mut Output) {
    if transport.credit(link) < CREDIT / 2 {
        transport.grant(link, CREDIT, false, output);
    }
}

/// Applies the message size limit and the idle time-out of a connection between nodes.
pub(super) fn configure(config: &mut Config, limits: &Limits) {
    config.message_size = limits.message_size.saturating_add(PeerBatch::OVERHEAD);
    config.open.idle_time_out = Some(IDLE_TIME_OUT_MILLIS);
}

fn attach_frame(name: &str, role: Role) -> Attach {
    Attach { role, snd_settle_mode: SenderSettleMode::Settled, ..Attach::sender(name, CAPABILITY) }
}

/// Returns why the peer closed. `amqp:link:stolen` is not a failure: it means that the two nodes
/// already have another connection.
pub(super) fn close_reason(error: Option<Error>) -> CloseReason {
    match error {
        Some(error) if &*error.condition == condition::STOLEN => CloseReason::Refused(
            Condition::TakenOver.because(error.description.unwrap_or_default()),
        ),
        other => CloseReason::ClientClosed(other.as_ref().map(Error::to_string)),
    }
}
