//! Parsers for header values. Each error names the header.

use std::borrow::Cow;
use std::str::FromStr;
use std::time::Duration;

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
pub(crate) fn is_blank(value: &str) -> bool {
    value.trim_ascii().is_empty()
}

/// Calls `parse` with the name and value of a header. Returns `None` if the header is absent, or
/// has a blank value that `parse` refuses. Many clients write an option that is not set that way.
#[inline(always)]
pub(crate) fn optional<T>(
    name: &str,
    value: Option<Cow<'_, str>>,
    parse: impl FnOnce(&str, &str) -> Result<T, Refusal>,
) -> Result<Option<T>, Refusal> {
    let Some(value) = value else { return Ok(None) };
    match parse(name, &value) {
        Err(_) if is_blank(&value) => Ok(None),
        result => result.map(Some),
    }
}

/// Parses a header of `frame` with [`optional`].
#[inline]
pub(crate) fn parsed<T>(
    frame: &Frame<'_>,
    name: &str,
    parse: impl FnOnce(&str, &str) -> Result<T, Refusal>,
) -> Result<Option<T>, Refusal> {
    optional(name, frame.header(name), parse)
}

#[cold]
pub(crate) fn unsupported(what: &str, advice: &str) -> Refusal {
    Condition::Unsupported.because(format!("{what} is not supported: {advice}"))
}

#[inline]
pub(crate) fn number<T: FromStr>(name: &str, expected: &str, value: &str) -> Result<T, Refusal> {
    value.trim_ascii().parse().map_err(|_| invalid(name, expected, value))
}

pub(crate) fn count<T: FromStr>(name: &str, value: &str) -> Result<T, Refusal> {
    number(name, "a count", value)
}

/// Parses milliseconds. A fraction is dropped, because scripts compute times in floating point.
#[inline]
pub(crate) fn millis(name: &str, expected: &str, value: &str) -> Result<i64, Refusal> {
    let digits = value.trim_ascii();
    let real = || digits.parse::<f64>().ok().filter(|real| real.is_finite());
    let whole = digits.parse().ok().or_else(|| real().map(|real| real as i64));
    whole.ok_or_else(|| invalid(name, expected, value))
}

pub(crate) fn duration(name: &str, value: &str) -> Result<Duration, Refusal> {
    const EXPECTED: &str = "zero or more milliseconds";
    let millis = u64::try_from(millis(name, EXPECTED, value)?);
    millis.map(Duration::from_millis).map_err(|_| invalid(name, EXPECTED, value))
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

/// Parses a boolean. PHP and Perl write true as `1`, and false as the empty string.
#[inline]
pub(crate) fn boolean(name: &str, value: &str) -> Result<bool, Refusal> {
    let is_one_of =
        |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(value.trim_ascii()));
    value.parse().or_else(|_| {
        if is_one_of(&["true", "1", "yes", "on"]) {
            Ok(true)
        } else if is_one_of(&["false", "0", "no", "off", ""]) {
            Ok(false)
        } else {
            Err(invalid(name, "true or false", value))
        }
    })
}

/// Parses a boolean header. Returns `None` if the frame does not have it.
pub(crate) fn flag(frame: &Frame<'_>, name: &str) -> Result<Option<bool>, Refusal> {
    parsed(frame, name, boolean)
}

/// Parses an Artemis routing type, which says whether a name without a prefix is a queue or a
/// topic.
pub(crate) fn routing_type(name: &str, value: &str) -> Result<Kind, Refusal> {
    let (queue, topic) = (Kind::Queue, Kind::Topic);
    let words = [("ANYCAST", queue), ("MULTICAST", topic), ("queue", queue), ("topic", topic)];
    choice(name, &words, value)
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
