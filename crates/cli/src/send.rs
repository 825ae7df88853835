//! `ferrymq send`, which sends messages from its arguments, a file or standard input.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use fe2o3_amqp::Sender;
use fe2o3_amqp::link::SendError;
use fe2o3_amqp::link::delivery::DeliveryFut;
use fe2o3_amqp::types::messaging::message::DecodeIntoMessage;
use fe2o3_amqp::types::messaging::{Body, Outcome, Rejected, Target};
use fe2o3_amqp::types::primitives::LazyValue;
use ferrymq_jms::json::{self, Form};
use ferrymq_jms::{Limits, Type, Value, is_textual};
use ferrymq_message::Message;
use serde_amqp::read::SliceReader;

use crate::amqp::{self, AddressOptions};
use crate::failure::{Failure, FailureKind};
use crate::output;

const EXAMPLES: &str = r#"Examples:
  ferrymq send orders 'two tickets' --priority 9 -p colour=red -p count:int=2
  ferrymq send /topic/prices '{"fare": 7.5}' --body-type map
  ferrymq send scans --content-type application/pdf < scan.pdf
  tail -f app.log | ferrymq send logs --lines"#;

/// How many messages may be unconfirmed, and how many bytes of input are read at a time.
const MAX_UNCONFIRMED: usize = 1000;
const READ_SIZE: usize = 256 << 10;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    #[command(flatten)]
    destination: AddressOptions,
    /// One message each [default: standard input]
    #[arg(value_name = "BODY", conflicts_with_all = ["file", "lines"])]
    bodies: Vec<OsString>,
    /// Reads a file in place of standard input
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// Sends each line of the input as a message, as it comes
    #[arg(long, short)]
    lines: bool,
    /// Prints the count that was sent, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    message_options: MessageOptions,
    #[command(flatten)]
    broker: amqp::BrokerOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Message")]
struct MessageOptions {
    /// A map is given as a JSON object [default: text for arguments and lines, bytes for a whole
    /// input, or as --content-type implies]
    #[arg(long, value_name = "TYPE")]
    body_type: Option<BodyType>,
    /// A string, or with a TYPE such as boolean, int, long or double; repeatable
    #[arg(long, short, value_name = "NAME[:TYPE]=VALUE", value_parser = property)]
    property: Vec<(String, Value<'static>)>,
    /// From 0 to 9, the most urgent
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(..=9))]
    priority: u8,
    /// The message need not survive a restart of the broker
    #[arg(long)]
    transient: bool,
    /// It expires after this long, such as 10m
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    ttl: Option<Duration>,
    /// It is not delivered for this long
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    delay: Option<Duration>,
    /// The body's media type
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// JMSMessageID
    #[arg(long)]
    id: Option<String>,
    /// JMSCorrelationID
    #[arg(long, value_name = "ID")]
    correlation_id: Option<String>,
    /// Where replies go
    #[arg(long, value_name = "ADDRESS")]
    reply_to: Option<String>,
    /// JMSType
    #[arg(long, value_name = "TEXT")]
    subject: Option<String>,
    /// JMSXGroupID
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum BodyType {
    Text,
    Bytes,
    Map,
}

enum Input {
    Bodies(std::vec::IntoIter<Vec<u8>>),
    Lines(BufReader<Box<dyn Read>>),
}

/// Sends messages without waiting for each one, and collects their confirmations.
struct PipelinedSender {
    sender: Sender,
    /// The pending outcomes, each with its message's number in the input.
    unconfirmed: Vec<(u64, DeliveryFut<Result<Outcome, SendError>>)>,
    confirmed: u64,
    /// Whether the link is detached. The library never resolves the outcomes that were pending
    /// then.
    is_detached: bool,
}

pub(crate) async fn run(options: Options) -> Result<(), Failure> {
    let Options { destination, bodies, file, lines, json, message_options, broker } = options;
    let is_text =
        message_options.content_type.as_deref().map_or(lines || !bodies.is_empty(), is_textual);
    let default_type = if is_text { BodyType::Text } else { BodyType::Bytes };
    let target = Target::builder().address(&destination.address).build();
    let target = Target { capabilities: destination.capabilities()?, ..target };
    let mut client = broker.open().await?;
    let sender = Sender::builder().name("ferrymq-send").target(target);
    let sender = sender.attach(&mut client.session).await?;
    let input = Input::open(bodies, file, lines)?;

    let mut pipeline =
        PipelinedSender { sender, unconfirmed: Vec::new(), confirmed: 0, is_detached: false };
    let sent = pipeline
        .send_all(input, &message_options, message_options.body_type.unwrap_or(default_type))
        .await;
    let result = pipeline.confirm().await.and(sent);
    let confirmed = pipeline.confirmed;
    client.close().await;
    if json {
        output::line(&output::json(&serde_json::json!({ "sent": confirmed })))?;
    } else if result.is_ok() && io::stderr().is_terminal() {
        output::note(&format!("sent {} to {}", output::messages(confirmed), destination.address));
    }
    result.map_err(|failure| match confirmed {
        0 => failure,
        _ => failure.and(format!("the broker has confirmed {}", output::messages(confirmed))),
    })
}

impl PipelinedSender {
    async fn send_all(
        &mut self,
        mut input: Input,
        message_options: &MessageOptions,
        body_type: BodyType,
    ) -> Result<(), Failure> {
        for number in 1.. {
            let Some(body) = input.next(body_type, number == 1)? else { break };
            let is_blank_line = matches!(input, Input::Lines(_)) && body.trim_ascii().is_empty();
            if !(is_blank_line && body_type == BodyType::Map) {
                let invalid = |why| FailureKind::Usage.because(format!("message {number}: {why}"));
                let mut encoded = Vec::new();
                message_options
                    .apply_to(body_type.read(&body).map_err(invalid)?)
                    .encode(&mut encoded);
                let message =
                    Body::<LazyValue>::decode_message_from_reader(SliceReader::new(&encoded));
                let message = message.map_err(|error| invalid(error.to_string()))?;
                let sent = self.sender.send_batchable(message).await;
                self.is_detached =
                    matches!(sent, Err(SendError::Detached(_) | SendError::LinkStateError(_)));
                self.unconfirmed.push((number, sent?));
            }
            if self.unconfirmed.len() >= MAX_UNCONFIRMED || input.may_block() {
                self.confirm().await?;
            }
        }
        Ok(())
    }

    /// Waits for every pending outcome, and returns the first failure.
    async fn confirm(&mut self) -> Result<(), Failure> {
        let mut result = Ok(());
        for (number, outcome) in self.unconfirmed.drain(..) {
            let outcome = tokio::select! {
                biased;
                outcome = outcome => outcome,
                () = async {}, if self.is_detached => continue,
                why = self.sender.on_detach() => {
                    self.is_detached = true;
                    Err(SendError::Detached(why))
                }
            };
            let failure = match outcome {
                Ok(Outcome::Accepted(_)) => {
                    self.confirmed += 1;
                    continue;
                }
                Ok(Outcome::Rejected(Rejected { error: Some(why) })) => amqp::refusal(&why),
                Ok(_) => Failure::other("the broker did not take it; it may lead to no queue"),
                Err(error) => error.into(),
            };
            let Failure { code, reason } = failure;
            result = result.and(Err(code.because(format!("message {number}: {reason}"))));
        }
        result
    }
}

impl Input {
    fn open(bodies: Vec<OsString>, file: Option<PathBuf>, lines: bool) -> Result<Self, Failure> {
        let mut bodies: Vec<_> = bodies.into_iter().map(OsString::into_vec).collect();
        if bodies.is_empty() {
            let mut source: Box<dyn Read> = match file.filter(|path| path != "-") {
                Some(path) => Box::new(File::open(&path).map_err(|error| {
                    FailureKind::Usage.because(format!("cannot read {}: {error}", path.display()))
                })?),
                None if io::stdin().is_terminal() => {
                    output::note("reading from the terminal; end with Ctrl-D");
                    Box::new(io::stdin())
                }
                None => Box::new(io::stdin()),
            };
            if lines {
                return Ok(Self::Lines(BufReader::with_capacity(READ_SIZE, source)));
            }
            source.read_to_end(bodies.push_mut(Vec::new())).map_err(unreadable)?;
        }
        Ok(Self::Bodies(bodies.into_iter()))
    }

    /// Returns the next body. A line loses its line ending, and the first line of text also loses a
    /// byte-order mark.
    fn next(&mut self, body_type: BodyType, is_first: bool) -> Result<Option<Vec<u8>>, Failure> {
        const MARK: &[u8] = "\u{feff}".as_bytes();
        let reader = match self {
            Self::Bodies(bodies) => return Ok(bodies.next()),
            Self::Lines(reader) => reader,
        };
        let (mut line, is_text) = (Vec::new(), body_type != BodyType::Bytes);
        if reader.read_until(b'\n', &mut line).map_err(unreadable)? == 0 {
            return Ok(None);
        } else if line.pop_if(|last| *last == b'\n').is_some() && is_text {
            line.pop_if(|last| *last == b'\r');
        }
        if is_first && is_text && line.starts_with(MARK) {
            line.drain(..MARK.len());
        }
        Ok(Some(line))
    }

    fn may_block(&self) -> bool {
        matches!(self, Self::Lines(reader) if !reader.buffer().contains(&b'\n'))
    }
}

impl BodyType {
    fn read(self, body: &[u8]) -> Result<Message<'_>, String> {
        let text = || str::from_utf8(body).or(Err("it is not UTF-8; give --body-type bytes"));
        match self {
            Self::Bytes => Ok(Message::bytes(body)),
            Self::Text => Ok(Message::text(text()?)),
            Self::Map => {
                let json = text()?.trim_start_matches('\u{feff}').as_bytes();
                let value = json::read(json, Form::Plain, &Limits::default());
                let Value::Map(entries) = value.map_err(|why| why.to_string())? else {
                    return Err("a map must be a JSON object".into());
                };
                Ok(Message::map(entries.into_iter().map(|(key, value)| (key.to_string(), value))))
            }
        }
    }
}

impl MessageOptions {
    fn apply_to<'a>(&'a self, body: Message<'a>) -> Message<'a> {
        fn set<'a, T>(
            message: Message<'a>,
            value: Option<T>,
            setter: fn(Message<'a>, T) -> Message<'a>,
        ) -> Message<'a> {
            value.into_iter().fold(message, setter)
        }
        let mut message = body.persistent(!self.transient).priority(self.priority);
        message = set(message, self.ttl, Message::time_to_live);
        message = set(message, self.delay, Message::delay);
        message = set(message, self.content_type.as_deref(), Message::content_type);
        message = set(message, self.id.as_deref(), Message::id);
        message = set(message, self.correlation_id.as_deref(), Message::correlation_id);
        message = set(message, self.reply_to.as_deref(), Message::reply_to);
        message = set(message, self.subject.as_deref(), Message::subject);
        message = set(message, self.group.as_deref(), Message::group);
        self.property
            .iter()
            .fold(message, |message, (name, value)| message.property(name, value.clone()))
    }
}

fn property(text: &str) -> Result<(String, Value<'static>), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE or NAME:TYPE=VALUE")?;
    let (name, kind) = name.rsplit_once(':').unwrap_or((name, "string"));
    let unknown = || format!("{kind:?} is no type, as string, boolean, int, long and double are");
    let value = Value::from_text(Type::named(kind).ok_or_else(unknown)?, value.to_owned().into());
    Ok((name.into(), value.ok_or_else(|| format!("the value is not of the simple type {kind}"))?))
}

fn unreadable(error: io::Error) -> Failure {
    FailureKind::Usage.because(format!("cannot read the input: {error}"))
}
