//! The handshake with a bridge's remote broker, and the differences between broker products.

use std::time::Duration;

use ferrymq_jms::bridge::{BridgeSpec, Direction, Remote};
use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{Address, Condition, Heartbeats, Kind, Refusal};

use super::VERSION;
use crate::Dialect;
use crate::frame::{Command, Frame, HEART_BEAT, Writer};
use crate::message::{MessageWriter, ReservedHeader};
use crate::values::invalid;

/// The heart-beat interval that the bridge offers and asks for.
const HEARTBEAT_MILLIS: u64 = 10_000;

/// The total size of the unacked messages that a remote FerryMQ may send to the bridge.
const PREFETCH_BYTES: usize = 8 << 20;

/// The number of bytes of an `ERROR` frame's text that are kept. The rest may be a stack trace.
const MAX_ERROR_TEXT: usize = 500;

/// The transaction id and receipt id of a ping. A ping is an empty transaction, which makes a
/// broker without heart-beats send a reply.
const PING: &str = "ping";

/// What the remote broker said about itself in `CONNECTED`.
#[derive(Default)]
pub(super) struct RemoteBroker {
    name: String,
    pub(super) heartbeats: Heartbeats,
    /// Whether the broker sends no heart-beats, so that the bridge must ping it.
    needs_ping: bool,
}

/// Writes the bridge's `CONNECT` frame.
pub(super) fn write_connect(plan: &BridgeSpec, out: &mut Vec<u8>) {
    let remote = &plan.remote;
    let mut frame = Writer::new(out, VERSION, Command::Connect);
    frame.raw("accept-version", VERSION.name());
    // RabbitMQ reads `host` as a virtual host, and the other brokers ignore it.
    frame.header("host", remote.virtual_host.as_deref().unwrap_or("/"));
    frame.display("heart-beat", format_args!("{HEARTBEAT_MILLIS},{HEARTBEAT_MILLIS}"));
    if let Some((user, password)) = &remote.login {
        frame.header("login", user).header("passcode", password);
    }
    if plan.direction == Direction::In && is_topic(remote) {
        frame.header("client-id", &remote.client_id);
    }
    frame.end();
}

impl HeapSize for RemoteBroker {
    fn heap_size(&self) -> usize {
        self.name.heap_size()
    }
}

impl RemoteBroker {
    pub(super) fn read(frame: &Frame<'_>) -> Result<Self, Refusal> {
        let version = frame.header("version").unwrap_or_default();
        if version != VERSION.name() {
            return Err(invalid("its STOMP version", VERSION.name(), &version));
        }
        let beats = frame.header("heart-beat").unwrap_or_default();
        let (sends, wants) = beats.split_once(',').unwrap_or_default();
        let interval = |text: &str| {
            let millis = text.trim_ascii().parse::<u32>().ok().filter(|millis| *millis > 0)?;
            Some(Duration::from_millis(HEARTBEAT_MILLIS.max(millis.into())))
        };
        let (default_interval, needs_ping) =
            (Duration::from_millis(HEARTBEAT_MILLIS), interval(sends).is_none());
        let heartbeats = Heartbeats {
            send_within: if needs_ping { Some(default_interval) } else { interval(wants) }
                .map(|ours| ours / 2),
            expect_within: Some(3 * interval(sends).unwrap_or(default_interval)),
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

    /// Returns whether the remote broker is ActiveMQ Classic or Artemis.
    fn is_activemq(&self) -> bool {
        self.name.starts_with("ActiveMQ") || self.name.contains("Artemis")
    }

    /// Returns the dialect to write. ActiveMQ Classic and Artemis both distinguish text from bytes
    /// by the presence of `content-length`.
    fn dialect(&self) -> Dialect {
        if self.is_activemq() { Dialect::ActiveMq } else { Dialect::Default }
    }

    /// Returns the writer for the `SEND` frames of an outbound bridge.
    pub(super) fn writer(&self, remote: &Remote) -> MessageWriter {
        let mut frame_start = Vec::new();
        let mut frame = Writer::new(&mut frame_start, VERSION, Command::Send);
        frame.header(ReservedHeader::Destination.name(), &remote.address);
        if let Some(routing) = self.routing_type(remote) {
            frame.raw(ReservedHeader::DestinationType.name(), routing);
        }
        MessageWriter::for_bridge(VERSION, self.dialect(), frame_start)
    }

    /// Writes the `SUBSCRIBE` frame of an inbound bridge. It has the headers of several broker
    /// products at once, because each product ignores those of the others.
    pub(super) fn subscribe(&self, plan: &BridgeSpec, out: &mut Vec<u8>) -> Result<(), Refusal> {
        // Classic sends a Map, Object or Stream message as empty text, and Artemis sends it as
        // empty text or as part of its encoding. Both send text without a length, so a NUL
        // truncates it. No header distinguishes such a frame from a complete one, and acknowledging
        // it would destroy the message.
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
        frame.number("prefetch-count", plan.window).number("consumer-window-size", PREFETCH_BYTES);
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

    /// Returns the Artemis routing type to send, if one is needed. Without it, Artemis creates a
    /// new address as a topic, and drops the messages that are sent there.
    fn routing_type(&self, remote: &Remote) -> Option<&'static str> {
        let is_needed = self.name.contains("Artemis") || Address::is_bare(&remote.address);
        let name = |kind: Kind| if kind.is_topic() { "MULTICAST" } else { "ANYCAST" };
        remote.kind.filter(|_| is_needed).map(name)
    }
}

fn is_topic(remote: &Remote) -> bool {
    remote.kind.is_some_and(Kind::is_topic)
}

/// Returns the text of an `ERROR` frame as one line.
pub(super) fn error_text(frame: &Frame<'_>) -> String {
    let message = frame.header("message").unwrap_or_default();
    let body = String::from_utf8_lossy(frame.body());
    let mut text = match body.lines().next().unwrap_or_default() {
        "" => message.into_owned(),
        detail if detail.contains(&*message) => detail.into(),
        detail => format!("{message}: {detail}"),
    };
    text.truncate(text.floor_char_boundary(MAX_ERROR_TEXT));
    text.replace(char::is_control, " ")
}
