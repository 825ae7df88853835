//! A bridge's connection to a remote broker, which has one session with one link.

mod receiver;
mod sender;

use std::sync::Arc;
use std::time::Duration;
use std::vec::Drain;

use bytes::BytesMut;
use ferrymq_jms::bridge::{BridgeSpec, Direction};
use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{
    self as jms, CloseReason, Condition, Context, Heartbeats, Kind, Output, Phase, Refusal,
};

use self::receiver::Receiver;
use self::sender::Sender;
use crate::codec::{Attach, Error, Symbols, condition};
use crate::transport::{Config, Event, LinkId, Login, Transport};

/// The connection is closed when the remote broker has been silent for twice this long.
const IDLE_TIME_OUT_MILLIS: u32 = 15_000;

/// The client's side of a connection that moves messages as a [`BridgeSpec`] describes.
pub struct Bridge {
    plan: Arc<BridgeSpec>,
    transport: Transport,
    stage: Stage,
    /// Why the bridge is stopping. While this is set, it only waits for the messages in flight.
    stopping: Option<Refusal>,
}

enum Stage {
    Handshake,
    Sending(Sender),
    Receiving(Receiver),
    Closed(CloseReason),
}

impl Bridge {
    /// Creates the connection, and writes its first bytes to `output`.
    pub fn dial(plan: Arc<BridgeSpec>, output: &mut Output) -> Self {
        let remote = &plan.remote;
        let mut config = Config::new(&remote.client_id);
        config.message_size = plan.reading_limits().message_size;
        config.open.idle_time_out = Some(IDLE_TIME_OUT_MILLIS);
        config.open.hostname = Some(remote.virtual_host.as_ref().unwrap_or(&remote.host).clone());
        let transport = Transport::dial(config, Login::from(remote.login.clone()), output);
        Self { plan, transport, stage: Stage::Handshake, stopping: None }
    }

    #[inline]
    fn on_event(&mut self, context: &mut Context<'_>, event: Event) -> Result<(), Refusal> {
        match (event, &mut self.stage) {
            (Event::Message(message), Stage::Receiving(receiver)) if self.stopping.is_none() => {
                receiver.on_message(context, message);
            }
            (Event::Disposition { sent, state, settled }, Stage::Sending(sender)) => {
                sender.on_disposition(context, &mut self.transport, &sent, state, settled);
            }
            (Event::Opened(_), _) => self.attach(context.output).map_err(remote_failure)?,
            (Event::Attached(link, answer), _) => self.on_attached(context, link, &answer)?,
            (Event::Discarded(_, why), _) => return Err(*why),
            (Event::LinkError(_, error), _) => return Err(remote_failure(error)),
            (
                Event::Detached { error, .. } | Event::Ended { error, .. } | Event::Closed(error),
                stage,
            ) => {
                let silent = || Error::new(condition::CONNECTION_FORCED, "it gave no reason");
                let error = error.unwrap_or_else(silent);
                if let Stage::Sending(sender) = stage {
                    sender.outbound.on_remote_closed(None, &error.to_string());
                }
                return Err(remote_failure(error));
            }
            _ => {}
        }
        Ok(())
    }

    fn attach(&mut self, output: &mut Output) -> Result<(), Error> {
        let session = self.transport.begin(output)?;
        let attach = match self.plan.direction {
            Direction::Out => sender::attach_frame(&self.plan),
            Direction::In => receiver::attach_frame(&self.plan),
        };
        self.transport.attach(session, attach, output).map(drop)
    }

    fn on_attached(
        &mut self,
        context: &mut Context<'_>,
        link: LinkId,
        answer: &Attach,
    ) -> Result<(), Refusal> {
        self.stage = match (self.plan.direction, &answer.source) {
            (Direction::Out, _) if answer.target.is_some() => {
                Stage::Sending(Sender::start(&self.plan, context, link, answer)?)
            }
            (Direction::In, Some(source)) => {
                Stage::Receiving(Receiver::start(&self.plan, context, link, source)?)
            }
            // The remote broker refuses the link, and its detach will give the reason.
            _ => return Ok(()),
        };
        Ok(())
    }

    /// Runs after each batch of input or events. Sends what it can, or closes the connection after
    /// an error or once a stopping bridge is idle.
    fn finish_batch(&mut self, context: &mut Context<'_>, result: Result<(), Refusal>) {
        let transport = &mut self.transport;
        let is_idle = match (&mut self.stage, &self.stopping) {
            (Stage::Closed(_), _) => return,
            (Stage::Handshake, _) => true,
            _ if result.is_err() => true,
            (Stage::Sending(sender), Some(_)) => sender.outbound.is_idle(),
            (Stage::Receiving(receiver), Some(_)) => receiver.inbound.unacknowledged() == 0,
            (Stage::Sending(sender), None) => {
                sender.send_available(context, transport);
                // Closing before every outcome has arrived would duplicate messages that the remote
                // broker has accepted.
                self.stopping = sender.outbound.advance(context.broker).err();
                sender.outbound.is_idle()
            }
            (Stage::Receiving(receiver), None) => {
                receiver.replenish_credit(transport, context.output);
                false
            }
        };
        transport.flush(context.output);
        if let Some(why) = result.err().or(self.stopping.take_if(|_| is_idle)) {
            transport.close(None, context.output);
            let closed = Stage::Closed(CloseReason::Refused(why));
            if let Stage::Sending(sender) = std::mem::replace(&mut self.stage, closed) {
                sender.outbound.stop(context.broker);
            }
        }
    }

    fn read(&mut self, context: &mut Context<'_>, input: &mut BytesMut) -> Result<(), Refusal> {
        while let Some(event) = self
            .transport
            .poll_event_with(input, context.output, context.spool)
            .map_err(remote_failure)?
        {
            self.on_event(context, event)?;
        }
        Ok(())
    }
}

impl jms::Connection for Bridge {
    fn handle_input(&mut self, context: &mut Context<'_>, input: &mut BytesMut) {
        if !matches!(self.stage, Stage::Closed(_)) {
            let result = self.read(context, input);
            self.finish_batch(context, result);
        }
    }

    fn handle_events(&mut self, context: &mut Context<'_>, mut events: Drain<'_, jms::Event>) {
        let result = events.try_for_each(|event| {
            match (event, &mut self.stage) {
                (jms::Event::Delivery(delivery), Stage::Sending(sender)) => {
                    sender.outbound.enqueue(delivery)
                }
                (jms::Event::Drained(_), Stage::Sending(sender)) => sender.outbound.on_drained(),
                (jms::Event::Confirmed(request_id), Stage::Receiving(receiver)) => {
                    receiver.on_confirmed(request_id, &mut self.transport, context.output);
                }
                (jms::Event::Refused(request_id, why), Stage::Receiving(receiver)) => {
                    let pause = receiver.inbound.on_refused(context.broker, request_id, why).err();
                    self.stopping = self.stopping.take().or(pause);
                }
                (jms::Event::Cancelled(_, why), _) => return Err(why),
                _ => {}
            }
            Ok(())
        });
        self.finish_batch(context, result);
    }

    fn close(&mut self, context: &mut Context<'_>, reason: Refusal) {
        // On shutdown, waiting for the messages in flight keeps the next start from duplicating
        // them.
        let may_wait = reason.condition == Condition::ShuttingDown;
        self.stopping = may_wait.then(|| reason.clone());
        self.finish_batch(context, if may_wait { Ok(()) } else { Err(reason) });
    }

    fn heart_beat(&mut self, output: &mut Output) {
        self.transport.heart_beat(output);
    }

    fn heartbeats(&self) -> Heartbeats {
        // Section 2.4.5: the remote broker must honour our idle time-out, even if it announces none
        // itself.
        let allowed = 2 * Duration::from_millis(IDLE_TIME_OUT_MILLIS.into());
        Heartbeats { expect_within: Some(allowed), ..self.transport.heartbeats() }
    }

    fn state_size(&self) -> usize {
        let stage = match &self.stage {
            Stage::Handshake => 0,
            Stage::Sending(sender) => sender.heap_size(),
            Stage::Receiving(receiver) => receiver.inbound.heap_size(),
            Stage::Closed(reason) => reason.heap_size(),
        };
        self.transport.heap_size() + self.stopping.heap_size() + stage
    }

    fn withholds_messages(&self) -> bool {
        matches!(&self.stage, Stage::Sending(sender) if sender.withholds_messages(&self.transport))
    }

    fn phase(&self) -> Phase<'_> {
        match &self.stage {
            Stage::Handshake => Phase::Greeting,
            Stage::Sending(_) | Stage::Receiving(_) => Phase::Open,
            Stage::Closed(reason) => Phase::Closed(reason),
        }
    }
}

impl From<Option<(String, String)>> for Login {
    fn from(login: Option<(String, String)>) -> Self {
        login.map_or(Self::Anonymous, |(user, password)| Self::Plain { user, password })
    }
}

/// Returns the terminus capability for the remote destination's kind. Without one, Artemis treats a
/// new address as a topic, and drops what is sent there.
fn capabilities(plan: &BridgeSpec) -> Symbols {
    let name = |kind: Kind| if kind.is_topic() { "topic" } else { "queue" };
    plan.remote.kind.into_iter().map(name).collect()
}

fn remote_failure(error: Error) -> Refusal {
    Condition::Gone.because(error.to_string())
}
