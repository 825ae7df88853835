//! Validates imported definitions and messages, so that a broker can start on them and deliver
//! them.

use ferrymq_jms::{Body, BodyType, Conversion, IncomingMessage, Limits, Message, Selector, Xid};

use crate::{Definition, SettingsRecord};

/// Returns the highest limits that any settings allow. Higher ones could exhaust the stack or
/// memory.
fn highest_limits() -> Limits {
    Limits {
        message_size: usize::MAX,
        header_size: usize::MAX,
        header_count: usize::MAX,
        selector_size: usize::MAX,
        nesting: 128,
        elements: 100_000_000,
        // A canonical name may be a little longer than the name that the client wrote.
        name_size: 8 << 10,
        ..Limits::default()
    }
}

pub(super) fn check_definition(definition: &Definition) -> Result<(), String> {
    let (topics, selector) = match definition {
        Definition::Subscription(record) | Definition::OwnedSubscription(record, _) => {
            (&record.topics[..], record.selector.as_deref())
        }
        Definition::Interest(_, interest) => (
            std::slice::from_ref(&interest.topic),
            interest.selector.as_ref().map(|(text, _)| &**text),
        ),
        Definition::Branch(record) => {
            return record.xid.parse::<Xid>().map(drop).map_err(|refusal| refusal.reason);
        }
        _ => return Ok(()),
    };
    let limits = highest_limits();
    if topics.is_empty() || topics.iter().any(|topic| topic.len() > limits.name_size) {
        return Err("it has no topic, or one whose name is too long".into());
    }
    let parsed = Selector::parse(selector.unwrap_or_default(), Conversion::Untyped, &limits);
    parsed.map(drop).map_err(|refusal| refusal.reason)
}

pub(super) fn check_settings(record: Option<&SettingsRecord>) -> Result<(), String> {
    let settings = record.map(SettingsRecord::current).unwrap_or_default();
    let name = settings.dead_letter_queue.as_ref().map_or("", |queue| queue.name());
    if name.len() > highest_limits().name_size {
        return Err("the name of its dead-letter queue is too long".into());
    }
    settings.validate().map_err(|refusal| refusal.reason)
}

/// Validates a message as if a client had sent it. All code that reads a stored message relies on
/// that validation.
pub(super) fn check_message(message: &Message) -> Result<(), String> {
    let IncomingMessage { format, encoded, headers, .. } = message.incoming();
    let found = format
        .validate(encoded.clone(), &highest_limits(), message.timestamp())
        .map_err(|refusal| format!("its bytes are not a valid message: {refusal}"))?;
    let fits = match (found.headers.body_type, headers.body_type) {
        // A STOMP dialect or a policy may choose between a text body and a bytes body.
        (BodyType::Text, BodyType::Bytes) => true,
        (BodyType::Bytes, BodyType::Text) => {
            matches!(message.body(), Body::Text(text) if str::from_utf8(&text).is_ok())
        }
        (found, stated) => found == stated,
    };
    fits.then_some(()).ok_or_else(|| "its body is not of its body_type".into())
}
