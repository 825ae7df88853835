//! Parses the headers of a `SUBSCRIBE` that set a consumer's prefetch, priority, acknowledgement
//! time-out and first message, and the settings of its queue.

use std::time::Duration;

use ferrymq_jms::{Flow, Kind, Overflow, Refusal, StartPosition, Subscribe, Target, Timestamp};

use super::request::{AckMode, is_plain_topic};
use crate::frame::Frame;
use crate::queue_arguments::{self, USE_RETENTION};
use crate::values::{count, duration, flag, invalid, number, parsed, unsupported};

/// The number of unacked messages that a subscription may hold, unless it sets its own prefetch.
const DEFAULT_PREFETCH: usize = 1000;

/// The default prefetch with `ack:auto`, where it only limits the messages that wait to be written
/// to the socket.
pub(super) const AUTO_ACK_PREFETCH: Flow = Flow::Prefetch { messages: 4096, bytes: 4 << 20 };

/// How long a queue with `auto-delete:true` and settings outlives its consumers. It needs a limit,
/// because a queue with settings is not removed for being idle.
const AUTO_DELETE_DELAY: Duration = Duration::from_secs(60);

pub(super) fn prefetch(frame: &Frame<'_>, ack_mode: AckMode) -> Result<Flow, Refusal> {
    // Zero means unlimited in RabbitMQ's header, and the smallest prefetch in the other brokers'
    // headers, where -1 means unlimited.
    let window = |name: &str, value: &str| match value.trim_ascii() {
        "-1" => Ok(usize::MAX),
        _ => count(name, value).map(|size: usize| size.max(1)),
    };
    let rabbitmq = parsed(frame, "prefetch-count", count::<usize>)?
        .map(|messages| if messages == 0 { usize::MAX } else { messages });
    let messages = parsed(frame, "activemq.prefetchSize", window)?.or(rabbitmq);
    let bytes = parsed(frame, "consumer-window-size", window)?;
    Ok(match (messages, bytes) {
        (None, None) if ack_mode == AckMode::Auto => AUTO_ACK_PREFETCH,
        (None, None) => Flow::Prefetch { messages: DEFAULT_PREFETCH, bytes: usize::MAX },
        _ => Flow::Prefetch {
            messages: messages.unwrap_or(usize::MAX),
            bytes: bytes.unwrap_or(usize::MAX),
        },
    })
}

/// Sets the priority, time-out, start and settings of `request`, which must already name its
/// subscription.
pub(super) fn apply(frame: &Frame<'_>, request: &mut Subscribe) -> Result<(), Refusal> {
    if frame.header("x-stream-filter").is_some() {
        return Err(unsupported("x-stream-filter", "use a selector"));
    }
    let priority = |name: &str, value: &str| number::<i32>(name, "a whole number", value);
    request.priority = parsed(frame, "activemq.priority", priority)?
        .or(parsed(frame, "x-priority", priority)?)
        .unwrap_or(0);
    request.ack_timeout = parsed(frame, "x-consumer-timeout", duration)?;
    if let Some(start) = start(frame, request.address.targets())? {
        (request.start, request.has_own_start) = (start, true);
    }
    request.settings = queue_arguments::read(frame)?;
    let is_queue = |target: &Target| target.destination.kind() == Kind::Queue;
    if !request.settings.is_empty()
        && request.address.targets().iter().all(is_queue)
        && flag(frame, "auto-delete")? == Some(true)
    {
        request.settings.expires_after.get_or_insert(AUTO_DELETE_DELAY);
    }
    limit_pending_messages(frame, request)
}

fn start(frame: &Frame<'_>, targets: &[Target]) -> Result<Option<StartPosition>, Refusal> {
    let is_topic = |target: &Target| target.destination.kind().is_topic();
    let is_retroactive = flag(frame, "activemq.retroactive")?.unwrap_or(false);
    match parsed(frame, "x-stream-offset", stream_offset)? {
        // A consumer of a queue would remove the messages that a reader of a stream leaves.
        Some(_) if !targets.iter().all(is_topic) => {
            Err(unsupported("x-stream-offset on a queue", USE_RETENTION))
        }
        // Every consumer of a queue begins with its oldest message.
        None if is_retroactive && targets.iter().any(is_topic) => Ok(Some(StartPosition::First)),
        start => Ok(start),
    }
}

fn stream_offset(name: &str, value: &str) -> Result<StartPosition, Refusal> {
    let refusal = || invalid(name, "first, next or timestamp=<seconds since 1970>", value);
    let offset = value.trim_ascii();
    match offset.split_once(['=', ':']).unwrap_or((offset, "")) {
        ("first" | "0", "") | ("offset", "0") => Ok(StartPosition::First),
        ("next", "") => Ok(StartPosition::Next),
        ("timestamp", seconds) => {
            let seconds: i64 = seconds.parse().map_err(|_| refusal())?;
            let time = Timestamp::from_millis(seconds.saturating_mul(1000));
            Ok(time.map_or(StartPosition::First, StartPosition::Since))
        }
        _ => Err(refusal()),
    }
}

/// Applies ActiveMQ's limit on the messages that wait for a slow subscriber. As in ActiveMQ, only a
/// limit above zero counts, and only for a non-durable subscription.
fn limit_pending_messages(frame: &Frame<'_>, request: &mut Subscribe) -> Result<(), Refusal> {
    let limit = parsed(frame, "activemq.maximumPendingMessageLimit", count::<i64>)?;
    let is_non_durable = request.address.targets().iter().all(is_plain_topic)
        && request.named.as_ref().is_none_or(|named| !named.durable);
    if let Some(limit @ 1..) = limit
        && is_non_durable
    {
        request.settings.max_messages.get_or_insert(limit.unsigned_abs());
        request.settings.overflow.get_or_insert(Overflow::DropOldest);
    }
    Ok(())
}
