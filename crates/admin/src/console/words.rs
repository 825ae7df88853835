//! Numbers, times and users' text, as people read them.

use std::fmt::Debug;

use bytesize::ByteSize;
use indicatif::HumanCount;

use ferrymq_system::clock;

/// Such as `12,345`.
pub(super) fn count(number: impl TryInto<u64>) -> String {
    HumanCount(number.try_into().unwrap_or(u64::MAX)).to_string()
}

/// Such as `1 message` or `2 messages`.
pub(super) fn counted(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// In three digits or so, such as `0.5`, `120` or `1.5k`.
pub(super) fn compact(number: f64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (size, unit) = units.into_iter().find(|(size, _)| number >= *size).unwrap_or((1.0, ""));
    let digits = format!("{:.*}", usize::from(number / size < 100.0), number / size);
    format!("{}{unit}", digits.trim_end_matches(".0"))
}

pub(super) fn size(bytes: impl TryInto<u64>) -> String {
    ByteSize(bytes.try_into().unwrap_or(u64::MAX)).to_string()
}

/// In its largest unit that still has two whole ones.
pub(super) fn span(millis: u64) -> String {
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "min")];
    let (length, unit) = units.into_iter().find(|(it, _)| millis >= 2 * it).unwrap_or((1000, "s"));
    format!("{} {unit}", count(millis / length))
}

/// How long ago that was.
pub(super) fn age(millis: i64) -> String {
    span(clock::millis_since(millis))
}

/// Such as `in 5 s` or `3 min ago`.
pub(super) fn relative(millis: i64) -> String {
    match millis.saturating_sub(clock::now().millis()) {
        -999..=999 => "now".into(),
        ahead @ 0.. => format!("in {}", span(ahead.unsigned_abs())),
        behind => format!("{} ago", span(behind.unsigned_abs())),
    }
}

/// Such as `2027-01-01 08:30:00.000 UTC`.
pub(super) fn moment(millis: i64) -> String {
    match clock::rfc3339(millis) {
        Some(time) => time.replace('T', " ").replace('Z', " UTC"),
        None => format!("{millis} ms after 1970"),
    }
}

/// Such as `at 08:30 UTC`.
pub(super) fn minute(millis: i64) -> String {
    let minutes = millis.div_euclid(60_000).rem_euclid(24 * 60);
    format!("at {:02}:{:02} UTC", minutes / 60, minutes % 60)
}

/// The first `most` characters, with a symbol for each that a page would hide or obey.
pub(super) fn clip(text: &str, most: usize) -> String {
    let mut characters = text.chars().map(|character| match character {
        '\n' | '\r' | '\t' => character,
        '\0'..' ' => char::from_u32(0x2400 + u32::from(character)).unwrap_or('\u{fffd}'),
        // These would reverse the text after them.
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{7f}'..='\u{9f}' => '\u{fffd}',
        _ => character,
    });
    let mut clipped: String = characters.by_ref().take(most).collect();
    clipped.extend(characters.next().map(|_| '…'));
    clipped
}

/// One of the broker's reasons, with a capital and a full stop.
pub(super) fn sentence(reason: &str) -> String {
    let mut rest = reason.trim_end_matches('.').chars();
    let first = rest.next().into_iter().flat_map(char::to_uppercase);
    first.chain(rest).chain(['.']).collect()
}

/// A variant of one word, as it is spelled in a URL.
pub(super) fn keyword(variant: impl Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn numbers_are_grouped_or_shortened() {
        assert_eq!([0, 999, 1000, 1_234_567].map(count), ["0", "999", "1,000", "1,234,567"]);
        assert_eq!([0.0, 0.5, 100.0, 1500.0, 2e6].map(compact), ["0", "0.5", "100", "1.5k", "2M"]);
        assert_eq!([999, 119_000, 120_000, 7_200_000].map(span), ["0 s", "119 s", "2 min", "2 h"]);
    }

    #[test]
    fn hidden_characters_are_shown() {
        assert_eq!(clip("a\0b\u{202e}c\nd", 6), "a␀b\u{fffd}c\n…");
    }

    #[test]
    fn a_time_past_the_calendar_stays_a_number() {
        const END_OF_9999: i64 = 253_402_300_799_999;
        assert_eq!(minute(END_OF_9999), "at 23:59 UTC");
        assert_eq!(moment(END_OF_9999), "9999-12-31 23:59:59.999 UTC");
        assert_eq!(moment(END_OF_9999 + 1), "253402300800000 ms after 1970");
    }

    proptest! {
        #[test]
        fn any_time_that_a_sender_chooses_can_be_shown(millis: i64) {
            let shown = [moment(millis), minute(millis), relative(millis), age(millis)];
            prop_assert!(shown.iter().all(|it| it.len() < 40));
        }
    }
}
