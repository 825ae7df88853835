//! The load generator's AMQP 1.0 client. It opens one session, and uses the same transport code as
//! the broker.

mod coordinator;
mod receiver;
mod sender;

use std::process;

use bytes::BytesMut;
use ferrymq_amqp::codec::{self, Attach, DeliveryState, Role, SenderSettleMode};
use ferrymq_amqp::transport::{Config, Event, LinkId, Login, Transport};
use ferrymq_jms::Output;

use self::receiver::Receivers;
use self::sender::Sender;
use super::Error;
use super::client::{Client, Plan, Status};
use super::payload::Stamp;
use super::shared::Shared;
use super::template::Template;
use super::verifier::ReceivedMessage;

pub(super) struct AmqpClient<'a> {
    shared: &'a Shared,
    plan: Plan<'a>,
    transport: Transport,
    /// The message template, which moves into the sender when that is attached.
    template: Option<Template>,
    sender: Option<Sender<'a>>,
    receivers: Receivers<'a>,
    /// The number of links whose attach the broker has not answered yet.
    attaching: usize,
    closing: bool,
    status: Status,
}

impl<'a> AmqpClient<'a> {
    pub(super) fn new(shared: &'a Shared, plan: Plan<'a>, output: &mut Output) -> Self {
        let mut config = Config::new(&format!("perf-{}-{:?}", process::id(), plan.role));
        config.message_size += shared.options.size as usize;
        // Frames are large enough for a whole message, so that it can be checked without being
        // copied.
        config.open.max_frame_size += shared.options.size;
        let login = Login::from(plan.url.user_and_password());
        Self {
            shared,
            template: Template::of(shared, &plan, sender::encode),
            plan,
            transport: Transport::dial(config, login, output),
            sender: None,
            receivers: Receivers::new(shared),
            attaching: 0,
            closing: false,
            status: Status::default(),
        }
    }

    fn handle_event(&mut self, event: Event, output: &mut Output) -> Result<(), Error> {
        match event {
            Event::Opened(_) => self.attach_all(output)?,
            Event::Attached(link, attach) => self.handle_attached(link, &attach, output),
            Event::Disposition { sent, state, settled } => {
                if let Some(sender) = &mut self.sender {
                    self.status.confirmed += sender.handle_state(&sent, state.as_ref(), settled)?;
                }
                if let Some(state @ DeliveryState::Outcome(_)) = state.filter(|_| !settled) {
                    self.transport.settle_sent(&sent, &state, output);
                }
            }
            Event::Closed(None) if self.closing => self.status.closed = true,
            Event::Detached { error, .. } | Event::Ended { error, .. } | Event::Closed(error) => {
                let no_reason = || Error::Refused("it hung up and gave no reason".into());
                return Err(error.map_or_else(no_reason, Error::from));
            }
            Event::LinkError(_, error) => return Err(Error::protocol(error)),
            _ => {}
        }
        Ok(())
    }

    fn attach_all(&mut self, output: &mut Output) -> Result<(), Error> {
        let session = self.transport.begin(output)?;
        if let Some(sending) = self.plan.target.zip(self.template.take()) {
            let sender =
                Sender::attach(self.shared, sending, &mut self.transport, session, output)?;
            self.attaching += sender.links();
            self.sender = Some(sender);
        }
        for subscription in &self.plan.subscriptions {
            self.receivers.attach(subscription, &mut self.transport, session, output)?;
        }
        self.attaching += self.plan.subscriptions.len();
        self.status.ready = self.attaching == 0;
        Ok(())
    }

    fn handle_attached(&mut self, link: LinkId, answer: &Attach, output: &mut Output) {
        // A null terminus means that the broker refuses the link. The detach that follows gives the
        // reason.
        match answer.role {
            Role::Sender if answer.source.is_some() => {
                self.transport.grant(link, self.shared.options.prefetch, false, output);
            }
            Role::Receiver if answer.target.is_some() => {}
            _ => return,
        }
        self.attaching -= 1;
        self.status.ready = self.attaching == 0;
    }
}

impl Client for AmqpClient<'_> {
    fn handle_input(
        &mut self,
        input: &mut BytesMut,
        messages: &mut Vec<ReceivedMessage>,
        output: &mut Output,
    ) -> Result<(), Error> {
        while let Some(event) = self.transport.poll_event(input, output).map_err(classify_error)? {
            match event {
                Event::Message(message) => {
                    messages.push(self.receivers.take(&message, &mut self.transport, output)?);
                }
                other => self.handle_event(other, output)?,
            }
        }
        self.receivers.renew_credit(&mut self.transport, output);
        self.transport.flush(output);
        Ok(())
    }

    fn credit(&self) -> u64 {
        self.sender.as_ref().map_or(0, |sender| sender.credit(&self.transport))
    }

    fn send(&mut self, stamps: &[Stamp], output: &mut Output) {
        if let Some(sender) = &mut self.sender {
            sender.send(stamps, &mut self.transport, output);
        }
    }

    fn heart_beat(&mut self, output: &mut Output) {
        self.transport.heart_beat(output);
    }

    fn close(&mut self, output: &mut Output) {
        self.closing = true;
        self.transport.close(None, output);
    }

    fn status(&self) -> Status {
        self.status
    }
}

impl From<codec::Error> for Error {
    fn from(error: codec::Error) -> Self {
        Self::Refused(error.to_string())
    }
}

/// Classifies a transport error. The transport reports a refused login and a malformed frame with
/// the same type.
fn classify_error(error: codec::Error) -> Error {
    match &*error.condition {
        codec::condition::UNAUTHORIZED_ACCESS => error.into(),
        _ => Error::protocol(error),
    }
}

fn settle_mode(settled: bool) -> SenderSettleMode {
    if settled { SenderSettleMode::Settled } else { SenderSettleMode::Unsettled }
}
