//! The client side of a STOMP 1.2 connection, which a bridge uses to reach another broker.

mod receiver;
mod server;

use std::sync::Arc;
use std::vec::Drain;

use bytes::BytesMut;
use ferrymq_jms::bridge::{BridgeSpec, Direction, Outbound};
use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{CloseReason, Condition, Context, Event, Heartbeats, Output, Phase, Refusal};

use self::receiver::Receiver;
use self::server::RemoteBroker;
use crate::frame::{Command, Decoder, Frame, Version, Writer};
use crate::message::MessageWriter;

const VERSION: Version = Version::V1_2;
/// The receipt id of the bridge's `DISCONNECT`. The receipt id of a `SEND` is its delivery tag.
const DISCONNECT_RECEIPT: &str = "farewell";

/// A STOMP client connection that moves messages for the bridge that a [`BridgeSpec`] describes.
pub struct Bridge {
    decoder: Decoder,
    handler: Handler,
}

/// The connection's state, apart from the decoder. The two are separate because a frame borrows
/// from the decoder while it is handled.
struct Handler {
    plan: Arc<BridgeSpec>,
    server: RemoteBroker,
    state: State,
    /// The reason for closing. It is set while the bridge waits for the messages that are in
    /// flight.
    closing: Option<Refusal>,
}

enum State {
    Connecting,
    /// The bridge waits for the receipt of its `SUBSCRIBE`. Messages may arrive before it, as they
    /// do from Artemis.
    Subscribing,
    Sending(Outbound, MessageWriter),
    Receiving(Receiver),
    /// The bridge waits for the receipt of its `DISCONNECT`. Its last acknowledgements would be
    /// lost if the socket closed before the remote broker had read them.
    Disconnecting(Refusal),
    Closed(CloseReason),
}

impl Bridge {
    /// Creates the connection, and writes its `CONNECT` frame to `output`.
    pub fn dial(plan: Arc<BridgeSpec>, output: &mut Output) -> Self {
        server::write_connect(&plan, output.frames());
        let decoder = Decoder::new(VERSION, &plan.reading_limits());
        let (server, state) = (RemoteBroker::default(), State::Connecting);
        Self { decoder, handler: Handler { plan, server, state, closing: None } }
    }

    fn read(&mut self, context: &mut Context<'_>, input: &mut BytesMut) -> Result<(), Refusal> {
        while let Some(frame) = self.decoder.decode_with(input, Some(&mut *context.spool))? {
            self.handler.on_frame(context, &frame)?;
        }
        Ok(())
    }
}

impl Handler {
    #[inline]
    fn on_frame(&mut self, context: &mut Context<'_>, frame: &Frame<'_>) -> Result<(), Refusal> {
        let tag = || frame.header("receipt-id")?.parse::<u64>().ok().filter(|tag| *tag < u64::MAX);
        match (frame.command(), &mut self.state) {
            (Command::Receipt, State::Sending(outbound, _)) => {
                tag().into_iter().for_each(|tag| outbound.confirm(context.broker, tag..tag + 1));
            }
            (Command::Message, State::Receiving(receiver)) if self.closing.is_none() => {
                receiver.on_message(context, frame)?;
            }
            (Command::Message | Command::Receipt, State::Subscribing) => {
                self.state = State::Receiving(Receiver::start(&self.plan, context.broker));
                return self.on_frame(context, frame);
            }
            (Command::Receipt, State::Disconnecting(reason))
                if frame.header("receipt-id").is_some_and(|id| id == DISCONNECT_RECEIPT) =>
            {
                return Err(reason.clone());
            }
            (Command::Message | Command::Receipt, _) => {}
            (Command::Connected, State::Connecting) => self.on_connected(context, frame)?,
            (Command::Error, state) => {
                let error_text = server::error_text(frame);
                if let State::Sending(outbound, _) = state {
                    outbound.on_remote_closed(tag(), &error_text);
                }
                return Err(Condition::Gone.because(error_text));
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
        self.server = RemoteBroker::read(frame)?;
        self.state = match self.plan.direction {
            Direction::Out => State::Sending(
                Outbound::start(&self.plan, context.broker)?,
                self.server.writer(&self.plan.remote),
            ),
            Direction::In => {
                self.server.subscribe(&self.plan, context.output.frames())?;
                State::Subscribing
            }
        };
        Ok(())
    }

    /// Runs after each batch of input or events. Sends the deliveries that are ready, or moves on
    /// with closing the connection.
    fn advance(&mut self, context: &mut Context<'_>, result: Result<(), Refusal>) {
        let next = match (&mut self.state, result, self.closing.clone()) {
            (State::Closed(_), ..) => return,
            (_, Err(reason), _) | (State::Connecting | State::Subscribing, _, Some(reason)) => {
                State::Closed(CloseReason::Refused(reason))
            }
            (State::Sending(outbound, writer), _, None) => {
                while let Some((delivery, via)) = outbound.next(context) {
                    writer.write_send(context.output, &delivery, via);
                }
                let Err(pause) = outbound.advance(context.broker) else { return };
                self.closing = Some(pause);
                return self.advance(context, Ok(()));
            }
            (State::Sending(outbound, _), _, Some(reason)) if outbound.is_idle() => {
                disconnect(context.output, reason)
            }
            (State::Receiving(receiver), _, Some(reason))
                if receiver.inbound.unacknowledged() == 0 =>
            {
                disconnect(context.output, reason)
            }
            _ => return,
        };
        if let State::Sending(outbound, _) = std::mem::replace(&mut self.state, next) {
            outbound.stop(context.broker);
        }
    }
}

impl ferrymq_jms::Connection for Bridge {
    fn handle_input(&mut self, context: &mut Context<'_>, input: &mut BytesMut) {
        if !matches!(self.handler.state, State::Closed(_)) {
            let result = self.read(context, input);
            self.handler.advance(context, result);
        }
    }

    fn handle_events(&mut self, context: &mut Context<'_>, mut events: Drain<'_, Event>) {
        let result = events.try_for_each(|event| {
            match (event, &mut self.handler.state) {
                (Event::Delivery(delivery), State::Sending(outbound, _)) => {
                    outbound.enqueue(delivery)
                }
                (Event::Drained(_), State::Sending(outbound, _)) => outbound.on_drained(),
                (Event::Confirmed(request_id), State::Receiving(receiver)) => {
                    receiver.on_confirmed(request_id, context.output);
                }
                (Event::Refused(request_id, reason), State::Receiving(receiver)) => {
                    let pause =
                        receiver.inbound.on_refused(context.broker, request_id, reason).err();
                    self.handler.closing = self.handler.closing.take().or(pause);
                }
                (Event::Cancelled(_, reason), _) => return Err(reason),
                _ => {}
            }
            Ok(())
        });
        self.handler.advance(context, result);
    }

    fn close(&mut self, context: &mut Context<'_>, reason: Refusal) {
        // At shutdown the bridge waits for the messages in flight, so that they are not sent again
        // after the restart.
        let may_wait = reason.condition == Condition::ShuttingDown;
        self.handler.closing = may_wait.then(|| reason.clone());
        self.handler.advance(context, if may_wait { Ok(()) } else { Err(reason) });
    }

    fn heart_beat(&mut self, output: &mut Output) {
        self.handler.server.heart_beat(output.frames());
    }

    fn heartbeats(&self) -> Heartbeats {
        self.handler.server.heartbeats
    }

    fn state_size(&self) -> usize {
        let Handler { server, state, closing, .. } = &self.handler;
        let state = match state {
            State::Connecting | State::Subscribing => 0,
            State::Sending(outbound, writer) => outbound.heap_size() + writer.heap_size(),
            State::Receiving(receiver) => receiver.inbound.heap_size(),
            State::Disconnecting(reason) => reason.heap_size(),
            State::Closed(reason) => reason.heap_size(),
        };
        self.decoder.heap_size() + server.heap_size() + closing.heap_size() + state
    }

    fn withholds_messages(&self) -> bool {
        // STOMP has no flow control below the socket, so the remote broker cannot hold back a `SEND`.
        false
    }

    fn phase(&self) -> Phase<'_> {
        match &self.handler.state {
            State::Connecting | State::Subscribing => Phase::Greeting,
            State::Sending(..) | State::Receiving(_) | State::Disconnecting(_) => Phase::Open,
            State::Closed(reason) => Phase::Closed(reason),
        }
    }
}

fn disconnect(output: &mut Output, reason: Refusal) -> State {
    Writer::new(output.frames(), VERSION, Command::Disconnect)
        .raw("receipt", DISCONNECT_RECEIPT)
        .end();
    State::Disconnecting(reason)
}
