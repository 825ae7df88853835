//! Whether a broker could start on a definition, and deliver a message, that another program wrote.

use ferrymq_jms::{Body, BodyType, Conversion, IncomingMessage, Limits, Message, Selector};

use crate::Definition;

/// The most that any settings allow, where more would exhaust the stack or the memory.
fn highest_limits() -> Limits {
    Limits {
        message_size: usize::MAX,
        header_size: usize::MAX,
        header_count: usize::MAX,
        selector_size: usize::MAX,
        nesting: 128,
        elements: 100_000_000,
        // A canonical name may be a little longer than its spelling.
        name_size: 8 << 10,
        ..Limits::default()
    }
}

pub(super) fn check_definition(definition: &Definition) -> Result<(), String> {
    let (topics, selector) = match definition {
        Definition::Subscription(it) | Definition::OwnedSubscription(it, _) => {
            (&it.topics[..], it.selector.as_deref())
        }
        Definition::Interest(_, it) => {
            (std::slice::from_ref(&it.topic), it.selector.as_ref().map(|(text, _)| &**text))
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

/// All who read a stored message rely on its having been validated on arrival.
pub(super) fn check_message(message: &Message) -> Result<(), String> {
    let IncomingMessage { format, encoded, headers, .. } = message.incoming();
    let found = format
        .validate(encoded.clone(), &highest_limits(), message.timestamp())
        .map_err(|refusal| format!("its bytes are not a valid message: {refusal}"))?;
    let fits = match (found.headers.body_type, headers.body_type) {
        // A dialect or a policy may choose between these two.
        (BodyType::Text, BodyType::Bytes) => true,
        (BodyType::Bytes, BodyType::Text) => {
            matches!(message.body(), Body::Text(it) if str::from_utf8(&it).is_ok())
        }
        (found, stated) => found == stated,
    };
    fits.then_some(()).ok_or_else(|| "its body is not of its body_type".into())
}
