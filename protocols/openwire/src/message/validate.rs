//! Validates an arriving message, and extracts the headers that routing needs.

use std::io;

use bytes::Bytes;
use ferrymq_jms::{
    BodyType, Condition, Headers, IncomingMessage, Layout, Limits, NameSet, Refusal, Timestamp,
    Value,
};
use foldhash::HashSet;

use super::{content, format};
use crate::codec::primitive::{self, Reader};
use crate::codec::{Version, WireMessage, text};

/// What is recorded about a message in its [`Layout`].
#[derive(Clone, Copy, Default)]
pub(super) struct Findings {
    /// Whether a property may have text that the two forms of UTF-8 write differently.
    pub(super) has_divergent_properties: bool,
    /// The same for the body of a map message.
    pub(super) has_divergent_map: bool,
    /// At most how many bytes a compressed body has once it is decompressed.
    pub(super) inflated_size: usize,
}

impl Findings {
    #[inline]
    pub(super) fn from_layout([properties, map, inflated_size, ..]: Layout) -> Self {
        Self {
            has_divergent_properties: properties != 0,
            has_divergent_map: map != 0,
            inflated_size: inflated_size as usize,
        }
    }

    #[inline]
    fn layout(self) -> Layout {
        let inflated_size = self.inflated_size.try_into().unwrap_or(u32::MAX);
        [
            self.has_divergent_properties.into(),
            self.has_divergent_map.into(),
            inflated_size,
            0,
            0,
            0,
        ]
    }
}

/// Validates `message`, which was decoded from `encoded`. Also returns how many bytes had to be
/// decompressed for that.
#[inline(always)]
pub(crate) fn accept(
    encoded: &Bytes,
    message: &WireMessage<'_>,
    version: Version,
    limits: &Limits,
    now: Timestamp,
) -> Result<(IncomingMessage, usize), Refusal> {
    let WireMessage { head, tail, .. } = message;
    let body_type = content::body_type(message.type_code);
    let header_size = encoded.len() - message.content.map_or(0, <[u8]>::len);
    if header_size > limits.header_size {
        let limit = limits.header_size;
        return Err(Condition::LimitExceeded.because(format!(
            "a message has {header_size} bytes of headers and properties, and the limit is {limit}"
        )));
    }
    let mut headers = Headers {
        priority: head.priority.clamp(0, Headers::MAX_PRIORITY as i8).cast_unsigned(),
        keyed: head.group_id.is_some() || tail.user_id.is_some(),
        timestamp: Timestamp::from_millis(head.timestamp),
        expires: Timestamp::from_millis(head.expiration),
        ..Headers::new(body_type, head.persistent)
    };
    let mut findings = Findings::default();
    if let Some(properties) = tail.properties {
        findings.has_divergent_properties =
            check_properties(properties, &mut headers, limits, now)?;
    }
    if tail.compressed || matches!(body_type, BodyType::Map | BodyType::Stream) {
        check_body(message, body_type, limits, &mut findings)?;
    }
    let incoming = IncomingMessage {
        format: format::of_version(version),
        encoded: encoded.clone(),
        layout: findings.layout(),
        headers,
        broker_annotations: None,
    };
    Ok((incoming, findings.inflated_size))
}

/// Returns the layout of a stored message, without reading its body.
pub(super) fn stored_layout(message: &WireMessage<'_>) -> Option<Layout> {
    let properties = message.tail.properties.unwrap_or_default();
    let findings = Findings {
        has_divergent_properties: primitive::check_map(properties, &Limits::for_stored_messages())
            .ok()?,
        has_divergent_map: content::body_type(message.type_code) == BodyType::Map,
        inflated_size: content::compressed(message)
            .map_or(0, |stream| stream.len().saturating_mul(content::MAX_EXPANSION)),
    };
    Some(findings.layout())
}

/// Applies the special properties to `headers`, and returns whether any text is divergent.
fn check_properties(
    properties: &[u8],
    headers: &mut Headers,
    limits: &Limits,
    now: Timestamp,
) -> Result<bool, Refusal> {
    let (mut reader, mut names) = (Reader::new(properties, limits), NameSet::default());
    let (count, limit) = (reader.map_size()?, limits.header_count);
    if count > limit {
        let reason = format!("a message has {count} properties, and the limit is {limit}");
        return Err(Condition::LimitExceeded.because(reason));
    }
    // A name with a NUL or a character beyond ASCII can be encoded in more than one way.
    let mut decoded_names = None::<HashSet<_>>;
    for _ in 0..count {
        let name = reader.name()?;
        let mut at_value = reader.clone();
        reader.skip()?;
        // Consumers must see the value that the broker has acted on.
        let decoded = (!name.is_ascii() || name.contains(&0)).then(|| text::decode(name));
        let is_new = match decoded {
            Some(decoded) => decoded_names.get_or_insert_default().insert(decoded),
            None => names.insert(name),
        };
        if !is_new {
            let reason = format!("the property {:?} is repeated", text::decode(name));
            return Err(Condition::Malformed.because(reason));
        }
        let value = || at_value.value().unwrap_or(Value::Null);
        match name.is_ascii() {
            true => headers.apply_property(name, value, now)?,
            false => headers.apply_property(text::decode(name).as_bytes(), value, now)?,
        }
    }
    Ok(reader.has_divergent_text)
}

/// Checks that a consumer of another protocol could be given the body.
fn check_body(
    message: &WireMessage<'_>,
    body_type: BodyType,
    limits: &Limits,
    findings: &mut Findings,
) -> Result<(), Refusal> {
    let mut inflated = Vec::new();
    if let Some(stream) = content::compressed(message) {
        findings.inflated_size = match body_type {
            BodyType::Map | BodyType::Stream => {
                content::inflate(stream, &mut inflated, limits.message_size)?
            }
            _ => content::inflate(stream, &mut io::sink(), limits.message_size)?,
        };
    }
    let plain = message.content.filter(|_| !message.tail.compressed).unwrap_or(&inflated);
    match body_type {
        BodyType::Map => findings.has_divergent_map = primitive::check_map(plain, limits)?,
        BodyType::Stream => primitive::check_stream(plain, limits)?,
        _ => {}
    }
    Ok(())
}
