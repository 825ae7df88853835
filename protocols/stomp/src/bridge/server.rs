//! What differs between the brokers that a bridge may dial.

use std::time::Duration;

use ferrymq_jms::bridge::{Direction, Plan, Remote};
use ferrymq_jms::{Address, Condition, Heartbeats, Kind, Refusal};

use super::VERSION;
use crate::Dialect;
use crate::frame::{Command, Frame, HEART_BEAT, Writer};
use crate::message::{Known, Recipient};
use crate::values::invalid;

/// The heart-beat that we offer and ask for.
const BEAT_MILLIS: u64 = 10_000;

/// The size of the messages that FerryMQ may send ahead of their acknowledgements.
const WINDOW_BYTES: usize = 8 << 20;

/// How much of an `ERROR` is kept. The rest may be a stack trace.
const COMPLAINT_SIZE: usize = 500;

/// Names the empty transaction that makes a broker without heart-beats answer, and its receipt.
const PING: &str = "ping";

/// What `CONNECTED` says.
#[derive(Default)]
pub(super) struct Server {
    name: String,
    pub(super) heartbeats: Heartbeats,
    /// It sends no heart-beats, so it must be asked whether it is alive.
    needs_ping: bool,
}

pub(super) fn greet(plan: &Plan, out: &mut Vec<u8>) {
    let remote = &plan.remote;
    let mut frame = Writer::new(out, VERSION, Command::Connect);
    frame.raw("accept-version", VERSION.name());
    // RabbitMQ takes this for a virtual host, and the others ignore it.
    frame.header("host", remote.virtual_host.as_deref().unwrap_or("/"));
    frame.display("heart-beat", format_args!("{BEAT_MILLIS},{BEAT_MILLIS}"));
    if let Some((user, password)) = &remote.login {
        frame.header("login", user).header("passcode", password);
    }
    if plan.direction == Direction::In && is_topic(remote) {
        frame.header("client-id", &remote.client_id);
    }
    frame.end();
}

impl Server {
    pub(super) fn read(frame: &Frame<'_>) -> Result<Self, Refusal> {
        let version = frame.header("version").unwrap_or_default();
        if version != VERSION.name() {
            return Err(invalid("its STOMP version", VERSION.name(), &version));
        }
        let beats = frame.header("heart-beat").unwrap_or_default();
        let (sends, wants) = beats.split_once(',').unwrap_or_default();
        let interval = |text: &str| {
            let millis = text.trim_ascii().parse::<u32>().ok().filter(|millis| *millis > 0)?;
            Some(Duration::from_millis(BEAT_MILLIS.max(millis.into())))
        };
        let (usual, needs_ping) = (Duration::from_millis(BEAT_MILLIS), interval(sends).is_none());
        let heartbeats = Heartbeats {
            send_within: if needs_ping { Some(usual) } else { interval(wants) }
                .map(|ours| ours / 2),
            expect_within: Some(3 * interval(sends).unwrap_or(usual)),
        };
        Ok(Self { name: frame.header("server").unwrap_or_default().into(), heartbeats, needs_ping })
    }

    pub(super) fn heart_beat(&self, out: &mut Vec<u8>) {
        if self.needs_ping {
            Writer::new(out, VERSION, Command::Begin).raw("transaction", PING).end();
            Writer::new(out, VERSION, Command::Abort)
                .raw("transaction", PING)
                .raw("receipt", PING)
                .end();
        } else {
            out.extend_from_slice(HEART_BEAT);
        }
    }

    /// Whether it is ActiveMQ Classic or Artemis.
    fn is_activemq(&self) -> bool {
        self.name.starts_with("ActiveMQ") || self.name.contains("Artemis")
    }

    /// Both ActiveMQs tell text from bytes by `content-length`.
    fn dialect(&self) -> Dialect {
        if self.is_activemq() { Dialect::ActiveMq } else { Dialect::Default }
    }

    pub(super) fn recipient(&self, remote: &Remote) -> Recipient {
        let mut opening = Vec::new();
        let mut frame = Writer::new(&mut opening, VERSION, Command::Send);
        frame.header(Known::Destination.name(), &remote.address);
        if let Some(routing) = self.routing_type(remote) {
            frame.raw(Known::DestinationType.name(), routing);
        }
        Recipient::onward(VERSION, self.dialect(), opening)
    }

    /// Asks in every broker's words at once, since each ignores those of the others.
    pub(super) fn subscribe(&self, plan: &Plan, out: &mut Vec<u8>) -> Result<(), Refusal> {
        // Classic sends a Map, Object or Stream as empty text, and Artemis as empty text or as a part
        // of its encoding. Both send text without a length, so a NUL cuts it short. No header tells
        // such a frame from a whole one, and to acknowledge it would destroy the message.
        if self.is_activemq() {
            return Err(Condition::Unsupported.because(
                "ActiveMQ Classic and Artemis drop the bodies of Map, Object and Stream messages \
                 in STOMP without saying so: give this bridge the amqp:// URL of that broker",
            ));
        }
        let is_rabbitmq = self.name.starts_with("RabbitMQ");
        if plan.selector.is_some() && is_rabbitmq {
            return Err(Condition::Unsupported.because("the other broker ignores the selector"));
        }
        let mut frame = Writer::new(out, VERSION, Command::Subscribe);
        frame.header("id", &plan.name).header("destination", &plan.remote.address);
        frame.raw("ack", "client").raw("receipt", "subscribed");
        frame.number("prefetch-count", plan.window).number("consumer-window-size", WINDOW_BYTES);
        if let Some(routing) = self.routing_type(&plan.remote) {
            frame.raw("subscription-type", routing);
        }
        if let Some(selector) = &plan.selector {
            frame.header("selector", selector.text());
        }
        if is_topic(&plan.remote) && is_rabbitmq {
            frame.raw("durable", "true").raw("auto-delete", "false");
        } else if is_topic(&plan.remote) {
            frame.header("durable-subscription-name", &plan.name);
        }
        frame.end();
        Ok(())
    }

    /// Without one, Artemis takes a new address for a topic, and drops what is sent there.
    fn routing_type(&self, remote: &Remote) -> Option<&'static str> {
        let is_needed = self.name.contains("Artemis") || Address::is_bare(&remote.address);
        let name = |kind: Kind| if kind.is_topic() { "MULTICAST" } else { "ANYCAST" };
        remote.kind.filter(|_| is_needed).map(name)
    }
}

fn is_topic(remote: &Remote) -> bool {
    remote.kind.is_some_and(Kind::is_topic)
}

/// What an `ERROR` says, on one line.
pub(super) fn complaint(frame: &Frame<'_>) -> String {
    let message = frame.header("message").unwrap_or_default();
    let body = String::from_utf8_lossy(frame.body());
    let mut text = match body.lines().next().unwrap_or_default() {
        "" => message.into_owned(),
        detail if detail.contains(&*message) => detail.into(),
        detail => format!("{message}: {detail}"),
    };
    text.truncate(text.floor_char_boundary(COMPLAINT_SIZE));
    text.replace(char::is_control, " ")
}
