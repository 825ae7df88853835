//! Reads and writes maps in the XML and JSON forms of ActiveMQ Classic's `transformation` header:
//!
//! ```text
//! <map><entry><string>n</string><int>7</int></entry></map>
//! {"map":{"entry":[{"string":"n","int":7},{"string":["k","v"]}]}}
//! ```

use std::borrow::Cow;
use std::fmt::{Display, Write};

use ferrymq_jms::json::{self, Form};
use ferrymq_jms::{Condition, Limits, Refusal, Type, Value};
use quick_xml::Reader;
use quick_xml::escape::{partial_escape, resolve_xml_entity};
use quick_xml::events::Event;

type Entry<'a> = (Value<'a>, Value<'a>);

const STRING: &str = "string";

/// Each element name, with the types that are written under it. It is read as the first of them.
const TAGS: [(&str, &[Type]); 11] = [
    (STRING, &[Type::String, Type::Symbol, Type::Uuid]),
    ("boolean", &[Type::Boolean]),
    ("byte", &[Type::Byte]),
    ("short", &[Type::Short, Type::Ubyte]),
    ("int", &[Type::Int, Type::Ushort]),
    ("long", &[Type::Long, Type::Uint, Type::Ulong, Type::Timestamp]),
    ("float", &[Type::Float]),
    ("double", &[Type::Double]),
    ("char", &[Type::Char]),
    ("byte-array", &[Type::Binary]),
    ("null", &[Type::Null]),
];

fn refusal(reason: impl Display) -> Refusal {
    Condition::Invalid.because(reason.to_string())
}

fn read_value(tag: &str, mut text: String) -> Result<Value<'static>, Refusal> {
    let known = TAGS.iter().find(|(name, _)| *name == tag);
    let kind = known.ok_or_else(|| refusal(format_args!("{tag:?} is not a JMS type")))?.1[0];
    // Java inserts line breaks into base64.
    if !matches!(kind, Type::String | Type::Char) {
        text.retain(|character| !character.is_ascii_whitespace());
    }
    Value::from_text(kind, text.into()).ok_or_else(|| refusal(format_args!("a bad {tag}")))
}

fn entry(parts: Vec<Value<'_>>) -> Result<Entry<'_>, Refusal> {
    match <[_; 2]>::try_from(parts) {
        // The key may come second, because a JSON library may have sorted the members.
        Ok([key @ Value::String(_), value] | [value, key @ Value::String(_)]) => Ok((key, value)),
        _ => Err(refusal("an entry is a string and one value")),
    }
}

fn map(entries: Vec<Entry<'_>>) -> Result<Value<'_>, Refusal> {
    if let Some(key) = json::repeated_key(&entries, Form::Plain) {
        return Err(refusal(format_args!("the key {key:?} is repeated")));
    }
    Ok(Value::Map(entries))
}

/// Reads Classic's JSON form. Any other JSON is read as plain JSON, which some clients send with
/// the same `transformation`.
pub(super) fn read_json<'a>(octets: &'a [u8], limits: &Limits) -> Result<Value<'a>, Refusal> {
    let value = json::read(octets, Form::Plain, limits)?;
    let entries = match sole_member(&value, "map").map(one_or_many) {
        Some([Value::String(empty)]) if empty.is_empty() => Some(&[][..]),
        Some([content]) => sole_member(content, "entry").map(one_or_many),
        _ => None,
    };
    match entries {
        Some(entries) => map(entries.iter().map(read_json_entry).collect::<Result<_, _>>()?),
        None => Ok(value),
    }
}

fn sole_member<'v, 'a>(object: &'v Value<'a>, name: &str) -> Option<&'v Value<'a>> {
    match object {
        Value::Map(members) if members.len() == 1 && members[0].0.as_str() == Some(name) => {
            Some(&members[0].1)
        }
        _ => None,
    }
}

/// Returns the elements of an array, or a single value as one element. Classic derives its JSON
/// from XML, and makes an array only of a repeated element.
fn one_or_many<'v, 'a>(value: &'v Value<'a>) -> &'v [Value<'a>] {
    match value {
        Value::List(values) => values,
        one => std::slice::from_ref(one),
    }
}

fn read_json_entry(object: &Value<'_>) -> Result<Entry<'static>, Refusal> {
    let mut parts = Vec::new();
    if let Value::Map(members) = object {
        for (tag, values) in members {
            for value in one_or_many(values) {
                if matches!(value, Value::List(_) | Value::Map(_)) {
                    return Err(refusal("a JMS map holds no map or list"));
                }
                parts.push(read_value(tag.as_str().unwrap_or_default(), value.to_string())?);
            }
        }
    }
    entry(parts)
}

pub(super) fn read_xml(octets: &[u8], limits: &Limits) -> Result<Value<'static>, Refusal> {
    let mut reader = Reader::from_str(str::from_utf8(octets).map_err(refusal)?);
    reader.config_mut().expand_empty_elements = true;
    let mut xml = Xml(reader);
    let malformed = || refusal("the XML is not one <map> of <entry> elements");
    xml.next_child()?.filter(|tag| tag == "map").ok_or_else(malformed)?;
    let mut entries = Vec::new();
    while let Some(tag) = xml.next_child()? {
        if tag != "entry" {
            return Err(malformed());
        } else if 2 * (entries.len() + 1) > limits.elements {
            let reason = format!("it passes the limit of {} (elements)", limits.elements);
            return Err(Condition::LimitExceeded.because(reason));
        }
        let mut parts = Vec::new();
        while parts.len() <= 2
            && let Some(tag) = xml.next_child()?
        {
            parts.push(read_value(&tag, xml.text()?)?);
        }
        entries.push(entry(parts)?);
    }
    match xml.next_markup()? {
        Event::Eof => map(entries),
        _ => Err(malformed()),
    }
}

struct Xml<'a>(Reader<&'a [u8]>);

impl<'a> Xml<'a> {
    fn next_markup(&mut self) -> Result<Event<'a>, Refusal> {
        loop {
            match self.0.read_event().map_err(refusal)? {
                Event::Decl(_) | Event::Comment(_) => {}
                Event::Text(space) if space.trim_ascii().is_empty() => {}
                event => return Ok(event),
            }
        }
    }

    /// Enters the next child element and returns its name. If there is none, leaves the current
    /// element and returns `None`.
    fn next_child(&mut self) -> Result<Option<String>, Refusal> {
        match self.next_markup()? {
            Event::Start(element) => Ok(Some(element.name().into_inner().to_owned())),
            Event::End(_) => Ok(None),
            _ => Err(self.unexpected("an element")),
        }
    }

    /// Reads the text up to the end of the current element, which must have no child elements.
    fn text(&mut self) -> Result<String, Refusal> {
        let mut text = String::new();
        loop {
            match self.0.read_event().map_err(refusal)? {
                Event::Text(piece) => text.push_str(&piece.xml10_content()),
                Event::CData(piece) => text.push_str(&piece.xml10_content()),
                Event::GeneralRef(name) => match name.resolve_char_ref().map_err(refusal)? {
                    Some(character) => text.push(character),
                    None => text.push_str(
                        resolve_xml_entity(&name).ok_or_else(|| self.unexpected("text"))?,
                    ),
                },
                Event::Comment(_) => {}
                Event::End(_) => return Ok(text),
                _ => return Err(self.unexpected("text")),
            }
        }
    }

    fn unexpected(&self, expected: &str) -> Refusal {
        refusal(format_args!("expected {expected} before byte {}", self.0.buffer_position()))
    }
}

/// Returns the key, element name and value of each entry, or `None` if a JMS map cannot hold them
/// all.
fn tagged<'v, 'a>(map: &'v Value<'a>) -> Option<Vec<(&'v str, &'static str, &'v Value<'a>)>> {
    let Value::Map(entries) = map else { return None };
    let tag = |value: &Value<'_>| match value {
        Value::Ulong(_) if value.as_i64().is_none() => None,
        _ => TAGS.iter().find(|(_, kinds)| kinds.contains(&value.kind())).map(|(tag, _)| *tag),
    };
    entries.iter().map(|(key, value)| Some((key.as_str()?, tag(value)?, value))).collect()
}

/// Encodes a map in Classic's JSON form. Returns `None` if a JMS map cannot hold its entries.
pub(super) fn to_json(map: &Value<'_>) -> Option<Vec<u8>> {
    let string = |text| Value::String(Cow::Borrowed(text));
    let object = |name, value| Value::Map(vec![(string(name), value)]);
    let entries = tagged(map)?.into_iter().map(|(key, tag, value)| match tag {
        STRING => object(STRING, Value::List(vec![string(key), value.clone()])),
        _ => Value::Map(vec![(string(STRING), string(key)), (string(tag), value.clone())]),
    });
    let shape = object("map", object("entry", Value::List(entries.collect())));
    let mut octets = Vec::new();
    json::write(&mut octets, &shape, Form::Plain);
    Some(octets)
}

/// Encodes a map in Classic's XML form. Returns `None` if a JMS map cannot hold its entries, or if
/// it contains a character that XML forbids.
pub(super) fn to_xml(map: &Value<'_>) -> Option<Vec<u8>> {
    let mut xml = String::from("<map>");
    for (key, tag, value) in tagged(map)? {
        let (key, text) = (partial_escape(key), partial_escape(value.to_string()));
        write!(xml, "<entry><string>{key}</string><{tag}>{text}</{tag}></entry>").ok()?;
    }
    xml.push_str("</map>");
    let forbidden = |c| matches!(c, '\0'..='\x08' | '\x0b'..='\x1f' | '\u{fffe}' | '\u{ffff}');
    (!xml.contains(forbidden)).then(|| xml.into_bytes())
}
