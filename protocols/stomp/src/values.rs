//! Strict parsers for header values. Each error names the header.

use std::borrow::Cow;
use std::str::FromStr;

use ferrymq_jms::{Condition, Kind, Refusal};

use crate::frame::Frame;

/// Shortens a client's text to the length that an error may quote.
pub(crate) fn quoted(text: &str) -> &str {
    &text[..text.floor_char_boundary(100)]
}

#[cold]
pub(crate) fn invalid(name: &str, expected: &str, value: &str) -> Refusal {
    let value = quoted(value);
    Condition::Invalid.because(format!("{name} must be {expected}, not {value:?}"))
}

#[cold]
pub(crate) fn missing(frame: &Frame<'_>, name: &str) -> Refusal {
    Condition::Malformed.because(format!("{} needs the header {name}", frame.command().name()))
}

pub(crate) fn required<'a>(frame: &Frame<'a>, name: &str) -> Result<Cow<'a, str>, Refusal> {
    frame.header(name).ok_or_else(|| missing(frame, name))
}

#[inline]
pub(crate) fn number<T: FromStr>(name: &str, expected: &str, value: &str) -> Result<T, Refusal> {
    value.trim_ascii().parse().map_err(|_| invalid(name, expected, value))
}

/// Returns the value that is paired with the word that `value` matches, ignoring case.
#[inline]
pub(crate) fn choice<T: Copy>(name: &str, words: &[(&str, T)], value: &str) -> Result<T, Refusal> {
    match words.iter().find(|(word, _)| word.eq_ignore_ascii_case(value.trim_ascii())) {
        Some((_, meaning)) => Ok(*meaning),
        None => {
            let words: Vec<_> = words.iter().map(|(word, _)| *word).collect();
            Err(invalid(name, &words.join(" or "), value))
        }
    }
}

#[inline]
pub(crate) fn boolean(name: &str, value: &str) -> Result<bool, Refusal> {
    value.parse().or_else(|_| choice(name, &[("true", true), ("false", false)], value))
}

/// Parses a boolean header. Returns `None` if the frame does not have it.
pub(crate) fn flag(frame: &Frame<'_>, name: &str) -> Result<Option<bool>, Refusal> {
    frame.header(name).map(|value| boolean(name, &value)).transpose()
}

/// Parses an Artemis routing type, which says whether a name without a prefix is a queue or a
/// topic.
pub(crate) fn routing_type(name: &str, value: &str) -> Result<Kind, Refusal> {
    choice(name, &[("ANYCAST", Kind::Queue), ("MULTICAST", Kind::Topic)], value)
}

/// Parses the value of `JMSXGroupSeq`.
pub(crate) fn group_sequence(name: &str, value: &str) -> Result<i32, Refusal> {
    number(name, "a whole number of 32 bits", value)
}

/// Copies a name that the connection will keep, and refuses one that is longer than `limit`.
pub(crate) fn name(header: &str, value: &str, limit: usize) -> Result<Box<str>, Refusal> {
    if value.len() > limit {
        let reason = format!("{header} passes the limit of {limit} bytes (name_size)");
        return Err(Condition::LimitExceeded.because(reason));
    }
    Ok(value.into())
}
