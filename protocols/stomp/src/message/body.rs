//! Determines the JMS type of a body, and encodes and decodes structured bodies, which are those of
//! Map, Stream and Object messages.

use bytes::Bytes;
use ferrymq_jms::json::{self, Form};
use ferrymq_jms::{Body, BodyType, Condition, Limits, Message, Refusal, SERIALIZED_OBJECT, Value};

use super::classic_map;
use super::header_index::HeaderIndex;
use super::reserved::ReservedHeader;
use super::send_frame::SendFrame;
use crate::Dialect;
use crate::frame::{Frame, Writer};
use crate::values::choice;

const BODY_TYPES: [(&str, BodyType); 6] = [
    ("message", BodyType::Message),
    ("text", BodyType::Text),
    ("bytes", BodyType::Bytes),
    ("map", BodyType::Map),
    ("stream", BodyType::Stream),
    ("object", BodyType::Object),
];

const TYPED_JSON: &str = "typed-json";
const MAP_JSON: &str = "jms-map-json";
const MAP_XML: &str = "jms-map-xml";

/// Returns the value of the `body-type` header for this type.
pub(super) fn type_name(body_type: BodyType) -> &'static str {
    let named = BODY_TYPES.iter().find(|(_, kind)| *kind == body_type);
    named.expect("BODY_TYPES lists every body type").0
}

/// The text encodings of a structured body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Encoding {
    PlainJson,
    TypedJson,
    ClassicJson,
    ClassicXml,
}

impl Encoding {
    const ALL: [Self; 4] = [Self::PlainJson, Self::TypedJson, Self::ClassicJson, Self::ClassicXml];

    fn name(self) -> &'static str {
        match self {
            Self::PlainJson => "json",
            Self::TypedJson => TYPED_JSON,
            Self::ClassicJson => MAP_JSON,
            Self::ClassicXml => MAP_XML,
        }
    }
}

/// What a `transformation` header asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Transformation {
    Bytes,
    /// A `SEND` has a map in this encoding, and a subscriber wants maps in it.
    Map(Encoding),
    /// ActiveMQ converts Java objects and advisories, which this broker never deserializes. The
    /// body of a `SEND` stays as it is, and a subscriber gets maps in this encoding.
    Object(Encoding),
}

impl Transformation {
    /// Returns `None` if there is no such header. Like ActiveMQ, it also does so for an unknown one.
    fn of(index: &HeaderIndex<'_>) -> Option<Self> {
        let (json, xml) = (Encoding::ClassicJson, Encoding::ClassicXml);
        let words = [
            (MAP_JSON, Self::Map(json)),
            (MAP_XML, Self::Map(xml)),
            ("jms-json", Self::Map(json)),
            ("jms-xml", Self::Map(xml)),
            ("jms-byte", Self::Bytes),
            ("jms-object-json", Self::Object(json)),
            ("jms-object-xml", Self::Object(xml)),
            ("jms-advisory-json", Self::Object(json)),
            ("jms-advisory-xml", Self::Object(xml)),
        ];
        let parse = |name: &str, value: &str| choice(name, &words, value);
        index.parse(ReservedHeader::Transformation, parse).ok()?
    }
}

fn body_format(name: &str, value: &str) -> Result<Encoding, Refusal> {
    choice(name, &[(TYPED_JSON, Encoding::TypedJson), ("json", Encoding::PlainJson)], value)
}

/// The body encodings that a `SEND` declares or a `SUBSCRIBE` asks for. `transformation` applies to
/// maps, and `body-format` to any structured body.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BodyEncodings {
    maps: Option<Encoding>,
    any: Option<Encoding>,
}

impl BodyEncodings {
    pub(crate) fn of_subscriber(frame: &Frame<'_>) -> Result<Self, Refusal> {
        Self::of(&HeaderIndex::of(frame.head()))
    }

    fn of(index: &HeaderIndex<'_>) -> Result<Self, Refusal> {
        let maps = match Transformation::of(index) {
            Some(Transformation::Map(encoding) | Transformation::Object(encoding)) => {
                Some(encoding)
            }
            Some(Transformation::Bytes) | None => None,
        };
        Ok(Self { maps, any: index.parse(ReservedHeader::BodyFormat, body_format)? })
    }

    fn encoding(self, body_type: BodyType) -> Option<Encoding> {
        self.maps.filter(|_| body_type == BodyType::Map).or(self.any)
    }

    /// Encodes a structured body for a subscriber that asked for these encodings. Returns `None` if
    /// the body can be sent as it is stored. `send` is the stored frame, if the message arrived
    /// over STOMP.
    #[inline]
    pub(super) fn render(
        self,
        message: &Message,
        send: Option<&SendFrame<'_>>,
    ) -> Option<Rendering> {
        let body_type = message.headers().body_type;
        if matches!(body_type, BodyType::Message | BodyType::Text | BodyType::Bytes) {
            return None;
        }
        let wanted = self.encoding(body_type);
        if let Some(send) = send {
            let stored = Self::of(&send.header_index()).ok()?.encoding(body_type);
            if wanted? == stored.unwrap_or(Encoding::PlainJson) {
                return None;
            }
        }
        let wanted = wanted.unwrap_or(Encoding::PlainJson);
        let bytes = message.rendering(wanted.name(), || encode(message.body(), wanted));
        (!bytes.is_empty()).then_some(Rendering(bytes))
    }
}

/// Determines the JMS type of a `SEND`'s body, and checks that the body is valid for that type.
#[inline]
pub(super) fn classify(
    send: &SendFrame<'_>,
    index: &HeaderIndex<'_>,
    dialect: Dialect,
    limits: &Limits,
) -> Result<BodyType, Refusal> {
    let octets = send.body();
    let has_length = index.has(ReservedHeader::ContentLength);
    let may_declare = send.declares_type || index.has(ReservedHeader::Transformation);
    let body_type = match if may_declare { declared_type(index, octets, limits)? } else { None } {
        Some(declared) => declared,
        None if has_length && dialect == Dialect::ActiveMq => BodyType::Bytes,
        None if send.textual => BodyType::Text,
        None if has_length || index.has(ReservedHeader::ContentType) => BodyType::Bytes,
        None => BodyType::Text,
    };
    match body_type {
        BodyType::Map | BodyType::Stream | BodyType::Object => Ok(body_type),
        _ if index.has(ReservedHeader::BodyFormat) => {
            Err(Condition::Invalid.because("body-format needs body-type map, stream or object"))
        }
        BodyType::Message if !octets.is_empty() => {
            Err(Condition::Invalid.because("body-type is message, so the body must be empty"))
        }
        BodyType::Text if simdutf8::basic::from_utf8(octets).is_err() => Ok(BodyType::Bytes),
        _ => Ok(body_type),
    }
}

/// Returns the type that the sender's headers give the body, and checks a structured body. As in
/// ActiveMQ, a body that does not fit its `transformation` is passed on as it is.
fn declared_type(
    index: &HeaderIndex<'_>,
    octets: &[u8],
    limits: &Limits,
) -> Result<Option<BodyType>, Refusal> {
    let words = [("text", BodyType::Text), ("bytes", BodyType::Bytes)];
    let classic =
        index.parse(ReservedHeader::ClassicType, |name, value| choice(name, &words, value))?;
    let named =
        index.parse(ReservedHeader::BodyType, |name, value| choice(name, &BODY_TYPES, value))?;
    Ok(match (named, Transformation::of(index)) {
        (Some(structured @ (BodyType::Map | BodyType::Stream | BodyType::Object)), _) => {
            decode(structured, index, octets, limits)?;
            named
        }
        (Some(_), _) => named,
        (None, Some(Transformation::Bytes)) => Some(BodyType::Bytes),
        (None, Some(Transformation::Map(_))) => {
            decode(BodyType::Map, index, octets, limits).map_or(classic, |_| Some(BodyType::Map))
        }
        (None, _) => classic,
    })
}

/// Returns whether the body is an encoding of values, as opposed to text, bytes or a serialized
/// Java object.
pub(super) fn is_structured(body_type: BodyType, index: &HeaderIndex<'_>) -> bool {
    match body_type {
        BodyType::Message | BodyType::Text | BodyType::Bytes => false,
        BodyType::Map | BodyType::Stream => true,
        BodyType::Object => index.get(ReservedHeader::ContentType).is_none_or(|content_type| {
            let media_type = content_type.split(';').next().unwrap_or_default();
            !media_type.trim_ascii().eq_ignore_ascii_case(SERIALIZED_OBJECT)
        }),
    }
}

/// Decodes the body of a Map, Stream or Object message.
pub(super) fn decode<'a>(
    body_type: BodyType,
    index: &HeaderIndex<'_>,
    octets: &'a [u8],
    limits: &Limits,
) -> Result<Body<'a>, Refusal> {
    if !is_structured(body_type, index) {
        return Ok(Body::Serialized(octets.into()));
    }
    let mismatch = |refusal: Refusal| {
        let name = type_name(body_type);
        refusal.condition.because(format!("the body does not fit the type {name}: {refusal}"))
    };
    let value = match BodyEncodings::of(index)?.encoding(body_type).unwrap_or(Encoding::PlainJson) {
        Encoding::PlainJson => json::read(octets, Form::Plain, limits),
        Encoding::TypedJson => json::read(octets, Form::Typed, limits),
        Encoding::ClassicJson => classic_map::read_json(octets, limits),
        Encoding::ClassicXml => classic_map::read_xml(octets, limits),
    };
    match (body_type, value.map_err(mismatch)?) {
        (BodyType::Map, Value::Map(entries)) => Ok(Body::Map(entries)),
        (BodyType::Stream, Value::List(values)) => Ok(Body::Stream(values)),
        (BodyType::Object, value) => Ok(Body::Object(value)),
        (_, value) => Err(mismatch(
            Condition::Invalid.because(format!("its type is {}", value.kind().name())),
        )),
    }
}

/// An encoded structured body. The first byte identifies its [`Encoding`], and the body follows.
pub(super) struct Rendering(Bytes);

impl Rendering {
    pub(super) fn owner(&self) -> &Bytes {
        &self.0
    }

    pub(super) fn octets(&self) -> &[u8] {
        &self.0[1..]
    }

    /// Writes the headers that describe the encoding, so that a client can send the body back with
    /// the same headers and get the same message.
    pub(super) fn describe(&self, frame: &mut Writer<'_>, body_type: BodyType) {
        let encoding = Encoding::ALL[usize::from(self.0[0])];
        let (content_type, named_in) = match encoding {
            Encoding::PlainJson => ("application/json", None),
            Encoding::TypedJson => ("application/json", Some(ReservedHeader::BodyFormat)),
            Encoding::ClassicJson => ("application/json", Some(ReservedHeader::Transformation)),
            Encoding::ClassicXml => ("application/xml", Some(ReservedHeader::Transformation)),
        };
        frame.raw(ReservedHeader::ContentType.name(), content_type);
        frame.raw(ReservedHeader::BodyType.name(), type_name(body_type));
        if let Some(header) = named_in {
            frame.raw(header.name(), encoding.name());
        }
    }
}

/// Returns the bytes of a [`Rendering`], or no bytes if the body is not structured. If the `wanted`
/// encoding would lose part of the body, the nearest lossless one is used.
fn encode(body: Body<'_>, wanted: Encoding) -> Bytes {
    let value = match body {
        Body::Map(entries) => Value::Map(entries),
        Body::Stream(values) => Value::List(values),
        Body::Object(value) => value,
        _ => return Bytes::new(),
    };
    let typed = wanted == Encoding::TypedJson || !json::fits_plain(&value);
    let classic = match wanted {
        Encoding::ClassicJson if !typed => classic_map::to_json(&value),
        Encoding::ClassicXml if !typed => classic_map::to_xml(&value),
        _ => None,
    };
    if let Some(octets) = classic {
        return [&[wanted as u8], &*octets].concat().into();
    }
    let (encoding, form) =
        if typed { (Encoding::TypedJson, Form::Typed) } else { (Encoding::PlainJson, Form::Plain) };
    let mut bytes = vec![encoding as u8];
    json::write(&mut bytes, &value, form);
    bytes.into_boxed_slice().into()
}
