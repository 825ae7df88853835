//! A connection between two nodes of a network: one link each way, which carries the routers'
//! bundles as the bodies of settled messages. The routers number and confirm what is in them.

use std::collections::VecDeque;

use ferrymq_jms::{
    self as jms, CloseReason, Condition, Context, DetachReason, Limits, Output, PeerBatch, Refusal,
};

use super::{Connection, Stage};
use crate::codec::{Attach, Error, Open, Role, SenderSettleMode, condition};
use crate::message::{Sections, write_data_prefix};
use crate::transport::{Config, Event, LinkId, Login, Payload, Sending, Transport};

/// The dialling node desires it, and the other offers it.
pub(super) const CAPABILITY: &str = "ferrymq:node";

/// A node is given up after twice this long in silence.
const IDLE_TIME_OUT_MILLIS: u32 = 5000;

/// The routers bound what is on its way, so the link's credit is only ever topped up.
const CREDIT: u32 = 1 << 30;

#[derive(Debug, Default)]
pub(super) struct Node {
    sender: Option<LinkId>,
    /// Bundles for which the link is not ready.
    waiting: VecDeque<Box<PeerBatch>>,
    head: Vec<u8>,
}

impl Connection {
    /// The dialling side of a connection to another node, whose first bytes are now in `output`.
    pub fn dial_node(
        limits: Limits,
        container_id: &str,
        login: Login,
        output: &mut Output,
    ) -> Self {
        let mut config = Config::with_limits(container_id, &limits);
        configure(&mut config, &limits);
        config.open.desired_capabilities = [CAPABILITY].into_iter().collect();
        Self {
            node: Some(Box::default()),
            ..Self::over(Transport::dial(config, login, output), limits)
        }
    }

    /// Takes the peer for a node, if the router does.
    pub(super) fn accept_node(&mut self, context: &mut Context<'_>) -> Result<(), Refusal> {
        context.broker.peer_channel()?.open()?;
        let config = self.transport.config_mut();
        configure(config, &self.limits);
        config.open.offered_capabilities = [CAPABILITY].into_iter().collect();
        self.node = Some(Box::default());
        Ok(())
    }

    pub(super) fn on_node_event(&mut self, context: &mut Context<'_>, event: Event) {
        let done = match event {
            Event::Message(incoming) => {
                self.top_up(incoming.delivery.link, context.output);
                let payload = &incoming.payload;
                match Sections::parse(payload).ok().and_then(|sections| sections.octets()) {
                    Some(batch) => context
                        .broker
                        .peer_channel()
                        .and_then(|channel| channel.receive(&payload.slice_ref(batch))),
                    None => Err(Condition::Malformed.because("a node's message has no data")),
                }
            }
            Event::Opened(open) => self.on_node_opened(&open, context.output),
            Event::Attaching(link, attach) => {
                let (role, source, target) = (attach.role, attach.source, attach.target);
                let answer = Attach { source, target, ..request(&attach.name, role.opposite()) };
                self.transport.answer_attach(link, answer, context.output);
                self.on_node_attached(link, role, context.output);
                Ok(())
            }
            Event::Attached(link, attach) => {
                self.on_node_attached(link, attach.role, context.output);
                Ok(())
            }
            Event::Discarded(_, why) => Err(*why),
            Event::Violated(_, error) => Err(Condition::Malformed.because(error.to_string())),
            Event::Detached { error, .. } | Event::Ended { error, .. } | Event::Closed(error) => {
                return self.start_closing(context, ending(error), None, DetachReason::Clean);
            }
            _ => Ok(()),
        };
        match done {
            Ok(()) => self.send_bundles(None, context.output),
            Err(why) => jms::Connection::close(self, context, why),
        }
    }

    /// Sends what has been waiting, and `next`, as far as the link allows.
    pub(super) fn send_bundles(&mut self, next: Option<Box<PeerBatch>>, output: &mut Output) {
        let Some(Node { sender, waiting, head }) = self.node.as_deref_mut() else { return };
        waiting.extend(next);
        while let Some(link) = sender.filter(|link| self.transport.can_send(*link))
            && let Some(bundle) = waiting.pop_front()
        {
            head.clear();
            write_data_prefix(bundle.head.len() + bundle.tail.len(), head);
            head.extend_from_slice(&bundle.head);
            let payload = Payload { head, ..(&bundle.tail).into() };
            self.transport.send(link, Sending::settled(0), payload, output);
        }
    }

    fn on_node_opened(&mut self, open: &Open, output: &mut Output) -> Result<(), Refusal> {
        if open.properties.get("amqp:connection-establishment-failed").is_some() {
            // Its close will say why.
            return Ok(());
        } else if !open.offered_capabilities.contains(CAPABILITY) {
            return Err(Condition::Unsupported.because("the other broker is no FerryMQ node"));
        }
        self.stage = Stage::Open;
        // The receiver is first, so that the other node can say who it is before it hears us.
        let attached = self.transport.begin(output).and_then(|session| {
            self.transport.attach(session, request("in", Role::Receiver), output)?;
            self.transport.attach(session, request("out", Role::Sender), output)
        });
        attached.map(drop).map_err(|error| Condition::Malformed.because(error.to_string()))
    }

    fn on_node_attached(&mut self, link: LinkId, theirs: Role, output: &mut Output) {
        match (theirs, &mut self.node) {
            (Role::Receiver, Some(node)) => node.sender = Some(link),
            _ => self.top_up(link, output),
        }
    }

    fn top_up(&mut self, link: LinkId, output: &mut Output) {
        if self.transport.credit(link) < CREDIT / 2 {
            self.transport.grant(link, CREDIT, false, output);
        }
    }
}

fn configure(config: &mut Config, limits: &Limits) {
    config.message_size = limits.message_size.saturating_add(PeerBatch::OVERHEAD);
    config.open.idle_time_out = Some(IDLE_TIME_OUT_MILLIS);
}

fn request(name: &str, role: Role) -> Attach {
    Attach { role, snd_settle_mode: SenderSettleMode::Settled, ..Attach::sender(name, CAPABILITY) }
}

/// That two nodes have another link is no fault.
fn ending(error: Option<Error>) -> CloseReason {
    match error {
        Some(error) if &*error.condition == condition::STOLEN => CloseReason::Refused(
            Condition::TakenOver.because(error.description.unwrap_or_default()),
        ),
        other => CloseReason::ClientClosed(other.as_ref().map(Error::to_string)),
    }
}
