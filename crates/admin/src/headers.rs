//! Validates the headers of a message that is sent over HTTP.
//!
//! STOMP silently drops a repeated header, and a header that the broker writes itself. Over HTTP,
//! each header that the sender gave either reaches the message or is refused.

use foldhash::HashMap;

use crate::error::Error;

const PROPERTY_TYPES: &str = "property-types";

/// Returns the headers to write in the `SEND` frame.
pub(crate) fn for_frame(given: Vec<(String, String)>) -> Result<Vec<(String, String)>, Error> {
    let (mut headers, mut types) = (Vec::new(), Vec::new());
    for (name, value) in given {
        check(&name, &value).map_err(Error::bad_request)?;
        match name.as_str() {
            PROPERTY_TYPES => types.push(value),
            // These headers have no meaning on a send, so they are treated as properties.
            "ack" | "subscription" => headers.push((format!("property.{name}"), value)),
            _ => headers.push((name, value)),
        }
    }
    if let Some(name) = conflict(headers.iter().map(|(name, value)| (&**name, &**value))) {
        return Err(Error::bad_request(format!("the header {name:?} is given two values")));
    }
    if !types.is_empty() {
        let types = types.join(",");
        let pairs = types.split(',').filter_map(|pair| pair.rsplit_once('='));
        if let Some(name) = conflict(pairs.map(|(name, kind)| (name.trim(), kind.trim()))) {
            return Err(Error::bad_request(format!("the property {name:?} is given two types")));
        }
        headers.push((PROPERTY_TYPES.into(), types));
    }
    Ok(headers)
}

/// Returns the reason if this header cannot be set over HTTP.
fn check(name: &str, value: &str) -> Result<(), String> {
    let as_property = || format!("for a property of that name, write property.{name}");
    Err(match name {
        "" => "a header has no name".into(),
        _ if name.contains('\0') || value.contains('\0') => {
            format!("the header {name:?} has a NUL")
        }
        // These headers are determined by the request, or need a STOMP connection.
        "destination" | "destination-type" | "content-length" | "receipt" | "transaction" => {
            format!("{name} cannot be set over HTTP; {}", as_property())
        }
        "message-id" => {
            format!(
                "the broker sets {name}: give your own id as amqp-message-id; {}",
                as_property()
            )
        }
        "redelivered" | "JMSXDeliveryCount" => format!("the broker sets {name}; {}", as_property()),
        "reply-to" if value.starts_with("/temp-") => {
            "a temporary reply-to needs a connection; name a queue".into()
        }
        _ => return Ok(()),
    })
}

/// Returns the first name that is paired with two different values.
fn conflict<'a>(mut pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Option<&'a str> {
    let mut values = HashMap::default();
    pairs.find(|(name, value)| *values.entry(*name).or_insert(*value) != *value).map(|pair| pair.0)
}
