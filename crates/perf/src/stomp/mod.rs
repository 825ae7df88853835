//! The load generator's STOMP 1.2 client.

mod fast_path;

use std::collections::{BTreeMap, VecDeque};

use bytes::{Buf, BytesMut};
use ferrymq_jms::{Limits, Output};
use ferrymq_stomp::frame::{Command, Decoder, Frame, HEART_BEAT, Version, Writer};

use self::fast_path::{FastParser, Message};
use super::client::{Client, KEY_PROPERTY, Plan, Status, Subscription, Target};
use super::options::{Ack, Body, KEY};
use super::payload::{FRAME_BYTES, Stamp};
use super::properties::{PropertyCheck, properties};
use super::shared::Shared;
use super::template::{Fields, Template};
use super::verifier::ReceivedMessage;
use super::{Error, Options};

const VERSION: Version = Version::V1_2;
/// The prefix of each SUBSCRIBE's receipt id. The receipt ids of sends and commits are hexadecimal
/// numbers.
const SUBSCRIBED: &str = "subscribed-";
const DISCONNECTED: &str = "goodbye";

pub(super) struct StompClient<'a> {
    decoder: Decoder,
    /// Whether the decoder has started on the frame at the front of the input.
    in_frame: bool,
    fast_parser: FastParser,
    state: ClientState<'a>,
    template: Option<Template>,
}

/// The client's protocol state. It is separate from the decoder because a frame borrows the
/// decoder.
struct ClientState<'a> {
    shared: &'a Shared,
    subscriptions: Vec<Subscription>,
    properties: PropertyCheck,
    /// The `ack` header of each subscription's latest message, or an empty string once that is
    /// acknowledged.
    unacknowledged: Vec<String>,
    /// The indexes of the subscriptions that have an entry in `unacknowledged`.
    pending_acks: Vec<usize>,
    subscribed: usize,
    /// The sizes of the transactions whose commits have no receipt yet, oldest first.
    commits: VecDeque<u64>,
    status: Status,
}

impl<'a> StompClient<'a> {
    pub(super) fn new(shared: &'a Shared, plan: Plan<'a>, output: &mut Output) -> Self {
        let options = &shared.options;
        if plan.url.websocket.is_some() {
            output.track_frame_ends();
        }
        write(output, Command::Connect, |frame| {
            frame.header("accept-version", VERSION.name()).header("host", &options.virtual_host);
            for (name, value) in &options.connect_header {
                frame.header(name, value);
            }
            // Artemis closes a connection that negotiated no heart-beats after a minute of silence.
            if options.connect_header.iter().all(|(name, _)| name != "heart-beat") {
                frame.header("heart-beat", "60000,0");
            }
            if let Some(login) = &plan.url.login {
                frame.header("login", &login.user).header("passcode", &login.password);
            }
        });

        let defaults = Limits::default();
        let message_size = options.size as usize + defaults.header_size;
        let template = Template::of(shared, &plan, encode);
        Self {
            decoder: Decoder::new(VERSION, &Limits { message_size, ..defaults }),
            in_frame: false,
            fast_parser: FastParser::new(),
            template,
            state: ClientState {
                shared,
                unacknowledged: vec![String::new(); plan.subscriptions.len()],
                subscriptions: plan.subscriptions,
                properties: PropertyCheck::new(options.properties),
                pending_acks: Vec::new(),
                subscribed: 0,
                commits: VecDeque::new(),
                status: Status::default(),
            },
        }
    }
}

impl Client for StompClient<'_> {
    fn handle_input(
        &mut self,
        input: &mut BytesMut,
        messages: &mut Vec<ReceivedMessage>,
        output: &mut Output,
    ) -> Result<(), Error> {
        let state = &mut self.state;
        loop {
            while !self.in_frame
                && let Some((message, size)) = self.fast_parser.parse_fast(input, state)
            {
                messages.push(state.accept(message, output)?);
                input.advance(size);
            }
            let frame = self.decoder.decode(input).map_err(Error::protocol)?;
            self.in_frame = frame.is_none() && !input.is_empty();
            let Some(frame) = frame else { break };
            match frame.command() {
                Command::Message => {
                    let message = state.read(&frame).ok_or(Error::Altered)?;
                    messages.push(state.accept(message, output)?);
                }
                Command::Receipt => state.handle_receipt(&frame)?,
                Command::Connected => state.handle_connected(&frame, output)?,
                Command::Error => return Err(refusal(&frame)),
                other => return Err(Error::protocol(format!("it sent {}", other.name()))),
            }
        }
        for index in state.pending_acks.drain(..) {
            acknowledge(&state.unacknowledged[index], output);
            state.unacknowledged[index].clear();
        }
        Ok(())
    }

    fn credit(&self) -> u64 {
        u64::MAX
    }

    fn send(&mut self, stamps: &[Stamp], output: &mut Output) {
        let Some(template) = &mut self.template else { return };
        let mut send = |stamp: &Stamp, first, output: &mut Output| {
            let (head, tail) = template.patch(self.state.shared, *stamp, first);
            output.frames().extend_from_slice(head);
            output.share(tail, tail);
            output.end_frame();
        };
        let Some(size) = self.state.shared.options.transaction else {
            return stamps.iter().for_each(|stamp| send(stamp, 0, output));
        };
        for transaction in stamps.chunks(size as usize) {
            let first = transaction[0].sequence;
            let digits = Template::serial(first);
            let id = str::from_utf8(&digits).expect("hexadecimal digits are valid UTF-8");
            write(output, Command::Begin, |frame| _ = frame.raw("transaction", id));
            transaction.iter().for_each(|stamp| send(stamp, first, output));
            write(output, Command::Commit, |frame| {
                _ = frame.raw("transaction", id).raw("receipt", id)
            });
            self.state.commits.push_back(transaction.len() as u64);
        }
    }

    fn heart_beat(&mut self, output: &mut Output) {
        if self.state.status.ready {
            output.frames().extend_from_slice(HEART_BEAT);
            output.end_frame();
        }
    }

    fn close(&mut self, output: &mut Output) {
        write(output, Command::Disconnect, |frame| _ = frame.header("receipt", DISCONNECTED));
    }

    fn status(&self) -> Status {
        self.state.status
    }
}

impl ClientState<'_> {
    fn handle_connected(&mut self, frame: &Frame<'_>, output: &mut Output) -> Result<(), Error> {
        if frame.header("version").as_deref() != Some(VERSION.name()) {
            return Err(Error::protocol("it did not agree on STOMP 1.2"));
        }
        for (index, subscription) in self.subscriptions.iter().enumerate() {
            let options = &self.shared.options;
            write(output, Command::Subscribe, |frame| {
                subscribe(options, index, subscription, frame)
            });
        }
        self.status.ready = self.subscriptions.is_empty();
        Ok(())
    }

    fn handle_receipt(&mut self, frame: &Frame<'_>) -> Result<(), Error> {
        let id = required(raw(frame, "receipt-id"), "receipt-id")?;
        if id.starts_with(SUBSCRIBED) {
            self.subscribed += 1;
            self.status.ready = self.subscribed >= self.subscriptions.len();
        } else if id == DISCONNECTED {
            self.status.closed = true;
        } else {
            self.status.confirmed += self.commits.pop_front().unwrap_or(1);
        }
        Ok(())
    }

    /// Checks a `MESSAGE` frame's body and properties. Returns `None` if they were altered.
    fn read<'f>(&mut self, frame: &Frame<'f>) -> Option<Message<'f>> {
        let payload = &self.shared.payload;
        let stamp = if self.shared.options.body == Body::Map {
            let map: BTreeMap<&str, &str> = serde_json::from_slice(frame.body()).ok()?;
            payload.decode_map(map.into_iter().map(|(k, v)| (k.as_bytes(), v.as_bytes())))?
        } else {
            payload.decode(frame.body())?
        };
        let head = &frame.bytes()[..frame.head().size()];
        let found = frame.headers().map(|h| (h.raw_name(), h.raw_value()));
        let intact = self.properties.recognizes(head) || self.properties.learn(head, found);
        intact.then(|| Message {
            stamp,
            subscription: raw(frame, "subscription"),
            ack: raw(frame, "ack"),
        })
    }

    #[inline]
    fn accept(
        &mut self,
        message: Message<'_>,
        output: &mut Output,
    ) -> Result<ReceivedMessage, Error> {
        let index = match self.subscriptions.len() {
            1 => Some(0),
            all => {
                required(message.subscription, "subscription")?.parse().ok().filter(|&i| i < all)
            }
        };
        let index = index.ok_or_else(|| Error::protocol("a MESSAGE is for no subscription"))?;
        match self.shared.options.ack {
            Ack::Settled => {}
            Ack::Each => acknowledge(required(message.ack, "ack")?, output),
            Ack::Batch => {
                let latest = &mut self.unacknowledged[index];
                if latest.is_empty() {
                    self.pending_acks.push(index);
                }
                required(message.ack, "ack")?.clone_into(latest);
            }
        }
        Ok(ReceivedMessage { subscription: self.subscriptions[index].number, stamp: message.stamp })
    }
}

/// Writes a frame that has no body.
#[inline]
fn write(output: &mut Output, command: Command, headers: impl FnOnce(&mut Writer<'_>)) {
    let mut frame = Writer::new(output.frames(), VERSION, command);
    headers(&mut frame);
    frame.end();
    output.end_frame();
}

fn encode(shared: &Shared, target: Target<'_>, fields: Fields<'_>) -> Vec<u8> {
    let options = &shared.options;
    let delay = options.delay.map(|delay| delay.as_millis().to_string());
    let period = options.period.map(|period| period.as_millis().to_string());
    let repeat = options.repeat.map(|repeat| repeat.to_string());
    let transacted = options.transaction.is_some();
    let (text, map) = (options.body == Body::Text, options.body == Body::Map);
    let optional = [
        ("content-type", text.then_some("text/plain")),
        ("body-type", map.then_some("map")),
        ("transaction", transacted.then_some(fields.transaction)),
        ("receipt", (target.confirmed && !transacted).then_some(fields.serial)),
        ("reply-to", target.reply_to),
        ("correlation-id", options.reply_to.as_ref().map(|_| fields.serial)),
        ("JMSXGroupID", options.groups.then_some(fields.key)),
        ("AMQ_SCHEDULED_DELAY", delay.as_deref()),
        ("AMQ_SCHEDULED_PERIOD", period.as_deref()),
        ("AMQ_SCHEDULED_REPEAT", repeat.as_deref()),
        (KEY_PROPERTY, options.selector.as_ref().map(|_| fields.key)),
    ];
    let mut bytes = Vec::new();
    let mut frame = Writer::new(&mut bytes, VERSION, Command::Send);
    frame.header("destination", &target.address.replace(KEY, fields.key));
    frame.display("persistent", options.persistent);
    for (name, value) in optional.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        frame.header(name, value);
    }
    for (name, value) in options.send_header.iter().chain(&properties(options.properties)) {
        frame.header(name, value);
    }
    match options.body {
        Body::Bytes => frame.sized_body(fields.body),
        // ActiveMQ treats a body with a `content-length` as bytes, so a text body has none.
        Body::Text => frame.body(fields.body),
        Body::Map => {
            let map: BTreeMap<_, _> = shared.payload.entries(fields.text()).collect();
            frame.sized_body(
                &serde_json::to_vec(&map).expect("a map with string keys serializes as JSON"),
            );
        }
    }
    bytes
}

fn subscribe(options: &Options, index: usize, subscription: &Subscription, frame: &mut Writer<'_>) {
    let mode = match options.ack {
        Ack::Settled => "auto",
        Ack::Batch => "client",
        Ack::Each => "client-individual",
    };
    frame.number("id", index).header("destination", &subscription.address).header("ack", mode);
    frame.display("receipt", format_args!("{SUBSCRIBED}{index}"));
    if let Some(selector) = &subscription.selector {
        frame.header("selector", selector);
    }
    // The user's headers come before the defaults, because the first of a repeated header takes
    // effect.
    for (name, value) in &options.subscribe_header {
        frame.header(name, value);
    }
    // RabbitMQ and ActiveMQ Classic each have their own header for these two features.
    if options.priorities {
        frame.number("x-priority", subscription.number);
        frame.number("activemq.priority", subscription.number);
    }
    if options.replay {
        frame.header("x-stream-offset", "first").header("activemq.retroactive", "true");
    }
    // These limits are sent only when messages are acknowledged. Otherwise Artemis would stop
    // delivering once its consumer window was used up.
    if options.ack != Ack::Settled {
        let bytes = u64::from(options.prefetch) * (u64::from(options.size) + FRAME_BYTES);
        frame.number("prefetch-count", options.prefetch);
        frame.number("activemq.prefetchSize", options.prefetch);
        frame.number("consumer-window-size", bytes.min(i32::MAX as u64));
    }
}

fn acknowledge(raw_id: &str, output: &mut Output) {
    write(output, Command::Ack, |frame| _ = frame.raw("id", raw_id));
}

/// Returns a header's value as it was sent, without decoding its escapes.
fn raw<'a>(frame: &Frame<'a>, name: &str) -> Option<&'a str> {
    frame.headers().find(|header| header.raw_name() == name.as_bytes())?.raw_text()
}

#[inline]
fn required<'a>(value: Option<&'a str>, name: &str) -> Result<&'a str, Error> {
    value.ok_or_else(|| Error::protocol(format!("a frame lacks its {name} header")))
}

fn refusal(frame: &Frame<'_>) -> Error {
    let message = frame.header("message").unwrap_or_default();
    let body = String::from_utf8_lossy(frame.body());
    // Only the first line of the body is used, because the rest may be a stack trace.
    match body.lines().next().filter(|detail| !detail.contains(&*message) || message.is_empty()) {
        Some(detail) => Error::Refused(format!("{message} {detail}")),
        None => Error::Refused(message.into_owned()),
    }
}
