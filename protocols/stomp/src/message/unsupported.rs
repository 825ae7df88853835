//! The headers of other brokers that are refused on `SUBSCRIBE` and `SEND`.

use ferrymq_jms::{Condition, Refusal};

use crate::frame::Header;

/// Each unsupported header, with advice for the error. Ignoring one of them would lose messages,
/// keep messages that should be dropped, or send them somewhere that the client does not expect.
const UNSUPPORTED: [(&str, &str); 13] = [
    ("x-dead-letter-exchange", "dead letters go to the queue DLQ.<name>"),
    ("x-dead-letter-routing-key", "dead letters go to the queue DLQ.<name>"),
    ("x-message-ttl", "set default_ttl in a policy"),
    ("x-max-length", "set max_messages in a policy"),
    ("x-max-length-bytes", "set max_bytes in a policy"),
    ("x-overflow", "past a policy's max_messages or max_bytes, a send is always refused"),
    ("x-expires", "only an empty queue is removed, after a policy's idle_timeout"),
    ("x-max-age", "a consumed message is not kept; for others, set default_ttl in a policy"),
    ("activemq.maximumPendingMessageLimit", "to drop old messages, set default_ttl in a policy"),
    ("activemq.priority", "consumers take turns; for a standby, use activemq.exclusive"),
    ("x-priority", "consumers take turns; for a standby, use activemq.exclusive"),
    ("x-stream-offset", "a consumed message is not kept"),
    ("x-stream-filter", "use a selector"),
];

/// Refuses a header that asks for an unsupported feature of a queue or consumer.
pub(crate) fn check(header: &Header<'_>) -> Result<(), Refusal> {
    match UNSUPPORTED.iter().find(|(name, _)| *name == header.raw_name()) {
        Some((name, reason)) => Err(refusal(name, reason)),
        None if header.raw_name() == "x-queue-type" && header.value() == "stream" => {
            Err(refusal("x-queue-type:stream", "use a topic"))
        }
        None => Ok(()),
    }
}

/// Refuses RabbitMQ's queue arguments on a `SEND`, where RabbitMQ uses them to declare the queue.
/// They all begin with `x`. `x-priority` is allowed: it is a consumer argument, and on a message it
/// is a common property.
#[inline]
pub(super) fn check_property(header: &Header<'_>) -> Result<(), Refusal> {
    let name = header.raw_name();
    if name.starts_with('x') && name != "x-priority" { check(header) } else { Ok(()) }
}

#[cold]
pub(crate) fn refusal(what: &str, reason: &str) -> Refusal {
    Condition::Unsupported.because(format!("{what} is not supported: {reason}"))
}
