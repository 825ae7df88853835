//! A bridge's connection to another broker, in STOMP 1.2.

mod receiver;
mod server;

use std::sync::Arc;
use std::vec::Drain;

use bytes::BytesMut;
use ferrymq_jms::bridge::{Direction, Outbound, Plan};
use ferrymq_jms::{CloseReason, Condition, Context, Event, Heartbeats, Output, Phase, Refusal};

use self::receiver::Receiver;
use self::server::Server;
use crate::frame::{Command, Decoder, Frame, Version, Writer};
use crate::message::Recipient;

const VERSION: Version = Version::V1_2;
/// The receipt of our `DISCONNECT`. That of a `SEND` is its tag.
const FAREWELL: &str = "farewell";

/// The dialling side of a connection that carries out one [`Plan`].
pub struct Bridge {
    decoder: Decoder,
    dialogue: Dialogue,
}

/// All but the decoder, which a frame borrows from.
struct Dialogue {
    plan: Arc<Plan>,
    server: Server,
    stage: Stage,
    /// Set while it only waits for the messages that are under way.
    leaving: Option<Refusal>,
}

enum Stage {
    Connecting,
    /// Messages may come before the receipt, and Artemis sends them so.
    Subscribing,
    Sending(Outbound, Recipient),
    Receiving(Receiver),
    /// Our last acknowledgements would be lost if the socket closed before they were read.
    Disconnecting(Refusal),
    Closed(CloseReason),
}

impl Bridge {
    /// A connection whose first bytes are now in `output`.
    pub fn dial(plan: Arc<Plan>, output: &mut Output) -> Self {
        server::greet(&plan, output.frames());
        let decoder = Decoder::new(VERSION, &plan.reading_limits());
        let (server, stage) = (Server::default(), Stage::Connecting);
        Self { decoder, dialogue: Dialogue { plan, server, stage, leaving: None } }
    }

    fn read(&mut self, context: &mut Context<'_>, input: &mut BytesMut) -> Result<(), Refusal> {
        while let Some(frame) = self.decoder.decode_with(input, Some(&mut *context.spool))? {
            self.dialogue.on_frame(context, &frame)?;
        }
        Ok(())
    }
}

impl Dialogue {
    #[inline]
    fn on_frame(&mut self, context: &mut Context<'_>, frame: &Frame<'_>) -> Result<(), Refusal> {
        let tag = || frame.header("receipt-id")?.parse::<u64>().ok().filter(|tag| *tag < u64::MAX);
        match (frame.command(), &mut self.stage) {
            (Command::Receipt, Stage::Sending(outbound, _)) => {
                tag().into_iter().for_each(|tag| outbound.confirm(context.broker, tag..tag + 1));
            }
            (Command::Message, Stage::Receiving(receiver)) if self.leaving.is_none() => {
                receiver.on_message(context, frame)?;
            }
            (Command::Message | Command::Receipt, Stage::Subscribing) => {
                self.stage = Stage::Receiving(Receiver::start(&self.plan, context.broker));
                return self.on_frame(context, frame);
            }
            (Command::Receipt, Stage::Disconnecting(why))
                if frame.header("receipt-id").is_some_and(|id| id == FAREWELL) =>
            {
                return Err(why.clone());
            }
            (Command::Message | Command::Receipt, _) => {}
            (Command::Connected, Stage::Connecting) => self.on_connected(context, frame)?,
            (Command::Error, stage) => {
                let complaint = server::complaint(frame);
                if let Stage::Sending(outbound, _) = stage {
                    outbound.on_ended(tag(), &complaint);
                }
                return Err(Condition::Gone.because(complaint));
            }
            (other, _) => {
                return Err(Condition::Malformed.because(format!("it sent {}", other.name())));
            }
        }
        Ok(())
    }

    fn on_connected(
        &mut self,
        context: &mut Context<'_>,
        frame: &Frame<'_>,
    ) -> Result<(), Refusal> {
        self.server = Server::read(frame)?;
        self.stage = match self.plan.direction {
            Direction::Out => Stage::Sending(
                Outbound::start(&self.plan, context.broker)?,
                self.server.recipient(&self.plan.remote),
            ),
            Direction::In => {
                self.server.subscribe(&self.plan, context.output.frames())?;
                Stage::Subscribing
            }
        };
        Ok(())
    }

    /// Ends each batch of input or events: sends what can go, or closes if it is time.
    fn proceed(&mut self, context: &mut Context<'_>, result: Result<(), Refusal>) {
        let next = match (&mut self.stage, result, self.leaving.clone()) {
            (Stage::Closed(_), ..) => return,
            (_, Err(why), _) | (Stage::Connecting | Stage::Subscribing, _, Some(why)) => {
                Stage::Closed(CloseReason::Refused(why))
            }
            (Stage::Sending(outbound, recipient), _, None) => {
                while let Some((delivery, trail)) = outbound.next(context) {
                    recipient.write_onward(context.output, &delivery, trail);
                }
                let Err(pause) = outbound.advance(context.broker) else { return };
                self.leaving = Some(pause);
                return self.proceed(context, Ok(()));
            }
            (Stage::Sending(outbound, _), _, Some(why)) if outbound.is_idle() => {
                disconnect(context.output, why)
            }
            (Stage::Receiving(it), _, Some(why)) if it.inbound.unacknowledged() == 0 => {
                disconnect(context.output, why)
            }
            _ => return,
        };
        if let Stage::Sending(outbound, _) = std::mem::replace(&mut self.stage, next) {
            outbound.stop(context.broker);
        }
    }
}

impl ferrymq_jms::Connection for Bridge {
    fn handle_input(&mut self, context: &mut Context<'_>, input: &mut BytesMut) {
        if !matches!(self.dialogue.stage, Stage::Closed(_)) {
            let result = self.read(context, input);
            self.dialogue.proceed(context, result);
        }
    }

    fn handle_events(&mut self, context: &mut Context<'_>, mut events: Drain<'_, Event>) {
        let result = events.try_for_each(|event| {
            match (event, &mut self.dialogue.stage) {
                (Event::Delivery(delivery), Stage::Sending(outbound, _)) => outbound.hold(delivery),
                (Event::Drained(_), Stage::Sending(outbound, _)) => outbound.on_drained(),
                (Event::Confirmed(request_id), Stage::Receiving(receiver)) => {
                    receiver.on_confirmed(request_id, context.output);
                }
                (Event::Refused(request_id, why), Stage::Receiving(receiver)) => {
                    let pause = receiver.inbound.on_refused(context.broker, request_id, why).err();
                    self.dialogue.leaving = self.dialogue.leaving.take().or(pause);
                }
                (Event::Cancelled(_, why), _) => return Err(why),
                _ => {}
            }
            Ok(())
        });
        self.dialogue.proceed(context, result);
    }

    fn close(&mut self, context: &mut Context<'_>, reason: Refusal) {
        // To wait for what is under way spares the next start from repeating it.
        let may_wait = reason.condition == Condition::ShuttingDown;
        self.dialogue.leaving = may_wait.then(|| reason.clone());
        self.dialogue.proceed(context, if may_wait { Ok(()) } else { Err(reason) });
    }

    fn heart_beat(&mut self, output: &mut Output) {
        self.dialogue.server.heart_beat(output.frames());
    }

    fn heartbeats(&self) -> Heartbeats {
        self.dialogue.server.heartbeats
    }

    fn phase(&self) -> Phase<'_> {
        match &self.dialogue.stage {
            Stage::Connecting | Stage::Subscribing => Phase::Greeting,
            Stage::Sending(..) | Stage::Receiving(_) | Stage::Disconnecting(_) => Phase::Open,
            Stage::Closed(ending) => Phase::Closed(ending),
        }
    }
}

fn disconnect(output: &mut Output, why: Refusal) -> Stage {
    Writer::new(output.frames(), VERSION, Command::Disconnect).raw("receipt", FAREWELL).end();
    Stage::Disconnecting(why)
}
