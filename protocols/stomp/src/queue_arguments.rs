//! Reads RabbitMQ's queue arguments, with which a `SUBSCRIBE` or `SEND` declares its queue.

use std::borrow::Cow;
use std::num::NonZeroU16;

use ferrymq_jms::{Condition, Destination, Overflow, QueueSettings, Refusal};

use crate::frame::Frame;
use crate::values::{self, boolean, choice, count, duration, is_blank, unsupported};

const DEAD_LETTER_EXCHANGE: &str = "x-dead-letter-exchange";
const DEAD_LETTER_KEY: &str = "x-dead-letter-routing-key";
const DELIVERY_LIMIT: &str = "x-delivery-limit";
const EXPIRES: &str = "x-expires";
const MAX_AGE: &str = "x-max-age";
const MAX_LENGTH: &str = "x-max-length";
const MAX_LENGTH_BYTES: &str = "x-max-length-bytes";
const MESSAGE_TTL: &str = "x-message-ttl";
const OVERFLOW: &str = "x-overflow";
const QUEUE_TYPE: &str = "x-queue-type";
const SINGLE_ACTIVE_CONSUMER: &str = "x-single-active-consumer";

/// The arguments that affect delivery. `x-max-priority` does not, because every queue has
/// priorities.
const NAMES: [&str; 11] = [
    DEAD_LETTER_EXCHANGE,
    DEAD_LETTER_KEY,
    DELIVERY_LIMIT,
    EXPIRES,
    MAX_AGE,
    MAX_LENGTH,
    MAX_LENGTH_BYTES,
    MESSAGE_TTL,
    OVERFLOW,
    QUEUE_TYPE,
    SINGLE_ACTIVE_CONSUMER,
];

/// The advice for a client that asks for a RabbitMQ stream.
pub(crate) const USE_RETENTION: &str = "use a topic whose policy retains its messages";

/// Returns whether a header with this name is a queue argument.
#[inline]
pub(crate) fn is_argument(name: &[u8]) -> bool {
    name.starts_with(b"x-") && NAMES.iter().any(|argument| argument.as_bytes() == name)
}

/// The further arguments with which RabbitMQ declares a queue.
const IGNORED_NAMES: [&str; 3] =
    ["x-max-priority", "x-stream-filter-size-bytes", "x-stream-max-segment-size-bytes"];

/// Returns whether any broker may declare a queue with a header of this name.
pub(crate) fn may_declare(name: &[u8]) -> bool {
    is_argument(name) || IGNORED_NAMES.iter().any(|argument| argument.as_bytes() == name)
}

/// The names and values of a frame's queue arguments, in order.
struct Arguments<'a>(Vec<(&'a [u8], Cow<'a, str>)>);

impl Arguments<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(given, _)| *given == name.as_bytes()).map(|(_, value)| &**value)
    }

    fn parse<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str, &str) -> Result<T, Refusal>,
    ) -> Result<Option<T>, Refusal> {
        values::optional(name, self.get(name).map(Cow::from), parse)
    }
}

/// Returns the settings that the queue arguments of `frame` ask for.
pub(crate) fn read(frame: &Frame<'_>) -> Result<QueueSettings, Refusal> {
    let headers = frame.headers().filter(|header| is_argument(header.raw_name()));
    settings(Arguments(headers.map(|header| (header.raw_name(), header.value())).collect()))
}

/// Returns the settings that the queue arguments among the `headers` of a `SEND` ask for.
pub fn read_queue_arguments(headers: &[(String, String)]) -> Result<QueueSettings, Refusal> {
    let pairs = headers.iter().map(|(name, value)| (name.as_bytes(), Cow::from(value)));
    settings(Arguments(pairs.filter(|(name, _)| is_argument(name)).collect()))
}

fn settings(arguments: Arguments<'_>) -> Result<QueueSettings, Refusal> {
    if arguments.get(QUEUE_TYPE).is_some_and(|kind| kind.trim_ascii() == "stream") {
        return Err(unsupported("x-queue-type:stream", USE_RETENTION));
    } else if arguments.get(MAX_AGE).is_some_and(|age| !is_blank(age)) {
        return Err(unsupported(MAX_AGE, USE_RETENTION));
    }
    Ok(QueueSettings {
        max_messages: arguments.parse(MAX_LENGTH, count)?,
        max_bytes: arguments.parse(MAX_LENGTH_BYTES, count)?,
        overflow: arguments.parse(OVERFLOW, overflow)?,
        message_ttl: arguments.parse(MESSAGE_TTL, duration)?,
        expires_after: arguments.parse(EXPIRES, duration)?,
        dead_letter_queue: dead_letter_queue(&arguments)?,
        max_failures: arguments.parse(DELIVERY_LIMIT, max_failures)?,
        single_active_consumer: arguments.parse(SINGLE_ACTIVE_CONSUMER, boolean)?,
        ..QueueSettings::default()
    })
}

fn overflow(name: &str, value: &str) -> Result<Overflow, Refusal> {
    let words = [("drop-head", Overflow::DropOldest), ("reject-publish", Overflow::Refuse)];
    choice(name, &words, value)
}

/// Parses `x-delivery-limit`, which counts the redeliveries, so one more delivery may fail. A
/// negative limit means none.
fn max_failures(name: &str, value: &str) -> Result<NonZeroU16, Refusal> {
    let redeliveries = u16::try_from(count::<i64>(name, value)?).unwrap_or(u16::MAX);
    Ok(NonZeroU16::MIN.saturating_add(redeliveries))
}

/// Returns the queue that the dead-letter arguments route to. Only the default exchange, whose
/// routing keys are the names of queues, says which queue that is.
fn dead_letter_queue(arguments: &Arguments<'_>) -> Result<Option<Destination>, Refusal> {
    let exchange = arguments.get(DEAD_LETTER_EXCHANGE).map(str::trim_ascii);
    let key = arguments.get(DEAD_LETTER_KEY).map(str::trim_ascii).filter(|key| !key.is_empty());
    match (exchange, key) {
        (None, None) => Ok(None),
        (None | Some("" | "amq.default"), Some(key)) => {
            // A library derives a key such as `DLQ.a.*` from a wildcard subscription. No queue has
            // that name, and a consumer of it gets the dead letters from their default queues.
            let queue = QueueSettings::dead_letter_queue_named(key);
            Ok((!(queue.is_pattern() && queue.holds_dead_letters())).then_some(queue))
        }
        (Some(_), _) => Err(Condition::Unsupported.because(format!(
            "{DEAD_LETTER_EXCHANGE} must be empty and {DEAD_LETTER_KEY} must name a queue, \
             because exchanges have no bindings to queues"
        ))),
    }
}
