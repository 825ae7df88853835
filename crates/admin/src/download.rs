//! Names the file that a browser saves a message's body in.

use ferrymq_jms::{BodyType, Message};

/// The extension for each media type that has one. The list has no type that a system would run or
/// open in a browser, because the sender chooses the type.
const EXTENSIONS: [(&str, &str); 7] = [
    ("application/json", "json"),
    ("application/pdf", "pdf"),
    ("application/zip", "zip"),
    ("application/gzip", "gz"),
    ("image/png", "png"),
    ("image/jpeg", "jpg"),
    ("text/plain", "txt"),
];

/// The number of characters of the destination's name that a file name has at most.
const MAX_NAME_CHARS: usize = 80;

/// Returns a name such as `orders-ferrymq-17-4.json`. It has only characters that are safe in a
/// header and in every file system.
pub(crate) fn file_name(message: &Message) -> String {
    let (metadata, fields) = (message.metadata(), message.fields());
    let is_safe = |character: char| character.is_ascii_alphanumeric() || ".-".contains(character);
    let name = metadata.destination.name().trim_start_matches(['.', '-']).chars();
    let name: String =
        name.take(MAX_NAME_CHARS).map(|c| if is_safe(c) { c } else { '_' }).collect();
    let media_type =
        fields.content_type.as_deref().and_then(|text| text.split(';').next()).map(str::trim);
    let known = EXTENSIONS
        .into_iter()
        .find(|(known, _)| media_type.is_some_and(|given| given.eq_ignore_ascii_case(known)));
    let extension = match (fields.content_encoding.as_deref(), known, message.headers().body_type) {
        (Some("gzip"), _, BodyType::Bytes) => "gz",
        (_, Some((_, extension)), _) => extension,
        (_, _, BodyType::Map | BodyType::Stream) => "json",
        (_, _, BodyType::Text | BodyType::Message) => "txt",
        (_, _, BodyType::Bytes | BodyType::Object) => "bin",
    };
    format!("{name}-{}.{extension}", metadata.id.to_string().trim_start_matches("ID:"))
}
